"""`scipy.ndimage`: sampling an image between its pixels, with B-splines of order 0 to 5."""

import math
from functools import partial
from typing import Any

import numpy as np

from xpgrad.dropin.numpy.operands import array_of, concrete, inexact
from xpgrad.dropin.scipy.ndimage import PADDINGS, per_axis, scipy_ndimage, write_output
from xpgrad.dropin.scipy.registry import Unsupported, original
from xpgrad.dropin.scipy.signal import extended
from xpgrad.dropin.scipy.sparse import RowMap
from xpgrad.tensors.functions.creation import ones_like
from xpgrad.tensors.functions.elementwise import floor, where
from xpgrad.tensors.functions.manipulation import moveaxis, stack
from xpgrad.tensors.tensor import Tensor, apply

MARGIN = 12  # pixels that SciPy adds for the two modes whose prefilter has no exact boundary
SHORT = 64  # on shorter axes, SciPy's approximate boundary makes its prefilter unsymmetric


def _prefiltered(x: Tensor, order: int, mode: str) -> Tensor:
    """The coefficients of the spline through the pixels."""
    along_rows = partial(original("ndimage", "spline_filter1d"), order=order, axis=0, mode=mode)

    def solve(rows: np.ndarray) -> np.ndarray:
        return along_rows(rows, output=rows.dtype)

    def solve_transposed(rows: np.ndarray) -> np.ndarray:
        if len(rows) < SHORT:
            return solve(np.eye(len(rows))).T @ rows
        # The filter is symmetric once a mirror's end pixels, which are not repeated, count half.
        weights = np.ones((len(rows), 1))
        if mode not in ("reflect", "grid-mirror", "nearest", "grid-wrap"):
            weights[[0, -1]] = 0.5
        return weights * solve(rows / weights)

    for _ in range(x.ndim):
        x = moveaxis(apply(RowMap("A spline filter", solve, solve_transposed), x), 0, -1)
    return x


