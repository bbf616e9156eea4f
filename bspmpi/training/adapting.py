"""Options that change what a model's loss computes: label smoothing and precision."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bspmpi.errors import UsageError
from bspmpi.model import Batch, Model


def adapted(model: Model, precision: str, label_smoothing: float = 0.0) -> Model:
    if label_smoothing:
        if not model.classifier or model.loss is not model.classifier:
            raise UsageError(
                "--label-smoothing would have no effect: the loss is the model's own, not "
                "bspmpi.classifier's. Leave it out."
            )
        smoothed = dataclasses.replace(model.classifier, smoothing=label_smoothing)
        model = dataclasses.replace(model, loss=smoothed)
    return _in_bfloat16(model) if precision == "bf16" else model


def _in_bfloat16(model: Model) -> Model:
    """The cast is inside the loss, so gradients and updates are in the weights' own type."""
    classifier = model.classifier
    inputs = classifier.inputs if classifier else "image" if model.images else None

    def of_batch(batch: Batch) -> Batch:
        # Any other array may be a target, which must keep its digits.
        return {name: _narrowed(x) if name == inputs else x for name, x in batch.items()}

    def casting(function: Callable[..., Any], cast: Callable[[Any], Any] = of_batch) -> Any:
        def narrowly(params: Any, state: Any, given: Any, *rest: Any) -> Any:
            return function(_narrowed(params), state, cast(given), *rest)

        return narrowly

    if classifier:
        apply = casting(classifier.network.apply, _narrowed)
        network = dataclasses.replace(classifier.network, apply=apply)
        classifier = dataclasses.replace(classifier, network=network)
    return dataclasses.replace(
        model,
        loss=model.loss and casting(model.loss),
        objectives=[dataclasses.replace(x, loss=casting(x.loss)) for x in model.objectives],
        classifier=classifier,
    )


def _narrowed(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x, tree)
