"""A function that is given arrays is recorded on tensors, but must return what it would have."""

from typing import Any

import numpy as np

from xpgrad.core.boxes import innermost, is_number
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors.tensor import Tensor


def kinds_of(result: Any) -> Any:
    """The result's types, as lists for its containers."""
    if isinstance(result, tuple | list | dict):
        return list(map(kinds_of, result.values() if isinstance(result, dict) else result))
    return type(result)


def with_kinds(result: Any, kinds: Any) -> Any:
    """The result with arrays and numbers in place of tensors. One type stands for all parts."""
    if isinstance(result, Tensor):
        if isinstance(kinds, list) or issubclass(kinds, Tensor):
            return result
        array = innermost(result._peek())
        if kinds in (bool, int, float, complex) or issubclass(kinds, np.generic):
            return kinds(result.item())
        return np.array(array) if isinstance(array, np.generic) else duplicate(array)
    if not isinstance(result, tuple | list | dict):
        return result
    items = dict(result.items() if isinstance(result, dict) else enumerate(result))
    is_listed = isinstance(kinds, list) and len(kinds) == len(items)
    for place, (key, item) in enumerate(items.items()):
        if not is_number(item):
            items[key] = with_kinds(item, kinds[place] if is_listed else kinds)
    if isinstance(result, tuple):
        return tuple.__new__(type(result), items.values())
    for key, item in items.items():
        if result[key] is not item:
            result[key] = item
    return result
