"""A linear autoencoder with tied weights, on cropped and normalised images."""

import jax

import bspmpi


def build(data):
    def init(key, batch):
        return {"w": 0.1 * jax.random.normal(key, (batch["image"][0].size, 2))}, {}

    def loss(params, state, batch, key, train):
        x = batch["image"].reshape(len(batch["image"]), -1)
        return ((x @ params["w"] @ params["w"].T - x) ** 2).mean(-1), (state, {})

    return bspmpi.Model(init, loss, recipe=bspmpi.Recipe(lr=2.0), images=True)
