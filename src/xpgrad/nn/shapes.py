"""Layers that reshape, rearrange or pad."""

import math
from typing import Any

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import Sizes, as_axis, as_shape, fill_in
from xpgrad.nn import functional as F
from xpgrad.nn.function_module import Functional, with_settings
from xpgrad.nn.module import Module
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = [
    "ChannelShuffle", "CircularPad1d", "CircularPad2d", "CircularPad3d", "ConstantPad1d",
    "ConstantPad2d", "ConstantPad3d", "Flatten", "Fold", "Identity", "PixelShuffle",
    "PixelUnshuffle", "ReflectionPad1d", "ReflectionPad2d", "ReflectionPad3d", "ReplicationPad1d",
    "ReplicationPad2d", "ReplicationPad3d", "Unflatten", "Unfold", "ZeroPad1d", "ZeroPad2d",
    "ZeroPad3d",
]  # fmt: skip


class Identity(Module):
    """Return the input. As a placeholder for any layer, it ignores constructor arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: ArrayLike) -> Any:
        return input


@with_settings
class Flatten(Module):
    """Merge the axes from `start_dim` to `end_dim` into one."""

    start_dim: int = 1
    end_dim: int = -1

    def forward(self, input: ArrayLike) -> Tensor:
        x = as_tensor(input)
        shape = x.shape or (1,)
        start, end = as_axis(self.start_dim, len(shape)), as_axis(self.end_dim, len(shape)) + 1
        if start >= end:
            raise ShapeError(f"Flatten's start_dim comes after its end_dim in shape {x.shape}.")
        return x.reshape(*shape[:start], math.prod(shape[start:end]), *shape[end:])


@with_settings
class Unflatten(Module):
    """Split one axis into several, of which one length may be -1."""

    dim: int
    unflattened_size: Sizes

    def forward(self, input: ArrayLike) -> Tensor:
        x = as_tensor(input)
        axis = as_axis(self.dim, x.ndim)
        parts = fill_in(as_shape(self.unflattened_size), (x.shape[axis],))
        return x.reshape((*x.shape[:axis], *parts, *x.shape[axis + 1 :]))


class PixelShuffle(Functional, of=F.pixel_shuffle):
    upscale_factor: int


class PixelUnshuffle(Functional, of=F.pixel_unshuffle):
    downscale_factor: int


class ChannelShuffle(Functional, of=F.channel_shuffle):
    groups: int


class Unfold(Functional, of=F.unfold):
    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1


class Fold(Functional, of=F.fold):
    output_size: Sizes
    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1


class _Pad(Module):
    """Add borders to the last axes: one width for all, or (left, right, top, bottom, ...)."""

    _dims: int
    _mode: str
    _shown: tuple[str, ...] = ("padding",)
    value = 0.0

    def __init__(self, padding: Sizes) -> None:
        widths = as_shape(padding)
        self.padding = widths * 2 * self._dims if len(widths) == 1 else widths
        if len(self.padding) % 2 or len(self.padding) > 2 * self._dims:
            raise ValueError(f"padding must be one or {2 * self._dims} integers, not {padding}.")

    def forward(self, input: ArrayLike) -> Tensor:
        return F.pad(input, self.padding, self._mode, self.value)


class _ConstantPad(_Pad):
    _shown = ("padding", "value")

    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(_ConstantPad):
    _dims, _mode = 1, "constant"


class ConstantPad2d(_ConstantPad):
    _dims, _mode = 2, "constant"


class ConstantPad3d(_ConstantPad):
    _dims, _mode = 3, "constant"


class ZeroPad1d(_Pad):
    _dims, _mode = 1, "constant"


class ZeroPad2d(_Pad):
    _dims, _mode = 2, "constant"


class ZeroPad3d(_Pad):
    _dims, _mode = 3, "constant"


class ReflectionPad1d(_Pad):
    _dims, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    _dims, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    _dims, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    _dims, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    _dims, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    _dims, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    _dims, _mode = 1, "circular"


class CircularPad2d(_Pad):
    _dims, _mode = 2, "circular"


class CircularPad3d(_Pad):
    _dims, _mode = 3, "circular"
