import json

import launch
import pytest
import regression
from launch import REGRESSION

WIDE = """
import bspmpi, jax, optax

def build(data):
    def loss(params, state, batch, key, train):
        return ((batch["x"] @ params).mean(1) - batch["y"]) ** 2, (state, {})
    return bspmpi.Model(lambda key, batch: (jax.random.normal(key, (5, 2000)), {}), loss)
"""

OWN_TRANSPORT = """
import bspmpi
import numpy as np

class Gather(bspmpi.MpiTransport):
    def sum(self, comm, source, result, scratch):
        rows = np.empty((comm.size, source.size), source.dtype)
        yield [comm.Iallgather(source.view("u1"), rows.view("u1"))]
        result[:] = rows.sum(0, dtype="f8")
"""


def compare(ranks, folder, *arguments):
    path = folder / "found.json"
    command = ["-m", "bspmpi.compare", *arguments, "--json", path, "--repeats", 2]
    result = launch.python(ranks, *command, cwd=folder)
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    return result.stdout, json.loads(path.read_text())


@pytest.mark.slow
def test_by_default_every_strategy_runs_from_the_same_weights_and_batches(table, tmp_path):
    text, rows = compare(3, tmp_path, REGRESSION, "--data", table, "--batch-size", 60, "--steps", 4)
    by_name = {row["exchange"]: row for row in rows}
    assert {"ar", "ring16", "asa", "ps", "shm", "xla", "avg", "gosgd"} <= set(by_name)
    assert "needs a GPU" in by_name["nccl"]["skipped"]
    assert "skipped nccl, nccl16: " in text

    expected = regression.losses(regression.one_process(3), regression.batch_of(3)).mean()
    for name in ("ar", "ring", "asa", "ps", "shm", "xla"):
        row = by_name[name]
        assert (row["resolved"], row["skipped"]) == (f"cdd,{name}32", None)
        assert row["loss"] == pytest.approx(expected, 1e-5)
        assert row["max_error"] < 1e-6 < by_name[f"{name}16"]["max_error"] < 0.05
    assert by_name["ring16"]["bytes_sent"] == by_name["ring"]["bytes_sent"] / 2 == 16
    assert by_name["avg"]["max_error"] is None
    (fastest,) = (row for row in rows if row["fastest"])
    assert fastest["step_ms"] == min(row["step_ms"] for row in rows if not row["skipped"])
    assert f"fastest: --exchange {fastest['exchange']}\n" in text


def test_plug_ins_join_the_comparison_and_top_k_sends_fewer_bytes(table, tmp_path):
    (tmp_path / "wide.py").write_text(WIDE)
    (tmp_path / "mine.py").write_text(OWN_TRANSPORT)
    specs = ["cdd,ring", f"{launch.ROOT}/examples/topk.py:TopK", "mine.py:Gather16"]
    options = ["--data", table, "--exchange-only", "--exchange", *specs]
    _, (ring, top_k, mine) = compare(2, tmp_path, "wide.py", *options)
    assert (ring["bytes_sent"], top_k["bytes_sent"]) == (40_000, 800)
    assert 1e-6 < mine["max_error"] < 0.05
    assert ring["step_ms"] is None


def test_a_sweep_has_a_row_for_each_size_and_strategy(tmp_path):
    _, rows = compare(2, tmp_path, "--sizes", "10kB", "1MiB", "--exchange", "auto", "ar")
    found = [(row["payload_bytes"], row["exchange"]) for row in rows]
    assert found == [(size, name) for size in (10_000, 1 << 20) for name in ("auto", "ar")]
    assert all(row["exchange_ms"] > 0 and row["max_error"] < 1e-6 for row in rows)
