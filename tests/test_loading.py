"""Crops, transforms, shuffling by blocks, and real loader processes."""

import tracemalloc
import zlib
from collections import Counter
from contextlib import closing
from dataclasses import replace

import h5py
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reading import CLEAN, VAL_X, X, as_arrays, as_images, batches, form, write

import bspmpi
from bspmpi.errors import JobError
from bspmpi.loaders import dataset, views
from bspmpi.loaders.crops import RANDOM_NUMBERS, Crop
from bspmpi.loaders.loader import Loader
from bspmpi.loaders.sampler import Blocks, Sampler, shuffled
from bspmpi.loaders.sources.hdf5 import HdfPiece

PLUG_INS = """
import numpy as np

def jitter(sample, rng, train):
    sample["images"] += rng.integers(9, dtype="u1") * train
    return {**sample, "noise": rng.normal(size=2)}

def fails(sample, rng, train):
    raise KeyError("no such thing")

class Draws:
    def __init__(self, split): pass
    def __len__(self): return 32
    def __getitem__(self, index): return {"index": index, "noise": np.random.rand()}
"""


@pytest.fixture
def plug_ins(tmp_path):
    (tmp_path / "mine.py").write_text(PLUG_INS)
    return tmp_path / "mine.py"


def crops_of(image, crop, count=600):
    for numbers in np.random.default_rng(0).random((count, RANDOM_NUMBERS)):
        out = np.empty((*crop.size, image.shape[2]), image.dtype)
        crop.apply(image, numbers, out)
        yield out


