"""Makes a `Model` of a network that gives logits."""

import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bspmpi.errors import UsageError
from bspmpi.model import Batch, Metrics, Model, Optimizer, Recipe

_TOP = 5


@dataclass(frozen=True)
class Network:
    """A network from any library, as two pure functions."""

    init: Callable[[jax.Array, jax.Array], tuple[Any, Any]]
    """`init(key, x)` gives `params, state`."""
    apply: Callable[[Any, Any, jax.Array, jax.Array, bool], tuple[jax.Array, Any]]
    """`apply(params, state, x, key, train)` gives `logits, state`."""


def classifier(
    module: Any,
    recipe: Recipe = Recipe(),
    optimizer: Optimizer | None = None,
    *,
    arrays: tuple[str, str] | None = None,
    standardise: bool = False,
) -> Model:
    """`module` is a Flax linen module, called as `module(x, train=...)`, or a `Network`.

    It gets normalised images, unless `arrays` names the data's inputs and its labels.
    """
    is_linen = not isinstance(module, Network)
    network = _of_linen(module) if is_linen else module
    inputs = arrays[0] if arrays else "image"

    def init(key: jax.Array, batch: Batch) -> tuple[Any, Any]:
        return network.init(key, batch[inputs][:1])

    def loss(
        params: Any, state: Any, batch: Batch, key: jax.Array, train: bool,
        label_smoothing: float = 0.0,
    ) -> tuple[jax.Array, tuple[Any, Metrics]]:  # fmt: skip
        logits, state = _checked(network.apply(params, state, batch[inputs], key, train))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        if train and label_smoothing:
            uniform_losses = -jax.nn.log_softmax(logits).mean(-1)
            losses += label_smoothing * (uniform_losses - losses)
        return losses, (state, _accuracies(logits, batch["label"]))

    def predict(params: Any, state: Any, batch: Batch) -> Metrics:
        logits, _ = _checked(network.apply(params, state, batch[inputs], jax.random.key(0), False))
        return {"probabilities": jax.nn.softmax(logits)}

    return Model(
        jax.jit(init) if is_linen else init,  # Op by op, JAX would compile once for every shape.
        loss,
        optimizer,
        recipe,
        predict=predict,
        images=not arrays,
        labels=arrays[1] if arrays else True,
        inputs=[inputs] if arrays else [],
        standardise=standardise,
    )


def _checked(applied: Any) -> tuple[jax.Array, Any]:
    match applied:
        case (jax.Array() as logits, state) if logits.ndim == 2:
            return logits.astype(jnp.float32), state
        case (jax.Array() as logits, _):
            found = f"logits of shape {logits.shape}"
        case other:
            found = f"a {type(other).__name__}"
    raise UsageError(
        f"the network gives {found}, but a classifier needs logits of shape (batch, classes). "
        "A bspmpi.Network's apply returns them with the state."
    )


def _accuracies(logits: jax.Array, labels: jax.Array) -> Metrics:
    metrics = {"accuracy": logits.argmax(-1) == labels}
    if logits.shape[-1] > _TOP:
        own = jnp.take_along_axis(logits, labels[:, None], axis=-1)
        # Ties go to the lower class, as in argmax.
        later = jnp.arange(logits.shape[-1]) >= labels[:, None]
        behind = (logits < own) | ((logits == own) & later)
        metrics["top5"] = (~behind).sum(-1) < _TOP
    return metrics


