"""Images in any usual layout, type or file format, as height x width x channels."""

import io
import math
import re
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders.dataset import WINDOW_BYTES, Array, Column, Stored, evenly_spaced, varying_type

STATISTICS_SAMPLES = 2048
_JPEG, _PNG = b"\xff\xd8", b"\x89PNG"
_PNG_DEPTH_OFFSET = 24


class Images(Column):
    """In uint8 or float32. Sizes may vary from sample to sample; `shape` is the first one's.

    `layout` is the stored axes, such as NCHW, or the shape of flat samples, such as 3x32x32.
    """

    def __init__(self, source: Column, layout: str, scale: int = 1) -> None:
        if isinstance(source, Stored):
            source = source.along_last_axis() if layout.endswith("N") else source
            source.check_pieces()
        self.name, self.count, self.costly = source.name, source.count, source.costly
        self.source, self.layout, self.scale = source, layout, scale
        self.encoded = is_encoded(source)
        self._unflattened = tuple(map(int, layout.split("X"))) if "X" in layout else None
        self.axes = _axes_of(self._unflattened) if self._unflattened else layout.replace("N", "")
        self._check_source()
        pixels = self._decoded(source[0], 0).dtype if self.encoded else source.dtype
        self.dtype = np.dtype("u1" if pixels == np.uint8 else "f4")
        self.shape = self[0].shape

    @property
    def stored(self) -> Stored | None:
        return self.source.stored

    @property
    def in_bytes(self) -> bool:
        """Whether pixels are known to run from 0 to 255."""
        return self.dtype == np.uint8 or self.scale != 1

    @property
    def form(self) -> str:
        """How they are stored, for the banner."""
        if self.encoded:
            return "JPEG or PNG"
        form = f"{self.layout.replace('X', 'x')} {self.source.dtype.name}"
        return form if self.scale == 1 else f"{form} in 0 to 1, times {self.scale}"

    def where(self, index: int) -> str:
        return self.source.where(index)

    def __getitem__(self, index: int) -> Array:
        image = self.source[index]
        if self._unflattened:
            image = image.reshape(self._unflattened)
        if self.encoded:
            image = self._decoded(image, index)
        elif image.ndim != len(self.axes):
            raise UsageError(f"{self.where(index)} has shape {image.shape}, not {self.axes}.")
        elif self.axes == "CHW" and image.dtype == np.uint8 and 1 < len(image) <= 4:
            image = cv2.merge(list(image))  # Forty times as fast as a transposed copy.
        elif self.axes != "HWC":
            image = image.transpose([self.axes.index(x) for x in "HWC" if x in self.axes])
            image = np.ascontiguousarray(np.atleast_3d(image))
        if image.dtype == self.dtype == np.uint8:
            return image
        if self.dtype == np.uint8:
            raise UsageError(f"{self.where(index)} is {image.dtype}, but the first is uint8.")
        with np.errstate(over="ignore"):
            image = (image * self.scale if self.scale != 1 else image).astype(np.float32)
        if not np.isfinite(image).all():
            raise UsageError(f"{self.where(index)} has pixels that are not finite (NaN or inf).")
        return image

    def _check_source(self) -> None:
        source = self.source
        if not source.count:
            raise UsageError(f"{source.origin} holds no samples: {source} is empty.")
        if self.encoded:
            return
        if source.dtype.kind not in "biuf" or not source.sample_bytes:
            raise UsageError(f"{source} in {source.origin} does not hold pixels.")
        fits = len(self.axes) == len(source.shape)
        if self._unflattened:
            fits = math.prod(self._unflattened) == math.prod(source.shape)
        if not fits:
            raise UsageError(f"--layout {self.layout} does not fit {source} in {source.origin}.")

    def _decoded(self, content: Array, index: int) -> Array:
        image = decode(content.tobytes())
        if image is None:
            raise UsageError(f"{self.where(index)} is not a whole JPEG or PNG image.")
        return image


def is_encoded(column: Column) -> bool:
    """Whether each sample is the bytes of an image file."""
    return not column.shape and varying_type(column.dtype) == np.uint8


def checked_layout(text: str) -> str:
    layout = text.upper()
    has_the_axes = sorted(layout) in (sorted("NHWC"), sorted("NHW"))
    if (has_the_axes and "N" in layout[0] + layout[-1]) or re.fullmatch(r"\d+(X\d+){1,2}", layout):
        return layout
    raise UsageError(
        f"--layout {text} must be like NHWC, NCHW, NHW or CHWN, with N first or last, or the "
        "shape of a flat image, like 16x16 or 3x32x32."
    )


def spread(column: Column, most: int) -> Iterator[int]:
    """Evenly spaced samples; where reading one costs a block, from evenly spaced blocks."""
    stored = column.stored
    if not (stored and stored.outgrows_window and stored.block_edges):
        yield from evenly_spaced(column.count, most)
        return
    edges = stored.block_edges
    affordable = WINDOW_BYTES * (len(edges) - 1) // (column.count * stored.sample_bytes)
    wanted = min(max(affordable * most // STATISTICS_SAMPLES, 2), most)
    blocks = evenly_spaced(len(edges) - 1, wanted)
    for block in blocks:
        start, stop = edges[block], edges[block + 1]
        yield from (start + k for k in evenly_spaced(stop - start, most // len(blocks)))


def decode(content: bytes) -> Array | None:
    """An image file as upright RGB, in 8 or 16 bits. None if it is no whole image."""
    deep_png = content.startswith(_PNG) and content[_PNG_DEPTH_OFFSET:][:1] == b"\x10"
    # OpenCV is the faster at JPEG, and Pillow would cut 16-bit colour to 8 bits.
    if content.startswith(_JPEG) or deep_png:
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH
        return cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    from PIL import Image, ImageOps  # Most loaders never need it.

    try:
        with Image.open(io.BytesIO(content)) as image:
            return from_pillow(ImageOps.exif_transpose(image))
    except (OSError, SyntaxError, ValueError):
        return None


def from_pillow(image: Any) -> Array:
    """As RGB, whatever palette or inks it has. Transparency goes over white."""
    from PIL import Image

    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
        return np.asarray(image).clip(0, 65535).astype(np.uint16)[..., None].repeat(3, axis=2)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def _axes_of(shape: tuple[int, ...]) -> str:
    if len(shape) == 2:
        return "HW"
    return "CHW" if shape[0] < shape[2] else "HWC"
