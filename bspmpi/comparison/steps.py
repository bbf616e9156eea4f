"""Whole training steps under each strategy: how long they take, and where the loss goes."""

import math
import time
from typing import Any

import jax
import numpy as np

from bspmpi.comparison.exchanges import sharing_key
from bspmpi.comparison.rows import Row
from bspmpi.comparison.timing import interleaved
from bspmpi.exchanger.spec import Strategy
from bspmpi.options import CompareOptions
from bspmpi.training.job import Job
from bspmpi.training.objective import means
from bspmpi.training.schedule import optimizer_for
from bspmpi.training.state import TrainState, completed
from bspmpi.training.step import Stepper, Supersteps
from bspmpi.training.validation import check_classifier

DEFAULT_STEPS = 8


def measure_steps(
    job: Job, options: CompareOptions, start: TrainState, entries: list[tuple[Row, Strategy]]
) -> None:
    steps = options.steps or DEFAULT_STEPS
    # Without --steps these are the first steps of a whole run, and so of its warm-up.
    optimizer, _ = optimizer_for(
        job, options, options.steps or job.default_epochs * job.sampler.batches
    )
    check_classifier(job, start)

    # Timing shares scratch states: one for each strategy would not fit in memory.
    scratch: dict[Any, TrainState] = {}
    steppers, timed, rule_name = [], [], None
    batch = jax.tree.map(np.array, job.batches.peek())
    for row, strategy in entries:
        job.cluster.say(f"training {steps} steps with {row.exchange}")
        key = sharing_key(strategy)
        scratch.pop(key, None)
        if strategy.rule_name != rule_name:
            rule_name, state = strategy.rule_name, completed(start, optimizer, strategy.rule)
            supersteps = Supersteps(job, optimizer, strategy.rule)
        stepper = Stepper(supersteps, strategy.transport, state, batch)
        stepper.compile()
        steppers.append(stepper)
        scratch[key] = _train(job, strategy, stepper, state, steps, row)

        def one_step(stepper: Stepper = stepper, key: Any = key) -> None:
            scratch[key], report = stepper(1, scratch[key], batch)
            jax.block_until_ready((report, scratch[key].step))

        timed.append(one_step)

    job.cluster.say("timing steps")
    samples = interleaved(job.cluster, timed, options.repeats)
    for (row, _), stepper, times in zip(entries, steppers, samples, strict=True):
        # Step 1 has no periodic exchange, unless every step has.
        periodic = (row.exchange_ms or 0) / stepper.period if stepper.period > 1 else 0
        row.step_ms = float(np.median(times)) + periodic
        row.samples_per_s = 1000 * job.batch_size / row.step_ms


def _train(
    job: Job, strategy: Strategy, stepper: Stepper, state: TrainState, steps: int, row: Row
) -> TrainState:
    state = strategy.transport.place(state)
    job.batches.start(range(steps + 1))  # One more, for the next strategy to peek at.
    job.cluster.barrier()
    started = time.perf_counter()
    for step in range(1, steps + 1):
        state, report = stepper(step, state, job.batches.take())
        sums, _ = strategy.transport.fetch(report)
        job.batches.release()
        loss = means(jax.tree.map(float, sums), job.sampler.local_size)["loss"]
        row.loss = loss if math.isfinite(loss) else None
        row.losses.append(row.loss)
        row.seconds.append(time.perf_counter() - started)
    return state
