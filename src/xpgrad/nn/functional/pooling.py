"""Pooling, in 1, 2 or 3 dimensions."""

import math
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import ArrayLike, Shape, Value
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import Sizes, as_shape
from xpgrad.core.symbols import is_exported
from xpgrad.nn.functional import resize_tables as tables
from xpgrad.nn.functional.operands import as_float, as_indices, narrowed, widened
from xpgrad.nn.functional.window_arguments import (
    as_batch,
    batched_like,
    check_fit,
    for_each_dimension,
    make_window,
    per_axis,
)
from xpgrad.ops import conv_pool
from xpgrad.ops.conv_pool import Window
from xpgrad.ops.creation import count_up
from xpgrad.ops.indexing import reshape
from xpgrad.ops.pointwise import multiply
from xpgrad.ops.reductions import mean
from xpgrad.ops.searching import check_range
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.functions.creation import arange, asarray, zeros
from xpgrad.tensors.functions.manipulation import broadcast_to
from xpgrad.tensors.functions.selection import take_along_axis
from xpgrad.tensors.tensor import Tensor, wrap

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d",
    "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d",
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "lp_pool1d", "lp_pool2d", "lp_pool3d",
    "max_pool1d", "max_pool2d", "max_pool3d", "max_unpool1d", "max_unpool2d", "max_unpool3d",
]  # fmt: skip


def _pooling_window(
    dims: int, size: Any, stride: Sizes | None, padding: Sizes, dilation: Sizes = 1
) -> Window:
    if stride is None or (isinstance(stride, tuple | list) and not stride):
        stride = size
    window = make_window(dims, size, stride, per_axis(padding, dims, "padding", 0), dilation)
    if any(2 * before > n for (before, _), n in zip(window.padding, window.size, strict=True)):
        raise ValueError(f"padding={padding} is more than half of kernel_size={size}.")
    return window


def _apply_ceil_mode(window: Window, image: Shape, ceil_mode: bool, name: str) -> Window:
    """With `ceil_mode`, pad the far side for one more window, if that starts inside the image."""
    if ceil_mode:
        padding = []
        for axis, count in enumerate(window.positions(image)):
            (before, after), step = window.padding[axis], window.stride[axis]
            if is_exported(image[axis]) and after + step <= window.extent()[axis]:
                padding.append((before, after + step - 1))  # this rounds up for any length
                continue
            overhang = count * step + window.extent()[axis] - (before + image[axis] + after)
            extends = overhang < step and count * step < before + image[axis]
            padding.append((before, after + overhang * extends))
        window = window._replace(padding=tuple(padding))
    check_fit(image, window, name)
    return window


def _flat_indices(images: Value) -> Value:
    """The flat index of each pixel within its image."""
    places = count_up(length=math.prod(images.shape[2:]), device=device_of(images))
    return reshape(places, (1, 1, *images.shape[2:]))


