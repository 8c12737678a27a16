"""Linear layers, embeddings and scaled dot-product attention."""

import math
import operator

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, Shape, Value
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import broadcast_shapes, broadcasts_to
from xpgrad.nn.functional.operands import (
    as_float,
    as_indices,
    cast_checked,
    cast_like,
    on_device,
    widened,
)
from xpgrad.nn.functional.regularization import check_probability, drop
from xpgrad.ops import dense
from xpgrad.ops.creation import full_like
from xpgrad.ops.indexing import Cell, read, reshape
from xpgrad.ops.linear import matmul
from xpgrad.ops.pointwise import cast, divide, not_equal, scale_gradient, stop_gradient, where
from xpgrad.ops.searching import check_range
from xpgrad.ops.sparse import NO_ROW, SparseLookup
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.functions.random import reserved_words
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap

__all__ = ["bilinear", "embedding", "linear", "scaled_dot_product_attention"]


def linear(input: ArrayLike, weight: ArrayLike, bias: ArrayLike = None) -> Tensor:
    """x W^T + b, for a weight of shape (outputs, inputs)."""
    w = as_float(weight, allow_complex=True)
    x = cast_like(input, w)
    if w.ndim != 2:
        raise ShapeError(f"linear needs a weight of shape (outputs, inputs), not {w.shape}.")
    if x.shape[-1:] != w.shape[1:]:
        raise wrong_features(tuple(x.shape), *w.shape)
    return wrap(dense.affine(x, w, cast_checked(bias, w, (w.shape[0],), "The bias of linear")))


def wrong_features(shape: Shape, outputs: int, inputs: int) -> ShapeError:
    message = (
        f"Linear({inputs}, {outputs}) needs {inputs} features in the last dimension, "
        f"but got shape {shape}."
    )
    if math.prod(shape[1:]) == inputs and len(shape) > 2:
        message += f" Those after the first multiply to {inputs}: is nn.Flatten() missing?"
    return ShapeError(message)


def bilinear(
    input1: ArrayLike, input2: ArrayLike, weight: ArrayLike, bias: ArrayLike = None
) -> Tensor:
    """out[k] = x1^T W[k] x2 + b[k], for a weight of shape (outputs, inputs of x1, inputs of x2)."""
    w = as_float(weight, allow_complex=True)
    a, b = cast_like(input1, w), cast_like(input2, w)
    if a.shape[:-1] != b.shape[:-1] or w.ndim != 3 or a.shape[-1:] + b.shape[-1:] != w.shape[1:]:
        raise ShapeError(f"bilinear's weight {w.shape} does not fit {a.shape} and {b.shape}.")
    outputs, first, second = w.shape
    halfway = dense.affine(b, reshape(w, (outputs * first, second)), None)
    halfway = reshape(halfway, (*a.shape[:-1], outputs, first))
    out = (wrap(halfway) * wrap(a)[..., None, :]).sum(-1)
    return (
        out
        if bias is None
        else out + wrap(cast_checked(bias, w, (outputs,), "The bias of bilinear"))
    )


def padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise IndexError(f"padding_idx={padding_idx} is out of range for {rows} embeddings.")
    return operator.index(padding_idx) % rows


