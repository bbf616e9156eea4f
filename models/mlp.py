"""A multilayer perceptron, for images or for rows of features."""

import flax.linen as nn
import jax

from bspmpi import DataInfo, Model, Recipe, classifier
from bspmpi.models import check_settings


class MLP(nn.Module):
    classes: int
    width: int
    depth: int
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = x.reshape(len(x), -1)
        for _ in range(self.depth):
            x = nn.Dropout(self.dropout, deterministic=not train)(nn.relu(nn.Dense(self.width)(x)))
        return nn.Dense(self.classes, name="fc")(x)


def mlp(data: DataInfo, width: int = 512, depth: int = 2, dropout: float = 0.2) -> Model:
    """A perceptron with hidden layers, for images or rows of features"""
    check_settings(dropout, width=width, depth=depth)
    recipe = Recipe(20, 128, warmup_epochs=1, optimizer="adamw", augment=False, demo_epochs=20)
    network = MLP(data.classes, width, depth, dropout)
    arrays = data.classifier_arrays
    return classifier(network, recipe, arrays=arrays, standardise=arrays is not None)
