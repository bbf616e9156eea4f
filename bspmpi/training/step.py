"""The superstep, written once, for one rank. The transport decides how it is compiled."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import tree_utils as trees

from bspmpi.errors import UsageError
from bspmpi.exchanger.link import Link
from bspmpi.exchanger.rules.base import LocalRule, Rule
from bspmpi.exchanger.transports.base import Transport
from bspmpi.keys import bits_as_keys, keys_as_bits
from bspmpi.model import Batch, Metrics
from bspmpi.training.job import Job
from bspmpi.training.objective import WEIGHT, gradients
from bspmpi.training.state import SYNC, TRAIN, TrainState, key_for, leaf_name, prepared, to_host

REQUESTS = ("stop", "save")


def superstep(
    job: Job,
    optimizer: optax.GradientTransformation,
    rule: Rule,
    link: Link,
    state: TrainState,
    batch: Batch,
    requests: jax.Array,
) -> tuple[TrainState, tuple[Metrics, jax.Array]]:
    """The new state, and the means over the ranks of the metrics' sums and of the requests."""
    state = bits_as_keys(state)
    key = key_for(job.seed, TRAIN, state.step, link.rank)
    batch = prepared(batch, state.normalisation)
    grads, model_state, sums = gradients(
        job.model.loss, state.params, state.model_state, batch, key
    )

    grads, rule_state = rule.gradients(link, grads, state.rule)
    model_state = rule.model_state(link, jax.tree.map(jnp.asarray, keys_as_bits(model_state)))
    sums, requests = link.mean((sums, requests), exact=True)
    if WEIGHT in sums:
        share = sums[WEIGHT] / job.sampler.local_size
        grads = trees.tree_scale(jnp.where(share == 0, 0, 1 / share), grads)

    updates, optimizer_state = optimizer.update(grads, state.optimizer, state.params)
    params = optax.apply_updates(state.params, updates)
    new = TrainState(
        state.step + 1, params, model_state, optimizer_state, rule_state, state.normalisation
    )
    return _like(state, new), (sums, requests)


def _sync(job: Job, rule: LocalRule, link: Link, state: TrainState) -> TrainState:
    state = bits_as_keys(state)
    key = key_for(job.seed, SYNC, state.step)
    params, rule_state = rule.sync(link, state.params, state.rule, key)
    return _like(state, state._replace(params=params, rule=rule_state))


def _like(old: TrainState, new: TrainState) -> TrainState:
    """The new state in the old one's types, so that one compiled step serves the whole run."""

    def kept(path: Any, before: jax.Array, after: Any) -> Any:
        after = jnp.asarray(after)
        loses = jnp.issubdtype(after.dtype, jnp.inexact) > jnp.issubdtype(before.dtype, jnp.inexact)
        if after.shape != before.shape or loses:
            raise UsageError(
                f"{leaf_name(path)} starts as {before.dtype}{list(before.shape)}, and a step makes "
                f"it {after.dtype}{list(after.shape)}. Start it as it will stay."
            )
        return after.astype(before.dtype)

    old, new = keys_as_bits((old, new))
    for part, before, after in zip(old._fields, old, new, strict=True):
        structures: list[Any] = [jax.tree.structure(before), jax.tree.structure(after)]
        if structures[0] != structures[1]:
            raise UsageError(
                f"{part} starts as {structures[0]}, and a step makes it {structures[1]}. "
                "Return it with the structure that init gave it."
            )
    checked: TrainState = jax.tree.map_with_path(kept, old, new)
    return checked


class Supersteps:
    """A rule's functions, bound to a job. Steppers that share them share compiled code."""

    def __init__(self, job: Job, optimizer: optax.GradientTransformation, rule: Rule) -> None:
        self.every_step = functools.partial(superstep, job, optimizer, rule)
        self.periodic, self.period = None, 1
        if isinstance(rule, LocalRule):
            self.periodic, self.period = functools.partial(_sync, job, rule), rule.sync_every
        # One compiled call: op by op, JAX would compile once for every shape.
        self._init = jax.jit(lambda params: (optimizer.init(params), rule.init(params)))

    def completed(self, state: TrainState) -> TrainState:
        """With the optimizer's and the rule's first states."""
        optimizer_state, rule_state = to_host(self._init(state.params))
        return state._replace(optimizer=optimizer_state, rule=rule_state)


class Stepper:
    """The superstep, and a local rule's periodic exchange, as programs of one transport."""

    def __init__(
        self, steps: Supersteps, transport: Transport, state: TrainState, batch: Batch
    ) -> None:
        self._transport, self.period = transport, steps.period
        requests = np.zeros(len(REQUESTS), np.float32)
        self.every_step = transport.trace(steps.every_step, state, batch, requests, donate=True)
        self.periodic = None
        if steps.periodic:
            self.periodic = transport.trace(steps.periodic, state, donate=True)

    def compile(self) -> None:
        for program in filter(None, (self.every_step, self.periodic)):
            program.compile()

    def __call__(
        self, step: int, state: TrainState, batch: Batch, requests: Any = (False, False)
    ) -> tuple[TrainState, Any]:
        """Takes update number `step`, from 1. It may return before the device has finished."""
        inputs = self._transport.place((batch, np.array(requests, np.float32)))
        state, report = self.every_step(state, *inputs)
        if self.periodic and step % self.period == 0:
            state = self.periodic(state)
        return state, report
