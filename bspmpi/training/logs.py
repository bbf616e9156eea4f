"""What a run says as it goes: its banner, its lines of metrics, and where its time went."""

import math
import shlex
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from bspmpi.cluster.devices import claim_devices
from bspmpi.cluster.ranks import Cluster
from bspmpi.compiler.rewriting import Target
from bspmpi.errors import printable
from bspmpi.exchanger.transports.base import Clock
from bspmpi.loaders.data import Data
from bspmpi.model import Model
from bspmpi.options import TrainOptions
from bspmpi.storage import records
from bspmpi.storage.checkpoint import Header
from bspmpi.storage.run_folder import RunFolder
from bspmpi.text import counted, duration, size, speed
from bspmpi.training.config import RunConfig
from bspmpi.training.metrics import Monitor, Totals
from bspmpi.training.optimizers import SCHEDULES, make_schedule
from bspmpi.training.tally import Stepped

_FEWEST_SECONDS_BETWEEN_PRINTS, _MOST_SECONDS_BETWEEN_PRINTS = 2, 30
_FEWEST_STEPS_COMPARED, _MOST_STEPS_COMPARED = 3, 200
_SLOW_RATIO, _SLOW_SECONDS = 1.3, 0.003


def device_facts(cluster: Cluster, config: RunConfig) -> dict[str, str]:
    devices = claim_devices(cluster)
    facts = {"ranks": f"{cluster.size} on {counted(len(cluster.node_sizes), 'node')}; {devices}"}
    if devices.gpus:
        facts["ranks"] += f", {counted(config.loaders or devices.loaders, 'loader')} a rank"
    if devices.core_advice:
        facts["cores"] = devices.core_advice
    return facts


def job_facts(config: RunConfig, data: Data, params: Any, target: Target) -> dict[str, str]:
    """The banner's lines on the model and the data, which `compare` shows too."""
    facts, leaves = {}, jax.tree.leaves(params)
    settings = "".join(f" {name}={value}" for name, value in config.set.items())
    facts["model"] = (
        f"{config.model_name}{settings}: {counted(sum(x.size for x in leaves), 'weight')} in "
        f"{counted(len(leaves), 'tensor')}, {size(sum(x.nbytes for x in leaves))}"
    )
    own = f"{config.micro_batch_size} a rank"
    if config.accumulate > 1:
        own = f"{config.accumulate} x {own}"
    if config.sampler().local_size * config.ranks != config.batch_size:
        own += ", some of them padding"
    if arithmetic := "; ".join(_arithmetic(target)):
        facts["compute"] = arithmetic
    return facts | data.facts() | {"batch": f"{config.batch_size} ({own}); {data.spec.summary()}"}


def run_facts(
    config: RunConfig, monitor: Monitor, unfit_for_picking: str | None, saved: Header | None
) -> dict[str, str]:
    facts = {
        "length": f"{counted(config.total_steps, 'step')}, {config.steps_an_epoch:,} an epoch",
        "recipe": "; ".join(_recipe(config)),
    }
    if saved and (changes := config.changes[len(saved.config.changes) :]):
        facts["changed"] = "; ".join(map(_change_text, changes))
    if saved and saved.config.total_steps != config.total_steps:
        facts["note"] = _change_of_length(saved, config)
    facts["exchange"] = config.strategy
    if config.shard_optimizer:
        facts["exchange"] += ", with the optimizer sharded"
    if config.sync_every:
        facts["exchange"] += f", every {counted(config.sync_every, 'step')}"
    if monitor.name:
        facts["best"] = str(monitor)
    elif unfit_for_picking:
        facts["best"] = f"none, since validation is on {unfit_for_picking}. --monitor picks one"
    return facts


def _arithmetic(target: Target) -> Iterator[str]:
    if target.bfloat16:
        yield "products and convolutions in bfloat16"
    if target.bfloat16 and not target.multiplies_bfloat16:
        yield "this CPU has no bf16 instructions, so that gains nothing"
    if not target.fast_forms:
        yield "no fast forms"


