"""The layers that take the place of linear layers, embeddings and convolutions."""

import math
from functools import lru_cache

from xpgrad import nn
from xpgrad.core.boxes import ArrayLike, Shape, Value
from xpgrad.core.dtypes import DType, bool_, dtype_of, float32, int32, uint8, uint16
from xpgrad.core.errors import ShapeError
from xpgrad.nn import functional as F
from xpgrad.nn.functional.convolution import check_images
from xpgrad.nn.functional.dense import wrong_features
from xpgrad.nn.functional.operands import as_indices, cast_checked, cast_like
from xpgrad.nn.functional.shapes import extended
from xpgrad.nn.functional.window_arguments import batched_like, check_fit, make_window
from xpgrad.ops.pointwise import cast
from xpgrad.ops.quantized import STRIP, dequantize, quantized_convolution, quantized_linear
from xpgrad.ops.searching import check_range
from xpgrad.quantization.rounding import Packed, fake_quantize
from xpgrad.tensors.functions.creation import ones, zeros
from xpgrad.tensors.functions.manipulation import moveaxis
from xpgrad.tensors.tensor import Tensor, wrap
from xpgrad.tensors.writes import frozen

Layout = tuple[Shape, DType]


class QuantizedLayer(nn.Module):
    """A frozen weight of `shape` (outputs, inputs), in the buffers `codes` and `scales`."""

    _optional_state = ("weight_shape",)

    def __init__(self, layer: nn.Module, packed: Packed) -> None:
        weight, self.bits, self.training = layer.weight, packed.bits, layer.training
        self.shape = weight.shape[0], math.prod(weight.shape[1:])
        self.register_buffer("codes", packed.codes)
        self.register_buffer("scales", packed.scales)
        # Padded codes fit layers of nearby sizes too. This empty array lets loading check sizes.
        self.register_buffer("weight_shape", zeros((*weight.shape, 0), uint8, device=weight.device))
        # The codes are integers, so this scalar follows `to()` and gives the dtype of the results.
        self.register_buffer("like", zeros((), weight.dtype, device=weight.device), False)
        self._stored()

    @property
    def weight(self) -> Tensor:
        """The dequantized weight, read-only and made anew each time, for code that reads it."""
        return frozen(self._rows(None))

    def _rows(self, indices: Value) -> Tensor:
        rows = dequantize(*self._stored(), indices, bits=self.bits, shape=self.shape)
        return wrap(cast(rows, self.like.dtype))

    def _stored(self) -> tuple[Value, Value]:
        """The codes and scales. The kernels rely on their shapes, and a file may have set them."""
        codes, scales = self.codes._share(), None if self.scales is None else self.scales._share()
        found = [x if x is None else (tuple(x.shape), dtype_of(x)) for x in (codes, scales)]
        if not _is_valid(self.bits, self.shape, *found):
            raise ShapeError(
                f"Codes and scales of {found} are not a weight of {self.shape} in {self.bits} bits."
            )
        return codes, scales

    def extra_repr(self) -> str:
        return f"{self.shape}, bits={self.bits}"