@pytest.mark.parametrize("channels", [1, 3, 6])
@pytest.mark.parametrize(("stored", "padding"), [((8, 8), 1), ((10, 11), 0)])
def test_crops_are_every_window_and_its_mirror_and_nothing_else(stored, padding, channels):
    image = np.random.default_rng(0).integers(1, 255, (*stored, channels), "u1")
    padded = np.pad(image, [(padding, padding)] * 2 + [(0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (8, 8, channels))
    windows = windows.reshape(-1, 8, 8, channels)
    expected = {window.tobytes() for window in (*windows, *windows[:, :, ::-1])}
    found = crops_of(image, replace(Crop.fitting((8, 8), stored, None), flip=True))
    assert {crop.tobytes() for crop in found} == expected


def test_resized_crops_cover_imagenets_range_of_areas_and_ratios():
    places = np.stack(np.mgrid[:300, :400], axis=-1).astype("f4")
    crops = crops_of(places, Crop.fitting((224, 224), None, None))
    rows, columns = np.array([np.ptp(crop, axis=(0, 1)) + 1 for crop in crops]).T
    areas, ratios = rows * columns / 120_000, columns / rows
    assert 0.07 < areas.min() < 0.1 < 0.85 < areas.max() <= 1
    assert 0.73 < ratios.min() < 0.77 < 1.3 < ratios.max() < 1.36


@pytest.mark.parametrize("crop", [None, "resized"])
def test_validation_takes_the_centre(crop):
    (batch,) = batches(as_images(CLEAN, image_size=28, crop=crop).views["val"], [0])
    np.testing.assert_array_equal(batch["image"], VAL_X[:, 2:30, 2:30])


def test_augmentation_hangs_on_the_sample_and_the_epoch_not_the_rank(plug_ins):
    view = as_images(CLEAN, transform=f"{plug_ins}:jitter").views["train"]
    first, second = batches(view, [0, 1], size=48)
    parts = [next(batches(view, [0], 48, rank, 3))["image"] for rank in range(3)]
    np.testing.assert_array_equal(np.concatenate(parts), first["image"])
    assert not {x.tobytes() for x in first["image"]} >= {x.tobytes() for x in second["image"]}


def test_a_transform_shapes_a_plain_batch_and_cannot_change_the_data(plug_ins, tmp_path):
    path = write(tmp_path / "a.h5", form(), compression="gzip")
    found = as_arrays(path, transform=f"{plug_ins}:jitter")
    first, again, later = batches(found.views["train"], [0, 0, 3])
    assert first["noise"].shape == (16, 2)
    np.testing.assert_equal(first, again)
    assert not np.isin(later["noise"], first["noise"]).any()
    np.testing.assert_array_equal(next(batches(found.views["val"], [0]))["images"], VAL_X)


def test_a_data_set_that_draws_random_numbers_still_repeats(plug_ins):
    view = as_arrays(f"{plug_ins}:Draws").views["train"]
    first, later, again = batches(view, [0, 1, 0], size=32)
    np.testing.assert_equal(first, again)
    assert len({*first["noise"], *later["noise"]}) == 64


def test_a_loaders_traceback_reaches_the_rank(plug_ins, tmp_path):
    with pytest.raises(JobError, match=r"(?s)loader of rank 0.*mine\.py.*no such thing"):
        bspmpi.fit("resnet50", data=CLEAN, transform=f"{plug_ins}:fails", out=tmp_path / "run")


@pytest.mark.parametrize("how", [{}, {"compression": "gzip"}], ids=str)
def test_more_loader_processes_give_the_same_batches(tmp_path, how):
    view = as_images(write(tmp_path / "a.h5", form(), **how)).views["train"]
    with closing(Loader("a test", processes=3)) as loader:
        stream = loader.stream(view, Sampler(48, 16, 0, 0, 1, True))
        stream.start(range(2, 12))
        for expected in batches(view, range(2, 12)):
            np.testing.assert_equal(stream.take(), expected)
            stream.release()


def test_a_large_set_is_fully_shuffled_a_stretch_at_a_time():
    count = 150_001
    order = np.concatenate(
        [shuffled(count, 1, 2, k, min(k + 999, count)) for k in range(0, count, 999)]
    )
    np.testing.assert_array_equal(np.sort(order), np.arange(count))
    assert abs(np.corrcoef(order, np.arange(count))[0, 1]) < 0.01
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.01


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=60),
    st.integers(1, 60),
    st.integers(5, 40),
    st.integers(1, 5),
    st.booleans(),
)
@settings(max_examples=40)
def test_blocks_give_any_ranks_one_order_with_few_open_at_once(lengths, window, size, ranks, lanes):
    edges, window = np.cumsum([0, *lengths]), min(window, len(lengths))
    assume(size <= edges[-1])
    alone = Sampler(int(edges[-1]), size, 0, 0, 1, True, Blocks(edges, window, lanes))
    seen = []
    for counter in range(alone.batches, 2 * alone.batches):
        seen += [*alone.indices(counter)]
        starts, stops = alone.open_rows(counter)
        assert len(starts) <= window + 1 + size // min(lengths)
        assert all(((starts <= x) & (x < stops)).any() for x in alone.indices(counter))
    assert len(set(seen)) == len(seen) > edges[-1] - size
    each = [replace(alone, rank=rank, ranks=ranks) for rank in range(ranks)]
    last = [x.indices(2 * alone.batches - 1)[: x.count_of(x.rank)] for x in each]
    np.testing.assert_array_equal(np.concatenate(last), seen[-size:])


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_a_rank_reads_its_share_of_the_blocks(ranks):
    blocks = Blocks(np.arange(0, 25_601, 64), 24)
    sampler = Sampler(25_600, 128, 0, ranks - 1, ranks, True, blocks)
    read = np.concatenate([sampler.indices(k) for k in range(sampler.batches)]) // 64
    assert len(set(read)) <= 400 / ranks + 1
    assert max(len(sampler.open_rows(k)[0]) for k in range(sampler.batches)) <= 32 / ranks
    assert len(set(read[:160] // 200)) == 2  # From the start, it sees both halves of the file.


@pytest.mark.parametrize("chunk", [None, 4096])
def test_the_order_of_an_epoch_takes_no_memory_a_sample(chunk):
    count = 4096 * 12_000
    blocks = chunk and Blocks(np.arange(0, count + 1, chunk), 1024)
    tracemalloc.start()
    indices = Sampler(count, 256, 0, 0, 1, True, blocks).indices(100_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(set(indices)) == 256
    assert peak < count / 4


@pytest.mark.parametrize(
    ("count", "blocks", "checksum"),
    [
        (999, None, 2073056255),
        (150_001, None, 1429148363),
        (999, Blocks(np.arange(0, 1000, 9), 16, False), 173563964),
    ],
)
def test_released_runs_keep_their_order(count, blocks, checksum):
    indices = Sampler(count, 500, 1, 0, 1, True, blocks).indices(700)
    assert zlib.crc32(indices.astype("<i8").data) == checksum


def test_a_sorted_file_in_blocks_is_read_once_an_epoch_and_well_mixed(tmp_path, monkeypatch):
    for module in (dataset, views):
        monkeypatch.setattr(module, "WINDOW_BYTES", 100_000)
    labels = np.arange(8000) // 800
    path = write(
        tmp_path / "a.h5", {"x": X[labels, ::4, ::4]}, chunks=(50, 8, 8, 3), compression="gzip"
    )
    with h5py.File(path, "a") as file:
        file["y"] = labels
    view = as_images(path, augment=False).views["train"]

    reads, read = Counter(), HdfPiece.read
    monkeypatch.setattr(HdfPiece, "read", lambda *a: reads.update([a[1]]) or read(*a))
    for batch in batches(view, range(80), size=100):
        np.testing.assert_array_equal(batch["image"], X[batch["label"], ::4, ::4])
        counts = np.bincount(batch["label"], minlength=10)
        assert np.count_nonzero(counts) >= 7
        assert counts.max() <= 40
    assert set(reads.values()) == {1}
    assert len(reads) == 160

    found = as_images(path)
    found.spec = replace(found.spec, as_version_1=True)
    old = found.view_of(found.dataset, "train", found.options).blocks()
    assert (old.in_lanes, old.window) == (False, 16)
