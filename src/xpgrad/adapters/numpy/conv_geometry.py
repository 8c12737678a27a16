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
    """The transpose as convolutions: for each, its pixels, its taps and its walk over the input.

    Tap t of the window at p reads pixel i = p * stride + t * dilation - before. So under a stride,
    a pixel is reached only by some taps, and by the same ones as the pixels a stride away. Each
    such class of pixels gets its own product, and no zero is multiplied.
    """
    size, stride, dilation = window.size[axis], window.stride[axis], window.dilation[axis]
    before, common, classes = window.padding[axis][0], math.gcd(stride, dilation), []
    for first in range(min(stride, length)):
        taps = [t for t in range(size) if (first + before - t * dilation) % stride == 0]
        last = taps[-1] if taps else 0
        start = (first + before - last * dilation) // stride
        walk = AxisGeometry(
            start, len(range(first, length, stride)), 1, len(taps), dilation // common
        )
        classes.append((slice(first, None, stride), slice(last, None, -stride // common), walk))
    return classes
