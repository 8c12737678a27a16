"""Multi-head attention: projections, heads and masks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, Shape
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import Sizes
from xpgrad.nn.functional.dense import linear, scaled_dot_product_attention
from xpgrad.nn.functional.operands import cast_like, widened
from xpgrad.nn.functional.regularization import check_probability, dropout
from xpgrad.ops.dense import attention_weights
from xpgrad.ops.linear import pad
from xpgrad.tensors.functions.creation import arange, zeros
from xpgrad.tensors.functions.elementwise import where
from xpgrad.tensors.functions.manipulation import broadcast_to, concat
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap

__all__ = ["multi_head_attention_forward"]


def multi_head_attention_forward(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: ArrayLike,
    in_proj_bias: ArrayLike,
    bias_k: ArrayLike,
    bias_v: ArrayLike,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: ArrayLike,
    out_proj_bias: ArrayLike,
    training: bool = True,
    key_padding_mask: ArrayLike = None,
    need_weights: bool = True,
    attn_mask: ArrayLike = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: ArrayLike = None,
    k_proj_weight: ArrayLike = None,
    v_proj_weight: ArrayLike = None,
    static_k: ArrayLike = None,
    static_v: ArrayLike = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Any]:
    """`nn.MultiheadAttention` with these weights, on input of shape (length, batch, features).

    `static_k` and `static_v`, (batch * heads, length, features of a head), replace the projections.
    """
    check_heads(embed_dim_to_check, num_heads)
    check_probability(dropout_p)
    separate = [q_proj_weight, k_proj_weight, v_proj_weight]
    if any(w is None for w in (separate if use_separate_proj_weight else [in_proj_weight])):
        raise ValueError(
            "Attention needs in_proj_weight, or with use_separate_proj_weight=True all of "
            "q_proj_weight, k_proj_weight and v_proj_weight."
        )
    if (bias_k is None) != (bias_v is None) or (
        bias_k is not None and (static_k is not None or static_v is not None)
    ):
        raise ValueError("bias_k and bias_v go together, and not with static_k or static_v.")
    heads = Heads(num_heads, False, bias_k, bias_v, add_zero_attn)
    packed = None if use_separate_proj_weight else as_tensor(in_proj_weight)
    separate = [None if w is None else as_tensor(w) for w in separate]
    bias = None if in_proj_bias is None else as_tensor(in_proj_bias)
    q, k, v, shape = heads.project([query, key, value], packed, separate, bias)
    if shape[-1] != embed_dim_to_check:
        raise ShapeError(
            f"embed_dim_to_check={embed_dim_to_check} does not fit a query of {shape}."
        )
    k, v = _static(static_k, k, "static_k"), _static(static_v, v, "static_v")
    p_drop = dropout_p if training else 0.0
    masks = attn_mask, key_padding_mask, is_causal
    joined, weights = heads.attend(
        q, k, v, shape, *masks, p_drop, need_weights, average_attn_weights
    )
    return linear(joined, out_proj_weight, out_proj_bias), weights


def check_heads(embed_dim: int, num_heads: int) -> None:
    if not hasattr(num_heads, "__index__"):
        raise TypeError(f"num_heads must be an integer, not {num_heads!r}.")
    if embed_dim < 1 or num_heads < 1 or embed_dim % num_heads:
        raise ValueError(
            f"embed_dim={embed_dim} must be a positive multiple of num_heads={num_heads}."
        )


class Heads(NamedTuple):
    """The two halves of multi-head attention: `project` splits into heads, and `attend` joins them.

    In between, shapes are (batch, heads, length, features of one head).
    """

    number: int
    batch_first: bool
    bias_k: ArrayLike
    bias_v: ArrayLike
    add_zero_attn: bool

    def project(
        self, given: list[Any], packed: Any, separate: Sequence[Any], bias: ArrayLike
    ) -> tuple[Tensor, Tensor, Tensor, Shape]:
        """The queries, keys and values of each head, and the shape of the output."""
        matrices = separate if packed is None else [packed] * 3
        inputs = [as_tensor(x, matrices[0].device) for x in given]
        widths = [matrix.shape[-1] for matrix in matrices]
        self._check_shapes(widths, *(x.shape for x in inputs))
        width = widths[0]
        rows = [matrix.shape[:-1] for matrix in matrices]
        if rows != [(width if packed is None else 3 * width,)] * 3 or (
            bias is not None and bias.shape != (3 * width,)
        ):
            raise ShapeError(
                f"The projections of attention need {width} rows and biases for each of query, "
                f"key and value, but got {rows} and {None if bias is None else bias.shape}."
            )
        thirds = [slice(i * width, (i + 1) * width) for i in range(3)]
        if packed is not None and given[0] is given[1] is given[2]:
            together = linear(inputs[0], packed, bias)
            parts = [together[..., third] for third in thirds]
        else:
            matrices = separate if packed is None else [packed[third] for third in thirds]
            biases = [None if bias is None else bias[third] for third in thirds]
            parts = list(map(linear, inputs, matrices, biases))
        q, k, v = map(self._split, parts)
        return q, k, v, inputs[0].shape

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        shape: Shape,
        attn_mask: ArrayLike,
        padding: Sizes,
        is_causal: bool,
        dropout_p: float,
        need_weights: bool,
        average: bool,
    ) -> tuple[Tensor, Any]:
        """The heads' results side by side, and the weights or None."""
        batched = len(shape) == 3
        masks = _masks(q, k.shape[2], batched, attn_mask, padding)
        extra = (self.bias_k is not None) + bool(self.add_zero_attn)
        if is_causal and extra:  # the extra keys come last, yet every query sees them
            queries, keys = (arange(x.shape[2], device=x.device) for x in (q, k))
            masks, is_causal = [*masks, _as_additive(queries[:, None] < keys, q, "")], False
        mask = sum(masks[1:], masks[0]) if masks else None
        if extra:
            k, v = self._with_extra(k, self.bias_k), self._with_extra(v, self.bias_v)
            mask = None if mask is None else wrap(pad(mask._share(), [(0, extra)], 0))

        weights = None
        if need_weights:
            weights = dropout(_weights(q, k, mask, is_causal), dropout_p)
            heads = weights @ v
            weights = weights.mean(axis=1) if average else weights
            weights = weights if batched else weights[0]
        else:
            heads = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal)
        joined = heads.transpose((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))
        return joined.reshape(shape), weights

    def _check_shapes(self, widths: list[int], q: Shape, k: Shape, v: Shape) -> None:
        batch_axis = 0 if self.batch_first else 1
        if (
            len(q) not in (2, 3)
            or len(k) != len(q)
            or k[:-1] != v[:-1]
            or [q[-1], k[-1], v[-1]] != widths
            or (len(q) == 3 and q[batch_axis] != k[batch_axis])
        ):
            layout = "(batch, {}, {})" if self.batch_first else "({}, batch, {})"
            query, key, value = map(layout.format, "LSS", widths)
            raise ShapeError(
                f"MultiheadAttention with batch_first={self.batch_first} needs query {query}, "
                f"key {key} and value {value}, or all without batch, but got {q}, {k} and {v}."
            )

    def _split(self, x: Tensor) -> Tensor:
        heads = self.number, x.shape[-1] // self.number
        if x.ndim == 2:
            return x.reshape(1, len(x), *heads).swapaxes(1, 2)
        order = (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3)
        return x.reshape(*x.shape[:2], *heads).transpose(order)

    def _with_extra(self, x: Tensor, learned: Any) -> Tensor:
        """Keys or values, with the learned row of `add_bias_kv` and a zero row appended."""
        shape, parts = (*x.shape[:2], 1, x.shape[3]), [x]
        if learned is not None:
            learned = as_tensor(learned, x.device).reshape(shape[1:]).astype(x.dtype)
            parts.append(broadcast_to(learned, shape))
        if self.add_zero_attn:
            parts.append(zeros(shape, x.dtype, device=x.device))
        return concat(parts, axis=2)


