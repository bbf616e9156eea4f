"""A run's learning rate at each step, and the optimizers that follow it."""

import weakref
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from bspmpi.errors import UsageError
from bspmpi.model import Objective, Recipe
from bspmpi.options import JobOptions
from bspmpi.settings import chosen, flag
from bspmpi.text import counted
from bspmpi.training.job import Job
from bspmpi.training.optimizers import OPTIMIZERS

_DROPS = (30 / 90, 60 / 90, 80 / 90)  # Goyal et al. 2017's epochs, as shares of the run
_SHAPES = {
    "cosine": "cosine decay",
    "step": "a tenth as much at 1/3, 2/3 and 8/9 of the run",
    "constant": "constant",
}


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up to `peak`, and then the shape."""

    peak: float
    warmup_steps: int
    steps: int
    shape: str
    repeats: int = 1  # updates a step

    def __call__(self, updates: Any, xp: Any = jnp) -> Any:
        """The rate of the update that follows so many others."""
        done = updates // self.repeats if self.repeats > 1 else updates
        later: Any = 1.0
        if self.shape == "cosine":
            progress = (done - self.warmup_steps) / max(self.steps - self.warmup_steps, 1)
            later = (1 + xp.cos(np.pi * progress)) / 2
        elif self.shape == "step":
            for share in _DROPS:
                later *= xp.where(done < round(share * self.steps), 1, 0.1)
        rising = (done + 1) / max(self.warmup_steps, 1)
        return self.peak * xp.where(done < self.warmup_steps, rising, later)

    def __str__(self) -> str:
        warmup = counted(self.warmup_steps, "step")
        return f"rate {self.peak:.4g} after {warmup} of warm-up, then {_SHAPES[self.shape]}"

    def rate_of(self, step: int) -> float:
        return float(self((step - 1) * self.repeats, np))


class Optimization:
    """An optimizer for each objective, and the options that took effect."""

    def __init__(self, job: Job, options: JobOptions, steps: int) -> None:
        recipe = job.model.recipe
        self._name = options.optimizer or chosen("optimizer", recipe.optimizer, OPTIMIZERS)
        self._usual = OPTIMIZERS[self._name]
        if self._name != recipe.optimizer:  # Its rate and decay were tuned for another.
            recipe = Recipe(warmup_epochs=recipe.warmup_epochs, schedule=recipe.schedule)
        self._decay = _first(options.weight_decay, recipe.weight_decay, self._usual.weight_decay)
        peak = self._usual.lr(job.batch_size)
        if recipe.lr is not None or recipe.lr_batch_size != Recipe.lr_batch_size:
            meant_for = recipe.lr_batch_size or job.batch_size
            peak = _first(recipe.lr, self._usual.lr(256)) * job.batch_size / meant_for
        warmup = min(round(recipe.warmup_epochs * job.sampler.batches), steps // 5)
        shape = options.schedule or chosen("schedule", recipe.schedule, _SHAPES)
        self._plan = _first(options.lr, peak), _first(options.warmup_steps, warmup), steps, shape

        self.schedule: Schedule | None = None  # None where every optimizer has its own rate
        self.resolved: dict[str, Any] = {}
        self.optimizers = [self._made(objective) for objective in job.model.all_objectives]
        for name in ("optimizer", "weight_decay", "lr", "warmup_steps", "schedule"):
            if getattr(options, name) is not None and name not in self.resolved:
                cause = "optimizer has its own rate"
                cure = "write optimizer=lambda schedule: optax.sgd(schedule)"
                if name in ("optimizer", "weight_decay"):
                    cause, cure = "optimizer is its own", "give the model none"
                raise UsageError(
                    f"{flag(name)} would have no effect, since the model's {cause}. "
                    f"Leave it out, or {cure}."
                )

    def __str__(self) -> str:
        which = "the model's own optimizer"
        if "optimizer" in self.resolved:
            which = f"{self._name}, weight decay {self._decay:g}"
        return f"{which}; {self.schedule or 'its own rate'}"

    def _made(self, objective: Objective) -> optax.GradientTransformation:
        optimizer, schedule = objective.optimizer, Schedule(*self._plan, objective.repeats)
        kept = weakref.ref(schedule)
        if optimizer is None:
            optimizer = self._usual.make(schedule, self._decay)
            self.resolved.update(optimizer=self._name, weight_decay=self._decay)
        elif callable(optimizer):
            optimizer = optimizer(schedule)
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise UsageError(
                f"the model's optimizer is a {type(optimizer).__name__}, not an Optax "
                "transformation or a function from the schedule to one."
            )
        del schedule
        if used := kept():  # A function that dropped the schedule cannot be following it.
            self.schedule = used
            self.resolved.update(lr=used.peak, warmup_steps=used.warmup_steps, schedule=used.shape)
        return optimizer


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)
