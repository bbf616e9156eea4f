"""Each rule against its paper's update, stated in NumPy for all ranks at once."""

import shutil

import jax
import launch
import numpy as np
import pytest
import regression
from regression import MOMENTUM, RATE, START
from test_transports import TRANSPORTS

import bspmpi
from bspmpi.training.state import SYNC, key_for

STEPS, EVERY = 7, 2
TOP_K = f"{launch.ROOT}/examples/topk.py:TopK"
COMPILED = "nccl" if "nccl" in TRANSPORTS else "xla"


def local_gradients(weights, step):
    ranks = len(weights)
    batches = [regression.batch_of(step, rank, ranks) for rank in range(ranks)]
    return np.array(list(map(regression.gradient, weights, batches)))


def local_sgd(rule, ranks):
    """The weights of each rank, and the consensus."""
    x, velocity, centre, outer = np.tile(START, (ranks, 1)), 0, START, 0
    shares = np.full((ranks, 1), 1 / ranks)
    for step in range(1, STEPS + 1):
        velocity = MOMENTUM * velocity + local_gradients(x, step - 1)
        x = x - RATE * velocity
        if step % EVERY:
            continue
        if rule == "avg":
            x = np.tile(x.mean(0), (ranks, 1))
        elif rule == "diloco":
            delta = (centre - x).mean(0)
            outer = 0.9 * outer + delta
            centre = centre - 0.7 * (delta + 0.9 * outer)
            x = np.tile(centre, (ranks, 1))
        elif rule == "easgd":
            pull = 0.9 / ranks * (x - centre)
            x, centre = x - pull, centre + pull.sum(0)
        elif rule == "gosgd":
            offset = int(jax.random.randint(key_for(0, SYNC, step), (), 1, ranks))
            kept, sent = shares / 2, np.roll(shares / 2, offset, 0)
            x, shares = (kept * x + sent * np.roll(x, offset, 0)) / (kept + sent), kept + sent
    return x, centre if rule == "easgd" else x.mean(0)


def fit(table, out, exchange, model=regression.build, **options):
    return bspmpi.fit(model, data=table, out=out, exchange=exchange, batch_size=60, **options)


@pytest.mark.parametrize(
    ("rule", "transport"),
    [
        *((rule, "auto") for rule in ("avg", "diloco", "easgd", "gosgd")),
        *((rule, other) for rule in ("avg", "gosgd") for other in (COMPILED, "ring16")),
    ],
)
def test_local_rules_follow_their_papers(cluster, table, folder, rule, transport):
    out, tolerance = folder / "run", 0.03 if transport.endswith("16") else 1e-5
    result = fit(table, out, f"{rule},{transport}", steps=STEPS, sync_every=EVERY)
    each, consensus = local_sgd(rule, cluster.size)

    arrays = launch.saved(out)
    for prefix, expected in [("", consensus), *((f"ranks/{r}/", x) for r, x in enumerate(each))]:
        found = np.append(arrays[f"{prefix}params/dense/w"], arrays[f"{prefix}params/dense/b"])
        np.testing.assert_allclose(found, expected, atol=tolerance)
    val = regression.losses(regression.flat(result.params), regression.arrays(regression.VAL))
    assert result.validation["loss"] == pytest.approx(val.mean(), 1e-5)
    np.testing.assert_allclose(regression.flat(result.params), consensus, atol=tolerance)


@pytest.mark.parametrize("transport", ["auto", COMPILED])
def test_top_k_sends_the_largest_and_remembers_the_rest(cluster, table, folder, transport):
    result = fit(table, folder / "run", f"{TOP_K},{transport}", steps=STEPS)
    ranks, rows = cluster.size, np.arange(cluster.size)
    weights, velocity, unsent = START, 0, 0
    for step in range(STEPS):
        owed = unsent + local_gradients([weights] * ranks, step)
        chosen = np.zeros(owed.shape, bool)
        chosen[:, -1] = chosen[rows, np.abs(owed[:, :-1]).argmax(1)] = True
        unsent, velocity = owed * ~chosen, MOMENTUM * velocity + (owed * chosen).mean(0)
        weights = weights - RATE * velocity
    np.testing.assert_allclose(regression.flat(result.params), weights, atol=1e-5)


@pytest.mark.parametrize(
    "exchange", ["cdd", "avg,ring16", "diloco", f"easgd,{COMPILED}", "gosgd", TOP_K]
)
def test_resuming_mid_epoch_gives_the_unbroken_runs_bits(cluster, table, folder, exchange):
    whole, broken = folder / "whole", folder / "broken"
    fit(table, whole, exchange, regression.noisy, steps=11, checkpoint_every=5, log_every=3)
    if cluster.rank == 0:
        shutil.copytree(whole, broken)
        for step in (10, 11):
            (broken / f"checkpoints/step-{step:08}.h5").unlink()
    bspmpi.fit(regression.noisy, out=broken, resume=True)

    np.testing.assert_equal(launch.saved(broken), launch.saved(whole))
    timeless = [[{**x, "seconds": 0} for x in launch.metrics(out)] for out in (whole, broken)]
    assert timeless[0] == timeless[1]
