"""A sweep in which one rank fails in each trial, and every rank catches what `fit` raises."""

import functools
import itertools
import os
import sys
import time
from pathlib import Path

import jax
import numpy as np
import regression

import bspmpi
from bspmpi.errors import JobError

STEPS = 3
BAD_IMPORT = "import os; 1 / (int(os.environ['SWEEP_RANK']) - 1); from regression import build"


class TrialError(Exception):
    pass


def explode(*_):
    raise TrialError("the tracker is down")


def data(split):
    """Rank 1's loader fails after start-up."""
    arrays = regression.arrays(regression.TRAIN if split == "train" else regression.VAL)
    late = set(regression.Sampler(regression.TRAIN, regression.BATCH, 0, 0, 1, True).indices(2))

    class Samples:
        def __len__(self):
            return len(arrays["x"])

        def __getitem__(self, index):
            if index in late and os.environ["SWEEP_RANK"] == "1" and Path("armed").exists():
                explode()
            return {name: array[index] for name, array in arrays.items()}

    return Samples()


class Sweep:
    def __init__(self, exchange):
        self.exchanger = bspmpi.Exchanger(exchange)
        self.rank, self.exchange, self.trials = self.exchanger.rank, exchange, itertools.count()
        os.environ["SWEEP_RANK"] = str(self.rank)

    def fit(self, model=regression.build, **options):
        defaults = {"data": "table.h5", "batch_size": regression.BATCH, "steps": STEPS}
        defaults |= {"exchange": self.exchange, "out": f"run{next(self.trials)}"}
        return bspmpi.fit(model, **defaults | options)

    def raised(self, **options):
        try:
            self.fit(**options)
        except Exception as error:
            return error
        raise AssertionError(f"rank {self.rank} did not raise")

    def fails(self, culprit, own=TrialError, cause="the tracker is down", **options):
        """Only the culprit uses these options."""
        error = self.raised(**options if self.rank == culprit else {})
        self.expect(error, culprit, own, cause)

    def expect(self, error, culprit, own=TrialError, cause="the tracker is down"):
        assert cause in str(error), repr(error)
        if self.rank == culprit:
            assert type(error) is own, repr(error)
        else:
            assert isinstance(error, JobError), repr(error)
            assert str(error).startswith(f"rank {culprit} on "), repr(error)

    def callback(self):
        self.fails(0, callbacks=[explode])

    def exchanging_callback(self):
        callbacks = [explode if self.rank == 1 else lambda _: self.exchanger.mean(1.0)]
        self.expect(self.raised(callbacks=callbacks), 1)

    def build(self):
        def build(data):
            return explode() if self.rank == 1 else regression.build(data)

        self.expect(self.raised(model=build), 1)

    def model_import(self):
        if self.rank == 0:
            Path("net.py").write_text(BAD_IMPORT)
        self.expect(self.raised(model="net.py"), 1, ZeroDivisionError, "division by zero")

    def loader(self):
        def build(data):
            def init(*arguments):  # By now the data has been opened and compared.
                Path("armed").touch()
                return regression.init(*arguments)

            return bspmpi.Model(init, regression.loss, regression.build(data).optimizer)

        self.expect(self.raised(model=build, data=f"{__file__}:data", steps=50), 1, JobError)

    def checkpoint(self):
        def replace_folder(_):
            if not Path("moved").exists():
                Path("unwritable/checkpoints").rename("moved")
                Path("unwritable/checkpoints").touch()

        error = self.raised(out="unwritable", callbacks=[] if self.rank else [replace_folder])
        assert isinstance(error, JobError), repr(error)
        assert "cannot write" in str(error)

    def backward_pass(self):
        """Its later layers' gradients are on their way when the first layer's fails."""

        @jax.custom_vjp
        def faulty(x):
            return x

        def backward(_, cotangent):
            def on_host(x):
                return explode() if os.environ["SWEEP_RANK"] == "1" else x

            return (jax.pure_callback(on_host, jax.typeof(cotangent), cotangent),)

        faulty.defvjp(lambda x: (x, None), backward)

        def init(key, batch):
            shapes = [(regression.FEATURES, 512)] + [(512, 512)] * 4
            return [jax.numpy.full(shape, 0.001) for shape in shapes], {}

        def loss(params, state, batch, key, train):
            x = faulty(batch["x"] @ params[0])
            for weights in params[1:]:
                x = jax.numpy.tanh(x @ weights)
            return x.mean(1), (state, {})

        error = self.raised(model=bspmpi.Model(init, loss, regression.build(None).optimizer))
        self.expect(error, 1, jax.errors.JaxRuntimeError)

    def compiled_step(self):
        self.raised(model=functools.partial(regression.faulty, after=1))

    def uncaught_elsewhere(self):
        try:
            self.fit(callbacks=[explode] if self.rank == 1 else [])
        except TrialError:
            time.sleep(60)

    def usage(self):
        self.fails(1, bspmpi.UsageError, "callbacks must be", callbacks=explode)
        assert type(self.raised(batch_size=10**6)) is bspmpi.UsageError

    def everywhere(self):
        def late(_):
            time.sleep(1.5 * self.rank)
            explode()

        assert type(self.raised(callbacks=[late])) is TrialError

    def trains(self):
        weights = regression.flat(self.fit().params)
        np.testing.assert_allclose(weights, regression.one_process(STEPS), atol=1e-5)
        assert self.exchanger.mean(float(self.rank)) == (self.exchanger.size - 1) / 2

    def exits(self):
        if self.rank == 1:
            sys.exit()
        for _ in range(2):
            assert "rank 1 has exited" in str(self.raised())


if __name__ == "__main__":
    sweep = Sweep(sys.argv[1])
    for trial in sys.argv[2:]:
        getattr(sweep, trial)()
    if sweep.rank == 0:
        print("the sweep is over")
