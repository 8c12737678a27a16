"""`scipy.interpolate`: the splines of FITPACK, replaced at their public functions and methods."""

from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.dropin.numpy.linalg import any_true
from xpgrad.dropin.numpy.operands import array_of, first_tensor, inexact
from xpgrad.dropin.scipy.interpolate import design, evaluate_spline, is_outside
from xpgrad.dropin.scipy.registry import Unsupported, operands, original, replaces
from xpgrad.dropin.scipy.sparse_functions import spsolve
from xpgrad.tensors.functions.creation import zeros
from xpgrad.tensors.functions.elementwise import where
from xpgrad.tensors.functions.manipulation import broadcast_arrays, concat
from xpgrad.tensors.tensor import Tensor


@replaces("interpolate")
@replaces("interpolate._fitpack_impl")  # the module that UnivariateSpline calls
def splev(x: ArrayLike, tck: Any, der: int = 0, ext: int = 0) -> Any:
    """Outside the knots, `ext` asks for extrapolation, zero, an error or the edge's value."""
    if not isinstance(tck, tuple | list):  # a BSpline, whose own code is followed
        return NotImplemented
    t, c, k = tck
    if (c := array_of(c)).ndim > 1:  # a curve, with coefficients for each coordinate
        return [splev(x, (t, row, k), der, ext) for row in c]
    if not 0 <= der <= k or ext not in range(4):
        raise ValueError(f"splev takes der from 0 to {k} and ext from 0 to 3, not {der}, {ext}.")
    points = (x := inexact(x)).reshape(-1)
    outside = is_outside(t, k, points)
    if ext == 2 and any_true(outside):
        raise ValueError("Found x value not in the domain")
    points = points.clip(t[k], t[-k - 1]) if ext == 3 and der == 0 else points
    values = evaluate_spline(t, c[:, None], k, points, der, True)[:, 0]
    return +(where(outside, 0, values) if ext == 1 else values).reshape(x.shape)


def _require_interpolation(interpolates: bool, *settings: Any) -> None:
    """Only for an interpolating spline are the knots independent of y."""
    if not interpolates or first_tensor(settings) is not None:
        raise Unsupported("smoothing, periodic ends or traced x (make_interp_spline takes such x)")


def _coefficients(x: ArrayLike, y: ArrayLike, t: np.ndarray, k: int, length: int) -> Tensor:
    """The coefficients of the spline through the points, padded with zeros as FITPACK's are."""
    matrix = original("interpolate", "BSpline").design_matrix(x, t, k)
    return concat([spsolve(matrix, inexact(y).astype(np.float64)), zeros(length - len(x))])


@replaces("interpolate")
def splrep(
    x: ArrayLike, y: ArrayLike, w: ArrayLike = None, xb: Any = None, xe: Any = None, k: int = 3,
    task: int = 0, s: Any = None, t: ArrayLike = None, full_output: int = 0, per: int = 0,
    quiet: int = 1,
) -> Any:  # fmt: skip
    is_exact = w is None if s is None else s == 0
    _require_interpolation(is_exact and t is None and not task and not per, x, w, xb, xe, s)
    fit = original("interpolate", "splrep")(
        x, np.zeros(len(y)), w, xb, xe, k, 0, 0, None, full_output
    )
    knots, c, _ = fit[0] if full_output else fit
    tck = knots, c if full_output and fit[2] > 0 else _coefficients(x, y, knots, k, len(c)), k
    return (tck, *fit[1:]) if full_output else tck


@replaces("interpolate.InterpolatedUnivariateSpline", "__init__")
def _init_interpolating(
    self: Any, x: ArrayLike, y: ArrayLike, w: ArrayLike = None, bbox: Any = (None, None),
    k: int = 3, ext: Any = 0, check_finite: bool = False,
) -> None:  # fmt: skip
    """SciPy checks the arguments and places the knots. Its coefficients are then replaced."""
    _require_interpolation(True, x, w, bbox)
    (y,) = operands("UnivariateSpline", check_finite, y)
    kind = original("interpolate", "InterpolatedUnivariateSpline")
    kind.__init__(self, x, np.zeros(y.shape), w, bbox, k, ext, check_finite)
    x, _, *settings, n, t, c, fp, fpint, nrdata, ier = self._data
    c = _coefficients(x, y, t[:n], k, len(c))
    self._data = x, y, *settings, n, t, c, fp, fpint, nrdata, ier
    self._eval_args = t[:n], c[:n], k


@replaces("interpolate.UnivariateSpline", "__init__")
def _init_smoothing(
    self: Any, x: ArrayLike, y: ArrayLike, w: ArrayLike = None, bbox: Any = (None, None),
    k: int = 3, s: Any = None, ext: Any = 0, check_finite: bool = False,
) -> None:  # fmt: skip
    _require_interpolation(s is not None and s == 0, s)
    _init_interpolating(self, x, y, w, bbox, k, ext, check_finite)


def _surface(tck: Any, x: Tensor, y: Tensor, dx: int, dy: int) -> Tensor:
    """A spline of two variables, or a derivative. Outside the knots it has the edge's value."""
    tx, ty, c, kx, ky = tck
    if not (0 <= dx < kx and 0 <= dy < ky):
        raise ValueError(f"dx and dy must be below the degrees {kx} and {ky}, not {dx} and {dy}.")
    x, y = broadcast_arrays(x, y)
    (across, rows), (along, columns) = (
        design(t, k, z.reshape(-1).clip(t[k], t[-k - 1]), order)
        for t, k, z, order in ((tx, kx, x, dx), (ty, ky, y, dy))
    )
    patches = array_of(c).reshape(len(tx) - kx - 1, -1)[rows[:, :, None], columns[:, None]]
    return +(patches * across[:, :, None] * along[:, None]).sum((1, 2)).reshape(x.shape)


def _grid(x: ArrayLike, y: ArrayLike) -> tuple[Tensor, Tensor]:
    x, y = inexact(x).reshape(-1), inexact(y).reshape(-1)
    if any_true(x[1:] < x[:-1]) or any_true(y[1:] < y[:-1]):
        raise ValueError("x and y must be increasing when they span a grid.")
    return x[:, None], y


@replaces("interpolate.BivariateSpline", "__call__")
def _call_surface(
    self: Any, x: ArrayLike, y: ArrayLike, dx: int = 0, dy: int = 0, grid: bool = True
) -> Tensor:
    x, y = _grid(x, y) if grid else (inexact(x), inexact(y))
    return _surface((*self.tck[:3], *self.degrees), x, y, dx, dy)


@replaces("interpolate")
def bisplev(x: ArrayLike, y: ArrayLike, tck: Any, dx: int = 0, dy: int = 0) -> Tensor:
    z = _surface(tck, *_grid(x, y), dx, dy)
    return z if len(z) > 1 else z[0] if z.size > 1 else z[0, 0]
