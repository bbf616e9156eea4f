"""A least-squares plug-in, with its data and its training restated in NumPy."""

import threading
import time

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax

import bspmpi
from bspmpi.loaders.sampler import Sampler

FEATURES, TRAIN, VAL, BATCH = 5, 240, 101, 60
RATE, MOMENTUM = 0.05, 0.5
START = np.linspace(-1, 1, FEATURES + 1)


def arrays(count):
    rng = np.random.default_rng(count)
    x = rng.normal(size=(count, FEATURES))
    return {
        "x": x.astype("f4"),
        "y": x @ np.arange(FEATURES) + rng.normal(size=count),
        "tokens": rng.integers(4, size=count),
    }


def write_table(path):
    with h5py.File(path, "w") as file:
        for split, count in (("train", TRAIN), ("val", VAL)):
            for name, array in arrays(count).items():
                file[f"{split}/{name}"] = array
    return path


def init(key, batch):
    params = {"dense": {"w": jnp.array(START[:-1]), "b": jnp.array(START[-1])}}
    return params, {"last_y": jnp.zeros(()), "calls": 0}


def loss(params, state, batch, key, train):
    error = batch["x"] @ params["dense"]["w"] + params["dense"]["b"] - batch["y"]
    return error**2, ({"last_y": batch["y"].mean(), "calls": state["calls"] + 1}, {"y": batch["y"]})


def build(data, loss=loss):
    return bspmpi.Model(init=init, loss=loss, optimizer=optax.sgd(RATE, MOMENTUM))


def weighted(data):
    def by_tokens(params, state, batch, key, train):
        losses, (state, metrics) = loss(params, state, batch, key, train)
        return losses, (state, {**metrics, "weight": batch["tokens"]})

    return build(data, by_tokens)


def noisy_adam(schedule):
    return optax.chain(optax.add_noise(0.01, 0.5, jax.random.key(1)), optax.adam(schedule))


def noisy(data):
    """Draws random numbers, keeps a key that hangs on its samples, and follows the schedule."""

    def with_noise(params, state, batch, key, train):
        x = batch["x"] + 0.1 * jax.random.normal(key, batch["x"].shape)
        losses, (new, metrics) = loss(params, state, {**batch, "x": x}, key, train)
        return losses, (
            {**new, "key": jax.random.fold_in(state["key"], batch["tokens"].sum())},
            metrics,
        )

    def with_key(key, batch):
        params, state = init(key, batch)
        return params, {**state, "key": key}

    return bspmpi.Model(with_key, with_noise, noisy_adam)


WIDE_START = {
    "w": np.sin(np.arange(33 * 41)).reshape(33, 41) / 10,
    "b": np.cos(np.arange(41)),
    "long": np.ones(1200),
}
_MIXING = np.random.default_rng(0).normal(size=(FEATURES, 33))


def _wide_errors(params, batch, numpy):
    features = numpy.sin(batch["x"] @ _MIXING.astype("f4"))
    targets = batch["y"][:, None] * np.linspace(-1, 1, 41, dtype="f4")
    return features, features @ params["w"] + params["b"] - targets


def wide(data, optimizer=None):
    """Large enough to compress and to shard, in sizes that no count of ranks divides."""

    def loss(params, state, batch, key, train):
        errors = _wide_errors(params, batch, jnp)[1]
        return (errors**2).mean(1) + (params["long"] ** 2).mean(), (state, {})

    return bspmpi.Model(lambda *_: (jax.tree.map(jnp.array, WIDE_START), {}), loss, optimizer)


def wide_gradient(params, batch):
    features, errors = _wide_errors(params, batch, np)
    scaled = 2 * errors / errors.size
    return {"w": features.T @ scaled, "b": scaled.sum(0), "long": params["long"] / 600}


def faulty(data, fault="raise", after=0):
    """From that step on, rank 1 misbehaves inside the compiled step."""
    from mpi4py import MPI

    def misbehave(calls):
        if MPI.COMM_WORLD.rank == 1 and calls >= after:
            if fault == "thread":
                threading.Thread(target=time.sleep, args=(1000,)).start()
            time.sleep({"stick": 1000, "dawdle": 0.03}.get(fault, 0.3))
            if fault != "dawdle":
                raise RuntimeError("the disk is on fire")

    def with_fault(params, state, batch, key, train):
        losses, rest = loss(params, state, batch, key, train)
        nothing = jax.ShapeDtypeStruct((), jnp.float32)
        late = jax.pure_callback(lambda x: misbehave(x) or np.float32(0), nothing, state["calls"])
        return losses + late, rest

    return build(data, with_fault)


def flat(params):
    return np.append(params["dense"]["w"], params["dense"]["b"])


def losses(weights, data):
    return (data["x"] @ weights[:-1] + weights[-1] - data["y"]) ** 2


def gradient(weights, data, by=None):
    x = np.column_stack([data["x"], np.ones(len(data["x"]))])
    return np.average(2 * (x @ weights - data["y"])[:, None] * x, axis=0, weights=by)


def batch_of(step, rank=0, ranks=1):
    """A rank's slice of the one-process batch, from step 0."""
    rows = np.split(Sampler(TRAIN, BATCH, 0, 0, 1, True).indices(step), ranks)[rank]
    return {name: array[rows] for name, array in arrays(TRAIN).items()}


def one_process(steps, weight=None, clip=np.inf):
    weights, velocity = START, 0
    for batch in map(batch_of, range(steps)):
        mean = gradient(weights, batch, batch.get(weight))
        velocity = MOMENTUM * velocity + mean * min(1, clip / np.linalg.norm(mean))
        weights = weights - RATE * velocity
    return weights
