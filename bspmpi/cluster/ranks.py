"""The ranks of the job, the nodes they are on, and waits that leave the core to others."""

import atexit
import functools
import importlib.metadata
import math
import os
import platform
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np
from mpi4py import MPI

from bspmpi.cluster.launcher import unlink_mpich_memory
from bspmpi.cluster.watchdog import Watchdog
from bspmpi.errors import JobError, UsageError

T = TypeVar("T")

# MPI waits by spinning. Ours yield the core for this long, and then sleep.
_BRIEF_SECONDS = 0.0005
_LONGEST_SLEEP_SECONDS = 0.002

_PACKAGES = ("bspmpi", "jax", "jaxlib", "flax", "optax", "numpy", "h5py", "mpi4py")
_MOST_BYTES_A_MESSAGE = 1 << 30  # Libraries before MPI-4 count in 32 bits.
_EXITING, _STARTING = -1, -2  # for `all_agree`, whose other callers pass checksums


@dataclass(eq=False)
class Channel:
    """The communicators, and all else that an interrupted collective leaves unusable."""

    comm: MPI.Intracomm
    node: MPI.Intracomm
    lane: MPI.Intracomm  # the ranks with this one's index in their nodes, or null
    cache: dict[Any, Any] = field(default_factory=dict)
    sides: dict[str, "Channel"] = field(default_factory=dict)
    # One thread, so that all ranks start their overlapped exchanges in the same order.
    background: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(1, "exchange")
    )

    def duplicate(self) -> "Channel":
        lane = self.lane.Dup() if self.lane else self.lane
        return Channel(self.comm.Dup(), self.node.Dup(), lane)

    def end_threads(self) -> None:
        for side in self.sides.values():
            side.end_threads()
        self.background.shutdown(cancel_futures=True)

    def free(self) -> None:
        for side in self.sides.values():
            side.free()
        for comm in (self.comm, self.node, self.lane):
            if comm:
                comm.Free()


