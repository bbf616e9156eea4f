"""`avg`: local SGD. Every `sync_every` steps, each rank takes the mean of the weights."""

from typing import Any

import jax
from optax import tree_utils as trees

from bspmpi.exchanger.link import Link
from bspmpi.exchanger.rules.base import LocalRule


class Averaging(LocalRule):
    shared_state = True

    def init(self, params: Any) -> Any:
        return {"anchor": params}

    def sync(self, link: Link, params: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        # Changes cross, not weights: a bfloat16 wire would round small updates away.
        change = link.mean(trees.tree_sub(params, state["anchor"]))
        mean = trees.tree_add(state["anchor"], change)
        return mean, {"anchor": mean}
