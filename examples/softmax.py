"""A model in plain JAX: `mpirun -n 2 python -m bspmpi.train examples/softmax.py`."""

import jax.numpy as jnp
import optax

import bspmpi


def build(data):
    def init(key, batch):
        return {"w": jnp.zeros((batch["images"][0].size, data.classes))}, {}

    def loss(params, state, batch, key, train):
        logits = batch["images"].reshape(len(batch["images"]), -1) / 255 @ params["w"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        return losses, (state, {"accuracy": logits.argmax(-1) == batch["labels"]})

    return bspmpi.Model(init=init, loss=loss, optimizer=optax.adam(3e-3))
