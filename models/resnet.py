"""ResNet v1.5: He et al. 2015, with each stage's stride in its 3x3 convolution."""

from collections.abc import Callable

import flax.linen as nn
import jax

from bspmpi import DataInfo, Model, Recipe, classifier
from bspmpi.models.layers import BatchNorm, Conv, Dense, max_pool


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
            y = Conv(*layer, name=f"conv{number}")(y)
            y = nn.relu(BatchNorm(train, name=f"bn{number}")(y))
        y = Conv(*layers[-1], name=f"conv{len(layers)}")(y)
        # Each block starts as the identity, which lets large batches take a large rate.
        y = BatchNorm(train, scale_init=nn.initializers.zeros, name=f"bn{len(layers)}")(y)
        if self.stride > 1 or x.shape != y.shape:
            x = Conv(y.shape[-1], 1, self.stride, name="shortcut")(x)
            x = BatchNorm(train, name="shortcut_bn")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    depths: tuple[int, ...]
    classes: int
    bottleneck: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = Conv(64, 7, stride=2, name="conv1")(x)
        x = nn.relu(BatchNorm(train, name="bn1")(x))
        x = max_pool(x, 3, stride=2, padding=1)
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                stride, name = 2 if stage and not block else 1, f"layer{stage + 1}_{block}"
                x = Block(64 << stage, stride, self.bottleneck, name=name)(x, train)
        return Dense(self.classes, nn.initializers.normal(0.01), name="fc")(x.mean((1, 2)))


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
