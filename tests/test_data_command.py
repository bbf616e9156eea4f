import gzip
import struct

import h5py
import numpy as np
import pytest
from PIL import Image
from reading import (
    CLEAN,
    NATIVE,
    VAL_X,
    VAL_Y,
    X,
    Y,
    as_images,
    assert_reads_like_clean,
    batches,
    form,
    write,
)

from bspmpi import data
from bspmpi.commands import inspect, prepare

SPLITS = (("train", X, Y), ("test", VAL_X, VAL_Y))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "made" / "out.h5"


def run(*arguments, status=0):
    assert data.main(list(map(str, arguments))) == status


def stored(path, name):
    with h5py.File(path) as file:
        return file[name][:]


@pytest.fixture
def photos(tmp_path):
    """Every image is red above and blue below, 40 wide and 60 high once it is upright."""
    upright = Image.fromarray(
        np.repeat([[[255, 0, 0]], [[0, 0, 255]]], 30, 0).repeat(40, 1).astype("u1")
    )
    for name in ("cat", "dog $1"):
        (tmp_path / "photos" / name).mkdir(parents=True)
    cat, dog = sorted((tmp_path / "photos").iterdir())
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.save(cat / "plain.jpg")
    upright.rotate(90, expand=True).save(cat / "turned.JPG", exif=exif)
    upright.convert("CMYK").save(cat / "print.jpeg")
    upright.convert("RGBA").save(dog / "alpha.png")
    upright.resize((80, 120)).convert("P").save(dog / "large.gif")
    Image.fromarray(np.full((60, 40), 0x8000, "u2")).save(dog / "z grey.png")
    (dog / "notes.txt").write_text("stray")
    np.savez(tmp_path / "photos/stats.npz", mean=[1, 2, 3])
    (dog / ".DS_Store").write_text("hidden")
    (cat / "broken.jpg").write_bytes((cat / "plain.jpg").read_bytes()[:-30])
    return tmp_path / "photos"


@pytest.mark.parametrize("how", [["--size", 20], ["--jpeg"]], ids=str)
def test_image_folders_come_out_upright_in_rgb_less_bad_files(photos, out, capsys, how):
    run("prepare", photos, out, *how)
    said = capsys.readouterr()
    assert "broken.jpg: broken" in said.err
    assert "notes.txt: not an image" in said.err
    assert ("own aspect ratio" if "--jpeg" in how else "scaled to 20 px") in said.out

    found = as_images(out)
    images, labels = found.views["train"].columns.values()
    assert found.spec.class_names == ("cat", "dog $1")
    np.testing.assert_array_equal(labels.take(np.arange(6)), [0, 0, 0, 1, 1, 1])
    for index in range(5):
        np.testing.assert_allclose(images[index][[0, -1], 5], [[255, 0, 0], [0, 0, 255]], atol=12)
    assert (images[5] == 128).all()
    assert images[2].shape == ((60, 40, 3) if "--jpeg" in how else (20, 20, 3))
    assert next(batches(found.views["train"], [0], 6))["image"].shape[1] in (20, 224)


def test_sixteen_bit_image_files_keep_their_values(tmp_path, out):
    scans = np.arange(2 * 8 * 8, dtype="u2").reshape(2, 8, 8) * 7
    for name, scan in zip("ab", scans, strict=True):
        (tmp_path / "scans" / name).mkdir(parents=True)
        Image.fromarray(scan).save(tmp_path / "scans" / name / "0.png")
    run("prepare", tmp_path / "scans", out)
    np.testing.assert_array_equal(stored(out, "train/images")[..., 0], scans)


