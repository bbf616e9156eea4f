"""The optimizers that `--optimizer` names, the learning rate schedule, and their defaults."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bspmpi.errors import UsageError
from bspmpi.model import Model, Objective, Recipe
from bspmpi.options import TrainOptions, flag
from bspmpi.trees import kept_like, nodes_of

if TYPE_CHECKING:
    from bspmpi.training.config import RunConfig

SCHEDULES = {
    "cosine": "cosine decay",
    "step": "a tenth as much at 1/3, 2/3 and 8/9 of the run",
    "constant": "constant",
}
_DROPS = (30 / 90, 60 / 90, 80 / 90)  # Goyal et al. 2017's epochs, as shares of the run
_MOMENTUM = 0.9
_MOST_TRIAL_UPDATES = 1000
# The states of the wrappers whose inner optimizer does not count every step.
_HOLDING_BACK = (
    optax.MultiStepsState,
    optax.ApplyIfFiniteState,
    optax.ConditionallyTransformState,
    optax.ConditionallyMaskState,
)

Mask = Callable[[Any], Any]


def decayed(params: Any) -> Any:
    """For each leaf, False if it is a bias or a norm's weight, however many axes it has."""

    def is_norm(node: Any) -> bool:
        """Equinox calls a norm's scale `weight`, like any other."""
        return type(node).__name__.endswith("Norm") and hasattr(node, "weight")

    def of_node(path: tuple[Any, ...], node: Any) -> Any:
        if is_norm(node):
            return jax.tree.map(lambda _: False, node)
        # Flax may keep an array in a box, as its `value`.
        keys = [key for key in path if key != jax.tree_util.GetAttrKey("value")]
        name = jax.tree_util.keystr(tuple(keys[-1:]), simple=True).lower()
        if re.search(r"^bias_|(^|[_./])(bias|biases|scale|offset)\d*$", name):
            return False
        if re.fullmatch(r"(b|beta|gamma)\d*", name):  # These may also be matrices.
            return sum(length > 1 for length in node.shape) > 1
        return node.ndim > 1

    return jax.tree.map_with_path(of_node, params, is_leaf=is_norm)


def _of_several_axes(params: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def nesterov(
    schedule: optax.Schedule, weight_decay: float, mask: Mask = decayed
) -> optax.GradientTransformation:
    def init(params: Any) -> Any:
        return {"count": jnp.zeros((), jnp.int32), "velocity": jax.tree.map(jnp.zeros_like, params)}

    # Spelt out so that XLA makes two passes over each weight. Optax's chain for it makes three.
    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        rate = schedule(state["count"])
        decays = jax.tree.map(lambda decays: weight_decay if decays else 0.0, mask(params))
        velocity = jax.tree.map(
            lambda v, g, p, d: _MOMENTUM * v + g + d * p, state["velocity"], grads, params, decays
        )
        updates = jax.tree.map(
            lambda v, g, p, d: -(rate * _MOMENTUM) * v - rate * g - (rate * d) * p,
            velocity,
            grads,
            params,
            decays,
        )
        return updates, {"count": state["count"] + 1, "velocity": velocity}

    return optax.GradientTransformation(init, update)


def adamw(schedule: optax.Schedule, decay: float, mask: Mask) -> optax.GradientTransformation:
    return optax.adamw(schedule, weight_decay=decay, mask=mask)


def lars(schedule: optax.Schedule, decay: float, mask: Mask) -> optax.GradientTransformation:
    return optax.lars(schedule, decay, mask, trust_ratio_mask=mask, momentum=_MOMENTUM)


class Usual(NamedTuple):
    make: Callable[[optax.Schedule, float, Mask], optax.GradientTransformation]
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


def make_optimizers(
    model: Model, config: "RunConfig"
) -> list[optax.GradientTransformationExtraArgs]:
    """One for each objective. `update` also takes the loss as `value`, and the run's `step`."""
    return [_optimizer_of(objective, config) for objective in model.all_objectives]


def _optimizer_of(
    objective: Objective, config: "RunConfig"
) -> optax.GradientTransformationExtraArgs:
    schedule = make_schedule(config)

    def made(schedule: optax.Schedule) -> optax.GradientTransformation:
        if objective.optimizer is not None:
            return _transformation(objective.optimizer, schedule)
        assert config.optimizer and config.weight_decay is not None
        mask = _of_several_axes if config.first_version == 1 else decayed
        return OPTIMIZERS[config.optimizer].make(schedule, config.weight_decay, mask)

    def by_updates(count: Any) -> Any:
        return schedule(count // objective.repeats)

    counting = made(by_updates if objective.repeats > 1 else schedule)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        def by_steps(count: Any) -> Any:
            """A plain number is no optimizer's count: the model is looking a rate up."""
            return schedule(extra["step"] if isinstance(count, jax.Array) else count)

        optimizer = counting
        if nodes_of(state, _HOLDING_BACK) and config.first_version > 1:
            optimizer = made(by_steps)
        # JAX's gradient for a complex weight is the conjugate of the direction of steepest ascent.
        if any(map(jnp.iscomplexobj, jax.tree.leaves(grads))) and not (
            objective.optimizer is not None and _conjugates(counting, params)
        ):
            grads = jax.tree.map(jnp.conj, grads)
        return _updated(optimizer, grads, state, params, extra["value"])

    return optax.GradientTransformationExtraArgs(counting.init, update)


def _updated(
    optimizer: optax.GradientTransformation, grads: Any, state: Any, params: Any, loss: Any
) -> Any:
    update: Callable[..., Any] = optimizer.update
    parameters = inspect.signature(update).parameters.values()
    if any(x.name == "value" or x.kind is x.VAR_KEYWORD for x in parameters):
        update = functools.partial(update, value=loss)
    try:
        return update(grads, state, params)
    except (TypeError, ValueError) as error:
        if not re.search("required keyword-only|value_fn|obj_fn|grad_fn", str(error)):
            raise
        raise UsageError(
            "the model's optimizer needs more than the gradients and the loss, as a line search "
            f"does ({error}). Use one that does not, such as optax.adamw, or "
            "optax.lbfgs(learning_rate, linesearch=None)."
        ) from None


def _conjugates(optimizer: optax.GradientTransformation, like: Any) -> bool:
    """Whether it conjugates gradients itself, by which way an imaginary one moves the weights."""

    def imaginary(leaf: jax.Array) -> jax.Array:
        return jnp.full_like(leaf, 1j if jnp.iscomplexobj(leaf) else 0)

    def trial() -> Any:
        params = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), like)

        def update(so_far: Any) -> Any:
            count, state, _ = so_far
            grads = jax.tree.map(imaginary, params)
            updates, new = _updated(optimizer, grads, state, params, jnp.float32(1))
            moved = sum(leaf.imag.sum() for leaf in jax.tree.leaves(updates))
            return count + 1, kept_like("optimizer", state, new), jnp.float32(moved)

        # A warm-up or an accumulating wrapper may hold the first updates at zero.
        def has_not_moved(so_far: Any) -> Any:
            count, _, moved = so_far
            return (count < _MOST_TRIAL_UPDATES) & (moved == 0)

        start = 0, optimizer.init(params), jnp.float32(0)
        return jax.lax.while_loop(has_not_moved, update, start)[-1]

    # Compiled by hand, so that it runs now, although the step is being traced.
    return bool(np.asarray(jax.jit(trial).lower().compile()()) > 0)


