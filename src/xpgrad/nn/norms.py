"""Normalization layers."""

from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_shape
from xpgrad.nn import functional as F
from xpgrad.nn import initial
from xpgrad.nn.module import Module
from xpgrad.tensors.tensor import Tensor, as_tensor


class LayerNorm(Module):
    """y = (x - mean) / sqrt(variance + eps) * weight + bias, over the last axes of each example."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = shape = as_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = initial.blank(shape, device, dtype) if elementwise_affine else None
        self.bias = initial.blank(shape, device, dtype) if elementwise_affine and bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initial.reset_identity(self.weight, self.bias)

    def forward(self, input: Any) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class BatchNorm2d(Module):
    """The formula of `LayerNorm`, for each channel over a whole batch of images.

    Evaluation uses running moments. With `momentum=None`, they are the plain mean of all batches.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        shape = (num_features,)
        self.weight = initial.blank(shape, device, dtype) if affine else None
        self.bias = initial.blank(shape, device, dtype) if affine and bias else None
        buffers = {
            "running_mean": initial.constant(shape, 0, device, dtype),
            "running_var": initial.constant(shape, 1, device, dtype),
            "num_batches_tracked": initial.constant((), 0, device, dtypes.int64),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        initial.reset_identity(self.running_var, self.running_mean)
        if self.num_batches_tracked is not None:
            self.num_batches_tracked[...] = 0

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        initial.reset_identity(self.weight, self.bias)

    def forward(self, input: Any) -> Tensor:
        anchor = self.running_mean if self.weight is None else self.weight
        x = as_tensor(input, None if anchor is None else anchor.device)
        if x.ndim != 4 or x.shape[1] != self.num_features:
            raise ShapeError(
                f"BatchNorm2d({self.num_features}) needs shape "
                f"(batch, {self.num_features}, height, width), but got {x.shape}."
            )
        from_batch = self.training or self.running_mean is None
        tracks = self.training and self.track_running_stats and self.running_mean is not None
        running: tuple[Any, Any] = (None, None)
        if tracks or not from_batch:
            running = self.running_mean, self.running_var
        momentum = self.momentum
        if momentum is None:
            momentum = 1 / (int(self.num_batches_tracked) + 1) if tracks else 0.0
        out = F.batch_norm(x, *running, self.weight, self.bias, from_batch, momentum, self.eps)
        if tracks:
            self.num_batches_tracked += 1
        return out

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"
