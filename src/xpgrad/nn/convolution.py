"""Convolution layers, in 1, 2 or 3 dimensions."""

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.devices import DeviceLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.shapes import Sizes, as_shape
from xpgrad.nn import default_init
from xpgrad.nn.functional.convolution import conv, conv_transpose
from xpgrad.nn.functional.window_arguments import as_batch, make_window, per_axis
from xpgrad.nn.module import Module
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = [
    "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d",
]  # fmt: skip


class _ConvBase(Module):
    _dims: int
    _padding_modes: tuple[str, ...] = ("zeros", "reflect", "replicate", "circular")
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DTypeLike = None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide {in_channels} and {out_channels}.")
        if padding_mode not in self._padding_modes:
            raise ValueError(f"padding_mode must be in {self._padding_modes}: {padding_mode!r}.")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        window = make_window(self._dims, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.dilation = window.size, window.stride, window.dilation
        self.padding = padding if isinstance(padding, str) else tuple(n for n, _ in window.padding)
        self.padding_mode, self.output_padding = padding_mode, (0,) * self._dims
        first, second = (out_channels, in_channels)[:: -1 if self.transposed else 1]
        self.weight = default_init.blank((first, second // groups, *window.size), device, dtype)
        self.bias = default_init.blank((out_channels,), device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        default_init.reset_affine(self.weight, self.bias)

    def extra_repr(self) -> str:
        usual = {"dilation": (1,) * self._dims, "output_padding": (0,) * self._dims}
        usual |= {"groups": 1, "padding_mode": "zeros"}  # type: ignore[dict-item]
        names = [name for name, value in usual.items() if getattr(self, name) != value]
        settings = [
            f"{n}={getattr(self, n)!r}" for n in ("kernel_size", "stride", "padding", *names)
        ]
        channels = f"{self.in_channels}, {self.out_channels}"
        return ", ".join([channels, *settings, f"bias={self.bias is not None}"])


class _Conv(_ConvBase):
    """Learned filters that slide over input of shape (batch, channels, *sides)."""

    def forward(self, input: ArrayLike) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: ArrayLike, weight: ArrayLike, bias: ArrayLike) -> Tensor:
        """As in PyTorch, a subclass can call this with a weight that it has computed."""
        options = self.stride, self.padding, self.dilation, self.groups
        return conv(self._dims, input, weight, bias, *options, padding_mode=self.padding_mode)


class _ConvTranspose(_ConvBase):
    """The transpose of a convolution: each input pixel adds a scaled filter to the output."""

    _padding_modes = ("zeros",)
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DTypeLike = None,
    ) -> None:
        window = kernel_size, stride, per_axis(padding, self._dims, "padding", 0), dilation
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype
        )
        self.output_padding = per_axis(output_padding, self._dims, "output_padding", 0)

    def forward(self, input: ArrayLike, output_size: Sizes | None = None) -> Tensor:
        extra = self.output_padding
        if output_size is not None:
            input = as_tensor(input, self.weight.device)
            extra = self._padding_for(input, output_size)
        options = self.stride, self.padding, extra, self.groups, self.dilation
        return conv_transpose(self._dims, input, self.weight, self.bias, *options)

    def _padding_for(self, x: Tensor, output_size: Sizes) -> tuple[int, ...]:
        dims = self._dims
        window = make_window(dims, self.kernel_size, self.stride, self.padding, self.dilation)
        least = window.least_image(as_batch(x._borrow(), dims, type(self).__name__).shape[2:])
        wanted = per_axis(as_shape(output_size)[-dims:], dims, "output_size")
        extra = tuple(n - low for n, low in zip(wanted, least, strict=True))
        if not all(0 <= n < step for n, step in zip(extra, self.stride, strict=True)):
            raise ValueError(
                f"output_size={wanted} must be from {least} to less than a stride of "
                f"{self.stride} more, for input of shape {x.shape}."
            )
        return extra


class Conv1d(_Conv):
    __doc__, _dims = _Conv.__doc__, 1


class Conv2d(_Conv):
    __doc__, _dims = _Conv.__doc__, 2


class Conv3d(_Conv):
    __doc__, _dims = _Conv.__doc__, 3


class ConvTranspose1d(_ConvTranspose):
    __doc__, _dims = _ConvTranspose.__doc__, 1


class ConvTranspose2d(_ConvTranspose):
    __doc__, _dims = _ConvTranspose.__doc__, 2


class ConvTranspose3d(_ConvTranspose):
    __doc__, _dims = _ConvTranspose.__doc__, 3
