"""Batch buffers in memory that a rank and its loader share. It has no name, so it cannot leak."""

import math
import mmap
import os

import numpy as np

from bspmpi.loaders.columns import Array
from bspmpi.loaders.views import Fields

SLOTS = 4  # Two may be held by steps in flight, and two filled ahead.
ALIGNMENT = 64  # JAX reads memory that is aligned like this in place.


def map_slots(descriptor: int, fields: Fields) -> list[dict[str, Array]]:
    offsets, stride = {}, 0
    for name, (shape, dtype) in fields.items():
        offsets[name] = stride
        stride += (math.prod(shape) * dtype.itemsize // ALIGNMENT + 1) * ALIGNMENT
    os.ftruncate(descriptor, SLOTS * stride)
    memory = mmap.mmap(descriptor, SLOTS * stride)
    return [
        {
            name: np.ndarray(shape, dtype, memory, slot * stride + offsets[name])
            for name, (shape, dtype) in fields.items()
        }
        for slot in range(SLOTS)
    ]