def test_idx_files(tmp_path, out):
    for split, x, y in SPLITS:
        for name, array in (("images-idx3", x[..., 0]), ("labels-idx1", y.astype("u1"))):
            head = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            file = tmp_path / f"{split.replace('test', 't10k')}-{name}-ubyte.gz"
            file.write_bytes(gzip.compress(head + array.tobytes()))
    run("prepare", tmp_path, out)
    for name, expected in form(NATIVE.replace("val", "test"), lambda a: a[..., :1]).items():
        np.testing.assert_array_equal(stored(out, name), expected)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize(
    ("files", "labels"), [(("data_batch_1", "test_batch"), 1), (("train", "test"), 2)]
)
def test_cifar_batches(tmp_path, out, files, labels):
    for name, (_, x, y) in zip(files, SPLITS, strict=True):
        records = np.column_stack(
            [*[y // 2, y][-labels:], x.transpose(0, 3, 1, 2).reshape(len(x), -1)]
        )
        records.astype("u1").tofile(tmp_path / f"{name}.bin")
    run("prepare", tmp_path, out)
    assert_reads_like_clean(out, flip=False)
    assert as_images(out).spec.crop.flip


def test_npz_files_but_never_their_pickles(tmp_path, out, capsys):
    arrays = form("x_train y_train x_test y_test", images=lambda a: np.asfortranarray(a / 255))
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    run("prepare", tmp_path / "a.npz", out)
    assert_reads_like_clean(out)
    assert stored(out, "train/images").dtype == np.uint8

    np.savez(tmp_path / "b.npz", x=np.array([{}]))
    run("prepare", tmp_path / "b.npz", tmp_path / "b.h5", status=2)
    assert "pickled" in capsys.readouterr().err


def test_pixels_beyond_bytes_and_plain_arrays_keep_their_values(tmp_path, out):
    run("prepare", write(tmp_path / "a.h5", form(images=lambda a: a.astype("u2") * 257)), out)
    np.testing.assert_array_equal(stored(out, "val/images"), VAL_X.astype("u2") * 257)
    tokens = np.arange(60).reshape(20, 3) << 40
    run(
        "prepare", write(tmp_path / "b.h5", {"ids": tokens}, compression="gzip"), out, "--overwrite"
    )
    np.testing.assert_array_equal(stored(out, "train/ids"), tokens)


def test_hkl_batches_suit_hickle_and_the_loader(tmp_path):
    import hickle

    run("prepare", CLEAN, tmp_path / "batches", "--hkl", 20)
    assert_reads_like_clean(tmp_path / "batches")
    last = hickle.load(str(tmp_path / "batches/train_hkl_20b/0002.hkl"))
    np.testing.assert_array_equal(last, X[40:].transpose(3, 1, 2, 0))


def test_a_validation_set_takes_its_share_of_each_class(tmp_path, out):
    run("prepare", write(tmp_path / "a.h5", {"x": X, "y": Y}), out, "--val-fraction", 0.25)
    np.testing.assert_allclose(np.bincount(stored(out, "val/labels")), np.bincount(Y) / 4, atol=1)
    images = [*stored(out, "train/images"), *stored(out, "val/images")]
    assert sorted(x.tobytes() for x in images) == sorted(x.tobytes() for x in X)


def test_nothing_is_overwritten_unasked_or_left_half_written(out, monkeypatch):
    run("prepare", CLEAN, out)
    before = out.read_bytes()
    run("prepare", CLEAN, out, "--size", 8, status=2)
    run("prepare", CLEAN, out, "--val-data", out, "--overwrite", status=2)
    run("prepare", out.parent, out.with_name("all.h5"), status=2)
    run("prepare", CLEAN, out.parent, "--hkl", 8, "--overwrite", status=2)

    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(prepare, "_fill", interrupted)
    run("prepare", CLEAN, out, "--overwrite", status=1)
    assert {path: path.read_bytes() for path in out.parent.iterdir()} == {out: before}


def test_inspect_says_how_the_data_is_read_and_draws_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(inspect, "_TIMED_SECONDS", 0.05)
    path = write(tmp_path / "a.h5", form("x_train y_train x_test y_test", labels=lambda a: a + 1))
    run("inspect", path, "--png", tmp_path / "a.png")
    said = capsys.readouterr().out
    for fact in ("(48, 32, 32, 3)", "y (counted from 1)", f"1: {(Y == 0).sum()},", "samples/s"):
        assert fact in said
    assert Image.open(tmp_path / "a.png").width > 500
