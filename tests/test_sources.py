"""Which files are joined, what other tools' conventions mean, and what is missing or changes."""

import os
import shlex
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
import scipy.io
from commands import prepared
from PIL import Image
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
    write,
)

from bspmpi import UsageError, data
from bspmpi.loaders import resolving
from bspmpi.loaders.sources import hdf5
from bspmpi.loaders.spec import Needs

PAIR, VAL_PAIR = {"x": X, "y": Y}, {"x": VAL_X, "y": VAL_Y}
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture
def refusal(tmp_path, capsys):
    def refusal(source, *arguments, out=tmp_path / "out/out.h5"):
        assert data.main(["prepare", str(source), str(out), *arguments]) == 2
        return capsys.readouterr().err

    return refusal


def whole(found, name, split="train"):
    column = found.dataset.splits[split].arrays[name]
    return column.take(np.arange(column.count))


@pytest.mark.parametrize(
    "names",
    [
        ("cells.h5", "cells_holdout.h5"),
        ("x.tra.h5", "x.tes.hdf5"),
        ("train.h5", "train_old.h5"),
        ("cells.h5", "cells2.h5"),
        ("cells_v1.h5", "cells_v2.h5"),
        ("0.h5", "old/0.h5"),
    ],
    ids=str,
)
def test_files_that_are_no_series_are_joined_only_by_a_pattern(tmp_path, names):
    first, second = (tmp_path / "my [data]" / name for name in names)
    write(first, PAIR)
    write(second, VAL_PAIR)
    with pytest.raises(UsageError, match="not one numbered series") as refused:
        reading(first.parent)
    (pattern,) = shlex.split(str(refused.value).partition("the pattern ")[2])
    assert reading(pattern).info.train_samples == 64
    assert_reads_like_clean(first, val_data=second)


def test_numpy_files_are_joined_by_the_same_rule(tmp_path, refusal):
    np.savez(tmp_path / "cells.npz", **PAIR)
    np.savez(tmp_path / "cells_holdout.npz", **VAL_PAIR)
    pattern = shlex.split(refusal(tmp_path).partition("the pattern ")[2])[0]
    assert reading(prepared(pattern, tmp_path / "all.h5")).info.train_samples == 64


@pytest.mark.parametrize(("first", "gone"), [(0, 0), (0, 2), (0, 3), (1, 1)])
def test_a_missing_shard_is_refused(tmp_path, first, gone):
    paths = {k: tmp_path / f"train-{k:05}-of-00004.h5" for k in range(first, first + 4)}
    for path in paths.values():
        write(path, PAIR)
    assert reading(tmp_path).info.train_samples == 4 * 48
    assert reading(tmp_path / "train-0000[12]-*.h5").info.train_samples == 2 * 48
    paths[gone].unlink()
    for given in (tmp_path, tmp_path / "*.h5"):
        with pytest.raises(UsageError, match=f"{paths[gone].name} is missing"):
            reading(given)


def test_checkpoints_are_not_shards(tmp_path):
    write(tmp_path / "data.h5", form())
    for run in (tmp_path, tmp_path / "run"):
        write(run / "checkpoints/step-00000003.h5", {"params/w": X})
    assert_reads_like_clean(tmp_path)
    assert_reads_like_clean(tmp_path / "**/*.h5")


def test_files_side_by_side_and_a_mask_that_is_left_out(tmp_path):
    for split, pair in (("train", PAIR), ("valid", VAL_PAIR)):
        for name, array in pair.items():
            write(tmp_path / f"level_2_{split}_{name}.h5", {name: array})
    write(tmp_path / "level_2_train_mask.h5", {"mask": X[..., :1] > 127})
    assert_reads_like_clean(tmp_path, images="x", labels="y")
    assert "left out: mask" in as_images(tmp_path).facts()["read as"]


