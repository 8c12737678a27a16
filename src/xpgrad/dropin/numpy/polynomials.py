"""Polynomials as vectors of coefficients. np.poly* put the highest power first."""

from typing import Any

import numpy as np

from xpgrad.autodiff.imaginary_parts import imaginary_part_has_derivative
from xpgrad.core.boxes import ArrayLike
from xpgrad.core.errors import ShapeError
from xpgrad.dropin.numpy.convolution import convolve
from xpgrad.dropin.numpy.joining import trim_zeros
from xpgrad.dropin.numpy.linalg import eigvals, has_real_spectrum
from xpgrad.dropin.numpy.operands import array_of, check_dropped_zeros, concrete, inexact, operand
from xpgrad.dropin.numpy.padding import pad
from xpgrad.dropin.numpy.registry import implements
from xpgrad.dropin.numpy.shapes import atleast_1d
from xpgrad.tensors.functions.creation import (
    arange,
    eye,
    full,
    ones,
    result_type,
    zeros,
    zeros_like,
)
from xpgrad.tensors.functions.elementwise import sqrt
from xpgrad.tensors.functions.manipulation import concat
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.to_python import is_followed

linalg: Any = np.linalg  # NumPy dispatches these calls back to xpgrad


def _coefficients(p: ArrayLike) -> Tensor:
    return atleast_1d(list(p.coeffs) if isinstance(p, np.poly1d) else p)


def _like_inputs(result: Tensor, *inputs: Any) -> Any:
    is_object = any(isinstance(p, np.poly1d) for p in inputs)
    return np.poly1d(result) if is_object else result


@implements(np.polyval)
def polyval(p: ArrayLike, x: ArrayLike) -> Tensor:
    x = array_of(x)
    result = +zeros_like(x)
    for coefficient in _coefficients(p):
        result = result * x + coefficient
    return result


def _aligned(*polynomials: Any) -> list[Tensor]:
    vectors = [_coefficients(p) for p in polynomials]
    return [pad(p, (max(map(len, vectors)) - len(p), 0)) for p in vectors]


@implements(np.polyadd)
def polyadd(a1: ArrayLike, a2: ArrayLike) -> Any:
    p, q = _aligned(a1, a2)
    return _like_inputs(p + q, a1, a2)


@implements(np.polysub)
def polysub(a1: ArrayLike, a2: ArrayLike) -> Any:
    p, q = _aligned(a1, a2)
    return _like_inputs(p - q, a1, a2)


def _trimmed(p: ArrayLike, name: str) -> Tensor:
    """Drop leading zero coefficients, but keep at least one coefficient."""
    p = _coefficients(p)
    count = len(p[:-1]) - len(trim_zeros(p[:-1].detach(), "f"))
    check_dropped_zeros(p[:count], name)
    return p[count:]


@implements(np.polymul)
def polymul(a1: ArrayLike, a2: ArrayLike) -> Any:
    return _like_inputs(convolve(*(_trimmed(p, "np.polymul") for p in (a1, a2))), a1, a2)


@implements(np.polydiv)
def polydiv(u: ArrayLike, v: ArrayLike) -> tuple[Any, Any]:
    rest, divisor = _coefficients(u) + 0.0, _coefficients(v) + 0.0
    rest = rest.astype(result_type(rest, divisor))
    steps = len(rest) - len(divisor) + 1
    quotient = zeros(max(steps, 1), rest.dtype)
    for k in range(steps):
        quotient[k] = factor = rest[k] / divisor[0]
        rest[k : k + len(divisor)] -= factor * divisor
    while len(rest) > 1 and abs(rest[0]) <= 1e-8:
        if len(rest) < len(divisor):  # the division has cancelled the higher terms
            check_dropped_zeros(rest[:1], "np.polydiv")
        rest = rest[1:]
    return _like_inputs(quotient, u, v), _like_inputs(+rest, u, v)


def _order(m: ArrayLike) -> range:
    if int(m) < 0:
        raise ValueError(f"The order cannot be negative, but is {m}.")
    return range(int(m))


@implements(np.polyder)
def polyder(p: ArrayLike, m: int = 1) -> Any:
    result = _coefficients(p)
    for _ in _order(m):
        result = result[:-1] * arange(len(result) - 1, 0, -1)
    return _like_inputs(result, p)


@implements(np.polyint)
def polyint(p: ArrayLike, m: int = 1, k: Any = None) -> Any:
    result, constants = _coefficients(p), atleast_1d(0.0 if k is None else k)
    if 1 < len(constants) < int(m):
        raise ValueError(f"np.polyint needs one constant or {m}, not {len(constants)}.")
    for i in _order(m):
        constant = constants[min(i, len(constants) - 1), None]
        result = concat([result / arange(len(result), 0, -1), constant])
    return _like_inputs(result, p)


@implements(np.vander)
def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Tensor:
    x = array_of(x)
    if x.ndim != 1:
        raise ShapeError(f"np.vander needs a vector, not shape {x.shape}.")
    count, dtype = len(x) if N is None else int(N), result_type(x, np.int64)
    factors = full((len(x), count), x[:, None], dtype)
    factors[:, :1] = 1
    return factors.cumprod(1) if increasing else +factors.cumprod(1)[:, ::-1]


