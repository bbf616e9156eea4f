"""Pytrees as arrays under names like `params/key/key`: filling them, and comparing them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import deflate
import jax
import jax.numpy as jnp
import numpy as np

from bspmpi.errors import UsageError


def to_host(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf, jax.typeof(leaf).dtype), keys_as_bits(tree))


def named_leaves(tree: Any) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(tree)
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in pairs]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UsageError(f"two of the model's arrays would both be saved as {twice}. Rename one.")
    return {name: leaf for name, (_, leaf) in zip(names, pairs, strict=True)}


def filled(like: Any, arrays: Mapping[str, Any], complaint: str) -> Any:
    """The arrays in the structure and types of `like`, whose names and shapes they must have."""
    expected = named_leaves(like)
    shapes = ({k: f"of shape {x.shape}" for k, x in tree.items()} for tree in (arrays, expected))
    if difference := first_difference(*shapes):
        raise UsageError(f"{complaint}: there, {difference}.")
    leaves = [arrays[name].astype(leaf.dtype, copy=False) for name, leaf in expected.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def kept_like(name: str, old: Any, new: Any) -> Any:
    """`new` in the types of `old`, so that one compiled step serves the whole run."""
    old, new = keys_as_bits((old, new))
    structures: list[Any] = [jax.tree.structure(old), jax.tree.structure(new)]
    if structures[0] != structures[1]:
        raise UsageError(
            f"{name} starts as {structures[0]}, and a step makes it {structures[1]}. "
            "Return it with the structure that init gave it."
        )
    leaves = []
    pairs = zip(named_leaves({name: old}).items(), jax.tree.leaves(new), strict=True)
    for (path, before), after in pairs:
        after = jnp.asarray(after)
        loses = jnp.issubdtype(after.dtype, jnp.inexact) > jnp.issubdtype(before.dtype, jnp.inexact)
        if after.shape != before.shape or loses:
            raise UsageError(
                f"{path} starts as {before.dtype}{list(before.shape)}, and a step makes "
                f"it {after.dtype}{list(after.shape)}. Start it as it will stay."
            )
        leaves.append(after.astype(before.dtype))
    return bits_as_keys(jax.tree.unflatten(structures[0], leaves))


def without_leaves(tree: Any, left_out: Sequence[bool]) -> Any:
    """With None in place of those leaves."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, left_out, strict=True)
    return jax.tree.unflatten(structure, [None if out else leaf for leaf, out in pairs])


def with_leaves(tree: Any, left_out: Sequence[bool], rest: Any) -> Any:
    """Undoes `without_leaves`: those leaves are `tree`'s, and the others are `rest`'s."""
    flags = jax.tree.unflatten(jax.tree.structure(tree), left_out)
    return jax.tree.map(lambda old, out, new: old if out else new, tree, flags, rest)


def part_of(tree: Any, part: str) -> Any:
    """An objective's part. The part named "" is the whole."""
    return tree[part] if part else tree


def with_part(tree: Any, part: str, value: Any) -> Any:
    return {**tree, part: value} if part else value


def nodes_of(tree: Any, kind: Any) -> list[Any]:
    """Those of a class, or of one of several. Nothing inside them is searched."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def describe(tree: Any) -> dict[str, str]:
    kinds = {name: jax.typeof(leaf) for name, leaf in named_leaves(tree).items()}
    return {name: f"{kind.dtype}{list(kind.shape)}" for name, kind in kinds.items()}


def first_difference(found: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
    for name in {**expected, **found}:
        if found.get(name) != expected.get(name):
            return f"{name} is {found.get(name, 'missing')}, not {expected.get(name, 'absent')}"
    return None


def checksum(array: Any) -> int:
    return int(deflate.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data))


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
