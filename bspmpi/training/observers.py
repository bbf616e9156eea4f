"""All that looks at the weights between steps: validation, sample grids and callbacks."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bspmpi.exchanger.link import Link
from bspmpi.exchanger.rules import Rule
from bspmpi.exchanger.strategy import Strategy
from bspmpi.training.grids import Grids
from bspmpi.training.job import Job
from bspmpi.training.results import Callback, Progress
from bspmpi.training.state import TrainState
from bspmpi.training.validation import Validator
from bspmpi.trees import bits_as_keys


class Observers:
    """They see the consensus of the ranks' weights. All ranks make the same calls."""

    def __init__(
        self, job: Job, strategy: Strategy, state: TrainState, callbacks: Sequence[Callback]
    ) -> None:
        self._cluster, self._transport, self._callbacks = job.cluster, strategy.transport, callbacks
        self.consensus = self._transport.trace(functools.partial(_consensus, strategy.rule), state)
        # A script may give them to rank 0 only.
        self.listening = self._cluster.any(bool(callbacks))
        self._grids = Grids(job, state) if job.model.sample else None
        self.validator = job.val_batches and Validator(
            job.model, self._transport, job.val_batches, job.val_sampler, state
        )

    def weights(self, state: TrainState) -> TrainState:
        return self._transport.local(self.consensus(state))  # type: ignore[no-any-return]

    def validate(self, state: TrainState, interrupted: Callable[[], bool]) -> Any:
        assert self.validator
        return self.validator(self.consensus(state), interrupted)

    def draw(self, state: TrainState, path: Path) -> None:
        if grids := self._grids:
            weights = self.weights(state)
            self._cluster.from_first(lambda: grids.draw(weights, path))

    def tell(self, state: TrainState, lines: list[dict[str, Any]]) -> bool:
        """Whether a callback asks to finish."""
        if not (self.listening and lines):
            return False
        weights, rank = bits_as_keys(self.weights(state)), self._cluster.rank
        answers = [
            callback(Progress(x["split"], x["step"], x, weights.params, weights.model_state, rank))
            for x in lines
            for callback in self._callbacks
        ]
        # Only a real True counts: a lambda may hand back what `file.write` returned.
        return self._cluster.any(any(_is_true(answer) for answer in answers))


def _is_true(answer: Any) -> bool:
    return answer is True or (getattr(answer, "dtype", None) == np.bool_ and bool(answer))


def _consensus(rule: Rule, link: Link, state: TrainState) -> TrainState:
    params, model_state = rule.consensus(link, state.params, state.model_state, state.rule)
    return state._replace(params=params, model_state=model_state, optimizer=None, rule=None)
