"""Residual networks."""

from collections.abc import Callable

import flax.linen as nn
import jax

from bspmpi import DataInfo, Model, Recipe, UsageError, classifier
from bspmpi.models import check_settings
from bspmpi.models.layers import BatchNorm

_HE = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
_SMALL = nn.initializers.normal(0.01)


def _conv(features: int, size: int, stride: int = 1, name: str | None = None) -> nn.Conv:
    """Padded as in PyTorch, whose weights can be loaded. "SAME" differs when there is a stride."""
    return nn.Conv(
        features, (size, size), stride, size // 2, use_bias=False, kernel_init=_HE, name=name
    )


class Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        if self.bottleneck:
            layers = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        y = x
        for number, layer in enumerate(layers[:-1], 1):
            y = _conv(*layer, name=f"conv{number}")(y)
            y = nn.relu(BatchNorm(train, name=f"bn{number}")(y))
        y = _conv(*layers[-1], name=f"conv{len(layers)}")(y)
        # Each block starts as the identity, which lets large batches take a large rate.
        y = BatchNorm(train, scale_init=nn.initializers.zeros, name=f"bn{len(layers)}")(y)
        if self.stride > 1 or x.shape != y.shape:
            x = _conv(y.shape[-1], 1, self.stride, name="shortcut")(x)
            x = BatchNorm(train, name="shortcut_bn")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """v1.5: He et al. 2015, with each stage's stride in its 3x3 convolution."""

    depths: tuple[int, ...]
    classes: int
    bottleneck: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = _conv(64, 7, stride=2, name="conv1")(x)
        x = nn.relu(BatchNorm(train, name="bn1")(x))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                stride, name = 2 if stage and not block else 1, f"layer{stage + 1}_{block}"
                x = Block(64 << stage, stride, self.bottleneck, name=name)(x, train)
        return nn.Dense(self.classes, kernel_init=_SMALL, name="fc")(x.mean((1, 2)))


def _resnet(depths: tuple[int, ...], bottleneck: bool) -> Callable[[DataInfo], Model]:
    def build(data: DataInfo) -> Model:
        # ImageNet's recipe (Goyal et al. 2017), or for small images CIFAR's, at twice the rate.
        small = max(data.image_shape[:2]) <= 64
        recipe = Recipe(epochs=90, lr=0.1, lr_batch_size=128 if small else 256)
        return classifier(ResNet(depths, data.classes, bottleneck), recipe)

    build.__doc__ = f"ResNet v1.5 of {'bottleneck' if bottleneck else 'basic'} blocks, {depths}"
    return build


resnet18 = _resnet((2, 2, 2, 2), bottleneck=False)
resnet34 = _resnet((3, 4, 6, 3), bottleneck=False)
resnet50 = _resnet((3, 4, 6, 3), bottleneck=True)
resnet101 = _resnet((3, 4, 23, 3), bottleneck=True)
resnet152 = _resnet((3, 8, 36, 3), bottleneck=True)


class WideBlock(nn.Module):
    width: int
    stride: int
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = nn.relu(BatchNorm(train)(x))
        if self.stride > 1 or x.shape[-1] != self.width:
            x = _conv(self.width, 1, self.stride, name="shortcut")(y)
        y = nn.relu(BatchNorm(train)(_conv(self.width, 3, self.stride)(y)))
        return x + _conv(self.width, 3)(nn.Dropout(self.dropout, deterministic=not train)(y))


class WideResNet(nn.Module):
    """For small images (Zagoruyko and Komodakis 2016)."""

    classes: int
    depth: int
    width: int
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = _conv(16, 3)(x)
        blocks = (self.depth - 4) // 6
        for stage in range(3):
            for block in range(blocks):
                stride = 2 if stage and not block else 1
                name = f"Block_{stage * blocks + block}"  # as in checkpoints
                x = WideBlock(16 * self.width << stage, stride, self.dropout, name=name)(x, train)
        return nn.Dense(self.classes, name="fc")(nn.relu(BatchNorm(train)(x)).mean((1, 2)))


def wide_resnet(data: DataInfo, depth: int = 16, width: int = 4, dropout: float = 0.0) -> Model:
    """Wide-ResNet for small images"""
    check_settings(dropout, width=width)
    if depth < 10 or depth % 6 != 4:
        raise UsageError("a Wide-ResNet's depth is 10, 16, 22, 28, and so on.")
    recipe = Recipe(epochs=200, lr=0.1, lr_batch_size=128, weight_decay=5e-4)
    return classifier(WideResNet(data.classes, depth, width, dropout), recipe)
