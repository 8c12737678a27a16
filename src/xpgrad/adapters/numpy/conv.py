"""Convolution in C. Results keep their channels last in memory, behind NCHW strides.

A convolution is one matrix product whose left operand is a strided view of the padded images:
a row for each position of the window, and a column for each tap and channel.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from numpy import ndarray

from xpgrad.adapters.numpy import conv_grouped, conv_im2col, conv_winograd
from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.conv_geometry import AxisGeometry, pixel_classes
from xpgrad.adapters.numpy.elementwise import as_rows, copy_into, dense, map_into
from xpgrad.adapters.numpy.layouts import Grads, OptArray, channels_first, channels_last, strided
from xpgrad.adapters.numpy.native import ABSENT, accepts, call
from xpgrad.adapters.numpy.softmax import column_sums, optional
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Shape
from xpgrad.core.symbols import hint
from xpgrad.ops import conv_pool
from xpgrad.ops.composite import Needs
from xpgrad.ops.conv_pool import Window

FEW_WINDOWS = 1024


def _padded(images: ndarray, padding: Sequence[tuple[int, int]]) -> ndarray:
    """Channels-last images, dense and with borders of zeros."""
    if not any(map(any, padding)):
        return dense(images)
    lead = images.ndim - 1 - len(padding)
    sides = list(zip(images.shape[lead:-1], padding, strict=True))
    out = empty((*images.shape[:lead], *(n + sum(pad) for n, pad in sides), images.shape[-1]))
    *outer, down, across = [(0, 0), *padding]
    planes = out.reshape(-1, out.shape[-3] if len(sides) > 1 else 1, *out.shape[-2:])
    call("clear_borders", planes, *down, *across)
    if len(outer) > 1:
        copy_into(out[..., : outer[1][0], :, :, :], 0)
        copy_into(out[..., out.shape[-4] - outer[1][1] :, :, :, :], 0)
    inside: Any = (..., *(slice(before, before + n) for n, (before, _) in sides), slice(None))
    map_into(out[inside], "copy", images)
    return out


def _windows(images: ndarray, geometry: Sequence[AxisGeometry], groups: int) -> ndarray:
    """A view of shape (groups, batch, *positions, *taps, channels)."""
    channels, pitches = images.shape[-1] // groups, _dense_strides(images.shape)
    axes = list(zip(geometry, pitches[1:-1], strict=True))
    shape = (
        groups,
        images.shape[0],
        *(w.positions for w in geometry),
        *(w.taps for w in geometry),
        channels,
    )
    steps, gaps = ([getattr(w, name) * pitch for w, pitch in axes] for name in ("step", "gap"))
    start = sum(w.start * pitch for w, pitch in axes)
    return strided(images, shape, start, (4 * channels, pitches[0], *steps, *gaps, 4))


def _dense_strides(shape: Shape) -> list[int]:
    return [4 * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _by_group(images: ndarray, groups: int) -> ndarray:
    """(..., channels) as (groups, ..., channels of one group)."""
    split = images.reshape(*images.shape[:-1], groups, -1)
    return split.transpose(-2, *range(images.ndim - 1), -1)


def _input_windows(x: ndarray, window: Window, groups: int, apart: bool = False) -> ndarray:
    """The windows over `x`. With `apart`, each group is copied out, for cache locality."""
    axes = window.positions(x.shape[2:]), window.stride, window.size, window.dilation
    geometry = [AxisGeometry(0, *axis) for axis in zip(*axes, strict=True)]
    if not apart:
        return _windows(_padded(channels_last(x), window.padding), geometry, groups)
    padded = _padded(_by_group(channels_last(x), groups), window.padding)
    patches = _windows(padded.reshape(-1, *padded.shape[2:]), geometry, 1)
    return patches.reshape(groups, x.shape[0], *patches.shape[2:])


def _filters(weight: ndarray, groups: int, transposed: bool) -> ndarray:
    """(groups, *taps, inputs, outputs), with the last two swapped for the transpose."""
    split = weight.reshape(groups, -1, *weight.shape[1:])
    return dense(split.transpose(0, *range(3, split.ndim), *((1, 2) if transposed else (2, 1))))


def _operands(patches: ndarray, weight: ndarray, groups: int) -> tuple[ndarray, ndarray]:
    """Windows and filters, with their channels and taps in one order.

    Ordering by tap and then channel reads the images sequentially, but needs a rearranged copy of
    the filters. With few windows the copy costs more than it saves.
    """
    dims = weight.ndim - 2
    if hint(math.prod(patches.shape[1 : dims + 2])) > FEW_WINDOWS or not weight.flags.c_contiguous:
        return patches, _filters(weight, groups, False)
    split = weight.reshape(groups, -1, *weight.shape[1:])
    by_channel = patches.transpose(*range(dims + 2), -1, *range(dims + 2, patches.ndim - 1))
    return by_channel, split.transpose(0, *range(2, split.ndim), 1)


def convolution(
    x: ndarray, weight: ndarray, bias: OptArray, *, window: Window, groups: int
) -> ndarray:
    if groups == 1 and conv_im2col.suits(x, weight, bias):
        return conv_im2col.convolution(x, weight, bias, window)
    if not accepts(x, weight, bias):
        return NotImplemented
    if conv_grouped.suits(weight.shape, groups):
        return conv_grouped.convolution(x, weight, bias, window)[0]
    result = (x.shape[0], *window.positions(x.shape[2:]), len(weight))
    if conv_winograd.suits(result, x.shape[1], window, groups):
        return conv_winograd.convolve(result, x, _filters(weight, groups, False), bias, window)
    out = empty(result)
    patches, filters = _operands(_input_windows(x, window, groups), weight, groups)
    call("contract", _by_group(out, groups), patches, filters, optional(bias), 1)
    return channels_first(out)


def transposed_convolution(
    x: ndarray, weight: ndarray, bias: OptArray, *, window: Window, groups: int, size: Shape
) -> ndarray:
    if not accepts(x, weight, bias):
        return NotImplemented
    shape = (x.shape[0], groups * weight.shape[1], *size)
    if conv_grouped.suits(weight.shape, groups):
        return conv_grouped.transposed_convolution(x, weight, bias, window, shape)[0]
    if conv_winograd.suits(result := (x.shape[0], *size, shape[1]), x.shape[1], window, groups):
        return conv_winograd.transposed(result, x, _filters(weight, groups, True), bias, window)
    axes = [pixel_classes(length, window, axis) for axis, length in enumerate(size)]
    padding = [
        (max(0, *(-w.start for *_, w in classes)), max(0, *(w.stop() - n for *_, w in classes)))
        for classes, n in zip(axes, x.shape[2:], strict=True)
    ]
    padded = _padded(channels_last(x), padding)
    filters, out = _filters(weight, groups, True), empty((x.shape[0], *size, shape[1]))
    for combination in itertools.product(*axes):
        pixels, taps, geometry = zip(*combination, strict=True)
        part = out[(slice(None), *pixels)]
        if all(axis.taps for axis in geometry):
            moved = [
                AxisGeometry(w.start + pad[0], *w[1:])
                for w, pad in zip(geometry, padding, strict=True)
            ]
            patches, chosen = _windows(padded, moved, groups), filters[(slice(None), *taps)]
            call("contract", _by_group(part, groups), patches, chosen, optional(bias), 1)
        else:
            copy_into(part, 0 if bias is None else bias)
    return channels_first(out)


def _weight_gradient(g: ndarray, x: ndarray, shape: Shape, window: Window, groups: int) -> ndarray:
    """The gradient of the weight: the forward windows times g, summed over the positions."""
    g, dims = dense(channels_last(g)), len(window.size)
    if conv_winograd.suits(g.shape, x.shape[1], window, groups):
        return conv_winograd.weight_gradient(g, x, shape, window)
    patches = _input_windows(x, window, groups, groups > 1)
    by_tap = patches.transpose(0, *range(dims + 2, patches.ndim), *range(1, dims + 2))
    transposed = empty((groups, shape[1], *window.size, shape[0] // groups))
    filters = transposed.transpose(0, *range(2, dims + 2), 1, -1)
    call("contract", filters, by_tap, _by_group(g, groups), ABSENT, 1)
    return dense(filters.transpose(0, -1, -2, *range(1, dims + 1))).reshape(shape)


def convolution_backward(
    g: ndarray, x: ndarray, weight: ndarray, bias: OptArray, *, window: Window, groups: int,
    needs: Needs, size: Shape | None = None,
) -> Grads:  # fmt: skip
    """Backward of a convolution or, given `size`, of its transpose. Each is the other's vjp."""
    if groups == 1 and not size and conv_im2col.suits(g):
        return conv_im2col.convolution_backward(g, x, weight, window, needs)
    if not accepts(g):
        return NotImplemented
    g, dx, dw = channels_first(dense(channels_last(g))), None, None
    if any(needs[:2]) and conv_grouped.suits(weight.shape, groups):
        wanted = x if needs[1] else None, needs[0]
        if size:
            dx, dw = conv_grouped.convolution(g, weight, None, window, *wanted)
        else:
            dx, dw = conv_grouped.transposed_convolution(g, weight, None, window, x.shape, *wanted)
    else:
        if needs[0]:
            back = convolution if size else partial(transposed_convolution, size=x.shape[2:])
            dx = back(g, weight, None, window=window, groups=groups)
        if needs[1]:
            dw = _weight_gradient(*((x, g) if size else (g, x)), weight.shape, window, groups)
    return [dx, dw, column_sums(as_rows(channels_last(g))) if needs[2] else None]


KERNELS: Kernels = {
    conv_pool.convolution: convolution,
    conv_pool.convolution.backward: convolution_backward,
    conv_pool.transposed_convolution: transposed_convolution,
    conv_pool.transposed_convolution.backward: convolution_backward,
}
