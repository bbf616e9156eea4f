"""The superstep, written once, for one rank. The transport decides how it is compiled."""

import functools
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import tree_utils as trees

from bspmpi.errors import UsageError
from bspmpi.exchanger.link import Link, sharing_statistics
from bspmpi.exchanger.rules import LocalRule, Rule
from bspmpi.exchanger.transports.base import Transport
from bspmpi.model import Batch, Metrics, Objective
from bspmpi.training.job import Job
from bspmpi.training.metrics import WEIGHT, check_summarised
from bspmpi.training.objective import gradients, part_of, under_part, with_part
from bspmpi.training.state import SYNC, TRAIN, TrainState, key_for, prepared
from bspmpi.trees import bits_as_keys, kept_like, keys_as_bits, to_host

REQUESTS = ("stop", "save")


class Report(NamedTuple):
    sums: Metrics  # the mean over the ranks of each metric's sum
    shares: Any  # of the ranks that make each request; and last, that had a fault
    faults: Any  # this rank's: for each update, whether its loss and its gradient were not finite


class Supersteps:
    """A rule's functions, bound to a job. Steppers that share them share compiled code."""

    def __init__(
        self, job: Job, optimizers: list[optax.GradientTransformation], rule: Rule
    ) -> None:
        self._job, self._rule, self._local = job, rule, isinstance(rule, LocalRule)
        self._optimizers = list(zip(job.model.all_objectives, optimizers, strict=True))
        if job.options.sync_bn and self._local:
            raise UsageError(
                "--sync-bn needs the same weights on all ranks, as under cdd. Leave it out."
            )
        # Partials, since compiled code is kept for as long as its function lives.
        self.every_step = functools.partial(self._superstep)
        self.periodic, self.period = None, 1
        if isinstance(rule, LocalRule):
            self.periodic, self.period = functools.partial(self._sync, rule), rule.sync_every
        # One compiled call: op by op, JAX would compile once for every shape.
        self._init = jax.jit(self._first_states)

    def completed(self, state: TrainState) -> TrainState:
        """With the optimizer's and the rule's first states."""
        optimizer_state, rule_state = to_host(self._init(state.params))
        return state._replace(optimizer=optimizer_state, rule=rule_state)

    def _first_states(self, params: Any) -> tuple[Any, Any]:
        optimizer_state: Any = {}
        rule_state = self._rule.init(params) if self._local else {}
        for objective, optimizer in self._optimizers:
            part = part_of(params, objective)
            optimizer_state = with_part(optimizer_state, objective, optimizer.init(part))
            if not self._local:
                rule_state = with_part(rule_state, objective, self._rule.init(part))
        return optimizer_state, rule_state

    def _superstep(
        self, link: Link, old: TrainState, batch: Batch, requests: jax.Array
    ) -> tuple[TrainState, Report]:
        state = old = bits_as_keys(old)
        key = key_for(self._job.seed, TRAIN, state.step, link.rank)
        batch = prepared(batch, state.normalisation)
        sums: Metrics = {}
        faults: list[jax.Array] = []
        for objective, optimizer in self._optimizers:
            for _ in range(objective.repeats):
                own_key = jax.random.fold_in(key, len(faults)) if objective.part else key
                state, own, fault = self._update(link, objective, optimizer, state, batch, own_key)
                faults.append(fault)
                for name, total in under_part(objective, own).items():
                    sums[name] = sums.get(name, 0) + total / objective.repeats
        check_summarised(self._job.model, sums)
        if self._job.options.sync_bn and not link.pools_statistics:
            raise UsageError(
                "--sync-bn would have no effect: the model has no bspmpi.models.layers.BatchNorm. "
                "Use that layer, or leave the option out."
            )
        shares = link.mean(jnp.append(requests, jnp.stack(faults).any()), exact=True)
        new = _like(old, state._replace(step=state.step + 1))
        return new, Report(sums, shares, jnp.stack(faults))

    def _update(
        self,
        link: Link,
        objective: Objective,
        optimizer: optax.GradientTransformation,
        state: TrainState,
        batch: Batch,
        key: jax.Array,
    ) -> tuple[TrainState, Metrics, jax.Array]:
        """Accumulate, exchange, clip, update."""
        job, rule, options = self._job, self._rule, self._job.options
        with sharing_statistics(link) if options.sync_bn else nullcontext():
            grads, model_state, sums = gradients(
                objective, job.sampler, link.rank, state.params, state.model_state, batch, key
            )
        fault = ~jnp.isfinite(jnp.stack([sums["loss"], _magnitude(grads)]))

        ruled = Objective("", objective.loss) if self._local else objective  # One state for all.
        grads, rule_state = rule.gradients(link, grads, part_of(state.rule, ruled))
        model_state = bits_as_keys(rule.model_state(link, keys_as_bits(model_state)))
        sums = link.mean(sums, exact=True)
        if WEIGHT in sums:
            share = sums[WEIGHT] / (job.batch_size / link.size)
            grads = trees.tree_scale(jnp.where(share == 0, 0, 1 / share), grads)
        if options.clip:
            grads, _ = optax.clip_by_global_norm(options.clip).update(grads, optax.EmptyState())

        part = part_of(state.params, objective)
        updates, moments = optimizer.update(grads, part_of(state.optimizer, objective), part)
        new = state._replace(
            params=with_part(state.params, objective, optax.apply_updates(part, updates)),
            model_state=model_state,
            optimizer=with_part(state.optimizer, objective, moments),
            rule=with_part(state.rule, ruled, rule_state),
        )
        return new, sums, fault

    def _sync(self, rule: LocalRule, link: Link, state: TrainState) -> TrainState:
        state = bits_as_keys(state)
        key = key_for(self._job.seed, SYNC, state.step)
        params, rule_state = rule.sync(link, state.params, state.rule, key)
        return _like(state, state._replace(params=params, rule=rule_state))


def _magnitude(grads: Any) -> Any:
    """Finite only if every gradient is. A plain sum is the cheapest pass that XLA has."""
    leaves = jax.tree.leaves(grads)
    return sum(abs(x.sum(dtype=jnp.promote_types(x.dtype, jnp.float32))) for x in leaves)


def _like(old: TrainState, new: TrainState) -> TrainState:
    return TrainState(*keys_as_bits(list(map(kept_like, old._fields, old, new))))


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
    ) -> tuple[TrainState, Report]:
        """Takes update number `step`, from 1. It may return before the device has finished."""
        inputs = self._transport.place((batch, np.array(requests, np.float32)))
        state, report = self.every_step(state, *inputs)
        if self.periodic and step % self.period == 0:
            state = self.periodic(state)
        return state, report
