"""Segmentation, with a transform that moves image and mask together, and the whole set's IoU.

mpirun -n 2 python -m bspmpi.train examples/segmentation.py \
    --transform examples/segmentation.py:transform
"""

import flax.linen as nn
import jax
import numpy as np
import optax

import bspmpi

CLASSES = 3


def transform(sample, rng, train):
    """The demo digits have no masks, so this makes some: paper, a stroke's edge, its core."""
    image, mask = sample["images"], np.digitize(sample["images"][..., 0], (64, 160))
    if train and rng.random() < 0.5:
        image, mask = image[:, ::-1], mask[:, ::-1]
    return {"image": (image + rng.normal(0, 40, image.shape)) / 255, "mask": mask}


def build(data):
    net = nn.Sequential([nn.Conv(8, (3, 3)), nn.relu, nn.Conv(CLASSES, (3, 3))])

    def init(key, batch):
        return net.init(key, batch["image"])["params"], {}

    def loss(params, state, batch, key, train):
        logits = net.apply({"params": params}, batch["image"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["mask"])
        found, true = (jax.nn.one_hot(x, CLASSES) for x in (logits.argmax(-1), batch["mask"]))
        both, either = (found * true).sum((1, 2)), (found + true - found * true).sum((1, 2))
        return losses.mean((1, 2)), (state, {"both": both, "either": either})

    def summarise(sums):  # A mean of each image's IoU would be another, and wrong, figure.
        return {"iou": np.nanmean(sums["both"] / sums["either"])}

    recipe = bspmpi.Recipe(lr=0.03, lr_batch_size=None, optimizer="adamw", monitor="iou:max")
    return bspmpi.Model(init, loss, recipe=recipe, summarise=summarise)
