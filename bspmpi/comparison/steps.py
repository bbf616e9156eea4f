"""Whole training steps under each strategy: how long they take, and where the loss goes."""

import math
import time

import numpy as np

from bspmpi.exchanger.strategy import Strategy
from bspmpi.exchanger.transports.base import Transport
from bspmpi.options import CompareOptions
from bspmpi.reports.comparison import Row
from bspmpi.text import counted
from bspmpi.training.job import Job
from bspmpi.training.metrics import Totals
from bspmpi.training.schedule import Optimization
from bspmpi.training.state import TrainState
from bspmpi.training.step import Stepper, Supersteps

DEFAULT_STEPS = 8
_TIMED_IN_A_ROW = 3


def measure_steps(
    job: Job, options: CompareOptions, start: TrainState, entries: list[tuple[Row, Strategy]]
) -> None:
    steps = options.steps or DEFAULT_STEPS
    # Without --steps these are the first steps of a whole run, and so of its warm-up.
    length = options.steps or job.default_epochs * job.sampler.batches
    optimizers = Optimization(job, options, length).optimizers

    supersteps: dict[str, Supersteps] = {}
    steppers: dict[str, Stepper] = {}

    def train(
        row: Row, strategy: Strategy, count: int, syncs: bool
    ) -> tuple[list[float], list[float]]:
        """Every run starts afresh: a state kept for each strategy would not fit in memory."""
        if strategy.rule_name not in supersteps:
            supersteps[strategy.rule_name] = Supersteps(job, optimizers, strategy.rule)
        functions = supersteps[strategy.rule_name]
        state = functions.completed(start)
        if row.exchange not in steppers:
            job.cluster.say(f"compiling and timing {row.exchange}")
            steppers[row.exchange] = Stepper(
                functions, strategy.transport, state, job.batches.peek()
            )
            steppers[row.exchange].compile()
        return _train(job, strategy.transport, steppers[row.exchange], state, count, syncs)

    rounds = range(-(-options.repeats // _TIMED_IN_A_ROW))
    timed = [
        [train(*entry, 1 + _TIMED_IN_A_ROW, syncs=False)[1][1:] for entry in entries]
        for _ in rounds
    ]
    slowest = np.max(job.cluster.all_gather(timed), axis=0)
    for (row, _), median in zip(entries, np.median(slowest, axis=(0, 2)), strict=True):
        row.step_ms = 1000 * float(median)
        if row.sync_every > 1:  # The timed steps had no periodic exchange.
            row.step_ms += (row.exchange_ms or 0) / row.sync_every
        row.samples_per_s = 1000 * job.batch_size / row.step_ms

    # After the timing, so that no curve has the cost of touching fresh memory.
    for row, strategy in entries:
        job.cluster.say(f"training {counted(steps, 'step')} with {row.exchange}")
        losses, seconds = train(row, strategy, steps, syncs=True)
        row.losses = [loss if math.isfinite(loss) else None for loss in losses]
        row.loss, row.seconds = row.losses[-1], np.cumsum(seconds).tolist()


def _train(
    job: Job, transport: Transport, stepper: Stepper, state: TrainState, count: int, syncs: bool
) -> tuple[list[float], list[float]]:
    """Each step's loss and seconds."""
    state, losses, seconds = transport.place(state), [], []
    job.batches.start(range(count + 1))  # One more, for the next strategy to peek at.
    job.batches.peek()
    job.cluster.barrier()
    for step in range(1, count + 1):
        started = time.perf_counter()
        state, report = stepper(step if syncs else 1, state, job.batches.take())
        sums = transport.fetch(report).sums
        job.batches.release()
        seconds.append(time.perf_counter() - started)
        losses.append(Totals({**sums, "samples": job.sampler.local_size}).drain(job.model)["loss"])
    return losses, seconds
