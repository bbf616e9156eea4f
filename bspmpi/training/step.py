"""One training step, written once, for one rank. The transport decides how it is compiled.

Nothing here knows of MPI, loaders or files, so a step can be traced anywhere, for any rank count.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import tree_utils as trees

from bspmpi.compiler.rewriting import Target
from bspmpi.errors import UsageError
from bspmpi.exchanger.cutting import MarkingLink
from bspmpi.exchanger.link import Link, sharing_statistics
from bspmpi.exchanger.rules import LocalRule, MeanGradients, Rule, common
from bspmpi.model import Batch, Metrics, Model, Objective
from bspmpi.options import JobOptions
from bspmpi.training import sharding
from bspmpi.training.config import RunConfig
from bspmpi.training.gradients import gradients
from bspmpi.training.metrics import WEIGHT, check_summarised, under_part
from bspmpi.training.optimizers import (
    averages_params,
    make_schedule,
    params_to_evaluate,
    skips_non_finite,
)
from bspmpi.training.state import SYNC, TRAIN, TrainState, key_for, normalised, placeholders
from bspmpi.trees import (
    bits_as_keys,
    kept_like,
    keys_as_bits,
    part_of,
    to_host,
    with_leaves,
    with_part,
    without_leaves,
)

REQUESTS = ("stop", "save")


class Report(NamedTuple):
    """Where the ranks meet at every step, the first three are means over them already."""

    sums: Metrics  # each metric's sum over a rank's samples
    shares: Any  # whether a rank makes each request; and last, whether it had a fault
    skipped: Any  # whether an optimizer skipped an update that was not finite
    faults: Any  # this rank's: for each update, whether its loss and its gradient were not finite
    lr: Any
    logged: Metrics  # by the rule


class _Update(NamedTuple):
    state: TrainState
    sums: Metrics
    fault: jax.Array
    skipped: jax.Array
    outgoing: Any = None  # what a delayed exchange of gradients is to send


class Delayed(NamedTuple):
    """An exchange in two parts, of which the first can run beside later steps."""

    steps: int
    exchange: Callable[[Link, Any, jax.Array, Any, list[Any]], tuple[Any, Any]]
    """From the rule's state, the step, what is sent and earlier results; a state and a result."""
    merge: Callable[[Link, TrainState, Any], TrainState]
    earlier_count: int  # how many earlier results `exchange` takes
    shapes: Callable[[TrainState], tuple[Any, Any]]  # of what is sent, and of a result


class Step(NamedTuple):
    """Pure functions. Transports that are given the same ones share their compiled code."""

    init: Callable[[Any, Any], dict[str, Any]]  # from `params` and the rank to parts of the state
    train: Callable[[Link, TrainState, Batch, jax.Array], tuple[TrainState, Report, Any]]
    sync: Callable[[Link, TrainState], tuple[TrainState, Metrics]] | None  # a local rule's
    delayed: Delayed | None  # in place of `sync`, or of the exchange within `train`
    every: int  # steps between exchanges
    in_lock_step: bool  # whether the ranks meet within `train`
    own_parts: tuple[str, ...]  # of the state, which differ from rank to rank
    consensus: Callable[[Link, TrainState], TrainState]  # the weights that stand for all ranks
    is_consensus: Callable[[TrainState], bool]  # whether `consensus` would only copy them

    def completed(self, state: TrainState, rank: int = 0) -> TrainState:
        """With the optimizer's and the rule's first states, in NumPy."""
        return self._with_pending(state._replace(**to_host(self.init(state.params, rank))), 0)

    def planned(self, state: TrainState, step: int) -> TrainState:
        """In the structure and shapes of the whole state after that step."""
        parts = placeholders(jax.eval_shape(self.init, state.params, 0))
        return self._with_pending(state._replace(**parts), step)

    def _with_pending(self, state: TrainState, step: int) -> TrainState:
        """A run begins as if exchanges that gave zeros had started before its first step."""
        if not self.delayed:
            return state
        count = step // self.every - (step - self.delayed.steps) // self.every
        return state._replace(pending=(placeholders(self.delayed.shapes(state)[1]),) * count)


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
    delay: int = 0,
) -> Step:
    """`optimizers` are those of `make_optimizers`. Trace `train` before `consensus`."""
    _check_combination(model, rule, config, delay)
    maker = _StepMaker(model, optimizers, rule, config, target, delay)
    own_parts = [] if rule.shared_state else ["rule"]
    if maker.is_local:
        own_parts += ["params", "model_state", "optimizer", "pending"]
    elif delay:
        own_parts.append("model_state")
    every = rule.sync_every if isinstance(rule, LocalRule) else 1
    earlier_count = delay // every if maker.is_local else 0
    delayed = Delayed(delay, maker.exchange, maker.merge, earlier_count, maker.delayed_shapes)
    return Step(
        # Under jit, `init` is one compiled call. Op by op, JAX would compile once for every shape.
        init=jax.jit(maker.init),
        train=maker.train,
        sync=maker.sync if maker.is_local and not delay else None,
        delayed=delayed if delay else None,
        every=every,
        in_lock_step=maker.in_lock_step,
        own_parts=tuple(own_parts),
        consensus=maker.consensus,
        is_consensus=maker.is_consensus,
    )


