"""Exchanges that run in the background, while the ranks take further steps."""

import time
from collections import deque
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp

from bspmpi.exchanger.transports.base import Transport
from bspmpi.training.state import TrainState
from bspmpi.training.step import Delayed


class Pipeline:
    """Holds the rule's state, and the exchanges that have started but are not yet applied.

    Each is a pure function, and is applied at a fixed step, so timing cannot change a result.
    """

    def __init__(self, functions: Delayed, transport: Transport, like: TrainState) -> None:
        self._functions, self._transport = functions, transport
        self.delay = functions.steps
        self._cluster = cluster = transport.cluster
        self._channel = cluster.side_channel("delayed exchanges")
        outgoing, result = functions.shapes(like)
        earlier = [result] * functions.earlier_count
        with cluster.using(self._channel):  # Its buffers are then its own.
            self.exchange = transport.trace(
                functions.exchange, like.rule, like.step, outgoing, earlier
            )
        self.merge = transport.trace(functions.merge, without_exchanges(like), result, donate=True)
        self._copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))

    def take(self, state: TrainState) -> TrainState:
        """Takes over its part of a placed state, and gives the rest."""
        self._rule = state.rule
        self._results = deque(map(_finished, state.pending))
        return without_exchanges(state)

    def drop(self) -> None:
        self._wait()
        del self._rule, self._results

    def settled(self, state: TrainState) -> TrainState:
        """The whole state, once the exchanges in flight have arrived. None is applied early."""
        self._wait()
        return state._replace(rule=self._rule, pending=tuple(x.result() for x in self._results))

    def start(self, state: TrainState, gradients: Any) -> None:
        """A local rule has no gradients to send, and gets a copy of the weights."""
        step, outgoing = self._copy((state.step, None if gradients else state.params))
        earlier = list(self._results) if self._functions.earlier_count else []

        def exchange() -> Any:
            results = [future.result() for future in earlier]
            self._rule, result = self.exchange(self._rule, step, gradients or outgoing, results)
            return result

        self._results.append(self._cluster.in_background(self._channel, exchange))

    def apply(self, state: TrainState) -> tuple[TrainState, Any]:
        """The state after the oldest exchange, and what the rule logged in it."""
        started = time.perf_counter()
        with self._cluster.watchdog.waiting_for("a delayed exchange"):
            result = self._results.popleft().result()
        self._transport.clock.exchange += time.perf_counter() - started
        state = self.merge(state, result)
        if not self._transport.lag:  # Otherwise the next step's time would have it.
            state.step.block_until_ready()
        return state, result["logged"]

    def _wait(self) -> None:
        with self._cluster.watchdog.waiting_for("a delayed exchange"):
            for future in self._results:
                future.result()


def without_exchanges(state: TrainState) -> TrainState:
    return state._replace(rule=None, pending=())


def _finished(result: Any) -> Future[Any]:
    future = Future[Any]()
    future.set_result(result)
    return future
