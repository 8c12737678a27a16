"""Ops on quantized weights. A weight of shape (outputs, inputs) is stored as codes and scales.

The codes have the shape (strips, steps, 16, ...). A strip is 16 outputs, and a step holds 4 bytes
of each, so that one SIMD load feeds a dot-product instruction. Both axes are padded with zeros.

    bits  4 bytes of a step                                weight               scales
    16    2 inputs, as uint16                              a bfloat16's bits    None
    8     4 inputs, as uint8                               (code - 128) scale   (strips, 16)
    4     8 inputs: the low nibbles, then the high ones    (code - 8) scale     (strips, groups, 16)

The scales are bfloat16 too, and like the codes are kept as uint16. So any array library can hold
them, and `model.half()` cannot round them. The format is the same on every device and in files.
"""

import math

from xpgrad.core.boxes import Shape, Value
from xpgrad.core.dtypes import dtype_of, float32
from xpgrad.ops.composite import Composite, FusedOp
from xpgrad.ops.conv_pool import Window, convolution
from xpgrad.ops.dense import affine
from xpgrad.ops.elementary import maximum, minimum, power
from xpgrad.ops.indexing import moveaxis, narrow, read, reshape
from xpgrad.ops.linear import concat
from xpgrad.ops.pointwise import (
    add,
    cast,
    divide,
    floor_divide,
    less,
    multiply,
    negative,
    remainder,
    round_half_even,
    stop_gradient,
    subtract,
    where,
)

STRIP = 16


def from_bfloat16_bits(words: Value) -> Value:
    """Decode a sign bit, 8 bits of exponent and 7 of fraction. The Array API has no bit cast."""
    words = cast(words, float32)
    size = remainder(words, 2**15)
    exponent = maximum(floor_divide(size, 128), 1)  # subnormal numbers have the exponent of 1 too
    significand = subtract(divide(size, 128), subtract(exponent, 1))
    number = multiply(significand, power(2.0, subtract(exponent, 127)))
    return where(less(words, 2**15), number, negative(number))


def _by_output(x: Value, rows: Value) -> Value:
    """Codes or scales with the outputs as their first axis: all of them, or those in `rows`."""
    x = moveaxis(x, 2, 1)
    if rows is None:
        return reshape(x, (x.shape[0] * STRIP, *x.shape[2:]))
    rows = reshape(rows, (math.prod(rows.shape),))
    return read(x, floor_divide(rows, STRIP), remainder(rows, STRIP), path=())


@Composite
def dequantize(codes: Value, scales: Value, rows: Value, *, bits: int, shape: Shape) -> Value:
    """The float32 weight of this shape. Given `rows`, which are in range, only those rows."""
    steps = _by_output(codes, rows)
    count, width = steps.shape[0], steps.shape[1] * 32 // bits
    if bits == 16:
        values = from_bfloat16_bits(steps)
    else:
        steps, groups = cast(steps, float32), scales.shape[1] if bits == 4 else 1
        scales = reshape(scales, (scales.shape[0], groups, STRIP))
        if bits == 4:
            steps = concat([remainder(steps, 16), floor_divide(steps, 16)], 2)
        integers = reshape(subtract(steps, 2 ** (bits - 1)), (count, groups, width // groups))
        factors = from_bfloat16_bits(_by_output(scales, rows))
        values = multiply(integers, reshape(factors, (count, groups, 1)))
    values = narrow(reshape(values, (count, width)), 1, slice(shape[1]))
    if rows is None:
        return narrow(values, 0, slice(shape[0]))
    return reshape(values, (*rows.shape, shape[1]))


@FusedOp
def quantized_linear(
    x: Value, codes: Value, scales: Value, bias: Value, *, bits: int, outputs: int
) -> Value:
    """x W^T + b. To use the CPU's dot products, a kernel may round x to 8 or 16 bits."""
    weight = dequantize(codes, scales, None, bits=bits, shape=(outputs, x.shape[-1]))
    return affine(x, cast(weight, dtype_of(x)), bias)


def straight_through(rounded: Value, x: Value) -> Value:
    """The value of `rounded`, with the derivative of `x`."""
    return add(stop_gradient(rounded), subtract(x, stop_gradient(x)))


@Composite
def quantized_convolution(
    x: Value, grid: Value, codes: Value, scales: Value, sums: Value, bias: Value, *, window: Window
) -> Value:
    """A convolution in int8. A pixel becomes (code - zero) step, where `grid` is [step, zero].

    A row of the weight is ordered by tap and then by channel. `sums` has the sum of each row's
    integers, which a kernel needs to account for `zero`.
    """
    step, zero = (narrow(cast(grid, dtype_of(x)), 0, slice(i, i + 1)) for i in (0, 1))
    steps = multiply(x, divide(1, step))
    steps = minimum(maximum(steps, subtract(-128, zero)), subtract(127, zero))
    x = multiply(straight_through(round_half_even(steps), steps), step)
    outputs, channels = bias.shape[0], x.shape[1]
    rows = dequantize(
        codes, scales, None, bits=8, shape=(outputs, math.prod(window.size) * channels)
    )
    weight = moveaxis(reshape(rows, (outputs, *window.size, channels)), x.ndim - 1, 1)
    return convolution(x, cast(weight, dtype_of(x)), bias, window=window, groups=1)
