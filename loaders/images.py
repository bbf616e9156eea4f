"""Images in any usual layout and type, as height x width x channels, in uint8 or float32."""

from collections.abc import Iterator

import cv2
import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders.dataset import WINDOW_BYTES, Array, Column, Dataset, Stored
from bspmpi.loaders.roles import is_encoded

STATISTICS_SAMPLES = 2048
_MOST_COLOUR_CHANNELS = 4


class Images(Column):
    """Sizes may vary from sample to sample; `shape` is the first one's."""

    def __init__(self, source: Column, layout: str) -> None:
        self.name, self.count, self.layout = source.name, source.count, layout
        self.encoded = is_encoded(source)
        self.scale = 1
        self._source, self._axes = source, layout.replace("N", "")
        pixels = self._decoded(source[0], 0).dtype if self.encoded else source.dtype
        self.dtype = np.dtype("u1" if pixels == np.uint8 else "f4")
        self.shape = self[0].shape

    @property
    def stored(self) -> Stored | None:
        return self._source.stored

    @property
    def in_bytes(self) -> bool:
        """Whether pixels are known to run from 0 to 255."""
        return self.dtype == np.uint8 or self.scale != 1

    def where(self, index: int) -> str:
        return self._source.where(index)

    def __getitem__(self, index: int) -> Array:
        image = self._source[index]
        if self.encoded:
            image = self._decoded(image, index)
        elif image.ndim != len(self._axes):
            raise UsageError(f"{self.where(index)} has shape {image.shape}, not {self._axes}.")
        elif self._axes == "CHW" and image.dtype == np.uint8 and 1 < len(image) <= 4:
            image = cv2.merge(list(image))  # Forty times as fast as a transposed copy.
        elif self._axes != "HWC":
            image = image.transpose([self._axes.index(x) for x in "HWC" if x in self._axes])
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

    def spread(self, most: int = STATISTICS_SAMPLES) -> Iterator[int]:
        """Evenly spaced samples; where reading one costs a block, from evenly spaced blocks."""
        stored = self.stored
        if stored and stored.outgrows_window and (edges := stored.block_edges):
            affordable = WINDOW_BYTES * (len(edges) - 1) // (self.count * stored.sample_bytes)
            blocks = _evenly(
                len(edges) - 1, min(max(affordable * most // STATISTICS_SAMPLES, 2), most)
            )
            for block in blocks:
                start, stop = edges[block], edges[block + 1]
                yield from (start + k for k in _evenly(stop - start, most // len(blocks)))
        else:
            yield from _evenly(self.count, most)

    def _decoded(self, content: Array, index: int) -> Array:
        image = (
            cv2.imdecode(content, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
            if content.size
            else None
        )
        if image is None:
            raise UsageError(f"{self.where(index)} is not a whole JPEG or PNG image.")
        return image


def open_images(
    data: Dataset, source: Column, count: int, layout: str | None, rescale: bool
) -> Images:
    """`count` is the number of labels, which tells the samples' axis."""
    if source.dtype.kind not in "biuf" and not is_encoded(source):
        raise UsageError(f"{source} in {data.name} does not hold pixels.")
    layout = "NHWC" if is_encoded(source) else layout or data.layout or _layout(data, source, count)
    if len(layout) != len(source.shape) + 1 and not is_encoded(source):
        raise UsageError(f"--layout {layout} does not fit {source} in {data.name}.")
    if isinstance(source, Stored):
        source = source.along_last_axis() if layout.endswith("N") else source
        source.check_pieces()
        for piece in source.pieces:
            if not piece.is_all_written():
                raise UsageError(f"part of {piece.name} in {piece.path} was never written.")
    if source.count != count:
        raise UsageError(f"{data.name} has {source.count:,} images, but {count:,} labels.")
    if not source.sample_bytes:
        raise UsageError(f"{source} in {data.name} has no pixels.")

    images = Images(source, layout)
    if source.dtype.kind == "f" and rescale:
        ranges = np.array([(x.min(), x.max()) for x in map(images.__getitem__, images.spread())])
        # Bytes that were divided by 255 come back exactly, and nothing else is lost by it.
        images.scale = 255 if ranges.min() >= 0 and ranges.max() <= 1 else 1
    return images


def checked_layout(text: str) -> str:
    layout = text.upper()
    if sorted(layout) not in (sorted("NHWC"), sorted("NHW")) or "N" not in layout[0] + layout[-1]:
        raise UsageError(f"--layout {text} must be like NHWC, NCHW, NHW or CHWN: N first or last.")
    return layout


def _layout(data: Dataset, source: Column, count: int) -> str:
    stored = source.stored
    shape, form = source.shape, "N{}"
    if stored and source.count != count == stored.along_last_axis().count:
        shape, form = stored.along_last_axis().shape, "{}N"
    if len(shape) == 2:
        return form.format("HW")
    if len(shape) == 3:
        first, middle, last = shape
        few = (first <= _MOST_COLOUR_CHANNELS, last <= _MOST_COLOUR_CHANNELS)
        if few[0] != few[1]:
            return form.format("CHW" if few[0] else "HWC")
        if (first == middle) != (middle == last):  # The two that are equal are the sides.
            return form.format("HWC" if first == middle else "CHW")
        if stored and stored.pieces[0].name in ("/train/images", "/val/images"):
            return "NHWC"  # as the native format has it
        raise UsageError(
            f"the channels of {source} in {data.name} could be first or last. "
            "Pass --layout NHWC or --layout NCHW."
        )
    raise UsageError(f"{source} in {data.name} is not images: reshape each sample to 2 or 3 axes.")


def _evenly(count: int, most: int) -> list[int]:
    chosen: list[int] = np.linspace(0, count - 1, min(count, most)).astype(int).tolist()
    return chosen
