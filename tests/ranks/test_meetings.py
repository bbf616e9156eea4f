"""Between a local rule's exchanges the ranks neither wait for each other nor send weights."""

import itertools
import os
import signal

import launch
import numpy as np
import pytest
import regression
from mpi4py import MPI
from test_rules import COMPILED, SIGNS, fit, wide

import bspmpi
from bspmpi.errors import JobError
from bspmpi.exchanger.strategy import TRANSPORTS
from bspmpi.exchanger.transports.mpi import Ring
from bspmpi.loaders.loader import Stream

ENDLESS = {"steps": 10**8, "eval_every": 10**8}


@pytest.fixture
def before_each_step(monkeypatch):
    """Takes a function of the step's number, which each rank calls as it takes that batch."""

    def install(action):
        numbers, take = itertools.count(1), Stream.take

        def noting(stream):
            if stream.sampler.train:
                action(next(numbers))
            return take(stream)

        monkeypatch.setattr(Stream, "take", noting)

    return install


@pytest.fixture
def sent(monkeypatch):
    """The bytes that this rank gives MPI under the transport `counting`."""
    counts = []

    class Counted:
        def __init__(self, comm):
            self.rank, self.size, self.Irecv, self._comm = comm.rank, comm.size, comm.Irecv, comm

        def Isend(self, buffer, peer):
            counts.append(buffer.nbytes)
            return self._comm.Isend(buffer, peer)

    class Counting(Ring):
        def sum(self, comm, *arrays):
            return super().sum(Counted(comm), *arrays)

    monkeypatch.setitem(TRANSPORTS, "counting", Counting)
    return counts


@pytest.mark.parametrize(
    ("exchange", "ahead"), [("avg,every=20", 20), ("avg,every=5,delay=4", 9), ("cdd,delay=6", 7)]
)
def test_a_rank_runs_ahead_until_the_rule_needs_the_others(
    cluster, table, folder, before_each_step, exchange, ahead
):
    def hold_others_back(step):
        if cluster.rank == 0 and step == ahead:
            (folder / "ahead").touch()
        if cluster.rank and step == 1:
            launch.eventually((folder / "ahead").exists, 20)

    before_each_step(hold_others_back)
    fit(table, folder / "run", exchange, steps=21, eval_every=100, log_every=1)
    lines = launch.metrics(folder / "run", "train")
    assert [line["step"] for line in lines] == list(range(1, 22))
    first = regression.losses(regression.START, regression.batch_of(0)).mean()
    assert lines[0]["loss"] == pytest.approx(first, 1e-5)


@pytest.mark.parametrize("exchange", ["avg,every=10000000", "gosgd,delay=3", "avg,every=3"])
def test_a_signal_to_one_rank_stops_all_at_one_step(
    cluster, table, folder, before_each_step, exchange
):
    is_last = cluster.rank == cluster.size - 1
    before_each_step(lambda step: is_last and step == 8 and os.kill(os.getpid(), signal.SIGUSR1))
    result = fit(table, folder / "run", exchange, **ENDLESS)
    assert not result.finished
    assert set(cluster.all_gather(result.step)) == set(launch.saved_steps(folder / "run"))
    assert 8 <= result.step < 1000


@pytest.mark.parametrize("exchange", ["avg,every=10000000", "cdd,delay=2"])
def test_a_nan_stops_the_job_however_long_the_period(table, folder, exchange):
    def loss(params, state, batch, key, train):
        losses, rest = regression.loss(params, state, batch, key, train)
        return losses / (state["calls"] != 5), rest

    with pytest.raises(JobError, match=r"the loss is not finite .* at step 6\b"):
        fit(table, folder / "run", exchange, lambda data: regression.build(data, loss), **ENDLESS)
    assert not launch.checkpoints(folder / "run")


