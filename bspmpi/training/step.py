"""One training step, written once, for one rank. The transport decides how it is compiled.

Nothing here knows of MPI, loaders or files, so a step can be traced anywhere, for any rank count.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from optax import tree_utils as trees

from bspmpi.compiler.precision import in_bfloat16
from bspmpi.errors import UsageError
from bspmpi.exchanger.link import Link, sharing_statistics
from bspmpi.exchanger.rules import LocalRule, Rule
from bspmpi.model import Batch, Metrics, Model, Objective
from bspmpi.options import JobOptions
from bspmpi.training.config import RunConfig
from bspmpi.training.metrics import WEIGHT, check_summarised, per_example, sums_of, under_part
from bspmpi.training.optimizers import make_schedule
from bspmpi.training.state import SYNC, TRAIN, TrainState, key_for, normalised
from bspmpi.trees import bits_as_keys, kept_like, keys_as_bits, to_host

REQUESTS = ("stop", "save")


class Report(NamedTuple):
    sums: Metrics  # the mean over the ranks of each metric's sum
    shares: Any  # of the ranks that make each request; and last, that had a fault
    faults: Any  # this rank's: for each update, whether its loss and its gradient were not finite
    lr: Any


class Step(NamedTuple):
    """Pure functions. Transports that are given the same ones share their compiled code."""

    init: Callable[[Any], tuple[Any, Any]]  # from `params` to the optimizer's and the rule's state
    train: Callable[[Link, TrainState, Batch, jax.Array], tuple[TrainState, Report]]
    sync: Callable[[Link, TrainState], TrainState] | None  # a local rule's exchange of weights
    sync_every: int
    consensus: Callable[[Link, TrainState], TrainState]  # the weights that stand for all ranks

    def completed(self, state: TrainState) -> TrainState:
        """With the optimizer's and the rule's first states, in NumPy."""
        optimizer_state, rule_state = to_host(self.init(state.params))
        return state._replace(optimizer=optimizer_state, rule=rule_state)


def with_options(model: Model, options: JobOptions) -> Model:
    """Applies the options that change what the model's functions compute."""
    if options.label_smoothing:
        if not model.loss or "label_smoothing" not in inspect.signature(model.loss).parameters:
            raise UsageError(
                "--label-smoothing would have no effect: the model's loss has no parameter "
                "label_smoothing, as bspmpi.classifier's has. Leave it out."
            )
        smoothing: dict[str, Any] = {"label_smoothing": options.label_smoothing}
        model = dataclasses.replace(model, loss=functools.partial(model.loss, **smoothing))
    return in_bfloat16(model) if options.precision == "bf16" else model


def make_step(
    model: Model, optimizers: Sequence[optax.GradientTransformation], rule: Rule, config: RunConfig
) -> Step:
    is_local = isinstance(rule, LocalRule)
    if config.sync_bn and is_local:
        raise UsageError(
            "--sync-bn needs the same weights on all ranks, as under cdd. Leave it out."
        )
    objectives = list(zip(model.all_objectives, optimizers, strict=True))
    schedule = make_schedule(config)

    def init(params: Any) -> tuple[Any, Any]:
        optimizer_state: Any = {}
        rule_state = rule.init(params) if is_local else {}
        for objective, optimizer in objectives:
            part = _part_of(params, objective.part)
            optimizer_state = _with_part(optimizer_state, objective.part, optimizer.init(part))
            if not is_local:
                rule_state = _with_part(rule_state, objective.part, rule.init(part))
        return optimizer_state, rule_state

    def train(
        link: Link, old: TrainState, batch: Batch, requests: jax.Array
    ) -> tuple[TrainState, Report]:
        state = old = bits_as_keys(old)
        key = key_for(config.seed, TRAIN, state.step, link.rank)
        batch = normalised(model, batch, state.normalisation)
        sums: Metrics = {}
        faults: list[jax.Array] = []
        for objective, optimizer in objectives:
            for _ in range(objective.repeats):
                own_key = jax.random.fold_in(key, len(faults)) if objective.part else key
                state, own_sums, fault = update(link, objective, optimizer, state, batch, own_key)
                faults.append(fault)
                for name, total in under_part(objective, own_sums).items():
                    sums[name] = sums.get(name, 0) + total / objective.repeats
        check_summarised(model, sums)
        if config.sync_bn and not link.pools_statistics:
            raise UsageError(
                "--sync-bn would have no effect: the model has no bspmpi.models.layers.BatchNorm. "
                "Use that layer, or leave the option out."
            )
        shares = link.mean(jnp.append(requests, jnp.stack(faults).any()), exact=True)
        report = Report(sums, shares, jnp.stack(faults), jnp.asarray(schedule(old.step)))
        return _like(old, state._replace(step=state.step + 1)), report

    def update(
        link: Link,
        objective: Objective,
        optimizer: optax.GradientTransformation,
        state: TrainState,
        batch: Batch,
        key: jax.Array,
    ) -> tuple[TrainState, Metrics, jax.Array]:
        """Accumulate, exchange, clip, update."""
        with sharing_statistics(link) if config.sync_bn else nullcontext():
            grads, model_state, sums = _gradients(objective, config, link.rank, state, batch, key)
        fault = ~jnp.isfinite(jnp.stack([sums["loss"], _magnitude(grads)]))

        part = objective.part
        rule_part = "" if is_local else part  # A local rule has one state for all objectives.
        grads, rule_state = rule.gradients(link, grads, _part_of(state.rule, rule_part))
        model_state = bits_as_keys(rule.model_state(link, keys_as_bits(model_state)))
        sums = link.mean(sums, exact=True)
        if WEIGHT in sums:
            mean_weight = sums[WEIGHT] / (config.batch_size / link.size)
            grads = trees.tree_scale(jnp.where(mean_weight == 0, 0, 1 / mean_weight), grads)
        if config.clip:
            grads, _ = optax.clip_by_global_norm(config.clip).update(grads, optax.EmptyState())

        params = _part_of(state.params, part)
        updates, optimizer_state = optimizer.update(grads, _part_of(state.optimizer, part), params)
        new = state._replace(
            params=_with_part(state.params, part, optax.apply_updates(params, updates)),
            model_state=model_state,
            optimizer=_with_part(state.optimizer, part, optimizer_state),
            rule=_with_part(state.rule, rule_part, rule_state),
        )
        return new, sums, fault

    def sync(link: Link, state: TrainState) -> TrainState:
        assert isinstance(rule, LocalRule)
        state = bits_as_keys(state)
        key = key_for(config.seed, SYNC, state.step)
        params, rule_state = rule.sync(link, state.params, state.rule, key)
        return _like(state, state._replace(params=params, rule=rule_state))

    def consensus(link: Link, state: TrainState) -> TrainState:
        params, model_state = rule.consensus(link, state.params, state.model_state, state.rule)
        return state._replace(params=params, model_state=model_state, optimizer=None, rule=None)

    # Under jit, `init` is one compiled call. Op by op, JAX would compile once for every shape.
    if isinstance(rule, LocalRule):
        return Step(jax.jit(init), train, sync, rule.sync_every, consensus)
    return Step(jax.jit(init), train, None, 1, consensus)


