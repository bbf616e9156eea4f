"""Crops and flips. They are functions of a sample's own random numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from bspmpi.loaders.dataset import Array

_KINDS = {"pad": "pad-and-crop", "random": "random crops", "resized": "random resized crops"}
_ATTEMPTS = 6
RANDOM_NUMBERS = 3 + 2 * _ATTEMPTS
_CENTRE_FRACTION = 224 / 256
_DIRECT_UP_TO = 1.25  # Images up to this many times the target are cropped without scaling.
_LEAST_AREA, _WIDEST_RATIO = 0.08, 4 / 3


class Box(NamedTuple):
    top: int
    left: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Crop:
    size: tuple[int, int]
    kind: str
    fraction: float  # of the largest box of this shape in the image, for all but `resized`
    shift: int | None = None  # for `pad`; by default an eighth of the side
    random: bool = True
    flip: bool = False

    @classmethod
    def fitting(
        cls, size: tuple[int, int], stored: tuple[int, int] | None, kind: str | None
    ) -> "Crop":
        """`stored` is None where the images' sizes vary."""
        scale = min(stored[0] / size[0], stored[1] / size[1]) if stored else math.inf
        kind = kind or ("resized" if stored is None else "random" if scale > 1 else "pad")
        if kind == "pad" or (kind == "resized" and scale <= 1):
            return cls(size, kind, 1.0)
        return cls(size, kind, 1 / scale if 1 < scale <= _DIRECT_UP_TO else _CENTRE_FRACTION)

    def __str__(self) -> str:
        if not self.random:
            return "no augmentation"
        return f"{_KINDS[self.kind]} and flips" if self.flip else _KINDS[self.kind]

    def apply(self, image: Array, numbers: Sequence[float], out: Array) -> None:
        height, width = image.shape[:2]
        top, left, rows, columns = self._box(height, width, numbers)
        part = image[max(top, 0) : top + rows, max(left, 0) : left + columns]
        if part.shape[:2] != (rows, columns):
            below, right = max(top + rows - height, 0), max(left + columns - width, 0)
            part = cv2.copyMakeBorder(
                part, max(-top, 0), below, max(-left, 0), right, cv2.BORDER_CONSTANT
            )
        part = resized(part, self.size)
        if self._mirrors(numbers):
            cv2.flip(part, 1, out)
        else:
            out[...] = part.reshape(out.shape)

    def move(self, array: Array, axes: str, numbers: Sequence[float]) -> Array:
        """The same crop of a mask, say, with these axes. Its values are never blended."""
        across, down = axes.index("W"), axes.index("H")
        box = self._box(array.shape[down], array.shape[across], numbers)
        for axis, start, span, length in (
            (down, box.top, box.rows, self.size[0]),
            (across, box.left, box.columns, self.size[1]),
        ):
            nearest = start + ((np.arange(length) + 0.5) * span / length).astype(int)
            outside = (nearest < 0) | (nearest >= array.shape[axis])
            array = array.take(nearest, axis, mode="clip")
            np.moveaxis(array, axis, 0)[outside] = 0
        return np.flip(array, across) if self._mirrors(numbers) else array

    def _mirrors(self, numbers: Sequence[float]) -> bool:
        return self.random and self.flip and numbers[2] < 0.5

    def _box(self, height: int, width: int, numbers: Sequence[float]) -> Box:
        scale = min(height / self.size[0], width / self.size[1]) * self.fraction
        rows, columns = (max(1, round(side * scale)) for side in self.size)
        if not self.random:
            return Box((height - rows) // 2, (width - columns) // 2, rows, columns)
        shift = 0
        if self.kind == "pad":
            shift = min(rows, columns) // 8 if self.shift is None else self.shift
        elif self.kind == "resized":
            rows, columns = _random_extent(height, width, numbers[3:]) or (rows, columns)
        top = int(numbers[0] * (height - rows + 2 * shift + 1)) - shift
        left = int(numbers[1] * (width - columns + 2 * shift + 1)) - shift
        return Box(top, left, rows, columns)


def resized(image: Array, size: tuple[int, int]) -> Array:
    if image.shape[:2] == size:
        return image
    # Averaging areas is six times slower, and matters once bilinear would skip pixels.
    skips = image.shape[0] > 2 * size[0] and (image.ndim == 2 or image.shape[2] <= 4)
    return cv2.resize(
        image, size[::-1], interpolation=cv2.INTER_AREA if skips else cv2.INTER_LINEAR
    )


def shrunk(image: Array, short_side: int) -> Array:
    return image if min(image.shape[:2]) <= short_side else _scaled(image, short_side)


def centre_square(image: Array, side: int) -> Array:
    """Scales the short side to `side` first."""
    image = _scaled(image, side)
    top, left = (image.shape[0] - side) // 2, (image.shape[1] - side) // 2
    return image[top : top + side, left : left + side]


def _scaled(image: Array, short_side: int) -> Array:
    """For images that are stored, where quality counts for more than speed."""
    height, width, channels = image.shape
    scale = short_side / min(height, width)
    method = cv2.INTER_AREA if scale < 1 and channels <= 4 else cv2.INTER_LINEAR
    size = round(width * scale), round(height * scale)
    return np.atleast_3d(cv2.resize(image, size, interpolation=method))


def _random_extent(height: int, width: int, numbers: Sequence[float]) -> tuple[int, int] | None:
    """Szegedy et al. 2015: 8% to all of the area, at a ratio between 3/4 and 4/3."""
    for of_area, of_ratio in zip(numbers[::2], numbers[1::2], strict=True):
        area = height * width * (_LEAST_AREA + of_area * (1 - _LEAST_AREA))
        ratio = _WIDEST_RATIO ** (2 * of_ratio - 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            return rows, columns
    return None
