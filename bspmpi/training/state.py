"""The one value that steps, is saved and is restored."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from bspmpi.model import Batch, Model
from bspmpi.trees import keys_as_bits, to_host

INIT, TRAIN, VALIDATE, SYNC, SAMPLE = range(5)


class TrainState(NamedTuple):
    step: Any  # updates done
    params: Any
    model_state: Any
    optimizer: Any
    rule: Any
    normalisation: Any  # of images, the `mean` and `std` for each channel; otherwise empty


def key_for(seed: int, *path: Any) -> jax.Array:
    key = jax.random.key(np.uint32(seed))
    for part in path:
        key = jax.random.fold_in(key, part)
    return key


def prepared(batch: Batch, normalisation: Mapping[str, Any]) -> Batch:
    """The batch as the model sees it. Pixels stay bytes until here.

    Grey images become colour ones if the normalisation is of three channels.
    """
    if not normalisation:
        return batch
    image = (batch["image"].astype("float32") - normalisation["mean"]) / normalisation["std"]
    return {**batch, "image": image}


def weight_shapes(model: Model, batch: Batch) -> dict[str, Any]:
    """`params` and `model_state`, for their structure, shapes and types."""

    def made() -> Any:
        return keys_as_bits(model.init(key_for(0), jax.device_put(batch)))

    try:
        params, model_state = jax.eval_shape(made)
    except jax.errors.JAXTypeError:  # This init looks at values, so it has to run.
        params, model_state = to_host(made())
    return {"params": params, "model_state": model_state}
