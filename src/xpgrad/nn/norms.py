"""Normalization layers."""

from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike
from xpgrad.core.capture_api import capturing
from xpgrad.core.devices import DeviceLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import Sizes, as_shape
from xpgrad.nn import default_init
from xpgrad.nn import functional as F
from xpgrad.nn.function_module import Functional
from xpgrad.nn.functional.operands import wide_dtype
from xpgrad.nn.functional.window_arguments import SIDES
from xpgrad.nn.module import Module
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d",
    "InstanceNorm3d", "LayerNorm", "LocalResponseNorm", "RMSNorm",
]  # fmt: skip


class LayerNorm(Module):
    """y = (x - mean) / sqrt(variance + eps) * weight + bias, over the last axes of each example."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.normalized_shape = shape = as_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = default_init.blank(shape, device, dtype) if elementwise_affine else None
        self.bias = (
            default_init.blank(shape, device, dtype) if elementwise_affine and bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        default_init.reset_identity(self.weight, self.bias)

    def forward(self, input: ArrayLike) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class RMSNorm(Module):
    """y = x / sqrt(mean(x^2) + eps) * weight, over the last axes of each example."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.normalized_shape = shape = as_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = default_init.blank(shape, device, dtype) if elementwise_affine else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        default_init.reset_identity(self.weight, None)

    def forward(self, input: ArrayLike) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class GroupNorm(Module):
    """The formula of `LayerNorm` over each group of channels, with parameters for each channel."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"num_groups={num_groups} must divide num_channels={num_channels}.")
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self.weight = default_init.blank((num_channels,), device, dtype) if affine else None
        self.bias = default_init.blank((num_channels,), device, dtype) if affine and bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        default_init.reset_identity(self.weight, self.bias)

    def forward(self, input: ArrayLike) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}"


class LocalResponseNorm(Functional, of=F.local_response_norm):
    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0


class _ChannelNorm(Module):
    """The base of batch and instance norm, with parameters and running statistics per channel."""

    _dims: int | None  # the number of axes after the channels, or None for any
    _optional_state = ("num_batches_tracked",)  # published weights often lack it
    _accumulators = ("running_mean", "running_var")

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        shape = (num_features,)
        self.weight = default_init.blank(shape, device, dtype) if affine else None
        self.bias = default_init.blank(shape, device, dtype) if affine and bias else None
        wide = None if dtype is None else wide_dtype(dtypes.as_dtype(dtype))
        buffers = {
            "running_mean": default_init.constant(shape, 0, device, wide),
            "running_var": default_init.constant(shape, 1, device, wide),
            "num_batches_tracked": default_init.constant((), 0, device, dtypes.int64),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        default_init.reset_identity(self.running_var, self.running_mean)
        if self.num_batches_tracked is not None:
            self.num_batches_tracked[...] = 0

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        default_init.reset_identity(self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"

    def _input(self, input: ArrayLike) -> Tensor:
        anchor = self.running_mean if self.weight is None else self.weight
        return as_tensor(input, None if anchor is None else anchor.device)

    def _prepare_update(self) -> Any:
        """Make sure that the running statistics can take a small step, and return its size."""
        if dtypes.is_half(self.running_mean.dtype):  # as after loading with assign=True
            for name in self._accumulators:
                setattr(self, name, getattr(self, name).astype(dtypes.float32))
        if self.momentum is not None:
            return self.momentum
        count = self.num_batches_tracked + 1  # a compiled step cannot read this as a number
        return 1 / int(count) if capturing.get() is None else 1 / count.astype(dtypes.float64)

    def _shape_error(self, x: Tensor) -> ShapeError:
        sides = SIDES[self._dims] if self._dims else "..."
        return ShapeError(
            f"{type(self).__name__}({self.num_features}) needs shape "
            f"(batch, {self.num_features}, {sides}), but got {x.shape}."
        )


class _BatchNorm(_ChannelNorm):
    """The formula of `LayerNorm`, for each channel over a whole batch.

    Evaluation uses the running mean and variance. `momentum=None` weighs all batches equally.
    """

    def forward(self, input: ArrayLike) -> Tensor:
        x = self._input(input)
        has_sides = self._dims in (None, x.ndim - 2) or (self._dims, x.ndim) == (1, 2)
        if not has_sides or x.ndim < 2 or x.shape[1] != self.num_features:
            raise self._shape_error(x)
        from_batch = self.training or self.running_mean is None
        tracks = self.training and self.track_running_stats and self.running_mean is not None
        momentum = self._prepare_update() if tracks else 0.0
        running: tuple[Tensor | None, Tensor | None] = (None, None)
        if tracks or not from_batch:
            running = self.running_mean, self.running_var
        out = self._normalize(x, running, from_batch, momentum)
        if tracks:
            self.num_batches_tracked += 1
        return out

    def _normalize(
        self, x: Tensor, running: tuple[Any, Any], from_batch: bool, step: Any
    ) -> Tensor:
        return F.batch_norm(x, *running, self.weight, self.bias, from_batch, step, self.eps)


class _InstanceNorm(_ChannelNorm):
    """The formula of `LayerNorm`, for each channel of each example."""

    _dims: int

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        options = eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(num_features, *options, bias=bias)

    def forward(self, input: ArrayLike) -> Tensor:
        x = self._input(input)
        if x.ndim == self._dims + 1:
            return _InstanceNorm.forward(self, x[None])[0]
        if x.ndim != self._dims + 2:
            raise self._shape_error(x)
        from_input = self.training or not self.track_running_stats
        tracks = from_input and self.running_mean is not None
        momentum = self._prepare_update() if tracks else 0.0
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        out = F.instance_norm(x, *tensors, from_input, momentum, self.eps)
        if tracks and self.momentum is None:  # as in PyTorch, batches are not counted otherwise
            self.num_batches_tracked += 1
        return out


class BatchNorm1d(_BatchNorm):
    __doc__, _dims = _BatchNorm.__doc__, 1


class BatchNorm2d(_BatchNorm):
    __doc__, _dims = _BatchNorm.__doc__, 2


class BatchNorm3d(_BatchNorm):
    __doc__, _dims = _BatchNorm.__doc__, 3


class InstanceNorm1d(_InstanceNorm):
    __doc__, _dims = _InstanceNorm.__doc__, 1


class InstanceNorm2d(_InstanceNorm):
    __doc__, _dims = _InstanceNorm.__doc__, 2


class InstanceNorm3d(_InstanceNorm):
    __doc__, _dims = _InstanceNorm.__doc__, 3
