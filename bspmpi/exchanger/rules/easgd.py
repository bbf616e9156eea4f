"""`easgd`: each rank and a centre copy of the weights pull on each other.

The synchronous form of Zhang et al. 2015, "Deep learning with Elastic Averaging SGD".
"""

from dataclasses import dataclass
from typing import Any

import jax
from optax import tree_utils as trees

from bspmpi.exchanger.link import Link
from bspmpi.exchanger.rules.base import LocalRule, common


@dataclass
class ElasticAveraging(LocalRule):
    beta: float = 0.9  # The centre's moving rate. A rank's is beta / ranks.
    sync_every: int = 4

    shared_state = True

    def init(self, params: Any) -> Any:
        return {"centre": params}

    def sync(self, link: Link, params: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        stretch = trees.tree_sub(params, state["centre"])
        centre = trees.tree_add_scale(state["centre"], self.beta, link.mean(stretch))
        return trees.tree_add_scale(params, -self.beta / link.size, stretch), {"centre": centre}

    def consensus(self, link: Link, params: Any, model_state: Any, state: Any) -> tuple[Any, Any]:
        return state["centre"], common(link, model_state)
