"""Convolution, its transpose, and `unfold` and `fold`, which work on image patches."""

import math

from xpgrad.core.boxes import ArrayLike, Shape, Value
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import Sizes
from xpgrad.nn.functional.operands import as_float, cast_checked, cast_like, narrowed, widened
from xpgrad.nn.functional.shapes import extended
from xpgrad.nn.functional.window_arguments import (
    SIDES,
    as_batch,
    batched_like,
    check_fit,
    for_each_dimension,
    make_window,
    per_axis,
)
from xpgrad.ops import conv_pool
from xpgrad.ops.indexing import reshape
from xpgrad.ops.linear import pad
from xpgrad.tensors.tensor import Tensor, wrap

__all__ = [
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "fold", "unfold",
]  # fmt: skip


def check_images(
    x: Value, shape: Shape, dims: int, groups: int, name: str, is_transposed: bool = False
) -> Value:
    """Check the input against the weight's shape, and give it a batch axis if it has none."""
    images = as_batch(x, dims, name)
    if len(shape) != dims + 2 or groups < 1 or shape[0] % groups:
        raise ShapeError(f"{name} cannot use a weight of shape {shape} with groups={groups}.")
    channels = shape[0] if is_transposed else shape[1] * groups
    if images.shape[1] != channels:
        hint = f" Move the channels with xg.moveaxis(x, -1, {-1 - dims})."
        raise ShapeError(
            f"{name} with a weight of shape {tuple(shape)} needs {channels} channels before "
            f"{SIDES[dims]}, but got shape {tuple(x.shape)}.{hint * (x.shape[-1] == channels)}"
        )
    return images


def conv(
    dims: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
) -> Tensor:
    """Slide filters of shape (outputs, inputs / groups, *kernel_size) over the input."""
    name, w = f"conv{dims}d", as_float(weight, allow_complex=True)
    x = cast_like(input, w)
    images = check_images(x, w.shape, dims, groups, name)
    window = make_window(dims, w.shape[2:], stride, padding, dilation)
    check_fit(images.shape[2:], window, name)
    if padding_mode != "zeros":
        images = extended(images, window.padding, padding_mode)
        window = window._replace(padding=((0, 0),) * dims)
    b = cast_checked(bias, w, (w.shape[0],), f"The bias of {name}")
    return batched_like(conv_pool.convolution(images, w, b, window=window, groups=int(groups)), x)


def conv_transpose(
    dims: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of a convolution. The weight is (inputs, outputs / groups, *kernel_size).

    A strided convolution maps several sizes to one. `output_padding` chooses which to restore.
    """
    name, w = f"conv_transpose{dims}d", as_float(weight, allow_complex=True)
    x = cast_like(input, w)
    images = check_images(x, w.shape, dims, groups, name, True)
    window = make_window(dims, w.shape[2:], stride, per_axis(padding, dims, "padding", 0), dilation)
    extra = per_axis(output_padding, dims, "output_padding", 0)
    if any(
        n >= max(*steps) for n, *steps in zip(extra, window.stride, window.dilation, strict=True)
    ):
        raise ValueError(f"output_padding={output_padding} must be below the stride or dilation.")
    size = tuple(map(sum, zip(window.least_image(images.shape[2:]), extra, strict=True)))
    if any(n < 1 for n in (*size, *images.shape[2:])):
        raise ShapeError(f"With padding={padding}, {name} leaves nothing of shape {x.shape}.")
    images = pad(images, [(0, n // step) for n, step in zip(extra, window.stride, strict=True)], 0)
    b = cast_checked(bias, w, (w.shape[1] * groups,), f"The bias of {name}")
    out = conv_pool.transposed_convolution(
        images, w, b, window=window, groups=int(groups), size=size
    )
    return batched_like(out, x)


conv1d, conv2d, conv3d = for_each_dimension(conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = for_each_dimension(conv_transpose)


def unfold(
    input: ArrayLike, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """The patches of images as columns: (batch, channels * taps, positions)."""
    x, window = as_float(input, True), make_window(2, kernel_size, stride, padding, dilation)
    images = as_batch(x, 2, "unfold")
    check_fit(images.shape[2:], window, "unfold")
    images, half = widened(images, always_returns=True)  # the gradient sums over the patches
    patches = conv_pool.unfold(images, window, 0)
    shape = (*x.shape[:-3], math.prod(patches.shape[1:3]), math.prod(patches.shape[3:]))
    return narrowed(wrap(reshape(patches, shape)), half)


def fold(
    input: ArrayLike,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """Put the columns of `unfold` back into images, adding where they overlap."""
    x, window = as_float(input, True), make_window(2, kernel_size, stride, padding, dilation)
    size, taps = per_axis(output_size, 2, "output_size"), math.prod(window.size)
    check_fit(size, window, "fold")
    positions = window.positions(size)
    if x.ndim not in (2, 3) or x.shape[-2] % taps or x.shape[-1] != math.prod(positions):
        raise ShapeError(
            f"For images of {size}, fold needs (batch, channels * {taps}, "
            f"{math.prod(positions)}), but got shape {tuple(x.shape)}."
        )
    channels = x.shape[-2] // taps
    x, half = widened(x, always_returns=True)
    patches = reshape(x, (math.prod(x.shape[:-2]), channels, taps, *positions))
    images = reshape(conv_pool.fold(patches, window, size), (*x.shape[:-2], channels, *size))
    return narrowed(wrap(images), half)
