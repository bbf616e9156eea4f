"""`gosgd`: each rank mixes its weights with those of one random peer.

Blot et al. 2016, "Gossip training for deep learning". In lock step every rank sends to one peer
and hears from one, so the paper's mixing weights stay equal and the mix is a plain mean.
"""

from typing import Any

import jax
from optax import tree_utils as trees

from bspmpi.exchanger.link import Link
from bspmpi.exchanger.rules.base import LocalRule


class Gossip(LocalRule):
    sync_every = 1
    shared_state = True
    peer_to_peer = True

    def sync(self, link: Link, params: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        theirs = link.permute(params, offset=jax.random.randint(key, (), 1, link.size))
        # A rank gives up just what its peer receives, so rounding cannot move the ranks' mean.
        gap = trees.tree_sub(theirs, link.as_sent(params))
        return trees.tree_add_scale(params, 0.5, gap), state
