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


@dataclass(frozen=True, eq=False)
class Classifier:
    """Calling it is the model's loss."""

    network: Network
    inputs: str
    labels: str
    smoothing: float = 0.0

    def logits(self, params: Any, state: Any, batch: Batch, key: jax.Array) -> jax.Array:
        return self._applied(params, state, batch, key, False)[0]

    def __call__(
        self, params: Any, state: Any, batch: Batch, key: jax.Array, train: bool
    ) -> tuple[jax.Array, tuple[Any, Metrics]]:
        scores, state = self._applied(params, state, batch, key, train)
        label = batch[self.labels].ravel().astype(jnp.int32)
        losses = optax.softmax_cross_entropy_with_integer_labels(scores, label)
        if train and self.smoothing:
            losses += self.smoothing * (-jax.nn.log_softmax(scores).mean(-1) - losses)
        metrics = {"accuracy": scores.argmax(-1) == label}
        if scores.shape[-1] > _TOP:
            own = jnp.take_along_axis(scores, label[:, None], axis=-1)
            # Ties go to the lower class, as in argmax.
            later = jnp.arange(scores.shape[-1]) >= label[:, None]
            metrics["top5"] = (~((scores < own) | ((scores == own) & later))).sum(-1) < _TOP
        return losses, (state, metrics)

    def _applied(
        self, params: Any, state: Any, batch: Batch, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Any]:
        match self.network.apply(params, state, batch[self.inputs], key, train):
            case (jax.Array() as scores, state) if scores.ndim == 2:
                return scores.astype(jnp.float32), state
            case (jax.Array() as scores, _):
                found = f"logits of shape {scores.shape}"
            case other:
                found = f"a {type(other).__name__}"
        raise UsageError(
            f"the network gives {found}, but a classifier needs logits of shape (batch, classes). "
            "A bspmpi.Network's apply returns them with the state."
        )


def classifier(
    module: Any,
    recipe: Recipe = Recipe(),
    optimizer: Optimizer | None = None,
    *,
    arrays: tuple[str, str] | None = None,
) -> Model:
    """`module` is a Flax linen module, called as `module(x, train=...)`, or a `Network`.

    It gets normalised images, unless `arrays` names the data's inputs and its labels.
    """
    is_linen = not isinstance(module, Network)
    network = _of_linen(module) if is_linen else module
    loss = Classifier(network, *(arrays or ("image", "label")))

    def init(key: jax.Array, batch: Batch) -> tuple[Any, Any]:
        if missing := [name for name in (loss.inputs, loss.labels) if name not in batch]:
            raise UsageError(f"the data has no {missing[0]}. It has {', '.join(batch)}.")
        return network.init(key, batch[loss.inputs][:1])

    # Compiled whole: op by op, JAX would compile once for every shape.
    whole = jax.jit(init) if is_linen else init
    return Model(whole, loss, optimizer, recipe, images=not arrays, classifier=loss)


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
