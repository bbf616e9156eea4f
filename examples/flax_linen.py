"""A Flax linen network, with an option of its own.

mpirun -n 2 python -m bspmpi.train examples/flax_linen.py --set width=32
"""

import flax.linen as nn

import bspmpi


class Net(nn.Module):
    classes: int
    width: int

    @nn.compact
    def __call__(self, x, train):
        for features in (self.width, 2 * self.width):
            x = nn.Conv(features, (3, 3), use_bias=False)(x)
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
            x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
        return nn.Dense(self.classes)(x.reshape(len(x), -1))


def build(data, width=8):
    return bspmpi.classifier(Net(data.classes, width), bspmpi.Recipe(optimizer="adamw"))
