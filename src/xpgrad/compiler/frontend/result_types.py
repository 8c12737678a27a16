"""Turns recorded tensors back into the arrays and scalars that the plain function returns."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from xpgrad.core.boxes import innermost, is_number
from xpgrad.core.devices import host
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors.numpy_bridge import represented_type
from xpgrad.tensors.tensor import Tensor

LIKE_NUMPY: Any = (
    object()
)  # in place of result_types that are not known: arrays, and scalars from sums


def result_types_of(result: Any) -> Any:
    """The result's types, as lists for its containers."""
    if _is_record(result):
        result = vars(result)
    if isinstance(result, tuple | list | dict):
        return list(map(result_types_of, result.values() if isinstance(result, dict) else result))
    return type(result)


def with_result_types(result: Any, result_types: Any) -> Any:
    """The result with arrays and numbers in place of tensors. One type stands for all parts."""
    if isinstance(result, Tensor):
        if result_types is LIKE_NUMPY:
            result_types = represented_type(result) if result.device == host() else np.ndarray
        if isinstance(result_types, list) or issubclass(result_types, Tensor):
            return result
        array = innermost(result._borrow())
        if result_types in (bool, int, float, complex) or issubclass(result_types, np.generic):
            return result_types(result.item())
        return np.array(array) if isinstance(array, np.generic) else duplicate(array)
    if not isinstance(result, tuple | list | dict):
        if _is_record(result):
            with_result_types(vars(result), result_types)
        return result
    items = dict(result.items() if isinstance(result, dict) else enumerate(result))
    is_listed = isinstance(result_types, list) and len(result_types) == len(items)
    for place, (key, item) in enumerate(items.items()):
        if not is_number(item):
            items[key] = with_result_types(item, result_types[place] if is_listed else result_types)
    if isinstance(result, tuple):
        return tuple.__new__(type(result), items.values())
    for key, item in items.items():
        if result[key] is not item:
            result[key] = item
    return result


def _is_record(x: Any) -> bool:
    is_dataclass = hasattr(type(x), "__dataclass_fields__") and not isinstance(x, dict)
    return type(x) is SimpleNamespace or (is_dataclass and hasattr(x, "__dict__"))
