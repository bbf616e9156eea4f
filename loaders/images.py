"""The image pipeline: crops and flips on uint8, and the statistics to normalise with."""

from dataclasses import dataclass

import cv2
import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders.dataset import Dataset
from bspmpi.loaders.hdf5 import Array, StoredArray

_STATISTICS_SAMPLES = 2048
_CROP_UP_TO = 1.25  # Stored images larger than this many times the target are scaled down.


@dataclass(frozen=True)
class Crop:
    """Takes a window of each stored image, and scales it to `size` if that differs."""

    size: tuple[int, int]
    window: tuple[int, int]
    shift: int  # how far the window may hang over the edge, which is filled with zeros
    flip: bool
    random: bool

    RANDOM_NUMBERS = 3

    @classmethod
    def fitting(cls, data: Dataset, image_size: int | None, augment: bool) -> "Crop":
        height, width = _images(data).shape[1:3]
        size = (image_size, image_size) if image_size else (height, width)
        scale = min(height / size[0], width / size[1])
        if 1 < scale <= _CROP_UP_TO:
            return cls(size, size, 0, augment and data.flip, augment)
        window = (round(size[0] * scale), round(size[1] * scale))
        shift = min(window) // 8 if data.shift is None else data.shift
        return cls(size, window, shift * augment, augment and data.flip, augment)

    def centred(self) -> "Crop":
        return Crop(self.size, self.window, shift=0, flip=False, random=False)

    def apply(self, image: Array, numbers: list[float], out: Array) -> None:
        (height, width), (rows, columns) = image.shape[:2], self.window
        down, across, mirror = numbers if self.random else (0.5, 0.5, 1)
        top = int(down * (height - rows + 2 * self.shift + 1)) - self.shift
        left = int(across * (width - columns + 2 * self.shift + 1)) - self.shift
        part = image[max(top, 0) : top + rows, max(left, 0) : left + columns]
        if part.shape[:2] != self.window:
            below, right = max(top + rows - height, 0), max(left + columns - width, 0)
            part = cv2.copyMakeBorder(
                part, max(-top, 0), below, max(-left, 0), right, cv2.BORDER_CONSTANT
            )
        if self.window != self.size:
            method = cv2.INTER_AREA if rows > self.size[0] else cv2.INTER_LINEAR
            part = cv2.resize(part, self.size[::-1], interpolation=method)
        if self.flip and mirror < 0.5:
            part = cv2.flip(part, 1)
        out[...] = part.reshape(out.shape)


def channel_statistics(data: Dataset) -> dict[str, Array]:
    images = _images(data)
    count = min(images.shape[0], _STATISTICS_SAMPLES)
    moments = np.array(
        [
            [column.ravel() for column in cv2.meanStdDev(images[index])]
            for index in np.linspace(0, images.shape[0] - 1, count).astype(int).tolist()
        ]
    )
    means, stds = moments[:, 0], moments[:, 1]
    std = np.sqrt(np.mean(stds**2, axis=0) + np.var(means, axis=0))
    return {"mean": means.mean(0).astype("f4"), "std": np.where(std > 0, std, 1).astype("f4")}


def _images(data: Dataset) -> StoredArray:
    images, labels = data.train.get("images"), data.train.get("labels")
    if not images or len(images.shape) != 4 or images.dtype != np.uint8:
        raise UsageError(f"a classifier needs uint8 NHWC /train/images in {data.name}.")
    if not labels or len(labels.shape) != 1:
        raise UsageError(f"a classifier needs /train/labels in {data.name}, one a sample.")
    return images
