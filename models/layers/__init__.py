"""Flax layers that XLA runs fast on CPUs. On other back ends they are the plain `lax` calls."""

from bspmpi.models.layers.conv import Conv, conv
from bspmpi.models.layers.dense import Dense, matmul
from bspmpi.models.layers.norm import BatchNorm, batch_norm
from bspmpi.models.layers.pool import max_pool

__all__ = ["BatchNorm", "Conv", "Dense", "batch_norm", "conv", "matmul", "max_pool"]