def _recipe(config: RunConfig) -> Iterator[str]:
    if config.optimizer:
        yield f"{config.optimizer}, weight decay {config.weight_decay:g}"
    else:
        yield "the model's own optimizer"
    if config.schedule:
        warmup = counted(config.warmup_steps or 0, "step")
        later = SCHEDULES[config.schedule]
        yield f"learning rate {config.lr:.4g} after {warmup} of warm-up, then {later}"
    else:
        yield "its own learning rate"
    if config.clip:
        yield f"gradients clipped to a norm of {config.clip:g}"
    if config.label_smoothing:
        yield f"labels smoothed by {config.label_smoothing:g}"
    if config.sync_bn:
        yield "batch norm over all ranks"


def _change_text(change: Mapping[str, Any]) -> str:
    before, after = (change.get(side, "none") for side in ("before", "after"))
    return f"{TrainOptions.label(change['option'])} from {before} to {after}"


def _change_of_length(saved: Header, config: RunConfig) -> str:
    before = saved.config.total_steps
    effect = "the optimizer's own learning rate schedule, if it has one, is not stretched"
    if config.schedule:
        old = float(make_schedule(saved.config)(min(saved.step, before - 1)))
        effect = (
            "the schedule keeps its warm-up and is fitted to the new length, so the learning rate "
            f"goes on at {float(make_schedule(config)(saved.step)):.4g}, not {old:.4g}"
        )
    return f"the run was {counted(before, 'step')} long; {effect}"


