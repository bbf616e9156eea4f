"""Starts real jobs, each with a time limit."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import psutil
import pytest

ROOT = Path(__file__).parent.parent
REGRESSION = str(ROOT / "tests" / "regression.py")
ON_CPU = {"JAX_PLATFORMS": "cpu"}
# Open MPI refuses root, and more ranks than cores, without these.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


@contextmanager
def started(ranks, *arguments, cwd=None, env=ON_CPU, mpirun="mpirun"):
    """`ranks` of None means no mpirun. Whatever is left of the job is killed afterwards."""
    launcher = [mpirun, "-n", str(ranks)] if ranks else []
    job = subprocess.Popen(
        [*launcher, sys.executable, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=cwd,
        env={**os.environ, **OPEN_MPI, **env},
    )
    with job:
        try:
            yield job
        finally:
            if job.poll() is None:
                for process in [*descendants(job), job]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def finish(job, timeout=120):
    out, err = job.communicate(timeout=timeout)
    return subprocess.CompletedProcess(job.args, job.returncode, out, err)


def python(ranks, *arguments, status=0, timeout=120, **how):
    with started(ranks, *arguments, **how) as job:
        result = finish(job, timeout)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def train(ranks, *arguments, **how):
    return python(ranks, "-m", "bspmpi.train", *arguments, **how)


def descendants(job):
    return psutil.Process(job.pid).children(recursive=True)


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def metrics(out, split=None):
    lines = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if split in (None, line["split"])]


def saved(out):
    """Every array in the run's newest checkpoint."""
    found = {}
    with h5py.File(max(Path(out, "checkpoints").glob("step-*.h5")), locking=False) as file:
        file.visititems(found.__setitem__)
        return {name: item[()] for name, item in found.items() if isinstance(item, h5py.Dataset)}


def checkpoints(out):
    return sorted(Path(out).glob("checkpoints/*"))


def saved_steps(out):
    return [int(path.stem.removeprefix("step-")) for path in checkpoints(out)]


def slow(*values, id=None):
    """A case that CI runs, and `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow, id=id)
