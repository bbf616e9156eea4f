import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bspmpi
from bspmpi.exchanger.strategy import parse_exchange

TRANSPORTS = os.environ.get("TEST_TRANSPORTS", "ar ring asa ps shm xla auto").split()
SPECS = [name + wire for name in TRANSPORTS for wire in ("32", "16")]


def tree_of(rank, seed=0):
    rng = np.random.default_rng([seed, rank])
    return {
        "many buckets": rng.standard_normal(2_700_001, "f4"),
        "matrix": rng.standard_normal((333, 101), "f4"),
        "fewer than ranks": [rng.standard_normal(1, "f4"), rng.standard_normal(2, "f4")],
        "scalar": np.float32(rank),
        "empty": np.zeros((0, 3), "f4"),
        "bfloat16": rng.standard_normal(7).astype(jnp.bfloat16),
        "near float16's limit": np.full(3, 60000, "f2"),
        "counts": np.arange(4, dtype="i4") * rank,
        "complex": (rng.standard_normal(3) + 1j * rank).astype("c8"),
    }


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


@pytest.fixture(scope="module")
def true_means(cluster):
    trees = [tree_of(rank) for rank in range(cluster.size)]
    return jax.tree.map(lambda *leaves: np.mean(np.array(leaves, "c16"), axis=0), *trees)


@pytest.mark.parametrize("name", SPECS)
def test_mean_matches_numpy_with_the_same_bits_everywhere(cluster, true_means, name):
    exchanger, own = bspmpi.Exchanger(name), tree_of(cluster.rank)
    first = exchanger.mean(own)
    kept = bits(first)

    for key, true in true_means.items():
        coarse = name.endswith("16") or key == "bfloat16"
        tolerance = {"atol": 0.03, "rtol": 0.01} if coarse else {"atol": 1e-6, "rtol": 0}
        for mean, expected in zip(*map(jax.tree.leaves, (first[key], true)), strict=True):
            assert mean.shape == expected.shape
            np.testing.assert_allclose(np.asarray(mean, "c16"), expected, **tolerance, err_msg=key)
    assert all(first[key].dtype == own[key].dtype for key in ("bfloat16", "matrix", "complex"))
    assert cluster.first_to_differ(kept) is None

    exchanger.mean(tree_of(cluster.rank, seed=1))
    assert bits(first) == kept, "a later exchange changed an earlier result"
    assert bits(exchanger.mean(own)) == kept


@pytest.mark.parametrize("name", TRANSPORTS)
def test_random_shapes_of_whole_numbers_sum_exactly(cluster, name):
    exchanger, rng = bspmpi.Exchanger(name), np.random.default_rng(0)
    for _ in range(3):
        sizes = (10 ** rng.uniform(0, 6.2, size=rng.integers(1, 6))).astype(int)
        bases = [np.arange(size, dtype="f4") % 1021 for size in sizes]
        means = exchanger.mean([base * cluster.size + 2 * cluster.rank for base in bases])
        for mean, base in zip(means, bases, strict=True):
            np.testing.assert_allclose(mean, base * cluster.size + cluster.size - 1, rtol=3e-7)


@pytest.mark.parametrize(
    "name", ["ring32", "ring16", *sorted({"shm", "xla", "nccl"} & {*TRANSPORTS})]
)
def test_all_gather_and_permute_deliver_each_ranks_values(cluster, name):
    def values(rank):
        large = np.arange(700_001, dtype="f4") % 64 + rank  # bfloat16 holds these exactly.
        return {"large": large, "ids": np.int32([rank, 1 << 30]), "flag": np.bool_(rank % 2)}

    def move(link, tree, offset):
        return link.all_gather(tree), link.permute(tree, offset), link.permute(link.rank, 1)

    transport = parse_exchange(name).open(cluster).transport
    program = transport.trace(move, values(0), np.int32(0))
    for offset in range(cluster.size):
        inputs = transport.place((values(cluster.rank), np.int32(offset)))
        gathered, arrived, neighbour = transport.fetch(program(*inputs))
        everyone = jax.tree.map(lambda *x: np.stack(x), *map(values, range(cluster.size)))
        assert bits(gathered) == bits(everyone)
        assert bits(arrived) == bits(values((cluster.rank - offset) % cluster.size))
        assert neighbour == (cluster.rank - 1) % cluster.size


