"""Decompose layer ops into elementwise ops and sums, which can fuse with their neighbours."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.compiler.passes.basic import rewrite
from xpgrad.compiler.shape_rules import result_shapes
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Box, Shape, Trace, Value
from xpgrad.core.dtypes import float32, float64, ignore_fp_errors, is_half
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.core.op import Op
from xpgrad.core.symbols import hint
from xpgrad.core.trees import tree_leaves, tree_map
from xpgrad.ops import activations, elementary, losses, norms, relu_family
from xpgrad.ops.composite import Needs
from xpgrad.ops.dense import affine
from xpgrad.ops.elementary import absolute, exp, maximum, sqrt, square
from xpgrad.ops.indexing import narrow, read, reshape
from xpgrad.ops.linear import stack, total, unbroadcast
from xpgrad.ops.pointwise import (
    add,
    cast,
    chain,
    divide,
    greater,
    isfinite,
    less,
    multiply,
    negative,
    subtract,
    where,
)


def expand(graph: Graph, wanted: Callable[[Instruction], bool]) -> Graph:
    """Replace each `wanted` instruction that has an entry in `FORMULAS` by that formula's ops."""

    def rule(instr: Instruction) -> Any:
        if instr.op not in FORMULAS or not all(x.size for x in instr.reads) or not wanted(instr):
            return [instr]
        return instructions_of(instr, FORMULAS[instr.op], wanted)

    return rewrite(graph, rule)


def instructions_of(
    instr: Instruction, formula: Callable[..., Any], wanted: Callable[[Instruction], bool]
) -> list[Instruction]:
    """The formula's instructions, and then a `read` into each of `instr`'s result variables."""
    trace = AbstractTrace(instr, wanted)
    args = [trace.box(x) if isinstance(x, Var) else x for x in instr.args]
    found = tree_map(lambda _, x: x.var, instr.out, formula(*args, **instr.params))
    ends = zip(tree_leaves(found), instr.results, strict=True)
    return trace.steps + [
        Instruction(read, (x,), {"path": ()}, out, instr.origin) for x, out in ends
    ]


class AbstractValue(Box):
    """A box for a graph variable. Its value has the dtype, but only one element."""

    __slots__ = ("var",)
    var: Var

    @property
    def shape(self) -> Shape:
        return self.var.shape


