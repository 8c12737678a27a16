"""Large 3 x 3 convolutions by Winograd's method, which needs a quarter of the multiplications.

A 3-D convolution becomes a 2-D one: the planes along the window's first axis are stacked as extra
channels.
"""

import math

from numpy import ndarray

from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.elementwise import copy_into, dense
from xpgrad.adapters.numpy.layouts import OptArray, channels_first, channels_last
from xpgrad.adapters.numpy.native import call
from xpgrad.adapters.numpy.softmax import optional
from xpgrad.core.boxes import Shape
from xpgrad.core.symbols import hint
from xpgrad.ops.conv_pool import Window

MIN_TILES = 48  # with fewer, transforming the filters costs more than the method saves
CHANNEL_UNIT = 16  # channel counts must be multiples of the widest SIMD vector


def suits(result: Shape, inputs: int, window: Window, groups: int) -> bool:
    """Whether the method pays. `result` is channels-last, and must half fill its 4 x 4 tiles."""
    steps = {*window.stride, *window.dilation}
    if window.size[-2:] != (3, 3) or len(window.size) > 3 or steps != {1}:
        return False
    *planes, height, width, outputs = map(hint, result)
    tiles, unit = -(-height // 4) * -(-width // 4), groups * CHANNEL_UNIT
    is_whole = inputs % unit == outputs % unit == 0
    return is_whole and math.prod(planes) * tiles >= MIN_TILES and height * width >= 8 * tiles


def _flat(x: ndarray, groups: int, planes: int, taps: int, before: int) -> ndarray:
    """Dense images (batch * planes, height, width, groups * taps * channels)."""
    images = channels_last(x)
    if x.ndim == 4:
        return dense(images)
    split = images.reshape(*images.shape[:-1], groups, -1)
    out = empty((x.shape[0], planes, *split.shape[2:-1], taps, split.shape[-1]))
    for tap in range(taps):
        shift, seen = tap - before, out[..., tap, :]
        start, stop = (min(max(edge - shift, 0), planes) for edge in (0, x.shape[2]))
        copy_into(seen[:, :start], 0)
        copy_into(seen[:, start:stop], split[:, start + shift : stop + shift])
        copy_into(seen[:, stop:], 0)
    return out.reshape(x.shape[0] * planes, *x.shape[3:], -1)


def _convolve(
    result: Shape, x: ndarray, filters: ndarray, bias: OptArray, padding: Shape
) -> ndarray:
    images = _flat(x, len(filters), result[1], filters.shape[1], padding[0])
    if x.ndim == 5:
        filters = dense(filters.transpose(0, 2, 3, 1, 4, 5))
        filters = filters.reshape(len(filters), 3, 3, -1, filters.shape[-1])
    out, workspace = empty(result), empty((36, math.prod(filters.shape[-2:]) + CHANNEL_UNIT))
    planes = out.reshape(-1, *result[-3:])
    call("winograd", planes, workspace, images, filters, optional(bias), *padding[-2:])
    return channels_first(out)


def convolve(
    result: Shape, x: ndarray, filters: ndarray, bias: OptArray, window: Window
) -> ndarray:
    """`filters` is dense: (groups, *taps, inputs, outputs)."""
    return _convolve(result, x, filters, bias, tuple(before for before, _ in window.padding))


def transposed(
    result: Shape, x: ndarray, filters: ndarray, bias: OptArray, window: Window
) -> ndarray:
    """The transpose is a convolution by the reflected filters."""
    reflected = filters[(slice(None), *[slice(None, None, -1)] * len(window.size))]
    sides = zip(window.size, window.padding, strict=True)
    return _convolve(result, x, reflected, bias, tuple(n - 1 - before for n, (before, _) in sides))


def weight_gradient(g: ndarray, x: ndarray, shape: Shape, window: Window) -> ndarray:
    """`g` is dense, with its channels last."""
    groups, taps = x.shape[1] // shape[1], math.prod(shape[2:-2])
    padding = [before for before, _ in window.padding]
    images = _flat(x, groups, g.shape[1], taps, padding[0])
    found = empty((groups, taps * shape[1], 3, 3, shape[0] // groups))
    planes = g.reshape(-1, *g.shape[-3:])
    call("winograd_gradient", found.transpose(0, 2, 3, 1, 4), planes, images, *padding[-2:])
    split = found.reshape(groups, taps, shape[1], 9, -1)
    return dense(split.transpose(0, 4, 2, 1, 3)).reshape(shape)