@pytest.mark.parametrize("labels", [Y, np.eye(4)[Y]], ids=["numbers", "one-hot"])
def test_shards_may_differ_in_the_type_of_their_labels_but_not_of_pixels(tmp_path, labels):
    write(tmp_path / "train0.h5", {"x": X[:20], "y": labels[:20].astype("u1")})
    write(tmp_path / "train1.h5", {"x": X[20:], "y": labels[20:].astype("f4")})
    write(tmp_path / "val.h5", VAL_PAIR)
    assert_reads_like_clean(tmp_path)
    for shape in ((32, 32, 3), (-1,)):
        write(tmp_path / "mixed/0.h5", {"x": X.reshape(48, *shape)})
        write(tmp_path / "mixed/1.h5", {"x": X.reshape(48, *shape) / 255})
        with pytest.raises(UsageError, match="Shards must agree"):
            as_arrays(tmp_path / "mixed")


@pytest.mark.parametrize("how", [{}, {"compression": "gzip"}], ids=str)
@pytest.mark.parametrize("listed", [False, True], ids=["ranges", "references"])
def test_fuels_split_attribute_is_followed(tmp_path, how, listed):
    places = np.random.default_rng(0).permutation(70) if listed else np.arange(70)
    rows = {"extra": (0, 6), "train": (6, 54), "valid": (54, 70)}
    arrays = {"features": (X[:6], X, VAL_X), "targets": (Y[:6], Y, VAL_Y)}
    stored = {name: np.concatenate(x)[np.argsort(places)] for name, x in arrays.items()}
    kinds = [("split", "S5"), ("source", "S8"), ("start", "i8"), ("stop", "i8")]
    kinds += [("indices", h5py.ref_dtype), ("available", "?")]
    with h5py.File(write(tmp_path / "a.h5", stored, **how), "a") as file:
        table = [("test", "targets", 0, 0, h5py.Reference(), False)]
        for split, ends in rows.items():
            where = (*ends, h5py.Reference())
            if listed:
                where = -1, -1, file.create_dataset(f"{split}_rows", data=places[slice(*ends)]).ref
            table += [(split, source, *where, True) for source in arrays]
        file.attrs["split"] = np.array(table, kinds)
    assert_reads_like_clean(tmp_path / "a.h5")
    assert "extra/features" in as_images(tmp_path / "a.h5").facts()["read as"]


@pytest.mark.parametrize("read", [as_images, as_arrays])
@pytest.mark.parametrize("chunks", [None, (8,)], ids=str)
def test_labels_that_were_never_written_are_refused(tmp_path, read, chunks):
    with h5py.File(write(tmp_path / "a.h5", {"x": X}), "a") as file:
        labels = file.create_dataset("y", Y.shape, "i8", chunks=chunks)
        if chunks:
            labels[:40] = Y[:40]
    with pytest.raises(UsageError, match=r"/y in .* never written"):
        read(tmp_path / "a.h5")
    assert as_arrays(tmp_path / "a.h5", arrays="x").views["train"].count == 48
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["y"][...] = file["y"][...]
    assert as_arrays(tmp_path / "a.h5").views["train"].count == 48


def virtual(folder, rows=48, sliced=False):
    layout = h5py.VirtualLayout((rows, *X.shape[1:]), "u1")
    for start in (0, 24):
        write(folder / f"parts/{start}.h5", {"x": X[start : start + 24]})
        source = h5py.VirtualSource(f"parts/{start}.h5", "x", (24, *X.shape[1:]))
        layout[start : start + 24] = source[:24] if sliced else source
    with h5py.File(write(folder / "all.h5", {"y": np.resize(Y, rows)}), "a") as file:
        file.create_virtual_dataset("x", layout)
    return folder / "all.h5"


@pytest.mark.parametrize("sliced", [False, True])
def test_a_virtual_data_set_needs_every_file_array_and_row(tmp_path, sliced):
    path, part = virtual(tmp_path, sliced=sliced), tmp_path / "parts/24.h5"
    np.testing.assert_array_equal(whole(as_images(path), "x"), X)
    hdf5._reader.cache_clear()
    for cause, arrays in {"is missing": {"z": X}, "not the shape": {"x": X[:20]}}.items():
        write(part, arrays)
        with pytest.raises(UsageError, match=rf"24\.h5, which .*{cause}"):
            as_images(path)
    part.unlink()
    with pytest.raises(UsageError, match=r"24\.h5, which is missing"):
        as_arrays(path)
    with pytest.raises(UsageError, match="part of it has no source"):
        as_arrays(virtual(tmp_path, rows=50))


