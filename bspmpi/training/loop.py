"""The training loop."""

import time
from collections import deque
from dataclasses import dataclass

import jax
import numpy as np

from bspmpi.cluster.memory import return_freed_memory
from bspmpi.cluster.signals import Stop
from bspmpi.errors import JobError
from bspmpi.exchanger.transports.base import Transport
from bspmpi.options import TrainOptions
from bspmpi.text import ranks_text
from bspmpi.training.job import Job
from bspmpi.training.monitor import Monitor
from bspmpi.training.observers import Observers
from bspmpi.training.recorder import Recorder
from bspmpi.training.saving import Saver
from bspmpi.training.state import TrainState
from bspmpi.training.step import REQUESTS, Report, Stepper


@dataclass
class Loop:
    """Each decision hangs on the step or on requests that all ranks have seen, so all agree."""

    job: Job
    options: TrainOptions
    transport: Transport
    stepper: Stepper
    observers: Observers
    recorder: Recorder
    monitor: Monitor
    saver: Saver
    stop: Stop
    state: TrainState
    step: int
    steps: int
    finished: bool = False

    def run(self, owes_validation: bool) -> None:
        """`owes_validation` is whether the run was stopped in the middle of one."""
        per_epoch, options = self.job.sampler.batches, self.options
        self._eval_every = options.eval_every or per_epoch
        self._save_every = options.checkpoint_every or self.steps
        periods = [per_epoch, self._eval_every, self._save_every]
        periods += [options.log_every] * self.observers.listening
        self.finished = self.step == self.steps or self.monitor.reached(self.recorder.validation)
        requests = self._pause({"save"}, overdue=True) if owes_validation else set()
        self._first_step = self.step + 1
        return_freed_memory()  # Compiling leaves hundreds of megabytes behind.
        while not self.finished and "stop" not in requests:
            pause = min(self.steps, *((self.step // n + 1) * n for n in periods))
            requests = self._pause(self._train_until(pause))
        self.saver.finish()

    def _train_until(self, pause: int) -> set[str]:
        """On a GPU a step's report is read once the next step is queued, so the card stays busy."""
        clock, times = self.transport.clock, self.recorder.times
        clock.wait = clock.exchange = load = 0.0
        started = time.perf_counter()
        lag = int(jax.default_backend() != "cpu")
        requests: set[str] = set()
        in_flight: deque[tuple[int, Report]] = deque()
        while self.step < pause and not requests:
            self.step += 1
            self.job.cluster.watchdog.at("training", self.step)
            asked, idle = time.perf_counter(), clock.wait + clock.exchange
            batch = self.job.batches.take()
            load += time.perf_counter() - asked
            own_requests = self.stop.wanted(), self.saver.is_due()
            self.state, report = self.stepper(self.step, self.state, batch, own_requests)
            in_flight.append((self.step, report))
            if self.step == self._first_step:
                return_freed_memory()
            if len(in_flight) > lag:
                requests |= self._settle(*in_flight.popleft())
            times.worked(time.perf_counter() - asked + idle - clock.wait - clock.exchange)
        while in_flight:
            requests |= self._settle(*in_flight.popleft())
        times.spent(time.perf_counter() - started, load, clock.wait, clock.exchange)
        return requests

    def _settle(self, step: int, placed: Report) -> set[str]:
        report = self.transport.fetch(placed)
        self.job.batches.release()
        *requests, faulty = report.shares
        if faulty:
            self.saver.finish()
            raise _not_finite(step, self.job.cluster.all_gather(report.faults.ravel()))
        self.recorder.trained(step, report.sums)
        return {name for name, share in zip(REQUESTS, requests, strict=True) if share > 0}

    def _pause(self, requests: set[str], overdue: bool = False) -> set[str]:
        """Validates, calls back and saves, as this step calls for."""
        step, recorder, observers = self.step, self.recorder, self.observers
        watchdog, results, owed = self.job.cluster.watchdog, None, False
        watchdog.at("its callbacks")
        last = observers.tell(self.state, recorder.new_lines()) or step == self.steps
        if last or overdue or step % self._eval_every == 0:
            watchdog.at("validation")
            observers.draw(self.state, self.saver.folder.grid_path(step))
            if observers.validator:
                # A time limit shorter than start-up would put off an overdue one for ever.
                interrupted = self.stop.signalled if overdue else self.stop.wanted
                results = observers.validate(self.state, interrupted)
                owed = results is None
        if results:
            recorder.validated(step, results)
            watchdog.at("its callbacks")
            last |= observers.tell(self.state, recorder.new_lines()) | self.monitor.reached(results)
        self.finished = last and not owed
        recorder.paused(step, bool(results), self.finished)

        requests = requests | {"stop"} if owed else requests
        due = bool(last or requests or step % self._save_every == 0)
        if self.monitor.improved(step, results or {}, extra=not due) or due:
            watchdog.at("saving")
            recorder.times.log(step)
            progress = recorder.progress() | {"best": self.monitor.best}
            progress |= {"validated": bool(results), "owes_validation": owed}
            self.saver.save(step, progress, self.state, observers.consensus(self.state))
            return_freed_memory()
        return requests


def _not_finite(step: int, faults: list[np.ndarray]) -> JobError:
    """Only the first fault counts: it spreads to every rank with the next exchange."""
    first = int(np.any(faults, axis=0).argmax())
    ranks = [rank for rank, own in enumerate(faults) if own[first]]
    return JobError(
        f"the {('loss', 'gradient')[first % 2]} is not finite (NaN or inf) on {ranks_text(ranks)} "
        f"at step {step}. That update was dropped, and earlier checkpoints stand. Check the data "
        "for NaN, or try a lower --lr or --clip."
    )
