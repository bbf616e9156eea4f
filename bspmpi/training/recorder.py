"""Turns steps into lines: of metrics.jsonl, and of plain text that suits terminals and logs."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from bspmpi.text import duration, speed
from bspmpi.training.job import Job
from bspmpi.training.metrics import Totals
from bspmpi.training.schedule import Schedule
from bspmpi.training.time_split import TimeSplit

_FEWEST_SECONDS_BETWEEN_PRINTS = 2
_MOST_SECONDS_BETWEEN_PRINTS = 30


class Recorder:
    def __init__(
        self,
        job: Job,
        steps: int,
        log_every: int,
        schedule: Schedule | None,
        times: TimeSplit,
        write: Callable[[dict[str, Any]], None],
        started: float,
        progress: Mapping[str, Any],
    ) -> None:
        self._job, self._steps, self._log_every = job, steps, log_every
        self._schedule, self.times, self._write = schedule, times, write
        self._started = started - progress.get("seconds", 0.0)
        self._line, self._epoch = Totals(progress.get("line")), Totals(progress.get("epoch"))
        self._shown = Totals()
        self.validation: dict[str, float] = progress.get("validation", {})
        self._epoch_samples = 0
        self._began = self._shown_at = -math.inf
        self._steps_timed = 0
        self._lines: list[dict[str, Any]] = []

    def progress(self) -> dict[str, Any]:
        """What a resumed run needs in order to write the same lines."""
        return {
            "seconds": time.perf_counter() - self._started,
            "line": self._line.plain(),
            "epoch": self._epoch.plain(),
            "validation": self.validation,
        }

    def ends_epoch(self, step: int) -> bool:
        return step % self._job.sampler.batches == 0 or step == self._steps

    def trained(self, step: int, means: Mapping[str, Any]) -> None:
        """`means` are over the ranks, of each one's sums."""
        sums = {name: mean.astype(float) * self._job.cluster.size for name, mean in means.items()}
        for window in (self._line, self._epoch, self._shown):
            window.add({**sums, "samples": self._job.batch_size})
        self._steps_timed += 1
        self._epoch_samples += self._job.batch_size
        logs = step % self._log_every == 0 or self.ends_epoch(step)
        if logs:
            self._log_training(step)
        patience = _FEWEST_SECONDS_BETWEEN_PRINTS if logs else _MOST_SECONDS_BETWEEN_PRINTS
        due = time.perf_counter() - self._shown_at > patience and not self.ends_epoch(step)
        if self._began == -math.inf:  # The first step is far slower than the rest: it is not timed.
            self._job.cluster.say(
                f"{self._step_label(step)}  {_numbers(self._shown.drain(self._job.model))}"
            )
            self._began = self._shown_at = time.perf_counter()
            self._steps_timed = 0
        elif due:
            self._show_progress(step)

    def validated(self, step: int, results: dict[str, float]) -> None:
        self.validation = results
        self._log("val", step, results)

    def new_lines(self) -> list[dict[str, Any]]:
        lines, self._lines = self._lines, []
        return lines

    def paused(self, step: int, validated: bool, finished: bool) -> None:
        """All ranks call this, after the step's validation."""
        if finished and self._line.sums:
            self._log_training(step)
        val = f"val {_numbers(self.validation)}" if validated else ""
        if not (self.ends_epoch(step) and self._epoch.sums):
            if val:
                self._job.cluster.say(f"{self._step_label(step)}  {val}")
            return
        parts = (
            f"epoch {self._epoch_of(step)}/{self._epoch_of(self._steps)}",
            _numbers(self._epoch.drain(self._job.model)),
            val,
            *self.times.end_epoch(step, self._epoch_samples),
            self._time_left(step),
        )
        self._epoch_samples = 0
        self._job.cluster.say(" | ".join(filter(None, parts)))

    def _show_progress(self, step: int) -> None:
        now, recent = time.perf_counter(), self._shown.drain(self._job.model)
        pace = speed(recent["samples"] / (now - self._shown_at))
        self._shown_at = now
        self._job.cluster.say(
            f"{self._step_label(step)}  {_numbers(recent)}  {pace}  {self._time_left(step)}"
        )

    def _time_left(self, step: int) -> str:
        if not self._steps_timed or step == self._steps:
            return ""
        pace = (time.perf_counter() - self._began) / self._steps_timed
        return f"{duration(pace * (self._steps - step))} left"

    def _step_label(self, step: int) -> str:
        return f"  step {step:{len(str(self._steps))}}/{self._steps}"

    def _log_training(self, step: int) -> None:
        rate = {"lr": self._schedule.rate_of(step)} if self._schedule else {}
        self._log("train", step, {**self._line.drain(self._job.model), **rate})

    def _log(self, split: str, step: int, values: Mapping[str, float]) -> None:
        seconds = round(time.perf_counter() - self._started, 3)
        finite = {name: x if math.isfinite(x) else None for name, x in values.items()}
        when = {"split": split, "step": step, "epoch": self._epoch_of(step), "seconds": seconds}
        self._write({**when, **finite})
        self._lines.append({**when, **values})

    def _epoch_of(self, step: int) -> int:
        return (step - 1) // self._job.sampler.batches + 1


def _numbers(values: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:#.4g}" for name, value in values.items() if name != "samples")
