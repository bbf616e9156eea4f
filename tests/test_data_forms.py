"""Files as people write them give the clean file's batches, or a refusal that names the cause."""

import fcntl
import shutil

import cv2
import h5py
import numpy as np
import pytest
from launch import ROOT
from reading import (
    CLEAN,
    VAL_X,
    VAL_Y,
    X,
    Y,
    as_arrays,
    as_images,
    assert_reads_like_clean,
    batches,
    form,
    reading,
    seen_by_a_classifier,
    write,
)  # fmt: skip

from bspmpi import UsageError

WORDS = np.array([b"class 1", b"class 2", b"class 10", b"class 11"])
HICKLES = sorted(ROOT.glob("tests/data/theano-mpi/*"))


def encoded(images):
    files = np.empty(len(images), h5py.vlen_dtype("u1"))
    files[:] = [cv2.imencode(".png", image[..., ::-1])[1].ravel() for image in images]
    return files


SAME = {
    "keras names": form("x_train y_train x_test y_test"),
    "camel case": form("trainX trainY validX validY"),
    "glued": form("XTRAIN YTRAIN xval yval"),
    "capitals": form("Train/Images Train/Labels Validation/Images Validation/Labels"),
    "nested": form("set/training/data set/training/target set/dev/data set/dev/target"),
    "split last": form("images/train labels/train images/test labels/test"),
    "only val named": form("images labels test_images test_labels"),
    "class list": form("train_set_x train_set_y test_set_x test_set_y") | {"list_classes": WORDS},
    "extras": form() | {"train/ids": Y + 7, "mean": X[0], "test/images": X, "test/labels": Y},
    "a name a sample": form() | {"train/class_names": WORDS[Y], "val/class_names": WORDS[VAL_Y]},
    "own class lists": form()
    | {"train/classes": WORDS, "val/classes": WORDS[::-1], "val/labels": 3 - VAL_Y},
    "channels first": form(images=lambda a: a.transpose(0, 3, 1, 2)),
    "samples last": form(images=lambda a: a.transpose(1, 2, 3, 0)),
    "floats to 1": form(images=lambda a: a.astype("f4") / 255),
    "doubles to 1": form(images=lambda a: a / 255),
    "doubles to 255": form(images=lambda a: a.astype("f8")),
    "big-endian": form(images=lambda a: a.astype(">i2"), labels=lambda a: a.astype(">i4")),
    "png files": form(images=encoded),
    "from 1": form(labels=lambda a: a + 1),
    "one-hot": form(labels=lambda a: np.eye(4, dtype="f4")[a]),
    "one-hot columns": form(labels=lambda a: np.eye(4)[a].T),
    "column": form(labels=lambda a: a.astype("f8")[:, None]),
    "row": form(labels=lambda a: a[None]),
    "fixed strings": form(labels=lambda a: WORDS[a]),
    "unicode": form(labels=lambda a: np.array(["a", "b", "é", "ü"], h5py.string_dtype())[a]),
    "large ids": form(labels=lambda a: 10**6 * (a + 1)),
}
REFUSED = {
    "48 images, but 47 labels": form(labels=lambda a: a[:-1]),
    "single class": form(labels=np.zeros_like),
    "no samples": form(images=lambda a: a[:0], labels=lambda a: a[:0]),
    "fractional": form(labels=lambda a: a + 0.5),
    "go down to -1": form(labels=lambda a: a - 1),
    "not one-hot": form(labels=lambda a: np.ones((len(a), 4))),
    "sample 0 of /train/images .* not finite": form(images=lambda a: a * np.nan),
    "no labels .* --labels NAME": {"train/images": X, "train/ids": Y},
    "fine_labels or .* --labels NAME": {"x": X, "fine_labels": Y, "rough_labels": Y // 2},
    "left or right.* --images NAME": {"left": X, "right": X, "y": Y},
    "first or last. Pass --layout": {"x": X[:, :3], "y": Y},
    "no training data": form("val/x val/y"),
    "class 'new'": form(labels=lambda a: WORDS[a]) | {"val/labels": np.full(16, b"new")},
    "Count both from 0": form() | {"val/labels": VAL_Y + 1},
    "one scale": form() | {"val/images": VAL_X * 256.0},
}


@pytest.mark.parametrize("name", SAME)
def test_a_form_reads_like_the_clean_file(tmp_path, name):
    path = write(tmp_path / "données d'été [1].HDF5", SAME[name])
    assert_reads_like_clean(path)
    assert reading(path).info.train_samples == 48


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        seen_by_a_classifier(write(tmp_path / "bad.h5", REFUSED[cause]))
    assert "bad.h5" in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"a,b\n", "not an HDF5"), (CLEAN.read_bytes()[:50_000], "cut short")],
    ids=["empty", "text", "cut"],
)
def test_what_is_no_whole_hdf5_file_is_refused(tmp_path, content, cause):
    (tmp_path / "bad.h5").write_bytes(content)
    with pytest.raises(UsageError, match=f"bad.h5 .*{cause}"):
        reading(tmp_path / "bad.h5")


