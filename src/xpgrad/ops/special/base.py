"""The base class of the special functions, and helpers for series and quadrature."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.adapters import device_of, owner_of
from xpgrad.core.boxes import Array, Namespace, Value, innermost, is_number
from xpgrad.core.errors import DeviceError, GradientError
from xpgrad.core.op import Op
from xpgrad.core.sticky_errors import sticky
from xpgrad.ops.creation import count_up
from xpgrad.ops.elementary import absolute
from xpgrad.ops.indexing import reshape
from xpgrad.ops.pointwise import (
    Singular,
    Unpromoted,
    add,
    as_arrays,
    cast,
    divide,
    less,
    multiply,
    where,
)

Span = tuple[float, float]

NODE_BUDGET = 1 << 16  # the most integrand values to compute at once
LOG_STEP = 0.2  # the trapezoid rule then errs by about exp(-pi^2 / LOG_STEP)
EXPM1_RATIO_SERIES = [1 / math.factorial(k + 1) for k in range(18)]
LOG1P_RATIO_SERIES = [(-1) ** k / (k + 1) for k in range(18)]
SIN_RATIO_SERIES = [(1, 0, -1, 0)[k % 4] / math.factorial(k + 1) for k in range(19)]


# Where a derivative is infinite, by function: see `Singular`.
_AT_ZERO = "entr", "exp1", "expi", "gamma", "gammaln", "digamma", "spence", "ellipkm1"
SINGULAR_POINTS: dict[str, dict[str, tuple[float, ...]]] = {
    **{name: {"a": (0,)} for name in _AT_ZERO},
    **{name: {"a": (0, 1)} for name in ("logit", "ndtri", "ellipk", "ellipe")},
    **{name: {"a": (0,)} for name in ("y0", "y1", "k0", "k1", "k0e", "k1e")},
    **{name: {"b": (0,)} for name in ("jv", "iv", "ive", "yv", "kv", "kve")},
    **{name: {"b": (0,)} for name in ("xlogy", "expn", "gammainc", "gammaincc")},
    **{name: {"b": (0, 1)} for name in ("gammaincinv", "gammainccinv", "stdtrit")},
    **{name: {"c": (0, 1)} for name in ("betainc", "betaincc", "betaincinv", "betainccinv")},
    "xlog1py": {"b": (-1,)}, "rel_entr": {"a": (0,), "b": (0,)}, "erfinv": {"a": (-1, 1)},
    "erfcinv": {"a": (0, 2)}, "ndtri_exp": {"a": (0,)},
}  # fmt: skip


class Special(Singular):
    """`scipy.special.<name>`. It runs the adapter's "special" kernel, or else the portable one.

    The portable kernel gets float64 arrays of one shape. Only a `holomorphic` function takes
    complex numbers, and only where the library does. `output` picks one of several results.
    """

    def __init__(
        self,
        name: str,
        *rules: Callable[..., Value] | None,
        kernel: Callable[..., Array] | None = None,
        output: int | None = None,
        holomorphic: bool = False,
    ) -> None:
        label = f"special.{name}" + ("" if output is None else f".{output}")
        super().__init__(label, *rules, at=SINGULAR_POINTS.get(name, {}), kernel=self.compute)
        self.function, self.own_kernel = name, kernel
        self.output, self.holomorphic = output, holomorphic

    def portable(self, xp: Namespace, /, *args: Array) -> Array:
        dtype = working_dtype(*args)
        if dtype.kind == "c" and not self.holomorphic:
            raise TypeError(f"{self.function} takes real numbers, not {dtype}.")
        # Real arguments stay real beside complex ones, since a Bessel order must be real.
        flags = [dtype.kind == "c" and dtypes.promote(x).kind == "c" for x in args]
        arrays = as_arrays(xp, args, [dtypes.complex128 if c else dtypes.float64 for c in flags])
        library = owner_of(arrays[0]).kernels.get("special")
        with dtypes.ignore_fp_errors():
            out = library(self.function, *arrays) if library else NotImplemented
            if out is NotImplemented:
                out = self.compute(xp, *xp.broadcast_arrays(*arrays))
            elif self.output is not None:
                out = out[self.output]
            return as_arrays(xp, [xp.asarray(out)], [dtype])[0]

    def compute(self, xp: Namespace, *arrays: Array) -> Array:
        if self.own_kernel is None or any(dtypes.dtype_of(x).kind == "c" for x in arrays):
            raise DeviceError(
                f"There is no kernel for {self.function} of {dtypes.promote(*arrays)} on "
                f'{device_of(arrays[0])}. Install SciPy, and compute it on "cpu".'
            )
        return self.own_kernel(xp, *arrays)


def working_dtype(*values: Value) -> dtypes.DType:
    """As in SciPy: integers give float64, and half precision gives float32."""
    dtype = dtypes.promote(*values)
    if not dtypes.is_inexact(dtype):
        return dtypes.float64
    return dtypes.float32 if dtypes.is_half(dtype) else dtype


def wide(x: Value) -> Value:
    """`x` in float64, for a rule that would lose too many digits in less."""
    return x if is_number(x) else cast(x, dtypes.float64)


def no_derivative(function: str, argument: str) -> Callable[[], Value]:
    """A rule that raises, for an argument whose derivative exists but is not implemented."""

    def rule() -> Value:
        message = (
            f"{function} has no derivative in its {argument}. If that is meant to be fixed, pass "
            "it through xg.stop_gradient; otherwise supply the derivative with xg.custom_vjp."
        )
        raise sticky(GradientError(message))

    return rule


class NoDerivative(Unpromoted):
    """The identity, but differentiating through it raises the error of `no_derivative`."""

    def vjp(self, g: Value, saved: object, parents: object, /, **params: Any) -> list[Value]:
        return no_derivative(**params)()

    def jvp(self, tangents: list[Value], values: object, /, **params: Any) -> Value:
        return no_derivative(**params)()


fixed = NoDerivative("special.fixed", 1, kernel=lambda xp, x, **params: x)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """c[0] + c[1] x + c[2] x^2 + ..., by Horner's rule."""
    result: Value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = add(multiply(result, x), coefficient)
    return result


