"""Scripts that call `fit`: catching its errors, and being imported again by the loaders."""

import re
import socket
import sys

import launch
import pytest
from launch import ON_CPU

import bspmpi

SWEEP = launch.ROOT / "tests" / "sweep.py"
HOST = socket.gethostname()
DATA = """
import numpy as np, bspmpi
def data(split):
    x = np.full(5, split == "train", "f4")
    return [{"x": x, "y": np.float32(i)} for i in range(SAMPLES)]
"""


@pytest.mark.parametrize(
    ("ranks", "nodes", "exchange", "trials"),
    [
        (2, 1, "auto", "callback exchanging_callback model_import loader checkpoint trains exits"),
        launch.slow(3, 2, "auto", "backward_pass trains"),
    ],
    ids=["shm", "shm-on-two-nodes"],
)
def test_one_ranks_error_is_raised_on_all_and_the_next_fit_is_right(
    table, ranks, nodes, exchange, trials
):
    env = ON_CPU | {"MPIR_CVAR_NUM_CLIQUES": str(nodes)}
    result = launch.python(ranks, SWEEP, exchange, *trials.split(), cwd=table.parent, env=env)
    assert "the sweep is over" in result.stdout


@pytest.mark.slow
def test_xla_recovers_unless_a_peer_is_inside_a_compiled_collective(table):
    trials = ["build", "trains", "compiled_step", "trains"]
    result = launch.python(2, SWEEP, "xla", *trials, cwd=table.parent, status=1, timeout=90)
    assert result.stdout.count("done in") == 1
    assert "the disk is on fire" in result.stderr.partition(f"error: rank 1 on {HOST} failed")[2]


@pytest.mark.slow
def test_ring_recovers_until_a_rank_does_not_catch_and_reports_the_original_traceback(table):
    trials = ["backward_pass", "usage", "everywhere", "trains", "uncaught_elsewhere"]
    env = ON_CPU | {"MPIR_CVAR_NUM_CLIQUES": "2"}
    result = launch.python(2, SWEEP, "ring", *trials, cwd=table.parent, env=env, status=1)
    assert result.stdout.count("done in") == 1
    assert result.stderr.count("error: ") == 1
    assert re.search(rf"rank 1 on {HOST} failed:\nTraceback(?s:.*)in explode", result.stderr)


@pytest.fixture
def script(tmp_path):
    def script(code):
        path = tmp_path / "script.py"
        path.write_text(code + DATA)
        return path

    return script


@pytest.mark.parametrize("option", ["model", "data"])
def test_a_file_that_calls_fit_when_it_is_imported_is_refused(fit, script, option):
    path = script("import bspmpi\nbspmpi.fit('mlp', steps=-1)")
    with pytest.raises(bspmpi.UsageError, match=r"script\.py starts bspmpi at line 2 .*__main__"):
        fit(**{option: f"{path}:data"})


def test_a_loader_sees_the_scripts_arguments_and_starts_no_mpi(fit, script, monkeypatch):
    path = script(
        "import argparse\n"
        "from mpi4py import MPI\n"
        "assert (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.Get_size()) == (0, 1)\n"
        "assert not MPI.Is_initialized() and '/dev/shm' not in open('/proc/self/maps').read()\n"
        "parser = argparse.ArgumentParser()\n"
        "parser.add_argument('--samples', type=int, default=60)\n"
        "SAMPLES = parser.parse_args().samples"
    )
    monkeypatch.setattr(sys, "argv", [str(path), "--samples", "80"])
    assert fit(data=f"{path}:data", steps=1).validation["samples"] == 80


def test_a_collective_in_a_loader_is_refused_even_if_the_script_catches_errors(fit, script):
    path = script(
        "from mpi4py import MPI\ntry: SAMPLES = MPI.COMM_WORLD.bcast(60)\nexcept Exception: pass"
    )
    with pytest.raises(bspmpi.UsageError, match=r"script\.py calls MPI's bcast at line 2"):
        fit(data=f"{path}:data")
