"""Translations of quantized layers. The file keeps their integers, for DequantizeLinear to read."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from xpgrad.core.boxes import Shape
from xpgrad.core.graph import Var
from xpgrad.formats.onnx.builder import Builder, translates
from xpgrad.formats.onnx.layers import sliding
from xpgrad.ops.conv_pool import Window

INT4_OPSET = 21  # the first with 4-bit integers, and with scales for groups


def _by_input(b: Builder, packed: Var, outputs: int) -> np.ndarray:
    """Codes or scales with the outputs last: (steps or groups, bytes of a step or 1, outputs)."""
    x = b.array(packed)
    x = x.reshape(len(x), -1, 16, x.shape[3] if x.ndim == 4 else 1).transpose(1, 3, 0, 2)
    return x.reshape(*x.shape[:2], -1)[..., :outputs]


def _unpacked(b: Builder, codes: Var, scales: Var, bits: int, shape: Shape) -> tuple[Any, Any]:
    """The transposed weight, as MatMul takes it, and its scales, with the outputs last."""
    steps, (outputs, inputs) = _by_input(b, codes, shape[0]), shape
    if bits == 16:
        return steps.reshape(-1, outputs)[:inputs].view(ml_dtypes.bfloat16), None
    if bits == 4:
        steps = np.concat([steps & 15, steps >> 4], axis=1)
    integers = steps.reshape(-1, outputs)[:inputs].astype(np.int16) - 2 ** (bits - 1)
    factors = _by_input(b, scales, outputs)[:, 0].view(ml_dtypes.bfloat16).astype(np.float32)
    if bits == 4:
        return integers.astype(ml_dtypes.int4), factors
    return integers.astype(np.int8), factors[0]


def _transposed_weight(b: Builder, codes: Var, scales: Var, bits: int, shape: Shape) -> str:
    stored, factors = _unpacked(b, codes, scales, bits, shape)
    if bits == 16:
        return b.Cast(stored, to=TensorProto.FLOAT)
    if bits == 8:
        return b.DequantizeLinear(stored, factors, axis=1)
    b.opset = INT4_OPSET
    return b.DequantizeLinear(
        stored, factors, axis=0, block_size=8 * codes.shape[1] // len(factors)
    )


@translates("quantized_linear")
def _linear(
    b: Builder, x: Var, codes: Var, scales: Var, bias: Var | None, *, bits: int, outputs: int
) -> str:
    product = b.MatMul(x, _transposed_weight(b, codes, scales, bits, (outputs, x.shape[-1])))
    return product if bias is None else b.Add(product, bias)


@translates("dequantize")
def _rows(b: Builder, codes: Var, scales: Var, rows: Var | None, *, bits: int, shape: Shape) -> str:
    if rows is None:
        return b.Transpose(_transposed_weight(b, codes, scales, bits, shape), perm=(1, 0))
    stored, factors = _unpacked(b, codes, scales, bits, shape)
    chosen = b.Cast(b.Gather(stored, rows, axis=1), to=TensorProto.FLOAT)
    if bits == 8:
        chosen = b.Mul(chosen, b.Gather(factors, rows))
    return b.Transpose(chosen, perm=(*range(1, rows.ndim + 1), 0))


@translates("quantized_convolution")
def _convolution(
    b: Builder, x: Var, grid: Var, codes: Var, scales: Var, sums: Var, bias: Var, *, window: Window
) -> str:
    (step, zero), outputs = b.array(grid), bias.shape[0]
    stored, factors = _unpacked(b, codes, scales, 8, (outputs, math.prod(window.size) * x.shape[1]))
    filters = np.moveaxis(stored.reshape(*window.size, -1, outputs), (-1, -2), (0, 1))
    rounding = np.asarray(step), np.asarray(zero + 128, np.uint8)
    images = b.DequantizeLinear(b.QuantizeLinear(x, *rounding), *rounding)
    return b.Conv(images, b.DequantizeLinear(filters, factors, axis=0), bias, **sliding(window))
