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
from jax.extend import core
from optax import tree_utils as trees

from bspmpi.compiler.rewriting import Target, replayed, rewritten
from bspmpi.errors import UsageError
from bspmpi.exchanger.link import Link, sharing_statistics
from bspmpi.exchanger.rules import LocalRule, Rule
from bspmpi.model import Batch, Metrics, Model, Objective
from bspmpi.options import JobOptions
from bspmpi.training.config import RunConfig
from bspmpi.training.metrics import WEIGHT, check_summarised, per_example, sums_of, under_part
from bspmpi.training.optimizers import (
    averages_params,
    make_schedule,
    params_to_evaluate,
    skips_non_finite,
)
from bspmpi.training.state import SYNC, TRAIN, TrainState, key_for, normalised
from bspmpi.training.traces import normalises_one_value, same_on_all_ranks
from bspmpi.trees import bits_as_keys, kept_like, keys_as_bits, to_host, with_leaves, without_leaves

REQUESTS = ("stop", "save")


class Report(NamedTuple):
    sums: Metrics  # the mean over the ranks of each metric's sum
    shares: Any  # of the ranks that make each request; and last, that had a fault
    faults: Any  # this rank's: for each update, whether its loss and its gradient were not finite
    lr: Any
    skipped: Any  # whether an optimizer skipped an update that was not finite


class _Update(NamedTuple):
    state: TrainState
    sums: Metrics
    fault: jax.Array
    skipped: jax.Array


class Step(NamedTuple):
    """Pure functions. Transports that are given the same ones share their compiled code."""

    init: Callable[[Any], tuple[Any, Any]]  # from `params` to the optimizer's and the rule's state
    train: Callable[[Link, TrainState, Batch, jax.Array], tuple[TrainState, Report]]
    sync: Callable[[Link, TrainState], TrainState] | None  # a local rule's exchange of weights
    sync_every: int
    consensus: Callable[[Link, TrainState], TrainState]  # the weights that stand for all ranks
    is_consensus: Callable[[TrainState], bool]  # whether `consensus` would only copy them

    def completed(self, state: TrainState) -> TrainState:
        """With the optimizer's and the rule's first states, in NumPy."""
        optimizer_state, rule_state = to_host(self.init(state.params))
        return state._replace(optimizer=optimizer_state, rule=rule_state)


def with_label_smoothing(model: Model, options: JobOptions) -> Model:
    if options.label_smoothing:
        if not model.loss or "label_smoothing" not in inspect.signature(model.loss).parameters:
            raise UsageError(
                "--label-smoothing would have no effect: the model's loss has no parameter "
                "label_smoothing, as bspmpi.classifier's has. Leave it out."
            )
        smoothing: dict[str, Any] = {"label_smoothing": options.label_smoothing}
        model = dataclasses.replace(model, loss=functools.partial(model.loss, **smoothing))
    return model


