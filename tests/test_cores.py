import math

import pytest

from bspmpi.cluster.devices import core_advice, cpu_quota, fair_share

EIGHT = set(range(8))


@pytest.mark.parametrize(
    ("masks", "quota", "threads"),
    [
        ([EIGHT], math.inf, 8),
        ([EIGHT] * 3, math.inf, 2),
        ([set(range(6))] * 6, math.inf, 1),
        ([{0, 1}] * 4, math.inf, 1),
        ([{0, 1, 2}, {3}], math.inf, 3),
        ([EIGHT] * 2, 4.0, 2),
    ],
)
def test_ranks_share_out_the_cores(masks, quota, threads):
    assert fair_share(masks[0], masks, quota) == threads


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000\n", "job/step/cpu.max": "max 100\n"}, 2.5),
        (
            "4:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300\n", "cpu,cpuacct/cpu.cfs_period_us": "100\n"},
            3,
        ),
        ("0::/", {}, math.inf),
    ],
)
def test_a_containers_quota_is_found(tmp_path, membership, files, cores):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path, tmp_path / "membership") == cores


@pytest.mark.parametrize(
    ("masks", "threads", "offered", "advice"),
    [
        ([{0}, {1}], [1, 1], 8, "bound to 2 of 8 cores. Pass mpirun --bind-to none"),
        ([{0, 1}] * 4, [1] * 4, 2, "4 ranks contest 2 cores. -n 2"),
        ([{0, 1}] * 2, [2, 2], 2, "4 threads contest 2 cores"),
        ([set(range(8))] * 3, [2] * 3, 8, "2 of 8 cores are idle. Pass an -n that divides 8"),
    ],
)
def test_idle_and_contested_cores_get_advice(masks, threads, offered, advice):
    assert advice in core_advice(masks, threads, offered)
    assert not core_advice([{0, 1}, {2, 3}], [2, 2], 4)
