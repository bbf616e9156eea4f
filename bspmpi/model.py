"""All that a plug-in sees: a model is two pure functions and an optimizer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import optax

from bspmpi.errors import UsageError

if TYPE_CHECKING:
    from bspmpi.classifiers import Classifier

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
    """By default the optimizer's usual rate."""
    lr_batch_size: int | None = 256
    """The global batch that `lr` is meant for. The rate grows with the batch, unless None."""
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
    images: bool = False
    """Whether batches hold `image`, cropped and normalised, in place of the data's own arrays."""
    sample: Callable[[Any, Any, Batch, jax.Array], jax.Array] | None = None
    """`sample(params, state, batch, key)` gives NHWC images, which are saved as a grid."""
    classifier: "Classifier | None" = None

    def __post_init__(self) -> None:
        if (self.loss is None) == (not self.objectives) or (self.objectives and self.optimizer):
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

    @property
    def all_objectives(self) -> Sequence[Objective]:
        """A lone loss is an objective whose part, named "", is the whole."""
        return self.objectives if self.loss is None else [Objective("", self.loss, self.optimizer)]
