"""Picking elements by position or by condition, diagonals, and functions applied to parts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_axis, as_shape
from xpgrad.dropin.numpy.joining import with_axis
from xpgrad.dropin.numpy.operands import (
    array_of,
    into_out,
    is_known_true,
    mask_of,
    operand,
    read_only_view,
)
from xpgrad.dropin.numpy.registry import implements
from xpgrad.tensors.functions import elementwise, selection
from xpgrad.tensors.functions.creation import arange, asarray, result_type, zeros, zeros_like
from xpgrad.tensors.functions.manipulation import (
    along,
    broadcast_arrays,
    broadcast_to,
    expand_dims,
    moveaxis,
    stack,
)
from xpgrad.tensors.tensor import Tensor


def positions(indices: ArrayLike, length: int, mode: str) -> Tensor:
    """Wrap or clip indices as `mode` says. For "raise", the later indexing checks the range."""
    indices = array_of(indices)
    if indices.dtype.kind not in "biu" and indices.size:
        raise TypeError(f"Indices must be integers, not {indices.dtype}.")
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f'mode must be "raise", "wrap" or "clip", not {mode!r}.')
    indices = indices.astype(np.int64)
    if mode == "raise" or not length:
        return indices
    return indices % length if mode == "wrap" else indices.clip(0, length - 1)


@implements(np.take)
def take(
    a: ArrayLike, indices: ArrayLike, axis: int | None = None, out: Any = None, mode: str = "raise"
) -> Any:
    x, axis = with_axis(a, axis)
    return into_out(along(x, axis, positions(indices, x.shape[axis], mode)), out)


@implements(np.take_along_axis)
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Tensor:
    return selection.take_along_axis(array_of(arr), array_of(indices), axis)


@implements(np.repeat)
def repeat(a: ArrayLike, repeats: ArrayLike, axis: int | None = None) -> Tensor:
    x = array_of(a)
    if not isinstance(repeats, int):
        repeats = (
            int(repeats) if isinstance(repeats, np.integer) else positions(repeats, 0, "raise")
        )
    return selection.repeat(x, repeats, axis if x.ndim else None)


@implements(np.nonzero)
def nonzero(a: ArrayLike) -> tuple[Tensor, ...]:
    return selection.nonzero(array_of(a))


@implements(np.where)
def where(condition: ArrayLike, /, *branches: Any) -> Any:
    if len(branches) not in (0, 2):
        raise ValueError("np.where takes a condition alone, or with both x and y.")
    if not branches:
        return nonzero(condition)
    return array_of(elementwise.where(mask_of(condition), *map(operand, branches)))


@implements(np.compress)
def compress(condition: ArrayLike, a: ArrayLike, axis: int | None = None, out: Any = None) -> Any:
    mask = array_of(condition)
    if mask.ndim != 1:
        raise ShapeError(f"compress needs a vector as its condition, not shape {mask.shape}.")
    return take(a, nonzero(mask)[0], axis, out)


implements(np.ndarray.compress)(
    lambda x, condition, *rest, **kw: compress(condition, x, *rest, **kw)
)


@implements(np.extract)
def extract(condition: ArrayLike, arr: ArrayLike) -> Tensor:
    return compress(array_of(condition).reshape(-1), arr)


@implements(np.choose)
def choose(a: ArrayLike, choices: Any, out: Any = None, mode: str = "raise") -> Any:
    options = [operand(x) for x in choices]
    dtype, which = result_type(*options), positions(a, len(options), mode)
    if is_known_true(((which < 0) | (which >= len(options))).any()):
        raise ValueError(f"np.choose has {len(options)} choices, and an index is out of range.")
    which = elementwise.where(which < 0, len(options), which)  # out of range, so indexing raises
    which, *options = broadcast_arrays(which, *(asarray(x, dtype) for x in options))
    return into_out(take_along_axis(stack(options), which[None], 0)[0], out)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError(f"np.select got {len(condlist)} conditions for {len(choicelist)} choices.")
    choices = [operand(x) for x in choicelist]
    result = asarray(operand(default), result_type(*choices, operand(default)))
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = where(condition, choice, result)
    return result


@implements(np.piecewise)
def piecewise(x: ArrayLike, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Tensor:
    x, masks = array_of(x), mask_of(condlist)
    masks = masks[None] if masks.ndim <= x.ndim else masks
    if len(funclist) == len(masks) + 1:
        masks = stack([*masks, ~masks.any(0)])
    if len(funclist) != len(masks):
        raise ValueError(f"np.piecewise got {len(masks)} conditions for {len(funclist)} functions.")
    result = zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            result[mask] = piece
        elif (part := x[mask]).size:
            result[mask] = piece(part, *args, **kw)
    return result


@implements(np.apply_along_axis)
def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: ArrayLike, *args: Any, **kwargs: Any
) -> Tensor:
    x = array_of(arr)
    axis = as_axis(axis, x.ndim)
    lines = moveaxis(x, axis, -1)
    outer = lines.shape[:-1]
    results = [
        array_of(func1d(lines[(*i, ...)], *args, **kwargs)).copy() for i in np.ndindex(outer)
    ]
    if not results:
        raise ShapeError(f"apply_along_axis finds no line along axis {axis} of shape {x.shape}.")
    first = results[0]
    whole = stack([broadcast_to(result.astype(first.dtype), first.shape) for result in results])
    own_axes = range(len(outer), len(outer) + first.ndim)
    return moveaxis(
        whole.reshape(outer + first.shape), own_axes, range(axis, axis + first.ndim)
    ).copy()


@implements(np.apply_over_axes)
def apply_over_axes(func: Callable[..., Any], a: ArrayLike, axes: Any) -> Tensor:
    x = array_of(a)
    for axis in (as_axis(one, x.ndim) for one in as_shape(axes)):
        result = array_of(func(x, axis))
        if x.ndim - result.ndim not in (0, 1):
            raise ShapeError(f"The function turned shape {x.shape} into {result.shape}.")
        x = result if result.ndim == x.ndim else expand_dims(result, axis)
    return x


def _diagonal_key(rows: int, columns: int, offset: int, x: Tensor) -> tuple[Tensor, Tensor]:
    row, column = max(-offset, 0), max(offset, 0)
    steps = arange(min(rows - row, columns - column), device=x.device)
    return steps + row, steps + column


@implements(np.diagonal)
def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    x = moveaxis(array_of(a), (axis1, axis2), (-2, -1))
    key = (..., *_diagonal_key(x.shape[-2], x.shape[-1], int(offset), x))
    return read_only_view(x, "diagonal", lambda matrices: matrices[key])


@implements(np.trace)
def trace(
    a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None,
    out: Any = None,
) -> Any:  # fmt: skip
    return into_out(diagonal(a, offset, axis1, axis2).sum(-1, dtype=dtype), out, "unsafe")


@implements(np.diag)
def diag(v: ArrayLike, k: int = 0) -> Tensor:
    x, k = array_of(v), int(k)
    if x.ndim not in (1, 2):
        raise ShapeError(f"np.diag needs a vector or a matrix, not shape {x.shape}.")
    if x.ndim == 2:
        return diagonal(x, k)
    size = len(x) + abs(k)
    matrix = zeros((size, size), x.dtype)
    matrix.reshape(-1)[k if k >= 0 else -k * size :: size + 1][: len(x)] = x
    return matrix


@implements(np.diagflat)
def diagflat(v: ArrayLike, k: int = 0) -> Tensor:
    return diag(array_of(v).reshape(-1), k)


def _as_matrix(m: ArrayLike) -> Tensor:
    x = array_of(m)
    return broadcast_to(x, x.shape * 2) if x.ndim == 1 else x


implements(np.tril)(lambda m, k=0: selection.tril(_as_matrix(m), k))
implements(np.triu)(lambda m, k=0: selection.triu(_as_matrix(m), k))
