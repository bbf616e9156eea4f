"""Checks that shards and splits belong together: pixels on one scale, and no samples in common."""

import math
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders.dataset import Array, Column, evenly_spaced
from bspmpi.loaders.images import STATISTICS_SAMPLES, Images, spread
from bspmpi.loaders.sampler import shuffled
from bspmpi.loaders.spec import DataSpec, Normalisation, PixelRange
from bspmpi.loaders.views import View
from bspmpi.text import counted

_MOST_LEVEL_RATIO = 30
_FULL_SCALES = (255, 1023, 4095, 16383)
_FEWEST_IMAGES_FOR_A_RANGE = 4
_SHARDS_CHECKED, _IMAGES_A_SHARD = 128, 8
_HELD_OUT_COMPARED, _TRAINING_COMPARED, _SECONDS_A_PASS = 256, 1 << 15, 0.25
_FEWEST_COPIES, _MOST_NATURAL_OVERLAP = 8, 0.2


@dataclass(frozen=True)
class Pixels:
    """What some evenly spaced images of a split show, after the transform."""

    levels: Normalisation
    range: PixelRange
    size: tuple[int, int] | None  # None where it varies
    are_bytes: bool

    @property
    def channels(self) -> int:
        return len(self.levels.mean)


def look_at(view: View, most: int = STATISTICS_SAMPLES) -> Pixels:
    name = view.image
    assert name
    if not view.transform:
        view = replace(view, columns={name: view.columns[name]})
    shapes, moments, ranges, are_bytes = set(), [], [], True
    for index in spread(view.columns[name], most):
        image = np.atleast_3d(view.sample(index)[name])
        if view.transform and len(image) <= 4 < image.shape[2]:
            raise UsageError(
                f"{view.transform} must give height x width x channels, not {image.shape}."
            )
        shapes.add(image.shape)
        if len({shape[2:] for shape in shapes}) > 1 or image.ndim != 3:
            raise UsageError(f"{view.where(index)} has other channels than earlier images.")
        if image.dtype != np.uint8:
            image, are_bytes = image.astype(np.float32, copy=False), False
        moments.append([np.ravel(moment) for moment in cv2.meanStdDev(image)])
        ranges.append((image.min(), image.max()))
    means, stds = np.moveaxis(np.array(moments), 1, 0)
    if not np.isfinite(means).all():
        raise UsageError(f"{view.transform} gives pixels that are not finite (NaN or inf).")
    levels = {"mean": means.mean(0), "std": np.sqrt(np.mean(stds**2, 0) + means.var(0))}
    height, width, _ = shapes.pop()
    size = None if shapes else (height, width)
    return Pixels(Normalisation.of(levels), _range_of(ranges), size, are_bytes)


def check_pixels(pixels: Pixels, view: View, spec: DataSpec, what: str) -> None:
    """A split's images against the training images."""
    assert spec.images and spec.normalisation and view.image
    images, others = view.columns[view.image], "the training images"
    check_channels(pixels.levels, spec.normalisation, what, others)
    if isinstance(images, Images) and images.in_bytes and spec.images.in_bytes:
        return  # Bytes have but one scale, however dark they are.
    if spec.images.range:
        _check_ranges(pixels.range, spec.images.range, what, others)
    check_levels(pixels.levels, spec.normalisation, what, others)


def check_channels(own: Normalisation, trained: Normalisation, what: str, others: str) -> None:
    """Grey images may go into a model of colour ones."""
    if len(own.mean) not in (1, len(trained.mean)):
        channels = counted(len(own.mean), "channel")
        raise UsageError(f"{what} have {channels}, but {others} have {len(trained.mean)}.")


def check_levels(own: Normalisation, trained: Normalisation, what: str, others: str) -> None:
    least, most = sorted((own.level, trained.level))
    if 0 < least * _MOST_LEVEL_RATIO < most:
        raise UsageError(
            f"the pixels of {what} are about {own.level:.3g}, but those of {others} "
            f"{trained.level:.3g}. Store both on one scale."
        )


def check_shards(images: Images) -> None:
    """That the files of one split have their pixels on one scale."""
    shards = [shard for shard in images.source.shards() if shard.count]
    if len(shards) < 2 or images.dtype == np.uint8:
        return
    ranges = {}
    for number in evenly_spaced(len(shards), _SHARDS_CHECKED):
        shard = Images(shards[number], images.layout)
        samples = (shard[index] for index in spread(shard, _IMAGES_A_SHARD))
        ranges[shard.origin] = _range_of((image.min(), image.max()) for image in samples)
    # Whichever differ, one of them has the least values or the largest.
    lowest = min(ranges, key=lambda path: ranges[path].usual_least)
    highest = max(ranges, key=lambda path: ranges[path].usual_largest)
    for path, found in ranges.items():
        for other in (lowest, highest):
            _check_ranges(found, ranges[other], f"the images in {path}", f"the images in {other}")


