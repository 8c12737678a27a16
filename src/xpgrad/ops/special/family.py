"""What the special functions share: dtypes, the way to a library's kernel, and series."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.adapters import device_of, owner_of
from xpgrad.core.boxes import Value, innermost
from xpgrad.core.errors import GradientError
from xpgrad.core.refusals import refusal
from xpgrad.ops.creation import count_up
from xpgrad.ops.elementary import absolute
from xpgrad.ops.indexing import reshape
from xpgrad.ops.pointwise import Pointwise, add, as_arrays, less, multiply, where

Span = tuple[float, float]

NODE_BUDGET = 1 << 16  # elements of an integrand that are computed at once
LOG_STEP = 0.2  # the trapezoid rule then errs by about exp(-pi^2 / LOG_STEP)


class Special(Pointwise):
    """SciPy's function of this name. An adapter lists its library's under the key "special".

    The portable kernel gets float64 arrays of one shape. Only a `holomorphic` function takes
    complex numbers, and only where the library does.
    """

    def __init__(
        self,
        name: str,
        *rules: Callable[..., Value] | None,
        kernel: Callable[..., Any],
        holomorphic: bool = False,
    ) -> None:
        super().__init__(f"special.{name}", *rules, kernel=kernel)
        self.function, self.holomorphic = name, holomorphic

    def portable(self, xp: Any, /, *args: Any) -> Any:
        assert self.kernel is not None
        dtype = working_dtype(*args)
        if dtype.kind == "c" and not self.holomorphic:
            raise TypeError(f"{self.function} takes real numbers, not {dtype}.")
        # A real argument stays real beside a complex one: it may be an order.
        wide = [dtypes.promote(x, 0.0).kind == "c" for x in args]
        arrays = as_arrays(xp, args, [dtypes.complex128 if c else dtypes.float64 for c in wide])
        library = owner_of(arrays[0]).kernels.get("special")
        with dtypes.quietly():
            out = library(self.function, *arrays) if library else NotImplemented
            if out is NotImplemented:
                out = self.compute(xp, *xp.broadcast_arrays(*arrays))
            return as_arrays(xp, [xp.asarray(out)], [dtype])[0]

    def compute(self, xp: Any, *arrays: Any) -> Any:
        assert self.kernel is not None
        if any(dtypes.dtype_of(x).kind == "c" for x in arrays):
            raise TypeError(f"{self.function} of complex numbers needs SciPy, and NumPy's arrays.")
        return self.kernel(xp, *arrays)


def working_dtype(*values: Value) -> dtypes.DType:
    """As in SciPy: integers give float64, and half precision gives float32."""
    dtype = dtypes.promote(*values)
    if not dtypes.is_inexact(dtype):
        return dtypes.float64
    return dtypes.float32 if dtypes.is_half(dtype) else dtype


def no_derivative(function: str, argument: str) -> Callable[[], Value]:
    """The rule for an argument in which the function is smooth, but has no formula here."""

    def rule() -> Value:
        message = (
            f"{function} has no derivative in its {argument}. If that is meant to be fixed, pass "
            "it through xg.stop_gradient; otherwise supply the derivative with xg.custom_vjp."
        )
        raise refusal(GradientError(message))

    return rule


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """c[0] + c[1] x + c[2] x^2 + ..., by Horner's rule."""
    result: Value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = add(multiply(result, x), coefficient)
    return result


def near_zero(
    x: Value, radius: float, series: Sequence[float], elsewhere: Callable[[Value], Value]
) -> Value:
    """A formula that is 0 / 0 at zero, patched with its series so that derivatives hold there."""
    near = less(absolute(x), radius)
    return where(near, polynomial(where(near, x, 0), series), elsewhere(where(near, radius, x)))


def by_cases(*cases: tuple[Any, Any], otherwise: Any) -> Any:
    """The value of the first case whose condition holds."""
    for condition, value in reversed(cases):
        otherwise = where(condition, value, otherwise)
    return otherwise


def node_groups(count: int, like: Value) -> Iterator[Value]:
    """0, 1, ..., count - 1 on a new first axis of `like`, in groups that keep memory in bounds."""
    size = max(NODE_BUDGET // max(math.prod(innermost(like).shape), 1), 1)
    for first in range(0, count, size):
        nodes = count_up(length=min(size, count - first), device=device_of(like))
        yield reshape(add(nodes, float(first)), (nodes.shape[0], *[1] * like.ndim))


def integrate_logs(xp: Any, integrand: Callable[[Any], Any], span: Span, like: Any) -> Any:
    """The integral over log t of a function of t that has died away outside this span of log t.

    For an analytic integrand, the trapezoid rule converges geometrically.
    """
    first, last = (round(end / LOG_STEP) for end in span)
    points = (xp.exp((nodes + first) * LOG_STEP) for nodes in node_groups(last - first + 1, like))
    return LOG_STEP * sum(xp.sum(integrand(t), axis=0) for t in points)


def extreme(xp: Any, x: Any, pick: Callable[..., Any], default: float) -> float:
    """`xp.min` or `xp.max` of `default` and the positive finite elements, to size a loop."""
    usable = xp.where((x > 0) & xp.isfinite(x), x, xp.full_like(x, default))
    return float(pick(usable)) if math.prod(x.shape) else default
