"""The affine layer and attention."""

import math

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import bool_, dtype_of
from xpgrad.ops.activations import softmax
from xpgrad.ops.composite import KeepingLayer, Layer
from xpgrad.ops.creation import count_up
from xpgrad.ops.indexing import matrix_transpose, reshape
from xpgrad.ops.linear import matmul
from xpgrad.ops.pointwise import add, equal, less_equal, multiply, where
from xpgrad.ops.reductions import all_of


@Layer
def affine(x: Value, weight: Value, bias: Value) -> Value:
    """x W^T + b over the last axis of x."""
    out = matmul(x, matrix_transpose(weight))
    return out if bias is None else add(out, bias)


@KeepingLayer
def attention(q: Value, k: Value, v: Value, mask: Value, *, scale: float, causal: bool) -> Value:
    """softmax(scale * Q K^T + mask) V."""
    return matmul(attention_weights(q, k, mask, scale, causal), v)


def attention_weights(q: Value, k: Value, mask: Value, scale: float, causal: bool) -> Value:
    """A boolean mask keeps its true places; any other is added. A row with no keys gets zeros."""
    scores = multiply(matmul(q, matrix_transpose(k)), scale)
    if mask is not None:
        scores = where(mask, scores, -math.inf) if dtype_of(mask) == bool_ else add(scores, mask)
    if causal:
        queries, keys = (count_up(length=n, device=device_of(q)) for n in scores.shape[-2:])
        scores = where(less_equal(keys, reshape(queries, (q.shape[-2], 1))), scores, -math.inf)
    blind = all_of(equal(scores, -math.inf), axes=(scores.ndim - 1,))
    return where(blind, 0, softmax(where(blind, 0, scores)))
