"""`scipy.interpolate`. `lift` follows its classes down to these routines.

They are private to SciPy. If a release renames one, its calls are refused again.
"""

import math
from typing import Any

import numpy as np

from xpgrad.dropin.numpy.operands import array_of, concrete, inexact
from xpgrad.dropin.scipy.linalg_solvers import solve_banded
from xpgrad.dropin.scipy.registry import Unsupported, original, replaces, store
from xpgrad.tensors.functions.creation import arange, ones_like, zeros_like
from xpgrad.tensors.functions.elementwise import where
from xpgrad.tensors.functions.manipulation import broadcast_arrays, concat, stack
from xpgrad.tensors.functions.selection import searchsorted
from xpgrad.tensors.tensor import Tensor

piecewise, bsplines = replaces("interpolate._ppoly"), replaces("interpolate._dierckx")


def _interval(edges: Tensor, x: Tensor, margin: int = 0) -> Tensor:
    """Where each x lies among rising edges. The outermost intervals reach to infinity."""
    return (searchsorted(edges, x, "right") - 1).clip(margin, len(edges) - margin - 2)


def _horner(c: Tensor, s: Tensor, order: int) -> Tensor:
    """A derivative of sum(c[-1 - n] * s ** n), or with order -1 its integral from 0."""
    total = zeros_like(c[0] * s)
    for n in range(len(c) - 1, max(order, 0) - 1, -1):
        total = total * s + c[-1 - n] * (math.perm(n, order) if order >= 0 else 1 / (n + 1))
    return total if order >= 0 else total * s


def _pieces(c: Any, edges: Any, x: Any, order: int, extrapolate: bool) -> tuple[Tensor, Tensor]:
    c, edges, x = map(inexact, (c, edges, x))
    sign = where(edges[-1] >= edges[0], 1, -1)
    piece = _interval(sign * edges, sign * x)
    values = _horner(c[:, piece], (x - edges[piece])[:, None], order)
    inside = (sign * x >= sign * edges[0]) & (sign * x <= sign * edges[-1])
    return values if extrapolate else where(inside[:, None], values, math.nan), piece


@piecewise
def evaluate(c: Any, x: Any, xp: Any, dx: int, extrapolate: bool, out: Any) -> None:
    if dx < 0:
        raise ValueError("Order of derivative cannot be negative")
    store(out, ..., _pieces(c, x, xp, dx, extrapolate)[0])


@piecewise
def integrate(c: Any, x: Any, a: Any, b: Any, extrapolate: bool, out: Any) -> None:
    c, edges = array_of(c), array_of(x)
    whole = _horner(c, (edges[1:] - edges[:-1])[:, None], -1)
    partial, piece = _pieces(c, edges, stack([inexact(a), inexact(b)]), -1, extrapolate)
    passed = (arange(len(whole)) < piece[1]) * 1.0 - (arange(len(whole)) < piece[0])
    store(out, ..., passed @ whole + partial[1] - partial[0])


@piecewise
def fix_continuity(c: Any, x: Any, order: int) -> None:
    """Set the lowest coefficients, so that each piece starts where the one before it ends."""
    fixed, edges = array_of(c).copy(), array_of(x)
    for n in range(order, -1, -1):
        start, fixed[-1 - n] = fixed[-1 - n, :1].copy(), 0
        rises = _horner(fixed, (edges[1:] - edges[:-1])[:, None], n) / math.factorial(n)
        fixed[-1 - n] = concat([start, rises[:-1]]).cumsum(0)
    store(c, ..., fixed)


def _basis(t: Tensor, k: int, x: Tensor, piece: Any, order: int = 0) -> Tensor:
    """The k + 1 B-splines that are not zero on a piece, or a derivative: de Boor's recurrence."""
    splines = [ones_like(x) if order <= k else zeros_like(x)]
    for degree in range(1, k + 1):
        lower, splines = splines, [zeros_like(x)]
        for n, spline in enumerate(lower, 1):
            start, end = t[piece + n - degree], t[piece + n]
            share = where(end == start, 0, spline / where(end == start, 1, end - start))
            falling, rising = (end - x, x - start) if degree <= k - order else (-degree, degree)
            splines[-1:] = splines[-1] + share * falling, share * rising
    return stack(splines, -1)


