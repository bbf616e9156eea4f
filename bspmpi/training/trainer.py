"""The training loop."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bspmpi.cluster.memory import return_freed_memory
from bspmpi.cluster.signals import Stop
from bspmpi.errors import JobError
from bspmpi.exchanger.buffers import aligned_bytes
from bspmpi.exchanger.transports.base import Transport
from bspmpi.loaders.loader import Stream, read_ahead
from bspmpi.text import counted, ranks_text
from bspmpi.training.callbacks import Callbacks
from bspmpi.training.checkpoints import Checkpoints
from bspmpi.training.config import RunConfig
from bspmpi.training.delaying import Pipeline, without_exchanges
from bspmpi.training.evaluation import SampleGrids, Validator
from bspmpi.training.logs import Log, TimeSplit
from bspmpi.training.metrics import Monitor
from bspmpi.training.state import TrainState
from bspmpi.training.step import REQUESTS, Report, Step
from bspmpi.training.tally import Stepped, Tally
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
    callbacks: Callbacks
    stop: Stop


class Trainer:
    """Holds the state and steps it. All ranks make the same calls.

    Each decision depends only on the step, or on requests that all ranks have seen, so all agree.
    """

    def __init__(
        self, config: RunConfig, step: Step, transport: Transport, batches: Stream, like: TrainState
    ) -> None:
        """Traces the step at the shapes of `like` and of the next batch."""
        self._cluster, self._config, self._transport = transport.cluster, config, transport
        self._batches, self._functions, like = batches, step, like._replace(pending=())
        requests = np.zeros(len(REQUESTS), np.float32)
        stepped = without_exchanges(like) if step.delayed else like
        self._train = transport.trace(step.train, stepped, batches.peek(), requests, donate=True)
        self._sync = transport.trace(step.sync, like, donate=True) if step.sync else None
        self._pipeline = Pipeline(step.delayed, transport, like) if step.delayed else None
        self._consensus = transport.trace(step.consensus, like)
        self._is_consensus = step.is_consensus(like)
        self._tally = Tally(self._cluster, transport.clock)
        self.times = TimeSplit(self._cluster, transport.clock)
        self.step, self.finished = 0, False

    def compile(self) -> dict[str, list[jax.stages.Compiled]]:
        """The pieces of the step, and of an exchange that is apart from it."""
        programs = {"step": self._train, "exchange": self._sync}
        if self._pipeline:
            programs |= {"exchange": self._pipeline.exchange, "merge": self._pipeline.merge}
        return {name: program.compile() for name, program in programs.items() if program}

    def load(self, state: TrainState, bytes_sent: float = 0) -> None:
        """`state` is in NumPy. Drop it before the first step, so that its memory can be freed."""
        self.step = self._loaded_at = int(state.step)
        self._state, self._is_placed, self._sent = state, False, bytes_sent
        self._agreement: TrainState | None = None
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
        if self._pipeline:
            self._state = self._pipeline.take(self._state)

    def unload(self) -> None:
        del self._state
        if self._pipeline:
            self._pipeline.drop()

    def weights(self) -> TrainState:
        """The ranks' consensus, on this rank's device. Later steps leave it as it is."""
        self._place()
        agreed = self._consensus(self._state) if self._is_consensus else self._agreed()
        weights: TrainState = self._transport.local(agreed)
        return weights

    def _whole_state(self) -> TrainState:
        return self._pipeline.settled(self._state) if self._pipeline else self._state

    def _agreed(self) -> TrainState:
        """The placed consensus, until the next step. The ranks exchange for it only once."""
        if self._is_consensus:
            return self._state.weights_only()
        if not self._agreement:
            self._agreement = self._consensus(self._whole_state()._replace(pending=()))
            self._sent += self._consensus.bytes_sent
        return self._agreement

    def run(self, hooks: Hooks, owes_validation: bool) -> None:
        """`owes_validation` is whether the run was stopped in the middle of one."""
        config, log = self._config, hooks.log
        self._place()
        self.finished = self.step == config.total_steps or hooks.monitor.reached(log.validation)
        stopping = owes_validation and self._pause(hooks, {"save"}, overdue=True)
        return_freed_memory()  # Compiling leaves hundreds of megabytes behind.

        def own_requests() -> Sequence[bool]:
            return hooks.stop.wanted(), hooks.checkpoints.is_due()

        while not (self.finished or stopping):
            requests: set[str] = set()
            skipped, faulty = [], None
            for stepped in self.steps(self._next_pause(hooks), own_requests):
                faulty = faulty or (stepped if stepped.has_fault else None)
                if not faulty:
                    log.trained(stepped)
                requests |= stepped.requests
                if stepped.report.skipped:
                    skipped.append(stepped.step)
            if faulty:
                hooks.checkpoints.finish()
                self._whole_state()  # No exchange is left half done.
                raise self._not_finite(faulty.step, faulty.report)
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
        """Trains up to step `last`, or until soon after a rank's request or fault.

        It yields each step once all ranks have taken it, and by then this rank may be further on.
        """
        self._place()
        functions, pipeline, lag = self._functions, self._pipeline, self._transport.lag
        placed = functools.cache(lambda *flags: self._transport.place(np.array(flags, "f4")))
        unread: deque[Stepped] = deque()
        self._agreement, is_cut_short = None, False

        def heard(needed: int) -> Iterator[Stepped]:
            nonlocal last, is_cut_short
            for stepped in starmap(self._pooled, self._tally.arrived(needed)):
                if (stepped.requests or stepped.has_fault) and not is_cut_short:
                    last, is_cut_short = self._cluster.highest(self.step), True
                yield stepped

        # A rank that has heard a request waits for the others' answers. So before a rank waits for
        # an exchange, it hears all that another can have heard without starting that exchange.
        def before_exchange(step: int) -> Iterator[Stepped]:
            return heard(step - 1 - lag)

        with self.times.stepping(), closing(self._tally):
            while self.step < last:
                self.step += 1
                self._cluster.watchdog.at("training", self.step)
                with self.times.loading():
                    batch = next(self._placed_batches)
                self._state, report, gradients = self._train(
                    self._state, batch, placed(*own_requests())
                )
                self._sent += self._train.bytes_sent
                logged = report.logged
                if self._sync and self.step % functions.every == 0:
                    yield from before_exchange(self.step)
                    self._state, of_sync = self._sync(self._state)
                    self._sent += self._sync.bytes_sent
                    logged = logged | of_sync
                if pipeline and self.step % functions.every == 0:
                    pipeline.start(self._state, gradients)
                    self._sent += pipeline.exchange.bytes_sent
                del gradients
                if pipeline and (started := self.step - pipeline.delay) % functions.every == 0:
                    yield from before_exchange(started)
                    self._state, of_exchange = pipeline.apply(self._state)
                    logged = of_exchange if started > 0 else {}
                if self.step == self._loaded_at + 1:
                    return_freed_memory()

                unread.append(Stepped(self.step, report._replace(logged=logged), self._sent))
                if len(unread) > lag:
                    self._post(unread.popleft())
                yield from heard(self.step if functions.in_lock_step else 0)
            while unread:
                self._post(unread.popleft())
            yield from heard(self.step)

    def _post(self, placed: Stepped) -> None:
        report = self._transport.fetch(placed.report)
        self._batches.release()  # JAX reads a batch in place, so not before the outputs exist.
        self.times.stepped()
        shared: dict[str, Any] = {}
        if not self._functions.in_lock_step:
            shared = {"sums": report.sums, "shares": report.shares, "skipped": report.skipped}
        if placed.step % self._config.steps_an_epoch == 0:
            shared["times"] = self.times.own_rows()
        self._tally.add(placed._replace(report=report), shared)

    def _pooled(self, own: Stepped, totals: dict[str, Any]) -> Stepped:
        times = totals.pop("times", None)
        means = jax.tree.map(lambda total: total / self._cluster.size, totals)
        return own._replace(report=own.report._replace(**means), times=times)

    def _next_pause(self, hooks: Hooks) -> int:
        """The next step after which the ranks have something to do together."""
        config = self._config
        periods = [config.checkpoint_every]
        if hooks.validator or hooks.grids:
            periods.append(config.eval_every or config.steps_an_epoch)
        if hooks.callbacks.exist:
            periods += [config.log_every, config.steps_an_epoch]
        return min([config.total_steps, *((self.step // n + 1) * n for n in periods if n)])

    def _pause(self, hooks: Hooks, requests: set[str], overdue: bool = False) -> bool:
        """Calls back, validates and saves, as this step calls for. True if the run is to stop."""
        step, config, log, monitor = self.step, self._config, hooks.log, hooks.monitor
        sent_before = self._sent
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
        if last or periodic:
            self._agreed()
        # What only an interruption sends is not counted, so a resumed run logs the same lines.
        sent = sent_before if overdue else self._sent
        due = bool(last or requests or owed or periodic)
        if monitor.improved(step, results or {}, extra=not due) or due:
            self._cluster.watchdog.at("saving")
            progress = log.progress(step) | {"best": monitor.best, "bytes_sent": sent}
            progress |= {"validated": bool(results), "owes_validation": owed}
            hooks.checkpoints.save(step, progress, self._whole_state(), self._agreed())
            return_freed_memory()
        self._sent = sent
        return owed or "stop" in requests

    def _call_back(self, hooks: Hooks) -> bool:
        """Gives the callbacks the new lines of metrics. True if one asks to finish."""
        self._cluster.watchdog.at("its callbacks")
        lines, transport = hooks.log.new_lines(), self._transport
        if not (hooks.callbacks.exist and lines):
            return False
        if (self._consensus.exchanges or self._pipeline) and not self._agreement:
            return hooks.callbacks.call_on_demand(lines, lambda: _for_callback(self.weights()))
        # A view costs nothing, and a step does not overwrite an array while one is kept.
        kept = transport.fetch(self._agreed()) if transport.platform == "cpu" else self.weights()
        copied = functools.cache(lambda: _for_callback(jax.tree.map(jnp.array, kept)))
        return hooks.callbacks.call(lines, copied)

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


def _for_callback(weights: TrainState) -> tuple[Any, Any]:
    return weights.params, bits_as_keys(weights.model_state)
