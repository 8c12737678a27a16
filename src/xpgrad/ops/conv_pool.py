"""Convolution and pooling: a window slides over the axes that follow batch and channels."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Shape, Value
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.ops.composite import FusedOp
from xpgrad.ops.creation import count_up, full_like
from xpgrad.ops.indexing import Cell, matrix_transpose, moveaxis, narrow, read, reshape
from xpgrad.ops.linear import broadcast_to, concat, matmul, pad, stack, total
from xpgrad.ops.pointwise import add, chain, equal, where
from xpgrad.ops.reductions import all_of, mean
from xpgrad.ops.searching import along_axis, argmax
from xpgrad.ops.view_steps import Path, Slice, within_bounds


class Window(NamedTuple):
    """The geometry of a sliding window, per spatial axis. A "tap" is one element of the window."""

    size: Shape
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape

    def extent(self) -> Shape:
        return tuple([(n - 1) * gap + 1 for n, gap in zip(self.size, self.dilation, strict=True)])

    def positions(self, image: Shape) -> Shape:
        """The output shape: the number of window positions along each axis."""
        axes = zip(image, self.padding, self.extent(), self.stride, strict=True)
        return tuple([(n + sum(border) - extent) // step + 1 for n, border, extent, step in axes])

    def least_image(self, positions: Shape) -> Shape:
        """The smallest image shape that gives this output shape."""
        axes = zip(positions, self.padding, self.extent(), self.stride, strict=True)
        return tuple([(n - 1) * step + extent - sum(border) for n, border, extent, step in axes])


def _taps(window: Window, positions: Shape) -> Iterator[Path]:
    """For each tap of the window, the strided slice of the padded images that the tap reads."""
    for tap in itertools.product(*map(range, window.size)):
        axes = zip(tap, window.dilation, window.stride, positions, strict=True)
        spans = (within_bounds(i * gap, count, step) for i, gap, step, count in axes)
        yield (Slice((slice(None), slice(None), *spans, ...)),)


def unfold(x: Value, window: Window, fill: float) -> Value:
    """im2col: the pixels that each tap reads, with shape (batch, channels, taps, *positions)."""
    padded, taps = pad(x, window.padding, fill), _taps(window, window.positions(x.shape[2:]))
    return stack([read(padded, path=tap) for tap in taps], 2)


def fold(patches: Value, window: Window, size: Shape) -> Value:
    """col2im, the transpose of `unfold`: add each tap's values back into images of this size."""
    sides = list(zip(size, window.padding, strict=True))
    padded = Cell(
        full_like(patches, 0, (*patches.shape[:2], *(n + sum(p) for n, p in sides))), True
    )
    for number, tap in enumerate(_taps(window, patches.shape[3:])):
        part = read(patches, path=(Slice((slice(None), slice(None), number, ...)),))
        padded.write(part, tap, add=True)
    inside = (slice(before, before + n) for n, (before, _) in sides)
    return read(padded.value, path=(Slice((slice(None), slice(None), *inside, ...)),))


def _with_bias(out: Value, bias: Value) -> Value:
    return out if bias is None else add(out, reshape(bias, (out.shape[1], *[1] * (out.ndim - 2))))


@FusedOp
def convolution(x: Value, weight: Value, bias: Value, *, window: Window, groups: int) -> Value:
    """Cross-correlation, as a matrix product of each group's filters and its unfolded input."""
    images, filters = x.shape[0], weight.shape[0]
    positions, depth = window.positions(x.shape[2:]), math.prod(weight.shape[1:])
    patches = reshape(unfold(x, window, 0), (images, groups, depth, math.prod(positions)))
    out = matmul(reshape(weight, (groups, filters // groups, depth)), patches)
    return _with_bias(reshape(out, (images, filters, *positions)), bias)


@FusedOp
def transposed_convolution(
    x: Value, weight: Value, bias: Value, *, window: Window, groups: int, size: Shape
) -> Value:
    """The transpose of a convolution over images of `size`: each pixel adds a scaled filter."""
    (images, channels, *positions), depth = x.shape, math.prod(weight.shape[1:])
    filters = matrix_transpose(reshape(weight, (groups, channels // groups, depth)))
    columns = matmul(
        filters, reshape(x, (images, groups, channels // groups, math.prod(positions)))
    )
    shape = (images, groups * weight.shape[1], math.prod(window.size), *positions)
    return _with_bias(fold(reshape(columns, shape), window, size), bias)


@FusedOp
def average_pool(x: Value, *, window: Window) -> Value:
    """The mean of each window, in which padding counts as zeros."""
    out = mean(unfold(x, window, 0), (2,))
    return reshape(out, (*out.shape[:2], *out.shape[3:]))


@FusedOp
def resample(x: Value, *tables: Value, axes: Shape) -> Value:
    """out[i] = sum over k of weights[i, k] * x[places[i, k]], along each of the axes.

    `tables` has places and weights in turn. A zero weight adds nothing, even beside an infinite x,
    so short rows can be padded with zeros.
    """
    for axis, places, weights in zip(axes, tables[::2], tables[1::2], strict=True):
        patches = read(moveaxis(x, axis, 0), places, path=())
        factors = reshape(weights, (*weights.shape, *[1] * (x.ndim - 1)))
        with ignore_fp_errors():
            out = total(chain(patches, factors), axes=(1,))
        x = moveaxis(reshape(out, (out.shape[0], *out.shape[2:])), 0, axis)
    return x


@FusedOp
def pad_from_edges(x: Value, *, widths: tuple[Shape, ...], mode: str) -> Value:
    """Pad the last axes by reflecting, repeating or wrapping around the elements of `x`."""
    for axis, (before, after) in enumerate(widths, x.ndim - len(widths)):
        if not (before or after):
            continue
        spans = {
            "reflect": (slice(1, before + 1), slice(-1 - after, -1)),
            "replicate": (slice(1), slice(-1, None)),
            "circular": (slice(x.shape[axis] - before, None), slice(after)),
        }[mode]
        first, last = (
            broadcast_to(narrow(x, axis, span), (*x.shape[:axis], n, *x.shape[axis + 1 :]))
            for span, n in zip(spans, (before, after), strict=True)
        )
        if mode == "reflect":
            first, last = (narrow(part, axis, slice(None, None, -1)) for part in (first, last))
        x = concat([first, x, last], axis)
    return x


@FusedOp
def max_pool(x: Value, *, window: Window) -> Value:
    """The maximum of each window. In a tie, the first maximum gets the whole gradient."""
    return at_first_maximum(x, x, window)


def at_first_maximum(picked: Value, x: Value, window: Window) -> Value:
    """From each window of `picked`, the element at the position of the first maximum of `x`."""
    patches = unfold(x, window, -math.inf)
    taps = count_up(length=patches.shape[2], device=device_of(x))
    peak = along_axis(argmax, patches, 2)
    if any(map(any, window.padding)):  # in a window of only -inf, the padding must not win
        is_image = unfold(full_like(x, 1, (1, 1, *x.shape[2:])), window, 0)
        is_tied = all_of(equal(patches, -math.inf), axes=(2,))
        peak = where(is_tied, along_axis(argmax, is_image, 2), peak)
    is_peak = equal(reshape(taps, (patches.shape[2], *[1] * (x.ndim - 2))), peak)
    chosen = total(
        where(is_peak, patches if picked is x else unfold(picked, window, 0), 0), axes=(2,)
    )
    return reshape(chosen, (*patches.shape[:2], *patches.shape[3:]))