def check_no_overlap(train: View, held_out: View, source: str, may_be_a_copy: bool) -> bool:
    """Refuses validation on training samples. A few natural duplicates are no fault.

    It returns whether the one is a copy of the other, if that is allowed.
    Large data is only sampled, at the places where a copy would lie, and then at random.
    """
    # Copies may have other labels or row numbers.
    names = [name for name in held_out.columns if name in train.columns]
    names = [name for name in names if not _is_one_integer(held_out.columns[name])] or names
    own, theirs = ([view.columns[name] for name in names] for view in (held_out, train))
    widest = max(own, key=lambda column: column.sample_bytes)
    looked_for = _digests(own, spread(widest, _HELD_OUT_COMPARED))
    alike = [*looked_for, *(train.count - held_out.count + index for index in looked_for)]
    seen = _digests(theirs, (index for index in alike if 0 <= index < train.count))
    is_a_copy = held_out.count == train.count and looked_for.items() <= seen.items()
    if is_a_copy and may_be_a_copy:
        return True
    at_random = shuffled(train.count, 0, 0, 0, min(train.count, _TRAINING_COMPARED))
    seen |= _digests(theirs, at_random.tolist())

    distinct, wanted = set(seen.values()), set(looked_for.values())
    copies = len(wanted & distinct)
    # Data of few possible values repeats itself within the training split too.
    natural_share = 4 * (1 - len(distinct) / len(seen))
    allowed = len(wanted) * (_MOST_NATURAL_OVERLAP * len(seen) / train.count + natural_share)
    if (is_a_copy and len(wanted) > 1) or (
        copies > allowed and copies >= min(_FEWEST_COPIES, held_out.count)
    ):
        raise UsageError(
            f"the validation data of {source} overlaps its training data: {copies:,} of "
            f"{len(wanted):,} samples that were compared are in both. Keep the two apart, or leave "
            "the validation data out. A data function should make all its samples from a fixed "
            "seed, and return each split's share of them."
        )
    return False


def _is_one_integer(column: Column) -> bool:
    return column.dtype.kind in "biu" and math.prod(column.shape) == 1


def _digests(columns: list[Column], indices: Iterable[int]) -> dict[int, tuple[int, int]]:
    """Of as many of those samples as can be read in a moment."""
    found, deadline = {}, time.monotonic() + _SECONDS_A_PASS
    for index in indices:
        data = b"".join(_as_bytes(column[index]) for column in columns)
        found[index] = zlib.crc32(data), zlib.adler32(data)
        if time.monotonic() > deadline and len(found) >= 2:
            break
    return found


def _as_bytes(content: Array) -> bytes:
    if content.dtype.kind in "biuf":
        return content.astype(np.float32).tobytes()
    return repr(content.tolist()).encode()


def _range_of(extremes: Iterable[tuple[float, float]]) -> PixelRange:
    least, largest = np.array(list(extremes), float).T
    shown = least < largest if (least < largest).any() else slice(None)  # Some may be blank.
    ends = least.min(), largest.max(), np.median(least[shown]), np.median(largest[shown])
    return PixelRange._make([*map(float, ends), len(least)])


def _check_ranges(one: PixelRange, other: PixelRange, what: str, others: str) -> None:
    if min(one.images, other.images) < _FEWEST_IMAGES_FOR_A_RANGE:
        return
    if _is_on_a_smaller_scale(one, other) or _is_on_a_smaller_scale(other, one):
        raise UsageError(
            f"the pixels of {what} run from {one.least:.4g} to {one.largest:.4g}, but those of "
            f"{others} from {other.least:.4g} to {other.largest:.4g}. Store both on one scale."
        )


def _is_on_a_smaller_scale(one: PixelRange, other: PixelRange) -> bool:
    """Dark images have small values too, but they do not fill a usual range, such as 8 bits."""
    is_centred = one.usual_least < -0.15 * one.usual_largest
    if is_centred and other.least >= 0:
        return True
    if 0 < one.largest < 1.5:
        return other.usual_largest > 16
    fills = any(0.5 * full < one.largest <= full for full in _FULL_SCALES)
    return fills and other.usual_largest > 3 * one.largest
