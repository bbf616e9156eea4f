"""These tests run on every rank of a job that tests/test_on_ranks.py starts."""

import os
from pathlib import Path

import pytest
import regression
from mpi4py import MPI
from test_transports import TRANSPORTS

import bspmpi
from bspmpi.cluster import gpus, join


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.mpi)


def pytest_runtest_logreport(report):
    if report.failed:  # The other ranks would wait for this one for ever.
        os.write(2, f"rank {join().rank}: {report.nodeid}\n{report.longreprtext}\n".encode())
        join().watchdog.fail(SystemExit("a test failed"))


@pytest.fixture(scope="session", autouse=True)
def cluster():
    cluster = join()
    if "TEST_ON_ONE_CARD" in os.environ:  # NCCL shares a card only among ranks on different hosts.
        os.environ.update(
            NCCL_HOSTID=f"host{cluster.rank}", NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0"
        )
        gpus.usable_gpus = lambda _: [bytes([cluster.rank])]
    for name in {"xla", "nccl"}.intersection(TRANSPORTS):
        bspmpi.Exchanger(name)  # The mesh must be made before any JAX array.
    if MPI.get_vendor()[0] == "MPICH":  # Only MPICH can simulate nodes.
        assert len(cluster.node_sizes) == int(os.environ.get("MPIR_CVAR_NUM_CLIQUES", 1))
    return cluster


@pytest.fixture
def folder(cluster, tmp_path):
    return Path(cluster.broadcast(tmp_path))


@pytest.fixture
def table(cluster, folder):
    return cluster.from_first(lambda: regression.write_table(folder / "table.h5"))
