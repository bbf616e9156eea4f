"""What a rule is: pure functions, traced into the step, with explicit state."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from bspmpi.exchanger.link import Link


class Rule(ABC):
    """Turns each rank's gradients into one gradient, so that all ranks keep the same weights."""

    shared_state: ClassVar[bool] = False
    """Whether the rule's state is the same on all ranks, so that one copy of it is saved."""
    peer_to_peer: ClassVar[bool] = False

    def init(self, params: Any) -> Any:
        """The rule's state, which is saved with each checkpoint."""
        return {}

    @abstractmethod
    def gradients(self, link: Link, grads: Any, state: Any) -> tuple[Any, Any]:
        """The gradients to apply, and the new state."""

    def model_state(self, link: Link, state: Any) -> Any:
        """The model's own state, such as batch statistics, as it stands after a step."""
        return common(link, state)

    def consensus(self, link: Link, params: Any, model_state: Any, state: Any) -> tuple[Any, Any]:
        """The weights and model state that stand for all ranks, in validation and checkpoints."""
        return params, model_state

    def own_parts(self) -> tuple[str, ...]:
        """The parts of the training state that differ from rank to rank."""
        return () if self.shared_state else ("rule",)


class LocalRule(Rule):
    """Lets each rank follow its own gradients, and exchanges weights every `sync_every` steps."""

    sync_every: int = 8

    @abstractmethod
    def sync(self, link: Link, params: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        """The new weights and state. `key` is new each time, and the same on all ranks."""

    def gradients(self, link: Link, grads: Any, state: Any) -> tuple[Any, Any]:
        return grads, state

    def model_state(self, link: Link, state: Any) -> Any:
        return state

    def consensus(self, link: Link, params: Any, model_state: Any, state: Any) -> tuple[Any, Any]:
        return common(link, params), common(link, model_state)

    def own_parts(self) -> tuple[str, ...]:
        return ("params", "model_state", "optimizer", *super().own_parts())


def common(link: Link, tree: Any) -> Any:
    """The same on all ranks: the mean of floats, and rank 0's counters and other integers."""

    def averaged(leaf: jax.Array) -> Any:
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        # As bytes they are exact in a mean, which unlike a gather does not grow with the ranks.
        return jnp.where(link.rank == 0, leaf.ravel().view(jnp.uint8), 0) * jnp.float32(link.size)

    def restored(leaf: jax.Array, mean: jax.Array) -> jax.Array:
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            return mean
        return mean.round().astype(jnp.uint8).view(leaf.dtype).reshape(leaf.shape)

    return jax.tree.map(restored, tree, link.mean(jax.tree.map(averaged, tree), exact=True))
