"""An Equinox classifier: `mpirun -n 2 python -m bspmpi.train examples/equinox_mlp.py`."""

import equinox as eqx
import jax

import bspmpi


def build(data):
    def network(key, x):
        return eqx.nn.MLP(x[0].size, data.classes, width_size=64, depth=1, key=key)

    def init(key, x):
        return eqx.filter(network(key, x), eqx.is_array), {}

    def apply(params, state, x, key, train):
        net = eqx.combine(params, eqx.filter_eval_shape(network, key, x))  # The activations.
        return jax.vmap(net)(x.reshape(len(x), -1)), state

    return bspmpi.classifier(bspmpi.Network(init, apply))
