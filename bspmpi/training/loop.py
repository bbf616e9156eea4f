"""The training loop."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from bspmpi.errors import JobError
from bspmpi.exchanger.transports.base import Clock, Transport
from bspmpi.options import TrainOptions
from bspmpi.training.job import Job
from bspmpi.training.recorder import Recorder
from bspmpi.training.state import TrainState
from bspmpi.training.step import REQUESTS, Stepper
from bspmpi.training.validation import Validator

_SECONDS_BETWEEN_CHECKPOINTS = 300


@dataclass
class Loop:
    """Each decision hangs on the step or on requests that all ranks have seen, so all agree."""

    job: Job
    options: TrainOptions
    transport: Transport
    stepper: Stepper
    validator: Validator
    recorder: Recorder
    save: Callable[[int, TrainState], None]
    state: TrainState
    step: int
    steps: int

    def run(self, signals: set[int]) -> None:
        per_epoch = self.job.sampler.batches
        eval_every = self.options.eval_every or per_epoch
        save_every = self.options.checkpoint_every or self.steps
        timed = self.options.checkpoint_every is None
        saved_at, requests = time.monotonic(), set[str]()

        def own_requests() -> tuple[bool, bool]:
            overdue = time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
            return bool(signals), timed and overdue

        while self.step < self.steps and "stop" not in requests:
            pauses = [(self.step // n + 1) * n for n in (per_epoch, eval_every, save_every)]
            requests = self._train_until(min(*pauses, self.steps), own_requests)
            last = self.step == self.steps
            validates = bool(self.job.val_batches) and (last or self.step % eval_every == 0)
            if validates:
                self.recorder.validated(self.step, self.validator(self.state))
            self.recorder.show_summary(self.step, validates)
            if last or requests or self.step % save_every == 0:
                self.save(self.step, self.state)
                saved_at = time.monotonic()

    def _train_until(self, pause: int, own_requests: Callable[[], tuple[bool, bool]]) -> set[str]:
        """On a GPU a step's report is read once the next step is queued, so the card stays busy."""
        clock = self.transport.clock or Clock()
        clock.wait = clock.exchange = load = 0.0
        started = time.perf_counter()
        lag = int(jax.default_backend() != "cpu")
        requests: set[str] = set()
        in_flight: deque[tuple[int, Any]] = deque()
        while self.step < pause and not requests:
            asked = time.perf_counter()
            batch = self.job.batches.take()
            load += time.perf_counter() - asked
            self.step += 1
            self.state, report = self.stepper(self.step, self.state, batch, own_requests())
            in_flight.append((self.step, report))
            if len(in_flight) > lag:
                requests |= self._settle(*in_flight.popleft())
        while in_flight:
            requests |= self._settle(*in_flight.popleft())
        self.recorder.spent(time.perf_counter() - started, load, clock.wait, clock.exchange)
        return requests

    def _settle(self, step: int, report: Any) -> set[str]:
        sums, requests = self.transport.fetch(report)
        self.job.batches.release()
        if not math.isfinite(sums["loss"]):
            raise JobError(
                f"the loss is {sums['loss']} at step {step}, so the run stops with its earlier "
                "checkpoints. Try a lower rate, and check the data for NaN."
            )
        ranks = self.job.cluster.size
        self.recorder.trained(step, {name: float(mean) * ranks for name, mean in sums.items()})
        return {name for name, share in zip(REQUESTS, requests, strict=True) if share > 0}
