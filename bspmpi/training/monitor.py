"""The validation metric that picks the best checkpoint, and that `--stop-at` watches."""

import math
from collections.abc import Mapping
from typing import Any

from bspmpi.errors import UsageError, did_you_mean
from bspmpi.model import Model
from bspmpi.options import TrainOptions

_DIRECTIONS = {"loss": "min", "accuracy": "max", "top5": "max"}


class Monitor:
    def __init__(
        self, options: TrainOptions, model: Model, metrics: list[str], best: dict[str, Any] | None
    ) -> None:
        """`metrics` is empty where there is no validation. `best` is a resumed run's."""
        self._target, self.name, self._sign = options.stop_at, "", 1
        asked = "--monitor" if options.monitor else "--stop-at" * (self._target is not None)
        # Rival objectives have no loss whose least value is the best.
        usual = "accuracy" if "accuracy" in metrics else None if model.objectives else "loss"
        text = options.monitor or model.recipe.monitor or usual
        if asked and not metrics:
            raise UsageError(f"{asked} needs validation data. Pass --val-data, or leave it out.")
        if asked and not text:
            raise UsageError(f"--stop-at needs --monitor, with one of {', '.join(metrics)}.")
        if text and metrics:
            self.name, direction = _parsed(text, metrics)
            self._sign = 1 if direction == "max" else -1
        if best and (best["metric"], best["sign"]) != (self.name, self._sign):
            was = f"{best['metric']}:{'max' if best['sign'] > 0 else 'min'}"
            raise UsageError(f"the run's best checkpoint was picked by --monitor {was}. Keep that.")
        self.best = best

    def __str__(self) -> str:
        target = "" if self._target is None else f", until it reaches {self._target:g}"
        return f"the {'highest' if self._sign > 0 else 'lowest'} validation {self.name}{target}"

    def improved(self, step: int, results: Mapping[str, float], extra: bool) -> bool:
        """`extra` is whether nothing else calls for a checkpoint at this step."""
        value = results.get(self.name, math.nan)
        if not math.isfinite(value):
            return False
        if self.best and self._sign * value <= self._sign * self.best["value"]:
            return False
        self.best = {"metric": self.name, "sign": self._sign, "value": value}
        self.best |= {"step": step, "extra": extra}
        return True

    def reached(self, results: Mapping[str, float]) -> bool:
        value = results.get(self.name, math.nan)
        return self._target is not None and self._sign * value >= self._sign * self._target


def _parsed(text: str, metrics: list[str]) -> tuple[str, str]:
    name, _, direction = text.rpartition(":")
    if direction not in ("min", "max"):
        name, direction = text, _DIRECTIONS.get(text.rpartition("/")[2], "")
    if name not in metrics:
        raise UsageError(
            f"--monitor is {text}, but the model's metrics are {', '.join(metrics)}."
            f"{did_you_mean(name, metrics)} Write it as METRIC:min or METRIC:max."
        )
    if not direction:
        raise UsageError(f"say which way is better: --monitor {name}:min or {name}:max.")
    return name, direction
