"""Pooling and resizing layers. Their formulas are in `nn.functional`."""

from typing import Any

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.shapes import Sizes
from xpgrad.nn import functional as F
from xpgrad.nn.function_module import Functional, with_settings
from xpgrad.tensors.tensor import Tensor

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d", "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "LPPool1d",
    "LPPool2d", "LPPool3d", "MaxPool1d", "MaxPool2d", "MaxPool3d", "MaxUnpool1d", "MaxUnpool2d",
    "MaxUnpool3d", "Upsample", "UpsamplingBilinear2d", "UpsamplingNearest2d",
]  # fmt: skip


@with_settings
class _Pool(Functional):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0

    def __post_init__(self) -> None:
        self.stride = self.kernel_size if self.stride is None else self.stride


@with_settings
class _MaxPool(_Pool):
    dilation: Sizes = 1
    return_indices: bool = False
    ceil_mode: bool = False


@with_settings
class _AvgPool(_Pool):
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None


class _MaxUnpool(_Pool):
    def forward(
        self, input: ArrayLike, indices: ArrayLike, output_size: Sizes | None = None
    ) -> Tensor:
        return super().forward(input, indices, output_size=output_size)


@with_settings
class _LPPool(Functional):
    norm_type: float
    kernel_size: Sizes
    stride: Sizes | None = None
    ceil_mode: bool = False


@with_settings
class _AdaptivePool(Functional):
    output_size: Sizes


@with_settings
class _AdaptiveMaxPool(_AdaptivePool):
    return_indices: bool = False


class MaxPool1d(_MaxPool, of=F.max_pool1d): ...


class MaxPool2d(_MaxPool, of=F.max_pool2d): ...


class MaxPool3d(_MaxPool, of=F.max_pool3d): ...


class AvgPool1d(_AvgPool, of=F.avg_pool1d): ...


class AvgPool2d(_AvgPool, of=F.avg_pool2d): ...


class AvgPool3d(_AvgPool, of=F.avg_pool3d): ...


class MaxUnpool1d(_MaxUnpool, of=F.max_unpool1d): ...


class MaxUnpool2d(_MaxUnpool, of=F.max_unpool2d): ...


class MaxUnpool3d(_MaxUnpool, of=F.max_unpool3d): ...


class LPPool1d(_LPPool, of=F.lp_pool1d): ...


class LPPool2d(_LPPool, of=F.lp_pool2d): ...


class LPPool3d(_LPPool, of=F.lp_pool3d): ...


class AdaptiveAvgPool1d(_AdaptivePool, of=F.adaptive_avg_pool1d): ...


class AdaptiveAvgPool2d(_AdaptivePool, of=F.adaptive_avg_pool2d): ...


class AdaptiveAvgPool3d(_AdaptivePool, of=F.adaptive_avg_pool3d): ...


class AdaptiveMaxPool1d(_AdaptiveMaxPool, of=F.adaptive_max_pool1d): ...


class AdaptiveMaxPool2d(_AdaptiveMaxPool, of=F.adaptive_max_pool2d): ...


class AdaptiveMaxPool3d(_AdaptiveMaxPool, of=F.adaptive_max_pool3d): ...


class Upsample(Functional, of=F.interpolate):
    size: Any = None
    scale_factor: Any = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None


class UpsamplingNearest2d(Upsample):
    """`Upsample` by the nearest pixel."""

    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """Bilinear `Upsample`, with the corners aligned."""

    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor, "bilinear", True)
