"""The training loop."""

import functools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from bspmpi.cluster.memory import return_freed_memory
from bspmpi.cluster.signals import Stop
from bspmpi.errors import JobError
from bspmpi.exchanger.buffers import aligned_bytes
from bspmpi.exchanger.transports.base import Transport
from bspmpi.loaders.loader import Stream, read_ahead
from bspmpi.text import counted, ranks_text
from bspmpi.training.checkpoints import Checkpoints
from bspmpi.training.config import RunConfig
from bspmpi.training.evaluation import SampleGrids, Validator
from bspmpi.training.fit import Callback, Progress
from bspmpi.training.logs import Log, TimeSplit
from bspmpi.training.metrics import Monitor
from bspmpi.training.state import TrainState
from bspmpi.training.step import REQUESTS, Report, Step
from bspmpi.trees import bits_as_keys

_LARGE_BYTES = 16 << 20


@dataclass(frozen=True)
class Hooks:
    """What a run does between steps."""

    log: Log
    validator: Validator | None
    grids: SampleGrids | None
    monitor: Monitor
    checkpoints: Checkpoints
    callbacks: Sequence[Callback]
    stop: Stop


class Stepped(NamedTuple):
    step: int
    report: Report  # in NumPy
    requests: set[str]  # that any rank made


class Trainer:
    """Holds the state and steps it. All ranks make the same calls.

    Each decision depends only on the step, or on requests that all ranks have seen, so all agree.
    """

    def __init__(
        self, config: RunConfig, step: Step, transport: Transport, batches: Stream, like: TrainState
    ) -> None:
        """Traces the step at the shapes of `like` and of the next batch."""
        self._cluster, self._config, self._transport = transport.cluster, config, transport
        self._batches, self._sync_every = batches, step.sync_every
        requests = np.zeros(len(REQUESTS), np.float32)
        self._train = transport.trace(step.train, like, batches.peek(), requests, donate=True)
        self._sync = transport.trace(step.sync, like, donate=True) if step.sync else None
        self._consensus = transport.trace(step.consensus, like)
        self._is_consensus = step.is_consensus(like)
        self.times = TimeSplit(self._cluster, transport.clock)
        self.step, self.finished = 0, False

    def compile(self) -> dict[str, list[jax.stages.Compiled]]:
        """The pieces of the step, and of a local rule's exchange."""
        programs = {"step": self._train, "exchange": self._sync}
        return {name: program.compile() for name, program in programs.items() if program}

    def load(self, state: TrainState) -> None:
        """`state` is in NumPy. Drop it before the first step, so that its memory can be freed."""
        self.step = self._loaded_at = int(state.step)
        self._state, self._is_placed = state, False
        # A copy to a GPU waits for all that was queued before it, so it goes ahead of the step.
        transport = self._transport
        self._placed_batches = read_ahead(map(transport.place, self._batches), transport.lag)

    def _place(self) -> None:
        """Moves the state into memory that the step can update in place, an array at a time."""
        if self._is_placed:
            return
        leaves, structure = jax.tree.flatten(self._state)
        del self._state
        for index in range(len(leaves)):
            is_large = leaves[index].nbytes > _LARGE_BYTES
            for move in (_unaligned, self._transport.place, _on_device):
                leaves[index] = jax.block_until_ready(move(leaves[index]))
                if is_large:
                    return_freed_memory()
        self._state, self._is_placed = jax.tree.unflatten(structure, leaves), True

    def unload(self) -> None:
        del self._state

    def weights(self) -> TrainState:
        """The ranks' consensus, on this rank's device."""
        weights: TrainState = self._transport.local(self._consensus(self._state))
        return weights

    def _agreed(self) -> TrainState:
        """The placed consensus, until the next step. Unlike `weights`, it need not be a copy."""
        if self._is_consensus:
            return self._state._replace(optimizer=None, rule=None)
        agreed: TrainState = self._consensus(self._state)
        return agreed

    def run(self, hooks: Hooks, owes_validation: bool) -> None:
        """`owes_validation` is whether the run was stopped in the middle of one."""
        config, log = self._config, hooks.log
        self._place()
        # A script may give its callbacks to rank 0 only.
        self._has_callbacks = self._cluster.any(bool(hooks.callbacks))
        self.finished = self.step == config.total_steps or hooks.monitor.reached(log.validation)
        stopping = owes_validation and self._pause(hooks, {"save"}, overdue=True)
        return_freed_memory()  # Compiling leaves hundreds of megabytes behind.

        def own_requests() -> Sequence[bool]:
            return hooks.stop.wanted(), hooks.checkpoints.is_due()

        while not (self.finished or stopping):
            requests: set[str] = set()
            skipped = []
            for step, report, asked in self.steps(self._next_pause(), own_requests):
                if report.shares[-1]:
                    hooks.checkpoints.finish()
                    raise self._not_finite(step, report)
                log.trained(step, report)
                requests |= asked
                if report.skipped:
                    skipped.append(step)
            if skipped:
                self._cluster.say(
                    f"note: the optimizer skipped {counted(len(skipped), 'step')} whose loss or "
                    f"gradient was not finite, most recently step {skipped[-1]}."
                )
            stopping = self._pause(hooks, requests)
        hooks.checkpoints.finish()

    def steps(
        self, last: int, own_requests: Callable[[], Sequence[bool]] = lambda: (False, False)
    ) -> Iterator[Stepped]:
        """Trains up to step `last`, or until a rank makes a request."""
        self._place()
        lag = self._transport.lag
        placed = functools.cache(lambda *flags: self._transport.place(np.array(flags, "f4")))
        in_flight: deque[tuple[int, Report]] = deque()
        with self.times.stepping():
            while self.step < last:
                self.step += 1
                self._cluster.watchdog.at("training", self.step)
                started = time.perf_counter()
                batch = next(self._placed_batches)
                self.times.loaded(time.perf_counter() - started)
                self._state, report = self._train(self._state, batch, placed(*own_requests()))
                if self._sync and self.step % self._sync_every == 0:
                    self._state = self._sync(self._state)
                if self.step == self._loaded_at + 1:
                    return_freed_memory()

                in_flight.append((self.step, report))
                stepped = self._settle(*in_flight.popleft()) if len(in_flight) > lag else None
                self.times.stepped(time.perf_counter() - started)
                if stepped:
                    yield stepped
                    if stepped.requests:
                        break
            while in_flight:
                yield self._settle(*in_flight.popleft())

    def _settle(self, step: int, placed: Report) -> Stepped:
        report = self._transport.fetch(placed)
        self._batches.release()  # JAX reads a batch in place, so not before the outputs exist.
        shares = zip(REQUESTS, report.shares, strict=False)
        return Stepped(step, report, {name for name, share in shares if share > 0})

    def _next_pause(self) -> int:
        config = self._config
        periods = [config.steps_an_epoch, config.eval_every, config.checkpoint_every]
        if self._has_callbacks:
            periods.append(config.log_every)
        return min(config.total_steps, *((self.step // n + 1) * n for n in periods if n))

    def _pause(self, hooks: Hooks, requests: set[str], overdue: bool = False) -> bool:
        """Calls back, validates and saves, as this step calls for. True if the run is to stop."""
        step, config, log, monitor = self.step, self._config, hooks.log, hooks.monitor
        last = self._call_back(hooks) or step == config.total_steps
        results, owed = None, False
        if last or overdue or step % (config.eval_every or config.steps_an_epoch) == 0:
            self._cluster.watchdog.at("validation")
            if hooks.grids:
                path = hooks.checkpoints.folder.grid_path(step)
                self._cluster.from_first(functools.partial(hooks.grids.draw, self.weights(), path))
            if hooks.validator:
                # A time limit shorter than start-up would put off an overdue one for ever.
                interrupted = hooks.stop.signalled if overdue else hooks.stop.wanted
                results = hooks.validator(self._agreed(), interrupted)
                owed = results is None
        if results:
            log.validated(step, results)
            last |= self._call_back(hooks) or monitor.reached(results)
        self.finished = last and not owed
        log.paused(step, bool(results), self.finished)

        periodic = config.checkpoint_every and step % config.checkpoint_every == 0
        due = bool(last or requests or owed or periodic)
        if monitor.improved(step, results or {}, extra=not due) or due:
            self._cluster.watchdog.at("saving")
            progress = log.progress(step) | {"best": monitor.best}
            progress |= {"validated": bool(results), "owes_validation": owed}
            hooks.checkpoints.save(step, progress, self._state, self._agreed())
            return_freed_memory()
        return owed or "stop" in requests

    def _call_back(self, hooks: Hooks) -> bool:
        """Gives the callbacks the new lines of metrics. True if one asks to finish."""
        self._cluster.watchdog.at("its callbacks")
        lines = hooks.log.new_lines()
        if not (self._has_callbacks and lines):
            return False
        weights, rank = bits_as_keys(self.weights()), self._cluster.rank
        answers = [
            callback(Progress(x["split"], x["step"], x, weights.params, weights.model_state, rank))
            for x in lines
            for callback in hooks.callbacks
        ]
        return self._cluster.any(any(map(_is_true, answers)))

    def _not_finite(self, step: int, report: Report) -> JobError:
        """Only the first fault counts: it spreads to every rank with the next exchange."""
        faults = self._cluster.all_gather(report.faults.ravel())
        first = int(np.any(faults, axis=0).argmax())
        ranks = [rank for rank, own in enumerate(faults) if own[first]]
        what = "gradient" if first % 2 else "loss"
        cure = "--clip" if self._config.lr is None else "a lower --lr, or --clip"
        return JobError(
            f"the {what} is not finite (NaN or inf) on {ranks_text(ranks)} at step {step}. That "
            "update was dropped, and earlier checkpoints stand. Check the data for NaN, or "
            f"--resume with {cure}."
        )


def _unaligned(array: Any) -> Any:
    """JAX borrows aligned memory, and a step then has to make a second copy of the whole state."""
    copy = aligned_bytes(array.nbytes + 8)[8:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _on_device(placed: Any) -> jax.Array:
    return placed if isinstance(placed, jax.Array) else jax.device_put(placed)


def _is_true(answer: Any) -> bool:
    """Only a real True counts: a lambda may hand back what `file.write` returned."""
    return answer is True or (getattr(answer, "dtype", None) == np.bool_ and bool(answer))
