"""From a model's values for each example to sums, which add up over batches and ranks."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from bspmpi.errors import UsageError
from bspmpi.model import Batch, Loss, Metrics

WEIGHT = "weight"
_RESERVED = ("loss", "split", "step", "epoch", "seconds", "samples", "lr")


# Under jit it is one equation of the step, so it is traced once and never cut in two.
@functools.partial(jax.jit, static_argnums=0)
def gradients(
    loss: Loss, params: Any, state: Any, batch: Batch, key: jax.Array
) -> tuple[Any, Any, Metrics]:
    """The gradient of the loss's sum over the batch size, the new model state, and the sums."""

    def mean_loss(params: Any) -> tuple[jax.Array, tuple[Any, Metrics]]:
        new_state, values = per_example(loss, params, state, batch, key, True)
        totals = sums(values)
        return totals["loss"] / len(values["loss"]), (new_state, totals)

    grads, (new_state, totals) = jax.grad(mean_loss, has_aux=True)(params)
    return grads, new_state, totals


def per_example(
    loss: Loss, params: Any, state: Any, batch: Batch, key: jax.Array, train: bool
) -> tuple[Any, Metrics]:
    match loss(params, state, batch, key, train):
        case (losses, (new_state, {**metrics})):
            pass
        case _:
            raise UsageError("the model's loss must return (losses, (state, metrics dict)).")
    if clash := [name for name in metrics if name in _RESERVED]:
        raise UsageError(f"metrics.jsonl has a field {clash[0]!r} of its own. Rename that metric.")
    values = {name: jnp.asarray(value) for name, value in {"loss": losses, **metrics}.items()}
    count = len(next(iter(batch.values())))
    for name, value in values.items():
        if value.shape != (count,):
            raise UsageError(
                f"the model's {name} has shape {value.shape}, but must have one value for each "
                f"example, ({count},). Reduce over the other axes only."
            )
    return new_state, values


def sums(values: Metrics, real: Any = True) -> Metrics:
    """Each value's weighted sum over the real examples; under `weight`, the weights' own."""
    values = {k: v.astype(jnp.promote_types(v.dtype, jnp.float32)) for k, v in values.items()}
    if (weight := values.get(WEIGHT)) is not None:
        weight = jax.lax.stop_gradient(weight)
        real &= weight != 0
        values = {k: v if k == WEIGHT else v * weight for k, v in values.items()}
    return {name: jnp.sum(jnp.where(real, value, 0)) for name, value in values.items()}


def means(totals: Mapping[str, float], samples: int) -> dict[str, float]:
    divisor = totals.get(WEIGHT, samples) or 1
    ordered = {"loss": totals["loss"], **totals}
    return {name: total / divisor for name, total in ordered.items() if name != WEIGHT}
