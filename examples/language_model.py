"""A small transformer over the bytes of padded lines, with the loss weighted by tokens.

mpirun -n 2 python -m bspmpi.train examples/language_model.py \
    --data examples/language_model.py:lines
"""

import argparse
import inspect

import flax.linen as nn
import jax
import numpy as np
import optax

import bspmpi

LENGTH, PADDING = 48, 0


def lines(split):
    """Any text will do. This takes the lines of a module that every Python has."""
    text = [line.strip().encode()[:LENGTH] for line in inspect.getsource(argparse).splitlines()]
    rows = [np.frombuffer(x.ljust(LENGTH, b"\0"), np.uint8) for x in text if len(x) > 1]
    return [{"tokens": row} for row in (rows[:-200] if split == "train" else rows[-200:])]


class Transformer(nn.Module):
    width: int

    @nn.compact
    def __call__(self, tokens):
        places = self.param("places", nn.initializers.normal(), (tokens.shape[1], self.width))
        x = nn.Embed(256, self.width)(tokens) + places
        x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


def build(data, width=32):
    net = Transformer(width)

    def init(key, batch):
        return jax.jit(net.init)(key, batch["tokens"][:, :-1])["params"], {}

    def loss(params, state, batch, key, train):
        inputs, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
        logits = net.apply({"params": params}, inputs).astype("float32")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets.astype("int32"))
        real = targets != PADDING
        # Each line's mean, weighted by its tokens, is the mean over all ranks' tokens.
        return losses.mean(1, where=real), (state, {"weight": real.sum(1)})

    def summarise(sums):
        return {"perplexity": np.exp(sums["loss"] / sums["weight"])}

    recipe = bspmpi.Recipe(epochs=5, lr=1e-2, lr_batch_size=None, optimizer="adamw")
    return bspmpi.Model(init, loss, recipe=recipe, summarise=summarise)
