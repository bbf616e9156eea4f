"""Data that would quietly give a wrong result is refused, and ordinary data is not."""

import dataclasses

import h5py
import jax.numpy as jnp
import launch
import numpy as np
import pytest
import regression
from commands import evaluated, predicted, prepared
from reading import (
    VAL_X,
    VAL_Y,
    X,
    Y,
    as_arrays,
    as_images,
    batches,
    form,
    reading,
    seen_by_a_classifier,
    write,
)

import bspmpi
from bspmpi import UsageError
from bspmpi.loaders.spec import Needs

RNG = np.random.default_rng(0)
NAMES = np.array([b"ant", b"bee", b"cat", b"dog", b"eel"])
LINEAR = {"set": {"depth": 0}, "lr": 0.03, "batch_size": 16}


def with_labels(train, val=VAL_Y):
    return form() | {"train/labels": train, "val/labels": val}


def pictures(count):
    return RNG.integers(256, size=(count, 6, 6), dtype="u1")


def labels_seen(path, **options):
    data = as_images(path, **options)
    (batch,) = batches(dataclasses.replace(data.views["train"], train=False), [0], len(Y))
    return batch["label"], data.spec.class_names


def write_shards(folder, *parts):
    for number, (x, y) in enumerate(parts):
        write(folder / f"part-{number}.h5", {"x": x, "y": y})
    return folder


@pytest.mark.parametrize("stray", [255, 99_999, 999_999])
def test_a_stray_label_is_refused_unless_classes_confirms_it(tmp_path, stray):
    labels = np.where(np.arange(len(Y)) == 7, stray, Y)
    path = write(tmp_path / "a.h5", with_labels(labels))
    with pytest.raises(UsageError, match=f"jump from 3 to {stray}.* --classes {stray + 1}"):
        as_images(path)
    if stray == 255:
        np.testing.assert_array_equal(labels_seen(path, classes=256)[0], labels)


def test_validation_labels_that_are_shifted_up_are_refused(tmp_path):
    with pytest.raises(UsageError, match="from 1 to 4, but validation labels from 2 to 5"):
        as_images(write(tmp_path / "a.h5", with_labels(Y + 1, VAL_Y + 2)))


def test_splits_that_count_from_0_and_from_1_are_refused_even_with_a_class_absent(tmp_path):
    path = write(tmp_path / "a.h5", with_labels(Y, np.where(VAL_Y == 1, 0, VAL_Y) + 1))
    with pytest.raises(UsageError, match=r"Count both from 0.* --classes 5"):
        as_images(path)
    assert as_images(path, classes=5).spec.labels.classes == 5


@pytest.mark.parametrize("classes", [2, 4])
def test_shards_that_count_from_0_and_from_1_are_refused(tmp_path, classes):
    labels = Y % classes
    folder = write_shards(tmp_path, (X[:24], labels[:24]), (X[24:], labels[24:] + 1))
    with pytest.raises(UsageError, match="Count them all from 0"):
        as_images(folder)


def test_shards_that_are_sorted_by_class_are_ordinary(tmp_path):
    labels = np.sort(np.arange(48) % 3)
    folder = write_shards(tmp_path, (X[:24], labels[:24]), (X[24:], labels[24:]))
    np.testing.assert_array_equal(labels_seen(folder)[0], labels)


@pytest.mark.parametrize(
    ("train", "val", "first", "classes"),
    [
        (np.resize([1, 2, 3, 4, 5, 7], 48), np.resize([1, 2, 7], 16), 1, 7),
        (np.array([0] * 45 + [1, 1, 2]), np.resize([0, 1], 16), 0, 3),
        (np.array([0] + [1, 2] * 23 + [1]), np.resize([1, 2], 16), 0, 3),
    ],
    ids=["a gap", "a rare last class", "a rare first class"],
)
def test_gaps_imbalance_and_classes_that_validation_lacks_are_ordinary(
    tmp_path, train, val, first, classes
):
    found, names = labels_seen(write(tmp_path / "a.h5", with_labels(train, val)))
    np.testing.assert_array_equal(found, train - first)
    assert len(names) == classes


def test_more_names_than_labels_from_1_is_refused_and_either_cure_works(tmp_path):
    arrays = with_labels(Y + 1, VAL_Y + 1)
    path = write(tmp_path / "a.h5", arrays | {"classes": NAMES})
    with pytest.raises(UsageError, match=r"pass --classes 5.* take the unused names out"):
        as_images(path)
    found, names = labels_seen(path, classes=5)
    assert [names[k] for k in found] == [x.decode() for x in NAMES[Y + 1]]
    found, names = labels_seen(write(tmp_path / "b.h5", arrays | {"classes": NAMES[:4]}))
    assert [names[k] for k in found] == [x.decode() for x in NAMES[Y]]


