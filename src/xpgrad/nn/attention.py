"""Multi-head attention."""

import math
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import Shape
from xpgrad.core.errors import ShapeError
from xpgrad.nn import functional as F
from xpgrad.nn import init, initial
from xpgrad.nn.dense import Linear
from xpgrad.nn.functional._activations import check_probability
from xpgrad.nn.functional._operands import widened
from xpgrad.nn.module import Module
from xpgrad.ops.dense import attention_weights
from xpgrad.ops.linear import pad
from xpgrad.tensors.creation import arange, zeros
from xpgrad.tensors.elementwise import where
from xpgrad.tensors.manipulation import broadcast_to, concat
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap

__all__ = ["MultiheadAttention"]


class MultiheadAttention(Module):
    """Project queries, keys and values, attend in several heads at once, and mix the heads.

    A boolean mask is true where a query may NOT look; a floating one is added to the scores.
    A query that may look nowhere gets zero weights.

    >>> import xpgrad as xg
    >>> x = xg.zeros((5, 2, 8))  # (length, batch, features)
    >>> [result.shape for result in MultiheadAttention(8, num_heads=4)(x, x, x)]
    [(5, 2, 8), (2, 5, 5)]
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if embed_dim < 1 or num_heads < 1 or embed_dim % num_heads:
            raise ValueError(
                f"embed_dim={embed_dim} must be a positive multiple of num_heads={num_heads}."
            )
        check_probability(dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if n is None else n for n in (kdim, vdim))
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        def parameter(wanted: bool, *shape: int) -> Any:
            return initial.blank(shape, device, dtype) if wanted else None

        packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = parameter(packed, 3 * embed_dim, embed_dim)
        self.q_proj_weight = parameter(not packed, embed_dim, embed_dim)
        self.k_proj_weight = parameter(not packed, embed_dim, self.kdim)
        self.v_proj_weight = parameter(not packed, embed_dim, self.vdim)
        self.in_proj_bias = parameter(bias, 3 * embed_dim)
        self.bias_k = parameter(add_bias_kv, 1, 1, embed_dim)
        self.bias_v = parameter(add_bias_kv, 1, 1, embed_dim)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        for reset, parameters in (
            (init.xavier_uniform_, (self.in_proj_weight, *separate)),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
        ):
            for parameter in parameters:
                if parameter is not None:
                    reset(parameter)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Any]:
        """The output, and the weights or None. With `is_causal`, no query sees a later key."""
        is_self = query is key and key is value
        inputs = [as_tensor(x, self.out_proj.weight.device) for x in (query, key, value)]
        self._check_shapes(*(x.shape for x in inputs))
        batched = inputs[0].ndim == 3
        q, k, v = (self._split_heads(x) for x in self._project(inputs, is_self))

        masks = self._masks(q, k.shape[2], batched, attn_mask, key_padding_mask)
        extra = (self.bias_k is not None) + bool(self.add_zero_attn)
        if is_causal and extra:  # the extra keys come last, yet every query sees them
            queries, keys = (arange(x.shape[2], device=x.device) for x in (q, k))
            masks, is_causal = [*masks, _added(queries[:, None] < keys, q, "")], False
        mask = sum(masks[1:], masks[0]) if masks else None
        if extra:
            k, v = self._with_extra(k, self.bias_k), self._with_extra(v, self.bias_v)
            mask = None if mask is None else wrap(pad(mask._read(), [(0, extra)], 0))

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            weights = F.dropout(_weights(q, k, mask, is_causal), dropout)
            heads = weights @ v
            weights = weights.mean(axis=1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            heads = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
        joined = heads.transpose((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))
        return self.out_proj(joined.reshape(inputs[0].shape)), weights

    def _check_shapes(self, q: Shape, k: Shape, v: Shape) -> None:
        batch_axis = 0 if self.batch_first else 1
        if (
            len(q) not in (2, 3)
            or len(k) != len(q)
            or k[:-1] != v[:-1]
            or (q[-1], k[-1], v[-1]) != (self.embed_dim, self.kdim, self.vdim)
            or (len(q) == 3 and q[batch_axis] != k[batch_axis])
        ):
            form = "(batch, {}, {})" if self.batch_first else "({}, batch, {})"
            raise ShapeError(
                f"MultiheadAttention with batch_first={self.batch_first} needs query "
                f"{form.format('L', self.embed_dim)}, key {form.format('S', self.kdim)} and value "
                f"{form.format('S', self.vdim)}, or all without batch, but got {q}, {k} and {v}."
            )

    def _project(self, inputs: list[Tensor], is_self: bool) -> list[Tensor]:
        thirds = [slice(i * self.embed_dim, (i + 1) * self.embed_dim) for i in range(3)]
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif is_self:
            together = F.linear(inputs[0], packed, bias)
            return [together[..., third] for third in thirds]
        else:
            weights = [packed[third] for third in thirds]
        biases = [None if bias is None else bias[third] for third in thirds]
        return list(map(F.linear, inputs, weights, biases))

    def _split_heads(self, x: Tensor) -> Tensor:
        """(batch, heads, length, features of one head)."""
        heads = self.num_heads, self.head_dim
        if x.ndim == 2:
            return x.reshape(1, len(x), *heads).swapaxes(1, 2)
        order = (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3)
        return x.reshape(*x.shape[:2], *heads).transpose(order)

    def _masks(
        self, q: Tensor, keys: int, batched: bool, attn_mask: Any, padding: Any
    ) -> list[Tensor]:
        """What to add to the scores, which have shape (batch, heads, queries, keys)."""
        (batch, heads, queries, _), masks = q.shape, []
        if attn_mask is not None:
            mask = _added(
                attn_mask, q, "attn_mask", (queries, keys), (batch * heads, queries, keys)
            )
            masks.append(mask if mask.ndim == 2 else mask.reshape(batch, heads, queries, keys))
        if padding is not None:
            mask = _added(padding, q, "key_padding_mask", (batch, keys) if batched else (keys,))
            masks.append(mask.reshape(batch, 1, 1, keys))
        return masks

    def _with_extra(self, x: Tensor, learned: Tensor | None) -> Tensor:
        """Keys or values, followed by the learned one and the one of zeros."""
        shape, parts = (*x.shape[:2], 1, self.head_dim), [x]
        if learned is not None:
            parts.append(broadcast_to(learned.reshape(shape[1:]).astype(x.dtype), shape))
        if self.add_zero_attn:
            parts.append(zeros(shape, x.dtype, device=x.device))
        return concat(parts, axis=2)

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, batch_first={self.batch_first}"


def _added(mask: Any, q: Tensor, name: str, *shapes: Shape) -> Tensor:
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
    queries, keys = (widened(x._read())[0] for x in (q, k))
    added = None if mask is None else mask._read()
    weights = attention_weights(queries, keys, added, q.shape[-1] ** -0.5, causal)
    return wrap(weights).astype(q.dtype, copy=False)
