import launch
import numpy as np
import pytest
import regression
from test_transports import TRANSPORTS, bits

import bspmpi

STEPS = 6


@pytest.mark.parametrize("transport", [name for name in TRANSPORTS if name != "auto"])
def test_ranks_match_one_process_and_each_other(cluster, table, folder, transport):
    out = folder / "run"
    result = bspmpi.fit(
        regression.build, data=table, out=out, exchange=transport, batch_size=60, steps=STEPS
    )
    expected = regression.one_process(STEPS)
    np.testing.assert_allclose(regression.flat(result.params), expected, atol=1e-5)
    assert cluster.first_to_differ(bits((result.params, result.state))) is None
    assert result.state["calls"] == STEPS
    assert result.state["last_y"] == pytest.approx(regression.batch_of(STEPS - 1)["y"].mean(), 1e-4)
    assert bits(launch.saved(out)["params/dense/w"]) == bits(result.params["dense"]["w"])

    val, last = regression.arrays(regression.VAL), launch.metrics(out, "val")[-1]
    assert (last["step"], last["epoch"], last["samples"]) == (STEPS, 2, 101)
    assert last["y"] == pytest.approx(val["y"].mean(), abs=1e-5)
    assert last["loss"] == pytest.approx(regression.losses(expected, val).mean(), 1e-5)


def test_a_weight_metric_weighs_samples_across_ranks(table, folder):
    result = bspmpi.fit(regression.weighted, data=table, out=folder / "run", batch_size=60, steps=3)
    expected, val = regression.one_process(3, "tokens"), regression.arrays(regression.VAL)
    np.testing.assert_allclose(regression.flat(result.params), expected, atol=1e-5)
    true_loss = np.average(regression.losses(expected, val), weights=val["tokens"])
    assert result.validation["loss"] == pytest.approx(true_loss, 1e-5)
