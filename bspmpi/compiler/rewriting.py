"""The pass, which rewrites a traced program for its platform and its precision.

It comes after differentiation, so it meets gradients of any order as plain operations, and needs
no rules for them. Every value keeps its shape and type, so the pass can leave in place whatever it
does not recognise, and can rewrite the body of a loop or a branch on its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import jax
from jax.extend import core

from bspmpi.compiler.fast_forms import with_fast_forms
from bspmpi.compiler.fusion import with_one_copy_of_residuals, with_planned_loops
from bspmpi.compiler.jaxprs import CALLS, Equation, Equations, Graph, callee, inlined, uses_refs
from bspmpi.compiler.layouts import with_channels_last, with_wide_rows
from bspmpi.compiler.precision import cpu_multiplies_bfloat16, in_bfloat16, with_narrow_activations
from bspmpi.compiler.xla import tuned_options
from bspmpi.errors import UsageError
from bspmpi.options import JobOptions

Stage = Callable[[Graph], Equations]

_NESTING = (*CALLS, "checkpoint", "cond", "remat2", "scan", "while")


@dataclass(frozen=True)
class Target:
    """What a program is rewritten for."""

    platform: str  # as JAX names it: "cpu" or "gpu"
    bfloat16: bool = False
    fast_forms: bool = True
    multiplies_bfloat16: bool = True  # whether the hardware has instructions for it

    @classmethod
    def of(cls, options: JobOptions, platform: str) -> "Target":
        has_instructions = platform != "cpu" or cpu_multiplies_bfloat16()
        return cls(platform, options.precision == "bf16", options.fast_forms, has_instructions)

    def stages(self) -> list[Stage]:
        stages: list[Stage] = []
        has_forms = self.platform == "cpu" and self.fast_forms
        # On a CPU, only the fast forms are sure to meet a bfloat16 kernel.
        is_native = self.multiplies_bfloat16 and (has_forms or self.platform != "cpu")
        if has_forms:
            narrow = self.bfloat16 and is_native
            stages += [with_channels_last, partial(with_one_copy_of_residuals, narrow=narrow)]
        if self.bfloat16 and self.platform != "cpu":
            stages += [partial(with_one_copy_of_residuals, narrow=False), with_narrow_activations]
        if self.bfloat16:
            stages.append(partial(in_bfloat16, platform=self.platform, emulated=not is_native))
        if has_forms:
            stages += [with_fast_forms, with_wide_rows, with_planned_loops]
        return stages


def jit(function: Callable[..., Any], precision: str = "float32") -> Callable[..., Any]:
    """`jax.jit`, with the fast forms and the mixed precision that training gets.

    Apply it last: to a function of arrays that has already been differentiated.
    """
    target = Target.of(JobOptions.of({"precision": precision}), jax.default_backend())
    through_pass, options = for_target(function, target), tuned_options(target.platform)
    return jax.jit(lambda *args: _final(through_pass(*args)), compiler_options=options)


@jax.custom_jvp
def _final(results: Any) -> Any:
    return results


@_final.defjvp
def _refuse_differentiation(*_: Any) -> Any:  # The pass has dropped any custom rules.
    raise UsageError("differentiate first, as in bspmpi.jit(jax.grad(loss)).")


def for_target(function: Callable[..., Any], target: Target) -> Callable[..., Any]:
    """The function, through the pass. Its results must not be differentiated."""

    def through_pass(*args: Any) -> Any:
        trace, shapes = jax.make_jaxpr(jax.jit(function), return_shape=True)(*args)
        return replayed(rewritten(trace, target), args, shapes)

    return through_pass


def replayed(trace: core.ClosedJaxpr, args: Any, shapes: Any) -> Any:
    results = core.jaxpr_as_fun(trace)(*jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def rewritten(program: core.ClosedJaxpr, target: Target) -> core.ClosedJaxpr:
    if not target.stages():
        return program
    # A lone call stays one, so that replaying the program costs nothing. Inlining renames
    # variables, and a ref's effects would be left with the old names.
    stays = len(program.eqns) == 1 or any(map(uses_refs, program.eqns))
    body = (program if stays else inlined(program, _is_pure)).jaxpr
    equations = [_with_rewritten_bodies(equation, target) for equation in body.eqns]
    for rewrite in target.stages():
        equations = rewrite(Graph(equations, body.outvars))
    equations = Graph(equations, body.outvars).equations
    return core.ClosedJaxpr(body.replace(eqns=equations), program.consts)


def _is_pure(call: Equation) -> bool:
    return not call.effects and not callee(call).consts


def _with_rewritten_bodies(equation: Equation, target: Target) -> Equation:
    def changed(value: Any) -> Any:
        if isinstance(value, core.ClosedJaxpr):
            return rewritten(value, target)
        if isinstance(value, core.Jaxpr):
            return rewritten(core.ClosedJaxpr(value, ()), target).jaxpr
        return tuple(map(changed, value)) if type(value) is tuple else value

    if equation.primitive.name not in _NESTING:
        return equation
    if equation.primitive.name == "while":  # One that runs to a tolerance might never reach it.
        target = replace(target, bfloat16=False)
    params = {name: changed(value) for name, value in equation.params.items()}
    return cast(Equation, equation.replace(params=params))
