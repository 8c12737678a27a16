"""Reductions that are not linear, and running products."""

import math
from collections.abc import Callable
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.dtypes import dtype_of
from xpgrad.core.op import Op
from xpgrad.ops.elementary import absolute, exp, log
from xpgrad.ops.indexing import narrow, read, reshape
from xpgrad.ops.linear import as_number, pad, reverse, total
from xpgrad.ops.pointwise import (
    add,
    as_arrays,
    cast,
    divide,
    equal,
    less,
    multiply,
    stop_gradient,
    subtract,
    where,
)
from xpgrad.ops.view_steps import moving

Axes = tuple[int, ...]


class Reduction(Op):
    """The standard's reduction of this name. The reduced axes stay, with length 1.

    `partials(x, out, axes)` gives the derivative of the result by each element of x.
    """

    def __init__(self, name: str, partials: Callable[[Value, Value, Axes], Value] | None) -> None:
        super().__init__(name)
        self.partials: Any = partials
        self.differentiable = partials is not None

    def portable(self, xp: Namespace, /, x: Array, *, axes: Axes) -> Array:
        out = getattr(xp, self.name)(as_number(xp, x), axis=axes, keepdims=True)
        return as_arrays(xp, [out], [dtype_of(x)])[0] if self.name in ("max", "min") else out

    def vjp(self, g: Value, saved: list[Value], parents: object, /, *, axes: Axes) -> list[Value]:
        return [multiply(g, self.partials(*saved, axes))]

    def jvp(self, tangents: list[Value], values: list[Value], /, *, axes: Axes) -> Value:
        return total(multiply(tangents[0], self.partials(*values, axes)), axes=axes)

    def batch(self, values: list[Value], batched: object, /, *, axes: Axes) -> Value:
        return self(values[0], axes=tuple(axis + 1 for axis in axes))


class CumulativeProduct(Op):
    """Running products along the last axis. The rules never divide, so x may contain zeros."""

    def portable(self, xp: Namespace, /, x: Array) -> Array:
        return xp.cumulative_prod(as_number(xp, x), axis=-1)

    def vjp(self, g: Value, saved: list[Value], parents: object, /) -> list[Value]:
        x, out = saved
        later = reverse(_recurrence(_shift(reverse(x), 1, 0), reverse(g)))
        return [multiply(_shift(out, 1, 1), later)]

    def jvp(self, tangents: list[Value], values: list[Value], /) -> Value:
        x, out = values
        return _recurrence(x, multiply(_shift(out, 1, 1), tangents[0]))

    def batch(self, values: list[Value], batched: object, /) -> Value:
        return self(values[0])


def _shift(x: Value, steps: int, fill: float) -> Value:
    """Shift right along the last axis by `steps`, filling the start with `fill`."""
    return narrow(pad(x, [(steps, 0)], fill), -1, slice(x.shape[-1]))


def _recurrence(factors: Value, terms: Value) -> Value:
    """Solve r[i] = factors[i] * r[i - 1] + terms[i] by a parallel scan, in log2(n) passes."""
    reach = 1
    while reach < terms.shape[-1]:
        terms = add(terms, multiply(factors, _shift(terms, reach, 0)))
        factors = multiply(factors, _shift(factors, reach, 0))
        reach *= 2
    return terms


def _even_shares(x: Value, out: Value, axes: Axes) -> Value:
    winners = cast(equal(x, out), dtype_of(x))
    return divide(winners, total(winners, axes=axes))


def _product_of_others(x: Value, out: Value, axes: Axes) -> Value:
    kept = x.ndim - len(axes)
    to_back = moving(axes, tuple(range(kept, x.ndim)), x.ndim)
    moved = read(x, path=(to_back,))
    rows = reshape(moved, (*moved.shape[:kept], math.prod(moved.shape[kept:])))
    before = _shift(cumulative_prod(rows), 1, 1)
    after = reverse(_shift(cumulative_prod(reverse(rows)), 1, 1))
    return read(reshape(multiply(before, after), moved.shape), path=(to_back.inverse(),))


largest, smallest = Reduction("max", _even_shares), Reduction("min", _even_shares)
product = Reduction("prod", _product_of_others)
any_of, all_of = Reduction("any", None), Reduction("all", None)
cumulative_prod = CumulativeProduct("cumprod")


def mean(x: Value, axes: Axes) -> Value:
    dtype = dtype_of(x)
    count = math.prod(x.shape[axis] for axis in axes)
    if dtypes.is_half(dtype):
        return cast(mean(cast(x, dtypes.float32), axes), dtype)
    return divide(
        total(x if dtypes.is_inexact(dtype) else cast(x, dtypes.float64), axes=axes), count
    )


def _finite_max(x: Value, axes: Axes) -> Value:
    """What to subtract before `exp` so that nothing overflows: the maximum, if it is finite."""
    if any(x.shape[axis] == 0 for axis in axes):
        return 0
    peak = largest(stop_gradient(x), axes=axes)
    return where(less(absolute(peak), math.inf), peak, 0)


def logsumexp(x: Value, axes: Axes) -> Value:
    peak = _finite_max(x, axes)
    with dtypes.ignore_fp_errors():  # the sum is 0 for a row of -inf, and rightly gives -inf
        return add(log(total(exp(subtract(x, peak)), axes=axes)), peak)
