"""Translations of layers for which ONNX has an operator. Any other is exported as its formula.

Each applies in float32 alone: ONNX Runtime lacks many of these operators in float64.
"""

import math
from typing import Any

import numpy as np

from xpgrad.core.boxes import Box, Shape, Value
from xpgrad.core.dtypes import bool_
from xpgrad.core.graph import Var
from xpgrad.core.symbols import symbols_in
from xpgrad.formats.onnx.arrays import reduced
from xpgrad.formats.onnx.builder import Builder, translates
from xpgrad.ops.conv_pool import Window

# ONNX's order of the gates, as positions in PyTorch's.
GATES = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2], "rnn": [0]}


def _fixed(*values: Value) -> bool:
    """Whether none of the values depends on the model's inputs, so that all become constants."""
    return not any(isinstance(x, Box) for x in values)


@translates("affine")
def _affine(b: Builder, x: Var, weight: Var, bias: Var | None) -> str:
    if x.ndim == 2:
        return b.Gemm(x, weight, bias, transB=1)
    # ONNX Runtime's quantizer needs a constant operand. But a tied weight is stored only once.
    uses = (step for step in b.graph.steps if weight in step.reads)
    if weight in b.graph.constants and all(step.name == "affine" for step in uses):
        product = b.MatMul(x, b.array(weight).T)
    else:
        product = b.MatMul(x, b.Transpose(weight, perm=(1, 0)))
    return product if bias is None else b.Add(product, bias)


@translates("softmax", "log_softmax")
def _softmax(b: Builder, x: Var) -> str:
    return b.node("Softmax" if b.instr.name == "softmax" else "LogSoftmax", x, axis=-1)


@translates("gelu")
def _gelu(b: Builder, x: Var, *, approximate: bool) -> str:
    return b.Gelu(x, approximate="tanh" if approximate else "none")


@translates("attention", when=lambda q, k, v, mask, *, scale, causal: mask is None and not causal)
def _attention(
    b: Builder, q: Var, k: Var, v: Var, mask: None, *, scale: float, causal: bool
) -> str:
    keys = b.Transpose(k, perm=(*range(k.ndim - 2), k.ndim - 1, k.ndim - 2))
    return b.MatMul(b.Softmax(b.Mul(b.MatMul(q, keys), scale), axis=-1), v)


@translates("layer_norm")
def _layer_norm(b: Builder, x: Var, weight: Var | None, bias: Var | None, *, eps: float) -> str:
    return b.LayerNormalization(x, weight or b.Expand(1, x.shape[-1:]), bias, epsilon=eps)


@translates(
    "batch_norm", when=lambda x, moments, *_, eps, from_batch: _fixed(moments) and not from_batch
)
def _batch_norm(
    b: Builder, x: Var, moments: Var, weight: Any, bias: Var | None, *, eps: float, from_batch: bool
) -> str:
    centre, variance = b.array(moments)
    weight, bias = weight or np.ones_like(centre), bias or np.zeros_like(centre)
    return b.BatchNormalization(x, weight, bias, centre, variance, epsilon=eps)


def sliding(window: Window) -> dict[str, Any]:
    before, after = zip(*window.padding, strict=True)
    return {
        "kernel_shape": window.size,
        "strides": window.stride,
        "dilations": window.dilation,
        "pads": before + after,
    }


@translates("convolution")
def _convolution(
    b: Builder, x: Var, weight: Var, bias: Var | None, *, window: Window, groups: int
) -> str:
    return b.Conv(x, weight, bias, group=groups, **sliding(window))


def _left_over(image: Shape, window: Window, size: Shape) -> list[int]:
    """How far the result of a transposed convolution goes beyond its last window."""
    axes = zip(size, image, window.stride, window.extent(), window.padding, strict=True)
    return [
        n + sum(border) - (count - 1) * step - extent for n, count, step, extent, border in axes
    ]