@pytest.mark.parametrize("name", ["ring", *sorted({"shm", "xla", "nccl"} & {*TRANSPORTS})])
def test_short_types_cross_at_their_size_and_are_rounded_once(cluster, name):
    def values(rank):
        rng = np.random.default_rng(rank)
        floats = [rng.normal(size=600).astype(x) for x in (jnp.bfloat16, jnp.float8_e4m3fn)]
        whole = [rng.integers(100, 128, 300_001).astype("i1"), np.int16([32000, -rank])]
        return [*floats, *whole, np.full((), 60000, "f2"), np.array([True, rank == 0])]

    def means(link, tree):
        found = link.mean(tree)
        sizes.extend(size for _, size in link.traffic)
        return found, link.scatter_mean(jnp.arange(link.size * 2.0).reshape(-1, 2) + link.rank)

    transport, sizes, own = parse_exchange(name).open(cluster).transport, [], values(cluster.rank)
    found, share = transport.fetch(transport.trace(means, own)(transport.place(own)))
    for mean, *each in zip(found, *map(values, range(cluster.size)), strict=True):
        expected = np.array(each, "f8").mean(0).astype(mean.dtype)
        np.testing.assert_allclose(mean.astype("f8"), expected.astype("f8"), rtol=2e-7)
    assert sum(sizes) < 1.7 * sum(x.nbytes for x in own)
    np.testing.assert_allclose(
        share, np.arange(2) + 2 * cluster.rank + (cluster.size - 1) / 2, 1e-6
    )


@pytest.mark.parametrize("name", [name for name in TRANSPORTS if name in ("shm", "xla", "nccl")])
def test_an_exchange_may_depend_on_an_earlier_one(cluster, name):
    def moments(link, x):
        mean = link.mean(x)
        return mean, link.mean((x - mean) ** 2), link.mean(3.0), link.mean(np.arange(2.0))

    transport = parse_exchange(name).open(cluster).transport
    own = np.float32(cluster.rank)
    *results, constants = transport.fetch(transport.trace(moments, own)(transport.place(own)))
    ranks = np.arange(cluster.size)
    np.testing.assert_allclose([*results, *constants], [ranks.mean(), ranks.var(), 3, 0, 1], 1e-6)


def test_broadcast_is_exact_and_does_not_alias(cluster):
    own, root = tree_of(cluster.rank), cluster.size - 1
    received = bspmpi.Exchanger("ring16").broadcast(own, root=root)
    own["many buckets"][:] = 0
    assert bits(received) == bits(tree_of(root))


@pytest.mark.mpi(min_size=2)
def test_trees_that_differ_between_ranks_are_refused(cluster):
    exchanger, first = bspmpi.Exchanger("ring"), cluster.rank == 0
    exchanger.mean(np.ones(3, "f4"))
    for tree in (np.ones(3 if first else 4, "f4"), {"m": 1.0, "a" if first else "z": 2.0}):
        with pytest.raises(bspmpi.UsageError, match="the ranks disagree"):
            exchanger.mean(tree)


@pytest.mark.mpi(min_size=2)
def test_a_full_dev_shm_refuses_shm_and_moves_auto_to_ring(cluster, monkeypatch, capsys):
    from bspmpi.cluster import memory

    if cluster.rank == 0:
        monkeypatch.setattr(memory, "SHARED_FOLDER", Path("/nonexistent"))
    cluster.channel.cache.clear()
    values = np.full(1_000_000, cluster.rank, "f4")
    with pytest.raises(bspmpi.UsageError, match="shm needs 4,000,000 bytes"):
        bspmpi.Exchanger("shm").mean(values)

    exchanger = bspmpi.Exchanger("auto")
    np.testing.assert_allclose(exchanger.mean(values), (cluster.size - 1) / 2, 1e-6)
    assert "ring32" in repr(exchanger)
    assert ("so auto uses ring" in capsys.readouterr().out) == (cluster.rank == 0)
