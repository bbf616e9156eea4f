"""A run's first weights: from the model's init, checked, and then from `--init`."""

from typing import Any

import jax
import numpy as np

from bspmpi.compiler.xla import run_once_options
from bspmpi.errors import UsageError
from bspmpi.loaders.pixels import check_channels, check_scale
from bspmpi.model import Model
from bspmpi.storage.weights import Weights, read_weights
from bspmpi.text import counted
from bspmpi.training.job import Job
from bspmpi.training.state import INIT, TrainState, key_for, prepared, weight_shapes
from bspmpi.trees import (
    bits_as_keys,
    describe,
    filled,
    first_difference,
    keys_as_bits,
    named_leaves,
    to_host,
)


def initial_state(job: Job, normalisation: Any = None) -> TrainState:
    """Rank 0's weights on every rank, in NumPy, with no optimizer or rule state yet."""
    cluster = job.cluster
    normalisation = normalisation or cluster.broadcast(job.plan.normalisation)
    batch = prepared(jax.tree.map(np.array, job.batches.peek()), normalisation)
    weights = _first_weights(job, jax.device_put(batch))
    kinds = describe(weights)
    if (rank := cluster.first_to_differ(kinds)) is not None:
        difference = first_difference(cluster.broadcast(kinds, root=rank), cluster.broadcast(kinds))
        raise UsageError(f"ranks 0 and {rank} built different models: on {rank}, {difference}.")
    leaves, structure = jax.tree.flatten(weights)
    weights = jax.tree.unflatten(structure, cluster.broadcast(leaves if cluster.rank == 0 else []))
    state = TrainState(
        np.zeros((), np.int32), optimizer=None, rule=None, normalisation=normalisation, **weights
    )
    _check_logits(job, state, batch)
    return state


def pretrained_state(job: Job, source: str) -> tuple[TrainState, str]:
    """The state, and a sentence on what was loaded."""
    weights = job.cluster.from_first(lambda: read_weights(source))
    state = initial_state(job, _normalisation(job, weights, source))
    fresh = {"params": state.params, "model_state": state.model_state}
    own, arrays = named_leaves(fresh), weights.arrays
    head = _head(job, state, own, weights)
    loaded = filled(
        fresh, arrays | {name: own[name] for name in head}, f"{source} is another model"
    )
    note = source + ", with its normalisation" * bool(weights.normalisation and job.model.images)
    if head:
        layers = ", ".join(
            dict.fromkeys(x.removeprefix("params/").rpartition("/")[0] for x in head)
        )
        classes = counted(len(job.plan.class_names) or job.info.classes, "class", "classes")
        note += (
            f"; replaced the head{f' ({layers})' if layers else ''} with a new one for {classes}"
        )
    elif _renamed(job, weights):
        note += "; kept the head, though the classes differ: its size does not follow data.classes"
    return state._replace(**loaded), note


def _first_weights(job: Job, batch: Any) -> Any:
    """On ranks other than 0, it may give only their shapes and types."""
    model, key = job.model, key_for(job.seed, INIT)
    if not isinstance(model.init, jax.stages.Wrapped):  # It may even talk to other ranks.
        return to_host(_checked(model, model.init(key, batch)))
    checked = jax.jit(lambda *given: _checked(model, model.init(*given)))
    if job.cluster.rank and jax.process_count() == 1:  # GPUs in a mesh must compile together.
        return jax.eval_shape(checked, key, batch)
    return to_host(checked.lower(key, batch).compile(run_once_options())(key, batch))


def _checked(model: Model, made: Any) -> Any:
    if not isinstance(made, tuple | list) or len(made) != 2:
        raise UsageError("the model's init must return (params, state); state may be {}.")
    weights = dict(zip(("params", "model_state"), made, strict=True))
    for name, leaf in named_leaves(weights).items():
        if not isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
            raise UsageError(f"{name} is a {type(leaf).__name__}, but init must give only arrays.")
    weights = keys_as_bits(weights)
    params = weights["params"]
    if not jax.tree.leaves(params):
        raise UsageError("the model's init returned no weights to train.")
    for name, leaf in named_leaves({"params": params}).items():
        if not jax.numpy.issubdtype(kind := jax.typeof(leaf).dtype, np.inexact):
            raise UsageError(f"{name} is {kind}, which has no gradient. Move it to the state.")
    for objective in model.objectives:
        if not isinstance(params, dict) or objective.part not in params:
            raise UsageError(f"an objective trains params[{objective.part!r}], which init lacks.")
    return weights


def _check_logits(job: Job, state: TrainState, batch: Any) -> None:
    """A label past the last logit would not raise: it would give NaN."""
    if classifier := job.model.classifier:
        weights = state.params, bits_as_keys(state.model_state)
        shape = jax.eval_shape(classifier.logits, *weights, batch, key_for(0)).shape
        if shape[1] < (classes := len(job.plan.class_names)):
            raise UsageError(
                f"the model gives logits of shape {shape}, but the data has {classes} "
                "classes. Give its last layer data.classes outputs."
            )


def _normalisation(job: Job, weights: Weights, source: str) -> Any:
    if not job.model.images or not weights.normalisation:
        return None
    own, both = job.plan.normalisation, ("the data's images", f"the images behind {source}")
    check_channels(len(own["mean"]), len(weights.normalisation["mean"]), *both)
    check_scale(own, weights.normalisation, *both)
    return weights.normalisation


def _renamed(job: Job, weights: Weights) -> bool:
    return bool(job.plan.class_names) and weights.class_names not in ((), job.plan.class_names)


def _head(job: Job, state: TrainState, own: dict[str, Any], weights: Weights) -> list[str]:
    """The arrays that hang on the classes, if those are not the classes of the weights."""
    if not (job.model.classifier or "classes" in job.info.answers):
        return []
    found, classes = weights.arrays, len(job.plan.class_names) or job.info.classes
    odd = [name for name in own if name not in found or found[name].shape != own[name].shape]
    if not (odd or _renamed(job, weights)):
        return []
    batch = prepared(job.batches.peek(), state.normalisation)
    wider = named_leaves(weight_shapes(job.built_for(classes + 1), batch))
    head = [name for name in own if name in wider and wider[name].shape != own[name].shape]
    # A network may have its count of classes written into it.
    return head or [name for name in odd if classes in own[name].shape]
