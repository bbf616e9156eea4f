"""Runs that release 0.2.0 wrote still mean what they meant. See data/README.md."""

import json
import shutil

import launch
import numpy as np
import pytest
from commands import evaluated, probabilities

import bspmpi
from bspmpi.storage import version1

RELEASED = launch.ROOT / "tests/data/released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
TOLERANCE = {"rel": 1e-5, "abs": 1e-5}
ONE_RANK = [name for name in EXPECTED if name != "local"]
OWN_CODE = ["plain", "autoencoder", "prepared"]
CLASSIFIED = {
    "images": "images.h5",
    "local": "images.h5",
    "signs": "signs.h5",
    "prepared": "prepared.h5",
}


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "moved")


def trust(name):
    return {"trust_code": True} if name in OWN_CODE else {}


def assert_weights(run, name, when):
    prefix = f"{name}/{when}/"
    with np.load(RELEASED / "weights.npz") as file:
        expected = {key.removeprefix(prefix): file[key] for key in file if key.startswith(prefix)}
    found = launch.saved(run)
    assert {key for key in found if key.startswith("params/")} == set(expected)
    for key, array in expected.items():
        np.testing.assert_allclose(found[key], array, rtol=1e-5, atol=1e-6, err_msg=key)


def assert_includes(found, expected):
    for key, value in expected.items():
        if isinstance(value, float):
            assert found[key] == pytest.approx(value, **TOLERANCE), key
        else:
            assert found[key] == value, key


def assert_ends_as_released(run, name):
    assert_weights(run, name, "final")
    for line, expected in zip(launch.metrics(run), EXPECTED[name]["metrics"], strict=True):
        assert_includes(line, expected)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_run_loads(project, name):
    trained = bspmpi.load(project / "runs" / name)
    assert trained.step == 3
    assert list(trained.class_names) == EXPECTED[name]["class_names"]
    with np.load(RELEASED / "weights.npz") as file:
        keys = [key for key in file if key.startswith(f"{name}/saved/params/")]
        assert keys
        for key in keys:
            leaf = trained.params
            for part in key.split("/")[3:]:
                leaf = leaf[part]
            np.testing.assert_array_equal(leaf, file[key])


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_run_evaluates_to_the_same_numbers(project, name):
    assert_includes(evaluated(project / "runs" / name, **trust(name)), EXPECTED[name]["evaluate"])


def test_a_run_on_a_prepared_file_evaluates_alike_on_the_raw_file(project):
    found = evaluated(project / "runs/prepared", data=project / "raw.h5", trust_code=True)
    assert_includes(found, EXPECTED["prepared"]["evaluate"])


@pytest.mark.parametrize("name", CLASSIFIED)
def test_a_released_run_predicts_the_same_probabilities(project, name):
    found = probabilities(project / "runs" / name, project / CLASSIFIED[name], **trust(name))
    np.testing.assert_allclose(found, EXPECTED[name]["predict"], atol=1e-5)


@pytest.mark.parametrize("name", ONE_RANK)
def test_a_released_run_resumes_to_the_end_of_the_unbroken_run(project, name):
    lines = []
    bspmpi.fit(out=project / "runs" / name, resume=True, callbacks=[lines.append], **trust(name))
    assert [line.step for line in lines] == [4, 6, 6]
    assert_ends_as_released(project / "runs" / name, name)


@pytest.mark.parametrize("name", ONE_RANK)
def test_a_released_config_repeats_its_run(project, out, name):
    bspmpi.fit(config=project / "runs" / name / "config.toml", out=out, **trust(name))
    assert_ends_as_released(out, name)
    assert_weights(project / "runs" / name, name, "saved")


def test_a_released_local_rule_resumes_between_two_exchanges(project):
    launch.train(2, "--out", project / "runs/local", "--resume")
    assert_ends_as_released(project / "runs/local", "local")


def test_a_released_config_repeats_a_local_rule(project, out):
    launch.train(2, "--config", project / "runs/local/config.toml", "--out", out)
    assert_ends_as_released(out, "local")


@pytest.mark.parametrize("source", ["images.safetensors", "runs/images"])
def test_released_weights_start_a_new_run(project, out, source):
    options = {"set": {"depth": 0}, "batch_size": 8, "steps": 1, "lr": 0, "seed": 1}
    result = bspmpi.fit(
        "mlp", data=project / "images.h5", init=project / source, out=out, **options
    )
    assert_weights(out, "images", "saved")
    loss = EXPECTED["images"]["evaluate"]["loss"]
    assert result.validation["loss"] == pytest.approx(loss, **TOLERANCE)


def test_a_released_diloco_config_keeps_its_outer_optimizer():
    table = version1.config_table({"exchange": "diloco,ring16"})
    assert table["exchange"] == "diloco,outer_lr=0.7,outer_momentum=0.9,ring16"
