"""How the cost of loading grows with the number of shards, of samples and of ranks.

Each figure comes from a fresh process that reads as a loader does, from a warm page cache, with
the usual limit of 1,024 open files. It needs 3 GB of space for temporary files.

The files for start-up are sparse: all their space is allocated in HDF5's records, but only a few
images are written. Both releases read the same bytes of them as they would of full files. To time
release 0.2.0, run this file with that release on PYTHONPATH and the argument `start-up`.
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np

SHAPE, BATCH, SAMPLES = (256, 256, 3), 256, 10_000
IMAGE = (np.indices(SHAPE).sum(0) + np.random.default_rng(0).integers(9, size=SHAPE)).astype("u1")
MANY = 50_000_000
TEN_GB = 50_000


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def row(case, figure):
    print(f"| {case} | {figure} |", flush=True)


def write_shards(folder, shards, samples, sparse=False, **how):
    folder.mkdir()
    each = samples // shards
    for number in range(shards):
        with h5py.File(folder / f"train-{number:05}.h5", "w") as file:
            file["labels"] = np.arange(number * each, (number + 1) * each) % 10
            images = file.create_dataset("images", (each, *SHAPE), "u1", **how)
            for index in (0, each - 1) if sparse else range(each):
                images[index] = IMAGE
    return folder


def training_view(path, images=True):
    from bspmpi.loaders.data import Data
    from bspmpi.loaders.sources import open_dataset
    from bspmpi.loaders.spec import Needs
    from bspmpi.options import DataOptions

    options = DataOptions.of({"image_size": 224} if images else {})
    data = Data(lambda: open_dataset(path), options, lambda function, *rest: function(*rest))
    data.resolve(Needs(images=True, labels=True, inputs=()) if images else Needs())
    return data.views["train"]


def seconds_an_epoch(path, ranks=1):
    """Of the last rank. The best of three, since the first also finds each shard's chunks."""
    from bspmpi.cluster.memory import keep_freed_memory
    from bspmpi.loaders.sampler import Sampler
    from bspmpi.loaders.worker import Batches

    keep_freed_memory()
    view = training_view(path)
    sampler = Sampler(view.count, BATCH, 0, ranks - 1, ranks, True, view.blocks())
    source, times = Batches(view, sampler), []
    batch = {name: np.zeros(*kind) for name, kind in source.fields.items()}
    for epoch in range(3):
        started = time.process_time()
        for step in range(sampler.batches):
            source.fill(epoch * sampler.batches + step, batch)
        times.append(time.process_time() - started)
    return min(times)


def shards():
    for storage, how in {"contiguous": {}, "a chunk an image": {"chunks": (1, *SHAPE)}}.items():
        alone = None
        for count in (1, 400, 5000):
            with TemporaryDirectory() as folder:
                path = write_shards(Path(folder, "data"), count, SAMPLES, **how)
                cost = in_new_process(seconds_an_epoch, path) / (SAMPLES - SAMPLES % BATCH)
            alone = alone or cost
            row(
                f"{storage}, {count:,} shards" if count > 1 else f"{storage}, one file",
                f"{cost * 1e6:.0f} µs a sample, {cost / alone:.2f} times one file's",
            )


def memory_of_the_order(path):
    """The peak of what the sampler and its tables allocate, over a thousand batches."""
    import tracemalloc

    from bspmpi.loaders.sampler import Sampler

    view = training_view(path, images=False)
    tracemalloc.start()
    sampler = Sampler(view.count, BATCH, 0, 0, 1, True, view.blocks())
    for counter in range(sampler.batches - 500, sampler.batches + 500):
        sampler.indices(counter)
    return tracemalloc.get_traced_memory()[1]


def samples():
    for chunk in (None, 4096, 64):
        with TemporaryDirectory() as folder:
            with h5py.File(path := Path(folder, "data.h5"), "w") as file:
                rows = file.create_dataset("x", (MANY, 4), "f4", chunks=chunk and (chunk, 4))
                for start in range(0, MANY, 1 << 18):
                    rows[start : start + (1 << 18)] = np.ones((min(1 << 18, MANY - start), 4))
            peak = in_new_process(memory_of_the_order, path)
        storage = f"chunks of {chunk:,}" if chunk else "contiguous"
        row(f"the order of 50 million samples, {storage}", f"{peak / 1e6:.0f} MB at its peak")


def write_gzip(path):
    with h5py.File(path, "w") as file:
        file["labels"] = np.arange(8192) % 10
        how = {"chunks": (32, *SHAPE), "compression": "gzip"}
        images = file.create_dataset("images", (8192, *SHAPE), "u1", **how)
        images[:32] = [IMAGE] * 32
        _, packed = images.id.read_direct_chunk((0, 0, 0, 0))
        for start in range(32, len(images), 32):
            images.id.write_direct_chunk((start, 0, 0, 0), packed)


def write_hkl(path):
    for name in ("labels", "train_hkl"):
        (path / name).mkdir(parents=True)
    np.save(path / "labels/train_labels.npy", np.arange(48 * 256) % 10)
    with h5py.File(path / "train_hkl/0000.hkl", "w") as file:
        file["data"] = IMAGE.transpose(2, 0, 1)[..., None].repeat(256, axis=-1)
    for number in range(1, 48):
        (path / f"train_hkl/{number:04}.hkl").hardlink_to(path / "train_hkl/0000.hkl")


def ranks():
    for storage, write in {"gzip, 32 images a chunk": write_gzip, ".hkl of 256": write_hkl}.items():
        with TemporaryDirectory() as folder:
            write(path := Path(folder, "data"))
            counts = (1, 2, 4, 8, 16)
            times = [in_new_process(seconds_an_epoch, path, count) for count in counts]
        figures = ", ".join(f"{seconds:.2f}" for seconds in times)
        row(f"{storage}: a rank's epoch on 1, 2, 4, 8 and 16 ranks", f"{figures} s")


def seconds_to_start(path):
    """Until a classifier's first batch can be asked for, imports aside."""
    try:
        import bspmpi.loaders.data  # noqa: F401
    except ImportError:
        return seconds_to_start_in_0_2(path)
    started = time.perf_counter()
    training_view(path)
    return time.perf_counter() - started


def seconds_to_start_in_0_2(path):
    from bspmpi.loaders.info import Reading
    from bspmpi.loaders.sources import open_data
    from bspmpi.options import DataOptions

    started = time.perf_counter()
    options = DataOptions(image_size=224)
    _ = Reading(open_data(path), options, lambda function, *rest: function(*rest)).images
    return time.perf_counter() - started


def start_up():
    for count in (1, 400, 5000):
        with TemporaryDirectory() as folder:
            path = write_shards(Path(folder, "data"), count, TEN_GB, sparse=True)
            seconds = min(in_new_process(seconds_to_start, path) for _ in range(2))
        row(
            f"start-up on 10 GB in {f'{count:,} shards' if count > 1 else 'one file'}",
            f"{seconds:.2f} s",
        )


def main():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard), hard))
    parts = {"shards": shards, "samples": samples, "ranks": ranks, "start-up": start_up}
    print("| case | cost |\n|---|---|")
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