def test_a_virtual_data_set_must_fit_the_limit_on_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5.resource, "getrlimit", lambda _: (65, 65))
    with pytest.raises(UsageError, match="ulimit -n"):
        as_arrays(virtual(tmp_path))
    assert as_arrays(tmp_path / "parts").views["train"].count == 48


def rewritten(new, path):
    with path.open("r+b") as file:
        file.write(new.read_bytes())


@pytest.mark.parametrize("change", [shutil.copyfile, os.replace, rewritten])
@pytest.mark.parametrize("how", [{}, {"compression": "gzip"}], ids=str)
@pytest.mark.parametrize("name", ["x", "y"])
def test_a_file_that_changes_during_a_run_stops_it(tmp_path, change, how, name):
    for each, array in PAIR.items():
        os.utime(write(tmp_path / f"data/{each}.h5", {each: array}, **how), (0, 0))
    source = batches(as_images(tmp_path / "data").views["train"], range(2), size=48)
    next(source)
    change(
        write(tmp_path / "new.h5", {name: PAIR[name][::-1]}, **how), tmp_path / f"data/{name}.h5"
    )
    with pytest.raises(UsageError, match=rf"data/{name}\.h5 was changed"):
        next(source)


def as_matlab(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array.T).attrs["MATLAB_class"] = np.bytes_("uint8")
    return path


@pytest.mark.parametrize("axes", [(1, 2, 3, 0), (0, 1, 2, 3), (0, 3, 1, 2), (1, 2, 0), (0, 1, 2)])
def test_matlab_images_come_upright_but_not_in_a_released_run(tmp_path, axes):
    images = X[:, :20] if len(axes) == 4 else X[:, :20, :, 0]
    found = as_images(as_matlab(tmp_path / "a.mat", {"x": images.transpose(axes), "y": Y[:, None]}))
    np.testing.assert_array_equal(found.views["train"].columns["x"][5].squeeze(), images[5])

    old = replace(found.spec, as_version_1=True, images=replace(found.spec.images, layout=None))
    kept = resolving.matched_arrays(found.dataset, "train", old, found.options).columns["x"]
    np.testing.assert_array_equal(kept[5].squeeze(), images[5].swapaxes(0, 1))


def test_matlab_masks_move_with_their_images_and_other_files_are_not_turned(tmp_path):
    arrays = {"x": X.transpose(1, 2, 3, 0), "mask": X[..., 0].transpose(1, 2, 0)}
    found = reading(as_matlab(tmp_path / "a.mat", arrays), flip=True)
    found.resolve(Needs(images=True))
    (batch,) = batches(found.views["train"], [0])
    np.testing.assert_array_equal(batch["mask"], batch["image"][..., 0])
    other = reading(write(tmp_path / "b.h5", {"x": X.transpose(0, 3, 1, 2), "mask": X[..., 0]}))
    view = found.view_of(other.dataset, "train", found.options)
    np.testing.assert_array_equal(view.sample(5)["x"], X[5])


def test_netcdf_values_are_unpacked_and_its_axes_are_not_arrays(tmp_path):
    packed = X[..., 0].astype("i2")
    packed[3, 0, 0] = -999
    with h5py.File(write(tmp_path / "a.nc", {"t": packed, "label": Y}), "a") as file:
        file["t"].attrs.update(scale_factor=[0.5], add_offset=[200.0], _FillValue=np.int16([-999]))
        file["label"].attrs["_FillValue"] = -1
        for axis, name in enumerate(("sample", "y", "x")):
            scale = file.create_dataset(name, (packed.shape[axis],), "f4")
            scale.make_scale(
                name if axis else "This is a netCDF dimension but not a netCDF variable."
            )
            file["t"].dims[axis].attach_scale(scale)
    found = as_arrays(tmp_path / "a.nc")
    assert set(found.spec.arrays) == {"t", "label"}
    expected = np.where(packed == -999, np.nan, packed / 2 + 200)
    np.testing.assert_equal([whole(found, "t"), whole(found, "label")], [expected, Y])

    with h5py.File(write(tmp_path / "b.nc", PAIR), "a") as file:
        file["y"].attrs["_FillValue"] = 3
    with pytest.raises(UsageError, match=r"holds 3, which its _FillValue"):
        as_images(tmp_path / "b.nc")


