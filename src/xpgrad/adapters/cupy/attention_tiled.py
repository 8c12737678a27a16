"""Attention on cuBLAS and our own softmax, for arrays of shape (batch, heads, length, features).

Scores exist for one tile of queries at a time, and backward computes them again. So memory grows
with the length of the sequence, and not with its square.
"""

from collections.abc import Iterator

import numpy as np

from xpgrad.adapters.cupy.blas import multipliable
from xpgrad.adapters.cupy.launch import FLOATS, THREADS, Kernel, RawKernel, power_of_two
from xpgrad.adapters.cupy.operands import empty, wide
from xpgrad.adapters.cupy.products import multiply_into
from xpgrad.core.boxes import Array, Shape
from xpgrad.core.dtypes import DType, bool_
from xpgrad.ops.dense import DropoutSpec

TILE_BYTES = 64 << 20
MIN_QUERIES = 128  # per tile, even beyond TILE_BYTES, since smaller products leave the GPU idle
TILE = np.dtype([("sizes", "i8", 12), ("draws", "u8", 3), ("boost", "f8")])  # as in attention.cu

WEIGHTS = Kernel("attention.cu", "attention_weights", FLOATS)
WEIGHTS_BACKWARD = Kernel("attention.cu", "attention_weights_backward", FLOATS)


def heads_like(x: Array, features: int, dtype: DType | None = None) -> Array:
    """An empty array with the axis order of `x`, so that merging the heads needs no copy."""
    batch, heads, length, _ = x.shape
    if 0 < x.strides[1] < x.strides[2]:
        return empty(x, (batch, length, heads, features), dtype).transpose(0, 2, 1, 3)
    return empty(x, (batch, heads, length, features), dtype)


def _tiles(q: Array, k: Array, causal: bool) -> Iterator[tuple[slice, slice]]:
    """Each tile's queries, and the keys that they can see. The largest comes first."""
    (batch, heads, length, _), keys = q.shape, k.shape[2]
    step = max(MIN_QUERIES, TILE_BYTES // (batch * heads * keys * wide(q.dtype).itemsize))
    for end in range(length, 0, -step):
        yield slice(max(0, end - step), end), slice(0, min(end, keys) if causal else keys)


def _part(x: Array, span: slice) -> Array:
    return x if span.stop - span.start == x.shape[2] else x[:, :, span]


def _by_key(a: Array, b: Array, scale: float) -> Array:
    """The product scale a b^T, in at least float32."""
    return multiply_into(empty(a, (*a.shape[:3], b.shape[2]), wide(a.dtype)), a, b.mT, scale)


def _narrow(scores: Array, dtype: DType) -> Array:
    return scores if scores.dtype == dtype else empty(scores, dtype=dtype)


def _launch(
    kernel: RawKernel, arrays: tuple[Array, ...], mask: Array, place: Shape, causal: bool,
    dropout: DropoutSpec,
) -> None:  # fmt: skip
    _, heads, count, keys = arrays[0].shape
    rows, group_threads = arrays[0].size // keys, max(8, power_of_two(keys / 4, THREADS))
    strides = (0,) * 4 if mask is None else [stride // mask.itemsize for stride in mask.strides]
    draws = dropout.seed, dropout.offset % 2**64, dropout.threshold
    sizes = rows, heads, count, keys, *place, causal, *strides
    tile = np.array([(sizes, draws, dropout.boost)], TILE)
    masks = (mask, None) if mask is not None and mask.dtype == bool_ else (None, mask)
    per_block = THREADS // group_threads
    kernel((-(-rows // per_block),), (group_threads, per_block), (*arrays, *masks, tile))


def attend(
    q: Array, k: Array, v: Array, mask: Array, scale: float, causal: bool, dropout: DropoutSpec
) -> Array:
    q, k, v = map(multipliable, (q, k, v))
    out = heads_like(q, v.shape[-1])
    for queries, keys in _tiles(q, k, causal):
        scores = _by_key(_part(q, queries), _part(k, keys), scale)
        weights = _narrow(scores, q.dtype)
        place = queries.start, q.shape[2], k.shape[2]
        _launch(WEIGHTS[q.dtype], (weights, scores), mask, place, causal, dropout)
        multiply_into(_part(out, queries), weights, _part(v, keys))
        del scores, weights  # before the next tile allocates its own
    return out


def attend_backward(
    g: Array, q: Array, k: Array, v: Array, mask: Array, scale: float, causal: bool,
    dropout: DropoutSpec,
) -> list[Array]:  # fmt: skip
    g, q, k, v = map(multipliable, (g, q, k, v))
    tiles = list(_tiles(q, k, causal))
    adds = len(tiles) > 1 or tiles[0][1].stop < k.shape[2]
    dq = heads_like(q, q.shape[-1])
    dk, dv = (heads_like(x, x.shape[-1], wide(x.dtype) if adds else None) for x in (k, v))
    if adds:
        dk.fill(0)
        dv.fill(0)
    for queries, keys in tiles:
        own_q, own_g, own_k = _part(q, queries), _part(g, queries), _part(k, keys)
        scores, of_weights = _by_key(own_q, own_k, scale), _by_key(own_g, _part(v, keys), 1.0)
        weights, of_scores = _narrow(scores, q.dtype), _narrow(of_weights, q.dtype)
        arrays = weights, of_scores, scores, of_weights
        place = queries.start, q.shape[2], k.shape[2]
        _launch(WEIGHTS_BACKWARD[q.dtype], arrays, mask, place, causal, dropout)
        multiply_into(_part(dq, queries), of_scores, own_k, scale)
        multiply_into(_part(dk, keys), of_scores.mT, own_q, scale, adds)
        multiply_into(_part(dv, keys), weights.mT, own_g, 1.0, adds)
        del arrays, weights, of_scores, scores, of_weights
    return [dq, dk.astype(k.dtype, copy=False), dv.astype(v.dtype, copy=False)]