def _static(given: Any, projected: Tensor, name: str) -> Tensor:
    if given is None:
        return projected
    x, (batch, heads, _, width) = wrap(cast_like(given, projected._borrow())), projected.shape
    if x.ndim != 3 or x.shape[::2] != (batch * heads, width):
        raise ShapeError(f"{name} needs shape ({batch * heads}, S, {width}), but has {x.shape}.")
    return x.reshape(batch, heads, *x.shape[1:])


def _masks(
    q: Tensor, keys: int, batched: bool, attn_mask: ArrayLike, padding: Sizes
) -> list[Tensor]:
    """What to add to the scores, which have shape (batch, heads, queries, keys)."""
    (batch, heads, queries, _), masks = q.shape, []
    if attn_mask is not None:
        mask = _as_additive(
            attn_mask, q, "attn_mask", (queries, keys), (batch * heads, queries, keys)
        )
        masks.append(mask if mask.ndim == 2 else mask.reshape(batch, heads, queries, keys))
    if padding is not None:
        mask = _as_additive(padding, q, "key_padding_mask", (batch, keys) if batched else (keys,))
        masks.append(mask.reshape(batch, 1, 1, keys))
    return masks


def _as_additive(mask: ArrayLike, q: Tensor, name: str, *shapes: Shape) -> Tensor:
    """A mask as numbers to add to the scores. It must have one of these shapes, if any."""
    mask = as_tensor(mask, q.device)
    if shapes and mask.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ShapeError(f"{name} needs shape {wanted}, but has {mask.shape}.")
    dtype = dtypes.float32 if dtypes.is_half(q.dtype) else q.dtype  # where -1e9 stays finite
    if mask.dtype == dtypes.bool_:
        return where(mask, -math.inf, zeros((), dtype, device=q.device))
    if not dtypes.is_floating(mask.dtype):
        raise TypeError(
            f"{name} must be boolean (true to hide) or floating (to add), not {mask.dtype}. "
            "For a mask that is 1 at the tokens to keep, pass mask == 0."
        )
    return mask.astype(dtype, copy=False)


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    queries, keys = (widened(x._share())[0] for x in (q, k))
    added = None if mask is None else mask._share()
    weights = attention_weights(queries, keys, added, q.shape[-1] ** -0.5, causal)
    return wrap(weights).astype(q.dtype, copy=False)