def test_the_clean_file_reads_as_it_is_stored():
    seen = seen_by_a_classifier(CLEAN, augment=False)
    np.testing.assert_equal(seen["val"], [{"image": VAL_X, "label": VAL_Y}])
    np.testing.assert_allclose(
        [seen["mean"], seen["std"]], [X.mean((0, 1, 2)), X.std((0, 1, 2))], 1e-6
    )
    epoch = {
        (x.tobytes(), y)
        for batch in seen["train"][:3]
        for x, y in zip(*batch.values(), strict=True)
    }
    assert epoch == {(x.tobytes(), y) for x, y in zip(X, Y, strict=True)}


@pytest.mark.parametrize("dtype", ["u1", ">u2"])
@pytest.mark.parametrize(
    "how",
    [
        {"chunks": True},
        {"compression": "gzip"},
        {"compression": "gzip", "shuffle": True},
        {"compression": "gzip", "fletcher32": True},
        {"compression": "lzf"},
    ],
    ids=str,
)
def test_chunked_and_compressed_storage(tmp_path, how, dtype):
    assert_reads_like_clean(write(tmp_path / "a.h5", form(images=lambda a: a.astype(dtype)), **how))


def test_ragged_chunks_links_and_a_matlab_header(tmp_path):
    write(tmp_path / "other.h5", {"x": X}, chunks=(7, 5, 32, 2), compression="gzip")
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file.update({**form(), "train/images": h5py.ExternalLink("other.h5", "x")})
    assert_reads_like_clean(tmp_path / "a.mat")


