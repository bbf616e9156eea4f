"""Plain stacks of convolutions and dense layers, whose size follows the image's."""

import flax.linen as nn
import jax

from bspmpi import DataInfo, Model, Recipe, classifier
from bspmpi.models import check_settings
from bspmpi.models.layers import Conv, Dense, max_pool

_HE = nn.initializers.variance_scaling(2.0, "fan_in", "uniform")


def _conv(
    x: jax.Array, features: int, size: int, stride: int = 1, pad: int | None = None
) -> jax.Array:
    return Conv(features, size, stride, pad, use_bias=True, kernel_init=_HE)(x)


def _pool(x: jax.Array, size: int) -> jax.Array:
    """A small image runs out of pixels before the last pooling. ReLU comes cheaper after it."""
    return nn.relu(max_pool(x, min(size, *x.shape[1:3]), stride=2))


def _head(x: jax.Array, widths: tuple[int, ...], classes: int, dropout: nn.Dropout) -> jax.Array:
    x = x.reshape(len(x), -1)
    for width in widths:
        x = dropout(nn.relu(Dense(width, _HE)(x)))
    return Dense(classes, nn.initializers.normal(0.01), name="fc")(x)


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