def _gradients(
    objective: Objective,
    config: RunConfig,
    rank: jax.Array,
    state: TrainState,
    batch: Batch,
    key: jax.Array,
) -> tuple[Any, Any, Metrics]:
    """The gradient of the loss's sum over a rank's share, the new model state, and the sums."""
    sampler, params, count = config.sampler(), state.params, config.accumulate
    share, real = config.batch_size / config.ranks, None
    if sampler.local_size != share:  # The batch does not divide, so some rows are padding.
        real = jnp.arange(sampler.local_size) < sampler.count_of(rank)

    def of_micro_batch(old: Any, batch: Batch, real: Any, key: jax.Array) -> Any:
        def mean_loss(part: Any) -> tuple[jax.Array, tuple[Any, Metrics]]:
            whole = _with_part(params, objective.part, part)
            new, values = per_example(objective, whole, old, batch, key, True)
            sums = sums_of(values, True if real is None else real)
            return sums["loss"] / share, (kept_like("model_state", old, new), sums)

        grads, (new, sums) = jax.grad(mean_loss, has_aux=True)(_part_of(params, objective.part))
        return grads, new, sums

    def add_micro_batch(so_far: Any, inputs: Any) -> tuple[Any, Metrics]:
        # Even where the scan is unrolled, each waits for the last, and reuses its memory.
        (total, model_state), inputs = jax.lax.optimization_barrier((so_far, inputs))
        grads, model_state, sums = of_micro_batch(model_state, *inputs)
        return (trees.tree_add(total, grads), model_state), sums

    # Under jit it is one equation, which cutting the step does not have to trace again.
    @jax.jit
    def of_batch() -> Any:
        if count == 1:
            return of_micro_batch(state.model_state, batch, real, key)
        split = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), (batch, real))
        start = trees.tree_zeros_like(_part_of(params, objective.part)), state.model_state
        inputs = (*split, jax.random.split(key, count))
        (grads, model_state), each = jax.lax.scan(add_micro_batch, start, inputs)
        return grads, model_state, {name: value.sum(0) for name, value in each.items()}

    result: tuple[Any, Any, Metrics] = of_batch()
    return result


def _part_of(tree: Any, part: str) -> Any:
    return tree[part] if part else tree


def _with_part(tree: Any, part: str, value: Any) -> Any:
    return {**tree, part: value} if part else value


def _magnitude(grads: Any) -> Any:
    """Finite only if every gradient is. A plain sum is the cheapest pass that XLA has."""
    leaves = jax.tree.leaves(grads)
    return sum(abs(x.sum(dtype=jnp.promote_types(x.dtype, jnp.float32))) for x in leaves)


def _like(old: TrainState, new: TrainState) -> TrainState:
    return TrainState(*keys_as_bits(list(map(kept_like, old._fields, old, new))))