@implements(np.polyfit)
def polyfit(
    x: ArrayLike, y: ArrayLike, deg: int, rcond: float | None = None, full: bool = False,
    w: ArrayLike = None, cov: Any = False,
) -> Any:  # fmt: skip
    x, y, terms = inexact(x), inexact(y), len(_order(deg)) + 1
    if x.ndim != 1 or not x.size or y.ndim not in (1, 2) or len(y) != len(x):
        raise ShapeError(f"np.polyfit cannot fit y of shape {y.shape} to x of shape {x.shape}.")
    rcond = len(x) * float(np.finfo(x.dtype).eps) if rcond is None else rcond
    design = vander(x, terms)
    if w is not None:
        w = inexact(w)
        if w.shape != x.shape:
            raise ShapeError(f"np.polyfit needs {len(x)} weights, not shape {w.shape}.")
        design, y = design * w[:, None], (y.T * w).T
    scale = sqrt((design * design).sum(0))  # unit columns improve the condition number
    design = design / scale
    solution, residuals, rank, singular_values = linalg.lstsq(design, y, rcond)
    solution = +(solution.T / scale).T
    if full:
        return solution, residuals, rank, singular_values, rcond
    if not cov:
        return solution
    covariance = linalg.inv(design.T @ design) / (scale[:, None] * scale)
    if cov != "unscaled" and len(x) <= terms:
        raise ValueError(f"Scaling the covariance takes more than {terms} points.")
    noise = 1 if cov == "unscaled" else residuals / (len(x) - terms)
    return solution, (covariance if y.ndim == 1 else covariance[:, :, None]) * noise


@implements(np.roots)
def roots(p: ArrayLike) -> Tensor:
    """The eigenvalues of the companion matrix."""
    p = inexact(_coefficients(p))
    if p.ndim != 1:
        raise ShapeError(f"np.roots needs a vector, not shape {p.shape}.")
    p = _trimmed(p, "np.roots")
    used = p if is_followed(p) else trim_zeros(p, "b")  # traced zeros move the roots at 0
    at_zero = zeros(len(p) - max(len(used), 1), p.dtype)
    if len(used) < 2:
        return at_zero
    companion = eye(len(used) - 1, k=-1, dtype=p.dtype)
    companion[0] = -used[1:] / used[0]
    found = eigvals(companion)
    return concat([found.real if has_real_spectrum(p, found) else found, at_zero])


def from_roots(zeros: Tensor) -> Tensor:
    """The coefficients of the product of all (x - zero)."""
    result = ones(1, zeros.dtype)
    for zero in zeros:
        result = pad(result, (0, 1)) - zero * pad(result, (1, 0))
    return result


@implements(np.poly)
def poly(seq_of_zeros: ArrayLike) -> Any:
    """NumPy's result is real for conjugate pairs. If the derivative splits a pair, ours stays
    complex, as NumPy's is at the points nearby."""
    given = inexact(atleast_1d(seq_of_zeros))
    found = linalg.eigvals(given) if given.ndim == 2 else given
    if found.ndim != 1:
        raise ShapeError(f"np.poly needs a vector or a square matrix, not shape {found.shape}.")
    result = from_roots(found)
    if result.dtype.kind == "c":
        values = concrete(found, "np.poly")
        if (np.sort(values) == np.sort(values.conj())).all() and not (
            given.dtype.kind == "c" and imaginary_part_has_derivative(result._share())
        ):
            return +result.real
    return result if len(found) else 1.0


@implements(np.polynomial.polyutils.trimseq)
def trimseq(seq: ArrayLike) -> Tensor:
    """Drop zero coefficients of high degree, unless they are being differentiated."""
    c = array_of(seq)
    return c if is_followed(c) else c[: max(len(trim_zeros(c, "b")), 1)]


def _horner(x: Tensor, c: Tensor) -> Tensor:
    """Evaluate a polynomial by Horner's rule. As in np.polynomial, c[0] is the constant term."""
    result = c[-1] + x * 0
    for coefficient in reversed(c[:-1]):
        result = coefficient + result * x
    return result


def _at_every_point(x: ArrayLike, c: ArrayLike) -> Tensor:
    x, c = operand(x), inexact(atleast_1d(c))
    return _horner(x, c.reshape(c.shape + (1,) * np.ndim(x)))


def polyvalnd(pts: Any, c: ArrayLike) -> Tensor:
    first, *others = points = [array_of(x) for x in pts]
    if any(x.shape != first.shape for x in others):
        raise ShapeError(f"The coordinates need one shape, not {[x.shape for x in points]}.")
    result = _at_every_point(first, c)
    for x in others:
        result = _horner(x, result)
    return result


if hasattr(np.polynomial.polynomial, "polyvalnd"):  # not in older NumPy
    implements(np.polynomial.polynomial.polyvalnd)(polyvalnd)


@implements(np.polynomial.polynomial.polyval2d)
def polyval2d(x: ArrayLike, y: ArrayLike, c: ArrayLike) -> Tensor:
    return polyvalnd((x, y), c)


@implements(np.polynomial.polynomial.polygrid2d)
def polygrid2d(x: ArrayLike, y: ArrayLike, c: ArrayLike) -> Tensor:
    return _at_every_point(y, _at_every_point(x, c))