class Spline:
    """An image as a sum of B-splines, one on each pixel, and continued as `mode` says."""

    def __init__(self, image: Any, order: int, mode: str, cval: Any, prefilter: bool) -> None:
        x = array_of(image)
        if x.dtype.kind in "biu" or not x.size or not x.ndim:
            raise Unsupported("an input that is empty, or of integers, to which SciPy would round")
        if mode not in PADDINGS or order not in range(6):
            raise RuntimeError(f"Cannot interpolate with mode {mode!r} and order {order}.")
        self.order, self.mode, self.cval, self.margin = order, mode, cval, 0
        self.shape, self.dtype = x.shape, x.dtype
        x = x.astype(np.result_type(x.dtype, float), copy=False)
        if prefilter and order > 1:
            if mode in ("nearest", "grid-constant"):
                x = extended(x, [(MARGIN, MARGIN)] * x.ndim, PADDINGS[mode], cval)
                self.margin = MARGIN
            x = _prefiltered(x, order, mode)
        if mode == "grid-constant":  # every index beyond the image is clipped to this border
            x = extended(x, [(1, 1)] * x.ndim, "constant", cval)
            self.margin += 1
        self.coefficients = x

    def taps(self, z: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """The indices and the weights of the order + 1 coefficients around each coordinate."""
        size, z = self.coefficients.shape[axis], z + self.margin
        if self.mode == "wrap":  # the first pixel and the last coincide
            period = max(size - 1, 1)
            z = where(z < 0, period - -z % period, where(z > size - 1, z % period, z))
        z = z + (0.0 if self.order % 2 else 0.5)
        cell = floor(z)
        if self.order == 1 and self.mode in ("constant", "nearest", "wrap"):
            cell = where(z == size - 1, cell - 1, cell)  # the last pixel gets the inner slope
        t, weights = z - cell, [ones_like(z)]
        for k in range(1, self.order + 1):  # de Boor's recurrence
            pairs = enumerate(zip([0, *weights], [*weights, 0], strict=True))
            weights = [((t + k - j) * left + (1 - t + j) * right) / k for j, (left, right) in pairs]
        indices = stack([cell + j - self.order // 2 for j in range(self.order + 1)])
        return self._within_image(indices.astype(np.int64), size), stack(weights)

    def _within_image(self, indices: Tensor, size: int) -> Tensor:
        """Map indices beyond the edges to the pixels that the boundary mode repeats there."""
        if self.mode in ("nearest", "grid-constant") or size == 1:
            return indices.clip(0, size - 1)
        if self.mode == "grid-wrap":
            return indices % size
        is_repeated = self.mode in ("reflect", "grid-mirror")  # whether an end pixel shows twice
        period = 2 * size - (0 if is_repeated else 2)
        indices = indices % period
        return where(indices < size, indices, period - is_repeated - indices)

    def is_inside(self, z: Tensor, axis: int) -> Tensor:
        return (z >= 0) & (z <= self.shape[axis] - 1)

    def on_grid(self, coordinates: list[Tensor]) -> Tensor:
        """The values on a grid with these coordinates along each axis."""
        x = self.coefficients
        for axis, z in enumerate(coordinates):
            indices, weights = self.taps(z, axis)
            x = (moveaxis(x, 0, -1)[..., indices] * weights).sum(-2)
            if self.mode == "constant":
                x = where(self.is_inside(z, axis), x, self.cval)
        return x.astype(self.dtype)


@scipy_ndimage
def map_coordinates(
    input: Any, coordinates: Any, output: Any = None, order: int = 3, mode: str = "constant",
    cval: Any = 0.0, prefilter: bool = True,
) -> Any:  # fmt: skip
    spline, at = Spline(input, order, mode, cval, prefilter), inexact(coordinates)
    ndim = len(spline.shape)
    if at.ndim < 2 or len(at) != ndim:
        raise RuntimeError(f"Coordinates of shape {at.shape} do not fit {ndim} dimensions.")
    key, weights, inside = [], [], at[0] == at[0]
    for axis, z in enumerate(at):
        shape = (*[1] * axis, order + 1, *[1] * (ndim - axis - 1), *z.shape)
        indices, factors = spline.taps(z, axis)
        key.append(indices.reshape(shape))
        weights.append(factors.reshape(shape))
        inside = inside & spline.is_inside(z, axis)
    values = math.prod(weights, start=spline.coefficients[tuple(key)]).sum(range(ndim))
    values = where(inside, values, cval) if mode == "constant" else values
    return write_output(output, values.astype(spline.dtype))


@scipy_ndimage
def shift(
    input: Any, shift: Any, output: Any = None, order: int = 3, mode: str = "constant",
    cval: Any = 0.0, prefilter: bool = True,
) -> Any:  # fmt: skip
    spline = Spline(input, order, mode, cval, prefilter)
    pairs = zip(spline.shape, per_axis(shift, spline.shape), strict=True)
    return write_output(output, spline.on_grid([inexact(np.arange(n)) - s for n, s in pairs]))


@scipy_ndimage
def zoom(
    input: Any, zoom: Any, output: Any = None, order: int = 3, mode: str = "constant",
    cval: Any = 0.0, prefilter: bool = True, *, grid_mode: bool = False,
) -> Any:  # fmt: skip
    """The factors only choose the result's shape, so they have no derivative."""
    spline = Spline(input, order, mode, cval, prefilter)
    coordinates: list[np.ndarray] = []
    for old, factor in zip(
        spline.shape, per_axis(concrete(zoom, "zoom"), spline.shape), strict=True
    ):
        new = round(float(old * factor))
        if grid_mode:
            coordinates.append((np.arange(new) + 0.5) * (old / max(new, 1)) - 0.5)
        else:
            coordinates.append(np.arange(new) * ((old - 1) / max(new - 1, 1)))
    return write_output(output, spline.on_grid(list(map(inexact, coordinates))))
