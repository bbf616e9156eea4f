"""Networks as a user would write them, from Flax's own layers. torch_nets.py has their twins."""

import functools

import flax.linen as nn
import jax.numpy as jnp
import optax
from shapes import HEADS, LAYERS, MOBILE_STAGES, PATCH, VOCABULARY, WIDTH

import bspmpi

ADAMW = bspmpi.Recipe(optimizer="adamw")
Conv = functools.partial(nn.Conv, use_bias=False)


def norm(x, train):
    return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)


class ResNet50(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(norm(Conv(64, (7, 7), 2, 3)(x), train))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, depth in enumerate((3, 4, 6, 3)):
            for block in range(depth):
                width, stride = 64 << stage, 2 if stage and not block else 1
                y = nn.relu(norm(Conv(width, (1, 1))(x), train))
                y = nn.relu(norm(Conv(width, (3, 3), stride)(y), train))
                y = norm(Conv(4 * width, (1, 1))(y), train)
                if not block:
                    x = norm(Conv(4 * width, (1, 1), stride)(x), train)
                x = nn.relu(x + y)
        return nn.Dense(self.classes)(x.mean((1, 2)))


class MobileNetV2(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu6(norm(Conv(32, (3, 3), 2)(x), train))
        for expansion, width, depth, first_stride in MOBILE_STAGES:
            for block in range(depth):
                y, wide, stride = x, expansion * x.shape[-1], 1 if block else first_stride
                if expansion > 1:
                    y = nn.relu6(norm(Conv(wide, (1, 1))(y), train))
                y = nn.relu6(norm(Conv(wide, (3, 3), stride, feature_group_count=wide)(y), train))
                y = norm(Conv(width, (1, 1))(y), train)
                x = x + y if block else y
        x = nn.relu6(norm(Conv(1280, (1, 1))(x), train))
        return nn.Dense(self.classes)(x.mean((1, 2)))


class UNet(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        def twice(x, width):
            for _ in range(2):
                x = nn.relu(norm(Conv(width, (3, 3))(x), train))
            return x

        skips = []
        for width in (32, 64, 128):
            skips.append(twice(x, width))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = twice(x, 256)
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2), (2, 2))(x)
            x = twice(jnp.concatenate([skip, x], -1), skip.shape[-1])
        return nn.Conv(self.classes, (1, 1))(x)


class VolumeNet(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        x = x.astype(jnp.float32) / 128 - 1
        for width in (16, 32, 64):
            for _ in range(2):
                x = nn.relu(norm(Conv(width, (3, 3, 3))(x), train))
            pool = nn.max_pool if width == 16 else nn.avg_pool
            x = pool(x, (2, 2, 2), (2, 2, 2))
        return nn.Dense(self.classes)(x.mean((1, 2, 3)))


class Encoder(nn.Module):
    causal: bool

    @nn.compact
    def __call__(self, x):
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        mask = nn.make_causal_mask(x[..., 0]) if self.causal else None
        for _ in range(LAYERS):
            x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.LayerNorm()(x)


class ViT(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(WIDTH, (PATCH, PATCH), PATCH)(x).reshape(len(x), -1, WIDTH)
        return nn.Dense(self.classes)(Encoder(causal=False)(x).mean(1))


class GPT(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(VOCABULARY)(Encoder(causal=True)(nn.Embed(VOCABULARY, WIDTH)(tokens)))


def resnet50(data):
    return bspmpi.classifier(ResNet50(data.classes))


def mobilenet(data):
    return bspmpi.classifier(MobileNetV2(data.classes))


def vit(data):
    return bspmpi.classifier(ViT(data.classes), ADAMW)


def volumes(data):
    return bspmpi.classifier(VolumeNet(data.classes), arrays=("x", "labels"))


def unet(data):
    network = UNet(classes=2)

    def init(key, batch):
        state = network.init(key, batch["image"][:1], False)
        return state.pop("params"), state

    def loss(params, state, batch, key, train):
        variables = {"params": params, **state}
        logits, state = network.apply(variables, batch["image"], train, mutable=list(state))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["mask"].astype(int))
        return losses.mean((1, 2)), (state, {})

    return bspmpi.Model(init, loss, images=True)


def gpt(data):
    def init(key, batch):
        return GPT().init(key, batch["x"][:1, :-1]), {}

    def loss(params, state, batch, key, train):
        logits = GPT().apply(params, batch["x"][:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["x"][:, 1:])
        return losses.mean(1), (state, {})

    return bspmpi.Model(init, loss, recipe=ADAMW)
