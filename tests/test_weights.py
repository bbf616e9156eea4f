"""Starting from weights, and loading and exporting them."""

import collections
import json

import huggingface_hub
import jax
import launch
import numpy as np
import pytest
import reading
import regression
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view

import bspmpi
from bspmpi import export
from bspmpi.models.resnet import ResNet
from bspmpi.storage.weights import read_weights

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)


def tiny_resnet(data):
    return bspmpi.classifier(ResNet((1,), data.classes))


def torch_weights(classes=7):
    """A ResNet of one block, under torchvision's names and in its layout."""
    rng, weights = np.random.default_rng(0), {}
    layers = {
        ("conv1", "bn1"): (64, 3, 7, 7),
        ("layer1.0.conv1", "layer1.0.bn1"): (64, 64, 1, 1),
        ("layer1.0.conv2", "layer1.0.bn2"): (64, 64, 3, 3),
        ("layer1.0.conv3", "layer1.0.bn3"): (256, 64, 1, 1),
        ("layer1.0.downsample.0", "layer1.0.downsample.1"): (256, 64, 1, 1),
    }
    for (conv, norm), shape in layers.items():
        weights[f"{conv}.weight"] = rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5
        for part in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{part}"] = rng.uniform(0.2, 1, shape[0])
    weights |= {"fc.weight": rng.normal(size=(classes, 256)), "fc.bias": rng.normal(size=classes)}
    counters = {f"{norm}.num_batches_tracked": np.zeros((), np.int64) for _, norm in layers}
    return {name: array.astype("f4") for name, array in weights.items()} | counters


def torch_logits(weights, x):
    """PyTorch's forward pass, in NumPy, with channels first."""

    def windows(x, size, stride):
        padded = np.pad(x, [(0, 0), (0, 0), *[(size // 2,) * 2] * 2])
        return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]

    def unit(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        y = np.einsum("nchwij,ocij->nhwo", windows(x, kernel.shape[2], stride), kernel)
        y = (y - weights[f"{norm}.running_mean"]) / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        return (y * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]).transpose(0, 3, 1, 2)

    y = x = windows(unit(x, "conv1", "bn1", 2).clip(0), 3, 2).max((4, 5))
    for k in (1, 2, 3):
        y = unit(y if k == 1 else y.clip(0), f"layer1.0.conv{k}", f"layer1.0.bn{k}")
    x = (y + unit(x, "layer1.0.downsample.0", "layer1.0.downsample.1")).clip(0)
    return x.mean((2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository as timm's are, which the hub's client hands over."""
    safetensors.numpy.save_file(torch_weights(), tmp_path / "model.safetensors")
    config = {"architecture": "resnet50", "pretrained_cfg": {"mean": MEAN, "std": STD}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: tmp_path / name)
    return tmp_path


def test_torchvisions_weights_give_pytorchs_logits(hub):
    arrays, x = (
        read_weights("timm/tiny").arrays,
        np.random.default_rng(1).normal(size=(2, 3, 20, 17)),
    )
    variables = {}
    for name, array in arrays.items():
        *path, leaf = name.removeprefix("model_state/").split("/")
        node = variables
        for key in path:
            node = node.setdefault(key, {})
        node[leaf] = array
    found = jax.jit(lambda x: ResNet((1,), 7).apply(variables, x, False))(x.transpose(0, 2, 3, 1))
    np.testing.assert_allclose(found, torch_logits(torch_weights(), x), atol=1e-3)


def test_init_takes_the_body_and_normalisation_and_replaces_the_head(hub, out, tmp_path, capsys):
    grey = reading.write(tmp_path / "grey.h5", reading.form(images=lambda x: x[..., 0]))
    bspmpi.fit(tiny_resnet, data=grey, init="timm/tiny", out=out, lr=0, steps=1, batch_size=8)
    assert "replaced the head (fc) with a new one for 4 classes" in capsys.readouterr().out
    (hub / "model.safetensors").unlink()
    bspmpi.fit(tiny_resnet, out=out, resume=True, steps=2)
    np.testing.assert_allclose(bspmpi.load(out).normalisation["std"], np.array(STD) * 255)

    assert export.main([str(out), str(tmp_path / "back.safetensors"), "--torch"]) == 0
    back, first = safetensors.numpy.load_file(tmp_path / "back.safetensors"), torch_weights()
    assert back.keys() == first.keys()
    assert back["fc.weight"].shape == (4, 256)
    for name in first:
        if "fc" not in name and "running" not in name:
            np.testing.assert_array_equal(back[name], first[name])
    np.testing.assert_equal(
        read_weights(str(tmp_path / "back.safetensors")).arrays, bspmpi.load(out).arrays
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda old: old[:-99], "not a whole safetensors file"),
        (
            "model.safetensors",
            lambda old: old.replace(b"bn2.bias", b"se2.bias"),
            "has layer1.0.se2",
        ),
        (
            "config.json",
            lambda old: old.replace(b"resnet50", b"resnetblur50"),
            "not a plain ResNet",
        ),
        ("weights.pth", lambda _: b"", "is a pickle"),
    ],
)
def test_weights_that_do_not_fit_are_refused(hub, name, change, message):
    path = hub / name
    path.write_bytes(change(path.read_bytes() if path.exists() else None))
    with pytest.raises(bspmpi.UsageError, match=message):
        read_weights(str(hub if name == "config.json" else path))


def test_a_run_and_its_export_each_start_another(fit, out, tmp_path):
    first, file = fit(steps=3), tmp_path / "weights.safetensors"
    bspmpi.load(out).export(file)
    np.testing.assert_equal(
        safetensors.numpy.load_file(file)["params/dense/w"], first.params["dense"]["w"]
    )
    for number, source in enumerate((out, file)):
        still = bspmpi.Model(regression.init, regression.loss)
        second = fit(still, init=source, lr=0, steps=1, out=tmp_path / f"again{number}")
        np.testing.assert_array_equal(regression.flat(second.params), regression.flat(first.params))
        assert second.state["calls"] == 4
    with pytest.raises(bspmpi.UsageError, match="another model: there, model_state/key"):
        fit(regression.noisy, init=file, out=tmp_path / "other")


def test_a_format_1_checkpoint_loads_with_no_mpi():
    code = "import bspmpi, sys; print(bspmpi.load(sys.argv[1]).step, 'mpi4py' in sys.modules)"
    assert launch.python(None, "-c", code, launch.ROOT / "tests/data/run-v1").stdout == "3 False\n"


def test_weights_load_into_a_given_structure():
    trained = bspmpi.load(launch.ROOT / "tests/data/run-v1")
    dense = collections.namedtuple("Dense", "w b")(np.zeros(5, "f8"), np.zeros((), "f8"))
    found = trained.like({"dense": dense})[0]["dense"]
    assert found.w.dtype == np.float64
    np.testing.assert_array_equal(found.w, trained.params["dense"]["w"])
