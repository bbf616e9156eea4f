"""Moves the training state between all ranks and a checkpoint that only rank 0 can see."""

import functools
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bspmpi.cluster.world import Cluster
from bspmpi.errors import JobError, UsageError
from bspmpi.loaders.columns import Array
from bspmpi.training import checkpoint
from bspmpi.training.checkpoint import Header
from bspmpi.training.state import TrainState, first_difference, named_leaves

_PARTS = [part for part in TrainState._fields if part != "step"]


def save(
    cluster: Cluster,
    path: Path,
    header: Header,
    state: TrainState,
    consensus: TrainState,
    own_parts: tuple[str, ...],
    excused: set[str],
) -> None:
    """`excused` names the arrays that began with NaN or infinity, as a running minimum may."""
    if broken := sorted(not_finite(state) - excused):
        raise JobError(f"{broken[0]} is not finite after step {header.step}, so it was not saved.")
    shared = _arrays(state, [part for part in _PARTS if part not in own_parts])
    shared |= _arrays(consensus, ["params", "model_state"])
    own = _arrays(state, own_parts)
    cluster.barrier()
    try:
        with checkpoint.writing(path, header) if cluster.rank == 0 else nullcontext() as file:
            if file:
                checkpoint.add(file, shared)
            for rank in range(cluster.size if own else 0):
                theirs = cluster.hand_over(own, sender=rank, receiver=0)
                if file:
                    checkpoint.add(file, {f"ranks/{rank}/{k}": v for k, v in theirs.items()})
    except OSError as error:
        raise JobError(f"cannot write {path}: {error.strerror or error}.") from None


def restore(
    cluster: Cluster, path: Path, header: Header, fresh: TrainState, own_parts: tuple[str, ...]
) -> TrainState:
    """`fresh` gives the structure and the types."""
    shared_parts = [part for part in _PARTS if part not in own_parts]
    arrays = cluster.from_first(functools.partial(checkpoint.read, path, shared_parts))
    if _arrays(fresh, own_parts):
        if header.ranks != cluster.size:
            raise UsageError(
                f"{path} holds the own state of each of {header.ranks} ranks, so it cannot "
                f"resume on {cluster.size}. Use mpirun -n {header.ranks}."
            )
        for rank in range(cluster.size):
            own = checkpoint.read(path, [*own_parts], f"ranks/{rank}") if cluster.rank == 0 else {}
            own = cluster.hand_over(own, sender=0, receiver=rank)
            if rank == cluster.rank:
                arrays |= own

    expected = _arrays(fresh, _PARTS)
    if difference := first_difference(_shapes(arrays), _shapes(expected)):
        raise UsageError(f"{path} is of another model or optimizer: there, {difference}.")
    leaves = [arrays[name].astype(like.dtype, copy=False) for name, like in expected.items()]
    structure = jax.tree.structure(fresh)
    restored: TrainState = jax.tree.unflatten(structure, [np.array(header.step, np.int32), *leaves])
    return restored


def _arrays(state: TrainState, parts: Any) -> dict[str, Array]:
    return named_leaves(state._replace(**{x: None for x in state._fields if x not in parts}))


def _shapes(arrays: dict[str, Array]) -> dict[str, str]:
    return {name: f"of shape {array.shape}" for name, array in arrays.items()}


def not_finite(state: TrainState) -> set[str]:
    return {name for name, array in named_leaves(state).items() if not np.isfinite(array).all()}