def test_a_class_name_that_occurs_twice_keeps_both_classes(tmp_path):
    listed = np.array([b"crane", b"bee", b"crane", b"dog"])
    path = write(tmp_path / "a.h5", form() | {"classes": listed})
    for source in (path, prepared(path, tmp_path / "b.h5")):
        found, names = labels_seen(source)
        np.testing.assert_array_equal(found, Y)
        assert names == ("crane", "bee", "crane", "dog")


def test_regression_targets_are_not_taken_for_classes(tmp_path, out, capsys):
    targets = np.concatenate([np.arange(200), RNG.integers(200, size=150)])
    path = write(tmp_path / "a.h5", {"x": RNG.normal(size=(350, 3)), "y": targets})
    with pytest.raises(UsageError, match="200 values in 350 samples, like the targets of a regr"):
        bspmpi.fit("mlp", data=path, out=out)
    bspmpi.fit("mlp", data=path, out=out, classes=200, steps=1, **LINEAR)
    assert "200 classes" in capsys.readouterr().out


SCALES = {
    "0 to 1 and 0 to 255": (lambda x: x.astype("f4") / 255, lambda x: x.astype("f4")),
    "8 and 12 bits": (lambda x: x.astype("u2"), lambda x: x.astype("u2") * 16),
    "centred and raw": (lambda x: x.astype("f4") - 120, lambda x: x.astype("f4")),
    "standardised and 0 to 1": (lambda x: (x - 120.0) / 70, lambda x: x / 255),
}


@pytest.mark.parametrize("name", SCALES)
def test_shards_on_different_scales_are_refused(tmp_path, name):
    one, other = SCALES[name]
    folder = write_shards(tmp_path, (one(X[:24]), Y[:24]), (other(X[24:]), Y[24:]))
    with pytest.raises(UsageError, match=r"part-\d\.h5 .* one scale"):
        as_images(folder)


@pytest.mark.parametrize("name", list(SCALES)[1:])
@pytest.mark.parametrize("order", [1, -1])
def test_splits_on_different_scales_are_refused(tmp_path, name, order):
    one, other = SCALES[name][::order]
    path = write(tmp_path / "a.h5", form() | {"train/images": one(X), "val/images": other(VAL_X)})
    with pytest.raises(UsageError, match="one scale"):
        as_images(path)


