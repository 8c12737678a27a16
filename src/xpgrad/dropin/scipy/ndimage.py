"""`scipy.ndimage`: linear filters. Weights, `cval` and `sigma` may be traced too."""

from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.shapes import as_axes, as_axis
from xpgrad.dropin.numpy.operands import array_of, inexact
from xpgrad.dropin.scipy.registry import Unsupported, replaces, store
from xpgrad.dropin.scipy.signal import extended, sliding_sum
from xpgrad.tensors.functions.creation import arange, result_type
from xpgrad.tensors.functions.elementwise import exp
from xpgrad.tensors.functions.manipulation import expand_dims, flip, permute_dims
from xpgrad.tensors.tensor import Tensor

scipy_ndimage = replaces("ndimage")

PADDINGS = {
    "reflect": "symmetric", "grid-mirror": "symmetric", "mirror": "reflect", "nearest": "edge",
    "wrap": "wrap", "grid-wrap": "wrap", "constant": "constant", "grid-constant": "constant",
}  # fmt: skip


def per_axis(setting: Any, axes: Any) -> list[Any]:
    is_one = (
        isinstance(setting, str) or not np.iterable(setting) or getattr(setting, "ndim", 1) == 0
    )
    settings = [setting] * len(axes) if is_one else list(setting)
    if len(settings) != len(axes):
        raise RuntimeError(f"Expected one setting, or one for each of {len(axes)} axes: {setting}.")
    return settings


def write_output(output: Any, result: Tensor) -> Any:
    """Apply ndimage's `output` argument, which is None, a dtype or an array to fill."""
    if not isinstance(output, Tensor | np.ndarray):
        return result.astype(result.dtype if output is None else output)
    if output.shape != result.shape:
        raise RuntimeError(f"output has shape {output.shape}, but the result has {result.shape}.")
    store(output, ..., result)
    return output


