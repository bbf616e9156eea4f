"""Typed random keys cannot enter NumPy, so outside compiled code they travel as their bits."""

from dataclasses import dataclass, field
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Bits:
    key_data: Any
    algorithm: str = field(metadata={"static": True})


def keys_as_bits(tree: Any) -> Any:
    def stowed(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return _Bits(jax.random.key_data(leaf), str(jax.random.key_impl(leaf)))
        return leaf

    return jax.tree.map(stowed, tree)


def bits_as_keys(tree: Any) -> Any:
    def restored(leaf: Any) -> Any:
        if isinstance(leaf, _Bits):
            return jax.random.wrap_key_data(leaf.key_data, impl=leaf.algorithm)
        return leaf

    return jax.tree.map(restored, tree, is_leaf=lambda leaf: isinstance(leaf, _Bits))
