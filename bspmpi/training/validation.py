"""A model's metrics over a held-out set, each sample counted once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bspmpi.exchanger.link import Link
from bspmpi.exchanger.transports.base import Transport
from bspmpi.loaders.loader import Stream
from bspmpi.loaders.sampler import Sampler
from bspmpi.model import Batch, Metrics, Model
from bspmpi.training.metrics import Totals, check_summarised
from bspmpi.training.objective import per_example, sums, under_part
from bspmpi.training.state import VALIDATE, TrainState, key_for, prepared
from bspmpi.trees import bits_as_keys


class Validator:
    """With `guessing`, it also keeps this rank's `guesses`: a classifier's label and prediction."""

    def __init__(
        self,
        model: Model,
        transport: Transport,
        batches: Stream,
        sampler: Sampler,
        state: TrainState,
        guessing: bool = False,
    ) -> None:
        self._model, self._transport = model, transport
        self._batches, self._sampler, self._guessing = batches, sampler, guessing
        self.guesses: list[Any] = []
        batches.start(range(1))
        self._program = transport.trace(
            functools.partial(self._of_batch),
            state._replace(optimizer=None, rule=None),
            batches.peek(),
            sampler.real(0),
            np.int32(0),
        )

    def metric_names(self) -> list[str]:
        ones = {name: np.ones(shape) for name, shape in self._shapes.items()}
        return [x for x in Totals({**ones, "samples": 1}).drain(self._model) if x != "samples"]

    def __call__(
        self, state: TrainState, interrupted: Callable[[], bool] = bool
    ) -> dict[str, float] | None:
        """Of placed consensus weights. All ranks give up if any is `interrupted`."""
        batches, sampler, transport = self._batches, self._sampler, self._transport
        batches.start(range(sampler.batches))
        own = Totals()
        for counter in range(sampler.batches):
            if transport.cluster.any(interrupted()):
                return None
            real = sampler.real(counter)
            inputs = transport.place((batches.take(), real, np.int32(counter)))
            totals, guesses = transport.fetch(self._program(state, *inputs))
            batches.release()
            own.add({**totals, "samples": real.sum()})
            if self._guessing:
                self.guesses.append(guesses[real])
        return Totals(transport.cluster.total(own.sums)).drain(self._model)

    def _of_batch(
        self, link: Link, state: TrainState, batch: Batch, real: jax.Array, counter: jax.Array
    ) -> tuple[Metrics, Any]:
        key = key_for(self._sampler.seed, VALIDATE, counter, link.rank)
        given = state.params, bits_as_keys(state.model_state), prepared(batch, state.normalisation)
        totals, guesses = Metrics(), None
        for objective in self._model.all_objectives:
            totals |= under_part(
                objective, sums(per_example(objective, *given, key, False)[1], real)
            )
        check_summarised(self._model, totals)
        self._shapes = {name: total.shape for name, total in totals.items()}
        if self._guessing and (classifier := self._model.classifier):
            labels = batch[classifier.labels].ravel().astype(np.int32)
            guesses = jax.numpy.stack([labels, classifier.logits(*given, key).argmax(-1)], axis=1)
        return totals, guesses