def test_a_group_is_entered_once_for_each_split(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        group = file.create_group("train")
        for _ in range(22):
            group["alias"], group["top"] = h5py.SoftLink("g"), h5py.SoftLink("/")
            group = group.create_group("g")
        group["x"] = Y
        file["val"] = h5py.SoftLink("/train")
    splits = reading(tmp_path / "a.h5").dataset.splits
    assert {name: list(x.arrays) for name, x in splits.items()} == {
        name: ["g/" * 22 + "x"] for name in ("train", "val")
    }


@pytest.mark.parametrize("how", [{}, {"compression": "gzip"}], ids=str)
def test_a_tables_fields_are_arrays(tmp_path, how):
    table = np.zeros(48, [("values", "f4", 3), ("label", "i8"), ("name", "S3")])
    table["values"], table["label"] = X[:, 0, 0], Y
    path = write(tmp_path / "a.h5", {"df/table": table, "df/_i_table/index/ranges": X[0]}, **how)
    found = as_arrays(path)
    assert found.info.classifier_arrays == ("df/table/values", "df/table/label")
    np.testing.assert_equal([whole(found, x) for x in found.spec.arrays], [X[:, 0, 0], Y])


def test_pytables_booleans_are_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        bits, space = h5py.h5t.STD_B8BE, h5py.h5s.create_simple(Y.shape)
        h5py.h5d.create(file.id, b"ok", bits, space).write(space, space, Y.astype("u1") % 2, bits)
    np.testing.assert_array_equal(whole(as_arrays(tmp_path / "a.h5"), "ok"), Y % 2)


def test_a_broken_link_is_named(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", {"x": X}), "a") as file:
        file["y"] = h5py.ExternalLink("gone.h5", "/y")
    with pytest.raises(UsageError, match=r"link to /y in gone\.h5"):
        reading(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("value", "flip"),
    [("False", False), (np.bytes_("true"), True), ([0], False), (1.0, True)],
    ids=str,
)
def test_an_attribute_may_be_stored_in_any_way(tmp_path, value, flip):
    with h5py.File(write(tmp_path / "a.h5", PAIR), "a") as file:
        file.attrs.update(bspmpi_flip=value, bspmpi_shift=["2"], split="all")
    dataset = reading(tmp_path / "a.h5").dataset
    assert (dataset.flip, dataset.shift) == (flip, 2)


@pytest.mark.parametrize("name", ["bspmpi_flip", "bspmpi_shift", "bspmpi_class_values"])
@pytest.mark.parametrize("value", ["maybe", [1, 0], -1, np.nan, h5py.Empty("f4")], ids=str)
def test_an_attribute_that_means_nothing_is_refused(tmp_path, name, value):
    with h5py.File(write(tmp_path / "a.h5", PAIR), "a") as file:
        file.attrs[name] = value
    with pytest.raises(UsageError, match=f"the attribute {name} of"):
        reading(tmp_path / "a.h5")


def test_names_need_not_be_utf_8(tmp_path):
    path = write(tmp_path / os.fsdecode(b"caf\xe9/\xff.h5"), form() | {b"train/\xe9t\xe9": Y})
    assert_reads_like_clean(path.parent)
    assert_reads_like_clean(prepared(path, tmp_path / os.fsdecode(b"\xfe.h5")))


def test_prepare_reads_npy_files_but_never_their_pickles(tmp_path, refusal):
    arrays = form("x_train y_train x_val y_val")
    arrays |= {"x_train_9": X[:20], "x_train_10": X[20:]}
    del arrays["x_train"]
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    with pytest.raises(UsageError, match=r"is a \.npy file.* prepare"):
        reading(tmp_path / "y_val.npy")
    assert_reads_like_clean(prepared(tmp_path, tmp_path / ".made/a.h5"))
    alone = prepared(tmp_path / "y_train.npy", tmp_path / ".made/b.h5")
    np.testing.assert_array_equal(whole(as_arrays(alone), "y"), Y)
    np.save(tmp_path / "pickle.npy", np.array([{}]))
    assert "pickled" in refusal(tmp_path / "pickle.npy")


def test_prepare_reads_matlab_5_files(tmp_path, refusal):
    (svhn := tmp_path / "svhn").mkdir()
    for split, x, y in (("train", X, Y), ("test", VAL_X, VAL_Y)):
        arrays = {"X": x.transpose(1, 2, 3, 0), "y": y[:, None] + 1, "about": "digits"}
        scipy.io.savemat(svhn / f"{split}_32x32.mat", arrays, do_compression=True)
    with pytest.raises(UsageError, match=r"is a MATLAB 5 file.* prepare"):
        reading(svhn)
    assert_reads_like_clean(prepared(svhn, tmp_path / "a.h5"))
    (tmp_path / "cut.mat").write_bytes((svhn / "test_32x32.mat").read_bytes()[:999])
    assert "cut short" in refusal(tmp_path / "cut.mat")


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.csv", "a,b\n1,2\n", "a CSV table"),
        ("a.parquet", "PAR1", "a Parquet table"),
        *((name, POINTER, "Git LFS") for name in ("a.h5", "a.npz", "a.npy", "a.mat", "a.csv")),
        ("train-images-idx3-ubyte.gz", POINTER, "Git LFS"),
        ("data_batch_1.bin", POINTER, "Git LFS"),
        ("cats/0.png", POINTER, "Git LFS"),
    ],
)
def test_other_formats_are_named(tmp_path, refusal, name, content, kind):
    path = tmp_path / "data" / name
    path.parent.mkdir(parents=True)
    path.write_text(content)
    assert kind in refusal(path)
    assert kind in refusal(tmp_path / "data").splitlines()[-1]
    with pytest.raises(UsageError, match=kind):
        reading(path)


