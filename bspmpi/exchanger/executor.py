"""Runs a program as compiled pieces, with exchanges on the host between them."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend import core

from bspmpi import timeline
from bspmpi.cluster.ranks import Cluster
from bspmpi.exchanger.buffers import Array, Layout
from bspmpi.exchanger.cutting import MarkingLink, Move, Piece, cut
from bspmpi.exchanger.link import Link, Operation
from bspmpi.exchanger.overlap import flattened
from bspmpi.exchanger.transports.base import Code, Program, Transport, shapes_of

Mover = Callable[[Sequence[Array], int], list[Array]]
"""Exchanges leaves, given a permute's offset. Its results last until the program ends."""
Prepare = Callable[[Operation, Layout, int], Mover]


@dataclass(frozen=True)
class _Transfer:
    """All the leaves of one type that one operation moves at one cut."""

    sent: Sequence[Any]
    offset: Any
    received: Sequence[core.Var]
    move: Mover


Loads = list[tuple[_Transfer, list[Array], int]]


class _CutCode(Code):
    def __init__(
        self,
        function: Callable[..., Any],
        shapes: Any,
        ranks: int,
        wire_bits: int,
        donate: bool,
        overlap: bool,
    ) -> None:
        links: list[Link] = []

        # The rank is an argument, so that all ranks compile the same code.
        def on_one_rank(args: tuple[Any, ...], rank: jax.Array) -> Any:
            links.append(MarkingLink(ranks, rank, wire_bits))
            return function(links[0], *args)

        traced, results = jax.make_jaxpr(on_one_rank, return_shape=True)(shapes, np.int32(0))
        traced = flattened(traced) if overlap else traced
        self.parameters = traced.jaxpr.invars
        self.constants = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
        self.results = jax.tree.structure(results)
        donated = len(jax.tree.leaves(shapes[0])) if donate else 0
        *self.pieces, self.last = cut(traced, self.parameters[:donated], overlap)
        lowered = [_lower(piece, 0) for piece in self.pieces if piece.outputs]
        super().__init__(links[0], [*lowered, _lower(self.last, donated)])


def _codes(_: Cluster) -> "WeakKeyDictionary[Any, dict[Any, _CutCode]]":
    """The code is the same for every MPI transport, which saves a comparison most compiling."""
    return WeakKeyDictionary()


class CutProgram(Program):
    def __init__(
        self,
        transport: Transport,
        prepare: Prepare,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        donate: bool,
    ) -> None:
        # Within a node an exchange is work for the same cores, so there is nothing to hide.
        overlap = donate and len(transport.cluster.node_sizes) > 1
        shapes = shapes_of(args)
        how = (transport.cluster.size, transport.wire_bits, donate, overlap)
        known = transport.cluster.cached(_codes).setdefault(function, {})
        key = (jax.tree.structure(shapes), *jax.tree.leaves(shapes), how)
        if key not in known:
            known[key] = _CutCode(function, shapes, *how)
        self._code, self._clock = known[key], transport.clock
        self._rank = jax.device_put(np.int32(transport.cluster.rank))
        slots = itertools.count()
        self._transfers = [_transfers(piece, prepare, slots) for piece in self._code.pieces]
        super().__init__(transport, self._code)

    def __call__(self, *args: Any) -> Any:
        code, compiled = self._code, iter(self.compile())
        values = dict(zip(code.parameters, [*jax.tree.leaves(args), self._rank], strict=True))
        in_flight: list[Future[dict[Any, Array]]] = []
        for piece, transfers in zip(code.pieces, self._transfers, strict=True):
            if piece.outputs:
                values.update(zip(piece.outputs, _run(next(compiled), piece, values), strict=True))
            loads = [(transfer, *self._load(transfer, values)) for transfer in transfers]
            if piece.early:
                channel, meet = self.cluster.channel, not in_flight
                in_flight.append(self.cluster.in_background(channel, self._move, loads, meet))
            else:
                values |= self._exchange(loads, in_flight)
                in_flight = []
            del loads
            for variable in piece.spent:
                values.pop(variable, None)
        # It may read buffers that the next exchange overwrites, so it has to finish too.
        outputs = _run(next(compiled), code.last, values, wait=bool(code.pieces))
        return jax.tree.unflatten(code.results, outputs)

    def _load(self, transfer: _Transfer, values: dict[Any, Any]) -> tuple[list[Array], int]:
        def read(atom: Any) -> Array:
            if isinstance(atom, core.Literal):
                return np.asarray(atom.val, getattr(atom.aval, "dtype", None))
            return np.asarray(values[atom] if atom in values else self._code.constants[atom])

        offset = 0 if transfer.offset is None else int(read(transfer.offset))
        return [read(atom) for atom in transfer.sent], offset

    def _exchange(self, loads: Loads, early: list[Future[dict[Any, Array]]]) -> dict[Any, Array]:
        cluster, received = self.cluster, dict[Any, Array]()
        started = met = time.perf_counter()
        if not early:
            cluster.barrier()
            met = time.perf_counter()
        with cluster.watchdog.waiting_for("the exchange"):
            for future in early:
                received |= future.result()
            received |= self._move(loads, meet=False)
        if not cluster.is_in_background:
            self._clock.wait += met - started
            self._clock.exchange += time.perf_counter() - met
        return received

    def _move(self, loads: Loads, meet: bool) -> dict[Any, Array]:
        """Until the ranks have met, some may still read the last results, which a node shares."""
        if meet:
            self.cluster.wait([self.cluster.comm.Ibarrier()])
        started, received = time.perf_counter(), dict[Any, Array]()
        for transfer, sent, offset in loads:
            received.update(zip(transfer.received, transfer.move(sent, offset), strict=True))
        timeline.add("exchange", started)
        return received


def _run(compiled: Any, piece: Piece, values: dict[Any, Any], wait: bool = True) -> Any:
    started = time.perf_counter()
    outputs = compiled(*[values[variable] for variable in piece.inputs])
    if wait and outputs:
        outputs[0].block_until_ready()
    timeline.add("compute", started)
    return outputs


def _transfers(piece: Piece, prepare: Prepare, slots: Iterator[int]) -> list[_Transfer]:
    groups: dict[Any, list[Move]] = defaultdict(list)
    for move in piece.moves:
        groups[move.operation, move.sent.aval.dtype, id(move.offset)].append(move)

    transfers = []
    for (operation, dtype, _), members in groups.items():
        _, sent, received, offsets = zip(*members, strict=True)
        layout = Layout([atom.aval.shape for atom in sent], dtype, received[0].aval.dtype)
        transfers.append(
            _Transfer(sent, offsets[0], received, prepare(operation, layout, next(slots)))
        )
    return transfers


def _lower(piece: Piece, donated: int) -> jax.stages.Lowered:
    def step_piece(*inputs: Any) -> Any:
        return piece.function(*inputs)

    kinds: list[Any] = [variable.aval for variable in piece.inputs]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in kinds]
    return jax.jit(step_piece, donate_argnums=range(donated), keep_unused=True).lower(*shapes)
