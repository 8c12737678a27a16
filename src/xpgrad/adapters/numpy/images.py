"""Convolution and pooling in C. Results keep their channels last in memory, behind NCHW strides.

A convolution is one matrix product whose left operand is a strided view of the padded images:
a row for each position of the window, and a column for each tap and channel.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy.buffers import empty
from xpgrad.adapters.numpy.elementwise import as_rows, dense, map_into
from xpgrad.adapters.numpy.native import ABSENT, FLOAT32, accepts, call
from xpgrad.adapters.numpy.rows import channels_first, channels_last, column_sums
from xpgrad.core.boxes import Shape
from xpgrad.core.op import Op
from xpgrad.ops import windows
from xpgrad.ops.windows import Window


def _padded(images: ndarray, padding: Sequence[tuple[int, int]]) -> ndarray:
    """Channels-last images, dense and with borders of zeros."""
    if not any(map(any, padding)):
        return dense(images)
    (count, height, width, channels), (down, across) = images.shape, padding
    out = empty((count, height + sum(down), width + sum(across), channels))
    call("clear_borders", out, *down, *across)
    map_into(out[:, down[0] : down[0] + height, across[0] : across[0] + width], "copy", images)
    return out


class Walk(NamedTuple):
    """How windows move along one axis: position p and tap t read `start + p * step + t * gap`."""

    start: int
    positions: int
    step: int
    taps: int
    gap: int


def _windows(images: ndarray, walks: Sequence[Walk], groups: int) -> ndarray:
    """A view of shape (groups, batch, *positions, *taps, channels). NumPy checks its bounds."""
    channels, pitches = images.shape[-1] // groups, _dense_strides(images.shape)
    axes = list(zip(walks, pitches[1:-1], strict=True))
    shape = (groups, len(images), *(w.positions for w in walks), *(w.taps for w in walks), channels)
    steps, gaps = ([getattr(w, name) * pitch for w, pitch in axes] for name in ("step", "gap"))
    start = sum(w.start * pitch for w, pitch in axes)
    return ndarray(shape, FLOAT32, images, start, (4 * channels, pitches[0], *steps, *gaps, 4))


def _dense_strides(shape: Shape) -> list[int]:
    return [4 * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _by_group(images: ndarray, groups: int) -> ndarray:
    """(..., channels) as (groups, ..., channels of one group)."""
    split = images.reshape(*images.shape[:-1], groups, -1)
    return split.transpose(-2, *range(images.ndim - 1), -1)


def _input_windows(x: ndarray, window: Window, groups: int) -> ndarray:
    axes = zip(
        window.positions(x.shape[2:]), window.stride, window.size, window.dilation, strict=True
    )
    return _windows(_padded(channels_last(x), window.padding), [Walk(0, *a) for a in axes], groups)


def _empty_filters(shape: Shape) -> ndarray:
    """Room for (groups, *taps, rows, columns). Depthwise filters keep their groups side by side."""
    if shape[-2:] != (1, 1):
        return empty(shape)
    return _by_group(empty((*shape[1:-1], shape[0])), shape[0])


def _filters(weight: ndarray, groups: int, last: int) -> ndarray:
    """(groups, *taps, inputs, outputs) if `last` is 1, or with those two swapped if it is 2."""
    split = weight.reshape(groups, -1, *weight.shape[1:])
    filters = split.transpose(0, *range(3, split.ndim), 3 - last, last)
    return map_into(_empty_filters(filters.shape), "copy", filters)


def convolution(x: Any, weight: Any, bias: Any, *, window: Window, groups: int) -> Any:
    if not accepts(x, weight, bias) or x.ndim != 4:
        return NotImplemented
    out = empty((len(x), *window.positions(x.shape[2:]), len(weight)))
    patches, filters = _input_windows(x, window, groups), _filters(weight, groups, 1)
    bias = ABSENT if bias is None else dense(bias)
    call("contract", _by_group(out, groups), patches, filters, bias, 1)
    return channels_first(out)


def convolution_backward(
    g: Any, x: Any, weight: Any, bias: Any, *, window: Window, groups: int, needs: Any
) -> Any:
    if not accepts(g):
        return NotImplemented
    g = dense(channels_last(g))
    return [
        _input_gradient(g, x.shape, weight, window, groups) if needs[0] else None,
        _weight_gradient(g, x, weight.shape, window, groups) if needs[1] else None,
        column_sums(as_rows(g)) if needs[2] else None,
    ]


def _weight_gradient(g: ndarray, x: ndarray, shape: Shape, window: Window, groups: int) -> ndarray:
    """The same windows, summed over their positions instead of their taps."""
    patches, dims = _input_windows(x, window, groups), len(window.size)
    by_tap = patches.transpose(0, *range(dims + 2, patches.ndim), *range(1, dims + 2))
    filters = _empty_filters((groups, *window.size, shape[1], shape[0] // groups))
    call("contract", filters, by_tap, _by_group(g, groups), ABSENT, 1)
    return dense(filters.transpose(0, -1, -2, *range(1, dims + 1))).reshape(shape)


def _input_gradient(g: ndarray, shape: Shape, weight: ndarray, window: Window, groups: int) -> Any:
    """A convolution of g with the flipped filters.

    Under a stride, a pixel is reached only by some taps, and by the same ones as the pixels a
    stride away. So each such class of pixels gets its own product, and no zero is multiplied.
    """
    axes = [_classes(n, g.shape[axis + 1], window, axis) for axis, n in enumerate(shape[2:])]
    padded = _padded(g, [padding for padding, _ in axes])
    filters, out = _filters(weight, groups, 2), empty((shape[0], *shape[2:], shape[1]))
    for combination in itertools.product(*(classes for _, classes in axes)):
        pixels, taps, walks = zip(*combination, strict=True)
        part = _by_group(out, groups)[(slice(None), slice(None), *pixels)]
        if all(walk.taps for walk in walks):
            chosen = filters[(slice(None), *taps)]
            call("contract", part, _windows(padded, walks, groups), chosen, ABSENT, 1)
        else:
            part[...] = 0
    return channels_first(out)


def _classes(
    length: int, positions: int, window: Window, axis: int
) -> tuple[tuple[int, int], list[tuple[slice, slice, Walk]]]:
    """Along one axis: the padding that g needs, and each class's pixels, taps and walk over g.

    Tap t of the window at p reads pixel i = p * stride + t * dilation - before.
    """
    size, stride, dilation = window.size[axis], window.stride[axis], window.dilation[axis]
    before = window.padding[axis][0]
    lead = max(0, -((before - (size - 1) * dilation) // stride))
    trail = max(0, (length - 1 + before) // stride - (positions - 1))
    common, classes = math.gcd(stride, dilation), []
    for first in range(min(stride, length)):
        taps = [t for t in range(size) if (first + before - t * dilation) % stride == 0]
        last = taps[-1] if taps else 0
        start = lead + (first + before - last * dilation) // stride
        walk = Walk(start, len(range(first, length, stride)), 1, len(taps), dilation // common)
        classes.append((slice(first, None, stride), slice(last, None, -stride // common), walk))
    return (lead, trail), classes


def _geometry(window: Window) -> ndarray:
    before = [pad[0] for pad in window.padding]
    return np.array([window.size, window.stride, before, window.dilation], np.int64)


def max_pool(x: Any, *, window: Window) -> Any:
    if not accepts(x) or x.ndim != 4 or math.prod(window.size) > 1 << 24:  # C counts taps in floats
        return NotImplemented
    out = empty((len(x), *window.positions(x.shape[2:]), x.shape[1]))
    call("max_pool", out, dense(channels_last(x)), _geometry(window))
    return channels_first(out)


def max_pool_backward(g: Any, x: Any, *, window: Window, needs: Any) -> Any:
    if not accepts(g):
        return NotImplemented
    images = dense(channels_last(x))
    out = empty(images.shape)
    call("max_pool_backward", out, dense(channels_last(g)), images, _geometry(window))
    return [channels_first(out)]


KERNELS: dict[Op | str, Callable[..., Any]] = {
    windows.convolution: convolution,
    windows.convolution.backward: convolution_backward,
    windows.max_pool: max_pool,
    windows.max_pool.backward: max_pool_backward,
}
