"""`cdd`: the mean gradient, every step, as if one process had the global batch."""

from typing import Any

from bspmpi.exchanger.link import Link
from bspmpi.exchanger.rules.base import Rule


class MeanGradients(Rule):
    shared_state = True

    def gradients(self, link: Link, grads: Any, state: Any) -> tuple[Any, Any]:
        return link.mean(grads), state
