"""Metrics on the host: sums over many steps and ranks, and the figures that they come to."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bspmpi.errors import UsageError
from bspmpi.model import Model
from bspmpi.storage.records import WHEN

WEIGHT = "weight"
_RESERVED = ("loss", "lr", *WHEN)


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
        sums, self.sums = self.sums, {}
        samples = int(sums.pop("samples"))
        means = {}
        for name, total in sums.items():
            part = name[: name.find("/") + 1] if model.objectives else ""
            if name != part + WEIGHT and not total.ndim:
                means[name] = float(total / (sums.get(part + WEIGHT, samples) or 1))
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
