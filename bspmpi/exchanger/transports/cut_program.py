"""Runs a program as compiled pieces, with exchanges on the host between them."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend import core

from bspmpi.exchanger.cutting import MarkingLink, Piece, cut
from bspmpi.exchanger.link import Link, Operation
from bspmpi.exchanger.transports.base import Code, Program, Transport, shapes_of
from bspmpi.exchanger.transports.layout import Array, Layout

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


class _CutCode(Code):
    def __init__(
        self, function: Callable[..., Any], shapes: Any, ranks: int, wire_bits: int, donate: bool
    ) -> None:
        links: list[Link] = []

        # The rank is an argument, so that all ranks compile the same code.
        def on_one_rank(args: tuple[Any, ...], rank: jax.Array) -> Any:
            links.append(MarkingLink(ranks, rank, wire_bits))
            return function(links[0], *args)

        traced, results = jax.make_jaxpr(on_one_rank, return_shape=True)(shapes, np.int32(0))
        self.parameters = traced.jaxpr.invars
        self.constants = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
        self.results = jax.tree.structure(results)
        donated = len(jax.tree.leaves(shapes[0])) if donate else 0
        *self.pieces, self.last = cut(traced, self.parameters[:donated])
        lowered = [_lower(piece, 0) for piece in self.pieces if piece.outputs]
        super().__init__(links[0], [*lowered, _lower(self.last, donated)])


# The code is the same for every MPI transport, which saves a comparison most of its compiling.
_codes: "WeakKeyDictionary[Any, dict[Any, _CutCode]]" = WeakKeyDictionary()


class CutProgram(Program):
    def __init__(
        self,
        transport: Transport,
        prepare: Prepare,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        donate: bool,
    ) -> None:
        shapes, how = shapes_of(args), (transport.cluster.size, transport.wire_bits, donate)
        known = _codes.setdefault(function, {})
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
        for piece, transfers in zip(code.pieces, self._transfers, strict=True):
            if piece.outputs:
                outputs = next(compiled)(*[values[variable] for variable in piece.inputs])
                values.update(zip(piece.outputs, outputs, strict=True))
                outputs[0].block_until_ready()
            self._exchange(transfers, values)
        outputs = next(compiled)(*[values[variable] for variable in code.last.inputs])
        if code.pieces and outputs:
            outputs[0].block_until_ready()  # It reads buffers that the next exchange overwrites.
        return jax.tree.unflatten(code.results, outputs)

    def _exchange(self, transfers: list[_Transfer], values: dict[Any, Any]) -> None:
        def read(atom: Any) -> Array:
            if isinstance(atom, core.Literal):
                return np.asarray(atom.val, getattr(atom.aval, "dtype", None))
            return np.asarray(values[atom] if atom in values else self._code.constants[atom])

        started = time.perf_counter()
        # Past this, no rank still reads the last exchange's results, which a node may share.
        self.cluster.barrier()
        met = time.perf_counter()
        with self.cluster.watchdog.waiting_for("the exchange"):
            for transfer in transfers:
                offset = 0 if transfer.offset is None else int(read(transfer.offset))
                received = transfer.move([read(atom) for atom in transfer.sent], offset)
                values.update(zip(transfer.received, received, strict=True))
        self._clock.wait += met - started
        self._clock.exchange += time.perf_counter() - met


def _transfers(piece: Piece, prepare: Prepare, slots: Iterator[int]) -> list[_Transfer]:
    groups: dict[Any, list[tuple[Any, core.Var, Any]]] = defaultdict(list)
    for exchange in piece.exchanges:
        operation = exchange.params["operation"]
        offset = exchange.invars[-1] if operation == "permute" else None
        for sent, received in zip(exchange.invars, exchange.outvars, strict=False):
            groups[operation, sent.aval.dtype, id(offset)].append((sent, received, offset))

    transfers = []
    for (operation, dtype, _), members in groups.items():
        sent, received, offsets = zip(*members, strict=True)
        layout = Layout([atom.aval.shape for atom in sent], np.dtype(dtype))
        move = prepare(operation, layout, next(slots))
        transfers.append(_Transfer(sent, offsets[0], received, move))
    return transfers


def _lower(piece: Piece, donated: int) -> jax.stages.Lowered:
    def step_piece(*inputs: Any) -> Any:
        return piece.function(*inputs)

    kinds: list[Any] = [variable.aval for variable in piece.inputs]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in kinds]
    return jax.jit(step_piece, donate_argnums=range(donated), keep_unused=True).lower(*shapes)
