"""`evaluate` and `predict`, against NumPy and scikit-learn."""

import json

import h5py
import launch
import numpy as np
import pytest
import reading
import regression
from commands import evaluated
from PIL import Image
from sklearn import metrics as sklearn

import bspmpi
from bspmpi import data, predict

NAMES = ["ant", "bee\x1b[31m", "cat"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Photographs of three classes, prepared, and a linear classifier trained on them."""
    home, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for split, count in (("train", 12), ("val", 7)):
        for number, name in enumerate(NAMES):
            (folder := home / "photos" / split / name).mkdir(parents=True)
            for k in range(count):
                pixels = rng.integers(200, size=(20 + k, 30, 3)) + 4 * np.eye(3)[number]
                Image.fromarray(pixels.astype("u1")).save(folder / f"{k}.png")
    assert data.main(["prepare", str(home / "photos"), str(home / "set.h5"), "--size", "10"]) == 0
    options = {"set": {"depth": 0}, "image_size": 8, "batch_size": 4, "steps": 30}
    bspmpi.fit("mlp", data=home / "set.h5", out=home / "run", **options)
    return home


def expected(home):
    """The validation labels, and each image's probabilities."""
    trained = bspmpi.load(home / "run")
    with h5py.File(home / "set.h5", locking=False) as file:
        images, labels = file["val/images"][:, 1:9, 1:9], file["val/labels"][:]
    x = (images - trained.normalisation["mean"]) / trained.normalisation["std"]
    odds = np.exp(x.reshape(21, -1) @ trained.params["fc"]["kernel"] + trained.params["fc"]["bias"])
    return labels, odds / odds.sum(1, keepdims=True)


def test_evaluating_on_other_ranks_counts_each_sample_once(home, tmp_path):
    result = launch.python(2, "-m", "bspmpi.evaluate", home / "run", "--json", tmp_path / "x.json")
    found, (labels, shares) = json.loads((tmp_path / "x.json").read_text()), expected(home)
    assert found["loss"] == pytest.approx(sklearn.log_loss(labels, shares), 1e-4)
    assert found["accuracy"] == pytest.approx(launch.metrics(home / "run", "val")[-1]["accuracy"])
    assert found["confusion"] == sklearn.confusion_matrix(labels, shares.argmax(1)).tolist()
    table = [[x[key] for x in found["classes"]] for key in ("precision", "recall", "f1", "samples")]
    np.testing.assert_allclose(
        table, sklearn.precision_recall_fscore_support(labels, shares.argmax(1), average=None)
    )
    assert result.stdout.count("confusion matrix") == 1
    assert "\x1b" not in result.stdout
    assert "one class" not in result.stdout


def test_other_data_is_matched_to_the_classes_by_name(home, tmp_path, capsys):
    with h5py.File(home / "set.h5", locking=False) as file:
        image = file["val/images"][0]
    names = np.array(["cat", "ant"], h5py.string_dtype())
    arrays = {"x_test": [image] * 3, "y_test": [0, 0, 1], "classes": names}
    found = evaluated(home / "run", data=reading.write(tmp_path / "test.h5", arrays))
    assert [x["samples"] for x in found["classes"]] == [1, 0, 2]
    assert "every prediction is one class" in capsys.readouterr().out

    arrays["classes"] = np.array(["cat", "dog"], h5py.string_dtype())
    with pytest.raises(bspmpi.UsageError, match="the class 'dog', which is not among"):
        evaluated(home / "run", data=reading.write(tmp_path / "dogs.h5", arrays))


def test_a_plain_model_is_evaluated_with_its_own_metrics(fit, out, tmp_path):
    result = fit(regression.weighted, steps=2)
    with pytest.raises(bspmpi.UsageError, match="--model"):
        evaluated(out)
    found = evaluated(out, model="regression:weighted", batch_size=7)
    assert {name: found[name] for name in result.validation} == pytest.approx(result.validation)


def test_files_and_hdf5_are_predicted_as_in_validation_without_the_training_data(home, tmp_path):
    _, shares = expected(home)
    with h5py.File(home / "set.h5", locking=False) as file:
        unlabelled = reading.write(tmp_path / "new.h5", {"x": file["val/images"][:] / 255})
    moved = (home / "set.h5").rename(home / "moved.h5")
    try:
        inputs = [home / "run", home / "photos/val", unlabelled, "--json", tmp_path / "x.json"]
        assert predict.main(list(map(str, inputs))) == 0
    finally:
        moved.rename(home / "set.h5")
    results = json.loads((tmp_path / "x.json").read_text())
    found = np.array(
        [[{x["class"]: x["probability"] for x in r["top"]}[n] for n in NAMES] for r in results]
    )
    np.testing.assert_allclose(found[21:], shares, atol=1e-4)
    np.testing.assert_allclose(np.sort(found[:21], 0), np.sort(shares, 0), atol=1e-4)
    assert results[0]["image"].endswith("val/ant/0.png")


@pytest.mark.parametrize(
    ("name", "message"), [("no.png", "no file"), ("run/config.toml", "not an image")]
)
def test_a_file_that_is_no_image_gets_one_line(home, capsys, name, message):
    assert predict.main([str(home / "run"), str(home / name)]) == 2
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert message in line
    assert not printed.out


def test_a_classifier_of_rows_keeps_its_class_names_through_evaluate_and_predict(
    out, tmp_path, capsys
):
    names, x = np.array(["ant", "bee", "cat"], h5py.string_dtype()), np.eye(3, dtype="f4")
    path = reading.write(
        tmp_path / "rows.h5", {"x": np.tile(x, (4, 1)), "labels": np.tile(names, 4)}
    )
    bspmpi.fit("mlp", data=path, out=out, set={"depth": 0}, lr=0.3, steps=20)
    other = reading.write(
        tmp_path / "other.h5", {"x": x[1:], "labels": [0, 1], "classes": names[1:]}
    )
    assert evaluated(out, data=other)["confusion"] == [[0, 0, 0], [0, 1, 0], [0, 0, 1]]
    capsys.readouterr()
    assert predict.main([str(out), str(reading.write(tmp_path / "new.h5", {"x": x[::-1]}))]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == [
        "cat",
        "bee",
        "ant",
    ]
