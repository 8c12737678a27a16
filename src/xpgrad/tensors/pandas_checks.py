"""Raises where a tensor would compute something other than pandas does.

A Series or a DataFrame that is combined with a traced value becomes a tensor, which has no labels.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from xpgrad.autodiff.reverse import Node, ReverseBox
from xpgrad.core.boxes import is_number
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.core.user_code import package_of
from xpgrad.ops.indexing import Read, Write
from xpgrad.ops.pointwise import Pointwise
from xpgrad.tensors.numpy_bridge import NumpyCall, numpy_call

if TYPE_CHECKING:
    from xpgrad.tensors.tensor import Tensor

_REDUCTIONS = ("all", "any", "cumprod", "cumsum", "max", "mean", "min", "prod", "std", "sum", "var")


class UnlikePandasError(GradientError, TypeError):
    """The derivative would be that of another computation than pandas does."""


def check_pandas_operand(data: Any) -> None:
    """Before a pandas operand loses its labels, check that they and its NaNs do not matter."""
    if not hasattr(data, "iloc") or (call := numpy_call.get()) is None:
        return
    if np.any(np.asarray(data.isna())):
        raise _unlike_pandas("pandas would skip the missing values, and tensors do not")
    for old, new in zip(call.labels.get(data.shape, ()), data.axes, strict=False):
        if not old.equals(new) and old.isin(new).any():
            raise _unlike_pandas("pandas would align these by label, and tensors go by position")
    call.note(data)


def check_reduction(x: Tensor, name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Raise for a method with other defaults in pandas, if `x` may come from pandas."""
    call = numpy_call.get()
    if call is None or name not in _REDUCTIONS or not _may_come_from_pandas(x, call):
        return
    if package_of(sys._getframe(2)) in ("numpy", "scipy", "xpgrad"):  # the method's caller
        return
    if name in ("std", "var") and "ddof" not in keywords:
        raise _unlike_pandas(f".{name}() has ddof=1 in pandas and 0 in NumPy. Pass ddof=")
    if x.ndim == 2 and not args and "axis" not in keywords:
        raise _unlike_pandas(f".{name}() has axis=0 in pandas and None in NumPy. Pass axis=")
    if len(axes := _labels_of(x)) == 2 and (args or [keywords["axis"]])[0] in (0, -2):
        call.labels[axes[1].shape] = [axes[1]]  # the result is labelled by the columns


def _labels_of(x: Any) -> list[Any]:
    """The axes of the pandas object that `x` may represent."""
    call = numpy_call.get()
    if call is None or not call.labels or isinstance(x, np.ndarray) or id(x) in call.converted:
        return []
    return call.labels[x.shape] if _may_come_from_pandas(x, call) else []


def may_be_labelled(result: Any, operands: Iterable[Any]) -> bool:
    """Whether `result` might be a pandas object if these operands were not traced.

    Lifted code then keeps it a tensor, even as a constant mask, since no check sees an ndarray.
    """
    call = numpy_call.get()
    if call is None or not call.labels or getattr(result, "shape", None) not in call.labels:
        return False
    return any(
        id(x) not in call.converted and _may_come_from_pandas(x, call)
        if hasattr(x, "_cell")  # a tensor
        else hasattr(x, "iloc")
        for x in operands
    )


def _may_come_from_pandas(x: Tensor, call: NumpyCall) -> bool:
    """Whether `x` has a pandas operand's shape, and its graph may have read such an operand.

    The graph does not say where a constant came from, so any constant array counts. The indices of
    a read do not, nor the value of a write, since the result has the labels of the array itself.
    """
    if not call.labels:  # hashing a shape would fix its symbolic lengths
        return False
    if x.shape not in call.labels or type(value := x._borrow()) is not ReverseBox:
        return x.shape in call.labels
    waiting, seen = [value.node], set[Node]()
    while waiting:
        parents = (node := waiting.pop()).parents or []
        parents = parents[:1] if isinstance(node.op, Write) else parents
        if node.shape and node.order < call.first_order and node not in seen:
            seen.add(node)
            is_scaling = isinstance(node.op, Pointwise) and any(map(is_number, node.saved or ()))
            is_harmless = isinstance(node.op, Read | Write) or (is_scaling and len(parents) == 2)
            if not parents or (None in parents and not is_harmless):
                return True
            waiting += (parent for parent in parents if parent and parent not in call.unlabelled)
    call.unlabelled |= seen
    return False


def without_labels(x: Tensor) -> Tensor:
    """The result of `np.asarray(x)`, which is indexed by position."""
    if _labels_of(x) and (call := numpy_call.get()):
        x = x[...]
        call.converted[id(x)] = x
    return x


def check_key(x: Any, key: object) -> None:
    """Raise if pandas would take `key` for labels, and so pick other elements than a tensor."""
    if (axes := _labels_of(x)) and key is ...:
        raise _unlike_pandas("pandas keeps the labels in [...], and tensors lose them")
    if not axes or not isinstance(key, int | np.integer | list | np.ndarray):
        return
    keys = np.ravel(key)
    if keys.dtype.kind not in "iu" or not keys.size or not np.isin(keys, axes[-1]).all():
        return
    if len(axes) == 2 or not axes[0].is_unique or (axes[0].get_indexer(keys) != keys).any():
        raise _unlike_pandas(f"pandas takes [{key}] for a label, and tensors for a position")


def check_membership(x: Tensor) -> None:
    if _labels_of(x):
        raise _unlike_pandas("`in` searches the labels in pandas, and the values in a tensor")


def check_iteration(x: Tensor) -> None:
    if len(axes := _labels_of(x)) == 2 and axes[1].dtype.kind in "iuf":
        raise _unlike_pandas("a loop gets the labels of a DataFrame, and the rows of a tensor")


def _unlike_pandas(difference: str) -> Exception:
    message = (
        f"A Series or a DataFrame that meets a traced value becomes a tensor. But {difference}. "
        "To compute as NumPy does, call .to_numpy() on it first."
    )
    return sticky(UnlikePandasError(message))
