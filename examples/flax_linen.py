"""A Flax linen network of the tuned layers, with an option of its own.

mpirun -n 2 python -m bspmpi.train examples/flax_linen.py --set width=32
"""

import flax.linen as nn

import bspmpi
from bspmpi.models.layers import BatchNorm, Conv, Dense, max_pool


class Net(nn.Module):
    classes: int
    width: int

    @nn.compact
    def __call__(self, x, train):
        for features in (self.width, 2 * self.width):
            x = max_pool(nn.relu(BatchNorm(train)(Conv(features, 3)(x))), 2, stride=2)
        return Dense(self.classes)(x.reshape(len(x), -1))


def build(data, width=8):
    return bspmpi.classifier(Net(data.classes, width), bspmpi.Recipe(optimizer="adamw"))
