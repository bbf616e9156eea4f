"""Wide residual networks, for small images: Zagoruyko and Komodakis 2016."""

import flax.linen as nn
import jax

from bspmpi import DataInfo, Model, Recipe, UsageError, classifier
from bspmpi.models import check_settings
from bspmpi.models.layers import BatchNorm, Conv, Dense


class Block(nn.Module):
    width: int
    stride: int
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = nn.relu(BatchNorm(train)(x))
        if self.stride > 1 or x.shape[-1] != self.width:
            x = Conv(self.width, 1, self.stride, name="shortcut")(y)
        y = nn.relu(BatchNorm(train)(Conv(self.width, 3, self.stride)(y)))
        return x + Conv(self.width, 3)(nn.Dropout(self.dropout, deterministic=not train)(y))


class WideResNet(nn.Module):
    classes: int
    depth: int
    width: int
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = Conv(16, 3)(x)
        for stage in range(3):
            for block in range((self.depth - 4) // 6):
                stride = 2 if stage and not block else 1
                x = Block(16 * self.width << stage, stride, self.dropout)(x, train)
        return Dense(self.classes, name="fc")(nn.relu(BatchNorm(train)(x)).mean((1, 2)))


def wide_resnet(data: DataInfo, depth: int = 16, width: int = 4, dropout: float = 0.0) -> Model:
    """Wide-ResNet for small images"""
    check_settings(dropout, width=width)
    if depth < 10 or depth % 6 != 4:
        raise UsageError("a Wide-ResNet's depth is 10, 16, 22, 28, and so on.")
    recipe = Recipe(epochs=200, lr=0.1, lr_batch_size=128, weight_decay=5e-4)
    return classifier(WideResNet(data.classes, depth, width, dropout), recipe)
