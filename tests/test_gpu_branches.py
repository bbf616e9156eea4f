"""What bspmpi does differently with GPUs, run on CPUs."""

import json
import logging
import os
import subprocess
import sys

import fake_gpus
import jax
import launch
import numpy as np
import pytest
import regression
from launch import ON_CPU

import bspmpi
from bspmpi.cluster import devices, gpus

ANY_PLATFORM = {"JAX_PLATFORMS": ""}
TWO_CARDS = {"cards": ["a", "b"]}


def on_machines(machines, ranks, *arguments, env=ANY_PLATFORM, **how):
    return launch.python(
        ranks, fake_gpus.__file__, json.dumps(machines), *arguments, env=env, **how
    )


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def machine(env=(), has_device_file=False, **driver):
        fake_gpus.install(monkeypatch.setattr, **driver)
        monkeypatch.setattr(gpus, "_DEVICE_FILES", tmp_path)
        monkeypatch.setattr(os, "environ", dict(env))
        if has_device_file:
            (tmp_path / "nvidia0").touch()

    return machine


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"cards": ["a"], "status": 803}, "CUDA error 803.*reinstall the driver"),
        ({"cards": ["a"], "has_plugin": False}, "no CUDA support.*cuda12 for an older driver"),
        ({"has_device_file": True}, "library does not load.*--gpus all"),
        ({"cards": [], "env": {"SLURM_JOB_GPUS": "0"}}, r"Slurm granted GPUs \(SLURM_JOB_GPUS=0"),
        ({"env": {"SLURM_GPUS_PER_NODE": "a100:4"}}, "Slurm granted GPUs"),
        ({"cards": [], "env": {"JAX_PLATFORMS": "cuda,cpu"}}, "no GPU is visible"),
        ({"cards": [], "has_device_file": True}, "Check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_refused_unless_cpus_are_asked_for(machine, facts, message):
    machine(**facts)
    with pytest.raises(bspmpi.UsageError, match=f"{message}.*JAX_PLATFORMS=cpu"):
        gpus.usable_gpus(os.environ.get("JAX_PLATFORMS"))
    assert gpus.usable_gpus("cpu") == []


@pytest.mark.parametrize(
    "facts",
    [
        {},
        {"cards": [], "has_device_file": True, "env": {"SLURM_JOB_ID": "1", "SLURM_GPUS": "0"}},
        {"cards": [], "status": 34},
        {"cards": ["a"], "has_plugin": False, "env": {"CUDA_VISIBLE_DEVICES": ""}},
    ],
)
def test_a_machine_with_no_gpu_for_the_job_is_no_error(machine, facts):
    machine(**facts)
    assert gpus.usable_gpus(None) == []


def test_a_plugins_own_failure_is_the_message_and_no_traceback(monkeypatch, caplog):
    def failing():
        cause = RuntimeError("Outdated cuDNN\n found.")
        logging.getLogger("jax._src.xla_bridge").error("configuration error", exc_info=cause)
        raise RuntimeError("Backend 'cuda' is not in the list of known backends")

    monkeypatch.setattr(jax, "default_backend", failing)
    with pytest.raises(bspmpi.UsageError, match=r"GPU: Outdated cuDNN found\. Install.*cuda12"):
        gpus.start_gpu()
    assert not caplog.records


@pytest.mark.parametrize(
    ("machines", "expected"),
    [
        ([TWO_CARDS], [["0", 2, 3, "false"], ["1", 2, 3, None], ["0", 2, 3, "false"]]),
        ([{"cards": [name]} for name in "ab"], [["0", 2, 5, None]] * 2),
        ([TWO_CARDS, {"cards": ["c", "d"]}], [[index, 4, 2, None] for index in "0011"]),
    ],
)
def test_each_rank_takes_a_gpu_and_loaders_for_its_spare_cores(machines, expected):
    assert json.loads(on_machines(machines, len(expected), "claim").stdout) == expected


@pytest.mark.parametrize(
    ("machines", "env", "message"),
    [
        ([TWO_CARDS, TWO_CARDS | {"status": 803}], {}, "CUDA error 803"),
        ([TWO_CARDS, {"cards": []}], {}, "rank 1 has no GPU"),
        (
            [{"cards": [name]} for name in "ab"],
            {"SLURM_JOB_ID": "1", "SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "0"},
            "--gpus-per-task, and NCCL cannot connect them. Ask for --gpus-per-node",
        ),
        ([TWO_CARDS], {}, "JAX cannot use the GPU"),
    ],
)
def test_a_fault_with_gpus_stops_the_job_once(tmp_path, machines, env, message):
    how = {"env": ANY_PLATFORM | env, "cwd": tmp_path, "status": 2}
    (line,) = on_machines(machines, 2, "train", "mlp", **how).stderr.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_predict_does_not_fall_back_on_cpus():
    failure = on_machines([TWO_CARDS | {"status": 803}], None, "predict", "run", "x.png", status=2)
    assert "CUDA error 803" in failure.stderr


def test_the_doctor_fails_on_a_broken_driver():
    findings = on_machines([TWO_CARDS | {"status": 803}], 2, "doctor", status=1).stdout
    assert findings.count("CUDA error 803") == 1
    assert findings.endswith("1 problem\n")


def test_ranks_that_see_their_own_gpus_under_other_numbers_are_not_isolated(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert not gpus.are_isolated([("0", [b"a"]), ("1", [b"b"])])
    assert not gpus.are_isolated([("0,1", [b"a", b"b"])] * 2)


@pytest.mark.parametrize(
    ("masks", "offered", "advice"),
    [([{0}, {1}], 8, "--bind-to none"), ([{0}, {1}], 2, "--cpus-per-task")],
)
def test_too_few_cores_to_feed_a_gpu_get_advice(masks, offered, advice):
    assert advice in devices.feeding_advice(masks, [1, 1], offered)
    assert not devices.feeding_advice([set(range(7))] * 2, [3, 3], 7)


def test_a_batch_is_placed_a_call_early_and_a_result_read_a_call_late(fit, monkeypatch, tmp_path):
    plain = fit(steps=6, out=tmp_path / "plain")
    from bspmpi.exchanger.executor import CutProgram
    from bspmpi.exchanger.transports.base import Transport

    events = []

    def noting(owner, method, event, applies):
        def noted(self, *args):
            events.extend(event * applies(args))
            return original(self, *args)

        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, noted)

    def has_batch(args):
        return any("tokens" in str(path) for path, _ in jax.tree.leaves_with_path(args))

    monkeypatch.setattr(Transport, "lag", 1)
    noting(Transport, "place", "p", has_batch)
    noting(CutProgram, "__call__", "c", has_batch)
    noting(Transport, "fetch", "r", lambda args: not hasattr(args[0], "params"))
    lagging = fit(steps=6)

    # Place, call, read: 4 steps, 2 batches of validation, 2 more steps, and validation again.
    assert "".join(events) == "ppc pcr pcr pcr r ppccrr pc pcr r ppccrr".replace(" ", "")
    np.testing.assert_array_equal(*(regression.flat(x.params) for x in (plain, lagging)))
    assert lagging.validation == plain.validation


def test_with_lag_a_save_on_request_skips_no_batch(fit, monkeypatch):
    fit(steps=1, dry_run=True)  # This starts MPI, which the imports below need.
    from bspmpi.exchanger.transports.base import Transport
    from bspmpi.training.checkpoints import Checkpoints

    answers = iter([False, True, False, False, True] * 3)
    monkeypatch.setattr(Transport, "lag", 1)
    monkeypatch.setattr(Checkpoints, "is_due", lambda _: next(answers))
    found = regression.flat(fit(steps=11).params)
    np.testing.assert_allclose(found, regression.one_process(11), atol=1e-5)


def test_ranks_with_different_xla_flags_are_refused(tmp_path):
    second = [":", "-n", 1, "-env", "XLA_FLAGS", "--xla_gpu_autotune_level=0", sys.executable]
    result = launch.train(1, "mlp", *second, "-m", "bspmpi.train", "mlp", status=2, cwd=tmp_path)
    assert "XLA_FLAGS is not set on rank 0" in result.stderr


MESH = """
import json, sys, time, jax, bspmpi, regression
initialize = jax.distributed.initialize
jax.distributed.initialize = lambda **given: (print(json.dumps(given)), initialize(**given))
if sys.argv[2] == "hang":
    jax.process_count = lambda: 2  # as with GPUs
    compile = jax.stages.Lowered.compile
    jax.stages.Lowered.compile = lambda *given: (
        time.sleep(1000 * ("all_reduce" in given[0].as_text())) or compile(*given)
    )
bspmpi.fit(regression.build, data=sys.argv[1], exchange="xla", steps=1, stall_timeout=sys.argv[3])
"""


def in_mesh(table, *arguments, env=(), **how):
    env = ON_CPU | {"PYTHONPATH": str(launch.ROOT / "tests"), **dict(env)}
    return launch.python(2, "-c", MESH, table, *arguments, env=env, cwd=table.parent, **how)


def test_the_coordinator_bypasses_a_proxy_and_waits_longer_than_the_watchdog(table):
    env = dict.fromkeys(("https_proxy", "http_proxy"), "http://127.0.0.1:9") | {"no_proxy": ""}
    result = in_mesh(table, "run", 5000, env=env)
    given = json.JSONDecoder().raw_decode(result.stdout)[0]
    assert given["coordinator_bind_address"] == given["coordinator_address"]
    assert min(x for name, x in given.items() if "timeout" in name) > 5000
    assert not result.stderr


def test_ranks_that_wait_for_each_other_in_the_compiler_are_stopped(table):
    assert "for the ranks to compile" in in_mesh(table, "hang", 5, status=1).stderr


CACHE = """
import jax
from bspmpi.compiler import xla
xla.keep_compiled_code(True)
xla.give_up_own_cache()
print(jax.config.jax_enable_compilation_cache)
print(jax.config.jax_persistent_cache_min_compile_time_secs)
"""


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"JAX_ENABLE_COMPILATION_CACHE": "true"}, "False 0.1"),
        ({"JAX_ENABLE_COMPILATION_CACHE": "false"}, "False 1.0"),
        (
            {"JAX_COMPILATION_CACHE_DIR": "c", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "7"},
            "True 7.0",
        ),
    ],
)
def test_gpus_in_a_mesh_have_a_cache_only_if_the_user_set_one(tmp_path, env, expected):
    assert (
        launch.python(None, "-c", CACHE, env=env, cwd=tmp_path).stdout.split() == expected.split()
    )


def test_status_75_survives_a_signal_to_the_ranks_that_exit_later(table, out, tmp_path):
    """As from srun --kill-on-bad-exit."""
    (tmp_path / "net.py").write_text(
        "import atexit, os, signal\nfrom regression import build\n"
        "atexit.register(os.kill, os.getpid(), signal.SIGTERM)\n"
    )
    given = ["--data", table, "--out", out, "--steps", 10**6, "--time-limit", 0.1]
    env = ON_CPU | {"PYTHONPATH": str(launch.ROOT / "tests")}
    launch.train(2, tmp_path / "net.py", *given, status=75, env=env)


@pytest.mark.parametrize("name", ["gpus.sh", "workstation.sh", "mpich.sh", "openmpi.sh"])
def test_a_launch_file_adds_no_option_to_the_users(tmp_path, name):
    (tmp_path / "mpirun").write_text('#!/bin/sh\necho mpirun "$@"\n')
    (tmp_path / "mpirun").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RANKS": "2"}
    command = [launch.ROOT / "mpirun_configs" / name, "mlp", "--config", "mine.toml"]
    started = subprocess.check_output(command, env=env, text=True, timeout=10)
    assert started.endswith("-m bspmpi.train mlp --config mine.toml\n")