def test_validation_images_in_no_class_folders_are_explained(tmp_path, refusal):
    for folder in ("train/n1/images", "train/n2/images", "val/images"):
        (tmp_path / "tiny" / folder).mkdir(parents=True)
        for number in range(5):
            Image.fromarray(X[number]).save(tmp_path / "tiny" / folder / f"{number}.png")
    assert "tiny/train as SOURCE and pass --val-fraction 0.1" in refusal(tmp_path / "tiny")
    out = prepared(tmp_path / "tiny/train", tmp_path / "a.h5", "--val-fraction", 0.1)
    assert reading(out).info.val_samples == 1


def test_python_samples_may_have_an_index_and_a_missing_one_is_named(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from reading import X, Y, VAL_X, VAL_Y\n"
        "def triples(split):\n"
        "    x, y = (X, Y) if split == 'train' else (VAL_X, VAL_Y)\n"
        "    return list(zip(x, y, range(99)))\n"
        "def holes(split):\n"
        "    return [None if k == 5 else x for k, x in enumerate(triples(split))]\n"
    )
    assert_reads_like_clean(f"{tmp_path}/mine.py:triples")
    with pytest.raises(UsageError, match=r"train sample 5 of .*holes is None"):
        as_images(f"{tmp_path}/mine.py:holes")


def test_prepare_replaces_no_file_that_its_source_reads(tmp_path, refusal, monkeypatch):
    monkeypatch.chdir(tmp_path)
    virtual(tmp_path)
    shutil.copy(CLEAN, "clean.h5")
    with h5py.File("links.h5", "w") as file:
        file["train"] = h5py.ExternalLink("clean.h5", "train")
    cases = [(tmp_path / "parts/*.h5", "parts/0.h5"), ("links.h5", "clean.h5")]
    for source, out in (*cases, ("all.h5", "parts/24.h5")):
        assert "Write somewhere else" in refusal(source, "--overwrite", out=out)
        assert "somewhere else" in refusal(CLEAN, "--val-data", str(source), "--overwrite", out=out)
