"""Elementwise functions that are not ufuncs, and np.emath."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.dtypes import ignore_fp_errors, is_inexact
from xpgrad.dropin.numpy.operands import array_of, inexact, into_out, operand
from xpgrad.dropin.numpy.registry import implements
from xpgrad.dropin.numpy.ufuncs import call
from xpgrad.tensors.functions import elementwise
from xpgrad.tensors.functions.elementwise import from_parts, isfinite, isnan, where
from xpgrad.tensors.functions.inspection import finfo
from xpgrad.tensors.functions.special import formulas, primitives
from xpgrad.tensors.pandas_checks import check_pandas_operand
from xpgrad.tensors.tensor import Tensor

CLIP: Any = np._core.umath.clip  # type: ignore[attr-defined]


@implements(np.clip)
def clip(
    a: ArrayLike, a_min: ArrayLike = None, a_max: ArrayLike = None, out: Any = None, *,
    min: ArrayLike = None, max: ArrayLike = None, **options: Any,
) -> Any:  # fmt: skip
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ValueError("Give the bounds as a_min and a_max, or as min and max, not as both.")
    x, low, high = array_of(a), a_min if min is None else min, a_max if max is None else max
    check_pandas_operand(low)
    check_pandas_operand(high)
    if options:  # replace a missing bound by x, which then clips nothing
        bounds = (x if bound is None else bound for bound in (low, high))
        return call(CLIP, elementwise.clip, x, *bounds, out=out, **options)
    return into_out(
        elementwise.clip(x, *(b if b is None else operand(b) for b in (low, high))), out
    )


@implements(np.round, np.around)
def round(a: ArrayLike, decimals: int = 0, out: Any = None) -> Any:
    return into_out(elementwise.round(array_of(a), decimals), out)


@implements(np.fix)
def fix(x: ArrayLike, out: Any = None) -> Any:
    return into_out(elementwise.trunc(array_of(x)), out)


implements(np.real)(lambda val: val.real if isinstance(val, Tensor) else array_of(val).real)
implements(np.imag)(lambda val: array_of(val).imag)
implements(np.iscomplex)(lambda x: array_of(x).imag != 0)
implements(np.isreal)(lambda x: array_of(x).imag == 0)
implements(np.isposinf)(lambda x, out=None: into_out(array_of(x) == math.inf, out))
implements(np.isneginf)(lambda x, out=None: into_out(array_of(x) == -math.inf, out))


@implements(np.angle)
def angle(z: ArrayLike, deg: bool = False) -> Tensor:
    z = array_of(z)
    radians = elementwise.atan2(z.imag, z.real)
    return radians * (180 / math.pi) if deg else radians


@implements(np.real_if_close)
def real_if_close(a: ArrayLike, tol: float = 100) -> Tensor:
    x = array_of(a)
    if x.dtype.kind != "c":
        return x
    return x.real if (abs(x.imag) < (tol * finfo(x).eps if tol > 1 else tol)).all() else x


@implements(np.nan_to_num)
def nan_to_num(
    x: ArrayLike, copy: bool = True, nan: ArrayLike = 0.0, posinf: ArrayLike = None,
    neginf: ArrayLike = None,
) -> Any:  # fmt: skip
    given, x = x, array_of(x)
    if not is_inexact(x.dtype):
        return +x if copy else x
    if x.dtype.kind == "c":
        result = from_parts(*(nan_to_num(p, True, nan, posinf, neginf) for p in (x.real, x.imag)))
    else:
        limits = finfo(x)
        result = where(isnan(x), nan, x)
        result = where(x == math.inf, limits.max if posinf is None else posinf, result)
        result = where(x == -math.inf, limits.min if neginf is None else neginf, result)
    in_place = not copy and x.ndim and isinstance(given, Tensor | np.ndarray)
    return into_out(result.astype(x.dtype, copy=False), given if in_place else None)


@implements(np.isclose)
def isclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8,
    equal_nan: bool = False,
) -> Tensor:  # fmt: skip
    a, b = (x.detach() if isinstance(x, Tensor) else x for x in (operand(a), operand(b)))
    b = inexact(b) if isinstance(b, Tensor) else b * 1.0
    with ignore_fp_errors():
        near = elementwise.abs(a - b) <= operand(atol) + operand(rtol) * abs(b)
    close = near & isfinite(b) | (a == b)
    return close | isnan(a) & isnan(b) if equal_nan else close


implements(np.sinc)(lambda x: formulas.sinc(inexact(x)).astype(inexact(x).dtype))
implements(np.i0)(lambda x: primitives.i0(inexact(x)))


def _complex_if_outside(x: ArrayLike, outside: Callable[[Tensor], Tensor]) -> Tensor:
    """Cast `x` to complex if any element lies outside the real function's domain."""
    x = array_of(x)
    if x.dtype.kind == "c" or not outside(x).any():
        return x
    return x.astype(np.complex64 if x.dtype.char in "fbBhH" else np.complex128)


def _is_negative(x: Tensor) -> Tensor:
    return x < 0


def _complex_beyond(function: Any, outside: Callable[[Tensor], Tensor]) -> Any:
    return lambda x: function(_complex_if_outside(x, outside))


for _name in ("sqrt", "log", "log2", "log10"):
    implements(getattr(np.emath, _name))(_complex_beyond(getattr(np, _name), _is_negative))
for _name in ("arccos", "arcsin", "arctanh"):
    implements(getattr(np.emath, _name))(_complex_beyond(getattr(np, _name), lambda x: abs(x) > 1))


@implements(np.emath.logn)
def logn(n: Any, x: ArrayLike) -> Tensor:
    return elementwise.log(_complex_if_outside(x, _is_negative)) / elementwise.log(
        _complex_if_outside(n, _is_negative)
    )


@implements(np.emath.power)
def power(x: ArrayLike, p: ArrayLike) -> Tensor:
    p = array_of(p)
    return _complex_if_outside(x, _is_negative) ** (
        p * 1.0 if p.dtype.kind == "i" and (p < 0).any() else p
    )
