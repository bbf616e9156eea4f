"""All that a plug-in sees: a model is two pure functions and an optimizer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

Batch = dict[str, Any]
Metrics = dict[str, jax.Array]
Init = Callable[[jax.Array, Batch], tuple[Any, Any]]
Loss = Callable[[Any, Any, Batch, jax.Array, bool], tuple[jax.Array, tuple[Any, Metrics]]]
Optimizer: TypeAlias = (
    optax.GradientTransformation | Callable[[optax.Schedule], optax.GradientTransformation]
)

_MOMENTUM = 0.9


@dataclass(frozen=True)
class Recipe:
    """A model's defaults for the options that the user leaves out."""

    epochs: int = 10
    batch_size: int = 64
    lr: float = 0.1
    lr_batch_size: int | None = 256
    """The global batch that `lr` is meant for. The rate grows with the batch, unless None."""
    warmup_epochs: float = 5.0
    """At most a fifth of the run."""


def nesterov(schedule: optax.Schedule, weight_decay: float = 1e-4) -> optax.GradientTransformation:
    """SGD with Nesterov momentum. Norm and bias weights, which are vectors, do not decay."""

    def decay(leaf: jax.Array) -> float:
        return weight_decay if leaf.ndim > 1 else 0.0

    def init(params: Any) -> Any:
        return {"count": jnp.zeros((), jnp.int32), "velocity": jax.tree.map(jnp.zeros_like, params)}

    # Spelt out so that XLA makes two passes over each weight. Optax's chain for it makes three.
    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        rate = schedule(state["count"])
        velocity = jax.tree.map(
            lambda v, g, p: _MOMENTUM * v + g + decay(p) * p, state["velocity"], grads, params
        )
        updates = jax.tree.map(
            lambda v, g, p: -(rate * _MOMENTUM) * v - rate * g - (rate * decay(p)) * p,
            velocity,
            grads,
            params,
        )
        return updates, {"count": state["count"] + 1, "velocity": velocity}

    return optax.GradientTransformation(init, update)


@dataclass(frozen=True)
class Model:
    init: Init
    """`init(key, batch)` gives `params, state`."""
    loss: Loss
    """`loss(params, state, batch, key, train)` gives `losses, (state, metrics)`, per example."""
    optimizer: Optimizer = nesterov
    """An Optax transformation, or a function from the trainer's schedule to one."""
    recipe: Recipe = Recipe()
    logits: Callable[[Any, Any, jax.Array], jax.Array] | None = None
    """A classifier's `logits(params, state, image)`. Its batches hold `image` and `label`."""


def classifier(module: Any, recipe: Recipe = Recipe(), optimizer: Optimizer = nesterov) -> Model:
    """A model of a Flax module that maps images to logits, called as `module(x, train=...)`."""

    @jax.jit
    def variables_for(key: jax.Array, image: jax.Array) -> Any:
        return module.init(key, image, train=False)

    def init(key: jax.Array, batch: Batch) -> tuple[Any, Any]:
        state = dict(variables_for(key, batch["image"][:1]))
        return state.pop("params"), state

    @jax.jit
    def logits(params: Any, state: Any, image: jax.Array) -> Any:
        return module.apply({"params": params, **state}, image, train=False)

    def loss(params: Any, state: Any, batch: Batch, key: jax.Array, train: bool) -> Any:
        image, label = batch["image"], batch["label"]
        if train:
            variables = {"params": params, **state}
            scores, state = module.apply(
                variables, image, train=True, rngs=key, mutable=list(state)
            )
        else:
            scores = logits(params, state, image)
        losses = optax.softmax_cross_entropy_with_integer_labels(scores.astype(jnp.float32), label)
        return losses, (state, {"accuracy": scores.argmax(-1) == label})

    return Model(init, loss, optimizer, recipe, logits)
