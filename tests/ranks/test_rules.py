"""Each rule against its paper's update, stated in NumPy for all ranks at once."""

import shutil

import jax
import launch
import numpy as np
import optax
import pytest
import regression
from regression import MOMENTUM, RATE, START, WIDE_START
from test_transports import TRANSPORTS

import bspmpi
from bspmpi.exchanger.compression import PowerSGD
from bspmpi.training.state import SYNC, key_for

STEPS, EVERY = 7, 2
SIGNS = f"{launch.ROOT}/examples/sign_sgd.py:SignSGD,delay=1"
COMPILED = "nccl" if "nccl" in TRANSPORTS else "xla"


def local_gradients(weights, step):
    ranks = len(weights)
    batches = [regression.batch_of(step, rank, ranks) for rank in range(ranks)]
    return np.array(list(map(regression.gradient, weights, batches)))


def local_sgd(rule, ranks, delay):
    """The weights of each rank, and the consensus."""
    x, velocity, centre, outer, due = np.tile(START, (ranks, 1)), 0, START, 0, {}
    for step in range(1, STEPS + 1):
        velocity = MOMENTUM * velocity + local_gradients(x, step - 1)
        x = x - RATE * velocity
        if step % EVERY == 0:
            y = x + sum(due.values())
            if rule == "avg":
                new = y.mean(0)
            elif rule == "diloco":
                delta = (centre - y).mean(0)
                outer = 0.9 * outer + delta
                new = centre = centre - 0.7 * (delta + 0.9 * outer)
            elif rule == "easgd":
                pull = 0.8 / ranks * (y - centre)
                new, centre = y - pull, centre + pull.sum(0)
            elif rule == "gosgd":
                offset = int(jax.random.randint(key_for(0, SYNC, step), (), 1, ranks))
                new = (y + np.roll(y, offset, 0)) / 2
            due[step + delay] = new - y
        x = x + due.pop(step, 0)
    return x, centre if rule == "easgd" else x.mean(0)


def exact_mean(owed, memory):
    return owed, owed.mean(0)


def top_k(owed, memory):
    flat = owed.reshape(len(owed), -1)
    places = np.argsort(-abs(flat), axis=1, kind="stable")[:, : flat.shape[1] // 10]
    sent = np.zeros_like(flat)
    np.put_along_axis(sent, places, np.take_along_axis(flat, places, 1), 1)
    return exact_mean(sent.reshape(owed.shape), memory)


def power_sgd(owed, memory):
    if owed.ndim < 3:
        return exact_mean(owed, memory)
    p = np.linalg.qr((owed @ memory["q"]).mean(0))[0]
    memory["q"] = (owed.transpose(0, 2, 1) @ p).mean(0)
    return p @ p.T @ owed, p @ memory["q"].T


def with_error_feedback(compress, ranks, delay):
    """`compress` gives what each rank sent, and the gradient to apply."""
    first = PowerSGD(2).init(jax.tree.map(np.float32, WIDE_START))["params/w"]["q"]
    weights, memory, due = dict(WIDE_START), {"q": first}, {}
    velocity, unsent = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for step in range(STEPS):
        batches = [regression.batch_of(step, rank, ranks) for rank in range(ranks)]
        each = [regression.wide_gradient(weights, batch) for batch in batches]
        for name in weights:
            owed = unsent[name] + np.array([gradient[name] for gradient in each])
            sent, due[name, step + delay] = compress(owed, memory)
            unsent[name] = owed - sent
            velocity[name] = MOMENTUM * velocity[name] + due.get((name, step), 0)
            weights[name] = weights[name] - velocity[name]
    return weights


def wide(data):
    return regression.wide(data, optax.sgd(1.0, MOMENTUM))


def fit(table, out, exchange, model=regression.build, **options):
    return bspmpi.fit(model, data=table, out=out, exchange=exchange, batch_size=60, **options)


SETTINGS = {"diloco": ",outer_lr=0.7,outer_momentum=0.9", "easgd": ",beta=0.8"}


@pytest.mark.parametrize(
    ("rule", "transport", "delay"),
    [
        *((rule, "auto", 0) for rule in ("avg", "diloco", "easgd", "gosgd")),
        *((rule, other, 0) for rule in ("avg", "gosgd") for other in (COMPILED, "ring16")),
        *zip(
            ("avg", "diloco", "easgd", "gosgd"),
            ("ring", "shm", "ar", "asa"),
            (3, 2, 1, 4),
            strict=True,
        ),
    ],
)
def test_local_rules_follow_their_papers(cluster, table, folder, rule, transport, delay):
    out, tolerance = folder / "run", 0.03 if transport.endswith("16") else 1e-5
    spec = f"{rule},every={EVERY},delay={delay}{SETTINGS.get(rule, '')},{transport}"
    result = fit(table, out, spec, steps=STEPS)
    each, consensus = local_sgd(rule, cluster.size, delay)

    arrays = launch.saved(out)
    for prefix, expected in [("", consensus), *((f"ranks/{r}/", x) for r, x in enumerate(each))]:
        found = np.append(arrays[f"{prefix}params/dense/w"], arrays[f"{prefix}params/dense/b"])
        np.testing.assert_allclose(found, expected, atol=tolerance)
    val = regression.losses(regression.flat(result.params), regression.arrays(regression.VAL))
    assert result.validation["loss"] == pytest.approx(val.mean(), 1e-5)
    np.testing.assert_allclose(regression.flat(result.params), consensus, atol=tolerance)


@pytest.mark.parametrize(
    ("rule", "compress", "transport", "delay"),
    [
        ("cdd", exact_mean, "shm", 2),
        *(("topk,fraction=0.1", top_k, *how) for how in ((COMPILED, 0), ("shm", 0), ("ring", 1))),
        *(("powersgd,rank=2", power_sgd, *how) for how in ((COMPILED, 0), ("shm", 0), ("ar", 3))),
    ],
)
def test_gradient_rules_follow_their_papers(
    cluster, table, folder, rule, compress, transport, delay
):
    result = fit(table, folder / "run", f"{rule},delay={delay},{transport}", wide, steps=STEPS)
    for name, expected in with_error_feedback(compress, cluster.size, delay).items():
        np.testing.assert_allclose(result.params[name], expected, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    "exchange",
    ["cdd", "avg,ring16", f"easgd,{COMPILED}", "diloco,every=3,delay=4", "cdd,delay=2", SIGNS],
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
