"""Times exchanges of a payload as the trainer makes them, and checks their results."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bspmpi.cluster.ranks import Cluster
from bspmpi.exchanger.link import Link
from bspmpi.exchanger.rules import LocalRule, Rule
from bspmpi.exchanger.strategy import Strategy
from bspmpi.exchanger.transports.base import Program

_REDUCE_ELEMENTS = 1 << 18
_BURST_BYTES, _LONGEST_BURST = 4e7, 30


class Payload:
    """Stand-ins for gradients: standard normal values, different on each rank."""

    def __init__(self, cluster: Cluster, like: Any, seed: int) -> None:
        self._cluster = cluster
        rng = np.random.default_rng([seed, cluster.rank])
        self.tree = jax.tree.map(
            lambda x: jnp.array(
                rng.standard_normal(x.shape, np.float32).astype(x.dtype, copy=False)
            ),
            like,
        )
        self.nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.tree))
        self._placed: dict[Any, Any] = {}
        self._bound: dict[Any, Any] = {}

    def trace(self, function: Callable[..., Any], strategy: Strategy) -> Program:
        """`function(rule, link, tree, rule_state)`, in one form a rule so that code is shared."""
        rule = strategy.rule
        bound = self._bound.setdefault((function, strategy.rule_text), partial(function, rule))
        return strategy.transport.trace(bound, self.tree, jax.eval_shape(rule.init, self.tree))

    def placed(self, strategy: Strategy) -> Any:
        """The tree and a fresh rule state. Strategies that can share a copy do."""
        transport = strategy.transport
        key = (strategy.rule_text, type(transport).place)
        if key not in self._placed:
            self._placed[key] = transport.place((self.tree, strategy.rule.init(self.tree)))
        return self._placed[key]

    def largest_error(self, means: Any) -> float:
        """Against a float64 sum, a piece at a time, so that it needs no memory to speak of."""
        cluster, errors = self._cluster, [0.0]
        for leaf, mean in zip(*map(jax.tree.leaves, (self.tree, means)), strict=True):
            own, found = np.asarray(leaf).ravel(), mean.ravel()
            for start in range(0, own.size, _REDUCE_ELEMENTS):
                span = slice(start, start + _REDUCE_ELEMENTS)
                total = own[span].astype(np.float64)
                cluster.wait([cluster.comm.Iallreduce(MPI.IN_PLACE, total)])
                errors.append(np.abs(found[span] - total / cluster.size).max())
        return float(np.max(cluster.all_gather(np.max(errors))))


class Probe:
    """From gradients ready as JAX arrays until compiled code has read the result."""

    def __init__(self, strategy: Strategy, payload: Payload) -> None:
        self._strategy, self._payload = strategy, payload
        self._inputs = payload.placed(strategy)
        self._program = payload.trace(_exchange_and_touch, strategy)
        self.bytes_sent = self._program.bytes_sent

    def __call__(self) -> None:
        self._program(*self._inputs).block_until_ready()

    def largest_error(self) -> float:
        means = self._payload.trace(_exchange, self._strategy)(*self._inputs)
        return self._payload.largest_error(self._strategy.transport.fetch(means))


def _exchange(rule: Rule, link: Link, tree: Any, state: Any) -> Any:
    link.begin(jnp.int32(1), jax.random.key(0), tree)
    if isinstance(rule, LocalRule):
        return rule.sync(link, tree, state, link.key)[0]
    return rule.gradients(link, tree, state)[0]


def _exchange_and_touch(rule: Rule, link: Link, tree: Any, state: Any) -> jax.Array:
    leaves = jax.tree.leaves(_exchange(rule, link, tree, state))
    return jnp.concatenate([leaf.ravel()[:1].astype(jnp.float32) for leaf in leaves])


def burst_for(nbytes: int) -> int:
    """Short exchanges are timed many in a row, since ranks leave a barrier at different times."""
    return int(np.clip(_BURST_BYTES / max(nbytes, 1), 1, _LONGEST_BURST))


def interleaved(
    cluster: Cluster, actions: Sequence[Callable[[], Any]], rounds: int, burst: int = 1
) -> NDArray[np.float64]:
    """Milliseconds on the slowest rank: a row of samples for each action.

    The actions take turns, so that a noisy moment falls on all of them alike.
    """
    seconds = np.zeros((len(actions), rounds + 1, burst))
    for turn in range(rounds + 1):
        for index, action in enumerate(actions):
            cluster.barrier()
            for repeat in range(burst):
                started = time.perf_counter()
                action()
                seconds[index, turn, repeat] = time.perf_counter() - started
    slowest: NDArray[np.float64] = np.max(cluster.all_gather(seconds), axis=0)
    # The first round compiles, and touches fresh memory.
    return 1000 * slowest[:, 1:].reshape(len(actions), rounds * burst)
