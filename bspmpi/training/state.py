"""The one value that steps, is saved and is restored."""

import zlib
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np

from bspmpi.cluster.compiling import once_a_node
from bspmpi.errors import UsageError
from bspmpi.keys import keys_as_bits
from bspmpi.model import Batch
from bspmpi.training.job import Job

INIT, TRAIN, VALIDATE, SYNC = range(4)


class TrainState(NamedTuple):
    step: Any  # updates done
    params: Any
    model_state: Any
    optimizer: Any
    rule: Any
    normalisation: Any  # a classifier's `mean` and `std` for each channel; otherwise empty


def key_for(seed: int, *path: Any) -> jax.Array:
    key = jax.random.key(np.uint32(seed))
    for part in path:
        key = jax.random.fold_in(key, part)
    return key


def prepared(batch: Batch, normalisation: Mapping[str, Any]) -> Batch:
    """The batch as the model sees it. Pixels stay bytes until here."""
    if not normalisation:
        return batch
    image = (batch["image"].astype("float32") - normalisation["mean"]) / normalisation["std"]
    return {**batch, "image": image}


def initial_state(job: Job) -> TrainState:
    """Rank 0's weights on every rank, in NumPy, with no optimizer or rule state yet."""
    cluster = job.cluster
    normalisation = cluster.broadcast(job.plan.normalisation)
    batch = prepared(jax.tree.map(np.array, job.batches.peek()), normalisation)
    # A classifier's init is compiled. Any other may do anything, even talk to other ranks.
    with once_a_node(cluster) if job.model.logits else nullcontext():
        made = job.model.init(key_for(job.seed, INIT), jax.device_put(batch))
    if not isinstance(made, tuple | list) or len(made) != 2:
        raise UsageError("the model's init must return (params, state); state may be {}.")
    made = to_host(made)
    leaves, structure = jax.tree.flatten(made)
    if (rank := cluster.first_to_differ(describe(made))) is not None:
        raise UsageError(f"ranks 0 and {rank} built models with different weights or shapes.")
    params, model_state = jax.tree.unflatten(structure, cluster.broadcast(leaves))
    if not jax.tree.leaves(params):
        raise UsageError("the model's init returned no weights to train.")
    for name, leaf in named_leaves({"params": params}).items():
        if not jax.numpy.issubdtype(leaf.dtype, np.inexact):
            raise UsageError(
                f"{name} is {leaf.dtype}, which has no gradient. Move it to the state."
            )
    return TrainState(np.zeros((), np.int32), params, model_state, None, None, normalisation)


def to_host(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf, jax.typeof(leaf).dtype), keys_as_bits(tree))


def leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_leaves(tree: Any) -> dict[str, Any]:
    """The leaves under names like `params/key/key`."""
    pairs = jax.tree.leaves_with_path(tree)
    names = [leaf_name(path) for path, _ in pairs]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UsageError(f"two of the model's arrays would both be saved as {twice}. Rename one.")
    return {name: leaf for name, (_, leaf) in zip(names, pairs, strict=True)}


def describe(tree: Any) -> dict[str, str]:
    kinds = {name: jax.typeof(leaf) for name, leaf in named_leaves(tree).items()}
    return {name: f"{kind.dtype}{list(kind.shape)}" for name, kind in kinds.items()}


def first_difference(found: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
    for name in {**expected, **found}:
        if found.get(name) != expected.get(name):
            return f"{name} is {found.get(name, 'missing')}, not {expected.get(name, 'absent')}"
    return None


def checksum(array: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
