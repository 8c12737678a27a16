"""Functions and methods that write into their first argument."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.errors import ShapeError
from xpgrad.dropin.numpy.joining import with_axis
from xpgrad.dropin.numpy.operands import array_of, check_cast, for_plain_array, mask_of, operand
from xpgrad.dropin.numpy.registry import implements
from xpgrad.dropin.numpy.selection import positions
from xpgrad.dropin.numpy.shapes import resize
from xpgrad.dropin.numpy.sorting import partition, sort
from xpgrad.tensors.functions import elementwise
from xpgrad.tensors.functions.creation import arange, asarray, result_type
from xpgrad.tensors.functions.manipulation import broadcast_to
from xpgrad.tensors.tensor import Tensor

Function = Callable[..., None]


def writes(original: Any) -> Callable[[Function], Function]:
    """Register a function that writes in place. If the target is a plain array, NumPy writes."""

    def register(function: Function) -> Function:
        name = function.__code__.co_varnames[0]

        @implements(original)
        @wraps(function)
        def write(*args: Any, **kwargs: Any) -> None:
            target = args[0] if args else kwargs.get(name)
            if isinstance(target, Tensor):
                function(*args, **kwargs)
            else:
                original(*for_plain_array(target, args), **for_plain_array(target, kwargs))

        return function

    return register


@writes(np.copyto)
def copyto(
    dst: Tensor, src: ArrayLike, casting: str = "same_kind", where: ArrayLike = True
) -> None:
    source = operand(src)
    check_cast(
        source.dtype if isinstance(source, Tensor) else result_type(dst, source), dst.dtype, casting
    )
    source = asarray(source, dst.dtype)
    dst[...] = source if where is True else elementwise.where(mask_of(where), source, dst)


@writes(np.put)
def put(a: Tensor, ind: Any, v: ArrayLike, mode: str = "raise") -> None:
    a.flat[positions(ind, a.size, mode)] = v


def _flat_mask(x: Tensor, mask: ArrayLike) -> Tensor:
    mask = mask_of(mask)
    if mask.size != x.size:
        raise ShapeError(f"A mask of shape {mask.shape} does not fit shape {x.shape}.")
    return mask.reshape(-1)


@writes(np.place)
def place(arr: Tensor, mask: ArrayLike, vals: ArrayLike) -> None:
    mask, values = _flat_mask(arr, mask), array_of(vals)
    if not values.size and mask.any():
        raise ValueError("np.place has no values to put in.")
    arr.flat[mask] = values


@writes(np.putmask)
def putmask(a: Tensor, /, mask: ArrayLike, values: ArrayLike) -> None:
    mask, values = _flat_mask(a, mask).reshape(a.shape), array_of(values)
    if values.size:
        copyto(a, resize(values, a.shape), "unsafe", mask)


@writes(np.fill_diagonal)
def fill_diagonal(a: Tensor, val: ArrayLike, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ShapeError(f"fill_diagonal needs a matrix or a cube, not shape {a.shape}.")
    step = sum(a.shape[1] ** power for power in range(a.ndim))
    a.flat[: None if wrap else a.shape[1] ** a.ndim : step] = val


@writes(np.put_along_axis)
def put_along_axis(arr: Tensor, indices: ArrayLike, values: ArrayLike, axis: int | None) -> None:
    (x, along), indices = with_axis(arr, axis), positions(indices, 0, "raise")
    if indices.ndim != x.ndim:
        raise ShapeError(f"Indices of shape {indices.shape} need as many axes as {x.shape} has.")
    if axis is None:
        arr.flat[indices] = broadcast_to(array_of(values), indices.shape)
        return
    key = [arange(n).reshape(n, *[1] * (x.ndim - i - 1)) for i, n in enumerate(x.shape)]
    key[along] = indices
    arr[tuple(key)] = operand(values)


@writes(np.ndarray.sort)
def sort_in_place(a: Tensor, axis: int = -1, *args: Any, **options: Any) -> None:
    a[...] = sort(a, int(axis), *args, **options)


@writes(np.ndarray.partition)
def partition_in_place(
    a: Tensor, kth: ArrayLike, axis: int = -1, *args: Any, **options: Any
) -> None:
    a[...] = partition(a, kth, int(axis), *args, **options)