@pytest.mark.parametrize("exchange", ["cdd", "avg,every=3", "powersgd", "diloco,every=2,delay=2"])
def test_bytes_sent_is_what_the_transport_sent(cluster, table, folder, sent, exchange):
    def compare(progress):
        if progress.split == "train":
            logged = progress.metrics["bytes_sent"]
            launch.eventually(lambda: sum(sent) > 0.995 * logged, 10)  # Some may be in flight.
            seen.append((logged, sum(sent)))

    seen = []
    options = {"steps": 9, "log_every": 3, "checkpoint_every": 5, "callbacks": [compare]}
    fit(table, folder / "run", f"{exchange},counting", wide, **options)
    logged, counted = np.mean(cluster.all_gather(seen), axis=0).T
    np.testing.assert_allclose(logged, counted, atol=0.5)
    assert logged[-1] > logged[0] > 0


def test_a_callbacks_weights_cross_only_if_one_is_read(cluster, table, folder, sent):
    def read_on_one_rank(progress):
        if cluster.rank == 1 and progress.step == 3:
            read.append(regression.flat(progress.params))
        MPI.COMM_WORLD.Barrier()  # The others wait for the reader, outside bspmpi.
        kept.append((progress, sum(sent)))

    read, kept = [], []
    options = {"log_every": 1, "eval_every": 100, "callbacks": [read_on_one_rank]}
    fit(table, folder / "run", "avg,every=100,counting", steps=5, **options)
    counts = [count for _, count in kept]
    assert counts[1] == 0 < counts[3] == counts[4]
    with pytest.raises(bspmpi.UsageError, match="inside the callback"):
        _ = kept[0][0].params
    shorter = fit(table, folder / "shorter", "avg,every=100,counting", steps=3)
    np.testing.assert_array_equal(
        cluster.broadcast(read, root=1), [regression.flat(shorter.params)]
    )


def test_under_cdd_a_kept_progress_keeps_its_steps_weights(table, folder):
    kept = []
    fit(table, folder / "run", "cdd", steps=3, log_every=1, callbacks=[kept.append])
    for progress in kept:
        expected = regression.one_process(progress.step)
        np.testing.assert_allclose(regression.flat(progress.params), expected, atol=1e-5)


def test_one_rank_may_read_weights_that_cross_inside_a_compiled_program(cluster, table, folder):
    read = []
    callbacks = [lambda progress: read.append(progress.params)] if cluster.rank == 0 else []
    options = {"steps": 12, "log_every": 1, "eval_every": 100, "callbacks": callbacks}
    result = fit(table, folder / "run", f"avg,every=5,{COMPILED}", **options)
    if cluster.rank == 0:
        assert len({regression.flat(params).tobytes() for params in read}) == 12
        np.testing.assert_array_equal(regression.flat(read[-1]), regression.flat(result.params))


PLUG_IN = """
import bspmpi, dataclasses, jax

@dataclasses.dataclass(frozen=True)
class Watcher(bspmpi.LocalRule):
    scale: float = 1.0

    def sync(self, link, params, state, key):
        link.log("step", self.scale * link.step + link.rank)
        link.log("ratio", float("nan"))
        link.log("draw", jax.random.uniform(link.key))
        return params, state
"""


@pytest.mark.parametrize(("delay", "steps"), [(0, [3, 7]), (3, [None, 3])])
def test_a_plug_in_gets_settings_the_step_and_a_key_and_can_log(
    cluster, table, folder, delay, steps
):
    cluster.from_first(lambda: (folder / "rule.py").write_text(PLUG_IN))
    spec = f"{folder}/rule.py:Watcher,scale=2,every=2,delay={delay},ring"
    fit(table, folder / "run", spec, steps=8, log_every=4)
    lines = launch.metrics(folder / "run", "train")
    expected = [step and 2 * step + (cluster.size - 1) / 2 for step in steps]
    assert [line.get("exchange/step") for line in lines] == pytest.approx(expected)
    assert lines[0].get("exchange/draw") != lines[1]["exchange/draw"]
    with pytest.raises(bspmpi.UsageError, match="not the run that was saved"):
        fit(table, folder / "run", spec.replace("scale=2", "scale=3"), steps=9, resume=True)


def test_the_example_sends_a_byte_or_two_a_weight(cluster, table, folder):
    fit(table, folder / "run", f"{SIGNS},ring", wide, steps=4)
    (line,), weights = launch.metrics(folder / "run", "train"), 33 * 41 + 41 + 1200
    assert line["bytes_sent"] < 4 * weights * (1.05 if cluster.size == 2 else 2.1)
    assert line["exchange/unsent"] > 0
