"""Attention: on cuDNN for half precision without a mask or dropout, else `attention_tiled`."""

import math
from typing import Any

import numpy as np

from xpgrad.adapters.cupy import attention_tiled, dnn
from xpgrad.adapters.cupy.operands import Needs, accepts, empty
from xpgrad.adapters.cupy.products import on_stack
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Array, Shape
from xpgrad.core.dtypes import bool_, float32
from xpgrad.ops import dense
from xpgrad.ops.dense import DropoutSpec

# cuDNN compiles a plan for each length, which generating text token by token would never reuse.
MIN_QUERIES = 16
NO_DROPOUT = DropoutSpec(0.0, 0, 0)


def _accepts(q: Array, k: Array, v: Array, mask: Array) -> bool:
    takes_mask = mask is None or mask.dtype in (bool_, q.dtype)
    return accepts(q, k, v) and k.size and v.size and takes_mask


def _as_heads(x: Array, stack: Shape) -> Array:
    """`x` broadcast and reshaped to (batch, heads, length, features)."""
    x = on_stack(x, stack)
    return x if x.ndim == 4 else x.reshape(math.prod(stack[:-1]), -1, *x.shape[-2:])


def _operands(q: Array, k: Array, v: Array, mask: Array) -> tuple[Shape, list[Array]]:
    stack = q.shape[:-2]
    if not stack == k.shape[:-2] == v.shape[:-2]:
        stack = np.broadcast_shapes(stack, k.shape[:-2], v.shape[:-2])
    if mask is not None:
        import cupy

        mask = _as_heads(cupy.broadcast_to(mask, (*stack, q.shape[-2], k.shape[-2])), stack)
    return stack, [_as_heads(q, stack), _as_heads(k, stack), _as_heads(v, stack), mask]


def _strides(x: Array) -> Shape:
    """The strides of `x`, where an axis of length 1 gets the stride that it has in C order."""
    return tuple(
        stride if x.shape[axis] > 1 else x.itemsize * math.prod(x.shape[axis + 1 :])
        for axis, stride in enumerate(x.strides)
    )


def _aligned(x: Array) -> Array:
    """`x`, with each row dense and at an address that cuDNN can load from."""
    *outer, inner = _strides(x)
    fits = inner == x.itemsize and all(s > 0 and s % dnn.ALIGNMENT == 0 for s in outer)
    return x if fits and x.data.ptr % dnn.ALIGNMENT == 0 else x.copy()


def _suits_cudnn(q: Array, v: Array, mask: Array) -> bool:
    """A mask rules cuDNN out: a query that sees no key must give zeros, and cuDNN may not."""
    if mask is not None or q.itemsize != 2 or q.shape[-1] % 8 or v.shape[-1] % 8:
        return False
    return min(q.shape[2], v.shape[2]) >= MIN_QUERIES and dnn.is_usable(q)


def attention_forward(
    q: Array, k: Array, v: Array, mask: Array,
    *, scale: float, causal: bool, dropout: DropoutSpec = NO_DROPOUT,
) -> Array:  # fmt: skip
    """The result, and what cuDNN's backward needs: the result again, and each row's logsumexp."""
    if not _accepts(q, k, v, mask):
        return NotImplemented
    stack, (q, k, v, mask) = _operands(q, k, v, mask)
    shape = (*stack, q.shape[2], v.shape[3])
    if not dropout.p and _suits_cudnn(q, v, mask):
        q, k, v = map(_aligned, (q, k, v))
        kept = attention_tiled.heads_like(q, v.shape[3]), empty(q, (*q.shape[:3], 1), float32)
        if dnn.run(dnn.attend, (q, k, v), kept, (scale, causal), _strides):
            return kept[0].reshape(shape), *kept
    return attention_tiled.attend(q, k, v, mask, scale, causal, dropout).reshape(shape), None, None


def attention(q: Array, k: Array, v: Array, mask: Array, **settings: Any) -> Array:
    results = attention_forward(q, k, v, mask, **settings)
    return results if results is NotImplemented else results[0]


def attention_backward(
    g: Array, q: Array, k: Array, v: Array, mask: Array, out: Array, sums: Array,
    *, scale: float, causal: bool, needs: Needs, dropout: DropoutSpec = NO_DROPOUT,
) -> list[Array]:  # fmt: skip
    if needs[3] or not accepts(g, q):
        return NotImplemented
    stack, (q, k, v, mask) = _operands(q, k, v, mask)
    g, found = _as_heads(g, stack), None
    if out is not None:
        found = _backward_through_cudnn(g, q, k, v, out, sums, (scale, causal))
    found = found or attention_tiled.attend_backward(g, q, k, v, mask, scale, causal, dropout)
    return [*(x.reshape(*stack, *x.shape[2:]) for x in found), None]


def _backward_through_cudnn(
    g: Array, q: Array, k: Array, v: Array, out: Array, sums: Array, settings: tuple[float, bool]
) -> list[Array] | None:
    q, k, v = map(_aligned, (q, k, v))
    if _strides(g) != _strides(out) or g.data.ptr % dnn.ALIGNMENT:  # some cuDNN releases need this
        given, g = g, attention_tiled.heads_like(q, g.shape[3])
        g[...] = given
    found = [attention_tiled.heads_like(x, x.shape[3]) for x in (q, k, v)]
    done = dnn.run(dnn.attend_backward, (q, k, v, out, g, sums), found, settings, _strides)
    return found if done else None


KERNELS: Kernels = {
    dense.attention: attention,
    dense.attention.forward: attention_forward,
    dense.attention.backward: attention_backward,
    dense.dropped_attention: attention,
    dense.dropped_attention.forward: attention_forward,
    dense.dropped_attention.backward: attention_backward,
}
