"""The classic convolutional networks: LeNet, AlexNet, VGG and GoogLeNet."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bspmpi import DataInfo, Model, Recipe, classifier
from bspmpi.models import check_settings
from bspmpi.models.layers import BatchNorm

_HE = nn.initializers.variance_scaling(2.0, "fan_in", "uniform")
_HE_BY_OUTPUTS = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
_SMALL = nn.initializers.normal(0.01)

# GoogLeNet's table 1: for each module, the channels of its six convolutions.
_INCEPTION_STAGES = (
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


def _conv(
    x: jax.Array, features: int, size: int, stride: int = 1, pad: int | None = None
) -> jax.Array:
    margin = size // 2 if pad is None else pad
    return nn.Conv(features, (size, size), stride, margin, kernel_init=_HE)(x)


def _pool(x: jax.Array, size: int) -> jax.Array:
    """A small image runs out of pixels before the last pooling. ReLU comes cheaper after it."""
    size = min(size, *x.shape[1:3])
    return nn.relu(nn.max_pool(x, (size, size), (2, 2)))


def _head(x: jax.Array, widths: tuple[int, ...], classes: int, dropout: nn.Dropout) -> jax.Array:
    x = x.reshape(len(x), -1)
    for width in widths:
        x = dropout(nn.relu(nn.Dense(width, kernel_init=_HE)(x)))
    return nn.Dense(classes, kernel_init=_SMALL, name="fc")(x)


class LeNet(nn.Module):
    """LeCun et al. 1998, in the widths of Fashion-MNIST's table of results."""

    classes: int
    dropout: float = 0.4

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = _pool(_conv(x, 32, 5), 2)
        x = _pool(_conv(x, 64, 5), 2)
        return _head(x, (1024,), self.classes, nn.Dropout(self.dropout, deterministic=not train))


class AlexNet(nn.Module):
    """Krizhevsky 2014's single-tower form, as in torchvision."""

    classes: int
    dropout: float = 0.5

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        stride = 4 if min(x.shape[1:3]) >= 63 else 2  # 4 would leave a small image one pixel.
        x = _pool(_conv(x, 64, 11, stride, 2), 3)
        x = _pool(_conv(x, 192, 5), 3)
        x = nn.relu(_conv(nn.relu(_conv(x, 384, 3)), 256, 3))
        x = _pool(_conv(x, 256, 3), 3)
        dropout = nn.Dropout(self.dropout, deterministic=not train)
        return _head(x, (4096, 4096), self.classes, dropout)


class VGG16(nn.Module):
    """Simonyan and Zisserman 2015's configuration D."""

    classes: int
    dropout: float = 0.5

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
            for _ in range(depth - 1):
                x = nn.relu(_conv(x, width, 3))
            x = _pool(_conv(x, width, 3), 2)
        dropout = nn.Dropout(self.dropout, deterministic=not train)
        return _head(x, (4096, 4096), self.classes, dropout)


def lenet(data: DataInfo, dropout: float = 0.4) -> Model:
    """Two convolutions with pooling"""
    check_settings(dropout)
    recipe = Recipe(5, 128, 1.5e-3, None, 0.5, optimizer="adamw", augment=False)
    return classifier(LeNet(data.classes, dropout), recipe)


def alexnet(data: DataInfo, dropout: float = 0.5) -> Model:
    """AlexNet"""
    check_settings(dropout)
    recipe = Recipe(epochs=90, lr=0.01, lr_batch_size=128, weight_decay=5e-4)
    return classifier(AlexNet(data.classes, dropout), recipe)


def vgg16(data: DataInfo, dropout: float = 0.5) -> Model:
    """VGG-16"""
    check_settings(dropout)
    recipe = Recipe(epochs=74, lr=0.01, lr_batch_size=256, weight_decay=5e-4)
    return classifier(VGG16(data.classes, dropout), recipe)


class GoogLeNet(nn.Module):
    """Szegedy et al. 2015, in torchvision's form: batch norm, and no auxiliary heads."""

    classes: int
    dropout: float = 0.2

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def unit(x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
            conv = nn.Conv(
                features,
                (size, size),
                stride,
                size // 2,
                use_bias=False,
                kernel_init=_HE_BY_OUTPUTS,
            )
            return nn.relu(BatchNorm(train)(conv(x)))

        def pool(x: jax.Array, stride: int) -> jax.Array:
            return nn.max_pool(x, (3, 3), (stride, stride), [(1, 1)] * 2)  # type: ignore[no-any-return]

        x = pool(unit(x, 64, 7, stride=2), stride=2)
        x = unit(unit(x, 64, 1), 192, 3)
        for stage in _INCEPTION_STAGES:
            x = pool(x, stride=2)
            for direct, into_wide, wide, into_narrow, narrow, pooled in stage:
                branches = [
                    unit(x, direct, 1),
                    unit(unit(x, into_wide, 1), wide, 3),
                    unit(unit(x, into_narrow, 1), narrow, 3),
                    unit(pool(x, stride=1), pooled, 1),
                ]
                x = jnp.concatenate(branches, axis=-1)
        x = nn.Dropout(self.dropout, deterministic=not train)(x.mean((1, 2)))
        return nn.Dense(self.classes, kernel_init=_SMALL, name="fc")(x)


def googlenet(data: DataInfo, dropout: float = 0.2) -> Model:
    """GoogLeNet, with batch norm"""
    check_settings(dropout)
    return classifier(
        GoogLeNet(data.classes, dropout), Recipe(epochs=90, lr=0.1, lr_batch_size=256)
    )
