"""What convolution and pooling share, in 1, 2 or 3 dimensions: their settings and their input."""

from collections.abc import Callable
from functools import partial
from typing import Any

from xpgrad.core.boxes import Shape, Value
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import Sizes, as_shape
from xpgrad.ops.conv_pool import Window
from xpgrad.ops.indexing import reshape
from xpgrad.tensors.tensor import Tensor, wrap

SIDES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def for_each_dimension(function: Callable[..., Any], name: str = "") -> list[Callable[..., Any]]:
    """`name1d`, `name2d` and `name3d`, from a function whose first argument is the dimensions."""
    versions: list[Any] = [partial(function, dims) for dims in SIDES]
    for dims, version in zip(SIDES, versions, strict=True):
        version.__name__ = f"{name or function.__name__}{dims}d"
        version.__doc__ = function.__doc__
    return versions


def per_axis(setting: Any, dims: int, name: str, least: int = 1) -> Shape:
    """One integer for each spatial axis."""
    try:
        values = as_shape(setting)
    except TypeError:
        raise TypeError(f"{name} must be one or {dims} integers, not {setting!r}.") from None
    if len(values) not in (1, dims) or min(values) < least:
        raise ValueError(f"{name} must be one or {dims} integers of {least} or more: {setting}.")
    return values * (dims // len(values))


def make_window(dims: int, size: Any, stride: Sizes, padding: Sizes, dilation: Sizes) -> Window:
    size, stride = per_axis(size, dims, "kernel_size"), per_axis(stride, dims, "stride")
    window = Window(size, stride, (), per_axis(dilation, dims, "dilation"))
    if isinstance(padding, str):
        if padding not in ("same", "valid") or (padding == "same" and max(stride) > 1):
            raise ValueError(f'padding={padding!r}: use "valid", numbers, or "same" with stride 1.')
        spans = window.extent() if padding == "same" else (1,) * dims
        return window._replace(padding=tuple(((n - 1) // 2, n // 2) for n in spans))
    return window._replace(padding=tuple((n, n) for n in per_axis(padding, dims, "padding", 0)))


def as_batch(x: Value, dims: int, name: str) -> Value:
    if x.ndim - dims not in (1, 2):
        raise ShapeError(
            f"{name} needs (batch, channels, {SIDES[dims]}), or one example without the batch, "
            f"but got shape {tuple(x.shape)}."
        )
    return x if x.ndim == dims + 2 else reshape(x, (1, *x.shape))


def batched_like(out: Value, x: Value) -> Tensor:
    return wrap(out if x.ndim == out.ndim else reshape(out, out.shape[1:]))


def check_fit(image: Shape, window: Window, name: str) -> None:
    if min(window.positions(image)) < 1 or 0 in image:
        raise ShapeError(
            f"The window of {name} spans {window.extent()}, which does not fit an input of "
            f"{tuple(image)} with padding {window.padding}."
        )
