"""Convolution in C. Results keep their channels last in memory, behind NCHW strides.

A convolution is one matrix product whose left operand is a strided view of the padded images:
a row for each position of the window, and a column for each tap and channel.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from xpgrad.adapters.numpy import grouped
from xpgrad.adapters.numpy.buffers import empty
from xpgrad.adapters.numpy.elementwise import as_rows, dense, map_into
from xpgrad.adapters.numpy.layouts import channels_first, channels_last
from xpgrad.adapters.numpy.native import ABSENT, FLOAT32, accepts, call
from xpgrad.adapters.numpy.rows import column_sums, optional
from xpgrad.core.boxes import Shape
from xpgrad.core.op import Op
from xpgrad.ops import windows
from xpgrad.ops.windows import Window

FEW_WINDOWS = 1024


def _padded(images: ndarray, padding: Sequence[tuple[int, int]]) -> ndarray:
    """Channels-last images, dense and with borders of zeros."""
    if not any(map(any, padding)):
        return dense(images)
    sides = list(zip(images.shape[1:-1], padding, strict=True))
    out = empty((len(images), *(n + sum(border) for n, border in sides), images.shape[-1]))
    *outer, down, across = [(0, 0), *padding]
    planes = out.reshape(-1, out.shape[-3] if len(sides) > 1 else 1, *out.shape[-2:])
    call("clear_borders", planes, *down, *across)
    if len(outer) > 1:
        out[:, : outer[1][0]] = out[:, out.shape[1] - outer[1][1] :] = 0
    inside = (slice(before, before + n) for n, (before, _) in sides)
    map_into(out[(slice(None), *inside)], "copy", images)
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


def _filters(weight: ndarray, groups: int, transposed: bool) -> ndarray:
    """(groups, *taps, inputs, outputs), with the last two swapped for the transpose."""
    split = weight.reshape(groups, -1, *weight.shape[1:])
    return dense(split.transpose(0, *range(3, split.ndim), *((1, 2) if transposed else (2, 1))))


def _operands(patches: ndarray, weight: ndarray, groups: int) -> tuple[ndarray, ndarray]:
    """Windows and filters, with their channels and taps in one order.

    Taps first reads the images along memory. But for few windows, that gains less than it costs
    to rearrange the filters.
    """
    dims = weight.ndim - 2
    if math.prod(patches.shape[1 : dims + 2]) > FEW_WINDOWS or not weight.flags.c_contiguous:
        return patches, _filters(weight, groups, False)
    split = weight.reshape(groups, -1, *weight.shape[1:])
    by_channel = patches.transpose(*range(dims + 2), -1, *range(dims + 2, patches.ndim - 1))
    return by_channel, split.transpose(0, *range(2, split.ndim), 1)


def _fans_out(weight: ndarray, groups: int) -> int:
    """The filters for each channel of a depthwise convolution. With several, channels repeat."""
    return len(weight) // groups if groups > 1 and weight.shape[1] == 1 else 1


def _repeated(x: ndarray, copies: int) -> ndarray:
    images = channels_last(x)
    out = map_into(empty((*images.shape, copies)), "copy", images[..., None])
    return channels_first(out.reshape(*images.shape[:-1], -1))


def convolution(x: Any, weight: Any, bias: Any, *, window: Window, groups: int) -> Any:
    if not accepts(x, weight, bias):
        return NotImplemented
    if (copies := _fans_out(weight, groups)) > 1:
        x, groups = _repeated(x, copies), len(weight)
    out = empty((len(x), *window.positions(x.shape[2:]), len(weight)))
    if grouped.suits(weight.shape, groups):
        patches, filters = _input_windows(x, window, 1)[0], grouped.filters(weight, False)
        call("convolve_lanes", out, patches, filters, optional(bias))
    else:
        patches, filters = _operands(_input_windows(x, window, groups), weight, groups)
        call("contract", _by_group(out, groups), patches, filters, optional(bias), 1)
    return channels_first(out)


def convolution_backward(
    g: Any, x: Any, weight: Any, bias: Any, *, window: Window, groups: int, needs: Any
) -> Any:
    if not accepts(g):
        return NotImplemented
    g = channels_first(dense(channels_last(g)))
    options: dict[str, Any] = {"window": window, "groups": groups, "size": x.shape[2:]}
    return [
        transposed_convolution(g, weight, None, **options) if needs[0] else None,
        _weight_gradient(g, x, weight, window, groups) if needs[1] else None,
        column_sums(as_rows(channels_last(g))) if needs[2] else None,
    ]


def _weight_gradient(g: ndarray, x: ndarray, weight: Any, window: Window, groups: int) -> ndarray:
    """The same windows, summed over their positions instead of their taps."""
    if (copies := _fans_out(weight, groups)) > 1:
        x, groups = _repeated(x, copies), len(weight)
    g, shape = dense(channels_last(g)), weight.shape
    if grouped.suits(shape, groups):
        return grouped.weight_gradient(_input_windows(x, window, 1)[0], g, shape)
    patches, dims = _input_windows(x, window, groups), len(window.size)
    by_tap = patches.transpose(0, *range(dims + 2, patches.ndim), *range(1, dims + 2))
    filters = empty((groups, *window.size, shape[1], shape[0] // groups))
    call("contract", filters, by_tap, _by_group(g, groups), ABSENT, 1)
    return dense(filters.transpose(0, -1, -2, *range(1, dims + 1))).reshape(shape)


def transposed_convolution(
    x: Any, weight: Any, bias: Any, *, window: Window, groups: int, size: Shape
) -> Any:
    """A convolution with the flipped filters.

    Under a stride, a pixel is reached only by some taps, and by the same ones as the pixels a
    stride away. So each such class of pixels gets its own product, and no zero is multiplied.
    """
    if not accepts(x, weight, bias):
        return NotImplemented
    if (copies := _fans_out(weight, groups)) > 1:
        wide = transposed_convolution(x, weight, None, window=window, groups=len(weight), size=size)
        return channels_first(_added_up(channels_last(wide), copies, bias))
    axes = [_classes(n, x.shape[axis + 2], window, axis) for axis, n in enumerate(size)]
    padded = _padded(channels_last(x), [padding for padding, _ in axes])
    out, in_lanes = (
        empty((len(x), *size, groups * weight.shape[1])),
        grouped.suits(weight.shape, groups),
    )
    filters = grouped.filters(weight, True) if in_lanes else _filters(weight, groups, True)
    for combination in itertools.product(*(classes for _, classes in axes)):
        pixels, taps, walks = zip(*combination, strict=True)
        part = out[(slice(None), *pixels)]
        if not all(walk.taps for walk in walks):
            part[...] = 0 if bias is None else bias
        elif in_lanes:
            patches = _windows(padded, walks, 1)[0]
            call("convolve_lanes", part, patches, dense(filters[taps]), optional(bias))
        else:
            patches, chosen = _windows(padded, walks, groups), filters[(slice(None), *taps)]
            call("contract", _by_group(part, groups), patches, chosen, optional(bias), 1)
    return channels_first(out)


def _added_up(images: ndarray, copies: int, bias: ndarray | None) -> ndarray:
    """The transpose of repeating each channel, plus a bias."""
    out = map_into(
        empty(images[..., ::copies].shape), "add", images[..., ::copies], images[..., 1::copies]
    )
    for term in [*(images[..., i::copies] for i in range(2, copies)), *[bias] * (bias is not None)]:
        map_into(out, "add", out, term)
    return out


def transposed_convolution_backward(
    g: Any, x: Any, weight: Any, bias: Any, *, window: Window, groups: int, size: Shape, needs: Any
) -> Any:
    if not accepts(g):
        return NotImplemented
    return [
        convolution(g, weight, None, window=window, groups=groups) if needs[0] else None,
        _weight_gradient(x, g, weight, window, groups) if needs[1] else None,
        column_sums(as_rows(channels_last(g))) if needs[2] else None,
    ]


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


KERNELS: dict[Op | str, Callable[..., Any]] = {
    windows.convolution: convolution,
    windows.convolution.backward: convolution_backward,
    windows.transposed_convolution: transposed_convolution,
    windows.transposed_convolution.backward: transposed_convolution_backward,
}