def _of_linen(module: Any) -> Network:
    if isinstance(module, type) or not (hasattr(module, "init") and hasattr(module, "apply")):
        name = f"the class {module.__name__}" if isinstance(module, type) else type(module).__name__
        raise UsageError(
            f"bspmpi.classifier takes an instance of a Flax linen module, not {name}. Give a "
            "network from NNX, Equinox or plain JAX as a bspmpi.Network."
        )

    from flax.traverse_util import flatten_dict, unflatten_dict

    def init(key: jax.Array, x: jax.Array) -> tuple[Any, Any]:
        try:
            variables = dict(module.init(key, x, train=False))
        except TypeError as error:
            if "keyword argument 'train'" not in str(error):
                raise
            raise UsageError(
                f"{type(module).__name__} must take `train`, as in def __call__(self, x, train), "
                f"and pass it on only where it is wanted: {error}."
            ) from None
        # The zoo has no layer that only training uses, and starts sooner without the search.
        in_zoo = type(module).__module__.startswith("bspmpi.models.")
        if not in_zoo and _training_needs_more(module, variables, key, x):
            variables = _with_training_layers(module, key, x)
        return variables.pop("params", {}), variables

    @jax.jit
    def evaluated(variables: Any, x: jax.Array, key: jax.Array) -> Any:
        return module.apply(variables, x, train=False, rngs=key)

    def apply(params: Any, state: Any, x: jax.Array, key: jax.Array, train: bool) -> Any:
        variables = {"params": params, **state}
        if not train:
            return evaluated(variables, x, key), state
        logits, new = module.apply(variables, x, train=True, rngs=key, mutable=list(state))

        # What `sow` records grows with each call, or with the batch. Unlike a variable, the module
        # runs without it, so it can stay as init left it.
        old, after = flatten_dict(state), flatten_dict(new, keep_empty_nodes=True)
        sown = {k: v for k, v in old.items() if _shapes(v) != _shapes(after[k])}
        rest = unflatten_dict({k: v for k, v in old.items() if k not in sown})
        if sown and not _lacks_variables(lambda: evaluated({"params": params, **rest}, x, key)):
            new = unflatten_dict(after | sown)
        return logits, new

    return Network(init, apply)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(jnp.shape, tree)


def _lacks_variables(call: Callable[[], Any]) -> bool:
    from flax import errors

    try:
        jax.eval_shape(call)
    except (
        errors.ScopeCollectionNotFound,
        errors.ScopeParamNotFoundError,
        errors.ScopeParamShapeError,
        errors.ScopeVariableNotFoundError,
    ):
        return True
    return False


def _training_needs_more(module: Any, variables: Any, key: jax.Array, x: jax.Array) -> bool:
    from flax.traverse_util import flatten_dict

    changed: dict[Any, Any] = {}

    def train() -> None:
        mutable = [name for name in variables if name != "params"]
        _, state = module.apply(variables, x, train=True, rngs=key, mutable=mutable)
        changed.update(dict.fromkeys(flatten_dict(state)))

    try:
        return _lacks_variables(train) or not changed.keys() <= flatten_dict(variables).keys()
    except Exception:  # It may need a larger batch. Any real fault shows when the step is traced.
        return False


def _with_training_layers(module: Any, key: jax.Array, x: jax.Array) -> dict[str, Any]:
    """Flax numbers unnamed layers as it meets them, so one that evaluation omits shifts others."""
    from flax.linen import intercept_methods
    from flax.traverse_util import flatten_dict, unflatten_dict

    def initialised(train: bool) -> tuple[dict[Any, Any], dict[tuple[str, ...], Any]]:
        """The variables, and the line that first calls each layer."""
        lines: dict[tuple[str, ...], Any] = {}

        def noted(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            frames = reversed(traceback.extract_stack()[:-1])
            caller = next(frame for frame in frames if "/flax/" not in frame.filename)
            lines.setdefault(context.module.path, (caller.filename, caller.lineno))
            return method(*args, **kwargs)

        with intercept_methods(noted):
            return flatten_dict(module.init(key, x, train=train)), lines

    (training, training_lines), (evaluation, evaluation_lines) = map(initialised, (True, False))
    for path in sorted(training.keys() & evaluation.keys()):
        layers = [path[1:end] for end in range(2, len(path)) if re.search(r"_\d+$", path[end - 1])]
        moved = any(training_lines.get(layer) != evaluation_lines.get(layer) for layer in layers)
        resized = path[0] == "params" and _shapes(training[path]) != _shapes(evaluation[path])
        if moved or resized:
            raise UsageError(
                f"{'/'.join(path[1:-1])} is one layer in training and another in evaluation, since "
                "Flax numbers unnamed layers in order. Give a name= to each layer that only "
                "training uses."
            )
    return dict(unflatten_dict(training | evaluation))