def embedding(
    input: ArrayLike,
    weight: ArrayLike,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at these indices. The row `padding_idx` gets no gradient.

    With `sparse`, the `.grad` of `weight` is an `xg.SparseGradient`.
    """
    weight = as_tensor(weight)
    if sparse and (scale_grad_by_freq or weight.dtype.kind == "c"):
        raise ValueError("sparse=True needs a real weight, and scale_grad_by_freq=False.")
    if weight.ndim != 2:
        raise ShapeError(f"embedding needs a weight of two dimensions, not {weight.shape}.")
    indices = as_indices(input, weight._borrow(), "Embedding indices")
    indices = check_range(indices, size=weight.shape[0], what="The embedding index")
    if padding_idx is not None:
        padding_idx = padding_row(padding_idx, weight.shape[0])
    if max_norm is not None:
        _limit_norms(weight.data, wrap(indices), float(max_norm), float(norm_type))
    rows = read(weight._borrow(), indices, path=SparseLookup() if sparse else ())
    column = (*indices.shape, 1)
    if padding_idx is not None:
        learns = not_equal(indices, padding_idx)
        learning = rows
        if sparse:  # the gradient must not list the padding row
            learning = read(weight._borrow(), where(learns, indices, NO_ROW), path=SparseLookup())
        rows = where(reshape(learns, column), learning, stop_gradient(rows))
    if scale_grad_by_freq:
        counts = Cell(full_like(indices, 0, weight.shape[:1]), exclusive=True)
        counts.write(1, (), [indices], add=True)
        shares = divide(1, cast(read(counts.value, indices, path=()), weight.dtype))
        rows = scale_gradient(rows, reshape(shares, column))
    return wrap(rows)


def _limit_norms(table: Tensor, indices: Tensor, limit: float, order: float) -> None:
    rows = table[indices]
    if order == math.inf:
        norms = abs(rows).max(-1, keepdims=True)
    else:
        norms = (abs(rows) ** order).sum(-1, keepdims=True) ** (1 / order)
    table[indices] = rows * fn.where(norms > limit, limit / (norms + 1e-7), 1)


def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(scale * Q K^T + mask) V, for operands of shape (..., length, features).

    A boolean mask is true where a query may look. A query that may look nowhere gives zeros.
    """
    check_probability(dropout_p)
    q = as_float(query)
    k, v = cast_like(key, q), cast_like(value, q)
    shapes = [_shared_shape(x, q) if enable_gqa else tuple(x.shape) for x in (k, v)]
    scores = _scores_shape(tuple(q.shape), *shapes)
    mask = None if attn_mask is None else _mask(on_device(attn_mask, q), q, scores)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale)
    operands = [q, k, v, mask]
    if enable_gqa and not q.shape[-3] == k.shape[-3] == v.shape[-3]:
        groups = math.lcm(k.shape[-3], v.shape[-3])
        operands = [_in_groups(x, groups) for x in operands]
    out = _attend(operands, math.prod(scores), dropout_p, scale, bool(is_causal))
    return wrap(reshape(out, (*scores[:-1], v.shape[-1])) if out.ndim > len(scores) else out)


def _attend(
    operands: list[Value], scores: int, dropout_p: float, scale: float, causal: bool
) -> Value:
    q, k, v, mask = operands
    if not dropout_p:
        return dense.attention(q, k, v, mask, scale=scale, causal=causal)
    if dropout_p < 1 and (place := reserved_words(scores)):
        dropout = dense.DropoutSpec(float(dropout_p), *place)
        return dense.dropped_attention(q, k, v, mask, scale=scale, causal=causal, dropout=dropout)
    (q, half), (k, _), (v, _) = map(widened, (q, k, v))
    out = matmul(drop(dense.attention_weights(q, k, mask, scale, causal), dropout_p), v)
    return out if half is None else cast(out, half)


def _shared_shape(x: Value, q: Value) -> Shape:
    """The shape of keys or values, as if each of the query's heads had its own."""
    if min(x.ndim, q.ndim) < 3 or q.shape[-3] % x.shape[-3]:
        raise ShapeError(f"The heads of shape {x.shape} do not divide the query's, in {q.shape}.")
    return (*x.shape[:-3], q.shape[-3], *x.shape[-2:])


def _in_groups(x: Value, groups: int) -> Value:
    """Split the heads into (groups, heads of a group), so that keys and values just broadcast."""
    if x is None or x.ndim < 3:
        return x
    if 1 < x.shape[-3] < groups:  # keys and values have different numbers of heads
        x = wrap(x).repeat(groups // x.shape[-3], -3)._share()
    outer = min(groups, x.shape[-3])
    return reshape(x, (*x.shape[:-3], outer, x.shape[-3] // outer, *x.shape[-2:]))


def _scores_shape(q: Shape, k: Shape, v: Shape) -> Shape:
    def problem() -> str:
        return f"Attention got query {q}, key {k} and value {v}."

    if min(map(len, (q, k, v))) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise ShapeError(f"{problem()} It needs (..., L, E), (..., S, E) and (..., S, F).")
    try:
        return (*broadcast_shapes(q[:-2], k[:-2], v[:-2]), q[-2], k[-2])
    except ShapeError as error:
        raise ShapeError(f"{problem()} {error}") from None


def _mask(mask: Value, q: Value, scores: Shape) -> Value:
    if not broadcasts_to(mask.shape, scores):
        raise ShapeError(
            f"attn_mask has shape {mask.shape}, which does not fit scores of {scores}."
        )
    dtype = dtypes.dtype_of(mask)
    if dtype == dtypes.bool_:
        return mask
    if not dtypes.is_floating(dtype):
        raise TypeError(f"attn_mask must be boolean (to keep) or floating (to add), not {dtype}.")
    with dtypes.ignore_fp_errors():  # in float16, the usual -1e9 is -inf
        return cast(mask, dtypes.dtype_of(q))