class TimeSplit:
    """Where each rank's stepping time goes, for times.jsonl and for the epoch line."""

    def __init__(self, cluster: Cluster, clock: Clock) -> None:
        self._cluster, self._clock = cluster, clock
        self._parts = records.TIME_PARTS[:4] if clock.splits else ("load", records.UNSPLIT)
        self._unlogged, self._epoch = np.zeros((2, len(self._parts)))
        self._work: deque[float] = deque(maxlen=_MOST_STEPS_COMPARED)
        self._usual_work = np.zeros(1)
        self._load = self._lapped = 0.0
        self.unlogged_steps = 0

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self._clock.wait = self._clock.exchange = 0.0
        self._lapped = time.perf_counter()
        yield
        self._lap()

    @contextmanager
    def loading(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._load += time.perf_counter() - started

    def stepped(self) -> None:
        self._work.append(self._lap())
        self.unlogged_steps += 1

    def _lap(self) -> float:
        """The rank's own work since the last lap: the time, less waiting and exchanging."""
        clock, now = self._clock, time.perf_counter()
        whole, shared = now - self._lapped, (clock.wait, clock.exchange)
        apart = shared if clock.splits else ()
        self._unlogged += (self._load, whole - self._load - sum(apart), *apart)
        self._lapped, clock.wait, clock.exchange, self._load = now, 0.0, 0.0, 0.0
        return whole - sum(shared)

    def own_rows(self) -> NDArray[np.float64]:
        """Since the last call. The ranks' rows are apart, so their sum has them all."""
        # The median, so that a single hiccup names nobody.
        work = np.median(self._work) if len(self._work) >= _FEWEST_STEPS_COMPARED else 0
        rows = np.zeros((self._cluster.size, len(self._parts) + 1))
        rows[self._cluster.rank] = np.append(self._unlogged, work)
        self._unlogged[:], self.unlogged_steps = 0, 0
        return rows

    def line(self, step: int, rows: NDArray[np.float64]) -> records.Line:
        seconds, self._usual_work = rows[:, :-1], rows[:, -1]
        self._epoch += seconds.mean(0)
        parts = dict(zip(self._parts, seconds.round(6).T.tolist(), strict=True))
        return {"step": step, "hosts": self._cluster.hosts, **parts}

    def end_epoch(self, samples: int) -> tuple[str, str]:
        """The epoch's pace, and a word on any slow rank."""
        if not (total := self._epoch.sum()):  # Its steps were all in an earlier launch.
            return "", ""
        shares = zip(self._parts, self._epoch / total, strict=True)
        split = ", ".join(f"{name} {share:.0%}" for name, share in shares)
        self._epoch[:] = 0
        return f"{speed(samples / total)}  {duration(total)}: {split}", self._slow_rank()

    def _slow_rank(self) -> str:
        work = self._usual_work
        rank = int(work.argmax())
        usual = np.median(np.delete(work, rank)) if len(work) > 1 else work[rank]
        if work[rank] < max(_SLOW_RATIO * usual, usual + _SLOW_SECONDS):
            return ""
        return (
            f"rank {rank} on {self._cluster.hosts[rank]} is slow: {1000 * work[rank]:,.0f} ms a "
            f"step, against {1000 * usual:,.0f}"
        )


class Log:
    """Turns steps into lines: of metrics.jsonl, and of plain text that suits terminals and logs."""

    def __init__(
        self,
        cluster: Cluster,
        header: Header,
        model: Model,
        times: TimeSplit,
        folder: RunFolder,
        started: float,
    ) -> None:
        self._cluster, self._config, self._model = cluster, header.config, model
        self._times, self._folder, self._launched = times, folder, started
        progress = header.progress
        self._started = started - progress.get("seconds", 0.0)
        self._line, self._epoch = Totals(progress.get("line")), Totals(progress.get("epoch"))
        self._shown = Totals()
        self.validation: dict[str, float] = progress.get("validation", {})
        self._epoch_samples = self._steps_timed = 0
        self._began = self._shown_at = -math.inf
        self._lr = progress.get("lr")
        self._bytes_sent = progress.get("bytes_by_last_step", 0.0)
        self._by_rule: dict[str, tuple[float, int]] = progress.get("by_rule", {})  # sums and counts
        self._lines: list[dict[str, Any]] = []

    def progress(self, step: int) -> dict[str, Any]:
        """What a resumed run needs in order to write the same lines. All ranks call this."""
        self._log_times(step)
        return {
            "seconds": time.perf_counter() - self._started,
            "line": self._line.plain(),
            "epoch": self._epoch.plain(),
            "bytes_by_last_step": self._bytes_sent,
            "by_rule": dict(self._by_rule),
            "validation": self.validation,
            "lr": None if self._lr is None else float(self._lr),
        }

    def trained(self, stepped: Stepped) -> None:
        config, step, report = self._config, stepped.step, stepped.report
        self._end_epoch(step - 1)  # if the ranks did not pause there
        if stepped.times is not None:
            self._folder.log_times(self._times.line(step, stepped.times))
        self._bytes_sent = stepped.bytes_sent
        for name, value in report.logged.items():
            total, count = self._by_rule.get(name, (0.0, 0))
            self._by_rule[name] = total + float(value), count + 1
        sums = {name: mean.astype(float) * config.ranks for name, mean in report.sums.items()}
        for window in (self._line, self._epoch, self._shown):
            window.add({**sums, "samples": config.batch_size})
        self._lr = report.lr if config.schedule else None
        self._steps_timed += 1
        self._epoch_samples += config.batch_size
        logs = step % config.log_every == 0 or self._ends_epoch(step)
        if logs:
            self._log_training(step)
        patience = _FEWEST_SECONDS_BETWEEN_PRINTS if logs else _MOST_SECONDS_BETWEEN_PRINTS
        if self._began == -math.inf:  # The first step is far slower than the rest: it is not timed.
            self._cluster.say(f"{self._label(step)}  {_numbers(self._shown.drain(self._model))}")
            self._began = self._shown_at = time.perf_counter()
            self._steps_timed = 0
        elif time.perf_counter() - self._shown_at > patience and not self._ends_epoch(step):
            now, recent = time.perf_counter(), self._shown.drain(self._model)
            pace, self._shown_at = speed(recent["samples"] / (now - self._shown_at)), now
            left = self._time_left(step)
            self._cluster.say(f"{self._label(step)}  {_numbers(recent)}  {pace}  {left}")

    def validated(self, step: int, results: dict[str, float]) -> None:
        self.validation = results
        self._log("val", step, results)
        if not math.isfinite(results["loss"]):
            self._cluster.say(
                f"note: the validation loss at step {step} is not finite, so this validation picks "
                "no checkpoint and reaches no target. Look for NaN in the validation data, or for "
                "a weight of 0 on every example."
            )

    def new_lines(self) -> list[dict[str, Any]]:
        lines, self._lines = self._lines, []
        return lines

    def paused(self, step: int, validated: bool, finished: bool) -> None:
        """All ranks call this, after the step's validation."""
        if finished and self._line.sums:
            self._log_training(step)
        val = f"val {_numbers(self.validation)}" if validated else ""
        if self._ends_epoch(step):
            self._log_times(step)
        if not self._end_epoch(step, val) and val:
            self._cluster.say(f"{self._label(step)}  {val}")

    def _end_epoch(self, step: int, val: str = "") -> bool:
        """Prints the epoch's line, if one ends at that step and has not had it."""
        if not (self._ends_epoch(step) and self._epoch.sums):
            return False
        parts = (
            f"epoch {self._epoch_of(step)}/{self._epoch_of(self._config.total_steps)}",
            _numbers(self._epoch.drain(self._model)),
            val,
            *self._times.end_epoch(self._epoch_samples),
            self._time_left(step),
        )
        self._epoch_samples = 0
        self._cluster.say(" | ".join(filter(None, parts)))
        return True

    def sign_off(self, step: int, finished: bool, monitor: Monitor) -> None:
        say, folder = self._cluster.say, self._folder
        path = folder.checkpoint_path(step)
        if not finished:
            how = "Call fit again with resume=True and the same out."
            if isinstance(self._config.model, str):
                command = f"python -m bspmpi.train --resume --out {shlex.quote(str(folder.path))}"
                how = f"To go on: mpirun -n {self._cluster.size} {command}"
            say(f"stopped at step {step}, and saved {path}. {how}")
            return
        if monitor.reached(self.validation):
            say(f"reached --stop-at {self._config.stop_at:g} at step {step}")
        if (best := monitor.best) and best["step"] != step:
            metric, its_path = printable(best["metric"]), folder.checkpoint_path(best["step"])
            say(f"best {metric} {best['value']:#.4g}: {its_path}")
        say(f"done in {duration(time.perf_counter() - self._launched)}: {path}")

    def _ends_epoch(self, step: int) -> bool:
        return step % self._config.steps_an_epoch == 0 or step == self._config.total_steps

    def _epoch_of(self, step: int) -> int:
        return (step - 1) // self._config.steps_an_epoch + 1

    def _time_left(self, step: int) -> str:
        steps_left = self._config.total_steps - step
        if not (self._steps_timed and steps_left):
            return ""
        return (
            f"{duration((time.perf_counter() - self._began) / self._steps_timed * steps_left)} left"
        )

    def _label(self, step: int) -> str:
        total = str(self._config.total_steps)
        return f"  step {step:{len(total)}}/{total}"

    def _log_times(self, step: int) -> None:
        if self._times.unlogged_steps:
            (rows,) = self._cluster.total({"times": self._times.own_rows()}).values()
            self._folder.log_times(self._times.line(step, rows))

    def _log_training(self, step: int) -> None:
        values = self._line.drain(self._model)
        if self._lr is not None:
            values["lr"] = float(f"{float(self._lr):.7g}")  # The digits that float32 has.
        values |= {name: total / count for name, (total, count) in sorted(self._by_rule.items())}
        self._by_rule = {}
        self._log("train", step, values | {records.BYTES_SENT: round(self._bytes_sent)})

    def _log(self, split: str, step: int, values: Mapping[str, float]) -> None:
        seconds = round(time.perf_counter() - self._started, 3)
        finite = {name: x if math.isfinite(x) else None for name, x in values.items()}
        when = {"split": split, "step": step, "epoch": self._epoch_of(step), "seconds": seconds}
        self._folder.log({**when, **finite})
        self._lines.append({**when, **values})


def _numbers(values: Mapping[str, float]) -> str:
    return "  ".join(
        f"{printable(name)} {x:#.4g}" for name, x in values.items() if name != "samples"
    )
