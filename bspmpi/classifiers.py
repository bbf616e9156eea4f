"""Makes a `Model` of a network that gives logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bspmpi.errors import UsageError
from bspmpi.model import Batch, Metrics, Model, Optimizer, Recipe

_TOP = 5


@dataclass(frozen=True)
class Network:
    """A network from any library, as two pure functions."""

    init: Callable[[jax.Array, jax.Array], tuple[Any, Any]]
    """`init(key, x)` gives `params, state`."""
    apply: Callable[[Any, Any, jax.Array, jax.Array, bool], tuple[jax.Array, Any]]
    """`apply(params, state, x, key, train)` gives `logits, state`."""


def classifier(
    module: Any,
    recipe: Recipe = Recipe(),
    optimizer: Optimizer | None = None,
    *,
    arrays: tuple[str, str] | None = None,
    standardise: bool = False,
) -> Model:
    """`module` is a Flax linen module, called as `module(x, train=...)`, or a `Network`.

    It gets normalised images, unless `arrays` names the data's inputs and its labels.
    """
    is_linen = not isinstance(module, Network)
    network = _of_linen(module) if is_linen else module
    inputs = arrays[0] if arrays else "image"

    def init(key: jax.Array, batch: Batch) -> tuple[Any, Any]:
        return network.init(key, batch[inputs][:1])

    def loss(
        params: Any, state: Any, batch: Batch, key: jax.Array, train: bool,
        label_smoothing: float = 0.0,
    ) -> tuple[jax.Array, tuple[Any, Metrics]]:  # fmt: skip
        logits, state = _checked(network.apply(params, state, batch[inputs], key, train))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        if train and label_smoothing:
            uniform_losses = -jax.nn.log_softmax(logits).mean(-1)
            losses += label_smoothing * (uniform_losses - losses)
        return losses, (state, _accuracies(logits, batch["label"]))

    def predict(params: Any, state: Any, batch: Batch) -> Metrics:
        logits, _ = _checked(network.apply(params, state, batch[inputs], jax.random.key(0), False))
        return {"probabilities": jax.nn.softmax(logits)}

    return Model(
        jax.jit(init) if is_linen else init,  # Op by op, JAX would compile once for every shape.
        loss,
        optimizer,
        recipe,
        predict=predict,
        images=not arrays,
        labels=arrays[1] if arrays else True,
        inputs=[inputs] if arrays else [],
        standardise=standardise,
    )


def _checked(applied: Any) -> tuple[jax.Array, Any]:
    match applied:
        case (jax.Array() as logits, state) if logits.ndim == 2:
            return logits.astype(jnp.float32), state
        case (jax.Array() as logits, _):
            found = f"logits of shape {logits.shape}"
        case other:
            found = f"a {type(other).__name__}"
    raise UsageError(
        f"the network gives {found}, but a classifier needs logits of shape (batch, classes). "
        "A bspmpi.Network's apply returns them with the state."
    )


def _accuracies(logits: jax.Array, labels: jax.Array) -> Metrics:
    metrics = {"accuracy": logits.argmax(-1) == labels}
    if logits.shape[-1] > _TOP:
        own = jnp.take_along_axis(logits, labels[:, None], axis=-1)
        # Ties go to the lower class, as in argmax.
        later = jnp.arange(logits.shape[-1]) >= labels[:, None]
        behind = (logits < own) | ((logits == own) & later)
        metrics["top5"] = (~behind).sum(-1) < _TOP
    return metrics


def _of_linen(module: Any) -> Network:
    if isinstance(module, type) or not (hasattr(module, "init") and hasattr(module, "apply")):
        name = f"the class {module.__name__}" if isinstance(module, type) else type(module).__name__
        raise UsageError(
            f"bspmpi.classifier takes an instance of a Flax linen module, not {name}. Give a "
            "network from NNX, Equinox or plain JAX as a bspmpi.Network."
        )

    def init(key: jax.Array, x: jax.Array) -> tuple[Any, Any]:
        try:
            state = dict(module.init(key, x, train=False))
        except TypeError as error:
            if "keyword argument 'train'" not in str(error):
                raise
            raise UsageError(
                f"{type(module).__name__} must take `train`, as in def __call__(self, x, train), "
                f"and pass it on only where it is wanted: {error}."
            ) from None
        return state.pop("params", {}), state

    @jax.jit
    def evaluated(variables: Any, x: jax.Array) -> Any:
        return module.apply(variables, x, train=False)

    def apply(params: Any, state: Any, x: jax.Array, key: jax.Array, train: bool) -> Any:
        variables = {"params": params, **state}
        if train:
            return module.apply(variables, x, train=True, rngs=key, mutable=list(state))
        return evaluated(variables, x), state

    return Network(init, apply)
