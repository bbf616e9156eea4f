"""Each image as it will be stored: cropped to a size, or as JPEG."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders.dataset import Array, Column
from bspmpi.preparation.image_folders import ImageFiles
from bspmpi.preparation.parallel import in_order

_JPEG_QUALITY = 95


class NotBytes(Exception):
    """An image has values that uint8 cannot hold."""


@dataclass(frozen=True)
class Converter:
    size: int | None
    jpeg: bool
    as_bytes: bool = True

    def __str__(self) -> str:
        if self.jpeg:
            shrunk = (
                f"short sides over {self.size} px scaled down to that"
                if self.size
                else "not resized"
            )
            return (
                f"JPEG (quality {_JPEG_QUALITY} if saved anew) at their own aspect ratio, {shrunk}"
            )
        scaled = f"short side scaled to {self.size} px, then the centre square cropped"
        return (
            f"{'uint8' if self.as_bytes else 'float32'}, {scaled if self.size else 'not resized'}"
        )

    def each(self, images: Column, rows: Array, title: str) -> Iterator[Array]:
        indices = rows.tolist()
        if isinstance(images, ImageFiles):
            return in_order(lambda index: self._from_file(images, index), indices, len(rows), title)
        # Other columns keep state, so they are read in this thread alone.
        return in_order(self._converted, (images[index] for index in indices), len(rows), title)

    def _from_file(self, images: ImageFiles, index: int) -> Array:
        if self.jpeg and (content := images.jpeg_as_it_is(index, self.size)):
            return np.frombuffer(content, np.uint8)
        return self._converted(images[index])

    def _converted(self, image: Array) -> Array:
        if self.as_bytes and image.dtype != np.uint8:
            if not np.array_equal(image, whole := image.clip(0, 255).astype(np.uint8)):
                raise NotBytes
            image = whole
        image = self.scaled(image)
        channels = image.shape[2]
        if self.jpeg:
            if channels not in (1, 3):
                raise UsageError(f"JPEG cannot hold {channels} channels. Leave out --jpeg.")
            blue_first = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if channels == 3 else image
            return cv2.imencode(".jpg", blue_first, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[
                1
            ].ravel()
        return image

    def scaled(self, image: Array) -> Array:
        height, width, channels = image.shape
        if not self.size or (self.jpeg and min(height, width) <= self.size):
            return image
        scale = self.size / min(height, width)
        method = cv2.INTER_AREA if scale < 1 and channels <= 4 else cv2.INTER_LINEAR
        height, width = round(height * scale), round(width * scale)
        image = np.atleast_3d(cv2.resize(image, (width, height), interpolation=method))
        top, left = (height - self.size) // 2, (width - self.size) // 2
        return image if self.jpeg else image[top : top + self.size, left : left + self.size]
