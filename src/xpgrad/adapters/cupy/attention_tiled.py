"""Attention on cuBLAS and our own softmax, for arrays of shape (batch, heads, length, features).

Scores exist for one tile of queries at a time, and backward computes them again. So memory grows
with the length of the sequence, and not with its square.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from xpgrad.adapters.cupy.blas import multipliable
from xpgrad.adapters.cupy.launch import FLOATS, THREADS, Kernel, empty, power_of_two, wide
from xpgrad.adapters.cupy.products import multiply_into
from xpgrad.core.boxes import Shape
from xpgrad.core.dtypes import DType, bool_
from xpgrad.ops.dense import DropoutOp

TILE_BYTES = 64 << 20
FEWEST_QUERIES = 128  # in a tile, whatever its size: thinner products leave the card idle
TILE = np.dtype([("sizes", "i8", 12), ("draws", "u8", 3), ("boost", "f8")])  # as in attention.cu

WEIGHTS = Kernel("attention.cu", "attention_weights", FLOATS)
WEIGHTS_BACKWARD = Kernel("attention.cu", "attention_weights_backward", FLOATS)


def heads_like(x: Any, features: int, dtype: DType | None = None) -> Any:
    """Laid out as `x` is, so that heads which were split from one matrix join again for free."""
    batch, heads, length, _ = x.shape
    if 0 < x.strides[1] < x.strides[2]:
        return empty(x, (batch, length, heads, features), dtype).transpose(0, 2, 1, 3)
    return empty(x, (batch, heads, length, features), dtype)


def _tiles(q: Any, k: Any, causal: bool) -> Iterator[tuple[slice, slice]]:
    """Each tile's queries, and the keys that they can see. The largest comes first."""
    (batch, heads, length, _), keys = q.shape, k.shape[2]
    step = max(FEWEST_QUERIES, TILE_BYTES // (batch * heads * keys * wide(q.dtype).itemsize))
    for end in range(length, 0, -step):
        yield slice(max(0, end - step), end), slice(0, min(end, keys) if causal else keys)


def _part(x: Any, span: slice) -> Any:
    return x if span.stop - span.start == x.shape[2] else x[:, :, span]


def _by_key(a: Any, b: Any, scale: float) -> Any:
    """scale a b^T, in at least float32."""
    return multiply_into(empty(a, (*a.shape[:3], b.shape[2]), wide(a.dtype)), a, b.mT, scale)


def _narrow(scores: Any, dtype: DType) -> Any:
    return scores if scores.dtype == dtype else empty(scores, dtype=dtype)


def _launch(
    kernel: Any, arrays: tuple[Any, ...], mask: Any, place: Shape, causal: bool, dropout: DropoutOp
) -> None:
    _, heads, count, keys = arrays[0].shape
    rows, team = arrays[0].size // keys, max(8, power_of_two(keys / 4, THREADS))
    strides = (0,) * 4 if mask is None else [stride // mask.itemsize for stride in mask.strides]
    draws = dropout.seed, dropout.offset % 2**64, dropout.threshold
    tile = np.array(
        [((rows, heads, count, keys, *place, causal, *strides), draws, dropout.boost)], TILE
    )
    masks = (mask, None) if mask is not None and mask.dtype == bool_ else (None, mask)
    kernel((-(-rows // (THREADS // team)),), (team, THREADS // team), (*arrays, *masks, tile))


def attend(
    q: Any, k: Any, v: Any, mask: Any, scale: float, causal: bool, dropout: DropoutOp
) -> Any:
    q, k, v = map(multipliable, (q, k, v))
    out = heads_like(q, v.shape[-1])
    for queries, keys in _tiles(q, k, causal):
        scores = _by_key(_part(q, queries), _part(k, keys), scale)
        weights = _narrow(scores, q.dtype)
        _launch(
            WEIGHTS[q.dtype],
            (weights, scores),
            mask,
            (queries.start, q.shape[2], k.shape[2]),
            causal,
            dropout,
        )
        multiply_into(_part(out, queries), weights, _part(v, keys))
        del scores, weights  # before the next tile allocates its own
    return out


def attend_backward(
    g: Any, q: Any, k: Any, v: Any, mask: Any, scale: float, causal: bool, dropout: DropoutOp
) -> list[Any]:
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
        _launch(
            WEIGHTS_BACKWARD[q.dtype],
            arrays,
            mask,
            (queries.start, q.shape[2], k.shape[2]),
            causal,
            dropout,
        )
        multiply_into(_part(dq, queries), of_scores, own_k, scale)
        multiply_into(_part(dk, keys), of_scores.mT, own_q, scale, adds)
        multiply_into(_part(dv, keys), weights.mT, own_g, 1.0, adds)
        del arrays, weights, of_scores, scores, of_weights
    return [dq, dk.astype(k.dtype, copy=False), dv.astype(v.dtype, copy=False)]
