"""One rank's gradient of a batch: through the pass, and a micro-batch at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from optax import tree_utils as trees

from bspmpi.compiler.rewriting import Target, replayed, rewritten
from bspmpi.errors import UsageError
from bspmpi.model import Batch, Metrics, Objective
from bspmpi.training.config import RunConfig
from bspmpi.training.metrics import per_example, sums_of
from bspmpi.training.state import TrainState
from bspmpi.training.traces import normalises_one_value, same_on_all_ranks
from bspmpi.trees import kept_like, part_of, with_part


def gradients(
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
                whole = with_part(params, objective.part, part)
                new, values = per_example(objective, whole, old, batch, key, True)
                sums = sums_of(values, True if real is None else real)
                return sums["loss"] / share, (kept_like("model_state", old, new), sums)

            grads, (new, sums) = jax.grad(mean_loss, has_aux=True)(part_of(params, objective.part))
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
    start = trees.tree_zeros_like(part_of(params, objective.part)), state.model_state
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
