"""Times one exchange of a payload as the trainer makes it, and checks its result."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bspmpi.cluster.world import Cluster
from bspmpi.exchanger.link import Link
from bspmpi.exchanger.rules.base import LocalRule, Rule
from bspmpi.exchanger.spec import Strategy

_REDUCE_ELEMENTS = 1 << 20


class Payload:
    """Stand-ins for gradients: standard normal values, different on each rank."""

    def __init__(self, cluster: Cluster, like: Any, seed: int) -> None:
        self._cluster = cluster
        rng = np.random.default_rng([seed, cluster.rank])
        self.tree = jax.tree.map(
            lambda x: jnp.array(rng.standard_normal(x.shape, np.float32).astype(x.dtype)), like
        )
        self.nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.tree))
        self._placed: dict[Any, Any] = {}

    def placed(self, strategy: Strategy) -> Any:
        """The tree and a fresh rule state. Strategies that can share a copy do."""
        transport, key = strategy.transport, sharing_key(strategy)
        if key not in self._placed:
            self._placed[key] = transport.place((self.tree, strategy.rule.init(self.tree)))
        return self._placed[key]

    @functools.cached_property
    def true_means(self) -> list[Any]:
        totals = [np.array(leaf, np.float64).ravel() for leaf in jax.tree.leaves(self.tree)]
        for total in totals:
            for start in range(0, total.size, _REDUCE_ELEMENTS):
                part = total[start : start + _REDUCE_ELEMENTS]
                self._cluster.wait([self._cluster.comm.Iallreduce(part.copy(), part)])
            total /= self._cluster.size
        return totals


def sharing_key(strategy: Strategy) -> Any:
    return strategy.rule_name, type(strategy.transport).place


class Probe:
    """From gradients ready as JAX arrays until compiled code has read the result."""

    def __init__(self, strategy: Strategy, payload: Payload) -> None:
        self._strategy, self._payload = strategy, payload
        touched = functools.partial(_exchange_and_touch, strategy.rule)
        self._inputs = payload.placed(strategy)
        self._program = strategy.transport.trace(touched, *self._shapes())
        self.bytes_sent = self._program.bytes_sent

    def __call__(self) -> None:
        self._program(*self._inputs).block_until_ready()

    def largest_error(self) -> float:
        transport = self._strategy.transport
        program = transport.trace(
            functools.partial(_exchange, self._strategy.rule), *self._shapes()
        )
        means = jax.tree.leaves(transport.fetch(program(*self._inputs)))
        errors = [
            np.abs(mean.ravel() - true).max(initial=0)
            for mean, true in zip(means, self._payload.true_means, strict=True)
        ]
        return float(np.max(transport.cluster.all_gather(np.max(errors))))

    def _shapes(self) -> tuple[Any, Any]:
        return self._payload.tree, jax.eval_shape(self._strategy.rule.init, self._payload.tree)


def _exchange(rule: Rule, link: Link, tree: Any, state: Any) -> Any:
    if isinstance(rule, LocalRule):
        return rule.sync(link, tree, state, jax.random.key(0))[0]
    return rule.gradients(link, tree, state)[0]


def _exchange_and_touch(rule: Rule, link: Link, tree: Any, state: Any) -> jax.Array:
    # The barrier keeps XLA from working out just the elements that are read.
    leaves = jax.lax.optimization_barrier(jax.tree.leaves(_exchange(rule, link, tree, state)))
    return jnp.concatenate([leaf.ravel()[:1].astype(jnp.float32) for leaf in leaves])
