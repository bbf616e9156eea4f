"""The channels and the levels of a split's images, and whether others are like them."""

from collections.abc import Mapping

import cv2
import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders.dataset import Array
from bspmpi.loaders.images import Images
from bspmpi.loaders.views import View
from bspmpi.text import counted

_VALIDATION_SAMPLES_CHECKED = 128
_MOST_SCALE_RATIO = 30


class Look:
    """What some evenly spaced images of a split show."""

    def __init__(self, view: View, images: Images) -> None:
        self.labels: set[object] = set()
        shapes, moments, self.in_bytes = set(), [], True
        for index in images.spread() if view.train else images.spread(_VALIDATION_SAMPLES_CHECKED):
            image, label = view.image_and_label(view.sample(index))
            self.labels.update(label.ravel().tolist())
            if view.transform and len(image) <= 4 < image.shape[2]:
                raise UsageError(
                    f"{view.transform} must give height x width x channels, not {image.shape}."
                )
            shapes.add(image.shape)
            if len({shape[2:] for shape in shapes}) > 1 or image.ndim != 3:
                raise UsageError(f"{view.where(index)} has other channels than earlier images.")
            self.in_bytes &= image.dtype == np.uint8
            if image.dtype != np.uint8:
                image = image.astype(np.float32)
            moments.append([np.ravel(moment) for moment in cv2.meanStdDev(image)])
        means, stds = np.moveaxis(np.array(moments), 1, 0)
        if not np.isfinite(means).all():
            raise UsageError(f"{view.transform} gives pixels that are not finite (NaN or inf).")
        self.mean, self.std = means.mean(0), np.sqrt(np.mean(stds**2, 0) + means.var(0))
        height, width, _ = shapes.pop()
        self.size = None if shapes else (height, width)

    @property
    def levels(self) -> dict[str, Array]:
        return {"mean": self.mean, "std": self.std}


def check_channels(own: int, other: int, what: str, others: str, grey_fits: bool = True) -> None:
    if own != other and not (own == 1 and grey_fits):
        raise UsageError(f"{what} have {counted(own, 'channel')}, but {others} have {other}.")


def check_scale(
    own: Mapping[str, Array], other: Mapping[str, Array], what: str, others: str
) -> None:
    levels = [float(np.hypot(x["mean"], x["std"]).mean()) for x in (own, other)]
    if 0 < min(levels) * _MOST_SCALE_RATIO < max(levels):
        raise UsageError(
            f"the pixels of {what} are about {levels[0]:.3g}, but those of {others} "
            f"{levels[1]:.3g}. Store both on one scale."
        )
