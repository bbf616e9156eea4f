"""What `--optimizer` names. Vectors, such as norm and bias weights, never decay."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

_MOMENTUM = 0.9


def nesterov(schedule: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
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


def adamw(schedule: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
    return optax.adamw(schedule, weight_decay=weight_decay, mask=_matrices)


def lars(schedule: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
    return optax.lars(
        schedule, weight_decay, _matrices, trust_ratio_mask=_matrices, momentum=_MOMENTUM
    )


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


class Usual(NamedTuple):
    make: Callable[[optax.Schedule, float], optax.GradientTransformation]
    weight_decay: float
    lr: Callable[[int], float]  # for a global batch


OPTIMIZERS = {
    "sgd": Usual(nesterov, 1e-4, lambda batch: 0.1 * batch / 256),
    "adamw": Usual(adamw, 0.01, lambda _: 1e-3),
    "lars": Usual(lars, 1e-4, lambda batch: 0.075 * batch**0.5),
}
