"""Linear layers, embeddings and convolutions with quantized weights, in C."""

import math
from typing import Any

from numpy import ndarray

from xpgrad.adapters.numpy import products
from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.elementwise import dense
from xpgrad.adapters.numpy.layouts import Grads, OptArray, channels_first, channels_last, strided
from xpgrad.adapters.numpy.native import ABSENT, accepts, call
from xpgrad.adapters.numpy.softmax import optional
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Shape
from xpgrad.core.dtypes import int8
from xpgrad.ops import quantized
from xpgrad.ops.composite import Needs
from xpgrad.ops.conv_pool import Window

DEEPEST_WINDOW = 1 << 16  # more products of bytes could overflow an int32
SPARE_BYTES = 64  # the C kernel reads whole vectors, also at the end of the last image


def _integers(x: OptArray) -> ndarray:
    return ABSENT if x is None else x.astype(x.dtype, "C", copy=False)


def dequantize(
    codes: ndarray, scales: OptArray, rows: OptArray, *, bits: int, shape: Shape
) -> ndarray:
    if not accepts() or not (rows is None or (isinstance(rows, ndarray) and rows.size)):
        return NotImplemented
    out = empty(shape if rows is None else (*rows.shape, shape[1]))
    call("dequantize", out, *map(_integers, (codes, scales, rows)), bits)
    return out


def linear(
    x: ndarray, codes: ndarray, scales: OptArray, bias: OptArray, *, bits: int, outputs: int
) -> ndarray:
    if not accepts(x, bias):
        return NotImplemented
    out, x = empty((*x.shape[:-1], outputs)), x if x.strides[-1] == 4 else dense(x)
    call("quantized_linear", out, x, _integers(codes), _integers(scales), optional(bias), bits)
    return out


def linear_backward(
    g: ndarray, x: ndarray, codes: ndarray, scales: OptArray, bias: OptArray, *, bits: int,
    outputs: int, needs: Needs,
) -> Grads:  # fmt: skip
    """The float32 weight exists only during this call, and the tape keeps the codes instead."""
    if not accepts(g):
        return NotImplemented
    weight = dequantize(codes, scales, None, bits=bits, shape=(outputs, x.shape[-1]))
    dx, _, db = products.affine_backward(g, x, weight, bias, needs=(needs[0], False, needs[3]))
    return [dx, None, None, db]


def convolution(
    x: ndarray, grid: ndarray, codes: ndarray, scales: ndarray, sums: ndarray, bias: ndarray, *,
    window: Window,
) -> ndarray:  # fmt: skip
    batch, channels, *sides = x.shape
    if not accepts(x, grid, bias) or channels * math.prod(window.size) > DEEPEST_WINDOW:
        return NotImplemented
    borders = list(zip(sides, window.padding, strict=True))
    shape = (batch, *(n + sum(border) for n, border in borders), channels)
    memory, grid = empty((math.prod(shape) + SPARE_BYTES,), int8), dense(grid)
    padded, image_scales = memory[: math.prod(shape)].reshape(shape), empty((batch,))
    inside: Any = (slice(None), *(slice(before, before + n) for n, (before, _) in borders))
    call("round_images", padded, padded[inside], image_scales, dense(channels_last(x)), grid)

    positions, pitches = window.positions(tuple(sides)), padded.strides[1:-1]
    steps, gaps = (
        [n * pitch for n, pitch in zip(factors, pitches, strict=True)]
        for factors in (window.stride, window.dilation)
    )
    strides = (padded.strides[0], *steps, *gaps, 1)
    windows = strided(memory, (batch, *positions, *window.size, channels), 0, strides)
    out, weight = empty((batch, *positions, bias.shape[0])), map(_integers, (codes, scales, sums))
    call("quantized_convolution", out, windows, image_scales, grid, *weight, dense(bias))
    return channels_first(out)


KERNELS: Kernels = {
    quantized.dequantize: dequantize,
    quantized.quantized_linear: linear,
    quantized.quantized_linear.backward: linear_backward,
    quantized.quantized_convolution: convolution,
}
