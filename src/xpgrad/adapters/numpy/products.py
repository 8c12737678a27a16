"""Matrix products, linear layers and attention in C."""

from typing import Any

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy import bfloat16_products
from xpgrad.adapters.numpy.buffer_pool import empty, empty_in_order
from xpgrad.adapters.numpy.elementwise import dense
from xpgrad.adapters.numpy.layouts import Grads, OptArray
from xpgrad.adapters.numpy.native import ABSENT, FLOAT32, accepts, call, recorder
from xpgrad.adapters.numpy.softmax import column_sums
from xpgrad.core.adapters import Kernels
from xpgrad.core.dtypes import float64
from xpgrad.core.shapes import broadcast_shapes
from xpgrad.ops import dense as layers
from xpgrad.ops import linear
from xpgrad.ops.composite import Needs

FEW = 4  # up to this many rows or columns, BLAS beats packing the operands
FAR_APART = 256  # as in matmul.h
SMALL_PRODUCT = 1 << 18
SMALL_WEIGHT = 1 << 16  # for one row and fewer weights, NumPy's cheaper call outweighs threads


def _product(a: ndarray, b: ndarray, bias: ndarray = ABSENT) -> ndarray:
    """a[..., k] b[k, n] + bias[n]."""
    out = empty((*a.shape[:-1], b.shape[1]))
    call("contract", out, a, b, bias, 0)
    return out


def matrix_product(a: ndarray, b: ndarray) -> ndarray:
    if a.dtype != b.dtype:
        return NotImplemented
    if a.dtype == float64 and type(a) is type(b) is ndarray and a.ndim == b.ndim == 2:
        return np.matmul(a, b, out=empty((len(a), b.shape[1]), float64))  # with no page faults
    if a.dtype != FLOAT32:
        return np.matmul(a, b) if a.dtype.char in "dFD" else bfloat16_products.matmul(a, b)
    rows, columns = a.shape[-2], b.shape[-1]
    work = a.size * columns, b.size * rows
    if type(sum(work)) is not int:  # a compiled program with symbolic lengths, which may be large
        is_small = any(type(n) is int and n <= FEW for n in (rows, columns))
    else:
        is_small = min(rows, columns) <= FEW or max(work) < SMALL_PRODUCT
    if is_small:
        tracer = recorder.get()
        return np.matmul(a, b) if tracer is None else tracer.matmul(a, b)
    if not accepts(a, b):
        return np.matmul(a, b)
    stack = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = empty((*stack, rows, columns))
    call("contract", out, _stacked(a, stack), _stacked(b, stack), ABSENT, len(stack))
    return out


def _stacked(x: ndarray, stack: tuple[int, ...]) -> ndarray:
    return x if x.shape[:-2] == stack else np.broadcast_to(x, stack + x.shape[-2:])


def affine(x: ndarray, weight: ndarray, bias: OptArray) -> ndarray:
    if not accepts(x, weight, bias):
        other = _affine_float64 if x.dtype == float64 else bfloat16_products.affine
        return other(x, weight, bias)
    if weight.size < SMALL_WEIGHT and x.size == x.shape[-1]:
        return x @ weight.T if bias is None else x @ weight.T + bias
    return _product(x, weight.T, ABSENT if bias is None else dense(bias))


def _affine_float64(x: ndarray, weight: ndarray, bias: OptArray) -> ndarray:
    if x.ndim != 2 or any(y is not None and y.dtype != float64 for y in (x, weight, bias)):
        return NotImplemented
    out = matrix_product(x, weight.T)
    return out if bias is None else np.add(out, bias, out=out)


def affine_backward(
    g: ndarray, x: ndarray, weight: ndarray, bias: OptArray, *, needs: Needs
) -> Grads:
    if not accepts(g, x, weight):
        return bfloat16_products.affine_backward(g, x, weight, needs)
    dx = _product(g, weight) if needs[0] else None
    return [dx, *parameter_gradients(g, x, needs[1], needs[2])]


def parameter_gradients(g: ndarray, x: ndarray, of_weight: bool, of_bias: bool) -> list[OptArray]:
    """The gradients of a linear layer's weight and bias, or None where one is not wanted."""
    g = g.reshape(-1, g.shape[-1])
    if of_weight and of_bias and g.shape[1] >= FAR_APART:
        d_weight, d_bias = empty((g.shape[1], x.shape[-1])), empty(g.shape[1:])
        call("affine_gradients", d_weight, d_bias, dense(g), x.reshape(-1, x.shape[-1]))
        return [d_weight, d_bias]
    return [
        _product(g.T, x.reshape(-1, x.shape[-1])) if of_weight else None,
        column_sums(dense(g)) if of_bias else None,
    ]


def _attention_operands(q: ndarray, k: ndarray, v: ndarray, mask: OptArray) -> tuple[Any, ...]:
    """The arguments of both C kernels: q, k and v broadcast to one batch shape, and the mask."""
    stack = broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    keeps = mask is not None and mask.dtype == bool
    if mask is None:
        mask = ABSENT
    else:
        distinct = mask[tuple(slice(None if s else 1) for s in mask.strides)]
        weights = distinct.astype(FLOAT32, copy=False)
        mask = np.broadcast_to(weights, (*stack, q.shape[-2], k.shape[-2]))
    return _stacked(q, stack), _stacked(k, stack), _stacked(v, stack), mask, keeps


def _heads_like(x: ndarray, features: int) -> ndarray:
    """An empty result in x's memory order, so that merging the heads again needs no copy."""
    if 0 in x.strides[:-1]:
        return empty((*x.shape[:-1], features))
    return empty_in_order((*x.shape[:-1], features), (*x.strides[:-1], 0))


def attention(
    q: ndarray, k: ndarray, v: ndarray, mask: OptArray, *, scale: float, causal: bool
) -> ndarray:
    if not accepts(q, k, v):
        return NotImplemented
    operands = _attention_operands(q, k, v, mask)
    out = _heads_like(operands[0], v.shape[-1])
    call("attention", out, *operands, scale, causal)
    return out


def attention_backward(
    g: ndarray, q: ndarray, k: ndarray, v: ndarray, mask: OptArray, *, scale: float, causal: bool,
    needs: Needs,
) -> Grads:  # fmt: skip
    if needs[3] or not accepts(g):
        return NotImplemented
    operands = _attention_operands(q, k, v, mask)
    gradients = [_heads_like(x, x.shape[-1]) for x in operands[:3]]
    call("attention_backward", *gradients, g, *operands, scale, causal)
    return [*gradients, None]


KERNELS: Kernels = {
    linear.matrix_product: matrix_product,
    layers.affine: affine,
    layers.affine.backward: affine_backward,
    layers.attention: attention,
    layers.attention.backward: attention_backward,
}
