"""Padding and rearranging. These keep the dtype of their input."""

from collections.abc import Sequence
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import ArrayLike, Value
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_shape
from xpgrad.core.symbols import symbols_in
from xpgrad.nn.functional.operands import as_indices
from xpgrad.ops import linear
from xpgrad.ops.conv_pool import pad_from_edges
from xpgrad.ops.creation import count_up
from xpgrad.ops.indexing import identity, narrow, permute_dims, reshape
from xpgrad.ops.pointwise import cast, equal
from xpgrad.ops.searching import check_range
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap

__all__ = ["channel_shuffle", "one_hot", "pad", "pixel_shuffle", "pixel_unshuffle"]

Widths = Sequence[tuple[int, int]]


def pad(input: ArrayLike, pad: Any, mode: str = "constant", value: float | None = None) -> Tensor:
    """Add borders: (left, right) for the last axis, then (top, bottom) for the one before, ...

    A negative width crops. The other modes are "reflect", "replicate" and "circular".

    >>> pad([1, 2, 3], (2, 1), "reflect")
    Tensor([3, 2, 1, 2, 3, 2])
    """
    x, amounts = as_tensor(input)._share(), as_shape(pad)
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        raise ShapeError(f"pad needs two widths for each padded axis of {x.shape}, not {amounts}.")
    if mode != "constant" and value:
        raise ValueError(f'value={value} needs mode="constant", not {mode!r}.')
    widths = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    borders = [(max(before, 0), max(after, 0)) for before, after in widths]
    if mode == "constant":
        fill = as_tensor(value or 0).item()
        return wrap(identity(linear.pad(_cropped(x, widths), borders, fill)))
    if mode == "circular":
        return wrap(identity(extended(_cropped(x, widths), borders, mode)))
    return wrap(identity(_cropped(extended(x, borders, mode), widths)))


def _cropped(x: Value, widths: Widths) -> Value:
    for axis, (before, after) in enumerate(widths, x.ndim - len(widths)):
        start, stop = max(-before, 0), x.shape[axis] + min(after, 0)
        if start > stop:
            raise ShapeError(f"Padding of {before, after} crops more than {x.shape[axis]} away.")
        x = narrow(x, axis, slice(start, stop)) if min(before, after) < 0 else x
    return x


def extended(x: Value, widths: Widths, mode: str) -> Value:
    """`pad_from_edges`, with its arguments checked."""
    if mode not in ("reflect", "replicate", "circular"):
        raise ValueError(f'Pad by "constant", "reflect", "replicate" or "circular", not {mode!r}.')
    for length, widest in zip(x.shape[x.ndim - len(widths) :], map(max, widths), strict=True):
        limit = {"reflect": length - 1, "circular": length}.get(mode, widest)
        if widest and (not length or widest > limit):
            raise ShapeError(f"{mode} padding of {widest} exceeds a side of {length}.")
    # The fused kernel takes float32, and needs a table for each length.
    is_fused = dtypes.dtype_of(x) == dtypes.float32 and not symbols_in((x.shape, widths))
    op: Any = pad_from_edges if is_fused else pad_from_edges.formula
    return op(x, widths=tuple(widths), mode=mode)


def _regrouped(x: Value, split: tuple[int, ...], order: tuple[int, ...]) -> Value:
    """Split the last three axes into more, and permute the new axes by `order`."""
    lead = x.ndim - 3
    parts = reshape(x, (*x.shape[:lead], *split))
    return permute_dims(parts, (*range(lead), *(lead + axis for axis in order)))


def pixel_shuffle(input: ArrayLike, upscale_factor: int) -> Tensor:
    """(..., C r^2, H, W) as (..., C, H r, W r): the channels of a pixel become a square."""
    x, r = as_tensor(input)._share(), upscale_factor
    if x.ndim < 3 or r < 1 or x.shape[-3] % r**2:
        raise ShapeError(f"pixel_shuffle by {r} needs (..., C * {r**2}, H, W), not {x.shape}.")
    *lead, channels, height, width = x.shape
    out = _regrouped(x, (channels // r**2, r, r, height, width), (0, 3, 1, 4, 2))
    return wrap(reshape(out, (*lead, channels // r**2, height * r, width * r)))


def pixel_unshuffle(input: ArrayLike, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    x, r = as_tensor(input)._share(), downscale_factor
    if x.ndim < 3 or r < 1 or x.shape[-2] % r or x.shape[-1] % r:
        raise ShapeError(f"pixel_unshuffle by {r} needs (..., C, H * {r}, W * {r}), not {x.shape}.")
    *lead, channels, height, width = x.shape
    out = _regrouped(x, (channels, height // r, r, width // r, r), (0, 2, 4, 1, 3))
    return wrap(reshape(out, (*lead, channels * r**2, height // r, width // r)))


def channel_shuffle(input: ArrayLike, groups: int) -> Tensor:
    """Interleave the groups of channels."""
    x = as_tensor(input)._share()
    if x.ndim < 3 or groups < 1 or x.shape[1] % groups:
        raise ShapeError(f"channel_shuffle needs (batch, C * {groups}, ...), not {x.shape}.")
    split = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return wrap(reshape(permute_dims(split, (0, 2, 1, *range(3, split.ndim))), x.shape))


def one_hot(input: ArrayLike, num_classes: int = -1) -> Tensor:
    """For each label, an int64 row with a 1 at that index. -1 classes means max(label) + 1."""
    given = as_tensor(input)
    labels = as_indices(given, given._borrow(), "The labels of one_hot")
    if num_classes == -1:
        if 0 in labels.shape:
            raise ValueError("one_hot cannot count the classes of no labels: pass num_classes.")
        num_classes = max(int(wrap(labels).max()), 0) + 1
    if num_classes < 1:
        raise ValueError(f"num_classes must be positive or -1, not {num_classes}.")
    labels = check_range(labels, size=int(num_classes), what="The label")
    classes = count_up(length=int(num_classes), device=device_of(labels))
    return wrap(cast(equal(reshape(labels, (*labels.shape, 1)), classes), dtypes.int64))
