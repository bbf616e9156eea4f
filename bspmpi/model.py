"""All that a plug-in sees: a model is two pure functions and an optimizer, made by `build`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import jax
import optax

from bspmpi import plugins
from bspmpi.errors import UsageError, did_you_mean
from bspmpi.loaders.spec import DataInfo
from bspmpi.models import ZOO
from bspmpi.options import coerced, type_of_parameter

Batch = dict[str, Any]
Metrics = dict[str, jax.Array]
Init = Callable[[jax.Array, Batch], tuple[Any, Any]]
Loss = Callable[[Any, Any, Batch, jax.Array, bool], tuple[jax.Array, tuple[Any, Metrics]]]
Summarise = Callable[[dict[str, Any]], Mapping[str, Any]]
Optimizer: TypeAlias = (
    optax.GradientTransformation | Callable[[optax.Schedule], optax.GradientTransformation]
)


@dataclass(frozen=True)
class Recipe:
    """A model's defaults for the options that the user leaves out."""

    epochs: int = 10
    batch_size: int = 64
    lr: float | None = None
    """By default the optimizer's usual learning rate."""
    lr_batch_size: int | None = 0
    """The global batch that `lr` is meant for, if it is to be scaled with the batch.

    None keeps even the optimizer's usual learning rate from being scaled.
    """
    warmup_epochs: float = 5.0
    """At most a fifth of the run."""
    _: KW_ONLY
    optimizer: str = "sgd"
    weight_decay: float | None = None
    schedule: str = "cosine"
    augment: bool = True
    monitor: str | None = None
    demo_epochs: int = 7
    """In place of `epochs` on the demo set."""


@dataclass(frozen=True)
class Objective:
    """One of several losses. It sees all of `params`, and trains `params[part]`."""

    part: str
    loss: Loss
    optimizer: Optimizer | None = None
    repeats: int = 1
    """Updates in each step, on the same batch with new keys."""


@dataclass(frozen=True)
class Model:
    init: Init
    """`init(key, batch)` gives `params, state`."""
    loss: Loss | None = None
    """`loss(params, state, batch, key, train)` gives `losses, (state, metrics)`, per example."""
    optimizer: Optimizer | None = None
    """An Optax transformation, a function from the schedule to one, or else the recipe's."""
    recipe: Recipe = Recipe()
    _: KW_ONLY
    objectives: Sequence[Objective] = ()
    """In place of `loss` and `optimizer`. Each step takes them in turn."""
    summarise: Summarise | None = None
    """From the metrics' sums over many examples and all ranks, to further metrics."""
    sample: Callable[[Any, Any, Batch, jax.Array], jax.Array] | None = None
    """`sample(params, state, batch, key)` gives NHWC images, which are saved as a grid."""
    predict: Callable[[Any, Any, Batch], Mapping[str, jax.Array]] | None = None
    """`predict(params, state, batch)` gives arrays with a row for each example."""
    images: bool = False
    """Whether batches hold the data's images as `image`, cropped and normalised."""
    labels: bool | str = False
    """Whether batches hold each sample's class index as `label`. It may name the labels' array."""
    inputs: Sequence[str] | None = None
    """The only other arrays that the model reads. By default batches hold them all."""
    standardise: bool = False
    """Whether each feature of the one array in `inputs` gets mean 0 and variance 1."""

    def __post_init__(self) -> None:
        has_loss = self.loss is not None
        if has_loss == bool(self.objectives) or (self.objectives and self.optimizer):
            raise UsageError("a Model takes either a loss and an optimizer, or objectives.")
        if not isinstance(self.recipe, Recipe):
            raise UsageError(
                "the recipe must be a bspmpi.Recipe. Give an optimizer as optimizer=..."
            )
        parts = [objective.part for objective in self.objectives]
        if len(set(parts)) < len(parts) or any(not x or "/" in x for x in parts):
            raise UsageError(f"each objective needs a plain name of its own, unlike {parts}.")
        if any(objective.repeats < 1 for objective in self.objectives):
            raise UsageError("an objective's repeats must be at least 1.")
        if isinstance(self.inputs, str):
            raise UsageError(f"a Model's inputs are a list of names: inputs=[{self.inputs!r}].")
        if self.standardise and (self.images or len(self.inputs or ()) != 1):
            raise UsageError("standardise=True needs one array in inputs, and no images.")

    @property
    def all_objectives(self) -> Sequence[Objective]:
        """A lone loss is an objective whose part, named "", is the whole."""
        return self.objectives if self.loss is None else [Objective("", self.loss, self.optimizer)]

    @property
    def normalised_input(self) -> str:
        return "image" if self.images or not self.inputs else self.inputs[0]


def build_model(model: Any, settings: Mapping[str, Any], data: DataInfo) -> Model:
    """`model` is MODEL as on the command line, a `build` function or a `Model`."""
    built = find_build(model)(data, **model_settings(model, settings))
    if not isinstance(built, Model):
        raise UsageError(
            f"{_label(model)} gave a {type(built).__name__}, not a bspmpi.Model. "
            "Wrap a Flax module in bspmpi.classifier."
        )
    return built


def find_build(model: Any) -> Callable[..., Any]:
    build = model
    if isinstance(model, str):
        if model not in ZOO and not plugins.names_code(model):
            raise UsageError(
                f"unknown model {model!r}.{did_you_mean(model, ZOO)} The zoo has: "
                f"{', '.join(ZOO)}. Give your own as path/to/file.py or package.module:function."
            )
        build = plugins.load(ZOO.get(model, model), default_name="build")
    if isinstance(build, Model):
        return lambda _: build
    if not callable(build):
        raise UsageError(f"{model} is not a function from bspmpi.DataInfo to a bspmpi.Model.")
    return build  # type: ignore[no-any-return]


def model_settings(model: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`--set`'s values, in the types of the `build` function's parameters after the data."""
    label, parameters = (
        _label(model),
        list(inspect.signature(find_build(model)).parameters.values()),
    )
    if not parameters:
        raise UsageError(f"{label}'s function must take the data: def build(data).")
    known = {x.name: x for x in parameters[1:] if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
    takes_any = parameters[-1].kind is inspect.Parameter.VAR_KEYWORD
    for name in settings:
        if name not in known and not takes_any:
            raise UsageError(
                f"{label} has no option {name!r}.{did_you_mean(name, known)} "
                f"It has: {', '.join(known) or 'none'}."
            )
    for name, parameter in known.items():
        if parameter.default is parameter.empty and name not in settings:
            raise UsageError(f"{label} needs --set {name}=VALUE.")
    return {
        name: coerced(value, type_of_parameter(known.get(name)), f"--set {name}")
        for name, value in settings.items()
    }


def _label(model: Any) -> str:
    return model if isinstance(model, str) else "the model"
