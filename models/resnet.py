"""ResNet v1.5: He et al. 2015, with each stage's stride in its 3x3 convolution."""

import flax.linen as nn
import jax

from bspmpi import DataInfo, Model, Recipe, classifier
from bspmpi.models.layers import BatchNorm, Conv, Dense, max_pool


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = Conv(self.width, 1, name="conv1")(x)
        y = nn.relu(BatchNorm(train, name="bn1")(y))
        y = Conv(self.width, 3, self.stride, name="conv2")(y)
        y = nn.relu(BatchNorm(train, name="bn2")(y))
        y = Conv(4 * self.width, 1, name="conv3")(y)
        # Each block starts as the identity, which lets large batches take a large rate.
        y = BatchNorm(train, scale_init=nn.initializers.zeros, name="bn3")(y)
        if self.stride > 1 or x.shape != y.shape:
            x = Conv(y.shape[-1], 1, self.stride, name="shortcut")(x)
            x = BatchNorm(train, name="shortcut_bn")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    depths: tuple[int, ...]
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = Conv(64, 7, stride=2, name="conv1")(x)
        x = nn.relu(BatchNorm(train, name="bn1")(x))
        x = max_pool(x, 3, stride=2, padding=1)
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                stride = 2 if stage and not block else 1
                x = Bottleneck(64 << stage, stride, name=f"layer{stage + 1}_{block}")(x, train)
        return Dense(self.classes, nn.initializers.normal(0.01), name="fc")(x.mean((1, 2)))


def resnet50(data: DataInfo) -> Model:
    # ImageNet's recipe (Goyal et al. 2017), or for small images CIFAR's, whose rate is twice that.
    recipe = Recipe(
        epochs=90, lr=0.1, lr_batch_size=128 if max(data.image_shape[:2]) <= 64 else 256
    )
    return classifier(ResNet((3, 4, 6, 3), data.classes), recipe)
