import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from bspmpi.loaders.sampler import Sampler

jobs = given(st.integers(1, 300), st.integers(1, 9), st.integers(1, 5), st.integers(0, 2**32 - 1))


@jobs
def test_ranks_slice_the_one_process_batch_and_an_epoch_repeats_nothing(samples, own, ranks, seed):
    assume(own * ranks <= samples)
    alone = Sampler(samples, own * ranks, seed, 0, 1, True)
    each = [Sampler(samples, own * ranks, seed, rank, ranks, True) for rank in range(ranks)]
    seen = []
    for counter in range(alone.batches, 2 * alone.batches):
        seen += [*alone.indices(counter)]
        parts = [sampler.indices(counter) for sampler in each]
        np.testing.assert_array_equal(np.concatenate(parts), alone.indices(counter))
    assert len(set(seen)) == len(seen) > samples - own * ranks


@jobs
def test_validation_counts_each_sample_once(samples, own, ranks, seed):
    each = [Sampler(samples, own * ranks, seed, rank, ranks, False) for rank in range(ranks)]
    real = [s.indices(counter)[s.real(counter)] for counter in range(each[0].batches) for s in each]
    np.testing.assert_array_equal(np.concatenate(real), np.arange(samples))


def test_order_changes_with_the_epoch_and_the_seed():
    orders = [
        Sampler(99, 99, seed, 0, 1, True).indices(epoch) for seed in (0, 1) for epoch in (0, 1)
    ]
    assert len({tuple(order) for order in [*orders, range(99)]}) == 5
