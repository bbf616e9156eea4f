"""Scaled sign-SGD with error feedback (Karimireddy et al. 2019), as a plug-in rule.

mpirun -n 4 python -m bspmpi.train resnet50 --exchange examples/sign_sgd.py:SignSGD,memory=0.9
"""

import jax
import jax.numpy as jnp
from optax import tree_utils as trees

import bspmpi


class SignSGD(bspmpi.Rule):
    def __init__(self, memory=1.0):
        self.memory = memory

    def init(self, params):
        return trees.tree_zeros_like(params)  # What this rank has not yet sent.

    def gradients(self, link, grads, state):
        owed = trees.tree_add_scale(grads, self.memory, state)
        signs = jax.tree.map(lambda x: jnp.sign(x).astype(jnp.int8), owed)  # a byte each
        scales = link.mean(jax.tree.map(lambda x: jnp.abs(x).mean(), owed))
        unsent = jax.tree.map(lambda x, sign, scale: x - scale * sign, owed, signs, scales)
        link.log("unsent", trees.tree_norm(unsent))
        return jax.tree.map(jnp.multiply, scales, link.mean(signs)), unsent
