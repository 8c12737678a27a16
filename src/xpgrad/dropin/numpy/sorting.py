"""Sorting, searching and sets. The indices are constants, and gradients flow by gathering."""

from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.dropin.numpy.joining import concatenate, with_axis
from xpgrad.dropin.numpy.operands import array_of, concrete, on_device_of
from xpgrad.dropin.numpy.registry import implements
from xpgrad.tensors.functions import selection, sets
from xpgrad.tensors.functions.creation import result_type
from xpgrad.tensors.functions.manipulation import along
from xpgrad.tensors.functions.selection import take_along_axis
from xpgrad.tensors.tensor import Tensor


@implements(np.argsort)
def argsort(
    a: ArrayLike, axis: int | None = -1, kind: Any = None, order: Any = None, *,
    stable: bool | None = None, descending: bool | None = None,
) -> Tensor:  # fmt: skip
    """A stable sort, which is valid for every `kind`. NaN comes last in either direction."""
    np.argsort(np.empty(0), kind=kind, order=order, stable=stable)  # to validate the options
    x = array_of(a).detach()
    if descending:
        x = -x if x.dtype.kind in "fc" else ~x  # unlike -x, ~x cannot overflow
    return selection.argsort(x, axis if x.ndim else None)


@implements(np.sort)
def sort(
    a: ArrayLike, axis: int | None = -1, kind: Any = None, order: Any = None, *,
    stable: bool | None = None, descending: bool | None = None,
) -> Tensor:  # fmt: skip
    x, axis = with_axis(a, axis)
    places = argsort(x, axis, kind, order, stable=stable, descending=descending)
    return take_along_axis(x, places, axis)


def top_k(
    a: ArrayLike, k: int, /, *, axis: int | None = -1, mode: str = "largest", sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """The result is always sorted. Of equal values, the first is taken."""
    x, axis = with_axis(a, axis)
    if mode not in ("largest", "smallest") or not 0 <= k <= x.shape[axis]:
        raise ValueError(
            f'np.top_k takes k from 0 to {x.shape[axis]} and the mode "largest" or "smallest", '
            f"not {k} and {mode!r}."
        )
    places = +along(argsort(x, axis, descending=mode == "largest"), axis, slice(k))
    return take_along_axis(x, places, axis), places


if hasattr(np, "top_k"):  # from NumPy 2.6
    implements(np.top_k)(top_k)


@implements(np.sort_complex)
def sort_complex(a: ArrayLike) -> Tensor:
    x = sort(a)
    return x.astype(np.sort_complex(np.empty(0, x.dtype)).dtype)


@implements(np.partition)
def partition(
    a: ArrayLike, kth: ArrayLike, axis: int | None = -1, kind: Any = None, order: Any = None,
    descending: bool | None = None,
) -> Tensor:  # fmt: skip
    """The CPU gives NumPy's order. Other devices sort fully, which is a valid partition."""
    (x, axis), kth = with_axis(a, axis), concrete(kth, "np.partition")
    values = x.detach()._share()
    options = {"kind": kind, "order": order, "descending": descending}
    options = {name: option for name, option in options.items() if option is not None}
    if not isinstance(values, np.ndarray):
        np.partition(np.empty(x.shape[axis], bool), kth, **options)  # to validate the options
        return sort(x, axis, descending=descending)
    arranged = np.partition(values, kth, axis, **options)
    return take_along_axis(sort(x, axis), argsort(argsort(arranged, axis), axis), axis)


@implements(np.searchsorted)
def searchsorted(
    a: ArrayLike, v: ArrayLike, side: str = "left", sorter: ArrayLike = None
) -> Tensor:
    return selection.searchsorted(array_of(a), array_of(v), side, sorter)


@implements(np.unique)
def unique(
    ar: ArrayLike, return_index: bool = False, return_inverse: bool = False,
    return_counts: bool = False, axis: int | None = None, *, equal_nan: bool = True,
    sorted: bool = True,
) -> Any:  # fmt: skip
    """The gradient of a value goes to its first occurrence."""
    values = concrete(array_of(ar), "np.unique")
    _, first, *rest = np.unique(
        values, True, return_inverse, return_counts, axis, equal_nan=equal_nan
    )  # type: ignore[call-overload]
    x, axis = with_axis(ar, axis)
    extras = [on_device_of(extra, x) for extra in [first] * bool(return_index) + rest]
    return (along(x, axis, first), *extras) if extras else along(x, axis, first)


for _name in ("unique_all", "unique_counts", "unique_inverse", "unique_values"):
    implements(getattr(np, _name))(getattr(sets, _name))


@implements(np.isin)
def isin(
    element: ArrayLike, test_elements: ArrayLike, assume_unique: bool = False, invert: bool = False,
    *, kind: str | None = None,
) -> Tensor:  # fmt: skip
    return sets.isin(array_of(element), array_of(test_elements), invert=invert)


if hasattr(np, "in1d"):  # before NumPy 2.4
    implements(np.in1d)(lambda ar1, *args, **options: isin(ar1, *args, **options).flatten())


def _distinct(ar: ArrayLike, assume_unique: bool) -> Tensor:
    return array_of(ar).flatten() if assume_unique else unique(ar)


@implements(np.union1d)
def union1d(ar1: ArrayLike, ar2: ArrayLike) -> Tensor:
    return unique(concatenate((ar1, ar2), None))


@implements(np.intersect1d)
def intersect1d(
    ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    a, b = array_of(ar1), array_of(ar2)
    first, second = concrete((a, b), "np.intersect1d")
    _, in_a, in_b = np.intersect1d(first, second, assume_unique, True)
    common = a.reshape(-1)[in_a].astype(result_type(a, b))
    return (common, on_device_of(in_a, a), on_device_of(in_b, a)) if return_indices else common


@implements(np.setdiff1d)
def setdiff1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Tensor:
    x = _distinct(ar1, assume_unique)
    return x[isin(x, ar2, invert=True)]


@implements(np.setxor1d)
def setxor1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Tensor:
    return sort(concatenate([setdiff1d(*pair, assume_unique) for pair in ((ar1, ar2), (ar2, ar1))]))
