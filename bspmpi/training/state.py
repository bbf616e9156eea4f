"""The one value that steps, is saved and is restored, and how a new run's is made."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from bspmpi.cluster.memory import return_freed_memory
from bspmpi.compiler.xla import run_once_options
from bspmpi.errors import UsageError
from bspmpi.loaders.spec import DataSpec
from bspmpi.model import Batch, Model
from bspmpi.text import counted
from bspmpi.trees import (
    bits_as_keys,
    describe,
    filled,
    first_difference,
    keys_as_bits,
    named_leaves,
    to_host,
)

if TYPE_CHECKING:
    from bspmpi.cluster.ranks import Cluster
    from bspmpi.storage.weights import Weights

INIT, TRAIN, VALIDATE, SYNC, SAMPLE = range(5)


class TrainState(NamedTuple):
    step: Any  # updates done
    params: Any
    model_state: Any
    optimizer: Any
    rule: Any
    normalisation: Any  # the inputs' `mean` and `std`, or empty
    pending: Any = ()  # the results of delayed exchanges that are not yet applied, oldest first

    def weights_only(self) -> "TrainState":
        return self._replace(optimizer=None, rule=None, pending=())


def key_for(seed: int, *path: Any) -> jax.Array:
    key = jax.random.key(np.uint32(seed))
    for part in path:
        key = jax.random.fold_in(key, part)
    return key


def normalised(model: Model, batch: Batch, normalisation: Mapping[str, Any]) -> Batch:
    """The batch as the model sees it. Pixels stay bytes until here.

    Grey images become colour ones if the normalisation is of three channels.
    """
    if not normalisation:
        return batch
    name = model.normalised_input
    values = (batch[name].astype("float32") - normalisation["mean"]) / normalisation["std"]
    return {**batch, name: values}


def weight_shapes(model: Model, batch: Batch) -> dict[str, Any]:
    """`params` and `model_state`, for their structure, shapes and types."""

    def made() -> Any:
        return _checked(model, model.init(key_for(0), jax.device_put(batch)))

    try:
        return dict(jax.eval_shape(made))
    except jax.errors.JAXTypeError:  # This init looks at values, so it has to run.
        return dict(to_host(made()))


def initial_state(
    cluster: "Cluster", model: Model, data: DataSpec, batch: Batch, seed: int
) -> TrainState:
    """Rank 0's weights on every rank, in NumPy, with no optimizer or rule state yet."""
    normalisation = data.normalisation.arrays() if data.normalisation else {}
    batch = normalised(model, jax.tree.map(np.array, batch), normalisation)
    weights = _first_weights(model, key_for(seed, INIT), jax.device_put(batch), cluster.rank)
    return_freed_memory()  # Drawing a large array takes twice its size in scratch space.
    kinds = describe(weights)
    if (rank := cluster.first_to_differ(kinds)) is not None:
        difference = first_difference(cluster.broadcast(kinds, root=rank), cluster.broadcast(kinds))
        raise UsageError(f"ranks 0 and {rank} built different models: on {rank}, {difference}.")
    leaves, structure = jax.tree.flatten(weights)
    weights = jax.tree.unflatten(structure, cluster.broadcast(leaves if cluster.rank == 0 else []))
    _check_class_count(model, weights, batch, len(data.class_names))
    step = np.zeros((), np.int32)
    return TrainState(step, optimizer=None, rule=None, normalisation=normalisation, **weights)


def planned_state(model: Model, data: DataSpec, batch: Batch) -> TrainState:
    """In place of `initial_state`, for a model or a batch that may be too large to make here."""
    normalisation = data.normalisation.arrays() if data.normalisation else {}
    batch = normalised(model, batch, normalisation)
    weights = placeholders(weight_shapes(model, batch))
    _check_class_count(model, weights, batch, len(data.class_names))
    step = np.zeros((), np.int32)
    return TrainState(step, optimizer=None, rule=None, normalisation=normalisation, **weights)


