"""`diloco`: the mean change of the weights is the gradient of an outer Nesterov optimizer.

Douillard et al. 2023, "DiLoCo: Distributed Low-Communication Training of Language Models".
"""

from dataclasses import dataclass
from typing import Any

import jax
import optax
from optax import tree_utils as trees

from bspmpi.exchanger.link import Link
from bspmpi.exchanger.rules.base import LocalRule


@dataclass
class DiLoCo(LocalRule):
    outer_lr: float = 0.7
    outer_momentum: float = 0.9

    shared_state = True

    def init(self, params: Any) -> Any:
        return {"anchor": params, "outer": self._outer().init(params)}

    def sync(self, link: Link, params: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        outer_gradient = link.mean(trees.tree_sub(state["anchor"], params))
        updates, outer = self._outer().update(outer_gradient, state["outer"])
        anchor = optax.apply_updates(state["anchor"], updates)
        return anchor, {"anchor": anchor, "outer": outer}

    def _outer(self) -> optax.GradientTransformation:
        return optax.sgd(self.outer_lr, self.outer_momentum, nesterov=True)
