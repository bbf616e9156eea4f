"""The length of a run, and its learning rate at each step."""

import weakref
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from bspmpi.errors import UsageError
from bspmpi.options import JobOptions, flag
from bspmpi.training.job import Job


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up to `peak`, then half a cosine down to zero."""

    peak: float
    warmup_steps: int
    steps: int

    def __call__(self, done: Any, xp: Any = jnp) -> Any:
        """The rate of the update that follows `done` others."""
        rising = (done + 1) / max(self.warmup_steps, 1)
        progress = (done - self.warmup_steps) / max(self.steps - self.warmup_steps, 1)
        falling = (1 + xp.cos(np.pi * progress)) / 2
        return self.peak * xp.where(done < self.warmup_steps, rising, falling)

    def rate_of(self, step: int) -> float:
        return float(self(step - 1, np))


def optimizer_for(
    job: Job, options: JobOptions, steps: int
) -> tuple[optax.GradientTransformation, Schedule | None]:
    """The schedule is None where the model's optimizer brings its own rate."""
    optimizer, recipe = job.model.optimizer, job.model.recipe
    peak, warmup = options.lr, options.warmup_steps
    if peak is None:
        peak = recipe.lr * job.batch_size / (recipe.lr_batch_size or job.batch_size)
    if warmup is None:
        warmup = min(round(recipe.warmup_epochs * job.sampler.batches), steps // 5)
    if callable(optimizer):
        schedule = Schedule(peak, warmup, steps)
        kept, optimizer = weakref.ref(schedule), optimizer(schedule)
        del schedule
        if kept():  # A function that dropped the schedule cannot be following it.
            return optimizer, kept()
    for name in ("lr", "warmup_steps"):
        if getattr(options, name) is not None:
            raise UsageError(
                f"{flag(name)} would have no effect, since the model's optimizer has its own "
                "rate. Leave it out, or write optimizer=lambda schedule: optax.sgd(schedule)."
            )
    return optimizer, None