def _has_operator(x: Value, *_: Value, window: Window, groups: int, size: Shape) -> bool:
    pairs = zip(_left_over(x.shape[2:], window, size), window.stride, strict=True)
    return all(0 <= extra < step for extra, step in pairs)


@translates("transposed_convolution", when=_has_operator)
def _transposed_convolution(
    b: Builder, x: Var, weight: Var, bias: Var | None, *, window: Window, groups: int, size: Any
) -> str:
    extra = _left_over(x.shape[2:], window, size)
    return b.ConvTranspose(x, weight, bias, group=groups, output_padding=extra, **sliding(window))


@translates("max_pool", "average_pool")
def _pool(b: Builder, x: Any, *, window: Window) -> str:
    is_max, settings = b.instr.name == "max_pool", sliding(window)
    sides = zip(window.size, x.shape[2:], window.padding, strict=True)
    if symbols_in(window.size) and all(a == n and not any(border) for a, n, border in sides):
        axes = tuple(range(2, x.ndim))  # the window is the whole image, whose size is free
        return reduced(b, "ReduceMax" if is_max else "ReduceMean", x, axes)
    if any(max(border) >= n for border, n in zip(window.padding, window.size, strict=True)):
        # ONNX Runtime refuses a border as wide as the window, which ceil_mode can make.
        x = b.Pad(x, settings.pop("pads"), -math.inf if is_max else 0, list(range(2, x.ndim)))
    if not is_max:
        return b.AveragePool(x, count_include_pad=1, **settings)
    nans = b.MaxPool(b.converted(b.IsNaN(x), bool_, b.out.dtype), **settings)  # MaxPool skips them
    return b.Where(b.Greater(nans, 0), math.nan, b.MaxPool(x, **settings))


def _recurrence(b: Builder, x: Var, states: list[Var], weights: Any, **settings: Any) -> list[str]:
    """The hidden states, and then the last value of each state, with the time first."""
    order = GATES[b.instr.name]
    zeros = np.zeros(weights[0].shape[0], x.dtype)
    arrays = (zeros if weight is None else b.array(weight) for weight in weights)
    w, r, *biases = (np.concat([np.split(a, len(order))[i] for i in order])[None] for a in arrays)
    inputs = x, w, r, np.concat(biases, axis=1), None, *(b.Unsqueeze(h, [0]) for h in states)
    operator, count = b.instr.name.upper(), 1 + len(states)
    hidden, *last = b.node(operator, *inputs, hidden_size=r.shape[2], outputs=count, **settings)
    return [b.Squeeze(hidden, [1]), *last]


@translates("lstm", when=lambda x, h, c, *weights: _fixed(*weights))
def _lstm(b: Builder, x: Var, h: Var, c: Var, *weights: Var | None) -> str:
    hidden, _, last_cell = _recurrence(b, x, [h, c], weights)
    return b.Concat(hidden, last_cell, axis=0)


@translates("gru", when=lambda x, h, *weights: _fixed(*weights))
def _gru(b: Builder, x: Var, h: Var, *weights: Var | None) -> str:
    return _recurrence(b, x, [h], weights, linear_before_reset=1)[0]


@translates("rnn", when=lambda x, h, *weights, rectify: _fixed(*weights))
def _rnn(b: Builder, x: Var, h: Var, *weights: Var | None, rectify: bool) -> str:
    return _recurrence(b, x, [h], weights, activations=["Relu" if rectify else "Tanh"])[0]


for _name, _operator in {"mish": "Mish", "hardswish": "HardSwish"}.items():
    translates(_name)(lambda b, x, operator=_operator: b.node(operator, x))
translates("hardsigmoid")(lambda b, x: b.HardSigmoid(x, alpha=1 / 6, beta=0.5))
translates("leaky_relu")(lambda b, x, *, slope: b.LeakyRelu(x, alpha=float(slope)))
translates("hardtanh")(lambda b, x, *, low, high: b.Clip(x, low, high))
translates("elu")(lambda b, x, *, alpha: b.Elu(x, alpha=float(alpha)))
