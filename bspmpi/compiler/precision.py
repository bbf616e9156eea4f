"""`--precision bf16`: a model's functions get bfloat16 weights and inputs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bspmpi.model import Batch, Model


def in_bfloat16(model: Model) -> Model:
    """The cast is inside the loss, so gradients and updates are in the weights' own type."""

    def narrowing(function: Callable[..., Any]) -> Callable[..., Any]:
        def narrowed(params: Any, state: Any, batch: Batch, *rest: Any) -> Any:
            # Any other array may be a target, which must keep its digits.
            inputs = {name: batch[name] for name in model.input_names}
            return function(_narrowed(params), state, batch | _narrowed(inputs), *rest)

        return narrowed

    return dataclasses.replace(
        model,
        loss=model.loss and narrowing(model.loss),
        objectives=[dataclasses.replace(x, loss=narrowing(x.loss)) for x in model.objectives],
        predict=model.predict and narrowing(model.predict),
    )


def _narrowed(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x, tree)
