"""Convolution with few channels per group, such as depthwise. `conv_grouped.c` has the method.

A convolution and its transpose are each other's derivative. Given `other`, an array of the
result's shape, each also returns the gradient of sum(result * other) by the weight.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.conv_geometry import AxisGeometry, pixel_classes
from xpgrad.adapters.numpy.elementwise import copy_into, dense, map_into
from xpgrad.adapters.numpy.layouts import OptArray, channels_first, channels_last
from xpgrad.adapters.numpy.native import ABSENT, call, library
from xpgrad.adapters.numpy.softmax import column_sums, optional
from xpgrad.core.boxes import Array, Shape
from xpgrad.ops.conv_pool import Window

PIXELS_PER_PART = 1024
WIDEST_GROUP = 8  # for wider groups, matrix products are quicker
UNIT_AXIS = AxisGeometry(0, 1, 1, 1, 1)


def suits(shape: Shape, groups: int) -> bool:
    """Whether the weight is depthwise, or has narrow, square groups that tile a SIMD vector."""
    width = shape[1]
    tiles = shape[0] == groups * width and min(library().lane_count(), WIDEST_GROUP) % width == 0
    return groups > 1 and (width == 1 or tiles)


@lru_cache(maxsize=64)
def _weight_indices(shape: Shape, transposed: bool) -> ndarray:
    """The flat index in the weight of each element of the C kernel's filters (*taps, r, c)."""
    channels, width = np.arange(shape[0]), shape[1]
    partners = channels ^ np.arange(width)[:, None]
    outputs, inputs = (channels, partners) if transposed else (partners, channels)
    index = np.arange(math.prod(shape)).reshape(shape)
    return np.ascontiguousarray(np.moveaxis(index, (0, 1), (-2, -1))[..., outputs, inputs % width])


def _taken(weight: ndarray, index: ndarray) -> ndarray:
    out = empty(index.shape)
    call("take_rows", out, dense(weight), np.ascontiguousarray(index, np.int64), 4)
    return out


def _put(gradient: ndarray, index: ndarray, d_filters: ndarray) -> None:
    call(
        "put_rows", gradient.reshape(-1, 1), d_filters, np.ascontiguousarray(index, np.int64), 4, 0
    )


def _with_three_sides(x: OptArray) -> ndarray:
    return ABSENT if x is None else x[(slice(None), slice(None), *[None] * (5 - x.ndim))]


def _run(
    out: Array, images: ndarray, sides: Sequence[AxisGeometry], filters: ndarray, bias: OptArray,
    other: OptArray, transposed: bool,
) -> Array:  # fmt: skip
    """Fill in `out`, unless it is None. With `other`, return the gradient of the filters."""
    parts = ABSENT
    if other is not None:
        count = math.prod(other.shape[:-1]) // PIXELS_PER_PART
        parts = empty((max(1, min(32, count)), *filters.shape))
    table = np.array([sides[0], *[UNIT_AXIS] * (3 - len(sides)), *sides[1:]], np.int64)
    out, images, wide = map(_with_three_sides, (out, images, other))
    call("convolve_lanes", out, parts, images, table, filters, optional(bias), wide, transposed)
    return None if other is None else column_sums(parts.reshape(len(parts), -1))


def _images(x: ndarray, channels: int) -> ndarray:
    """Dense and channels-last. A channel that has several filters is repeated for each."""
    images = channels_last(x)
    if x.shape[1] == channels:
        return dense(images)
    out = empty((*images.shape[:-1], channels))
    map_into(out.reshape(*images.shape, -1), "copy", images[..., None])
    return out


def _added_up(images: ndarray, channels: int, bias: OptArray) -> ndarray:
    """The transpose of `_images`: sum the repeats of each channel, and add the bias."""
    copies = images.shape[-1] // channels
    first, second, *more = (images[..., i::copies] for i in range(copies))
    out = map_into(empty(first.shape), "add", first, second)
    for term in more if bias is None else [*more, bias]:
        map_into(out, "add", out, term)
    return out


def convolution(
    x: ndarray, weight: ndarray, bias: OptArray, window: Window, other: OptArray = None,
    wanted: bool = True,
) -> tuple[Array, Array]:  # fmt: skip
    index, positions = _weight_indices(weight.shape, False), window.positions(x.shape[2:])
    starts = (-before for before, _ in window.padding)
    sides = list(map(AxisGeometry, starts, positions, window.stride, window.size, window.dilation))
    out = empty((x.shape[0], *positions, len(weight))) if wanted else None
    other = None if other is None else _images(other, len(weight))
    d_filters = _run(out, _images(x, len(weight)), sides, _taken(weight, index), bias, other, False)
    gradient = None
    if d_filters is not None:
        gradient = empty(weight.shape)
        _put(gradient, index, d_filters)
    return None if out is None else channels_first(out), gradient


def transposed_convolution(
    x: ndarray, weight: ndarray, bias: OptArray, window: Window, shape: Shape,
    other: OptArray = None, wanted: bool = True,
) -> tuple[Array, Array]:  # fmt: skip
    """`shape` is that of the result."""
    index, images = _weight_indices(weight.shape, True), _images(x, len(weight))
    out: Array = empty((x.shape[0], *shape[2:], len(weight))) if wanted else None
    other = None if other is None else _images(other, len(weight))
    gradient: Array = None if other is None else copy_into(empty(weight.shape), 0)
    shift = bias if shape[1] == len(weight) else None
    axes = [pixel_classes(length, window, axis) for axis, length in enumerate(shape[2:])]
    for combination in itertools.product(*axes):
        pixels, taps, sides = zip(*combination, strict=True)
        part, other_part = (a if a is None else a[(slice(None), *pixels)] for a in (out, other))
        if all(axis.taps for axis in sides):
            d_filters = _run(
                part, images, sides, _taken(weight, index[taps]), shift, other_part, True
            )
            if d_filters is not None:  # each tap belongs to one class
                _put(gradient, index[taps], d_filters)
        elif part is not None:
            copy_into(part, 0 if shift is None else shift)
    if wanted and shape[1] != len(weight):
        out = _added_up(out, shape[1], bias)
    return channels_first(out) if wanted else None, gradient
