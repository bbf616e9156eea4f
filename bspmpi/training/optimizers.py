"""The optimizers that `--optimizer` names, the learning rate schedule, and their defaults."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bspmpi.errors import UsageError
from bspmpi.model import Model, Objective, Recipe
from bspmpi.options import TrainOptions, flag

if TYPE_CHECKING:
    from bspmpi.training.config import RunConfig

SCHEDULES = {
    "cosine": "cosine decay",
    "step": "a tenth as much at 1/3, 2/3 and 8/9 of the run",
    "constant": "constant",
}
_DROPS = (30 / 90, 60 / 90, 80 / 90)  # Goyal et al. 2017's epochs, as shares of the run
_MOMENTUM = 0.9


def nesterov(schedule: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
    def decay(leaf: jax.Array) -> float:
        return weight_decay if leaf.ndim > 1 else 0.0

    def init(params: Any) -> Any:
        return {"count": jnp.zeros((), jnp.int32), "velocity": jax.tree.map(jnp.zeros_like, params)}

    # Spelt out so that XLA makes two passes over each weight. Optax's chain for it makes three.
    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        rate = schedule(state["count"])
        velocity = jax.tree.map(
            lambda v, g, p: _MOMENTUM * v + g + decay(p) * p, state["velocity"], grads, params
        )
        updates = jax.tree.map(
            lambda v, g, p: -(rate * _MOMENTUM) * v - rate * g - (rate * decay(p)) * p,
            velocity,
            grads,
            params,
        )
        return updates, {"count": state["count"] + 1, "velocity": velocity}

    return optax.GradientTransformation(init, update)


def adamw(schedule: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
    return optax.adamw(schedule, weight_decay=weight_decay, mask=_matrices)


def lars(schedule: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
    return optax.lars(
        schedule, weight_decay, _matrices, trust_ratio_mask=_matrices, momentum=_MOMENTUM
    )


def _matrices(params: Any) -> Any:
    """Biases and norm weights never decay."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


class Usual(NamedTuple):
    make: Callable[[optax.Schedule, float], optax.GradientTransformation]
    weight_decay: float
    lr: Callable[[int], float]  # for a global batch


OPTIMIZERS = {
    "sgd": Usual(nesterov, 1e-4, lambda batch: 0.1 * batch / 256),
    "adamw": Usual(adamw, 0.01, lambda _: 1e-3),
    "lars": Usual(lars, 1e-4, lambda batch: 0.075 * batch**0.5),
}


def make_schedule(config: "RunConfig") -> optax.Schedule:
    """From the number of steps done to the next one's learning rate."""
    peak, warmup, steps = config.lr or 0.0, config.warmup_steps or 0, config.total_steps
    if config.schedule == "cosine":
        later = optax.cosine_decay_schedule(peak, max(steps - warmup, 1))
    elif config.schedule == "step":
        drops: dict[int, float] = {}
        for share in _DROPS:  # In a very short run, two may fall on one step.
            boundary = round(share * steps) - warmup
            drops[boundary] = drops.get(boundary, 1.0) * 0.1
        later = optax.piecewise_constant_schedule(peak, drops)
    else:
        later = optax.constant_schedule(peak)
    if not warmup:
        return later
    rising = optax.linear_schedule(peak / warmup, peak, warmup - 1)
    return optax.join_schedules([rising, later], [warmup])


