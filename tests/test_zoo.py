"""The zoo and the examples. benchmarks/zoo.py trains the models that are too large for here."""

import importlib

import h5py
import jax
import jax.numpy as jnp
import launch
import numpy as np
import pytest
from PIL import Image

import bspmpi
from bspmpi.model import build_model
from bspmpi.models import ZOO

EXAMPLES = launch.ROOT / "examples"


@pytest.mark.parametrize(
    ("name", "settings", "side", "classes", "weights"),
    [  # torchvision's counts, the Wide-ResNet paper's, and TensorFlow's tutorial's
        ("resnet18", {}, 224, 1000, 11_689_512),
        ("resnet34", {}, 224, 1000, 21_797_672),
        ("resnet50", {}, 224, 1000, 25_557_032),
        ("resnet101", {}, 224, 1000, 44_549_160),
        ("resnet152", {}, 224, 1000, 60_192_808),
        ("alexnet", {}, 224, 1000, 61_100_840),
        ("googlenet", {}, 224, 1000, 6_624_904),
        ("vgg16", {}, 224, 1000, 138_357_544),
        ("wide-resnet", {}, 32, 10, 2_748_890),
        ("wide-resnet", {"depth": 28, "width": 10}, 32, 10, 36_479_194),
        ("lenet", {}, 28, 10, 3_274_634),
    ],
)
def test_weight_counts_are_the_published_ones(name, settings, side, classes, weights):
    shape = (side, side, 1 if name == "lenet" else 3)
    model = build_model(
        name, settings, bspmpi.DataInfo({"classes": classes, "image_shape": shape}.get)
    )
    batch = {"image": jnp.zeros((1, *shape)), "label": jnp.zeros(1, int)}
    params, _ = jax.eval_shape(model.init, jax.random.key(0), batch)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == weights


def test_a_command_lists_the_zoo(capsys):
    assert importlib.import_module("bspmpi.models.__main__").main([]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[:-2]] == list(ZOO)


def test_the_lstm_classifies_padded_tokens_and_ignores_the_padding(tmp_path, out):
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 30, (400, 6)) * (np.arange(6) < rng.integers(2, 7, (400, 1)))
    with h5py.File(tmp_path / "reviews.h5", "w") as file:
        file.update({"train/tokens": tokens, "train/labels": tokens[:, 0] > 15})
        file.update({"val/tokens": np.roll(np.pad(tokens, [(0, 0), (0, 3)]), 2, axis=1)})
        file["val/labels"] = tokens[:, 0] > 15
    options = {"set": {"width": 16}, "lr": 0.03, "steps": 60}
    result = bspmpi.fit("lstm", data=tmp_path / "reviews.h5", out=out, **options)
    assert result.validation["accuracy"] > 0.95


def test_a_gan_needs_no_labels_and_draws_its_samples(tmp_path, out):
    with h5py.File(tmp_path / "faces.h5", "w") as file:
        file["images"] = np.random.default_rng(0).integers(100, 110, (16, 7, 5), np.uint8)
    options = {"set": {"width": 2, "critic_steps": 2}, "batch_size": 8, "steps": 2}
    result = bspmpi.fit("wgan", data=tmp_path / "faces.h5", out=out, **options)
    assert max(abs(leaf).max() for leaf in jax.tree.leaves(result.params["critic"])) < 0.010001
    grid = np.asarray(Image.open(out / "samples/step-00000002.png"))
    assert grid.shape == (8 * 9, 8 * 7, 3)
    assert 100 < grid[1:8, 1:6].mean() < 110


@pytest.mark.parametrize("name", ["softmax", "flax_linen", "flax_nnx", "equinox_mlp"])
def test_each_librarys_example_learns_the_demo(out, name):
    if name == "flax_nnx":
        pytest.importorskip("flax.nnx", reason="this JAX has no NNX", exc_type=Exception)
    result = bspmpi.fit(str(EXAMPLES / f"{name}.py"), out=out, epochs=3)
    assert result.validation["accuracy"] > 0.8


def test_the_language_model_beats_guessing(out):
    example = EXAMPLES / "language_model.py"
    result = bspmpi.fit(str(example), data=f"{example}:lines", out=out, steps=40)
    assert result.validation["perplexity"] == pytest.approx(np.exp(result.validation["loss"]))
    assert result.validation["perplexity"] < 30


def test_the_segmentation_example_finds_the_strokes(out):
    example = EXAMPLES / "segmentation.py"
    result = bspmpi.fit(str(example), transform=f"{example}:transform", out=out, steps=40)
    assert result.validation["iou"] > 0.6


def test_the_script_example_stops_when_its_callback_says(tmp_path):
    result = launch.python(2, EXAMPLES / "script.py", cwd=tmp_path)
    *earlier, last = (x["accuracy"] for x in launch.metrics(*tmp_path.glob("runs/*"), "val"))
    assert max(earlier) <= 0.95 < last
    assert result.stdout.count(f"{last:.1%} after") == 1
