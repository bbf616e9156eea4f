"""From a model's values for each example to sums, which add up over batches and ranks."""

from typing import Any

import jax
import jax.numpy as jnp
from optax import tree_utils as trees

from bspmpi.errors import UsageError
from bspmpi.loaders.sampler import Sampler
from bspmpi.model import Batch, Metrics, Objective
from bspmpi.training.metrics import WEIGHT, check_names
from bspmpi.trees import kept_like


def part_of(tree: Any, objective: Objective) -> Any:
    return tree[objective.part] if objective.part else tree


def with_part(tree: Any, objective: Objective, part: Any) -> Any:
    return {**tree, objective.part: part} if objective.part else part


def under_part(objective: Objective, metrics: Metrics) -> Metrics:
    prefix = objective.part and f"{objective.part}/"
    return {prefix + name: value for name, value in metrics.items()}


def gradients(
    objective: Objective,
    sampler: Sampler,
    rank: jax.Array,
    params: Any,
    state: Any,
    batch: Batch,
    key: jax.Array,
) -> tuple[Any, Any, Metrics]:
    """The gradient of the loss's sum over a rank's share, the new model state, and the sums."""
    pieces, share, real = sampler.pieces, sampler.batch_size / sampler.ranks, None
    if sampler.local_size != share:
        real = jnp.arange(sampler.local_size) < sampler.count_of(rank)

    def of_piece(state: Any, piece: Batch, real: Any, key: jax.Array) -> tuple[Any, Any, Metrics]:
        def mean_loss(part: Any) -> tuple[jax.Array, tuple[Any, Metrics]]:
            whole = with_part(params, objective, part)
            new_state, values = per_example(objective, whole, state, piece, key, True)
            totals = sums(values, True if real is None else real)
            return totals["loss"] / share, (kept_like("model_state", state, new_state), totals)

        grads, (new_state, totals) = jax.grad(mean_loss, has_aux=True)(part_of(params, objective))
        return grads, new_state, totals

    def add_piece(so_far: Any, inputs: Any) -> tuple[Any, Metrics]:
        # Even where the scan is spelt out, a piece waits for the last, and reuses its memory.
        (total, state), inputs = jax.lax.optimization_barrier((so_far, inputs))
        grads, state, totals = of_piece(state, *inputs)
        return (trees.tree_add(total, grads), state), totals

    # Under jit it is one equation, which cutting the step does not have to trace again.
    @jax.jit
    def of_batch() -> tuple[Any, Any, Metrics]:
        if pieces == 1:
            return of_piece(state, batch, real, key)
        split = jax.tree.map(lambda x: x.reshape(pieces, -1, *x.shape[1:]), (batch, real))
        start = trees.tree_zeros_like(part_of(params, objective)), state
        (grads, new_state), each = jax.lax.scan(
            add_piece, start, (*split, jax.random.split(key, pieces))
        )
        return grads, new_state, {name: value.sum(0) for name, value in each.items()}

    result: tuple[Any, Any, Metrics] = of_batch()
    return result


def per_example(
    objective: Objective, params: Any, state: Any, batch: Batch, key: jax.Array, train: bool
) -> tuple[Any, Metrics]:
    match objective.loss(params, state, batch, key, train):
        case (losses, (new_state, {**metrics})):
            pass
        case _:
            raise UsageError("the model's loss must return (losses, (state, metrics dict)).")
    check_names(metrics)
    values = {name: jnp.asarray(value) for name, value in {"loss": losses, **metrics}.items()}
    count = len(next(iter(batch.values())))
    for name, value in values.items():
        if (value.shape if name in ("loss", WEIGHT) else value.shape[:1]) != (count,):
            kind = "is a scalar" if not value.ndim else f"has shape {value.shape}"
            raise UsageError(
                f"the model's {name} {kind}, but must have one value for each example, "
                f"({count},). Reduce over the other axes only."
            )
    if not jnp.issubdtype(values["loss"].dtype, jnp.floating):
        raise UsageError(f"the model's loss is {values['loss'].dtype}, which has no gradient.")
    return new_state, values


def sums(values: Metrics, real: Any = True) -> Metrics:
    """Each value's weighted sum over the real examples; under `weight`, the weights' own."""
    values = {k: v.astype(jnp.promote_types(v.dtype, jnp.float32)) for k, v in values.items()}
    # Transposed, so that what an example has one of broadcasts over a metric's other axes.
    values = {name: value.T for name, value in values.items()}
    if (weight := values.get(WEIGHT)) is not None:
        weight = jax.lax.stop_gradient(weight)
        real &= weight != 0
        values = {k: v if k == WEIGHT else v * weight for k, v in values.items()}
    return {name: jnp.where(real, value, 0).sum(-1).T for name, value in values.items()}
