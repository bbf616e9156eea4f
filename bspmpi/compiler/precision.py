"""Automatic mixed precision: products and convolutions take bfloat16."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from bspmpi.compiler.jaxprs import (
    PRODUCTS,
    Atom,
    Equation,
    Equations,
    Graph,
    Writer,
    ancestors,
    dtype_of,
    variables,
)
from bspmpi.compiler.xla import cpu_features

FLOAT32, BFLOAT16 = jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16)
_FEW_OUTPUTS = 16  # A head as narrow as this may be a regression's, and costs little in float32.


def cpu_multiplies_bfloat16() -> bool:
    return not {"amx_bf16", "avx512_bf16", "bf16"}.isdisjoint(cpu_features().split())


def has_own_precision(product: Equation) -> bool:
    """Whether the user asked for anything but the fastest arithmetic."""
    return product.params["precision"] not in (None, (lax.Precision.DEFAULT,) * 2)


def is_ordinary(product: Equation) -> bool:
    """Whether it multiplies matrices, in the types that the pass works with."""
    kinds: list[Any] = [atom.aval for atom in (*product.invars, *product.outvars)]
    if product.primitive.name == "dot_general":
        (summed, _), (stacked, _) = product.params["dimension_numbers"]
        is_outer = all(kinds[0].shape[axis] == 1 for axis in summed)  # as positions by frequencies
        if is_outer or kinds[2].ndim == len(stacked):  # The latter is a plain sum, as in a loss.
            return False
    return all(kind.size and kind.dtype in (FLOAT32, BFLOAT16) for kind in kinds)


def in_bfloat16(graph: Graph, platform: str, emulated: bool) -> Equations:
    """A product sums in float32. Its result is rounded if a product, in either pass, depends on it.

    If `emulated`, operands are rounded but stay float32, whose kernels are then the faster.
    """
    writer, products = Writer(), [x for x in graph.equations if may_narrow(x)]
    inputs = [atom for product in products for atom in product.invars]
    feeding = {x for equation in ancestors(graph.equations, inputs) for x in equation.outvars}

    copies: dict[Atom, Atom] = {}

    def narrowed(atom: Atom) -> Atom:
        if not isinstance(atom, core.Var):
            return rounded(atom)
        if atom not in copies:
            copies[atom] = rounded(atom)
        return copies[atom]

    def rounded(atom: Atom) -> Atom:
        if atom.aval.dtype == BFLOAT16:
            return atom
        widening = graph.maker(atom, "convert_element_type")
        if widening and dtype_of(widening.invars[0]) == BFLOAT16 and not emulated:
            return widening.invars[0]
        if mirroring := graph.maker(atom, "rev"):  # Both passes then share one copy of a kernel.
            source = narrowed(mirroring.invars[0])
            return writer.apply(lax.rev, [source], mirroring.params["dimensions"])[0]
        if emulated:
            return writer.apply(lax.reduce_precision, [atom], 8, 7)[0]
        return writer.apply(lax.convert_element_type, [atom], BFLOAT16)[0]

    for equation in graph.equations:
        if not may_narrow(equation):
            writer.add(equation)
            continue
        (result,) = equation.outvars
        kind: Any = result.aval
        is_convolution = equation.primitive.name != "dot_general"
        channels = equation.params["dimension_numbers"][2][1] if is_convolution else -1
        is_wide = kind.ndim > 1 and kind.shape[channels] >= _FEW_OUTPUTS
        # cuDNN gives a convolution's result in its operands' type.
        is_rounded = (result in feeding and is_wide) or (is_convolution and platform == "gpu")
        dtype = BFLOAT16 if is_rounded and not emulated else kind.dtype
        made = result if dtype == kind.dtype else core.Var(kind.update(dtype=dtype))
        params = equation.params | {"preferred_element_type": dtype}
        invars = list(map(narrowed, equation.invars))
        writer.add(equation.replace(invars=invars, outvars=[made], params=params))
        if made is not result:
            writer.apply(lax.convert_element_type, [made], kind.dtype, into=[result])
    return writer.equations


def with_narrow_activations(graph: Graph) -> Equations:
    """ReLUs and max pooling that lead to a product run in bfloat16, and so do their gradients.

    They only choose among values, so the product gets the same operand. A GPU then stores half
    the bytes, and most of a convolutional network's time there goes on moving them.
    """
    writer = Writer()
    chosen: set[Atom] = set()  # their operands and results, either of which may give a mask

    def is_pooled(value: core.Var) -> bool:
        pools = (x for x in graph.readers[value] if x.primitive.name == "reduce_window_max")
        return any(is_operand(graph, pool.outvars[0]) for pool in pools)

    def chooses(equation: Equation) -> bool:
        match equation.primitive.name, equation.invars:
            case "max", [core.Var(), zero] if graph.is_zero(zero):
                return is_operand(graph, equation.outvars[0]) or is_pooled(equation.outvars[0])
            case "reduce_window_max", [core.Var()]:
                return is_operand(graph, equation.outvars[0])
            case "select_and_scatter_add", [_, core.Var() as x]:
                return x in chosen and is_pooled(x)
            case "select_n", [mask, zero, _] if graph.is_zero(zero):
                test = graph.maker(mask, "gt")
                return bool(test and chosen.intersection(variables(test.invars[:1])))
        return False

    def narrowed(atom: Atom) -> Atom:
        if dtype_of(atom) != FLOAT32:
            return atom
        return writer.apply(lax.convert_element_type, [atom], BFLOAT16)[0]

    for equation in graph.equations:
        if not (chooses(equation) and dtype_of(equation.outvars[0]) == FLOAT32):
            writer.add(equation)
            continue
        result: Any = equation.outvars[0]
        if equation.primitive.name in ("max", "reduce_window_max"):
            chosen |= {equation.invars[0], result}
        made, invars = core.Var(result.aval.update(dtype=BFLOAT16)), map(narrowed, equation.invars)
        writer.add(equation.replace(invars=list(invars), outvars=[made]))
        writer.apply(lax.convert_element_type, [made], FLOAT32, into=[result])
    return writer.equations


def is_operand(graph: Graph, value: core.Var) -> bool:
    """Whether products read it, and would all round it."""
    products = [x for x in graph.readers[value] if x.primitive.name in PRODUCTS]
    return bool(products) and all(map(may_narrow, products)) and value not in graph.results


def may_narrow(equation: Equation) -> bool:
    return (
        equation.primitive.name in PRODUCTS
        and is_ordinary(equation)
        and not has_own_precision(equation)
    )
