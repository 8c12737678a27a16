"""The ops behind `nn.Linear` (an affine map) and scaled dot-product attention."""

import math
from typing import NamedTuple

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import bool_, dtype_of
from xpgrad.core.shapes import broadcast_shapes
from xpgrad.ops.activations import masked_scale, softmax
from xpgrad.ops.composite import FusedOp, FusedOpWithResiduals, Needs
from xpgrad.ops.creation import count_up
from xpgrad.ops.indexing import matrix_transpose, narrow, reshape
from xpgrad.ops.linear import broadcast_to, matmul, outer_or_matmul
from xpgrad.ops.pointwise import add, equal, greater_equal, less_equal, multiply, where
from xpgrad.ops.reductions import all_of
from xpgrad.ops.threefry import random_bits


@FusedOp
def affine(x: Value, weight: Value, bias: Value) -> Value:
    """x W^T + b over the last axis of x."""
    out = matmul(x, matrix_transpose(weight))
    return out if bias is None else add(out, bias)


@affine.defvjp
def _affine_vjp(g: Value, x: Value, weight: Value, bias: Value, *, needs: Needs) -> list[Value]:
    """Differentiating the formula instead would first compute x W^T again."""
    d_weight = None
    if needs[1]:
        g_rows, x_rows = (reshape(y, (math.prod(y.shape[:-1]), y.shape[-1])) for y in (g, x))
        d_weight = outer_or_matmul(matrix_transpose(g_rows), x_rows)
    return [outer_or_matmul(g, weight) if needs[0] else None, d_weight, g if needs[2] else None]


@FusedOpWithResiduals
def attention(q: Value, k: Value, v: Value, mask: Value, *, scale: float, causal: bool) -> Value:
    """softmax(scale * Q K^T + mask) V."""
    return matmul(attention_weights(q, k, mask, scale, causal), v)


class DropoutSpec(NamedTuple):
    """Attention dropout: the probability, and the seed and offset of the mask's random bits."""

    p: float
    seed: int
    offset: int

    @property
    def threshold(self) -> int:
        return int(self.p * 2**32)

    @property
    def boost(self) -> float:
        return 1 / (1 - self.p)


@FusedOpWithResiduals
def dropped_attention(
    q: Value, k: Value, v: Value, mask: Value, *, scale: float, causal: bool, dropout: DropoutSpec
) -> Value:
    """Attention with dropout on the weights. Backward can redraw the mask instead of storing it."""
    weights = attention_weights(q, k, mask, scale, causal)
    shape = (*broadcast_shapes(weights.shape[:-2], v.shape[:-2]), *weights.shape[-2:])
    count = math.prod(shape)
    words = random_bits(dropout.seed, dropout.offset, blocks=(count + 1) // 2, device=device_of(q))
    keep = greater_equal(reshape(narrow(words, 0, slice(count)), shape), dropout.threshold)
    return matmul(masked_scale(broadcast_to(weights, shape), keep, scale=dropout.boost), v)


def attention_weights(q: Value, k: Value, mask: Value, scale: float, causal: bool) -> Value:
    """Boolean masks keep the true entries; others are added. A fully masked row gets zeros."""
    scores = multiply(matmul(q, matrix_transpose(k)), scale)
    if mask is not None:
        scores = where(mask, scores, -math.inf) if dtype_of(mask) == bool_ else add(scores, mask)
    if causal:
        queries, keys = (count_up(length=n, device=device_of(q)) for n in scores.shape[-2:])
        scores = where(less_equal(keys, reshape(queries, (q.shape[-2], 1))), scores, -math.inf)
    all_masked = all_of(equal(scores, -math.inf), axes=(scores.ndim - 1,))
    return where(all_masked, 0, softmax(where(all_masked, 0, scores)))