def test_one_pixel_just_over_1_and_dark_images_are_ordinary(tmp_path):
    images = X.astype("f4") / 255
    images[0, 0, 0, 0] = 1.01
    dark = VAL_X // 12
    arrays = form() | {"train/images": images, "val/images": dark.astype("f4") / 255}
    seen = seen_by_a_classifier(write(tmp_path / "a.h5", arrays))
    np.testing.assert_allclose(seen["val"][0]["image"], dark, atol=1e-4)
    np.testing.assert_allclose(seen["mean"], X.mean((0, 1, 2)), atol=0.01)
    shards = (X[:24].astype("f4"), Y[:24]), ((X[24:] // 12).astype("f4"), Y[24:])
    assert as_images(write_shards(tmp_path / "shards", *shards)).views["train"].count == 48


@pytest.mark.parametrize("fault", ["a hot pixel", "a mark for no data", "varying brightness"])
def test_stray_pixels_and_varying_brightness_are_no_other_scale(tmp_path, fault):
    images = np.random.default_rng(3).uniform(0, 4000, (256, 6, 6, 1)).astype("f4")
    if fault == "varying brightness":
        images *= np.random.default_rng(3).lognormal(0, 0.6, (256, 1, 1, 1))
    else:
        images[0, 0, 0] = 65535 if fault == "a hot pixel" else -9999
    shards = [(part, np.arange(8) % 4) for part in np.split(images, 32)]
    assert as_images(write_shards(tmp_path, *shards)).views["train"].count == 256


def test_even_one_image_is_brought_to_the_training_scale_or_refused(tmp_path, out):
    path = write(tmp_path / "a.h5", form(images=lambda x: x / 255))
    bspmpi.fit("mlp", data=path, out=out, steps=5, **LINEAR)
    image = np.maximum(VAL_X[:1], 128 * (VAL_X[:1] > 100) + 127).astype("f4")
    bright, in_bytes, standardised = (
        write(tmp_path / f"{number}.h5", {"images": images})
        for number, images in enumerate([image / 250, image * 1.02, (image - 180) / 60])
    )
    for found, expected in zip(
        *(predicted(out, x)[0]["top"] for x in (bright, in_bytes)), strict=True
    ):
        assert found["probability"] == pytest.approx(expected["probability"], abs=1e-4)
    with pytest.raises(UsageError, match="one scale"):
        predicted(out, standardised)


def test_rows_of_another_width_or_with_a_gap_get_no_prediction(tmp_path, out):
    x = RNG.normal(size=(48, 5))
    bspmpi.fit("mlp", data=write(tmp_path / "a.h5", {"x": x, "y": Y}), out=out, steps=1, **LINEAR)
    with pytest.raises(UsageError, match="has 1 feature, but the training data has 5"):
        predicted(out, write(tmp_path / "b.h5", {"x": x[:, :1]}))
    x[3, 2] = np.nan
    with pytest.raises(UsageError, match=r"c\.h5\[3\] gives NaN"):
        predicted(out, write(tmp_path / "c.h5", {"x": x}))


def test_overlap_is_judged_by_whole_samples(tmp_path):
    def checked(name, train, val):
        arrays = {f"train/{k}": x for k, x in train.items()}
        arrays |= {f"val/{k}": x for k, x in val.items()}
        as_arrays(write(tmp_path / name, arrays)).check_held_out()

    same = {"y": np.eye(3)[np.repeat(np.arange(3), 20)], "row": np.arange(60)}
    checked("apart.h5", *(same | {"x": RNG.random((60, 1), "f4")} for _ in range(2)))
    tokens = {"attention_mask": np.ones((60, 8), int), "ids": RNG.integers(99, size=(60, 8))}
    with pytest.raises(UsageError, match="overlaps its training data"):
        checked("copied.h5", tokens, tokens)


def test_flat_images_are_read_by_following_the_advice(tmp_path):
    path = write(tmp_path / "a.h5", form(images=lambda x: x[..., 0].reshape(len(x), -1)))
    with pytest.raises(UsageError, match=r"--images NAME.* --layout 16x16"):
        as_images(path)
    seen = seen_by_a_classifier(path, images="images", layout="32x32")
    np.testing.assert_array_equal(seen["val"][0]["image"], VAL_X[..., :1])


def test_mirror_images_are_told_apart_whatever_the_path_says(tmp_path, out):
    labels = np.arange(160) % 2
    images = pictures(160) // 8
    images[labels == 0, :, :2] += 200
    images[labels == 1, :, -2:] += 200
    arrays = {"train/x": images[:128], "train/y": labels[:128]}
    path = write(tmp_path / "fashion/a.h5", arrays | {"val/x": images[128:], "val/y": labels[128:]})
    result = bspmpi.fit("mlp", data=path, out=out, augment=True, steps=20, **LINEAR)
    assert result.validation["accuracy"] == 1


def test_the_flip_attribute_of_any_one_file_is_read(tmp_path):
    folder = write_shards(tmp_path, (X[:24], Y[:24]), (X[24:], Y[24:]))
    assert not as_images(folder).spec.crop.flip
    with h5py.File(write(folder / "part-2.h5", {"x": VAL_X, "y": VAL_Y}), "a") as file:
        file.attrs["bspmpi_flip"] = True
    assert as_images(folder).spec.crop.flip


SPLITS_AT_RANDOM = """
import numpy as np

def data(split):
    x = np.random.default_rng(0).normal(size=(400, 4))
    order = np.random.default_rng({seed}).permutation(400)
    rows = order[:300] if split == "train" else order[300:]
    return [dict(x=x[k], y=int(x[k, 0] > 0)) for k in rows]
"""


@pytest.mark.parametrize("how", ["a link", "the same file", "a part", "an unseeded split"])
def test_validating_on_training_samples_is_refused(tmp_path, out, how):
    options = {"data": write(tmp_path / "a.h5", {"train/x": X, "train/y": Y})}
    if how == "a link":
        with h5py.File(options["data"], "a") as file:
            file["val"] = h5py.SoftLink("/train")
    elif how == "the same file":
        options["val_data"] = options["data"]
    elif how == "a part":
        options["val_data"] = write(tmp_path / "b.h5", {"x": X[5:20] / 255, "y": Y[5:20]})
    else:
        (tmp_path / "mine.py").write_text(SPLITS_AT_RANDOM.format(seed=""))
        options["data"] = f"{tmp_path}/mine.py:data"
    with pytest.raises(UsageError, match="overlaps its training data"):
        bspmpi.fit("mlp", out=out, **options)
    assert not out.exists()


def test_a_function_that_ignores_the_split_is_named_and_picks_no_checkpoint(tmp_path, out, capsys):
    code = SPLITS_AT_RANDOM.format(seed=1).replace('split == "train"', "True")
    (tmp_path / "mine.py").write_text(code)
    bspmpi.fit("mlp", data=f"{tmp_path}/mine.py:data", out=out, steps=1, **LINEAR)
    assert bspmpi.fit(out=out, resume=True, steps=2).validation["samples"] == 300
    assert capsys.readouterr().out.count("nothing is held out") == 2
    with pytest.raises(UsageError, match="no best checkpoint"):
        bspmpi.load(out, best=True)


def test_a_seeded_split_a_few_duplicates_and_data_of_few_values_are_ordinary(tmp_path):
    (tmp_path / "mine.py").write_text(SPLITS_AT_RANDOM.format(seed=1))
    repeats = form() | {"val/images": np.concatenate([X[:2], VAL_X[2:]])}
    bits = RNG.integers(2, size=(300, 3))
    few = {"train/x": bits[:200], "train/y": bits[:200, 0], "val/x": bits[200:]}
    few["val/y"] = bits[200:, 0]

    sources = (
        f"{tmp_path}/mine.py:data",
        write(tmp_path / "a.h5", repeats),
        write(tmp_path / "b.h5", few),
    )
    for source, count in zip(sources, (100, 16, 100), strict=True):
        data = as_arrays(source)
        data.check_held_out()
        assert data.views["val"].count == count


def test_a_test_split_is_reported_but_picks_no_checkpoint_unless_asked(tmp_path, out):
    path = write(tmp_path / "a.h5", form("x_train y_train x_test y_test"))
    for data in (path, prepared(path, tmp_path / "b.h5")):
        run = out / data.stem
        result = bspmpi.fit("mlp", data=data, out=run, steps=2, eval_every=1, **LINEAR)
        assert result.validation["samples"] == 16
        with pytest.raises(UsageError, match="no best checkpoint"):
            bspmpi.load(run, best=True)
    bspmpi.fit("mlp", data=path, out=out / "asked", steps=2, monitor="loss", **LINEAR)
    assert bspmpi.load(out / "asked", best=True).step == 2


def test_features_of_very_different_sizes_are_standardised(tmp_path, out):
    x = RNG.normal(size=(300, 3))
    stored, y = x * [1e-3, 1e4, 0] + [5, 0, 7], x[:, 0] > 0
    arrays = {"train/x": stored[:200], "train/y": y[:200], "val/x": stored[200:], "val/y": y[200:]}
    result = bspmpi.fit("mlp", data=write(tmp_path / "a.h5", arrays), out=out, steps=90, **LINEAR)
    assert result.validation["accuracy"] > 0.9
    levels = bspmpi.load(out).normalisation
    np.testing.assert_allclose(levels["std"], [*stored[:200, :2].std(0), 1], 1e-3)
    assert evaluated(out)["loss"] == pytest.approx(result.validation["loss"])


@pytest.mark.parametrize("fault", ["NaN", "no weight"])
def test_a_validation_with_no_finite_loss_picks_and_reaches_nothing(fit, out, capsys, fault):
    def loss(params, state, batch, key, train):
        losses, (state, _) = regression.loss(params, state, batch, key, train)
        metrics = {"error": jnp.zeros_like(losses)}
        if not train and fault == "NaN":
            losses = losses.at[3].set(jnp.nan)
        elif not train:
            metrics["weight"] = jnp.zeros_like(losses)
        return losses, (state, metrics)

    options = {"monitor": "error:min", "stop_at": 0.1, "eval_every": 1, "steps": 3}
    assert fit(regression.build(None, loss), **options).step == 3
    assert launch.metrics(out, "val")[0]["loss"] is None
    assert "picks no checkpoint and reaches no target" in capsys.readouterr().out
    with pytest.raises(UsageError, match="no best checkpoint"):
        bspmpi.load(out, best=True)


@pytest.mark.parametrize("ignored", [-1, 4, 255, np.resize([254, 255], 48)])
def test_a_model_with_its_own_loss_may_have_a_label_to_ignore(tmp_path, ignored):
    labels = np.where(np.arange(len(Y)) % 9, Y, ignored)
    data = reading(write(tmp_path / "a.h5", {"x": X, "y": labels}), classes=4)
    assert data.info.classes == 4
    data.resolve(Needs())
    np.testing.assert_array_equal(data.views["train"].take("y", np.arange(len(Y))), labels)


def test_a_model_with_its_own_loss_may_have_a_class_for_each_position(tmp_path):
    targets = RNG.integers(2, size=(48, 30))
    data = reading(write(tmp_path / "a.h5", {"x": X, "y": targets}), classes=2)
    assert data.info.classes == 2
    data.resolve(Needs())
    np.testing.assert_array_equal(data.views["train"].take("y", np.arange(48)), targets)
