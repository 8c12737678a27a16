"""The products of a convolution with narrow groups, such as a depthwise one. See `grouped.c`."""

import math

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy.buffers import empty
from xpgrad.adapters.numpy.elementwise import dense
from xpgrad.adapters.numpy.native import FLOAT32, call, library
from xpgrad.core.boxes import Shape

PIXELS_PER_PART = 512


def suits(shape: Shape, groups: int) -> bool:
    """Whether each group has as many outputs as inputs, and whole groups fill a vector."""
    width = shape[1]
    return groups > 1 and shape[0] == groups * width and library().lane_count() % width == 0


def _partners(channels: int, width: int) -> tuple[ndarray, ndarray]:
    """For each r and input channel c: the output c ^ r, and the place of c in its group."""
    inputs = np.arange(channels)
    return inputs ^ np.arange(width)[:, None], inputs % width


def filters(weight: ndarray, transposed: bool) -> ndarray:
    """The weight as (*taps, r, channel), for the convolution or for its transpose."""
    outputs, inputs = _partners(*weight.shape[:2])
    if transposed:
        outputs, inputs = np.arange(len(weight)), outputs % weight.shape[1]
    return dense(weight.transpose(*range(2, weight.ndim), 0, 1)[..., outputs, inputs])


def weight_gradient(windows: ndarray, g: ndarray, shape: Shape) -> ndarray:
    """Given windows of shape (*pixels, *taps, channels), and g of (*pixels, channels)."""
    pixels = math.prod(g.shape[:-1])
    parts = empty((max(1, min(32, pixels // PIXELS_PER_PART)), *shape[2:], shape[1], shape[0]))
    call("correlate_lanes", parts, windows, g)
    out = np.empty(shape, FLOAT32)
    out[_partners(*shape[:2])] = np.moveaxis(parts.sum(0), (-2, -1), (0, 1))
    return out
