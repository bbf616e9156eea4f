"""Top-k sparsification with error feedback (Stich et al. 2018), as a plug-in rule.

mpirun -n 4 python -m bspmpi.train resnet50 --exchange examples/topk.py:TopK
"""

import jax
import jax.numpy as jnp

import bspmpi


class TopK(bspmpi.Rule):
    fraction = 0.01

    def init(self, params):
        return jax.tree.map(jnp.zeros_like, params)  # What this rank has not yet sent.

    def gradients(self, link, grads, state):
        def exchange(grad, unsent):
            owed = (grad + unsent).ravel()
            _, places = jax.lax.top_k(jnp.abs(owed), max(1, int(self.fraction * owed.size)))
            values = link.as_sent(owed[places])
            total = jnp.zeros_like(owed)
            for theirs, where in zip(*link.all_gather((values, places)), strict=True):
                total = total.at[where].add(theirs)  # Rank by rank, so the bits are repeatable.
            unsent = owed.at[places].add(-values)
            return (total / link.size).reshape(grad.shape), unsent.reshape(grad.shape)

        pairs = jax.tree.map(exchange, grads, state)
        return jax.tree.transpose(jax.tree.structure(grads), None, pairs)
