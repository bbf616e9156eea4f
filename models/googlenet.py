"""GoogLeNet (Szegedy et al. 2015) in torchvision's form: batch norm, and no auxiliary heads."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bspmpi import DataInfo, Model, Recipe, classifier
from bspmpi.models import check_settings
from bspmpi.models.layers import BatchNorm, Conv, Dense, max_pool

# The paper's table 1: for each module, the channels of its six convolutions.
_STAGES = (
    ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
    (
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ),
    ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
)


class GoogLeNet(nn.Module):
    classes: int
    dropout: float = 0.2

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def unit(x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
            return nn.relu(BatchNorm(train)(Conv(features, size, stride)(x)))

        x = max_pool(unit(x, 64, 7, stride=2), 3, stride=2, padding=1)
        x = unit(unit(x, 64, 1), 192, 3)
        for stage in _STAGES:
            x = max_pool(x, 3, stride=2, padding=1)
            for direct, into_wide, wide, into_narrow, narrow, pooled in stage:
                branches = [
                    unit(x, direct, 1),
                    unit(unit(x, into_wide, 1), wide, 3),
                    unit(unit(x, into_narrow, 1), narrow, 3),
                    unit(max_pool(x, 3, stride=1, padding=1), pooled, 1),
                ]
                x = jnp.concatenate(branches, axis=-1)
        x = nn.Dropout(self.dropout, deterministic=not train)(x.mean((1, 2)))
        return Dense(self.classes, nn.initializers.normal(0.01), name="fc")(x)


def googlenet(data: DataInfo, dropout: float = 0.2) -> Model:
    """GoogLeNet, with batch norm"""
    check_settings(dropout)
    return classifier(
        GoogLeNet(data.classes, dropout), Recipe(epochs=90, lr=0.1, lr_batch_size=256)
    )