def skips_non_finite(state: Any) -> bool:
    return bool(nodes_of(state, optax.ApplyIfFiniteState))


def averages_params(state: Any) -> bool:
    """Whether it is a schedule-free optimizer's, which trains one iterate and evaluates another."""
    return bool(nodes_of(state, optax.contrib.ScheduleFreeState))


def params_to_evaluate(state: Any, params: Any) -> Any:
    def averaged(node: Any, leaf: Any, z: Any) -> Any:
        if isinstance(z, optax.MaskedNode):  # Another optimizer trains this leaf.
            return leaf
        mean = optax.contrib.schedule_free_eval_params(node._replace(z=z), leaf)
        return jnp.astype(mean, leaf.dtype)

    for node in nodes_of(state, optax.contrib.ScheduleFreeState):
        try:
            params = jax.tree.map(functools.partial(averaged, node), params, node.z)
        except ValueError:
            raise UsageError(
                "a wrapper such as optax.flatten hides the average that the schedule-free "
                "optimizer is to be evaluated at. Take the wrapper off."
            ) from None
    return params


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
    return usual.lr(batch_size) if recipe.lr_batch_size == 0 else usual.lr(256) * scale


class _Behaviour(NamedTuple):
    follows_schedule: bool
    family: str | None  # of OPTIMIZERS, whose usual learning rate suits it


def _behaviour(optimizer: Any) -> _Behaviour:
    """What the model's own optimizer does, from two trial updates of a single weight."""
    calls = []

    def schedule(count: Any) -> float:
        calls.append(count)
        return 1.0

    transformation = _transformation(optimizer, schedule)
    if not callable(optimizer):
        return _Behaviour(False, None)
    calls.clear()
    params, gradients = {"layer": {"kernel": np.ones((1, 1), np.float32)}}, (0.01, 0.02)

    @jax.jit
    def trial(params: Any) -> Any:
        state, updates = transformation.init(params), []
        for gradient in gradients:
            grads = optax.tree_utils.tree_full_like(params, gradient)
            update, _ = _updated(transformation, grads, state, params, jnp.float32(1))
            updates.append(update["layer"]["kernel"][0, 0])
        return state, (updates[0] - updates[1]) / (gradients[1] - gradients[0])

    try:
        state, slope = trial(params)
    except UsageError:
        raise
    except Exception:  # It is tied to the model's own parameters, as by a mask.
        return _Behaviour(True, None)

    if nodes_of(state, optax.ScaleByAdamState):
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