@scipy_ndimage
def correlate(
    input: ArrayLike, weights: ArrayLike, output: Any = None, mode: str = "reflect",
    cval: ArrayLike = 0.0, origin: Any = 0, *, axes: Any = None,
) -> Any:  # fmt: skip
    x, weights = array_of(input), inexact(weights).conj()
    if x.dtype.kind in "biu" or not x.size:
        raise Unsupported("an input that is empty, or of integers, to which SciPy would round")
    axes, widths = as_axes(axes, x.ndim), [(0, 0)] * x.ndim
    if mode not in PADDINGS or weights.ndim != len(axes) or not weights.size:
        raise RuntimeError(
            f"Cannot filter axes {axes} with mode {mode!r} and shape {weights.shape}."
        )
    for axis, size, shift in zip(axes, weights.shape, per_axis(origin, axes), strict=True):
        widths[axis] = (size // 2 + shift, size - 1 - size // 2 - shift)
        if min(widths[axis]) < 0:
            raise ValueError(f"The origin {shift} lies outside the {size} weights.")
    weights = permute_dims(weights, np.argsort(axes))
    weights = expand_dims(weights, [axis for axis in range(x.ndim) if axis not in axes])
    result = sliding_sum(extended(x, widths, PADDINGS[mode], cval), weights)
    dtype = result_type(x, 1j) if weights.dtype.kind == "c" else x.dtype
    return write_output(output, result.astype(dtype, copy=False))


@scipy_ndimage
def convolve(
    input: ArrayLike, weights: ArrayLike, output: Any = None, mode: str = "reflect",
    cval: ArrayLike = 0.0, origin: Any = 0, *, axes: Any = None,
) -> Any:  # fmt: skip
    weights = array_of(weights)
    shifts = zip(per_axis(origin, weights.shape), weights.shape, strict=True)
    mirrored = [-shift - (size + 1) % 2 for shift, size in shifts]
    return correlate(input, flip(weights).conj(), output, mode, cval, mirrored, axes=axes)


@scipy_ndimage
def correlate1d(
    input: ArrayLike, weights: ArrayLike, axis: int = -1, output: Any = None, mode: str = "reflect",
    cval: ArrayLike = 0.0, origin: int = 0,
) -> Any:  # fmt: skip
    return correlate(input, weights, output, mode, cval, origin, axes=axis)


@scipy_ndimage
def convolve1d(
    input: ArrayLike, weights: ArrayLike, axis: int = -1, output: Any = None, mode: str = "reflect",
    cval: ArrayLike = 0.0, origin: int = 0,
) -> Any:  # fmt: skip
    return convolve(input, weights, output, mode, cval, origin, axes=axis)


@scipy_ndimage
def gaussian_filter1d(
    input: ArrayLike, sigma: ArrayLike, axis: int = -1, order: int = 0, output: Any = None,
    mode: str = "reflect", cval: ArrayLike = 0.0, truncate: float = 4.0, *,
    radius: int | None = None,
) -> Any:  # fmt: skip
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    if radius < 0 or order < 0:
        raise ValueError(f"The radius and the order must not be negative, not {radius}, {order}.")
    z = arange(-radius, radius + 1) / sigma
    bell = exp(-0.5 * z * z)
    lower, hermite = 0, 1  # a Gaussian's derivative is the Gaussian times a Hermite polynomial
    for degree in range(order):
        lower, hermite = hermite, z * hermite - degree * lower
    weights = bell / bell.sum() * hermite / sigma**order
    return correlate1d(input, weights, axis, output, mode, cval)


@scipy_ndimage
def gaussian_filter(
    input: ArrayLike, sigma: ArrayLike, order: Any = 0, output: Any = None, mode: Any = "reflect",
    cval: ArrayLike = 0.0, truncate: float = 4.0, *, radius: Any = None, axes: Any = None,
) -> Any:  # fmt: skip
    x = array_of(input)
    axes = as_axes(axes, x.ndim)
    settings = (per_axis(setting, axes) for setting in (sigma, order, mode, radius))
    for axis, width, degree, edge, reach in zip(axes, *settings, strict=True):
        if width > 1e-15:
            x = gaussian_filter1d(x, width, axis, degree, None, edge, cval, truncate, radius=reach)
    return write_output(output, x)


@scipy_ndimage
def uniform_filter1d(
    input: ArrayLike, size: int, axis: int = -1, output: Any = None, mode: str = "reflect",
    cval: ArrayLike = 0.0, origin: int = 0,
) -> Any:  # fmt: skip
    return correlate1d(input, np.ones(size) / max(size, 1), axis, output, mode, cval, origin)


@scipy_ndimage
def uniform_filter(
    input: ArrayLike, size: Any = 3, output: Any = None, mode: Any = "reflect",
    cval: ArrayLike = 0.0, origin: Any = 0, *, axes: Any = None,
) -> Any:  # fmt: skip
    x = array_of(input)
    axes = as_axes(axes, x.ndim)
    settings = (per_axis(setting, axes) for setting in (size, mode, origin))
    for axis, length, edge, shift in zip(axes, *settings, strict=True):
        if length > 1:
            x = uniform_filter1d(x, length, axis, None, edge, cval, shift)
    return write_output(output, x)


@scipy_ndimage
def laplace(
    input: ArrayLike, output: Any = None, mode: Any = "reflect", cval: ArrayLike = 0.0, *,
    axes: Any = None,
) -> Any:  # fmt: skip
    x = array_of(input)
    axes = as_axes(axes, x.ndim)
    pairs = zip(axes, per_axis(mode, axes), strict=True)
    terms = [correlate1d(x, [1.0, -2.0, 1.0], axis, None, edge, cval) for axis, edge in pairs]
    return write_output(output, sum(terms[1:], terms[0]) if terms else x)


@scipy_ndimage
def gaussian_laplace(
    input: ArrayLike, sigma: ArrayLike, output: Any = None, mode: Any = "reflect",
    cval: ArrayLike = 0.0, *, axes: Any = None, **options: Any,
) -> Any:  # fmt: skip
    x = array_of(input)
    if axes is not None or not x.ndim:
        raise Unsupported("axes=")
    orders, edges = 2 * np.eye(x.ndim, dtype=int), per_axis(mode, x.shape)
    pairs = zip(orders.tolist(), edges, strict=True)
    terms = [gaussian_filter(x, sigma, order, None, edge, cval, **options) for order, edge in pairs]
    return write_output(output, sum(terms[1:], terms[0]))


def _register_edge_filter(name: str, smoothing: list[float]) -> None:
    @replaces("ndimage", name)
    def edge_filter(
        input: ArrayLike, axis: int = -1, output: Any = None, mode: Any = "reflect",
        cval: ArrayLike = 0.0,
    ) -> Any:  # fmt: skip
        x = array_of(input)
        axis, edges = as_axis(axis, x.ndim), per_axis(mode, x.shape)
        x = correlate1d(x, [-1.0, 0.0, 1.0], axis, None, edges[axis], cval)
        for other in range(x.ndim):
            if other != axis:
                x = correlate1d(x, smoothing, other, None, edges[other], cval)
        return write_output(output, x)


_register_edge_filter("sobel", [1.0, 2.0, 1.0])
_register_edge_filter("prewitt", [1.0, 1.0, 1.0])