def make_step(
    model: Model,
    optimizers: Sequence[optax.GradientTransformationExtraArgs],
    rule: Rule,
    config: RunConfig,
    target: Target,
) -> Step:
    """`optimizers` are those of `make_optimizers`. Trace `train` before `consensus`."""
    is_local = isinstance(rule, LocalRule)
    if config.sync_bn and is_local:
        raise UsageError(
            "--sync-bn needs the same weights on all ranks, as under cdd. Leave it out."
        )
    objectives = list(zip(model.all_objectives, optimizers, strict=True))
    schedule = make_schedule(config)
    alike: dict[str, list[bool]] = {}  # Each objective's trace says which state needs no exchange.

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
        skipped = jnp.array(False)
        for objective, optimizer in objectives:
            for _ in range(objective.repeats):
                own_key = jax.random.fold_in(key, len(faults)) if objective.part else key
                done = update(link, objective, optimizer, state, batch, own_key)
                state, skipped = done.state, skipped | done.skipped
                faults.append(done.fault)
                for name, total in under_part(objective, done.sums).items():
                    sums[name] = sums.get(name, 0) + total / objective.repeats
        check_summarised(model, sums)
        if config.sync_bn and not link.pools_statistics:
            raise UsageError(
                "--sync-bn would have no effect: the model has no bspmpi.models.layers.BatchNorm. "
                "Use that layer, or leave the option out."
            )
        shares = link.mean(jnp.append(requests, jnp.stack(faults).any()), exact=True)
        report = Report(sums, shares, jnp.stack(faults), jnp.asarray(schedule(old.step)), skipped)
        return _like(old, state._replace(step=state.step + 1)), report

    def update(
        link: Link,
        objective: Objective,
        optimizer: optax.GradientTransformationExtraArgs,
        state: TrainState,
        batch: Batch,
        key: jax.Array,
    ) -> _Update:
        """Accumulate, exchange, clip, update."""
        part, share = objective.part, config.batch_size / link.size
        with sharing_statistics(link) if config.sync_bn else nullcontext():
            grads, model_state, sums, alike[part] = _gradients(
                objective, config, target, link.rank, state, batch, key
            )
        fault = ~jnp.isfinite(jnp.stack([sums["loss"], _magnitude(grads)]))

        rule_part = "" if is_local else part  # A local rule has one state for all objectives.
        grads, rule_state = rule.gradients(link, grads, _part_of(state.rule, rule_part))
        model_state = keys_as_bits(model_state)
        exchanged = rule.model_state(link, without_leaves(model_state, alike[part]))
        model_state = bits_as_keys(with_leaves(model_state, alike[part], exchanged))
        sums = link.mean(sums, exact=True)
        weight = sums.get(WEIGHT, jnp.asarray(share, sums["loss"].dtype))
        if WEIGHT in sums:
            grads = trees.tree_scale(jnp.where(weight == 0, 0, 1 / (weight / share)), grads)
        if config.clip:
            grads, _ = optax.clip_by_global_norm(config.clip).update(grads, optax.EmptyState())

        params, optimizer_state = _part_of(state.params, part), _part_of(state.optimizer, part)
        may_skip, skipped = skips_non_finite(optimizer_state), jnp.array(False)
        if may_skip:  # The optimizer sees only gradients, so any rank's fault is put into them.
            skipped = link.mean(fault.any(), exact=True) > 0
            grads = jax.tree.map(lambda x: jnp.where(skipped, jnp.nan, x), grads)
        loss = jnp.where(weight == 0, 0, sums["loss"] / weight)
        updates, optimizer_state = optimizer.update(
            grads, optimizer_state, params, value=loss, step=state.step
        )
        if may_skip:
            fault &= ~jnp.isfinite(_magnitude(updates))  # It has given up.
            old = keys_as_bits((state.model_state, _part_of(state.rule, rule_part)))
            kept = trees.tree_where(skipped, old, keys_as_bits((model_state, rule_state)))
            model_state, rule_state = bits_as_keys(kept)
            # With a weight of 0, the step counts in no mean of the log.
            sums = {k: jnp.where(skipped, 0, x) for k, x in (sums | {WEIGHT: weight}).items()}

        new = state._replace(
            params=_with_part(state.params, part, optax.apply_updates(params, updates)),
            model_state=model_state,
            optimizer=_with_part(state.optimizer, part, optimizer_state),
            rule=_with_part(state.rule, rule_part, rule_state),
        )
        return _Update(new, sums, fault, skipped)

    def sync(link: Link, state: TrainState) -> TrainState:
        assert isinstance(rule, LocalRule)
        state = bits_as_keys(state)
        key = key_for(config.seed, SYNC, state.step)
        params, rule_state = rule.sync(link, state.params, state.rule, key)
        return _like(state, state._replace(params=params, rule=rule_state))

    def consensus(link: Link, state: TrainState) -> TrainState:
        params, always_alike = state.params, list(map(all, zip(*alike.values(), strict=True)))
        for part in (objective.part for objective in model.all_objectives):
            own = params_to_evaluate(_part_of(state.optimizer, part), _part_of(params, part))
            params = _with_part(params, part, own)
        differing = without_leaves(state.model_state, always_alike)
        params, agreed = rule.consensus(link, params, differing, state.rule)
        model_state = with_leaves(state.model_state, always_alike, agreed)
        return state._replace(params=params, model_state=model_state, optimizer=None, rule=None)

    def is_consensus(state: TrainState) -> bool:
        return type(rule).consensus is Rule.consensus and not averages_params(state.optimizer)

    # Under jit, `init` is one compiled call. Op by op, JAX would compile once for every shape.
    if isinstance(rule, LocalRule):
        return Step(jax.jit(init), train, sync, rule.sync_every, consensus, is_consensus)
    return Step(jax.jit(init), train, None, 1, consensus, is_consensus)