def make_optimizers(model: Model, config: "RunConfig") -> list[optax.GradientTransformation]:
    """One for each objective."""
    schedule = make_schedule(config)

    def made(objective: Objective) -> optax.GradientTransformation:
        def by_updates(count: Any) -> Any:
            return schedule(count // objective.repeats)

        own = by_updates if objective.repeats > 1 else schedule
        if objective.optimizer is None:
            assert config.optimizer and config.weight_decay is not None
            return OPTIMIZERS[config.optimizer].make(own, config.weight_decay)
        return _transformation(objective.optimizer, own)

    return [made(objective) for objective in model.all_objectives]


def resolve_options(
    model: Model, options: TrainOptions, known: Mapping[str, Any], batch_size: int, warmup: int
) -> dict[str, Any]:
    """The optimizer's and the schedule's options, or None for those that have no effect.

    `known` has the values that were given, or that an earlier launch inferred.
    """
    recipe = model.recipe
    name = known.get("optimizer") or _chosen("optimizer", recipe.optimizer, OPTIMIZERS)
    if name != recipe.optimizer:  # The recipe's learning rate and decay were tuned for another.
        recipe = Recipe(warmup_epochs=recipe.warmup_epochs, schedule=recipe.schedule)
    own = [objective.optimizer for objective in model.all_objectives]
    behaviours = [_behaviour(optimizer) for optimizer in own if optimizer is not None]
    families = {x.family for x in behaviours if x.follows_schedule}

    found: dict[str, Any] = {}
    if any(optimizer is None for optimizer in own):
        families.add(name)
        decay = (
            OPTIMIZERS[name].weight_decay if recipe.weight_decay is None else recipe.weight_decay
        )
        found |= {"optimizer": name, "weight_decay": known.get("weight_decay", decay)}
    if families:
        found["lr"] = known["lr"] if "lr" in known else _default_lr(recipe, families, batch_size)
        found["warmup_steps"] = known.get("warmup_steps", warmup)
        found["schedule"] = known.get("schedule") or _chosen("schedule", recipe.schedule, SCHEDULES)

    for option in ("optimizer", "weight_decay"):
        if found.setdefault(option, None) is None and option in options.given:
            raise UsageError(
                f"{flag(option)} would have no effect, since the model's optimizer is its own. "
                "Leave it out, or give the model none."
            )
    for option in ("lr", "warmup_steps", "schedule"):
        if found.setdefault(option, None) is None and option in options.given:
            raise UsageError(
                f"{flag(option)} would have no effect, since the model's optimizer has its own "
                "learning rate. Leave it out, or give it as a function: optimizer=optax.sgd."
            )
    return found


def _default_lr(recipe: Recipe, families: set[str | None], batch_size: int) -> float:
    scale = batch_size / recipe.lr_batch_size if recipe.lr_batch_size else 1
    if recipe.lr is not None:
        return recipe.lr * scale
    if families == {None} and recipe.optimizer != Recipe.optimizer:
        families = {recipe.optimizer}  # The recipe says which it is like.
    if len(families) > 1 or None in families:
        raise UsageError(
            "bspmpi knows no usual learning rate for the model's optimizer. Pass --lr, or give "
            "the model recipe=bspmpi.Recipe(lr=...)."
        )
    usual = OPTIMIZERS[str(families.pop())]
    return usual.lr(256) * scale if recipe.lr_batch_size else usual.lr(batch_size)


class _Behaviour(NamedTuple):
    follows_schedule: bool
    family: str | None  # of OPTIMIZERS, whose usual learning rate suits it


def _behaviour(optimizer: Any) -> _Behaviour:
    """What the model's own optimizer does, from two trial updates of a single weight."""
    calls = []

    def schedule(count: Any) -> float:
        calls.append(count)
        return 1.0

    transformation = optax.with_extra_args_support(_transformation(optimizer, schedule))
    if not callable(optimizer):
        return _Behaviour(False, None)
    calls.clear()
    params, gradients = {"layer": {"kernel": np.ones((1, 1), np.float32)}}, (0.01, 0.02)

    @jax.jit
    def trial(params: Any) -> Any:
        state, updates = transformation.init(params), []
        for gradient in gradients:
            grads = optax.tree_utils.tree_full_like(params, gradient)
            update, _ = transformation.update(grads, state, params, value=jnp.float32(1))
            updates.append(update["layer"]["kernel"][0, 0])
        return state, (updates[0] - updates[1]) / (gradients[1] - gradients[0])

    try:
        state, slope = trial(params)
    except Exception:  # It is tied to the model's own parameters, as by a mask.
        return _Behaviour(True, None)

    def is_adam(node: Any) -> bool:
        return isinstance(node, optax.ScaleByAdamState)

    if any(map(is_adam, jax.tree.leaves(state, is_leaf=is_adam))):
        return _Behaviour(bool(calls), "adamw")
    # SGD's update is the gradient times the learning rate, or up to twice that with momentum.
    return _Behaviour(bool(calls), "sgd" if 0.9 < slope < 2.1 else None)


def _transformation(optimizer: Any, schedule: optax.Schedule) -> optax.GradientTransformation:
    made = optimizer(schedule) if callable(optimizer) else optimizer
    if not (hasattr(made, "init") and hasattr(made, "update")):
        raise UsageError(
            f"the model's optimizer is a {type(made).__name__}, not an Optax transformation or a "
            "function from the schedule to one."
        )
    return made


def _chosen(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise UsageError(f"the recipe's {name} must be one of {', '.join(choices)}, not {value!r}.")
    return value