def design(t: Any, k: int, x: Any, order: int = 0) -> tuple[Tensor, Tensor]:
    """For each x, a row of the B-splines that reach it, and a row of their numbers."""
    t, x = inexact(t), inexact(x)
    piece = _interval(t, x, k)
    return _basis(t, k, x, piece, order), piece[:, None] + arange(-k, 1)


def is_outside(t: Any, k: int, x: Any) -> Tensor:
    return (array_of(x) < t[k]) | (array_of(x) > t[-k - 1])


@bsplines
def evaluate_spline(
    t: Any, c: Any, k: int, xp: Any, nu: int, extrapolate: bool, out: Any = None
) -> Tensor:
    if nu < 0:
        raise ValueError(f"Cannot do derivative order {nu}.")
    splines, numbers = design(t, k, xp, nu)
    values = (splines[..., None] * array_of(c)[numbers]).sum(1)
    values = values if extrapolate else where(is_outside(t, k, xp)[:, None], math.nan, values)
    if out is not None:  # before SciPy 1.16
        store(out, ..., values)
    return values


@bsplines
def evaluate_all_bspl(t: Any, k: int, xval: Any, m: int, nu: int = 0) -> Tensor:
    return _basis(inexact(t), k, inexact(xval), m, nu)


@bsplines
def find_interval(t: Any, k: int, xval: Any, prev_l: int, extrapolate: bool) -> int:
    routine = original("interpolate._dierckx", "find_interval")
    return routine(
        np.array(concrete(t, "A knot")), k, concrete(xval, "A knot"), prev_l, extrapolate
    )


@bsplines
def _coloc(x: Any, t: Any, k: int, abT: Any, offset: int = 0) -> None:
    """The matrix of the B-splines at x, transposed, in the banded layout of gbsv."""
    splines, numbers = design(t, k, x)
    store(abT, (numbers, 2 * k + offset + arange(len(x))[:, None] - numbers), splines)


@replaces("linalg._flapack", "dgbsv", "zgbsv")
def gbsv(kl: int, ku: int, ab: Any, b: Any, **options: Any) -> tuple[Any, ...]:
    """The solution, but not the factors."""
    return None, None, solve_banded((kl, ku), ab[kl:], b, check_finite=False), 0


@replaces("interpolate._interpnd")
def _ndim_coords_from_arrays(points: Any, ndim: int | None = None) -> Tensor:
    if isinstance(points, tuple) and len(points) > 1:
        return stack(broadcast_arrays(*map(inexact, points)), -1).astype(np.float64)
    points = array_of(points[0] if isinstance(points, tuple) else points)
    return points.reshape(-1, ndim or 1) if points.ndim == 1 else points


@replaces("interpolate._rgi_cython")
def find_indices(grid: Any, xi: Any) -> tuple[Tensor, Tensor]:
    if min(map(len, grid)) < 2:
        raise Unsupported("a grid that has one point along an axis")
    cells, shares = [], []
    for edges, x in zip(map(inexact, grid), inexact(xi), strict=True):
        cells.append(cell := _interval(edges, x))
        shares.append((x - edges[cell]) / (edges[cell + 1] - edges[cell]))
    return stack(cells), stack(shares)


@replaces("interpolate._rgi_cython")
def evaluate_linear_2d(values: Any, indices: Any, norm_distances: Any, grid: Any, out: Any) -> Any:
    if min(map(len, grid)) < 2:
        raise Unsupported("a grid that has one point along an axis")
    values, (i, j), (x, y) = map(array_of, (values, indices, norm_distances))
    near, far = (values[row, j] * (1 - y) + values[row, j + 1] * y for row in (i, i + 1))
    return near * (1 - x) + far * x
