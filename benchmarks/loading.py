"""Images/s of one loader process, beside PyTorch's DataLoader with one worker and h5py.

Both give uint8 batches of random 224 px crops with flips, from a warm page cache. The images are
patches of scikit-learn's two sample photographs, so they compress as photographs do. Each figure
is the better of two turns.
"""

import io
import itertools
import math
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import h5py
import numpy as np
from peers import Samples, crop_and_flip
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader, IterableDataset

from bspmpi.cluster.memory import keep_freed_memory
from bspmpi.loaders.data import Data
from bspmpi.loaders.loader import Loader
from bspmpi.loaders.sampler import Sampler
from bspmpi.loaders.sources import open_dataset
from bspmpi.loaders.spec import Needs
from bspmpi.options import DataOptions

SAMPLES, BATCH, SIZE, FILE_BATCH = 6144, 64, 224, 256
PHOTOS = load_sample_images().images
LABELS = np.arange(SAMPLES) % 10


def patch(index, height=256, width=256):
    top, left = index * 7 % (427 - height), index * 13 % (640 - width)
    return PHOTOS[index % 2][top : top + height, left : left + width]


def write_arrays(path, **how):
    with h5py.File(path, "w") as file:
        file["train/labels"] = LABELS
        images = file.create_dataset("train/images", (SAMPLES, 256, 256, 3), "u1", **how)
        for start in range(0, SAMPLES, FILE_BATCH):
            images[start : start + FILE_BATCH] = [patch(start + k) for k in range(FILE_BATCH)]


def write_jpeg(path):
    with h5py.File(path, "w") as file:
        file["train/labels"] = LABELS
        images = file.create_dataset("train/images", (SAMPLES,), h5py.vlen_dtype("u1"))
        for index in range(SAMPLES):
            content = cv2.imencode(".jpg", patch(index, 375, 500), [cv2.IMWRITE_JPEG_QUALITY, 90])
            images[index] = content[1].ravel()


def write_hkl(path):
    for name in ("labels", "train_hkl"):
        (path / name).mkdir(parents=True)
    np.save(path / "labels/train_labels.npy", LABELS)
    planes = np.stack([patch(index) for index in range(FILE_BATCH)]).transpose(3, 1, 2, 0).copy()
    for number in range(SAMPLES // FILE_BATCH):
        with h5py.File(path / f"train_hkl/{number:04}.hkl", "w") as file:
            file["data"] = planes


class Jpegs(Samples):
    """Pillow, in the steps that torchvision's RandomResizedCrop takes."""

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.arrays["images"][index])).convert("RGB")
        while True:
            area = image.width * image.height * np.random.uniform(0.08, 1)
            ratio = (4 / 3) ** np.random.uniform(-1, 1)
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if width <= image.width and height <= image.height:
                break
        left, top = np.random.randint([image.width - width + 1, image.height - height + 1])
        image = image.crop((left, top, left + width, top + height))
        image = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        if np.random.rand() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.array(image), self.arrays["labels"][index]


class BatchFiles(IterableDataset):
    """Each file is read once and whole, which is the peer's best case: it mixes no files."""

    def __init__(self, path, size):
        self.files = sorted(path.glob("train_hkl/*.hkl"))

    def __iter__(self):
        for path in self.files:
            with h5py.File(path) as file:
                images = file["data"][:].transpose(3, 1, 2, 0)
            yield from ((crop_and_flip(image, SIZE), 0) for image in images)


def ours(path, crop):
    with closing(Loader("the benchmark")) as loader:
        options = DataOptions.of({"image_size": SIZE, "crop": crop, "flip": True})
        data = Data(lambda: loader.call(open_dataset, path), options, loader.call)
        data.resolve(Needs(images=True, labels=True, inputs=()))
        view = data.views["train"]
        sampler = Sampler(SAMPLES, BATCH, 0, 0, 1, True, view.blocks())
        stream = loader.stream(view, sampler)
        stream.start(range(2**31))
        for _ in range(2):  # The second is timed: the first touches fresh memory.
            started = time.perf_counter()
            for _ in range(sampler.batches):
                stream.take()
                stream.release()
        return SAMPLES / (time.perf_counter() - started)


def theirs(kind, path):
    batches = iter(
        DataLoader(kind(path, SIZE), BATCH, shuffle=kind is not BatchFiles, num_workers=1)
    )
    list(itertools.islice(batches, 4))
    started, count = time.perf_counter(), 0
    for images, _ in batches:
        count += len(images)
        if (elapsed := time.perf_counter() - started) > 4:
            break
    return count / elapsed


def gzip(samples):
    return lambda path: write_arrays(path, chunks=(samples, 256, 256, 3), compression="gzip")


CASES = {
    "contiguous, 256 px": (write_arrays, Samples),
    "gzip, a chunk an image": (gzip(1), Samples),
    "gzip, 32 images a chunk": (gzip(32), Samples),
    ".hkl batches of 256": (write_hkl, BatchFiles),
    "JPEG, 500 x 375, resized crops": (write_jpeg, Jpegs),
}


def main():
    keep_freed_memory()
    print("| storage | bspmpi, images/s | DataLoader, images/s | ratio |\n|---|---|---|---|")
    for name, (write, kind) in CASES.items():
        with TemporaryDirectory() as folder:
            path = Path(folder, "data")
            write(path)
            crop = "resized" if kind is Jpegs else "random"
            rate, peer = np.max([(ours(path, crop), theirs(kind, path)) for _ in range(2)], axis=0)
        print(f"| {name} | {rate:,.0f} | {peer:,.0f} | {rate / peer:.1f} |", flush=True)


if __name__ == "__main__":
    main()
