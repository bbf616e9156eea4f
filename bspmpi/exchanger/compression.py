"""Rules that send a small part of each gradient, and add what they left out to the next one."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bspmpi.exchanger.link import Link, sum_type
from bspmpi.exchanger.rules import Rule, mean_at_wire_width, require
from bspmpi.trees import named_leaves

_MOST_FUSED = 8


@dataclass
class PowerSGD(Rule):
    """`powersgd`: a gradient matrix crosses as two thin factors, found by power iteration.

    Vogels et al. 2019, "PowerSGD: Practical Low-Rank Gradient Compression for Distributed
    Optimization".
    """

    rank: int = 4

    def __post_init__(self) -> None:
        require(self.rank >= 1, "rank", "at least 1")

    def init(self, params: Any) -> Any:
        state = {}
        for number, (name, leaf) in enumerate(named_leaves({"params": params}).items()):
            rows, columns = _squarest(leaf.shape)
            if 2 * self.rank * (rows + columns) <= leaf.size and not jnp.iscomplexobj(leaf):
                state[name] = {
                    "error": jnp.zeros((rows, columns), sum_type(leaf.dtype)),
                    "q": _first_factor(number, (columns, self.rank)),
                }
        return state

    def gradients(self, link: Link, grads: Any, state: Any) -> tuple[Any, Any]:
        """`ps` and `own_qs` are transposed, which is the faster layout for those products."""
        leaves = named_leaves({"params": grads})
        means = mean_at_wire_width(link, {k: x for k, x in leaves.items() if k not in state})
        owed = {k: x["error"] + leaves[k].reshape(x["error"].shape) for k, x in state.items()}
        ps = _orthonormal(link.mean({k: x @ state[k]["q"] for k, x in owed.items()}))
        own_qs = link.as_sent({k: ps[k] @ x for k, x in owed.items()})

        new = {}
        for name, q in link.mean(own_qs).items():
            means[name] = _outer(ps[name], q).reshape(leaves[name].shape).astype(leaves[name].dtype)
            # The next iteration starts from Q, which would never leave zero, as in a new ResNet.
            start = jnp.where(q.any(1), q.T, state[name]["q"])
            largest = jnp.abs(start).max(0)
            new[name] = {"error": owed[name] - _outer(ps[name], own_qs[name]), "q": start / largest}
        return jax.tree.unflatten(jax.tree.structure(grads), [means[k] for k in leaves]), new


def _squarest(shape: tuple[int, ...]) -> tuple[int, int]:
    """As a matrix. A kernel's channels may come first or last."""
    splits = [(math.prod(shape[:n]), math.prod(shape[n:])) for n in range(len(shape) + 1)]
    return min(splits, key=sum)


def _first_factor(seed: int, shape: tuple[int, int]) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _outer(p: jax.Array, q: jax.Array) -> Any:
    """As a sum, XLA fuses it into the update, and never stores the matrix."""
    if len(p) > _MOST_FUSED:
        return p.T @ q
    return sum(column[:, None] * row for column, row in zip(p, q, strict=True))


def _orthonormal(factors: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """An orthonormal basis of each factor's columns, as rows. Those of one shape share a call."""
    groups, found = defaultdict(list), dict[str, jax.Array]()
    for name, factor in factors.items():
        groups[factor.shape, factor.dtype].append(name)
    for names in groups.values():
        bases, _ = jnp.linalg.qr(jnp.stack([factors[name] for name in names]))
        found |= zip(names, bases.mT, strict=True)
    return found


@dataclass
class TopK(Rule):
    """`topk`: of each gradient, only the largest values cross, with their places.

    Stich et al. 2018, "Sparsified SGD with Memory".
    """

    fraction: float = 0.01

    def __post_init__(self) -> None:
        require(0 < self.fraction <= 1, "fraction", "above 0 and at most 1")

    def init(self, params: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, sum_type(leaf.dtype)), params)

    def gradients(self, link: Link, grads: Any, state: Any) -> tuple[Any, Any]:
        def exchange(grad: jax.Array, error: jax.Array) -> tuple[jax.Array, jax.Array]:
            owed = (grad + error).ravel()
            count = min(max(1, int(self.fraction * owed.size)), owed.size)
            _, places = jax.lax.top_k(jnp.abs(owed), count)
            values = link.as_sent(owed[places])
            total = jnp.zeros_like(owed)
            for theirs, where in zip(*link.all_gather((values, places)), strict=True):
                total = total.at[where].add(theirs / link.size)  # in turn, so that the bits repeat
            mean = total.reshape(grad.shape).astype(grad.dtype)
            return mean, owed.at[places].add(-values).reshape(grad.shape)

        pairs = jax.tree.map(exchange, grads, state)
        return jax.tree.transpose(jax.tree.structure(grads), None, pairs)  # type: ignore[no-any-return]
