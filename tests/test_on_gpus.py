"""What needs a card. `pytest -m gpu -n 4` runs it all, with no network."""

import re

import h5py
import launch
import numpy as np
import pytest
from test_on_ranks import BUCKETS, RULES, TRAINING, TRANSPORTS, pytest_on

from bspmpi.cluster import gpus

GPUS = len(gpus.visible_gpus()) if gpus.jax_has_cuda() else 0
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU")]

SHARING = {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # Tests run side by side.
EXACT = SHARING | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
SMALL_RESNET = """
from bspmpi import classifier, Recipe
from bspmpi.models.resnet import ResNet

def build(data):
    return classifier(ResNet((1, 1), data.classes), Recipe(lr=0.4, lr_batch_size=256))
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "small.py").write_text(SMALL_RESNET)
    return tmp_path / "small.py"


@pytest.mark.parametrize("files", [[TRANSPORTS, TRAINING], [RULES], [BUCKETS]])
def test_nccl_matches_numpy(files):
    """With one card, two ranks pass for two hosts. That says nothing of speed."""
    env = EXACT | {"TEST_TRANSPORTS": "nccl"} | ({"TEST_ON_ONE_CARD": "1"} if GPUS == 1 else {})
    pytest_on(2, *files, env=env)


def test_mpi_transports_on_gpu_arrays():
    pytest_on(2, TRANSPORTS, TRAINING, env=EXACT | {"TEST_TRANSPORTS": "ar ring shm"})


def test_a_gpus_first_steps_follow_a_cpus(model, tmp_path):
    def losses(name, env, *options):
        given = ["--out", tmp_path / name, "--steps", 6, "--log-every", 1, "--lr", 0.02]
        launch.train(None, model, *given, *options, env=env, timeout=200)
        return [line["loss"] for line in launch.metrics(tmp_path / name, "train")]

    expected = losses("cpu", launch.ON_CPU)
    np.testing.assert_allclose(losses("float32", EXACT), expected, rtol=1e-3)
    np.testing.assert_allclose(losses("bf16", SHARING, "--precision", "bf16"), expected, rtol=2e-2)


def test_a_run_learns_and_evaluate_agrees(model, out):
    result = launch.train(1, model, "--out", out, "--precision", "bf16", env=SHARING, timeout=200)
    assert re.search(r"1 GPU, \d+ loader.*cdd,nccl32", result.stdout, re.DOTALL)
    accuracy = launch.metrics(out, "val")[-1]["accuracy"]
    assert accuracy > 0.9
    scores = launch.python(None, "-m", "bspmpi.evaluate", out, env=SHARING).stdout
    assert float(re.search(r"accuracy +(\S+)", scores)[1]) == pytest.approx(accuracy, abs=0.01)


def test_with_the_deterministic_flag_a_resume_gives_the_same_bits(model, tmp_path):
    env = SHARING | {"XLA_FLAGS": "--xla_gpu_deterministic_ops"}
    given = [model, "--schedule", "constant", "--warmup-steps", 0, "--out"]
    launch.train(None, *given, tmp_path / "whole", "--steps", 8, env=env)
    launch.train(None, *given, tmp_path / "parts", "--steps", 3, env=env)
    launch.train(None, "--resume", "--out", tmp_path / "parts", "--steps", 8, env=env)
    np.testing.assert_equal(launch.saved(tmp_path / "parts"), launch.saved(tmp_path / "whole"))


def test_the_dry_run_foresees_a_batch_that_does_not_fit(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["train/x"] = np.random.default_rng(0).normal(size=(4096, 2)).astype("f4")
    (tmp_path / "wide.py").write_text(
        "import bspmpi, jax.numpy as jnp\n"
        "def loss(params, state, batch, key, train):\n"
        "    wide = batch['x'][:, :1] * params\n"
        "    return jnp.cumsum(jnp.sin(jnp.cumsum(wide, 1)), 1).mean(1), (state, {})\n"
        "build = lambda data: bspmpi.Model(lambda *_: (jnp.ones(1 << 18), {}), loss)\n"
    )
    given = ["wide.py", "--data", "rows.h5", "--batch-size", 4096, "--steps", 1]
    how = {"cwd": tmp_path, "env": SHARING | {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.02"}}
    foreseen = launch.train(None, *given, "--dry-run", **how).stdout
    cure = re.search(r"does not fit.* (--accumulate) (\d+)", foreseen).groups()
    failure = launch.train(None, *given, status=1, **how).stderr
    assert "ran out of memory" in failure
    assert "Traceback" not in failure
    launch.train(None, *given, *cure, **how)


def test_the_doctor_tries_nccl():
    findings = launch.python(1, "-m", "bspmpi.doctor", env=SHARING).stdout
    assert re.search(r"ok +exchange +nccl: \S+ MB in", findings)
