"""A linear classifier, and a transform for it."""

import flax.linen as nn

import bspmpi


class Linear(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.classes)(x.reshape(len(x), -1))


def build(data):
    return bspmpi.classifier(Linear(data.classes))


def darken(sample, rng, train):
    divisor = int(rng.integers(1, 4)) if train else 2
    return {**sample, "images": sample["images"] // divisor}
