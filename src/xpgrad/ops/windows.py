"""Convolution and pooling: a window slides over the axes that follow batch and channels."""

import itertools
import math
from typing import NamedTuple

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Shape, Value
from xpgrad.ops.composite import Layer
from xpgrad.ops.creation import count_up, full_like
from xpgrad.ops.cuts import Slice, within_bounds
from xpgrad.ops.indexing import read, reshape
from xpgrad.ops.linear import matmul, pad, stack, total
from xpgrad.ops.pointwise import add, equal, where
from xpgrad.ops.reductions import all_of
from xpgrad.ops.searching import along_axis, argmax


class Window(NamedTuple):
    """How a window moves, with an entry for each spatial axis."""

    size: Shape
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape

    def extent(self) -> Shape:
        return tuple([(n - 1) * gap + 1 for n, gap in zip(self.size, self.dilation, strict=True)])

    def positions(self, image: Shape) -> Shape:
        """How many places the window takes along each axis."""
        axes = zip(image, self.padding, self.extent(), self.stride, strict=True)
        return tuple([(n + sum(border) - extent) // step + 1 for n, border, extent, step in axes])


def unfold(x: Value, window: Window, fill: float) -> Value:
    """What each tap of the window sees: (batch, channels, taps, *positions)."""
    positions = window.positions(x.shape[2:])
    padded, seen = pad(x, window.padding, fill), []
    for tap in itertools.product(*map(range, window.size)):
        axes = zip(tap, window.dilation, window.stride, positions, strict=True)
        spans = (range(i * gap, i * gap + count * step, step) for i, gap, step, count in axes)
        key = (slice(None), slice(None), *map(within_bounds, spans), ...)
        seen.append(read(padded, path=(Slice(key),)))
    return stack(seen, 2)


@Layer
def convolution(x: Value, weight: Value, bias: Value, *, window: Window, groups: int) -> Value:
    """Cross-correlation, as a product of each group's filters with its unfolded input."""
    images, filters = x.shape[0], weight.shape[0]
    positions, depth = window.positions(x.shape[2:]), math.prod(weight.shape[1:])
    patches = reshape(unfold(x, window, 0), (images, groups, depth, math.prod(positions)))
    out = matmul(reshape(weight, (groups, filters // groups, depth)), patches)
    out = reshape(out, (images, filters, *positions))
    return out if bias is None else add(out, reshape(bias, (filters, *[1] * len(positions))))


@Layer
def max_pool(x: Value, *, window: Window) -> Value:
    """The first maximum of each window, which alone gets the gradient."""
    return at_first_maximum(x, x, window)


def at_first_maximum(picked: Value, x: Value, window: Window) -> Value:
    """From each window of `picked`, the element at the place where `x` first peaks."""
    seen = unfold(x, window, -math.inf)
    taps = count_up(length=seen.shape[2], device=device_of(x))
    peak = along_axis(argmax, seen, 2)
    if any(map(any, window.padding)):  # where all is -inf, the border ties with the image
        is_image = unfold(full_like(x, 1, (1, 1, *x.shape[2:])), window, 0)
        is_tied = all_of(equal(seen, -math.inf), axes=(2,))
        peak = where(is_tied, along_axis(argmax, is_image, 2), peak)
    is_peak = equal(reshape(taps, (seen.shape[2], *[1] * (x.ndim - 2))), peak)
    chosen = total(where(is_peak, seen if picked is x else unfold(picked, window, 0), 0), axes=(2,))
    return reshape(chosen, (*seen.shape[:2], *seen.shape[3:]))
