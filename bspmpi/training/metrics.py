"""From a model's values for each example to sums, to means, and to the best checkpoint."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bspmpi.errors import UsageError, did_you_mean
from bspmpi.model import Batch, Metrics, Model, Objective
from bspmpi.options import TrainOptions, flag
from bspmpi.storage.records import BYTES_SENT, WHEN

WEIGHT = "weight"
_RESERVED = ("loss", "lr", BYTES_SENT, *WHEN)
_DIRECTIONS = {"loss": "min", "accuracy": "max", "top5": "max"}


def per_example(
    objective: Objective, params: Any, state: Any, batch: Batch, key: jax.Array, train: bool
) -> tuple[Any, Metrics]:
    match objective.loss(params, state, batch, key, train):
        case (losses, (new_state, {**metrics})):
            pass
        case _:
            raise UsageError("the model's loss must return (losses, (state, metrics dict)).")
    check_names(metrics)
    values = {name: jnp.asarray(value) for name, value in {"loss": losses, **metrics}.items()}
    count = len(next(iter(batch.values())))
    for name, value in values.items():
        if (value.shape if name in ("loss", WEIGHT) else value.shape[:1]) != (count,):
            kind = "is a scalar" if not value.ndim else f"has shape {value.shape}"
            raise UsageError(
                f"the model's {name} {kind}, but must have one value for each example, "
                f"({count},). Reduce over the other axes only."
            )
    if not jnp.issubdtype(values["loss"].dtype, jnp.floating):
        raise UsageError(f"the model's loss is {values['loss'].dtype}, which has no gradient.")
    return new_state, values


def sums_of(values: Metrics, real: Any = True) -> Metrics:
    """Each value's weighted sum over the real examples; under `weight`, the weights' own."""
    values = {k: v.astype(jnp.promote_types(v.dtype, jnp.float32)) for k, v in values.items()}
    # Transposed, so that what an example has one of broadcasts over a metric's other axes.
    values = {name: value.T for name, value in values.items()}
    if (weight := values.get(WEIGHT)) is not None:
        weight = jax.lax.stop_gradient(weight)
        real &= weight != 0
        values = {k: v if k == WEIGHT else v * weight for k, v in values.items()}
    return {name: jnp.where(real, value, 0).sum(-1).T for name, value in values.items()}


def under_part(objective: Objective, metrics: Metrics) -> Metrics:
    prefix = f"{objective.part}/" if objective.part else ""
    return {prefix + name: value for name, value in metrics.items()}


def check_names(names: Iterable[str]) -> None:
    if clash := [name for name in names if name in _RESERVED]:
        raise UsageError(f"metrics.jsonl has a field {clash[0]!r} of its own. Rename that metric.")


def check_summarised(model: Model, sums: Mapping[str, Any]) -> None:
    for name, value in sums.items():
        if value.ndim and not model.summarise:
            raise UsageError(
                f"the model's {name} has shape {value.shape} for each example, but must have one "
                "value for each. Reduce it, or give the Model a summarise function."
            )


class Totals:
    """Sums in float64, with the count of their `samples`."""

    def __init__(self, sums: Mapping[str, Any] | None = None) -> None:
        self.sums = {name: np.array(value, np.float64) for name, value in (sums or {}).items()}

    def add(self, sums: Mapping[str, Any]) -> None:
        if not self.sums:
            self.sums = Totals(sums).sums
            return
        # A metric that a checkpoint's sums lack would cover only some of the samples.
        self.sums = {name: old + sums[name] for name, old in self.sums.items() if name in sums}

    def plain(self) -> dict[str, Any]:
        return {name: value.tolist() for name, value in self.sums.items()}

    def drain(self, model: Model) -> dict[str, Any]:
        """The means so far. It then starts again."""
        sums, self.sums = self.sums, {}
        samples = int(sums.pop("samples"))
        means = {}
        for name, total in sums.items():
            part = name[: name.find("/") + 1] if model.objectives else ""
            if name != part + WEIGHT and not total.ndim:
                weight = sums.get(part + WEIGHT, samples)
                means[name] = float(total / weight) if weight else math.nan
        loss = sum(means[f"{x.part}/loss"] for x in model.objectives) + means.pop("loss", 0.0)
        return {"samples": samples, "loss": loss, **means, **_summary(model, sums)}


def _summary(model: Model, sums: dict[str, Any]) -> dict[str, float]:
    if not model.summarise:
        return {}
    with np.errstate(divide="ignore", invalid="ignore"):
        summary = model.summarise(dict(sums))
    if not isinstance(summary, Mapping) or any(np.ndim(value) for value in summary.values()):
        raise UsageError("the model's summarise must return a dict of single numbers.")
    check_names(summary)
    return {name: float(value) for name, value in summary.items()}


class Monitor:
    """The validation metric that picks the best checkpoint, and that `--stop-at` watches."""

    def __init__(
        self,
        options: TrainOptions,
        model: Model,
        metrics: list[str],
        picks_unasked: bool,
        best: dict[str, Any] | None,
    ) -> None:
        """`metrics` is empty where there is no validation. `best` is a resumed run's."""
        self._target, self.name, self._sign, self.best = options.stop_at, "", 1, best
        asked = [flag(name) for name in ("monitor", "stop_at") if name in options.given]
        if asked and not metrics:
            raise UsageError(f"{asked[0]} needs validation data. Pass --val-data, or leave it out.")
        text = options.monitor or model.recipe.monitor or _usual_metric(model, metrics)
        if asked and not text:
            raise UsageError(f"--stop-at needs --monitor, with one of {', '.join(metrics)}.")
        if text and metrics and (asked or picks_unasked or best):
            self.name, direction = _name_and_direction(text, metrics)
            self._sign = 1 if direction == "max" else -1
        if best and (best["metric"], best["sign"]) != (self.name, self._sign):
            was = f"{best['metric']}:{'max' if best['sign'] > 0 else 'min'}"
            raise UsageError(f"the run's best checkpoint was picked by --monitor {was}. Keep that.")
        if model.labels and self.name in ("accuracy", "top5") and (self._target or 0) > 1:
            raise UsageError(
                f"--stop-at is {self._target:g}, but {self.name} runs from 0 to 1. Give it as a "
                "fraction, such as 0.95."
            )

    def __str__(self) -> str:
        target = "" if self._target is None else f", until it reaches {self._target:g}"
        return f"the {'highest' if self._sign > 0 else 'lowest'} validation {self.name}{target}"

    def improved(self, step: int, results: Mapping[str, float], extra: bool) -> bool:
        """`extra` is whether nothing else calls for a checkpoint at this step."""
        value = self._value(results)
        if value is None or (self.best and self._sign * value <= self._sign * self.best["value"]):
            return False
        self.best = {"metric": self.name, "sign": self._sign, "value": value}
        self.best |= {"step": step, "extra": extra}
        return True

    def reached(self, results: Mapping[str, float]) -> bool:
        value = self._value(results)
        if value is None or self._target is None:
            return False
        return self._sign * value >= self._sign * self._target

    def _value(self, results: Mapping[str, float]) -> float | None:
        """Where the loss is not finite, the other metrics are not to be trusted either."""
        value = results.get(self.name, math.nan)
        return value if math.isfinite(value) and math.isfinite(results["loss"]) else None


def _usual_metric(model: Model, metrics: list[str]) -> str | None:
    if "accuracy" in metrics:
        return "accuracy"
    return None if model.objectives else "loss"  # Rival objectives have no loss that is best low.


def _name_and_direction(text: str, metrics: list[str]) -> tuple[str, str]:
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
