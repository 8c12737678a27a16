"""What the C and CUDA back ends share: the dtypes of a fused step, and its scalar expression.

In an expression, `{0}` stands for the first operand and `{1}` for the second.
"""

from collections.abc import Callable, Container
from functools import cache
from typing import NamedTuple

import numpy as np

from xpgrad.compiler.passes.fusion import reduces
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType, bool_, float64, is_floating
from xpgrad.core.graph import Instruction, ScalarInput, Var
from xpgrad.ops.pointwise import Logical, Pointwise

FOR_ALL = {
    "add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}", "negative": "-{0}",
    "square": "{0} * {0}", "convert": "{0}", "where": "{0} ? {1} : {2}",
    "equal": "{0} == {1}", "not_equal": "{0} != {1}", "less": "{0} < {1}",
    "less_equal": "{0} <= {1}", "greater": "{0} > {1}", "greater_equal": "{0} >= {1}",
    "logical_and": "{0} & {1}", "logical_or": "{0} | {1}", "logical_xor": "{0} ^ {1}",
    "logical_not": "!{0}", "bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}", "relu": "{0} <= 0 ? 0 : {0}",
    "maximum": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "minimum": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}",
    # Written with & and |, the conditions of `chain` often keep GCC from using SIMD.
    "chain": "{0} * {1} == {0} * {1} ? {0} * {1} : {0} == 0 ? 0 : {1} == 0 ? 0 : {0} * {1}",
}  # fmt: skip
FOR_INTEGERS = {"abs": "{0} < 0 ? -{0} : {0}", "bitwise_invert": "~{0}"}
REDUCTIONS = {"sum": "sum", "max": "max", "min": "min", "any": "max", "all": "min"}


class ScalarExpr(NamedTuple):
    """The dtypes to which a step casts its operands, and how it computes one element from them.

    On the CPU, the adapter's C function `block` or the inner loop of a NumPy `ufunc` may take the
    place of the expression.
    """

    takes: tuple[DType, ...]
    expression: str = ""
    block: str = ""
    ufunc: tuple[int, int] | None = None


def can_fuse(
    step: Instruction,
    c_types: Container[DType],
    scalar_expr: Callable[[Instruction], ScalarExpr | None],
) -> bool:
    """Whether a back end with these dtypes and expressions can put the step in a generated loop."""
    variables = (*step.reads, *step.results)
    if len(step.results) != 1 or any(x.dtype not in c_types or not x.size for x in variables):
        return False
    if reduces(step):
        given, out = step.args[0].dtype, step.results[0].dtype
        if step.name in ("any", "all"):
            return given == bool_
        is_integer_sum = step.name == "sum" and out.itemsize == 8
        return step.name in REDUCTIONS and (is_floating(given) or is_integer_sum)
    expr = scalar_expr(step)
    return expr is not None and all(map(_can_take, step.args, expr.takes))


def _can_take(x: Var | float, dtype: DType) -> bool:
    """Whether `x` can be an operand of `dtype`: run-time scalars are floats, and ints must fit."""
    if isinstance(x, ScalarInput):
        return x.dtype == float64 and is_floating(dtype)
    return type(x) is not int or dtype.kind not in "iu" or dtypes.holds(dtype, x)


def operand_dtypes(step: Instruction) -> tuple[DType, ...] | None:
    """The dtypes in which a pointwise step computes, by NumPy's promotion. None if it has none."""
    op, out = step.op, step.results[0].dtype
    if not isinstance(op, Pointwise) or any(x is None or isinstance(x, complex) for x in step.args):
        return None
    if op.name == "where":
        return bool_, out, out
    if op.name in ("convert", "round"):
        return (step.args[0].dtype,)
    if isinstance(op, Logical):
        return (bool_,) * len(step.args)
    if not hasattr(np, op.promotes_like):  # special functions have no ufunc in NumPy
        return None
    return _promoted(op.promotes_like, out, *map(_type_name, step.args))


def _type_name(x: Var | float) -> str:
    """A cache key. A dtype would not do, since float64 equals Python's `float`."""
    if isinstance(x, ScalarInput):
        return "Python float"
    return x.dtype.name if isinstance(x, Var) else f"Python {x.__class__.__name__}"


@cache
def _promoted(ufunc: str, out: DType, *types: str) -> tuple[DType, ...] | None:
    numbers = {"Python bool": False, "Python int": 0, "Python float": 0.0}
    samples = [numbers[name] if name in numbers else np.empty(0, name) for name in types]
    try:
        *takes, result = dtypes.loop_dtypes(ufunc, samples)
    except TypeError:  # only the adapter's kernel takes these dtypes
        return None
    return tuple(takes) if result == out and len(set(takes)) == 1 else None
