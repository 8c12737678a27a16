"""Multi-head attention."""

from typing import Any

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.devices import DeviceLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.nn import default_init, init
from xpgrad.nn.dense import Linear
from xpgrad.nn.functional.attention import Heads, check_heads
from xpgrad.nn.functional.regularization import check_probability
from xpgrad.nn.module import Module
from xpgrad.tensors.tensor import Tensor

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
        device: DeviceLike = None,
        dtype: DTypeLike = None,
    ) -> None:
        check_heads(embed_dim, num_heads)
        check_probability(dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if n is None else n for n in (kdim, vdim))
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        def parameter(wanted: bool, *shape: int) -> Any:
            return default_init.blank(shape, device, dtype) if wanted else None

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
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        key_padding_mask: ArrayLike = None,
        need_weights: bool = True,
        attn_mask: ArrayLike = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Any]:
        """The output, and the weights or None. With `is_causal`, no query sees a later key."""
        heads = Heads(
            self.num_heads, self.batch_first, self.bias_k, self.bias_v, self.add_zero_attn
        )
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        joined, weights = heads.attend(
            *heads.project([query, key, value], self.in_proj_weight, separate, self.in_proj_bias),
            attn_mask,
            key_padding_mask,
            is_causal,
            self.dropout if self.training else 0.0,
            need_weights,
            average_attn_weights,
        )
        return self.out_proj(joined), weights

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, batch_first={self.batch_first}"
