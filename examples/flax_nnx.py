"""A Flax NNX classifier: `mpirun -n 2 python -m bspmpi.train examples/flax_nnx.py`."""

from flax import nnx

import bspmpi


class Net(nnx.Module):
    def __init__(self, inputs, classes, rngs):
        self.hidden, self.norm = (
            nnx.Linear(inputs, 64, rngs=rngs),
            nnx.BatchNorm(64, momentum=0.9, rngs=rngs),
        )
        self.dropout, self.out = nnx.Dropout(0.1), nnx.Linear(64, classes, rngs=rngs)

    def __call__(self, x, train, rngs):
        x = self.norm(self.hidden(x.reshape(len(x), -1)), use_running_average=not train)
        return self.out(self.dropout(nnx.relu(x), deterministic=not train, rngs=rngs))


def build(data):
    def parts(key, x):
        return nnx.split(Net(x[0].size, data.classes, nnx.Rngs(key)), nnx.Param, ...)

    def apply(params, state, x, key, train):
        graph, *_ = nnx.eval_shape(lambda: parts(key, x))
        net = nnx.merge(graph, params, state, copy=True)
        return net(x, train, nnx.Rngs(key)), nnx.state(net, nnx.Not(nnx.Param))

    return bspmpi.classifier(bspmpi.Network(lambda key, x: parts(key, x)[1:], apply))
