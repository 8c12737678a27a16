"""Linear layers and embeddings."""

from typing import Any, Self

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.devices import DeviceLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.errors import ShapeError
from xpgrad.nn import default_init, init
from xpgrad.nn import functional as F
from xpgrad.nn.functional.dense import padding_row
from xpgrad.nn.module import Module
from xpgrad.nn.parameter import Parameter
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = ["Bilinear", "Embedding", "EmbeddingBag", "Linear"]


class Linear(Module):
    """y = x W^T + b."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = default_init.blank((out_features, in_features), device, dtype)
        self.bias = default_init.blank((out_features,), device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        default_init.reset_affine(self.weight, self.bias)

    def forward(self, input: ArrayLike) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


class Bilinear(Module):
    """y[k] = x1^T W[k] x2 + b[k]."""

    _shown = ("in1_features", "in2_features", "out_features")

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.in1_features, self.in2_features = in1_features, in2_features
        self.out_features = out_features
        self.weight = default_init.blank((out_features, in1_features, in2_features), device, dtype)
        self.bias = default_init.blank((out_features,), device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        default_init.reset_affine(self.weight, self.bias, self.in1_features)

    def forward(self, input1: ArrayLike, input2: ArrayLike) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)


class _EmbeddingBase(Module):
    sparse = False  # also for a pickle that lacks the attribute

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: ArrayLike = None,
        _freeze: bool = False,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        shape = (num_embeddings, embedding_dim)
        self.weight = (
            default_init.blank(shape, device, dtype) if _weight is None else Parameter(_weight)
        )
        if self.weight.shape != shape:
            raise ShapeError(f"_weight needs shape {shape}, but has {self.weight.shape}.")
        if _weight is None:
            self.reset_parameters()
        self.weight.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(
        cls, embeddings: ArrayLike, freeze: bool = True, *more: Any, **options: Any
    ) -> Self:
        """A table with a copy of these rows. The other arguments are those of the constructor."""
        shape = as_tensor(embeddings).shape
        if len(shape) != 2:
            raise ShapeError(f"Embeddings need shape (count, features), not {shape}.")
        table = cls(*shape, *more, _weight=embeddings, **options)  # type: ignore[misc]
        return table.requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.data[self.padding_idx] = 0

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}" + ", sparse=True" * self.sparse


class Embedding(_EmbeddingBase):
    """A table with a learned vector for each index. `sparse` gives it an `xg.SparseGradient`."""

    def forward(self, input: ArrayLike) -> Tensor:
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq
        return F.embedding(input, self.weight, *options, self.sparse)


class EmbeddingBag(_EmbeddingBase):
    """The "sum", "mean" or "max" of the learned vectors of each bag of indices."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: ArrayLike = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight
        super().__init__(num_embeddings, embedding_dim, *options, device=device, dtype=dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: ArrayLike, offsets: ArrayLike = None, per_sample_weights: ArrayLike = None
    ) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        bags = per_sample_weights, self.include_last_offset, self.padding_idx
        return F.embedding_bag(input, self.weight, offsets, *options, *bags)
