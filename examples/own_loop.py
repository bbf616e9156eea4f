"""Data-parallel training in a loop of your own: `mpirun -n 4 python examples/own_loop.py`."""

import jax
import jax.numpy as jnp

import bspmpi

exchanger = bspmpi.Exchanger("auto")  # Before any JAX array is made.

x = jax.random.normal(jax.random.key(exchanger.rank), (256, 3))  # This rank's share of the data.
y = x @ jnp.array([1.0, -2.0, 3.0])
gradient = jax.jit(jax.grad(lambda weights: jnp.mean((x @ weights - y) ** 2)))

weights = exchanger.broadcast(jnp.zeros(3))
for _ in range(100):
    weights -= 0.1 * exchanger.mean(gradient(weights))

if exchanger.rank == 0:
    print(*(f"{weight:.3f}" for weight in weights))
