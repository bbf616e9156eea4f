"""Softmax regression as a plain Model, which takes its width from `data.classes`."""

import jax
import jax.numpy as jnp
import optax

import bspmpi


def build(data):
    classes = data.classes

    def init(key, batch):
        w = 0.1 * jax.random.normal(key, (batch["x"].shape[1], classes))
        return {"w": w, "b": jnp.zeros(classes)}, {}

    def loss(params, state, batch, key, train):
        logits = batch["x"] @ params["w"] + params["b"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        return losses, (state, {"accuracy": logits.argmax(-1) == batch["labels"]})

    return bspmpi.Model(init, loss, optimizer=optax.adamw)
