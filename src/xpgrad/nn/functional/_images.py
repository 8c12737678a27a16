"""Convolution and pooling."""

import math
from typing import Any

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Shape, Value
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_shape
from xpgrad.nn.functional._operands import floating, like, shaped
from xpgrad.ops import windows
from xpgrad.ops.creation import count_up
from xpgrad.ops.indexing import narrow, reshape
from xpgrad.ops.linear import concat
from xpgrad.ops.reductions import mean
from xpgrad.ops.windows import Window
from xpgrad.tensors import elementwise as fn
from xpgrad.tensors.creation import arange
from xpgrad.tensors.tensor import Tensor, wrap

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def pair(setting: Any, name: str, least: int = 1) -> Shape:
    """One integer for each spatial axis."""
    values = as_shape(setting)
    if len(values) not in (1, 2) or min(values) < least:
        raise ValueError(f"{name} must be one or two integers of {least} or more, not {setting}.")
    return values * (2 // len(values))


def make_window(size: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    window = Window(
        pair(size, "kernel_size"), pair(stride, "stride"), (), pair(dilation, "dilation")
    )
    if isinstance(padding, str):
        if padding not in ("same", "valid") or (padding == "same" and max(window.stride) > 1):
            raise ValueError(f'padding={padding!r}: use "valid", numbers, or "same" with stride 1.')
        spans = window.extent() if padding == "same" else (1, 1)
        return window._replace(padding=tuple(((n - 1) // 2, n // 2) for n in spans))
    return window._replace(padding=tuple((n, n) for n in pair(padding, "padding", 0)))


def _as_batch(x: Value, name: str) -> Value:
    if x.ndim not in (3, 4):
        raise ShapeError(
            f"{name} needs (batch, channels, height, width), or one image without the batch, "
            f"but got shape {tuple(x.shape)}."
        )
    return x if x.ndim == 4 else reshape(x, (1, *x.shape))


def _batched_like(out: Value, x: Value) -> Tensor:
    return wrap(out if x.ndim == 4 else reshape(out, out.shape[1:]))


def _check_fit(x: Value, window: Window, name: str) -> None:
    if min(window.positions(x.shape[2:])) < 1 or 0 in x.shape[2:]:
        raise ShapeError(
            f"The window of {name} spans {window.extent()}, which does not fit an image of "
            f"{tuple(x.shape[2:])} with padding {window.padding}."
        )


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters of shape (outputs, inputs / groups, height, width) over images."""
    return convolve(input, weight, bias, stride, padding, dilation, groups, "zeros")


def convolve(
    input: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    padding_mode: str,
) -> Tensor:
    w = floating(weight, allow_complex=True)
    x = like(input, w)
    images = _as_batch(x, "conv2d")
    if w.ndim != 4 or groups < 1 or w.shape[0] % groups:
        raise ShapeError(f"conv2d cannot use a weight of shape {w.shape} with groups={groups}.")
    channels = w.shape[1] * groups
    if images.shape[1] != channels:
        hint = " Move the channels with xg.moveaxis(x, -1, -3)." if x.shape[-1] == channels else ""
        raise ShapeError(
            f"conv2d with a weight of shape {tuple(w.shape)} needs {channels} channels before "
            f"height and width, but got shape {tuple(x.shape)}.{hint}"
        )
    window = make_window(w.shape[2:], stride, padding, dilation)
    _check_fit(images, window, "conv2d")
    if padding_mode != "zeros":
        images = _extend(wrap(images), window, padding_mode)._read()
        window = window._replace(padding=((0, 0), (0, 0)))
    b = shaped(bias, w, (w.shape[0],), "The bias of conv2d")
    return _batched_like(windows.convolution(images, w, b, window=window, groups=groups), x)


def _extend(images: Tensor, window: Window, mode: str) -> Tensor:
    """Pad images with their own pixels."""
    for axis, (before, after) in enumerate(window.padding, 2):
        length = images.shape[axis]
        if max(before, after) > {"reflect": length - 1, "circular": length}.get(mode, math.inf):
            raise ShapeError(f"{mode} padding of {max(before, after)} exceeds a side of {length}.")
        places = arange(-before, length + after, device=images.device)
        if mode == "reflect":
            places = length - 1 - abs(length - 1 - abs(places))
        places = places % length if mode == "circular" else fn.clip(places, 0, length - 1)
        images = images.take(places, axis)
    return images


def max_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window. Its gradient goes to the first place that holds it."""
    x = floating(input)
    images = _as_batch(x, "max_pool2d")
    window = make_window(kernel_size, kernel_size if stride is None else stride, padding, dilation)
    if any(2 * max(pad) > size for pad, size in zip(window.padding, window.size, strict=True)):
        raise ValueError(f"padding={padding} is more than half of kernel_size={kernel_size}.")
    if ceil_mode:
        window = _rounded_up(window, images.shape[2:])
    _check_fit(images, window, "max_pool2d")
    out = _batched_like(windows.max_pool(images, window=window), x)
    if not return_indices:
        return out
    places = count_up(length=math.prod(images.shape[2:]), device=device_of(x))
    places = reshape(places, (1, 1, *images.shape[2:]))
    return out, _batched_like(windows.at_first_maximum(places, images, window), x)


def _rounded_up(window: Window, image: Shape) -> Window:
    """Pad the far side for one more, partial window, if that starts inside the image."""
    padding = []
    for axis, count in enumerate(window.positions(image)):
        (before, after), step = window.padding[axis], window.stride[axis]
        overhang = count * step + window.extent()[axis] - (before + image[axis] + after)
        extends = overhang < step and count * step < before + image[axis]
        padding.append((before, after + overhang * extends))
    return window._replace(padding=tuple(padding))


def adaptive_avg_pool2d(input: Any, output_size: Any) -> Tensor:
    """Average over a grid of cells of this size. A side of None stays as it is."""
    x = floating(input)
    out = _as_batch(x, "adaptive_avg_pool2d")
    sides = output_size if isinstance(output_size, tuple | list) else [output_size] * 2
    sides = pair([out.shape[i - 2] if n is None else n for i, n in enumerate(sides)], "output_size")
    if 0 in out.shape[2:]:
        raise ShapeError(f"adaptive_avg_pool2d cannot average the empty images of {x.shape}.")
    if sides == (1, 1):
        return _batched_like(mean(out, (2, 3)), x)
    for axis, count in enumerate(sides, 2):
        length = out.shape[axis]
        if length % count == 0:
            before, after = out.shape[:axis], out.shape[axis + 1 :]
            split = reshape(out, (*before, count, length // count, *after))
            out = reshape(mean(split, (axis + 1,)), (*before, count, *after))
            continue
        cells = (slice(i * length // count, -(-(i + 1) * length // count)) for i in range(count))
        out = concat([mean(narrow(out, axis, cell), (axis,)) for cell in cells], axis)
    return _batched_like(out, x)