def placeholders(shapes: Any) -> Any:
    """Zeros that take no memory."""
    return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)


def trained_state(model: Model, weights: "Weights", batch: Batch, source: str) -> TrainState:
    """For evaluating and predicting."""
    like = weight_shapes(model, normalised(model, batch, weights.normalisation))
    found = filled(like, weights.arrays, f"{source} is of another model")
    return TrainState(
        np.int32(0), optimizer=None, rule=None, normalisation=weights.normalisation, **found
    )


def with_pretrained(
    state: TrainState,
    weights: "Weights",
    source: str,
    data: DataSpec,
    shapes_for: Callable[[int], Any],
) -> tuple[TrainState, str]:
    """The state with `--init`'s weights, and a sentence on what was loaded.

    `shapes_for` gives the weights' shapes as they would be for another count of classes.
    """
    fresh = {"params": state.params, "model_state": state.model_state}
    own, classes = named_leaves(fresh), len(data.class_names) or data.answers.get("classes", 0)
    renamed = bool(data.class_names) and weights.class_names not in ((), data.class_names)
    head = _resized_head(own, weights, classes)
    if renamed and not head:
        head = [name for name, array in own.items() if any(n % classes == 0 for n in array.shape)]
        if len(set(map(_layer_of, head))) > 1:  # Some other width fits the count of classes too.
            wider = named_leaves(shapes_for(classes + 1))
            head = [name for name in head if name in wider and wider[name].shape != own[name].shape]
    arrays = weights.arrays | {name: own[name] for name in head}
    loaded = filled(fresh, arrays, f"{source} is another model")

    note = (
        f"{source}, with its normalisation"
        if weights.normalisation and state.normalisation
        else source
    )
    if head:
        layers = ", ".join(filter(None, dict.fromkeys(map(_layer_of, head))))
        which = f"the head ({layers})" if layers else "the head"
        note += f"; replaced {which} with a new one for {counted(classes, 'class', 'classes')}"
    elif renamed:
        note += "; kept the head, though the classes differ: its size does not follow data.classes"
    return state._replace(**loaded), note


def _resized_head(own: dict[str, Any], weights: "Weights", classes: int) -> list[str]:
    """The arrays whose shapes differ from the pretrained ones by the count of classes alone."""
    known, head = len(weights.class_names), []
    for name, array in own.items() if classes else ():
        if name not in weights.arrays:
            fits = classes in array.shape
        else:
            theirs = weights.arrays[name].shape
            pairs = [
                (new, old) for new, old in zip(array.shape, theirs, strict=False) if new != old
            ]
            fits = bool(pairs) and len(theirs) == array.ndim
            for new, old in pairs:  # A head may have several outputs a class, or a few more.
                by_count = new * known == old * classes or new - old == classes - known
                fits &= by_count if known else new % classes == 0 or new == classes + 1
        if fits:
            head.append(name)
    return head


def _layer_of(name: str) -> str:
    return name.removeprefix("params/").rpartition("/")[0]


def _first_weights(model: Model, key: jax.Array, batch: Batch, rank: int) -> Any:
    """On ranks other than 0, it may give only their shapes and types."""
    if not isinstance(model.init, jax.stages.Wrapped):  # It may even talk to other ranks.
        return to_host(_checked(model, model.init(key, batch)))
    checked = jax.jit(lambda *given: _checked(model, model.init(*given)))
    if rank and jax.process_count() == 1:  # GPUs in a mesh must compile together.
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


def _check_class_count(model: Model, weights: Any, batch: Batch, classes: int) -> None:
    """A label past the last logit would not raise: it would give NaN."""
    if not (model.labels and model.predict):
        return
    state = bits_as_keys(weights["model_state"])
    found = jax.eval_shape(model.predict, weights["params"], state, batch).get("probabilities")
    if found is not None and found.shape[-1] < classes:
        raise UsageError(
            f"the model gives logits of shape {found.shape}, but the data has {classes} classes. "
            "Give its last layer data.classes outputs."
        )
