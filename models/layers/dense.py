"""Matrix products whose gradients never transpose a large array."""

import flax.linen as nn
import jax
from jax import lax

from bspmpi.models.layers.windows import as_floats, on_cpu

_FEW_ROWS = 64
_MANY_ROWS = 512


def matmul(x: jax.Array, weights: jax.Array) -> jax.Array:
    """`x @ weights`, over the last axis of `x`."""
    if not on_cpu():
        return x @ weights
    product: jax.Array = _product(x.reshape(-1, x.shape[-1]), weights)
    return product.reshape(*x.shape[:-1], weights.shape[1])


class Dense(nn.Module):
    features: int
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        x = as_floats(x, kernel)
        return matmul(x, kernel.astype(x.dtype)) + bias.astype(x.dtype)


@jax.custom_vjp
def _product(x: jax.Array, weights: jax.Array) -> jax.Array:
    return x @ weights


def _backward(saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weights = saved
    (rows, inputs), outputs = x.shape, weights.shape[1]
    # The barriers stop XLA from folding these small transposes back into the products.
    if rows <= _FEW_ROWS:
        x_grad = lax.optimization_barrier(weights @ lax.optimization_barrier(grad.T)).T
    else:
        x_grad = _contract(grad, weights, axis=1)
    if rows >= _MANY_ROWS and inputs > outputs:  # A wide result is faster than a tall one.
        return x_grad, lax.optimization_barrier(_contract(grad, x, axis=0)).T
    return x_grad, _contract(x, grad, axis=0)


def _contract(left: jax.Array, right: jax.Array, axis: int) -> jax.Array:
    return lax.dot_general(left, right, (((axis,), (axis,)), ((), ())))


_product.defvjp(lambda x, weights: (x @ weights, (x, weights)), _backward)
