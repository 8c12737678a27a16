"""`scipy.interpolate`: the private compiled routines that its Python classes call.

If a SciPy release renames a routine, differentiating through that routine raises an error.
"""

import math
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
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
    """The index of the interval that holds each x. The first and last intervals are unbounded."""
    return (searchsorted(edges, x, "right") - 1).clip(margin, len(edges) - margin - 2)


def _horner(c: Tensor, s: Tensor, order: int) -> Tensor:
    """A derivative of the polynomial sum(c[-1 - n] * s ** n). Order -1 is the integral from 0."""
    total = zeros_like(c[0] * s)
    for n in range(len(c) - 1, max(order, 0) - 1, -1):
        total = total * s + c[-1 - n] * (math.perm(n, order) if order >= 0 else 1 / (n + 1))
    return total if order >= 0 else total * s


def _pieces(
    c: ArrayLike, edges: ArrayLike, x: ArrayLike, order: int, extrapolate: bool
) -> tuple[Tensor, Tensor]:
    c, edges, x = map(inexact, (c, edges, x))
    sign = where(edges[-1] >= edges[0], 1, -1)
    piece = _interval(sign * edges, sign * x)
    values = _horner(c[:, piece], (x - edges[piece])[:, None], order)
    inside = (sign * x >= sign * edges[0]) & (sign * x <= sign * edges[-1])
    return values if extrapolate else where(inside[:, None], values, math.nan), piece


@piecewise
def evaluate(
    c: ArrayLike, x: ArrayLike, xp: ArrayLike, dx: int, extrapolate: bool, out: Any
) -> None:
    if dx < 0:
        raise ValueError("Order of derivative cannot be negative")
    store(out, ..., _pieces(c, x, xp, dx, extrapolate)[0])


@piecewise
def integrate(
    c: ArrayLike, x: ArrayLike, a: ArrayLike, b: ArrayLike, extrapolate: bool, out: Any
) -> None:
    c, edges = array_of(c), array_of(x)
    whole = _horner(c, (edges[1:] - edges[:-1])[:, None], -1)
    partial, piece = _pieces(c, edges, stack([inexact(a), inexact(b)]), -1, extrapolate)
    passed = (arange(len(whole)) < piece[1]) * 1.0 - (arange(len(whole)) < piece[0])
    store(out, ..., passed @ whole + partial[1] - partial[0])


@piecewise
def fix_continuity(c: ArrayLike, x: ArrayLike, order: int) -> None:
    """Set the lowest coefficients, so that the first `order` derivatives are continuous."""
    fixed, edges = array_of(c).copy(), array_of(x)
    for n in range(order, -1, -1):
        start, fixed[-1 - n] = fixed[-1 - n, :1].copy(), 0
        rises = _horner(fixed, (edges[1:] - edges[:-1])[:, None], n) / math.factorial(n)
        fixed[-1 - n] = concat([start, rises[:-1]]).cumsum(0)
    store(c, ..., fixed)


def _basis(t: Tensor, k: int, x: Tensor, piece: Any, order: int = 0) -> Tensor:
    """The k + 1 B-splines that are nonzero on a piece, or a derivative, by de Boor's recurrence."""
    splines = [ones_like(x) if order <= k else zeros_like(x)]
    for degree in range(1, k + 1):
        lower, splines = splines, [zeros_like(x)]
        for n, spline in enumerate(lower, 1):
            start, end = t[piece + n - degree], t[piece + n]
            share = where(end == start, 0, spline / where(end == start, 1, end - start))
            falling, rising = (end - x, x - start) if degree <= k - order else (-degree, degree)
            splines[-1:] = splines[-1] + share * falling, share * rising
    return stack(splines, -1)


def design(t: ArrayLike, k: int, x: ArrayLike, order: int = 0) -> tuple[Tensor, Tensor]:
    """The sparse design matrix: for each x, the values and the indices of its nonzero B-splines."""
    t, x = inexact(t), inexact(x)
    piece = _interval(t, x, k)
    return _basis(t, k, x, piece, order), piece[:, None] + arange(-k, 1)


def is_outside(t: ArrayLike, k: int, x: ArrayLike) -> Tensor:
    return (array_of(x) < t[k]) | (array_of(x) > t[-k - 1])


@bsplines
def evaluate_spline(
    t: ArrayLike, c: ArrayLike, k: int, xp: ArrayLike, nu: int, extrapolate: bool, out: Any = None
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
def evaluate_all_bspl(t: ArrayLike, k: int, xval: ArrayLike, m: int, nu: int = 0) -> Tensor:
    return _basis(inexact(t), k, inexact(xval), m, nu)


@bsplines
def find_interval(t: ArrayLike, k: int, xval: ArrayLike, prev_l: int, extrapolate: bool) -> int:
    routine = original("interpolate._dierckx", "find_interval")
    return routine(
        np.array(concrete(t, "A knot")), k, concrete(xval, "A knot"), prev_l, extrapolate
    )


@bsplines
def _coloc(x: ArrayLike, t: ArrayLike, k: int, abT: ArrayLike, offset: int = 0) -> None:
    """Write the collocation matrix (the B-splines at x), transposed, in gbsv's banded layout."""
    splines, numbers = design(t, k, x)
    store(abT, (numbers, 2 * k + offset + arange(len(x))[:, None] - numbers), splines)


@replaces("linalg._flapack", "dgbsv", "zgbsv")
def gbsv(kl: int, ku: int, ab: ArrayLike, b: ArrayLike, **options: Any) -> tuple[Any, ...]:
    """LAPACK's banded solver. SciPy's splines use only the solution, so the factors are None."""
    return None, None, solve_banded((kl, ku), ab[kl:], b, check_finite=False), 0


@replaces("interpolate._interpnd")
def _ndim_coords_from_arrays(points: ArrayLike, ndim: int | None = None) -> Tensor:
    if isinstance(points, tuple) and len(points) > 1:
        return stack(broadcast_arrays(*map(inexact, points)), -1).astype(np.float64)
    points = array_of(points[0] if isinstance(points, tuple) else points)
    return points.reshape(-1, ndim or 1) if points.ndim == 1 else points


@replaces("interpolate._rgi_cython")
def find_indices(grid: Any, xi: ArrayLike) -> tuple[Tensor, Tensor]:
    if min(map(len, grid)) < 2:
        raise Unsupported("a grid that has one point along an axis")
    cells, shares = [], []
    for edges, x in zip(map(inexact, grid), inexact(xi), strict=True):
        cells.append(cell := _interval(edges, x))
        shares.append((x - edges[cell]) / (edges[cell + 1] - edges[cell]))
    return stack(cells), stack(shares)


@replaces("interpolate._rgi_cython")
def evaluate_linear_2d(
    values: ArrayLike, indices: ArrayLike, norm_distances: ArrayLike, grid: Any, out: Any
) -> Any:
    if min(map(len, grid)) < 2:
        raise Unsupported("a grid that has one point along an axis")
    values, (i, j), (x, y) = map(array_of, (values, indices, norm_distances))
    near, far = (values[row, j] * (1 - y) + values[row, j + 1] * y for row in (i, i + 1))
    return near * (1 - x) + far * x