def _check_combination(model: Model, rule: Rule, config: RunConfig, delay: int) -> None:
    is_local = isinstance(rule, LocalRule)
    if config.sync_bn and (is_local or delay):
        raise UsageError(
            "--sync-bn needs the ranks to meet at every step with the same weights, as under cdd "
            "with no delay. Leave it out."
        )
    if config.shard_optimizer and (type(rule) is not MeanGradients or delay):
        raise UsageError("--shard-optimizer works only under cdd with no delay. Leave one out.")
    if delay and is_local and rule.meets_at_every_step:
        raise UsageError("a local rule that also exchanges at every step cannot have a delay.")
    if delay and not is_local and model.objectives:
        raise UsageError(
            "a model with several objectives applies each gradient before it computes the next, "
            f"so they cannot be delayed. Leave out delay, or use --exchange avg,delay={delay}."
        )


class _StepMaker:
    """Its methods are the functions of a `Step`."""

    def __init__(
        self,
        model: Model,
        optimizers: Sequence[optax.GradientTransformationExtraArgs],
        rule: Rule,
        config: RunConfig,
        target: Target,
        delay: int,
    ) -> None:
        self.model, self.rule, self.config, self.target = model, rule, config, target
        self.objectives = list(zip(model.all_objectives, optimizers, strict=True))
        self.is_local = isinstance(rule, LocalRule)
        self.gradient_delay = 0 if self.is_local else delay
        self.in_lock_step = rule.meets_at_every_step and not delay
        self.is_sharded = config.shard_optimizer and config.ranks > 1
        self.share = config.batch_size / config.ranks  # a rank's samples
        # Each objective's trace says which of the model's state needs no exchange.
        self.alike: dict[str, list[bool]] = {}

    def init(self, params: Any, rank: Any) -> dict[str, Any]:
        optimizer_state: Any = {}
        rule_state = self.rule.init(params) if self.is_local else {}
        for objective, optimizer in self.objectives:
            part = part_of(params, objective.part)
            optimizer_state = with_part(optimizer_state, objective.part, optimizer.init(part))
            if not self.is_local:
                rule_state = with_part(rule_state, objective.part, self.rule.init(part))
        if self.gradient_delay and skips_non_finite(optimizer_state):
            raise UsageError(
                "optax.apply_if_finite cannot undo a step whose gradient arrives later. Take it "
                f"off, leave out delay, or use --exchange avg,delay={self.gradient_delay}."
            )
        parts = {"optimizer": keys_as_bits(optimizer_state)}
        if self.is_sharded:
            parts = sharding.shares_of(parts | {"params": params}, rank, self.config.ranks)
        return parts | {"rule": keys_as_bits(rule_state)}

    def train(
        self, link: Link, old: TrainState, batch: Batch, requests: jax.Array
    ) -> tuple[TrainState, Report, Any]:
        model, config = self.model, self.config
        state = old = bits_as_keys(old)
        key = key_for(config.seed, TRAIN, state.step, link.rank)
        batch = normalised(model, batch, state.normalisation)
        sums: Metrics = {}
        faults: list[jax.Array] = []
        skipped = jnp.array(False)
        for objective, optimizer in self.objectives:
            for _ in range(objective.repeats):
                keys = key, key_for(config.seed, SYNC, state.step + 1)
                if objective.part:
                    keys = jax.tree.map(lambda x: jax.random.fold_in(x, len(faults)), keys)
                done = self._update(link, objective, optimizer, state, batch, *keys)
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
        shares = self._pooled(link, jnp.append(requests, jnp.stack(faults).any()))
        lr = jnp.asarray(make_schedule(config)(old.step))
        report = Report(sums, shares, skipped, jnp.stack(faults), lr, _logged(link))
        return _like(old, state._replace(step=state.step + 1)), report, done.outgoing

    def _pooled(self, link: Link, tree: Any) -> Any:
        """Travels with the gradients, if they travel now."""
        return link.mean(tree, exact=True) if self.in_lock_step else tree

    def _update(
        self,
        link: Link,
        objective: Objective,
        optimizer: optax.GradientTransformationExtraArgs,
        state: TrainState,
        batch: Batch,
        key: jax.Array,
        rule_key: jax.Array,
    ) -> _Update:
        """Accumulate, exchange, clip, update."""
        part, rule, alike = objective.part, self.rule, self.alike
        whole = state._replace(params=sharding.gathered(link, state.params))
        with sharing_statistics(link) if self.config.sync_bn else nullcontext():
            grads, model_state, sums, alike[part] = gradients(
                objective, self.config, self.target, link.rank, whole, batch, key
            )
        fault = ~jnp.isfinite(jnp.stack([sums["loss"], _magnitude(grads)]))
        if self.gradient_delay:
            outgoing = {"gradients": grads, "loss": sums["loss"], "weight": self._weight(sums)}
            outgoing = jax.tree.map(jnp.astype, outgoing, _types(self._outgoing(state)))
            new = state._replace(model_state=model_state)
            return _Update(new, sums, fault, jnp.array(False), outgoing)

        rule_part = "" if self.is_local else part  # A local rule has one state for all objectives.
        rule_state = part_of(state.rule, rule_part)
        link.begin(state.step + 1, rule_key, part_of(whole.params, part))
        if self.is_sharded:
            grads = sharding.mean_shares(link, grads)
        else:
            grads, rule_state = rule.gradients(link, grads, rule_state)
        model_state = keys_as_bits(model_state)
        exchanged = rule.model_state(link, without_leaves(model_state, alike[part]))
        model_state = bits_as_keys(with_leaves(model_state, alike[part], exchanged))
        sums = self._pooled(link, sums)

        may_skip, skipped = skips_non_finite(part_of(state.optimizer, part)), jnp.array(False)
        if may_skip:  # The optimizer sees only gradients, so any rank's fault is put into them.
            skipped = self._pooled(link, fault.any()) > 0
            grads = jax.tree.map(lambda x: jnp.where(skipped, jnp.nan, x), grads)
        new, size = self._apply(link, part, optimizer, state, grads, sums)
        if may_skip:
            fault &= ~jnp.isfinite(size)  # It has given up.
            old = keys_as_bits((state.model_state, part_of(state.rule, rule_part)))
            stepped = keys_as_bits((model_state, rule_state))
            kept, rule_state = trees.tree_where(skipped, old, stepped)
            if not self.in_lock_step:  # A rank that skips alone must keep what is never exchanged.
                kept = with_leaves(stepped[0], alike[part], without_leaves(kept, alike[part]))
            model_state, rule_state = bits_as_keys((kept, rule_state))
            # With a weight of 0, the step counts in no mean of the log.
            sums = sums | {WEIGHT: self._weight(sums)}
            sums = {name: jnp.where(skipped, 0, total) for name, total in sums.items()}
        rule_state = with_part(state.rule, rule_part, rule_state)
        return _Update(new._replace(model_state=model_state, rule=rule_state), sums, fault, skipped)

    def _weight(self, sums: Metrics) -> jax.Array:
        return sums.get(WEIGHT, jnp.asarray(self.share, sums["loss"].dtype))

    def _apply(
        self,
        link: Link,
        part: str,
        optimizer: optax.GradientTransformationExtraArgs,
        state: TrainState,
        grads: Any,
        sums: Metrics,
    ) -> tuple[TrainState, Any]:
        """The updated state and, if the optimizer may skip an update, that update's magnitude."""
        weight, clip = self._weight(sums), self.config.clip
        loss = jnp.where(weight == 0, 0, sums["loss"] / weight)

        def updated(grads: Any, old: Any, params: Any) -> Any:
            if WEIGHT in sums:
                scale = jnp.where(weight == 0, 0, 1 / (weight / self.share))
                grads = trees.tree_scale(scale, grads)
            if clip:
                grads, _ = optax.clip_by_global_norm(clip).update(grads, optax.EmptyState())
            updates, new = optimizer.update(grads, old, params, value=loss, step=state.step)
            size = _magnitude(updates) if skips_non_finite(old) else None
            return optax.apply_updates(params, updates), new, size

        given = grads, part_of(state.optimizer, part), part_of(state.params, part)
        params, optimizer_state, size = (
            sharding.on_shares(link, updated, *given) if self.is_sharded else updated(*given)
        )
        params = with_part(state.params, part, params)
        optimizer_state = with_part(state.optimizer, part, optimizer_state)
        return state._replace(params=params, optimizer=optimizer_state), size

    def sync(self, link: Link, state: TrainState) -> tuple[TrainState, Metrics]:
        state = bits_as_keys(state)
        params, rule_state = self._synced(link, state.step, state.params, state.rule)
        return _like(state, state._replace(params=params, rule=rule_state)), _logged(link)

    def _synced(self, link: Link, step: jax.Array, params: Any, rule_state: Any) -> Any:
        assert isinstance(self.rule, LocalRule)
        link.begin(step, key_for(self.config.seed, SYNC, step), params)
        return self.rule.sync(link, params, rule_state, link.key)

    def exchange(
        self, link: Link, old: Any, step: jax.Array, outgoing: Any, earlier: list[Any]
    ) -> tuple[Any, Any]:
        old = bits_as_keys(old)
        if self.is_local:
            # Without the changes that are still on their way, this would make them a second time.
            params = functools.reduce(trees.tree_add, (x["change"] for x in earlier), outgoing)
            synced, new = self._synced(link, step, params, old)
            result = {"change": trees.tree_sub(kept_like("params", params, synced), params)}
        else:
            link.begin(step, key_for(self.config.seed, SYNC, step), None)
            grads, new = self.rule.gradients(link, outgoing["gradients"], old)
            result = link.mean({name: outgoing[name] for name in ("loss", WEIGHT)}, exact=True)
            result["gradients"] = grads
        return keys_as_bits(kept_like("rule", old, new)), result | {"logged": _logged(link)}

    def merge(self, link: Link, state: TrainState, result: Any) -> TrainState:
        """A local rule's change is added, so that the progress made meanwhile stands."""
        state = bits_as_keys(state)
        if self.is_local:
            params = trees.tree_add(state.params, result["change"])
            return _like(state, state._replace(params=params))
        ((_, optimizer),), before = self.objectives, state._replace(step=state.step - 1)
        new, _ = self._apply(link, "", optimizer, before, result["gradients"], result)

        def unless_early(old: jax.Array, new: jax.Array) -> jax.Array:
            """Until a gradient has arrived only counters move, which keeps the schedule."""
            is_early = state.step <= self.gradient_delay
            return jnp.where(is_early, old, new) if jnp.issubdtype(old.dtype, jnp.inexact) else new

        new = _like(state, new._replace(step=state.step))
        return cast(TrainState, jax.tree.map(unless_early, keys_as_bits(state), new))

    def delayed_shapes(self, state: TrainState) -> tuple[Any, Any]:
        def result(rank: jax.Array, old: Any, step: jax.Array, outgoing: Any) -> Any:
            link = MarkingLink(self.config.ranks, rank, 32)
            return self.exchange(link, old, step, outgoing, [])[1]

        outgoing = self._outgoing(state)
        return outgoing, jax.eval_shape(result, np.int32(0), state.rule, state.step, outgoing)

    def _outgoing(self, state: TrainState) -> Any:
        params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state.params)
        number = jax.ShapeDtypeStruct((), jnp.result_type(float))
        return params if self.is_local else {"gradients": params, "loss": number, WEIGHT: number}

    def consensus(self, link: Link, state: TrainState) -> TrainState:
        params, optimizer_state = sharding.gathered(link, state.params), state.optimizer
        if averages_params(optimizer_state):
            optimizer_state = sharding.gathered(link, optimizer_state)
        for part in (objective.part for objective in self.model.all_objectives):
            own = params_to_evaluate(part_of(optimizer_state, part), part_of(params, part))
            params = with_part(params, part, own)
        always_alike = list(map(all, zip(*self.alike.values(), strict=True)))
        differing = without_leaves(state.model_state, always_alike)
        if self.gradient_delay:
            differing = common(link, differing)
        link.begin(state.step, key_for(self.config.seed, SYNC, state.step), params)
        params, agreed = self.rule.consensus(link, params, differing, state.rule)
        model_state = with_leaves(state.model_state, always_alike, agreed)
        return state._replace(params=params, model_state=model_state).weights_only()

    def is_consensus(self, state: TrainState) -> bool:
        differs = self.is_sharded or self.gradient_delay or averages_params(state.optimizer)
        return type(self.rule).consensus is Rule.consensus and not differs


def _logged(link: Link) -> Metrics:
    own = {name: jnp.mean(jnp.stack(values)) for name, values in link.logged.items()}
    return link.mean(own, exact=True)


def _types(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.dtype, tree)


def _magnitude(grads: Any) -> Any:
    """Finite only if every gradient is. A plain sum is the cheapest pass that XLA has."""
    leaves = jax.tree.leaves(grads)
    return sum(abs(x.sum(dtype=jnp.promote_types(x.dtype, jnp.float32))) for x in leaves)


def _like(old: TrainState, new: TrainState) -> TrainState:
    return TrainState(*keys_as_bits(list(map(kept_like, old._fields, old, new))))
