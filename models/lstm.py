"""Sequence classification with an LSTM (Hochreiter and Schmidhuber 1997), pooled over time."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bspmpi import DataInfo, Model, Recipe, classifier
from bspmpi.models import check_settings


class LSTM(nn.Module):
    """Over tokens, where 0 is padding; over a series of numbers; or over an image's rows."""

    classes: int
    width: int
    dropout: float
    vocabulary: int = 0  # 0 unless the inputs are tokens

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = x.reshape(*x.shape[:2], -1)
        real = jnp.ones((*x.shape[:2], 1), bool)
        if self.vocabulary:
            real = (x > 0) & (x.astype(jnp.int32) < self.vocabulary)  # Unknown ones are skipped.
            x = nn.Embed(self.vocabulary, self.width)((x * real)[..., 0].astype(jnp.int32))
        # The inputs' share of the gates is one product, for all times at once.
        driven = nn.Dense(4 * self.width, name="inputs")(x)
        shape = (self.width, 4 * self.width)
        recurrent = self.param("recurrent", nn.initializers.lecun_normal(), shape)

        def advance(carry: jax.Array, now: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            (output, cell), (drive, is_real) = carry, now
            gates = drive + output @ recurrent
            enter, forget, emit, candidate = jnp.split(gates, 4, axis=-1)
            cell = nn.sigmoid(forget + 1) * cell + nn.sigmoid(enter) * jnp.tanh(candidate)
            output = nn.sigmoid(emit) * jnp.tanh(cell)
            return jnp.where(is_real, jnp.stack([output, cell]), carry), output * is_real

        start = jnp.zeros((2, len(x), self.width), driven.dtype)
        _, outputs = jax.lax.scan(advance, start, (driven.swapaxes(0, 1), real.swapaxes(0, 1)))
        pooled = outputs.sum(0) / real.sum(1).clip(1)
        return nn.Dense(self.classes, name="fc")(
            nn.Dropout(self.dropout, deterministic=not train)(pooled)
        )


def lstm(data: DataInfo, width: int = 128, dropout: float = 0.2) -> Model:
    """An LSTM that classifies sequences: tokens, numbers, or an image's rows"""
    check_settings(dropout, width=width)
    arrays = data.classifier_arrays
    vocabulary = 0
    if arrays and data.dtypes[arrays[0]].kind in "iu":
        least, largest = data.value_range(arrays[0])
        vocabulary = largest + 1 if least >= 0 else 0
    recipe = Recipe(10, 64, 3e-3, None, 1, optimizer="adamw", augment=False, demo_epochs=20)
    return classifier(LSTM(data.classes, width, dropout, vocabulary), recipe, arrays=arrays)
