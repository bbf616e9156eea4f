"""Moves the training state between all ranks and a checkpoint that only rank 0 can see."""

import dataclasses
import functools
import queue
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bspmpi import timeline
from bspmpi.cluster.ranks import Cluster
from bspmpi.errors import JobError, UsageError
from bspmpi.exchanger.link import as_rows, from_rows
from bspmpi.exchanger.transports.base import Transport
from bspmpi.loaders.dataset import Array
from bspmpi.storage import checkpoint
from bspmpi.storage.checkpoint import Header
from bspmpi.storage.run_folder import RunFolder
from bspmpi.training.optimizers import averages_params
from bspmpi.training.sharding import like_whole, unwrapped
from bspmpi.training.state import TrainState
from bspmpi.trees import checksum, filled, named_leaves

_PARTS = [part for part in TrainState._fields if part != "step"]
_SECONDS_BETWEEN_CHECKPOINTS = 300
_LAST_CHANCE_SECONDS = 1.5
_MOST_BYTES_WAITING = 2 << 30
_MOST_BYTES_COPIED = 512 << 20
_MOST_BYTES_FOR_A_BEST = 8 << 20
_ITERATE = "iterate"  # the group for the weights in training, where `params` has their average


class Checkpoints:
    """All ranks make the same calls."""

    def __init__(
        self,
        transport: Transport,
        own_parts: tuple[str, ...],
        folder: RunFolder,
        header: Header,
        start: TrainState,
    ) -> None:
        self._transport, self._cluster = transport, transport.cluster
        self.folder, self._config, self._header = folder, header.config, header
        self._own_parts = own_parts
        # A running minimum, say, may begin as infinity.
        self._excused = _not_finite(_arrays(start, _PARTS))
        self._best = header.progress.get("best")
        self._writer: _Writer | None = None
        self._saved_at = time.monotonic()
        self._cluster.watchdog.before_abort = self._last_chance

    def is_due(self) -> bool:
        """By the clock. It also brings a failure in the background to light."""
        if self._writer:
            self._writer.check()
        waited = time.monotonic() - self._saved_at
        return not self._config.checkpoint_every and waited > _SECONDS_BETWEEN_CHECKPOINTS

    def save(
        self, step: int, progress: dict[str, Any], state: TrainState, consensus: TrainState
    ) -> None:
        """Returns once the arrays are copied, or, if a copy would be large, written."""
        cluster, state = self._cluster, self._transport.fetch(state)
        shared = _arrays(state, [part for part in _PARTS if part not in self._own_parts])
        wholes = _sharded(state)
        shares = {name: shared.pop(name) for name in wholes}
        self._refuse_drift(step, shared)
        is_iterate = averages_params(state.optimizer) and "params" not in self._own_parts
        for name in _arrays(state, ["params"]) if is_iterate else ():
            if name in shared:
                shared[f"{_ITERATE}/{name}"] = shared[name]
        shared |= _arrays(self._transport.fetch(consensus), ["params", "model_state"])
        own = _arrays(state, self._own_parts)
        is_extra = (best := progress["best"]) and (best["step"], best["extra"]) == (step, True)
        # Fetching every rank's state at each improvement would undo what the rule saves the link.
        is_far = len(cluster.node_sizes) > 1
        if is_extra and is_far and sum(x.nbytes for x in own.values()) > _MOST_BYTES_FOR_A_BEST:
            own, progress = {}, progress | {"weights_only": True}
        # On a CPU these are views of the arrays that the next step would overwrite.
        total = sum(array.nbytes for array in (*shared.values(), *own.values(), *wholes.values()))
        in_place = total > _MOST_BYTES_COPIED and self._transport.platform == "cpu"

        def lasting(arrays: dict[str, Array]) -> dict[str, Array]:
            return arrays if in_place else jax.tree.map(np.array, arrays)

        self.finish()
        if cluster.rank == 0:
            lot = sum(array.nbytes for array in own.values())
            room = 1 if in_place else max(2, _MOST_BYTES_WAITING // max(lot, 1))
            self._writer = self._started(step, progress, room)
            self._writer.add("", lasting(shared))
        for name, share in shares.items():  # One at a time, since all would not fit.
            group = f"{_ITERATE}/" if name.startswith("params") else ""
            if is_iterate or not group:
                rows = _collected(cluster, share)
                if self._writer:
                    self._writer.add(group, {name: from_rows(rows, wholes[name].shape)})
        for rank in range(cluster.size if own else 0):
            theirs = cluster.hand_over(own, sender=rank, receiver=0)
            if self._writer:
                self._writer.add(f"ranks/{rank}/", theirs if rank else lasting(own))
        if self._writer:
            self._writer.end()
        if in_place:
            self.finish()
        if not is_extra:
            self._saved_at = time.monotonic()

    def finish(self) -> None:
        """Waits until the last checkpoint is on disk."""

        def written() -> None:
            if self._writer:
                self._writer.wait()
                self._writer.check()

        self._cluster.from_first(written)

    def close(self) -> None:
        self._last_chance()
        self._cluster.watchdog.before_abort = None

    def _last_chance(self) -> None:
        if self._writer:
            self._writer.wait(_LAST_CHANCE_SECONDS)

    def _started(self, step: int, progress: dict[str, Any], room: int) -> "_Writer":
        bests, self._best = (self._best, progress["best"]), progress["best"]
        return _Writer(
            self.folder.checkpoint_path(step),
            dataclasses.replace(self._header, step=step, progress=progress),
            room,
            self._excused,
            before=self.folder.flush,
            after=functools.partial(self.folder.prune, step, self._config.keep, *bests),
        )

    def _refuse_drift(self, step: int, shared: dict[str, Array]) -> None:
        cluster = self._cluster
        if cluster.size == 1:
            return
        sums = {name: checksum(array) for name, array in shared.items()}
        if (rank := cluster.first_to_differ(sums)) is not None:
            first, theirs = cluster.broadcast(sums), cluster.broadcast(sums, root=rank)
            name = next(name for name in first if first[name] != theirs[name])
            self.finish()
            raise JobError(
                f"the ranks have drifted apart: at step {step}, {name} differs between ranks 0 and "
                f"{rank}, so nothing was saved. Look for a rule or optimizer that depends on the "
                "rank, for hosts of different kinds, and for faulty memory. With GPUs, use nccl or "
                "XLA_FLAGS=--xla_gpu_deterministic_ops."
            )


def restore(
    cluster: Cluster, path: Path, header: Header, fresh: TrainState, own_parts: tuple[str, ...]
) -> TrainState:
    """`fresh` gives the structure and the types."""
    shared_parts = [part for part in _PARTS if part not in own_parts]
    wholes, complaint = _sharded(fresh), f"{path} is of another model or optimizer"
    arrays = cluster.from_first(functools.partial(checkpoint.read, path, shared_parts, "", wholes))
    arrays |= cluster.from_first(functools.partial(checkpoint.read, path, None, _ITERATE, wholes))
    for name, like in wholes.items():
        found = cluster.from_first(functools.partial(checkpoint.read_one, path, name, _ITERATE))
        whole = filled({name: like}, found, complaint)[name]
        arrays[name] = as_rows(whole, cluster.size)[cluster.rank].copy()
    if _arrays(fresh, own_parts):
        if header.config.ranks != cluster.size:
            raise UsageError(
                f"{path} holds the own state of each of {header.config.ranks} ranks, so it cannot "
                f"resume on {cluster.size}. Use mpirun -n {header.config.ranks}."
            )
        for rank in range(cluster.size):
            own = checkpoint.read(path, [*own_parts], f"ranks/{rank}") if cluster.rank == 0 else {}
            own = cluster.hand_over(own, sender=0, receiver=rank)
            if rank == cluster.rank:
                arrays |= own
    arrays["step"] = np.array(header.step)
    leaves = jax.tree.leaves(filled(unwrapped(fresh), arrays, complaint))
    restored: TrainState = jax.tree.unflatten(jax.tree.structure(fresh), leaves)
    return restored


def _arrays(state: TrainState, parts: Any) -> dict[str, Array]:
    others: dict[str, Any] = {x: None for x in state._fields if x not in parts}
    return named_leaves(unwrapped(state._replace(**others)))


def _collected(cluster: Cluster, share: Array) -> Array:
    """On rank 0, a row for each rank's share."""
    if cluster.rank:
        return cluster.hand_over(share, cluster.rank, 0)
    rows = np.empty((cluster.size, share.size), share.dtype)
    for rank in range(cluster.size):
        rows[rank] = cluster.hand_over(share, rank, 0)
    return rows


def _sharded(state: TrainState) -> dict[str, Array]:
    """The arrays of which a rank has only a share, in their whole shapes."""
    own, wholes = _arrays(state, _PARTS), _arrays(like_whole(state), _PARTS)
    return {name: whole for name, whole in wholes.items() if whole.shape != own[name].shape}


class _Writer:
    """Writes a checkpoint in a thread of rank 0, while training goes on.

    Arrays arrive in lots, a rank at a time, so memory does not grow with the rank count.
    """

    def __init__(
        self,
        path: Path,
        header: checkpoint.Header,
        room: int,
        excused: set[str],
        before: Callable[[], None],
        after: Callable[[], None],
    ) -> None:
        self._path, self._header, self._excused = path, header, excused
        self._before, self._after = before, after
        self._lots: queue.Queue[tuple[str, dict[str, Array]] | None] = queue.Queue(room)
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="checkpoint", daemon=True)
        self._thread.start()

    def add(self, group: str, arrays: dict[str, Array]) -> None:
        """The arrays must not change from now on."""
        self._put((group, arrays))

    def end(self) -> None:
        self._put(None)

    def wait(self, seconds: float | None = None) -> None:
        self._thread.join(seconds)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def _put(self, lot: tuple[str, dict[str, Array]] | None) -> None:
        while True:
            self.check()
            try:
                return self._lots.put(lot, timeout=0.1)
            except queue.Full:
                continue

    def _run(self) -> None:
        try:
            started = time.perf_counter()
            self._before()
            with checkpoint.writing(self._path, self._header) as file:
                for group, arrays in iter(self._lots.get, None):
                    if broken := sorted(_not_finite(arrays) - self._excused):
                        raise JobError(
                            f"{broken[0]} is not finite after step {self._header.step}, so it "
                            "was not saved."
                        )
                    checkpoint.add(file, {group + name: array for name, array in arrays.items()})
            self._after()
            timeline.add("writing a checkpoint", started)
        except BaseException as error:
            self._failure = error


def _not_finite(arrays: dict[str, Array]) -> set[str]:
    """What a delayed rule has logged is no part of the training, and may be NaN."""
    names = (name for name in arrays if not re.match(r"pending/\d+/logged/", name))
    return {name for name in names if not np.isfinite(arrays[name]).all()}
