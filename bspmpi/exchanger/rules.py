"""Rules say what the ranks exchange, and when: pure functions with explicit state."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from optax import tree_utils as trees

from bspmpi.errors import UsageError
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
        """The model's own state, such as batch statistics, as it stands after a step.

        Here and in `consensus`, a leaf that cannot differ between the ranks is None.
        """
        return common(link, state)

    def consensus(self, link: Link, params: Any, model_state: Any, state: Any) -> tuple[Any, Any]:
        """The weights and model state that stand for all ranks, in validation and checkpoints."""
        return params, model_state

    @property
    def meets_at_every_step(self) -> bool:
        return True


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

    @property
    def meets_at_every_step(self) -> bool:
        """Only if a subclass exchanges gradients or model state as well."""
        kind = type(self)
        return (kind.gradients, kind.model_state) != (LocalRule.gradients, LocalRule.model_state)


def mean_at_wire_width(link: Link, tree: Any) -> Any:
    """Short floats too are summed in one round, which can overlap the backward pass."""
    return link.mean(tree, exact=link.wire_bits == 32)


def require(holds: bool, setting: str, bounds: str) -> None:
    if not holds:
        raise UsageError(f"the exchange's {setting} must be {bounds}.")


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


class MeanGradients(Rule):
    """`cdd`: the mean gradient, every step, as if one process had the global batch."""

    shared_state = True

    def gradients(self, link: Link, grads: Any, state: Any) -> tuple[Any, Any]:
        return mean_at_wire_width(link, grads), state


class Averaging(LocalRule):
    """`avg`: local SGD. Every `sync_every` steps, each rank takes the mean of the weights."""

    shared_state = True

    def init(self, params: Any) -> Any:
        return {"anchor": params}

    def sync(self, link: Link, params: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        # Changes cross, not weights: a bfloat16 wire would round small updates away.
        change = link.mean(trees.tree_sub(params, state["anchor"]))
        mean = trees.tree_add(state["anchor"], change)
        return mean, {"anchor": mean}


@dataclass
class DiLoCo(LocalRule):
    """`diloco`: the mean change of the weights is the gradient of an outer Nesterov optimizer.

    Douillard et al. 2023, "DiLoCo: Distributed Low-Communication Training of Language Models".
    """

    outer_lr: float = 0.7
    outer_momentum: float = 0.9

    shared_state = True

    def __post_init__(self) -> None:
        require(0 < self.outer_lr < math.inf, "outer_lr", "above 0")
        require(0 <= self.outer_momentum < 1, "outer_momentum", "at least 0 and below 1")

    def init(self, params: Any) -> Any:
        return {"anchor": params, "outer": self._outer().init(params)}

    def sync(self, link: Link, params: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        outer_gradient = link.mean(trees.tree_sub(state["anchor"], params))
        updates, outer = self._outer().update(outer_gradient, state["outer"])
        anchor = optax.apply_updates(state["anchor"], updates)
        return anchor, {"anchor": anchor, "outer": outer}

    def _outer(self) -> optax.GradientTransformation:
        return optax.sgd(self.outer_lr, self.outer_momentum, nesterov=True)


@dataclass
class ElasticAveraging(LocalRule):
    """`easgd`: each rank and a centre copy of the weights pull on each other.

    The synchronous form of Zhang et al. 2015, "Deep learning with Elastic Averaging SGD".
    """

    beta: float = 0.9  # The centre's moving rate. A rank's is beta / ranks.
    sync_every: int = 4

    shared_state = True

    def __post_init__(self) -> None:
        require(0 < self.beta < 2, "beta", "above 0 and below 2")

    def init(self, params: Any) -> Any:
        return {"centre": params}

    def sync(self, link: Link, params: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        stretch = trees.tree_sub(params, state["centre"])
        centre = trees.tree_add_scale(state["centre"], self.beta, link.mean(stretch))
        return trees.tree_add_scale(params, -self.beta / link.size, stretch), {"centre": centre}

    def consensus(self, link: Link, params: Any, model_state: Any, state: Any) -> tuple[Any, Any]:
        return state["centre"], common(link, model_state)


class Gossip(LocalRule):
    """`gosgd`: each rank mixes its weights with those of one random peer.

    Blot et al. 2016, "Gossip training for deep learning". In lock step every rank sends to one peer
    and hears from one, so the paper's mixing weights stay equal and the mix is a plain mean.
    """

    sync_every = 1
    shared_state = True
    peer_to_peer = True

    def sync(self, link: Link, params: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        theirs = link.permute(params, offset=jax.random.randint(key, (), 1, link.size))
        # A rank gives up just what its peer receives, so rounding cannot move the ranks' mean.
        gap = trees.tree_sub(theirs, link.as_sent(params))
        return trees.tree_add_scale(params, 0.5, gap), state