def near_zero(
    x: Value, radius: float, series: Sequence[float], elsewhere: Callable[[Value], Value]
) -> Value:
    """`elsewhere(x)`, which is 0 / 0 at zero, replaced by its Taylor series within `radius`."""
    near = less(absolute(x), radius)
    return where(near, polynomial(where(near, x, 0), series), elsewhere(where(near, radius, x)))


def over_argument(function: Op, x: Value, radius: float, series: Sequence[float]) -> Value:
    """function(x) / x, given the series of that ratio."""
    return near_zero(x, radius, series, lambda x: divide(function(x), x))


def by_cases(*cases: tuple[Array, Array], otherwise: Array) -> Array:
    """The value of the first case whose condition holds."""
    for condition, value in reversed(cases):
        otherwise = where(condition, value, otherwise)
    return otherwise


def node_groups(count: int, like: Value) -> Iterator[Value]:
    """Quadrature node numbers 0..count - 1, on a new first axis, in chunks that bound memory."""
    size = max(NODE_BUDGET // max(math.prod(innermost(like).shape), 1), 1)
    for first in range(0, count, size):
        nodes = count_up(length=min(size, count - first), device=device_of(like))
        yield reshape(add(nodes, float(first)), (nodes.shape[0], *[1] * like.ndim))


def integrate_logs(
    xp: Namespace, integrand: Callable[[Array], Array], span: Span, like: Array
) -> Array:
    """Integrate over log t, for an integrand that is negligible where log t is outside `span`.

    For an analytic integrand, the trapezoid rule converges geometrically.
    """
    first, last = (round(end / LOG_STEP) for end in span)
    points = (xp.exp((nodes + first) * LOG_STEP) for nodes in node_groups(last - first + 1, like))
    return LOG_STEP * sum(xp.sum(integrand(t), axis=0) for t in points)


def extreme(xp: Namespace, x: Array, pick: Callable[..., Array], default: float) -> float:
    """The min or max (`pick`) of x's positive finite elements, with `default` for the others."""
    usable = xp.where((x > 0) & xp.isfinite(x), x, xp.full_like(x, default))
    return float(pick(usable)) if math.prod(x.shape) else default
