"""Faults and signals on real processes."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import launch
import numpy as np
import psutil
import pytest
import regression
from launch import REGRESSION


@contextmanager
def long_run(table, out, *options):
    """Yields the job, its ranks and its loaders, once it is stepping."""
    arguments = [REGRESSION, "--data", table, "--out", out, "--batch-size", 60, "--steps", 10**8]
    with launch.started(
        2, "-m", "bspmpi.train", *arguments, "--eval-every", 10**8, *options
    ) as job:
        while "step" not in (line := job.stdout.readline()).split()[:1]:
            assert line, job.stderr.read()
        processes = launch.descendants(job)
        loaders = [p for p in processes if "bspmpi.loaders.worker" in " ".join(p.cmdline())]
        yield job, [loader.parent() for loader in loaders], loaders
        launch.eventually(lambda: all(map(launch.is_gone, processes)), timeout=10)


@pytest.mark.parametrize("transport", ["shm", "xla"])
def test_an_exception_on_one_rank_ends_the_job_with_one_report(table, tmp_path, transport):
    arguments = ["--data", table, "--out", tmp_path / "run", "--exchange", transport]
    env = launch.ON_CPU | {"FAULT_AFTER": "0.5"}
    result = launch.train(3, f"{REGRESSION}:faulty", *arguments, status=1, env=env, timeout=60)
    assert result.stderr.count("error: rank") == 1
    assert "error: rank 1 on " in result.stderr
    assert "the disk is on fire" in result.stderr.split("error: rank")[1]


@pytest.mark.parametrize("transport", ["ring", "xla"])
def test_a_stuck_rank_trips_the_stall_timeout(table, tmp_path, transport):
    arguments = ["--data", table, "--out", tmp_path / "run", "--exchange", transport]
    env = launch.ON_CPU | {"FAULT_AFTER": "1000"}
    result = launch.train(
        2, f"{REGRESSION}:faulty", *arguments, "--stall-timeout", 4, status=1, env=env, timeout=60
    )
    assert result.stderr.count("waited over 4 s") == 1


def test_a_killed_loader_is_named(table, tmp_path):
    with long_run(table, tmp_path / "run") as (job, _, loaders):
        loaders[0].kill()
        result = launch.finish(job, timeout=20)
    assert result.returncode == 1
    assert "the loader of rank" in result.stderr
    assert "killed by SIGKILL" in result.stderr


def test_loaders_die_with_a_killed_rank_even_when_frozen(table, tmp_path):
    with long_run(table, tmp_path / "run") as (job, ranks, loaders):
        for loader in loaders:
            loader.suspend()
        ranks[0].kill()
        assert launch.finish(job, timeout=20).returncode != 0


def test_a_signal_to_one_rank_saves_and_stops_all(table, tmp_path):
    out = tmp_path / "run"
    with long_run(table, out) as (job, ranks, _):
        ranks[1].send_signal(signal.SIGUSR1)
        result = launch.finish(job, timeout=30)
    assert result.returncode == 75
    assert "--resume" in result.stdout
    step = int(max(out.glob("checkpoints/*.h5")).stem.split("-")[1])
    expected = regression.one_process(step)
    np.testing.assert_allclose(launch.saved(out)["params/dense/w"], expected[:-1], atol=1e-4)


def test_a_job_on_one_host_listens_on_loopback_only(table, tmp_path):
    with long_run(table, tmp_path / "run", "--exchange", "xla") as (job, ranks, _):
        launchers = {socket.laddr for socket in psutil.Process(job.pid).net_connections()}
        sockets = [s for rank in ranks for s in rank.net_connections() if s.laddr not in launchers]
        job.terminate()
        launch.finish(job)
    addresses = {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_a_second_job_on_the_same_folder_is_refused(table, tmp_path):
    out = tmp_path / "run"
    with long_run(table, out) as (job, _, _):
        second = launch.train(None, REGRESSION, "--data", table, "--out", out, "--resume", status=2)
        job.terminate()
        launch.finish(job)
    assert "another job is running" in second.stderr


def test_importing_the_package_or_the_loader_starts_neither_jax_nor_mpi():
    code = "import bspmpi, bspmpi.loaders.worker, bspmpi.train, sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    assert not {"jax", "mpi4py"}.intersection(modules)


def test_a_rank_that_exits_from_its_own_loop_ends_the_job():
    code = "import bspmpi, sys; e = bspmpi.Exchanger(); e.rank and sys.exit(); e.mean(1.0)"
    assert "rank 1 has exited" in launch.python(2, "-c", code, status=1, timeout=60).stderr