def max_pool(
    dims: int,
    input: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window. In a tie, the first maximum gets the gradient."""
    name, x = f"max_pool{dims}d", as_float(input)
    images = as_batch(x, dims, name)
    window = _pooling_window(dims, kernel_size, stride, padding, dilation)
    window = _apply_ceil_mode(window, images.shape[2:], ceil_mode, name)
    out = batched_like(conv_pool.max_pool(images, window=window), x)
    if not return_indices:
        return out
    return out, batched_like(conv_pool.at_first_maximum(_flat_indices(images), images, window), x)


def max_unpool(
    dims: int,
    input: ArrayLike,
    indices: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sizes | None = None,
) -> Tensor:
    """Put maxima back at the indices that max pooling returned, with zeros elsewhere."""
    name, x = f"max_unpool{dims}d", as_float(input)
    as_batch(x, dims, name)
    size = _pooling_window(dims, kernel_size, stride, padding).least_image(x.shape[-dims:])
    size = per_axis(size if output_size is None else as_shape(output_size)[-dims:], dims, "size")
    places = as_indices(indices, x, f"The indices of {name}")
    if places.shape != x.shape:
        raise ShapeError(f"{name} got input of shape {x.shape}, but indices of {places.shape}.")
    places = check_range(places, size=math.prod(size), what="The index")
    flat = math.prod(x.shape[:-dims]), math.prod(x.shape[-dims:])
    out = zeros((flat[0], math.prod(size)), dtypes.dtype_of(x), device=device_of(x))
    rows = arange(flat[0], device=out.device)[:, None]
    out[rows, wrap(reshape(places, flat))] = wrap(reshape(x, flat))
    return out.reshape(*x.shape[:-dims], *size)


def avg_pool(
    dims: int,
    input: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window. The extra padding that `ceil_mode` adds is not counted."""
    name, (x, half) = f"avg_pool{dims}d", widened(as_float(input), always_returns=True)
    images, asked = as_batch(x, dims, name), _pooling_window(dims, kernel_size, stride, padding)
    window = _apply_ceil_mode(asked, images.shape[2:], ceil_mode, name)
    out = conv_pool.average_pool(images, window=window)
    if divisor_override is not None:
        if not divisor_override:
            raise ValueError("divisor_override must not be zero.")
        out = multiply(out, math.prod(window.size) / float(divisor_override))
        return narrowed(batched_like(out, x), half)
    for axis, (border, _) in enumerate(asked.padding):
        size, step, count = window.size[axis], window.stride[axis], out.shape[axis + 2]
        low, high = -border * count_include_pad, images.shape[axis + 2] + border * count_include_pad
        if low > -border or (count - 1) * step - border + size > high:
            starts = arange(count, device=device_of(x)) * step - border
            counted = fn.minimum(starts + size, high) - fn.maximum(starts, low)
            factors = size / counted.astype(dtypes.dtype_of(x))
            out = multiply(out, reshape(factors._share(), (count, *[1] * (dims - 1 - axis))))
    return narrowed(batched_like(out, x), half)


def lp_pool(
    dims: int,
    input: ArrayLike,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """sum(x^p)^(1 / p) over each window, where p is `norm_type`."""
    (x, half), p = widened(as_float(input)), float(norm_type)
    if p == 0 or not math.isfinite(p):
        raise ValueError(f"norm_type must be finite and not zero, but is {norm_type}.")
    means = avg_pool(dims, wrap(x) ** p, kernel_size, stride, 0, ceil_mode)
    sums = means * math.prod(per_axis(kernel_size, dims, "kernel_size"))
    return narrowed(fn.where(sums == 0, 0, sums) ** (1 / p), half)


def _grid(images: Value, output_size: Sizes, name: str) -> Shape:
    """The output size of an adaptive pool. None keeps the input's length on that axis."""
    sides = images.shape[2:]
    if 0 in sides:
        raise ShapeError(f"{name} cannot pool the empty input of shape {tuple(images.shape)}.")
    if isinstance(output_size, tuple | list) and len(output_size) == len(sides):
        output_size = [old if n is None else n for old, n in zip(sides, output_size, strict=True)]
    return per_axis(output_size, len(sides), "output_size")


def adaptive_avg_pool(dims: int, input: ArrayLike, output_size: Sizes) -> Tensor:
    """The mean of each cell in a grid of this size."""
    name, (x, half) = f"adaptive_avg_pool{dims}d", widened(as_float(input), always_returns=True)
    out = as_batch(x, dims, name)
    grid = _grid(out, output_size, name)
    if max(grid) == 1:
        out = mean(out, tuple(range(2, out.ndim)))
    sides = enumerate(zip(out.shape[2:], grid, strict=True), 2)
    cells = {axis: tables.cells(n, count) for axis, (n, count) in sides if n != count}
    return +narrowed(batched_like(tables.resampled(out, cells), x), half)


def adaptive_max_pool(
    dims: int, input: ArrayLike, output_size: Sizes, return_indices: bool = False
) -> Any:
    """The first maximum of each cell in a grid of this size."""
    name, x = f"adaptive_max_pool{dims}d", as_float(input)
    images = as_batch(x, dims, name)
    grid = _grid(images, output_size, name)
    size, rest = zip(*map(divmod, images.shape[2:], grid), strict=True)
    if not any(rest):
        return max_pool(dims, wrap(x), size, return_indices=return_indices)
    peaks, places = wrap(images), broadcast_to(wrap(_flat_indices(images)), images.shape)
    for axis in reversed(range(2, images.ndim)):  # last axis first, so ties go to the first pixel
        cells = asarray(tables.cells(images.shape[axis], grid[axis - 2])[0], device=peaks.device)
        peaks, places = peaks.take(cells, axis), places.take(cells, axis)
        best = peaks.argmax(axis + 1, keepdims=True)
        peaks, places = (
            take_along_axis(t, best, axis + 1).squeeze(axis + 1) for t in (peaks, places)
        )
    out = batched_like(peaks._share(), x)
    return (out, batched_like(places._share(), x)) if return_indices else out


max_pool1d, max_pool2d, max_pool3d = for_each_dimension(max_pool)
max_unpool1d, max_unpool2d, max_unpool3d = for_each_dimension(max_unpool)
avg_pool1d, avg_pool2d, avg_pool3d = for_each_dimension(avg_pool)
lp_pool1d, lp_pool2d, lp_pool3d = for_each_dimension(lp_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = for_each_dimension(
    adaptive_avg_pool
)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = for_each_dimension(
    adaptive_max_pool
)