class Cluster:
    def __init__(self) -> None:
        comm = MPI.COMM_WORLD.Dup()
        self.rank, self.size = comm.rank, comm.size
        node = MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank))
        places = comm.allgather((socket.gethostname(), node.rank, node.size))
        self.hosts: list[str] = [host for host, _, _ in places]
        self.node_sizes: list[int] = [size for _, index, size in places if index == 0]
        in_lane = len(self.node_sizes) > 1 and node.rank < min(self.node_sizes)
        lane = comm.Split(node.rank if in_lane else MPI.UNDEFINED, key=node.bcast(self.rank))
        self._channel = Channel(comm, node, MPI.Intracomm(lane))
        self._thread = threading.local()  # A thread in the background has a `channel` here.
        self.watchdog = Watchdog(self.hosts, len(self.node_sizes))
        self._abandoned: list[MPI.Request] = []
        self._exited: int | None = None  # a rank that is known to have exited
        atexit.register(self.leave)
        # A script may call MPI.Finalize itself, which first deletes this attribute.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self.leave()), None)

    @property
    def channel(self) -> Channel:
        return getattr(self._thread, "channel", self._channel)

    @property
    def is_in_background(self) -> bool:
        return hasattr(self._thread, "channel")

    @property
    def comm(self) -> MPI.Intracomm:
        return self.channel.comm

    @property
    def node(self) -> MPI.Intracomm:
        return self.channel.node

    def cached(self, make: Callable[["Cluster"], T]) -> T:
        """`make(self)`, kept no longer than the channel, since a failure may spoil it."""
        if make not in self.channel.cache:
            self.channel.cache[make] = make(self)
        return cast(T, self.channel.cache[make])

    def side_channel(self, purpose: str) -> Channel:
        """For collectives that keep no order with this channel's. All ranks ask for it together."""
        sides = self.channel.sides
        if purpose not in sides:
            self.barrier()
            with self.watchdog.waiting_for("the other ranks"):
                sides[purpose] = self.channel.duplicate()
        return sides[purpose]

    @contextmanager
    def using(self, channel: Channel) -> Iterator[None]:
        outer, self._channel = self._channel, channel
        try:
            yield
        finally:
            self._channel = outer

    def in_background(self, channel: Channel, work: Callable[..., T], *args: Any) -> Future[T]:
        """Runs `work` on the channel, in its thread. Its waits are timed once one waits for it."""

        def on_channel() -> T:
            self._thread.channel = channel
            self.watchdog.ignore_this_thread()
            return work(*args)

        return channel.background.submit(on_channel)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """All ranks enter the block. If one raises in it, all do, and the cluster stays usable.

        The block has a channel of its own, since MPI cannot cancel a collective. The rank that
        fails does not wait for the others, so an uncaught exception ends the job at once.
        """
        if not self.all_agree(_STARTING):
            raise UsageError(
                "some ranks called bspmpi.fit while others called bspmpi.Exchanger. All must make "
                "the same calls, in the same order."
            )
        with self.watchdog.waiting_for("the other ranks"):
            inner = self.channel.duplicate()
        with self.watchdog.attempt(), self.using(inner):
            try:
                yield
                self.barrier()  # No rank returns while another can still fail.
            except BaseException as error:
                self.watchdog.announce(error)
                raise
            finally:
                with self.watchdog.waiting_for("the exchange"):
                    inner.end_threads()
                # A later communicator would inherit the messages that a failure left unread.
                if self.size == 1 or not self.watchdog.has_failed():
                    inner.free()
                else:
                    self._finish_queued_steps()

    def _finish_queued_steps(self) -> None:
        """A collective that is left queued on a GPU would pair up with one of the next run's."""
        jax = sys.modules.get("jax")
        if jax and jax.distributed.is_initialized():
            with self.watchdog.waiting_for("a compiled step"):
                for array in jax.live_arrays():
                    with suppress(jax.errors.JaxRuntimeError):  # The step itself may have failed.
                        array.block_until_ready()

    def wait(self, requests: Sequence[MPI.Request], brief: float = _BRIEF_SECONDS) -> None:
        """Raises if a rank has failed, so that the requests will never complete."""
        started = time.perf_counter()
        try:
            while not MPI.Request.Testall(requests):
                self.watchdog.check(started)
                waited = time.perf_counter() - started
                # Until the main thread waits too, polling would take the core from its step.
                if self.is_in_background and not self.watchdog.waits_for_peers:
                    time.sleep(_LONGEST_SLEEP_SECONDS)
                elif waited < brief:
                    os.sched_yield()
                else:
                    time.sleep(min(waited / 32, _LONGEST_SLEEP_SECONDS))
        except BaseException:
            self.abandon(requests)
            raise

    def abandon(self, requests: Sequence[MPI.Request]) -> None:
        """Keeps unfinished requests, and so their buffers, which MPI may yet read or write."""
        self._abandoned.extend(requests)

    def barrier(self, comm: MPI.Intracomm | None = None) -> None:
        with self.watchdog.waiting_for("the other ranks"):
            self.wait([(comm or self.comm).Ibarrier()])

    def all_agree(self, call: int) -> bool:
        """Whether all ranks are making the same call. Raises if one has exited instead."""
        if self._exited is None:
            with self.watchdog.waiting_for("the other ranks"):
                agreed = self._compare(call)
            if self._exited is None:
                return agreed
        raise JobError(f"rank {self._exited} has exited, but the others still exchange with it.")

    def leave(self) -> None:
        """At exit, answers the others' next `all_agree`, so that none is left waiting."""
        if self._exited is None and not MPI.Is_finalized():
            # One rank of a script may have hours of its own work left.
            watched = self.watchdog.in_command
            with self.watchdog.waiting_for("the other ranks") if watched else nullcontext():
                self._compare(_EXITING)

    def _compare(self, call: int) -> bool:
        highest = np.array([call, -call, self.rank if call == _EXITING else -1])
        self.wait([self.comm.Iallreduce(MPI.IN_PLACE, highest, MPI.MAX)])
        if highest[2] >= 0:
            self._exited = int(highest[2])
        return bool(highest[0] == -highest[1])

    def all_gather(self, value: T, comm: MPI.Intracomm | None = None) -> list[T]:
        comm = comm or self.comm
        own = MPI.pickle.dumps(value)
        sizes = np.empty(comm.size, np.int64)
        with self.watchdog.waiting_for("the other ranks"):
            self.wait([comm.Iallgather(np.array([len(own)], np.int64), sizes)])
            joined = np.empty(sizes.sum(), np.uint8)
            self.wait([comm.Iallgatherv(own, (joined, sizes.tolist(), MPI.BYTE))], math.inf)
        return [MPI.pickle.loads(part.data) for part in np.split(joined, sizes.cumsum()[:-1])]

    def broadcast(self, value: T, comm: MPI.Intracomm | None = None, root: int = 0) -> T:
        """The root's value, of any size."""
        comm = comm or self.comm
        self.barrier(comm)  # The root would spin in what follows until the last rank came.
        return self._transfer(value, comm.rank == root, lambda part: comm.Ibcast(part, root))

    def any(self, flag: bool) -> bool:
        return bool(self.highest(flag))

    def highest(self, number: int) -> int:
        numbers = np.array([number], np.int64)
        with self.watchdog.waiting_for("the other ranks"):
            self.wait([self.comm.Iallreduce(MPI.IN_PLACE, numbers, MPI.MAX)])
        return int(numbers[0])

    def total(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Each value's sum over the ranks, with the same bits on all of them."""
        flat = np.concatenate([np.ravel(value) for value in values.values()], dtype=np.float64)
        summed = np.empty_like(flat)
        with self.watchdog.waiting_for("the other ranks"):
            self.wait([self.comm.Ireduce(flat, summed)])
            self.wait([self.comm.Ibcast(summed)])
        parts = np.split(summed, np.cumsum([np.size(value) for value in values.values()]))
        pairs = zip(values.items(), parts, strict=False)
        return {name: part.reshape(np.shape(value)) for (name, value), part in pairs}

    def first_to_differ(self, value: object) -> int | None:
        """The lowest rank whose value is not rank 0's."""
        differs = value != self.broadcast(value)
        return self.all_gather(differs).index(True) if self.any(differs) else None

    def hand_over(self, value: T, sender: int, receiver: int) -> T:
        """The sender's value on the receiver. Other ranks need not call, and keep their own."""
        if self.rank == sender != receiver:
            self._transfer(value, True, lambda part: self.comm.Isend(part, receiver))
        if self.rank == receiver != sender:
            return self._transfer(value, False, lambda part: self.comm.Irecv(part, sender))
        return value

    def _transfer(self, value: T, sends: bool, start: Callable[[Any], MPI.Request]) -> T:
        """Moves a pickle without copying its arrays. mpi4py's own calls cannot be interrupted."""
        parts: list[Any] = []
        if sends:
            data, buffers = MPI.pickle.dumps_oob(value)
            parts = [data, *buffers]
            parts = [np.frombuffer(part, np.uint8) for part in parts]
        with self.watchdog.waiting_for("the other ranks"):
            count = np.array([len(parts)])
            self.wait([start(count)])
            sizes = np.array([part.size for part in parts]) if sends else np.empty(count, int)
            self.wait([start(sizes)])
            if not sends:
                parts = [np.empty(size, np.uint8) for size in sizes]
            for part in parts:
                for offset in range(0, part.size, _MOST_BYTES_A_MESSAGE):
                    # No sleeping: MPI moves data only while it is polled.
                    self.wait([start(part[offset : offset + _MOST_BYTES_A_MESSAGE])], math.inf)
        return cast(T, MPI.pickle.loads_oob(parts[0].data, [part.data for part in parts[1:]]))

    def from_first(self, work: Callable[[], T], comm: MPI.Intracomm | None = None) -> T:
        """Runs `work` on the first rank alone. All ranks get its result, or its refusal."""
        outcome: T | JobError | None = None
        if (comm or self.comm).rank == 0:
            try:
                outcome = work()
            except JobError as error:
                self.watchdog.check(time.perf_counter())  # Another rank's failure is no refusal.
                outcome = error
        outcome = self.broadcast(outcome, comm)
        if isinstance(outcome, JobError):
            raise outcome
        return cast(T, outcome)

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """Each node's first rank runs the block; then the others do, and find its caches warm."""
        if self.node.rank != 0:
            self.barrier(self.node)
        yield
        if self.node.rank == 0:
            self.barrier(self.node)

    def say(self, text: str) -> None:
        if self.rank == 0:
            with suppress(BrokenPipeError):  # The reader, `head` say, has seen enough.
                print(text + "\n", end="", flush=True)  # One write, which a launcher tags once.


@functools.cache
def world() -> Cluster:
    cluster = Cluster()
    unlink_mpich_memory()
    if cluster.size > 1:
        # Left alone, a rank that raised would wait in MPI_Finalize for peers that wait for it.
        sys.excepthook = lambda _kind, error, _trace: cluster.watchdog.fail(error)
    return cluster


def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {"Python": platform.python_version(), **found}


def require_same_environment(cluster: Cluster) -> None:
    """Ranks that compile differently drift apart, or wait for each other in XLA's autotuner."""
    import jax

    flags = " ".join(sorted(os.environ.get("XLA_FLAGS", "").split()))
    facts = {"JAX_ENABLE_X64": jax.config.values["jax_enable_x64"], "XLA_FLAGS": flags or "not set"}
    require_same(cluster, versions() | facts, "Give every host the same environment.")


def require_same(
    cluster: Cluster, facts: Mapping[str, Any], advice: str, comm: MPI.Intracomm | None = None
) -> None:
    """Within `comm`, if one is given. Either way, all ranks call this, and all raise."""
    first_rank, first = cluster.broadcast((cluster.rank, dict(facts)), comm)
    name = next((name for name in {**first, **facts} if first.get(name) != facts.get(name)), None)
    if not cluster.any(name is not None):
        return
    finding = None
    if name is not None:
        finding = f"{name} is " + ", but ".join(
            f"{side.get(name, 'not given')} on rank {rank} ({cluster.hosts[rank]})"
            for rank, side in ((first_rank, first), (cluster.rank, facts))
        )
    raise UsageError(
        f"the ranks differ: {next(filter(None, cluster.all_gather(finding)))}. {advice}"
    )
