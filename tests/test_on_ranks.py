"""Runs tests/ranks under mpirun and pytest-mpi, which would otherwise skip them."""

import re

import launch
import pytest

TRANSPORTS, TRAINING, RULES, MODELS, GUARDS, OVERLAP, BUCKETS, MEETINGS, SHARDING = (
    f"tests/ranks/test_{name}.py"
    for name in (
        *("transports", "training", "rules", "models", "guards"),
        *("overlap", "buckets", "meetings", "sharding"),
    )
)
ON_MPI = "papers and not (xla or ring16)"  # one case of each rule, with and without a delay


def pytest_on(ranks, *files, env=launch.ON_CPU, may_skip=0):
    arguments = ["-m", "pytest", "--with-mpi", "-q", "--capture=sys", "-p", "no:cacheprovider"]
    if OVERLAP not in files and env["JAX_PLATFORMS"]:  # Overlap's bits depend on the real code.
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
        (2, [RULES, "-k", ON_MPI]),
        launch.slow(3, [RULES]),
        *(launch.slow(n, [RULES, "-k", ON_MPI]) for n in (1, 4, 5)),
        (2, [MEETINGS]),
        launch.slow(2, [BUCKETS, SHARDING]),
        (3, [MODELS, GUARDS]),
        launch.slow(4, [TRANSPORTS]),
    ],
)
def test_several_ranks(ranks, files):
    pytest_on(ranks, *files)


@pytest.mark.parametrize(
    ("ranks", "nodes", "files"), [launch.slow(5, 2, [TRAINING]), (4, 3, [OVERLAP])]
)
def test_simulated_nodes_of_unequal_size(ranks, nodes, files):
    env = {"MPIR_CVAR_NUM_CLIQUES": str(nodes), "TEST_TRANSPORTS": "shm"}
    pytest_on(ranks, TRANSPORTS, *files, env=launch.ON_CPU | env)
