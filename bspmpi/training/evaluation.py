"""What looks at the weights without changing them: validation, and a generator's sample grids."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from PIL import Image

from bspmpi.compiler.rewriting import Target, for_target
from bspmpi.compiler.xla import tuned_options
from bspmpi.errors import UsageError
from bspmpi.exchanger.link import Link
from bspmpi.files import replacing
from bspmpi.loaders.loader import Stream, read_ahead
from bspmpi.model import Batch, Metrics, Model
from bspmpi.training.metrics import Totals, check_summarised, per_example, sums_of, under_part
from bspmpi.training.state import SAMPLE, VALIDATE, TrainState, key_for, normalised
from bspmpi.trees import bits_as_keys

if TYPE_CHECKING:
    from bspmpi.exchanger.transports.base import Transport


def predictions(model: Model, state: TrainState, batch: Batch) -> Any:
    assert model.predict
    batch = normalised(model, batch, state.normalisation)
    return model.predict(state.params, bits_as_keys(state.model_state), batch)


class Validator:
    """A model's metrics over a held-out split, with each sample counted once.

    `collect(state, batch)` may give a row for each example. This rank's are kept in `collected`.
    """

    def __init__(
        self,
        model: Model,
        target: Target,
        transport: "Transport",
        batches: Stream,
        state: TrainState,
        collect: Callable[[TrainState, Batch], jax.Array] | None = None,
    ) -> None:
        self._model, self._transport, self._batches = model, transport, batches
        self.collected: list[Any] = []
        sampler, shapes = batches.sampler, {}

        def of_batch(
            link: Link, state: TrainState, batch: Batch, real: jax.Array, counter: jax.Array
        ) -> Any:
            key = key_for(sampler.seed, VALIDATE, counter, link.rank)
            return for_target(measured, target)(state, batch, real, key)

        def measured(state: TrainState, batch: Batch, real: jax.Array, key: jax.Array) -> Any:
            weights = state.params, bits_as_keys(state.model_state)
            inputs, sums = normalised(model, batch, state.normalisation), Metrics()
            for objective in model.all_objectives:
                _, values = per_example(objective, *weights, inputs, key, False)
                sums |= under_part(objective, sums_of(values, real))
            check_summarised(model, sums)
            shapes.update({name: total.shape for name, total in sums.items()})
            return sums, collect(state, batch) if collect else None

        batches.start(range(1))
        weights = state.weights_only()
        self._program = transport.trace(
            of_batch, weights, batches.peek(), sampler.real(0), np.int32(0)
        )
        ones = Totals({"samples": 1} | {name: np.ones(shape) for name, shape in shapes.items()})
        self.metric_names = [name for name in ones.drain(model) if name != "samples"]

    def compile(self) -> list[jax.stages.Compiled]:
        return self._program.compile()

    def __call__(
        self, weights: TrainState, interrupted: Callable[[], bool] = lambda: False
    ) -> dict[str, float] | None:
        """Of placed weights that all ranks share. All give up if any is `interrupted`."""
        batches, sampler, transport = self._batches, self._batches.sampler, self._transport
        batches.start(range(sampler.batches))
        inputs = ((batch, sampler.real(n), np.int32(n)) for n, batch in enumerate(batches))
        placed = read_ahead(map(transport.place, inputs), transport.lag)
        results = read_ahead((self._program(weights, *x) for x in placed), transport.lag)
        own = Totals()
        for counter in range(sampler.batches):
            if transport.cluster.any(interrupted()):
                return None
            (sums, rows), real = transport.fetch(next(results)), sampler.real(counter)
            batches.release()
            own.add({**sums, "samples": real.sum()})
            if rows is not None:
                self.collected.append(rows[real])
        return Totals(transport.cluster.total(own.sums)).drain(self._model)


class SampleGrids:
    """Pictures of what a generative model makes, from the same key each time."""

    def __init__(
        self, model: Model, target: Target, batch: Batch, state: TrainState, seed: int
    ) -> None:
        batch, sample = jax.tree.map(np.array, batch), model.sample
        assert sample

        def pixels(state: TrainState) -> Any:
            levels = state.normalisation
            given = normalised(model, jax.device_put(batch), levels)
            key = key_for(seed, SAMPLE)
            images = sample(state.params, bits_as_keys(state.model_state), given, key)
            if images.ndim != 4:
                raise UsageError(f"the model's sample must give NHWC images, not {images.shape}.")
            return images * levels["std"] + levels["mean"] if model.images else images

        options = tuned_options(target.platform)
        self._pixels = jax.jit(for_target(pixels, target), compiler_options=options)
        self._pixels.eval_shape(state.weights_only())
        self._in_bytes = model.images and batch["image"].dtype == np.uint8

    def draw(self, weights: TrainState, path: Path) -> None:
        images = np.nan_to_num(np.asarray(self._pixels(weights), np.float32))
        if not self._in_bytes:
            images = (images - images.min()) * 255 / (np.ptp(images) or 1)
        images = images[..., :3] if images.shape[3] >= 3 else images[..., :1].repeat(3, axis=3)
        side = math.ceil(math.sqrt(len(images)))
        framed = np.pad(images, [(0, -len(images) % side), (1, 1), (1, 1), (0, 0)])
        rows = framed.reshape(-1, side, *framed.shape[1:]).swapaxes(1, 2)
        grid = rows.reshape(-1, side * framed.shape[2], 3).round().clip(0, 255).astype(np.uint8)
        with replacing(path) as partial:
            Image.fromarray(grid).save(partial, format="png")
