"""Forward mode after a singular point: a derivative that 0 * inf would lose becomes NaN.

In cos(sqrt(x)) at 0, an infinite tangent meets the derivative -sin(0). The rules take that product
as 0, which is right only if the op discards the element, or if its zero is a constant.
"""

import math
from functools import reduce

from xpgrad.core.boxes import Value, is_number
from xpgrad.ops.elementary import SELECTING, power, square
from xpgrad.ops.pointwise import (
    Pointwise,
    Singular,
    add,
    chain,
    divide,
    equal,
    isfinite,
    isinf,
    isnan,
    logical_and,
    logical_not,
    logical_or,
    multiply,
    not_equal,
    where,
    without_derivative,
)

Root = tuple[Singular, Value, list[Value]]  # an op, its argument's tangent, and its values


def is_square(op: Pointwise, args: tuple[Value, ...]) -> bool:
    if op is power:
        return is_number(args[1]) and bool(args[1] == 2)
    return op is square or (op is multiply and args[0] is args[1])


def square_tangent(root: Root, tangent: Value) -> Value:
    """The tangent of a root's square, with the limit where the root is singular and 0."""
    op, inner, values = root
    limit = multiply(op.limits[0].times(inner, values), 2)
    limit = add(limit, without_derivative(values[0]))  # the limit holds only to first order
    return where(logical_and(op.is_singular(values), equal(values[-1], 0)), limit, tangent)


def keep_nan(op: Pointwise, tangents: list[Value], values: list[Value], tangent: Value) -> Value:
    """The op's tangent, with NaN where a zero derivative has cancelled an infinite or NaN one."""
    if op.name in SELECTING or not any(rule.reads for rule in op.rules):
        return tangent
    traced = [t for t in tangents if t is not None]
    bad = [logical_not(isfinite(t)) for t in traced]
    if op is chain:  # a zero cotangent, its first factor, cancels even an infinite second one
        masks = bad[:1] if len(bad) == 2 else []
    elif op in (multiply, divide):  # x * sqrt(x) has a derivative, but sqrt(x) * sqrt(x) loses it
        masks = [logical_and(*bad), *map(isnan, traced)] if len(bad) == 2 else []
        if op is divide and tangents[1] is not None:
            masks.append(logical_and(bad[-1], isinf(values[1])))
    else:
        masks = bad
    if not masks:
        return tangent
    nan = multiply(reduce(add, traced), math.nan)  # so that its own derivative is NaN too
    return where(logical_and(reduce(logical_or, masks), isfinite(tangent)), nan, tangent)


def mark_singular(
    op: Singular, tangents: list[Value], values: list[Value], tangent: Value
) -> Value:
    """The op's tangent, marked so that an outer transform gets NaN for a lost second derivative."""
    pairs = [(t, x) for t, x in zip(tangents, values, strict=False) if t is not None]
    moves = reduce(logical_or, [not_equal(t, 0) for t, _ in pairs])
    for t, x in pairs:
        mask = logical_and(op.is_singular(values), moves if op.is_kink else equal(t, 0))
        tangent = add(tangent, where(mask, without_derivative(x if op.is_kink else t), 0))
    return tangent
