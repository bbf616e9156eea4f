"""A tiny model whose ranks lose 60 ms in turn, one at each step."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from mpi4py import MPI

import bspmpi


def pause(step):
    if step % MPI.COMM_WORLD.size == MPI.COMM_WORLD.rank:
        time.sleep(0.06)
    return np.float32(0)


def build(data):
    def loss(params, state, batch, key, train):
        late = jax.pure_callback(pause, jax.ShapeDtypeStruct((), jnp.float32), state["step"])
        return (batch["x"] @ params - 1) ** 2 + late, ({"step": state["step"] + 1}, {})

    return bspmpi.Model(lambda key, batch: (jnp.zeros(batch["x"].shape[1]), {"step": 0}), loss)
