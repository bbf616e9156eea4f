"""The demo set: the UCI handwritten digits (Alpaydin and Kaynak) that scikit-learn ships."""

import dataclasses
from pathlib import Path

import cv2
import h5py
import numpy as np

from bspmpi.files import cache_folder, replacing
from bspmpi.loaders.dataset import Dataset
from bspmpi.loaders.sources.hdf5 import catalogue
from bspmpi.loaders.sources.splits import FLIP, SHIFT, gather

_PIXELS = 32


def open_demo() -> Dataset:
    path = cache_folder("data") / "digits-v1.h5"
    if not path.exists():
        with replacing(path) as partial:
            _write(partial)
    data = gather("the built-in demo set, handwritten digits", [catalogue(path)])
    return dataclasses.replace(data, demo=True)


def _write(path: Path) -> None:
    from sklearn.datasets import load_digits  # It takes a second to import.

    digits = load_digits()
    small = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    grey = np.stack([cv2.resize(image, (_PIXELS, _PIXELS)) for image in small])
    images = np.repeat(grey[..., None], 3, axis=-1)
    held_out = np.arange(len(images)) % 5 == 0
    with h5py.File(path, "w", locking=False) as file:
        file.attrs.update({FLIP: False, SHIFT: 1})
        for split, rows in (("train", ~held_out), ("val", held_out)):
            file[f"{split}/images"] = images[rows]
            file[f"{split}/labels"] = digits.target[rows]
