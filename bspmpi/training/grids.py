"""Pictures of what a generative model makes, from the same key each time."""

import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from bspmpi.errors import JobError, UsageError
from bspmpi.files import replacing
from bspmpi.training.job import Job
from bspmpi.training.state import SAMPLE, TrainState, key_for, prepared
from bspmpi.trees import bits_as_keys


class Grids:
    def __init__(self, job: Job, state: TrainState) -> None:
        batch, sample = jax.tree.map(np.array, job.batches.peek()), job.model.sample
        assert sample

        def pixels(state: TrainState) -> Any:
            given = prepared(jax.device_put(batch), levels := state.normalisation)
            key = key_for(job.seed, SAMPLE)
            images = sample(state.params, bits_as_keys(state.model_state), given, key)
            if images.ndim != 4:
                raise UsageError(f"the model's sample must give NHWC images, not {images.shape}.")
            return images * levels["std"] + levels["mean"] if levels else images

        self._pixels = jax.jit(pixels)
        self._pixels.eval_shape(state._replace(optimizer=None, rule=None))
        self._in_bytes = job.model.images and batch["image"].dtype == np.uint8

    def draw(self, state: TrainState, path: Path) -> None:
        images = np.nan_to_num(np.asarray(self._pixels(state), np.float32))
        if not self._in_bytes:
            images = (images - images.min()) * 255 / (np.ptp(images) or 1)
        images = images[..., :3] if images.shape[3] >= 3 else images[..., :1].repeat(3, axis=3)
        side = math.ceil(math.sqrt(len(images)))
        framed = np.pad(images, [(0, -len(images) % side), (1, 1), (1, 1), (0, 0)])
        rows = framed.reshape(-1, side, *framed.shape[1:]).swapaxes(1, 2)
        grid = rows.reshape(-1, side * framed.shape[2], 3).round().clip(0, 255).astype(np.uint8)
        try:
            path.parent.mkdir(exist_ok=True)
            with replacing(path) as partial:
                Image.fromarray(grid).save(partial, format="png")
        except OSError as error:
            raise JobError(f"cannot write {path}: {error.strerror or error}.") from None
