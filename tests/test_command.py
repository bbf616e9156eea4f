"""The train command as users meet it."""

import re
import tomllib

import launch
import numpy as np
import pytest
import regression
from launch import REGRESSION

import bspmpi
from bspmpi.model import build_model
from bspmpi.options import TrainOptions, read_toml

SMALL_RESNET = """
from bspmpi import classifier, Recipe
from bspmpi.models.resnet import ResNet

def build(data):
    return classifier(ResNet((1,), data.classes), Recipe(lr=0.4, lr_batch_size=256))
"""


def test_a_resnet_learns_the_demo_on_three_ranks(tmp_path):
    (tmp_path / "small.py").write_text(SMALL_RESNET)
    result = launch.train(3, "small.py", cwd=tmp_path, timeout=200)
    (out,) = tmp_path.glob("runs/small-*")

    assert result.stderr == ""
    for fact in ("3 on 1 node", "demo set", "63 (21 a rank)", "cdd,shm32", "samples/s", " left"):
        assert fact in result.stdout
    assert "flips" not in result.stdout
    assert result.stdout.count("epoch 1/") == 1
    assert re.search(r"load \d+%, compute \d+%, wait \d+%, exchange \d+%", result.stdout)
    last = launch.metrics(out, "val")[-1]
    assert last["samples"] == 360
    assert last["accuracy"] > 0.85
    assert {"normalisation/mean", "params/bn1/scale"} <= set(launch.saved(out))


def test_a_runs_config_repeats_it_and_resume_may_change_the_rank_count(table, tmp_path):
    first, again = tmp_path / "first", tmp_path / "again"
    launch.train(2, REGRESSION, "--data", table, "--out", first, "--batch-size", 60, "--steps", 5)
    assert tomllib.loads((first / "config.toml").read_text())["exchange"] == "cdd,shm32"
    launch.train(2, "--config", first / "config.toml", "--out", again)
    np.testing.assert_equal(launch.saved(again), launch.saved(first))

    launch.train(3, "--resume", "--out", first, "--epochs", 2)
    found = launch.saved(first)["params/dense/w"]
    np.testing.assert_allclose(found, regression.one_process(8)[:-1], atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet51"], "The zoo has: "),
        (["resnet50", "--exchange", "rign"], "Transports: ar, ring"),
        (["resnet50", "--exchange", "nccl"], "found no GPU for 3 ranks. Use --exchange auto"),
        (["resnet50", "--epoch", "3"], "Did you mean --epochs?"),
        (["resnet50", "--batch-size", "64"], "Pass 63 or 66."),
    ],
)
def test_bad_usage_gets_one_line_however_many_ranks(tmp_path, arguments, message):
    result = launch.train(3, *arguments, status=2, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not result.stdout
    assert not list(tmp_path.iterdir())


def test_no_mpi_library_says_what_to_install():
    env = {"MPI4PY_LIBMPI": "/nonexistent/libmpi.so"}
    (line,) = launch.train(None, "resnet50", status=2, env=env).stderr.splitlines()
    assert "pip install mpich" in line


def test_the_readmes_model_learns_the_demo_without_mpirun(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (launch.ROOT / "README.md").read_text(), re.S)
    (tmp_path / "net.py").write_text(code)
    launch.python(None, "-m", "bspmpi", "train", "net.py", cwd=tmp_path)
    assert launch.metrics(*tmp_path.glob("runs/*"), "val")[-1]["accuracy"] > 0.85


def test_the_own_loop_example_finds_the_weights():
    result = launch.python(2, launch.ROOT / "examples/own_loop.py")
    assert result.stdout == "1.000 -2.000 3.000\n"


@pytest.mark.parametrize(
    "path", sorted(launch.ROOT.glob("mpirun_configs/recipes/*.toml")), ids=lambda path: path.stem
)
def test_each_recipe_loads_and_builds_its_model(path):
    options = TrainOptions.of(read_toml(path))
    data = bspmpi.DataInfo({"classes": 10, "image_shape": (32, 32, 3)}.get)
    assert build_model(options.model, options.set, data).labels
    assert "bspmpi.data prepare" in path.read_text().partition(f" {options.data}")[0]
