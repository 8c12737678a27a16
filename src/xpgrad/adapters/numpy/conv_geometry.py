"""How the windows of a convolution, or of its transpose, move along one axis."""

import math
from functools import lru_cache
from typing import NamedTuple

from xpgrad.ops.conv_pool import Window


class AxisGeometry(NamedTuple):
    """Position p and tap t read `start + p * step + t * gap`."""

    start: int
    positions: int
    step: int
    taps: int
    gap: int

    def stop(self) -> int:
        return self.start + (self.positions - 1) * self.step + (self.taps - 1) * self.gap + 1


@lru_cache(maxsize=256)
def pixel_classes(
    length: int, window: Window, axis: int
) -> list[tuple[slice, slice, AxisGeometry]]:
    """Split a transposed convolution into plain ones, each as (pixels, taps, input geometry).

    Tap t of the window at p reads pixel i = p * stride + t * dilation - before. With a stride, only
    some taps reach a given pixel, and pixels one stride apart share the same taps. Each such class
    of pixels gets its own matrix product, so no work is spent on inserted zeros.
    """
    size, stride, dilation = window.size[axis], window.stride[axis], window.dilation[axis]
    before, common, classes = window.padding[axis][0], math.gcd(stride, dilation), []
    for first in range(min(stride, length)):
        taps = [t for t in range(size) if (first + before - t * dilation) % stride == 0]
        last = taps[-1] if taps else 0
        start = (first + before - last * dilation) // stride
        geometry = AxisGeometry(
            start, len(range(first, length, stride)), 1, len(taps), dilation // common
        )
        classes.append((slice(first, None, stride), slice(last, None, -stride // common), geometry))
    return classes
