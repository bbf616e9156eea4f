"""Faults and signals on real processes, under each MPI that is installed."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import launch
import numpy as np
import psutil
import pytest
import regression
from launch import ON_CPU, REGRESSION

import bspmpi

HOST = socket.gethostname()
DELAYED = "avg,every=2,delay=3"
# Debian's openmpi-bin lives beside the environment's own MPI under these names.
DEBIANS = {"mpirun": "mpirun.openmpi", "env": ON_CPU | {"MPI4PY_LIBMPI": "libmpi.so.40"}}
LAUNCHERS = [pytest.param({}, id="own")]
if shutil.which(DEBIANS["mpirun"]):
    LAUNCHERS.append(launch.slow(DEBIANS, id="open-mpi"))
with_each_mpi = pytest.mark.parametrize("mpi", LAUNCHERS)


@pytest.fixture
def arguments(table, out):
    return ["--data", table, "--out", out, "--batch-size", 60]


@pytest.fixture
def long_run(arguments):
    @contextmanager
    def long_run(*options, **how):
        """Yields the job, its ranks in order and their loaders, once it is stepping."""
        endless = [REGRESSION, *arguments, "--steps", 10**8, "--eval-every", 10**8, *options]
        before = set(Path("/dev/shm").glob("bspmpi*"))
        with launch.started(2, "-m", "bspmpi.train", *endless, **how) as job:
            while "step" not in (line := job.stdout.readline()).split()[:1]:
                assert line, job.stderr.read()
            processes = launch.descendants(job)
            loaders = [p for p in processes if "bspmpi.loaders.worker" in " ".join(p.cmdline())]
            loaders.sort(key=lambda loader: rank_of(loader.parent()))
            mapped = [Path(x.path) for x in loaders[0].parent().memory_maps()]
            assert not [x for x in mapped if x.match("/dev/shm/mpich*") and x.exists()]
            yield job, [loader.parent() for loader in loaders], loaders
            launch.eventually(lambda: all(map(launch.is_gone, processes)), timeout=10)
        # Another test's job may hold a name there for an instant.
        launch.eventually(lambda: set(Path("/dev/shm").glob("bspmpi*")) <= before, timeout=5)

    return long_run


def rank_of(process):
    return process.environ().get("PMI_RANK") or process.environ()["OMPI_COMM_WORLD_RANK"]


def only_error(result):
    assert result.stderr.count("error: ") == 1, result.stderr
    return result.stderr.partition("error: ")[2]


def scripted(tmp_path, before, after=""):
    """The least-squares plug-in, in a file that first runs this code."""
    lines = ["import os, sys, time", f"sys.path.append({str(launch.ROOT / 'tests')!r})"]
    lines += ["RANK = int(os.environ.get('PMI_RANK') or os.environ.get('OMPI_COMM_WORLD_RANK', 0))"]
    (tmp_path / "net.py").write_text(
        "\n".join([*lines, before, "from regression import build", after])
    )
    return tmp_path / "net.py"


@pytest.mark.parametrize(
    ("transport", "fault"), [("shm", "thread"), ("xla", "raise"), (DELAYED, "raise")]
)
def test_an_exception_in_one_ranks_step_ends_the_job_with_one_report(arguments, transport, fault):
    options = ["--exchange", transport, "--set", f"fault={fault}"]
    result = launch.train(2, f"{REGRESSION}:faulty", *arguments, *options, status=1, timeout=60)
    assert result.stderr.count("error: rank") == 1
    assert "the disk is on fire" in result.stderr.partition(f"error: rank 1 on {HOST}")[2]


@with_each_mpi
def test_an_exception_at_import_on_one_rank_ends_the_job(arguments, tmp_path, mpi):
    model = scripted(tmp_path, "1 / (RANK - 1)")
    report = only_error(launch.train(2, model, *arguments, status=1, timeout=60, **mpi))
    assert report.startswith(f"rank 1 on {HOST} failed:\nTraceback")
    assert "ZeroDivisionError" in report


@pytest.mark.parametrize("transport", ["ring", launch.slow("xla"), launch.slow(DELAYED)])
def test_a_rank_stuck_in_its_own_code_is_named_with_the_line(arguments, transport):
    options = ["--exchange", transport, "--set", "fault=stick", "--set", "after=2"]
    result = launch.train(
        2, f"{REGRESSION}:faulty", *arguments, *options, "--stall-timeout", 4, status=1
    )
    expected = rf"rank 1 on {HOST} is stuck at step 3, in training, at \S+regression\.py:\d+\."
    assert re.match(expected, only_error(result))


@pytest.mark.parametrize(
    ("transport", "rank"), [("shm", 0), launch.slow("xla", 1), launch.slow(DELAYED, 1)]
)
def test_a_frozen_rank_is_named(long_run, transport, rank):
    with long_run("--exchange", transport, "--stall-timeout", 4) as (job, ranks, _):
        ranks[rank].suspend()
        result = launch.finish(job, timeout=30)
    assert result.returncode == 1
    assert re.match(
        rf"rank {rank} on {HOST} does not answer: .* at step \d+, in", only_error(result)
    )


@pytest.mark.parametrize(("blow", "cause"), [("kill", "killed by SIGKILL"), ("suspend", "frozen")])
def test_a_killed_or_frozen_loader_is_named(long_run, blow, cause):
    with long_run("--stall-timeout", 4) as (job, _, loaders):
        getattr(loaders[1], blow)()
        result = launch.finish(job, timeout=30)
    assert result.returncode == 1
    assert re.match(f"the loader of rank 1 on {HOST} .*{cause}", only_error(result))


@with_each_mpi
def test_a_rank_that_never_joins_times_out(mpi):
    other = [":", "-n", 1, "sleep", 1000]
    with launch.started(1, "-m", "bspmpi.train", "mlp", "--stall-timeout", 1, *other, **mpi) as job:
        result = launch.finish(job, timeout=60)
    assert result.returncode in (1, 9)  # MPICH may report its own killing of the other.
    assert "at start-up, in MPI_Init" in only_error(result)


def test_time_spent_suspended_at_start_up_does_not_count():
    code = (
        "import signal, time; from bspmpi.cluster.launcher import start_up_deadline\n"
        "with start_up_deadline(1.5): signal.raise_signal(signal.SIGSTOP); time.sleep(0.3)"
    )
    with launch.started(None, "-c", code) as job:
        launch.eventually(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
        time.sleep(2)
        job.send_signal(signal.SIGCONT)
        assert launch.finish(job, timeout=10).returncode == 0


def test_ranks_that_are_all_stuck_are_located_and_may_go_on(arguments, tmp_path):
    code = [
        "def slow(data):",
        "    while RANK == 0 and not os.path.exists('go'): time.sleep(0.05)",
        "    while not os.path.exists('go'): time.sleep(0.05)",
        "    return build(data)",
    ]
    model = scripted(tmp_path, "\n".join(code))
    command = ["-m", "bspmpi.train", f"{model}:slow", *arguments, "--steps", 1]
    with launch.started(2, *command, "--stall-timeout", 4, cwd=tmp_path) as job:
        limit = threading.Timer(60, (tmp_path / "go").touch)
        limit.start()
        report = ""
        while "net.py:6" not in report and (line := job.stderr.readline()):
            report += line
        limit.cancel()
        (tmp_path / "go").touch()
        assert launch.finish(job, timeout=60).returncode == 0, report
    for rank in range(2):
        assert re.search(rf"rank {rank} on {HOST}: in .*, at \S+net\.py:{5 + rank}", report)


@with_each_mpi
@pytest.mark.parametrize("victim", ["a rank", "mpirun", "its helper"])
def test_nothing_is_left_after_a_kill_even_with_frozen_loaders(long_run, mpi, victim):
    with long_run(**mpi) as (job, ranks, loaders):
        for loader in loaders:
            loader.suspend()
        {"a rank": ranks[0], "mpirun": job, "its helper": ranks[0].parent()}[victim].kill()
        assert launch.finish(job, timeout=20).returncode != 0


def test_a_steadily_slow_rank_is_named_in_the_epoch_line(arguments):
    options = ["--set", "fault=dawdle", "--batch-size", 20, "--epochs", 1]
    result = launch.train(2, f"{REGRESSION}:faulty", *arguments, *options)
    assert re.search(f"epoch 1/1 .* rank 1 on {HOST} is slow", result.stdout)


@pytest.mark.parametrize(
    ("mpi", "victim", "number"),
    [
        ({}, "a rank", signal.SIGTERM),
        ({}, "a rank and its loader", signal.SIGHUP),
        ({}, "mpirun", signal.SIGUSR1),
        *[
            launch.slow(DEBIANS, "a rank", signal.SIGINT),
            launch.slow(DEBIANS, "mpirun", signal.SIGUSR1),
        ]
        * (len(LAUNCHERS) - 1),
    ],
)
def test_a_signal_makes_all_ranks_save_and_stop(long_run, out, mpi, victim, number):
    with long_run("--eval-every", 1, **mpi) as (job, ranks, loaders):
        if "loader" in victim:
            loaders[1].send_signal(number)
        (job if victim == "mpirun" else ranks[1]).send_signal(number)
        result = launch.finish(job, timeout=30)
    assert result.returncode == 75
    assert f"mpirun -n 2 python -m bspmpi.train --resume --out {out}" in result.stdout
    expected = regression.one_process(launch.saved_steps(out)[-1])
    np.testing.assert_allclose(launch.saved(out)["params/dense/w"], expected[:-1], atol=1e-4)


def test_evaluate_into_a_closed_pipe_still_writes_its_results(fit, out, tmp_path):
    fit(REGRESSION, steps=1)
    with launch.started(None, "-m", "bspmpi.evaluate", out, "--json", tmp_path / "x.json") as job:
        job.stdout.close()
        assert (job.wait(60), job.stderr.read()) == (0, "")
    assert "loss" in (tmp_path / "x.json").read_text()


@pytest.mark.parametrize("output", ["| head -n 1", "> /dev/full 2>&1"])
def test_output_that_cannot_be_written_saves_and_stops(arguments, out, output):
    command = [sys.executable, "-m", "bspmpi.train", REGRESSION, *arguments, "--steps", 10**8]
    shell = ["bash", "-o", "pipefail", "-c", f'timeout -s KILL 60 "$@" {output}', "-"]
    result = subprocess.run(
        [*shell, *map(str, command)], env=os.environ | ON_CPU, capture_output=True, timeout=90
    )
    assert result.returncode == 75, result.stderr
    assert launch.saved_steps(out)


@pytest.mark.parametrize(("handler", "finished"), [(signal.SIG_IGN, True), (signal.SIG_DFL, False)])
def test_a_hang_up_stops_the_run_except_under_nohup(fit, handler, finished):
    previous = signal.signal(signal.SIGHUP, handler)
    try:
        result = fit(steps=8, callbacks=[lambda _: signal.raise_signal(signal.SIGHUP)])
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert result.finished == finished


def test_a_second_ctrl_c_stops_at_once(long_run):
    with long_run() as (job, ranks, loaders):
        # The batches that are ready would let the first Ctrl-C save, but for the frozen peer.
        for process in (loaders[0], ranks[1]):
            process.suspend()

        def interrupted():
            ranks[0].send_signal(signal.SIGINT)
            return launch.is_gone(ranks[0])

        with suppress(psutil.NoSuchProcess):
            launch.eventually(interrupted, timeout=10)
        assert "interrupted" in launch.finish(job, timeout=20).stderr


def test_a_kill_while_saving_leaves_the_checkpoint_before(arguments, out, tmp_path, fit):
    dying = (
        "from bspmpi.storage import checkpoint as c; add = c.add\n"
        "c.add = lambda f, x: (add(f, x), f.attrs['step'] == 4 and os.kill(os.getpid(), 9))"
    )
    options = ["--steps", 6, "--checkpoint-every", 2, "--eval-every", 6]
    launch.train(None, scripted(tmp_path, dying), *arguments, *options, status=-9)
    assert [path.name for path in out.glob("checkpoints/step*")] == ["step-00000002.h5"]
    np.testing.assert_allclose(
        regression.flat(fit(resume=True).params), regression.one_process(6), atol=1e-5
    )
    assert launch.saved_steps(out) == [2, 4, 6]


def test_a_job_listens_on_loopback_only_and_keeps_others_from_its_folder(long_run, fit):
    with long_run("--exchange", "xla") as (job, ranks, _):
        launchers = {socket.laddr for socket in psutil.Process(job.pid).net_connections()}
        sockets = [s for rank in ranks for s in rank.net_connections() if s.laddr not in launchers]
        with pytest.raises(bspmpi.UsageError, match="another job is running"):
            fit(resume=True)
        job.terminate()
        launch.finish(job)
    addresses = {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize(
    "crossed",
    [{"mpirun": DEBIANS["mpirun"]}, {"env": DEBIANS["env"]}] * (len(LAUNCHERS) - 1) or [None],
)
def test_another_mpis_launcher_is_refused_with_both_names(tmp_path, crossed):
    # With one MPI, a process that has a launcher's variables and no launcher stands in.
    how = crossed or {"env": {"OMPI_COMM_WORLD_SIZE": "2"}}
    report = only_error(launch.train(crossed and 2, "mlp", status=2, cwd=tmp_path, **how))
    assert "Open MPI" in report
    assert "MPICH" in report
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "message"), [(None, "no data file"), (2, "checksum of the training y")]
)
def test_data_that_is_missing_or_differs_on_one_host_is_refused(table, out, content, message):
    other = table.with_name("other.h5")
    if content:
        with h5py.File(regression.write_table(other), "r+") as file:
            file["train/y"][...] *= content
    command = [REGRESSION, "--out", out, "--data"]
    second = [":", "-n", 1, sys.executable, "-m", "bspmpi.train", *command, other]
    env = ON_CPU | {"MPIR_CVAR_NUM_CLIQUES": "2"}
    report = only_error(launch.train(1, *command, table, *second, status=2, env=env))
    assert message in report
    assert "rank 1" in report
    assert not out.exists()


def test_the_doctor_finds_a_sound_job_sound_even_with_an_unwritable_home(tmp_path):
    env = ON_CPU | {"XDG_CACHE_HOME": "/proc/home", "TMPDIR": str(tmp_path)}
    lines = launch.python(2, "-m", "bspmpi.doctor", env=env).stdout.splitlines()
    assert lines[-1] == "no problems"
    assert sum("2.1 MB in" in line for line in lines) == 7
    assert any(f"{tmp_path}/bspmpi-{os.getuid()}" in line for line in lines)


def test_the_doctor_says_how_to_mend_a_missing_mpirun():
    result = launch.python(None, "-m", "bspmpi.doctor", env=ON_CPU | {"PATH": "/nowhere"}, status=1)
    assert re.search("PROBLEM launcher .* no mpirun is on PATH. Activate", result.stdout)


def test_importing_the_package_or_the_loader_starts_neither_jax_nor_mpi():
    imports = "bspmpi, bspmpi.loaders.worker, bspmpi.loaders.data, bspmpi.train, bspmpi.predict"
    code = f"import {imports}, sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    assert not {"jax", "mpi4py"}.intersection(modules)


def test_a_rank_that_exits_from_its_own_loop_ends_the_job():
    code = "import bspmpi, sys; e = bspmpi.Exchanger(); e.rank and sys.exit(); e.mean(1.0)"
    assert "rank 1 has exited" in launch.python(2, "-c", code, status=1, timeout=60).stderr