class AbstractTrace(Trace):
    """A trace that records ops, and infers result shapes and dtypes without running them."""

    def __init__(self, whole: Instruction, wanted: Callable[[Instruction], bool]) -> None:
        super().__init__()
        self.whole, self.wanted = whole, wanted
        self.steps: list[Instruction] = []

    def box(self, var: Var) -> AbstractValue:
        box = AbstractValue()
        box.value = np.ones((1,) * var.ndim, var.dtype)
        box.trace, box.var = self, var
        return box

    def process(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        samples = [x.value if self.owns(x) else hint(x) for x in args]
        with ignore_fp_errors():
            dtype = (samples[0] if op is read else op(*samples, **params)).dtype
        operands = tuple(x.var if self.owns(x) else x for x in args)
        out = Var(result_shapes(op, operands, params)[0], dtype, self.whole.reads[0].device)
        instr = Instruction(op, operands, params, out, self.whole.origin)
        if op in FORMULAS and self.wanted(instr):
            return FORMULAS[op](*args, **params)
        self.steps.append(instr)
        return self.box(out)


def _sigmoid(x: Value) -> Value:
    small = exp(negative(absolute(x)))
    return divide(where(less(x, 0), small, 1), add(small, 1))


def _masked_scale_backward(
    g: Value, x: Value, keep: Value, *, scale: float, needs: Needs
) -> list[Value]:
    return [activations.masked_scale.formula(g, keep, scale=scale), None]


def _squared_distance_backward(g: Value, x: Value, y: Value, *, needs: Needs) -> list[Value]:
    return [multiply(subtract(*pair), multiply(g, 2)) for pair in ((x, y), (y, x))]


def _prelu_backward(g: Value, x: Value, slopes: Value, *, needs: Needs) -> list[Value]:
    is_above = greater(x, 0)
    d_slopes = unbroadcast(where(is_above, 0, chain(g, x)), slopes.shape)
    return [where(is_above, g, chain(g, slopes)), d_slopes]


def _by_channel(x: Value, vector: Value) -> Value:
    return reshape(vector, (x.shape[1], *[1] * (x.ndim - 2)))


def _channel_moments(x: Value) -> Value:
    """Mean and variance in one pass. Shifting by a sample, in float64, avoids cancellation."""
    x = cast(x, float32) if is_half(x.dtype) else x
    axes, first = (0, *range(2, x.ndim)), x
    for axis in axes:
        first = narrow(first, axis, slice(1))
    origin = cast(where(isfinite(first), first, 0), float64)
    moved = subtract(x, origin)
    sums = total(moved, axes=axes), total(square(moved), axes=axes)
    shift, spread = (divide(s, math.prod(x.shape) // x.shape[1]) for s in sums)
    moments = add(shift, origin), maximum(subtract(spread, square(shift)), 0)
    return stack([reshape(cast(m, x.dtype), (x.shape[1],)) for m in moments], 0)


def _factors(x: Value, moments: Value, weight: Value, eps: float) -> tuple[Value, Value, Value]:
    """For each channel: the mean, 1 / std, and weight / std."""
    centre, variance = (_by_channel(x, narrow(moments, 0, slice(i, i + 1))) for i in (0, 1))
    inverse = divide(1, sqrt(add(variance, eps)))
    return centre, inverse, inverse if weight is None else multiply(inverse, _by_channel(x, weight))


def _batch_norm(
    x: Value, moments: Value, weight: Value, bias: Value, *, eps: float, from_batch: bool
) -> Value:
    centre, _, scale = _factors(x, moments, weight, eps)
    out = multiply(subtract(x, centre), scale)
    return out if bias is None else add(out, _by_channel(x, bias))


def _batch_norm_backward(
    g: Value, x: Value, moments: Value, weight: Value, bias: Value, *, eps: float, from_batch: bool,
    needs: Needs,
) -> list[Value]:  # fmt: skip
    """With n the normalized input, dx = scale * (g - mean(g) - n * mean(g n))."""
    axes, count = (0, *range(2, x.ndim)), math.prod(x.shape) // x.shape[1]
    centre, inverse, scale = _factors(x, moments, weight, eps)
    d_bias, covariance = total(g, axes=axes), total(multiply(g, subtract(x, centre)), axes=axes)
    d_weight = multiply(covariance, inverse)
    if from_batch:
        level, tilt = (divide(s, count) for s in (d_bias, multiply(d_weight, inverse)))
        g = subtract(subtract(g, level), multiply(subtract(x, centre), tilt))
    return [multiply(g, scale), None, *(reshape(s, (x.shape[1],)) for s in (d_weight, d_bias))]


AS_DEFINED = (
    activations.relu_backward, elementary.tanh_backward, activations.masked_scale,
    activations.softmax, activations.log_softmax, norms.layer_norm, norms.rms_norm, affine,
    relu_family.leaky_relu, relu_family.hardtanh, relu_family.hardsigmoid, relu_family.hardswish,
    relu_family.elu, relu_family.softplus, relu_family.silu, relu_family.mish, losses.huber,
    losses.squared_distance, elementary.tanh_double_backward, relu_family.prelu,
)  # fmt: skip
FORMULAS: Kernels = {
    **{op: op.formula for op in AS_DEFINED},
    elementary.sigmoid: _sigmoid,
    activations.masked_scale.backward: _masked_scale_backward,
    losses.squared_distance.backward: _squared_distance_backward,
    relu_family.prelu.backward: _prelu_backward,
    norms.channel_moments: _channel_moments,
    norms.batch_norm: _batch_norm,
    norms.batch_norm.backward: _batch_norm_backward,
}