def _gradients(
    objective: Objective,
    config: RunConfig,
    target: Target,
    rank: jax.Array,
    state: TrainState,
    batch: Batch,
    key: jax.Array,
) -> tuple[Any, Any, Metrics, list[bool]]:
    """The gradient of the loss's sum over a rank's share, the new model state, and the sums.

    Last comes whether each leaf of that state is sure to be the same on all ranks.
    """
    sampler, params, count = config.sampler(), state.params, config.accumulate
    share, real = config.batch_size / config.ranks, None
    if sampler.local_size != share:  # The batch does not divide, so some rows are padding.
        real = jnp.arange(sampler.local_size) < sampler.count_of(rank)

    alike: list[bool] = []

    def of_micro_batch(*inputs: Any) -> Any:
        # Under jit it is one equation, so neither replaying nor cutting it traces the loss again.
        @jax.jit
        def differentiated(old: Any, params: Any, batch: Batch, real: Any, key: jax.Array) -> Any:
            def mean_loss(part: Any) -> tuple[jax.Array, tuple[Any, Metrics]]:
                whole = _with_part(params, objective.part, part)
                new, values = per_example(objective, whole, old, batch, key, True)
                sums = sums_of(values, True if real is None else real)
                return sums["loss"] / share, (kept_like("model_state", old, new), sums)

            grads, (new, sums) = jax.grad(mean_loss, has_aux=True)(_part_of(params, objective.part))
            return new, grads, sums

        trace, shapes = _traced(differentiated, inputs, config)
        alike[:] = same_on_all_ranks(trace, len(jax.tree.leaves(state.model_state)))
        return replayed(rewritten(trace, target), inputs, shapes)

    def add_micro_batch(so_far: Any, inputs: Any) -> tuple[Any, Metrics]:
        # Even where the scan is unrolled, each waits for the last, and reuses its memory.
        (total, model_state), inputs = jax.lax.optimization_barrier((so_far, inputs))
        model_state, grads, sums = of_micro_batch(model_state, params, *inputs)
        return (trees.tree_add(total, grads), model_state), sums

    if count == 1:
        model_state, grads, sums = of_micro_batch(state.model_state, params, batch, real, key)
        return grads, model_state, sums, alike
    split = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), (batch, real))
    start = trees.tree_zeros_like(_part_of(params, objective.part)), state.model_state
    inputs = (*split, jax.random.split(key, count))
    (grads, model_state), each = jax.lax.scan(add_micro_batch, start, inputs)
    return grads, model_state, {name: value.sum(0) for name, value in each.items()}, alike


def _traced(
    function: Callable[..., Any], inputs: Sequence[Any], config: RunConfig
) -> tuple[core.ClosedJaxpr, Any]:
    """A micro-batch's trace and its results' shapes. Refuses batch norm that cannot work."""
    try:
        trace, shapes = jax.make_jaxpr(function, return_shape=True)(*inputs)
    except NameError as error:
        if "unbound axis name" not in str(error):
            raise
        raise UsageError(
            "the model gives an axis_name, as for pmap, but the ranks are not a named axis. Leave "
            "it out. For batch statistics over all ranks, use bspmpi.models.layers.BatchNorm and "
            "pass --sync-bn."
        ) from None
    if config.micro_batch_size > 1 or not normalises_one_value(trace):
        return trace, shapes
    cure = f"Pass --batch-size {2 * config.batch_size} or more"
    if config.accumulate > 1:
        cure += ", or leave out --accumulate"
    pooling = "--sync-bn would not help, since it pools ranks and there is only one."
    if config.ranks > 1:
        cure += ", or use fewer ranks"
        pooling = (
            "Or pool the ranks' samples with --sync-bn, under cdd. That needs "
            "bspmpi.models.layers.BatchNorm or batch_norm in place of any other library's layer."
        )
    raise UsageError(
        "a batch norm layer sees one value for each channel, since a rank computes on one sample "
        f"at a time, so it would output its bias whatever its input. {cure}. {pooling}"
    )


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