def test_a_missing_filter_names_its_package(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", {"y": Y}), "a") as file:
        how = {"chunks": X.shape, "compression": 32099, "allow_unknown_filter": True}
        file.create_dataset("x", X.shape, "u1", **how).id.write_direct_chunk((0,) * 4, b"packed")
    with pytest.raises(UsageError, match="pip install hdf5plugin"):
        seen_by_a_classifier(tmp_path / "a.h5")


def test_a_file_a_split_and_shards_by_folder_or_glob(tmp_path):
    for shard, rows in ((2, slice(5)), (9, slice(5, 30)), (10, slice(30, 48))):
        write(tmp_path / f"train-{shard}.h5", {"x": X[rows], "y": Y[rows]})
    val = write(tmp_path / "test.hdf5", {"Images": VAL_X, "Labels": VAL_Y})
    (tmp_path / "._train-2.h5").write_text("what macOS leaves")
    assert_reads_like_clean(tmp_path)
    assert_reads_like_clean(tmp_path / "train-*.h5", val_data=val)

    write(tmp_path / "train-2.h5", {"x": X[:5], "y": Y[:4]})
    write(tmp_path / "train-9.h5", {"x": X[5:30], "y": Y[4:30]})
    with pytest.raises(UsageError, match=r"train-2\.h5 differ in length"):
        seen_by_a_classifier(tmp_path)


def test_no_shard_is_dropped_or_trained_on_by_mistake(tmp_path):
    for split, x, y in (("train", X, Y), ("val", VAL_X, VAL_Y)):
        write(tmp_path / f"train_test_split/{split}/a/0.h5", {"x": x, "y": y})
    assert_reads_like_clean(tmp_path / "**/*.h5")

    stray = write(tmp_path / "train_test_split/holdout.h5", {"x": X, "y": Y})
    with pytest.raises(UsageError, match=r"holdout\.h5 is not"):
        reading(tmp_path / "**/*.h5")
    stray.unlink()
    write(tmp_path / "train_test_split/train/a/1.h5", {"image_array": X, "label_ids": Y})
    with pytest.raises(UsageError, match=r"1\.h5 has"):
        seen_by_a_classifier(tmp_path / "**/*.h5")


def test_an_unlabelled_test_split_is_left_out(tmp_path):
    data = as_images(write(tmp_path / "a.h5", form("x_train y_train x_test")))
    assert list(data.views) == ["train"]
    assert "its test split is not used" in data.facts()["read as"]


def test_images_that_were_never_written_are_refused(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", {"y": Y}), "a") as file:
        file.create_dataset("x", X.shape, "u1", chunks=(8, 32, 32, 3))[:40] = X[:40]
    with pytest.raises(UsageError, match="never written"):
        seen_by_a_classifier(tmp_path / "a.h5")


def test_options_settle_what_is_ambiguous(tmp_path):
    arrays = form("train/a train/b val/a val/b", images=lambda a: a.transpose(0, 2, 1, 3))
    path = write(tmp_path / "a.h5", arrays | {"train/c": X, "val/c": VAL_X})
    assert_reads_like_clean(path, images="a", labels="/train/b", layout="nwhc")


@pytest.mark.parametrize(
    "change",
    [lambda a: a[:, 3:20, :, 0], lambda a: a.astype("u2") * 257 - a % 7, lambda a: (a - 99.5) / 71],
    ids=["grey and not square", "16-bit", "standardised"],
)
def test_other_pixels_arrive_without_loss(tmp_path, change):
    seen = seen_by_a_classifier(write(tmp_path / "a.h5", form(images=change)))
    np.testing.assert_array_equal(seen["val"][0]["image"].squeeze(), change(VAL_X).astype("f4"))


def test_validation_uses_the_training_sets_classes(tmp_path):
    arrays = form(labels=lambda a: WORDS[a]) | {"val/labels": np.full(16, WORDS[2])}
    assert (seen_by_a_classifier(write(tmp_path / "a.h5", arrays))["val"][0]["label"] == 2).all()


def test_a_locked_read_only_file_is_read(tmp_path):
    path = write(tmp_path / "a.h5", form())
    path.chmod(0o444)
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert_reads_like_clean(path)


def test_damage_found_while_reading_names_the_file_and_the_sample(tmp_path):
    path = write(tmp_path / "a.h5", {"x": X[:, :, :, 0]}, chunks=(1, 32, 32), compression="gzip")
    with h5py.File(path, "a") as file:
        file["y"] = Y
        file["x"].id.write_direct_chunk((17, 0, 0), b"not gzip at all")
    with pytest.raises(UsageError, match=r"sample 17 of /x in .*a\.h5"):
        seen_by_a_classifier(path)


def test_plain_arrays_come_untouched_and_unjudged(tmp_path):
    arrays = {"Tokens": np.arange(64).reshape(16, 4), "test_score": np.full(16, np.nan)}
    path = write(tmp_path / "a.h5", arrays | {"mask": VAL_X > 9, "file": np.full(16, b"a.png")})
    found = as_arrays(path)
    (batch,) = batches(found.views["train"], [0])
    rows = batch["Tokens"][:, 0] // 4
    expected = {name: array[rows] for name, array in {**arrays, "mask": VAL_X > 9}.items()}
    np.testing.assert_equal(batch, expected)
    assert found.facts()["read as"] == "left out: file"


def test_plain_arrays_are_never_wrapped_round_or_mismatched(tmp_path):
    path = write(tmp_path / "a.h5", {"ids": np.arange(16) << 30, "vocabulary": np.arange(5)})
    with pytest.raises(UsageError, match="Pass --arrays"):
        _ = as_arrays(path)
    with pytest.raises(UsageError, match="beyond 32 bits"):
        next(batches(as_arrays(path, arrays="ids").views["train"], [0]))


@pytest.mark.parametrize("folder", HICKLES, ids=lambda path: path.name)
def test_theano_mpi_folders_of_every_hickle_read_like_the_clean_file(folder):
    assert_reads_like_clean(folder)


def test_batch_file_10000_comes_after_9999_and_a_gap_is_refused(tmp_path):
    (tmp_path / "labels").mkdir()
    np.save(tmp_path / "labels/train_labels.npy", np.arange(10_003) % 2)
    folder, tiny = tmp_path / "train_hkl_b256_b_256", X[:, :2, :2].transpose(3, 1, 2, 0)
    write(folder / "0000.hkl", {"data": tiny[..., :1]})
    for number in range(1, 10_000):
        (folder / f"{number:04}.hkl").symlink_to("0000.hkl")
    write(folder / "10000.hkl", {"data_0": tiny[..., 1:2] + 1})
    images = reading(tmp_path).dataset.splits["train"].arrays["images"]
    assert images.count == 10_001
    np.testing.assert_array_equal([images[1001], images[10_000]], [X[0, :2, :2], X[1, :2, :2] + 1])

    (folder / "0007.hkl").unlink()
    with pytest.raises(UsageError, match=r"missing before .*0008\.hkl"):
        reading(tmp_path)


def test_of_two_batch_sizes_the_user_picks_one(tmp_path):
    folder = shutil.copytree(HICKLES[0], tmp_path / "both")
    for split in ("train", "val"):
        shutil.copytree(folder / f"{split}_hkl_16b", folder / f"{split}_hkl_other")
    with pytest.raises(UsageError, match="Pass the folder to train on"):
        reading(folder)
    assert_reads_like_clean(folder / "train_hkl_16b")


def test_a_pytorch_style_data_set_reads_like_the_clean_file(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from reading import X, Y, VAL_X, VAL_Y\n"
        "def pairs(split):\n"
        "    x, y = (X, Y) if split == 'train' else (VAL_X, VAL_Y)\n"
        "    return list(zip(x.transpose(0, 3, 1, 2) / 255, y.tolist()))\n"
    )
    assert_reads_like_clean(f"{tmp_path}/mine.py:pairs")
    assert_reads_like_clean(f"{tmp_path}/mine.py:pairs", classes=4)
    with pytest.raises(UsageError, match="run from 0 to 3, but --classes is 3"):
        seen_by_a_classifier(f"{tmp_path}/mine.py:pairs", classes=3)
