import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import bspmpi

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # The tests that need a GPU start jobs of their own.
# Hundreds of ranks and loaders would each compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# The venv's mpirun, even if the venv is not activated.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Launched jobs inherit it, so it is made once."""
    if "BSPMPI_TEST_CACHE" not in os.environ:
        cache = str(tmp_path_factory.mktemp("cache"))
        os.environ.update(BSPMPI_TEST_CACHE=cache, XDG_CACHE_HOME=cache)


@pytest.fixture
def table(tmp_path):
    import regression

    return regression.write_table(tmp_path / "table.h5")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def fit(table, out):
    """Trains the least-squares model, in this process."""
    import regression

    def fit(model=regression.build, **options):
        return bspmpi.fit(model, **{"data": table, "out": out, "batch_size": 60, **options})

    return fit
