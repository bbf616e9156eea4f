"""The consensus weights, and their metrics over the validation set, each sample counted once."""

import functools
from collections import Counter
from typing import Any

import jax
import numpy as np

from bspmpi.errors import UsageError
from bspmpi.exchanger.link import Link
from bspmpi.exchanger.rules.base import Rule
from bspmpi.exchanger.spec import Strategy
from bspmpi.keys import bits_as_keys
from bspmpi.model import Batch, Metrics
from bspmpi.training.job import Job
from bspmpi.training.objective import means, per_example, sums
from bspmpi.training.state import VALIDATE, TrainState, key_for, prepared


def _consensus(rule: Rule, link: Link, state: TrainState) -> TrainState:
    params, model_state = rule.consensus(link, state.params, state.model_state, state.rule)
    return state._replace(params=params, model_state=model_state, optimizer=None, rule=None)


def _batch_sums(
    job: Job, link: Link, state: TrainState, batch: Batch, real: jax.Array, counter: jax.Array
) -> Metrics:
    key = key_for(job.seed, VALIDATE, counter, link.rank)
    batch = prepared(batch, state.normalisation)
    _, values = per_example(
        job.model.loss, state.params, bits_as_keys(state.model_state), batch, key, False
    )
    return sums(values, real)


class Validator:
    def __init__(self, job: Job, strategy: Strategy, state: TrainState) -> None:
        self._job, self._transport = job, strategy.transport
        self.consensus = self._transport.trace(functools.partial(_consensus, strategy.rule), state)
        if job.val_batches:
            job.val_batches.start(range(1))
            self._batch_sums = self._transport.trace(
                functools.partial(_batch_sums, job),
                state._replace(optimizer=None, rule=None),
                job.val_batches.peek(),
                job.val_sampler.real(0),
                np.int32(0),
            )

    def __call__(self, state: TrainState) -> dict[str, float]:
        batches, sampler = self._job.val_batches, self._job.val_sampler
        assert batches
        batches.start(range(sampler.batches))
        consensus = self.consensus(state)
        own: Counter[Any] = Counter()
        for counter in range(sampler.batches):
            real = sampler.real(counter)
            inputs = self._transport.place((batches.take(), real, np.int32(counter)))
            totals = self._transport.fetch(self._batch_sums(consensus, *inputs))
            batches.release()
            own.update({name: float(total) for name, total in totals.items()}, samples=real.sum())

        everyone: Counter[Any] = Counter()
        for totals in self._job.cluster.all_gather(own):
            everyone.update(totals)
        samples = int(everyone.pop("samples"))
        return {"samples": samples, **means(everyone, samples)}


def check_classifier(job: Job, state: TrainState) -> None:
    """A label past the last logit would not raise: it would give NaN."""
    if job.model.logits:
        classes = len(job.plan.class_names)
        batch = jax.eval_shape(prepared, job.batches.peek(), state.normalisation)
        shape = jax.eval_shape(
            job.model.logits, state.params, state.model_state, batch["image"]
        ).shape
        if len(shape) != 2 or shape[1] < classes:
            raise UsageError(
                f"the model gives logits of shape {shape}, but the data has {classes} "
                "classes. Give its last layer data.classes outputs."
            )