@lru_cache(1024)
def _is_valid(bits: int, shape: Shape, codes: Layout, scales: Layout | None) -> bool:
    strips, steps = -(-shape[0] // STRIP), -(-shape[1] * bits // 32)
    if bits == 16:
        return codes == ((strips, steps, STRIP, 2), uint16)
    scales_shape: Shape = strips, STRIP
    if bits == 4:  # each group has an even number of steps, and only the last group has padding
        if scales is None or len(scales[0]) != 3 or len(codes[0]) != 4 or not scales[0][1]:
            return False
        per_group = max(codes[0][1] // scales[0][1] // 2 * 2, 2)
        groups = -(-steps // per_group)
        steps, scales_shape = groups * per_group, (strips, groups, STRIP)
    return (codes, scales) == (((strips, steps, STRIP, 4), uint8), (scales_shape, uint16))


class QuantizedLinear(QuantizedLayer):
    """y = x W^T + b for a quantized W. Gradients reach x and b."""

    def __init__(self, layer: nn.Module, packed: Packed) -> None:
        super().__init__(layer, packed)
        self.out_features, self.in_features = self.shape
        self.bias = layer.bias

    def forward(self, input: ArrayLike) -> Tensor:
        like, (outputs, inputs) = self.like._share(), self.shape
        x = cast_like(input, like)
        if x.shape[-1:] != (inputs,):
            raise wrong_features(tuple(x.shape), outputs, inputs)
        bias = cast_checked(self.bias, x, (outputs,), "The bias of linear")
        return wrap(quantized_linear(x, *self._stored(), bias, bits=self.bits, outputs=outputs))


class QuantizedEmbedding(QuantizedLayer):
    """A table of quantized vectors. Only the rows that are looked up are dequantized."""

    def __init__(self, layer: nn.Module, packed: Packed) -> None:
        super().__init__(layer, packed)
        self.num_embeddings, self.embedding_dim = self.shape
        self.padding_idx = layer.padding_idx

    def forward(self, input: ArrayLike) -> Tensor:
        indices = as_indices(input, self.codes._share(), "Embedding indices")
        return self._rows(check_range(indices, size=self.shape[0], what="The embedding index"))


class QuantizedConv(QuantizedLayer):
    """A convolution whose weight and input are int8. `grid` is the input's scale and zero point."""

    _accumulators = ("grid",)

    def __init__(
        self, layer: nn.Module, packed: Packed, grid: Tensor, sums: Tensor, bias: Tensor
    ) -> None:
        super().__init__(layer, packed)
        self.in_channels, self.out_channels = layer.in_channels, layer.out_channels
        settings = layer.kernel_size, layer.stride, layer.padding, layer.dilation
        self.kernel_size, self.stride, self.padding, self.dilation = settings
        self.window, self.padding_mode = (
            make_window(len(self.stride), *settings),
            layer.padding_mode,
        )
        self.register_buffer("grid", grid)
        self.register_buffer("sums", sums)
        self.bias = nn.Parameter(bias, requires_grad=False)

    @property
    def weight(self) -> Tensor:
        return moveaxis(super().weight.reshape(self.shape[0], *self.kernel_size, -1), -1, 1)

    def forward(self, input: ArrayLike) -> Tensor:
        like, window, dims = self.like._share(), self.window, len(self.stride)
        x, name = cast_like(input, like), f"conv{dims}d"
        images = check_images(x, (self.shape[0], self.in_channels, *window.size), dims, 1, name)
        check_fit(images.shape[2:], window, name)
        if self.padding_mode != "zeros":
            images = extended(images, window.padding, self.padding_mode)
            window = window._replace(padding=((0, 0),) * dims)
        images = cast(images, float32)
        grid = cast_checked(self.grid, images, (2,), "grid")
        bias = cast_checked(self.bias, images, self.shape[:1], f"The bias of {name}")
        if (self.sums.shape, self.sums.dtype) != ((len(self.codes) * STRIP,), int32):
            raise ShapeError(f"sums needs an int32 for each row of codes, not {self.sums.shape}.")
        weight = *self._stored(), self.sums._share()
        out = quantized_convolution(images, grid, *weight, bias, window=window)
        return batched_like(cast(out, dtype_of(x)), x)


class FoldedBatchNorm(nn.Identity):
    """A batch norm that is now part of the convolution before it. Its buffer says so in a file."""

    def __init__(self, layer: nn.Module) -> None:
        self.training = layer.training
        self.register_buffer("folded", ones((), bool_, device=layer.running_mean.device))


class FakeQuantizedLinear(nn.Linear):
    """A trainable linear layer that computes with its rounded weight."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.linear(input, fake_quantize(self.weight, self.bits, self.group_size), self.bias)


class FakeQuantizedEmbedding(nn.Embedding):
    """A trainable embedding that returns rounded rows."""

    def forward(self, input: ArrayLike) -> Tensor:
        rows = super().forward(input)
        if not rows.size:
            return rows
        return fake_quantize(rows.reshape(-1, rows.shape[-1]), self.bits).reshape(rows.shape)
