"""Runs tests/ranks under mpirun and pytest-mpi, which would otherwise skip them."""

import re

import launch
import pytest

from bspmpi.cluster import devices

TRANSPORTS, TRAINING, RULES, MODELS, GUARDS, OVERLAP = (
    f"tests/ranks/test_{name}.py"
    for name in ("transports", "training", "rules", "models", "guards", "overlap")
)


def pytest_on(ranks, *files, env=launch.ON_CPU, may_skip=0):
    arguments = ["-m", "pytest", "--with-mpi", "-q", "--capture=sys", "-p", "no:cacheprovider"]
    if OVERLAP not in files and "JAX_PLATFORMS" in env:  # Overlap's bits hang on the real code.
        env = env | {"XLA_FLAGS": "--xla_backend_optimization_level=0"}  # It compiles sooner.
    result = launch.python(ranks, *arguments, *files, cwd=launch.ROOT, env=env, timeout=280)
    assert len(re.findall(r"\d+ passed", result.stdout)) == ranks
    assert sum(map(int, re.findall(r"(\d+) skipped", result.stdout))) <= may_skip


def test_one_rank():
    pytest_on(1, TRANSPORTS, may_skip=2)


@pytest.mark.parametrize(
    ("ranks", "files"),
    [
        launch.slow(2, [TRANSPORTS]),
        (3, [TRANSPORTS, TRAINING]),
        (3, [RULES]),
        (3, [MODELS, GUARDS]),
        launch.slow(4, [TRANSPORTS]),
    ],
)
def test_several_ranks(ranks, files):
    pytest_on(ranks, *files)


@pytest.mark.parametrize(("ranks", "nodes", "files"), [(5, 2, [TRAINING]), (4, 3, [OVERLAP])])
def test_simulated_nodes_of_unequal_size(ranks, nodes, files):
    env = {"MPIR_CVAR_NUM_CLIQUES": str(nodes), "TEST_TRANSPORTS": "shm"}
    pytest_on(ranks, TRANSPORTS, *files, env=launch.ON_CPU | env)


def gpus_here():
    return len(devices.visible_gpus()) if devices.jax_has_cuda() else 0


@pytest.mark.gpu
@pytest.mark.skipif(not gpus_here(), reason="needs a GPU")
def test_nccl_with_a_gpu_a_rank():
    ranks = min(gpus_here(), 4)
    files = [TRANSPORTS, TRAINING, RULES][: 2 + (ranks > 1)]
    pytest_on(ranks, *files, env={"TEST_TRANSPORTS": "nccl"}, may_skip=2)


@pytest.mark.gpu
@pytest.mark.skipif(not gpus_here(), reason="needs a GPU")
def test_mpi_transports_on_gpu_arrays():
    pytest_on(2, TRANSPORTS, TRAINING, env={"TEST_TRANSPORTS": "ar ring shm"})
