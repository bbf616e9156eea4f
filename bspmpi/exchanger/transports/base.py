"""What a transport is: the thing that compiles and runs one rank's program."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import jax
import numpy as np

from bspmpi.cluster.ranks import Cluster
from bspmpi.compiler.xla import compile_all
from bspmpi.exchanger.link import Link, Operation, Tree


@dataclass
class Clock:
    """Seconds so far: waiting for the slowest rank to arrive, and then exchanging."""

    wait: float = 0.0
    exchange: float = 0.0
    splits: bool = True  # False where the exchange is inside the compiled step


class Code:
    """What tracing a function gives: pieces to compile, and the exchanges that they make."""

    def __init__(self, link: Link, lowered: list[jax.stages.Lowered]) -> None:
        self.traffic = link.traffic
        self._lowered = lowered
        self._compiled: list[jax.stages.Compiled] = []

    def compiled(self, transport: "Transport") -> list[jax.stages.Compiled]:
        if self._lowered:
            self._compiled = compile_all(transport.cluster, self._lowered, transport.platform)
            self._lowered = []
        return self._compiled


class Program(ABC):
    """A traced function. All ranks must compile it, and call it, together."""

    def __init__(self, transport: "Transport", code: Code) -> None:
        self.cluster = transport.cluster
        self.exchanges = bool(code.traffic)
        self.bytes_sent = sum(transport.bytes_sent(*call) for call in code.traffic)
        self.compile = functools.partial(code.compiled, transport)

    @abstractmethod
    def __call__(self, *args: Any) -> Any: ...


class Transport(ABC):
    centralised: ClassVar[bool] = False
    can_delay: ClassVar[bool] = False  # whether a program can run beside the step

    def __init__(self, cluster: Cluster, name: str, wire_bits: int) -> None:
        self.cluster, self.ranks = cluster, cluster.size
        self.name = name
        self.wire_bits = wire_bits
        self.clock = Clock()

    @classmethod
    def open(cls, cluster: Cluster, name: str, wire_bits: int) -> "Transport":
        return cls(cluster, name, wire_bits)

    @property
    def platform(self) -> str:
        """What programs are compiled for. Asking starts JAX."""
        return jax.default_backend()

    @property
    def lag(self) -> int:
        """How many calls ahead a batch is placed, and how many late a result is read.

        A GPU then has its next batch, and its next program, as soon as it is free.
        """
        return 0 if self.platform == "cpu" else 1

    @abstractmethod
    def trace(self, function: Callable[..., Any], *args: Any, donate: bool = False) -> Program:
        """Traces `function(link, *args)`, written for one rank, at the shapes of `args`.

        The program takes and returns placed trees. With `donate`, it uses up its first argument.
        """

    def place(self, tree: Tree) -> Tree:
        """This rank's arrays in the form that programs take."""
        return tree if self.platform == "cpu" else cast(Tree, jax.device_put(tree))

    def local(self, tree: Tree) -> Tree:
        """This rank's arrays, from a placed tree, on its device."""
        return tree

    def fetch(self, tree: Tree) -> Tree:
        """This rank's arrays, from a placed tree, in NumPy."""
        # `device_get` starts all the copies at once, which on a CPU only wakes another thread.
        on_host = tree if self.platform == "cpu" else jax.device_get(tree)
        return cast(Tree, jax.tree.map(np.asarray, on_host))

    def bytes_sent(self, operation: Operation, payload: int) -> float:
        """What the busiest rank sends for one operation."""
        ranks = self.ranks
        others = (ranks - 1) / ranks
        copies = {
            "sum": 2 * others,
            "reduce_scatter": others,
            "all_gather": ranks - 1,
            "permute": 1,
        }
        return copies[operation] * payload


def shapes_of(tree: Any) -> Any:
    def shape(leaf: Any) -> Any:
        kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype)

    return jax.tree.map(shape, tree)
