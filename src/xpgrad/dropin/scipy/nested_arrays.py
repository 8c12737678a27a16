"""Finding and replacing the arrays in nested containers and in SciPy's objects."""

import copy
import functools
import random
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from xpgrad.core.user_code import package_of
from xpgrad.dropin.shadows import shadow_or_self
from xpgrad.tensors.tensor import Tensor

MAX_DEPTH = 5
_RANDOM = (np.random.Generator, np.random.RandomState, random.Random)


def _map_arrays(function: Callable[[Any], Any], x: Any, depth: int = MAX_DEPTH) -> Any:
    """Copy nested containers and SciPy's objects, and apply `function` to the numbers in them."""
    inner = functools.partial(_map_arrays, function, depth=depth - 1)
    if isinstance(x, Tensor | np.ndarray | np.inexact | float | complex):
        return function(shadow_or_self(x))
    if isinstance(x, _RANDOM):
        return copy.deepcopy(x)  # extra runs must not use up the user's draws
    if not depth:
        return x
    if type(x) is dict:
        return {key: inner(item) for key, item in x.items()}
    if isinstance(x, list | tuple):
        kind: Any = type(x)
        new = tuple.__new__(kind, map(inner, x)) if isinstance(x, tuple) else kind(map(inner, x))
    elif _is_scipy_object(x):
        new = object.__new__(type(x))
    else:
        return x
    for name, item in getattr(x, "__dict__", {}).items():
        vars(new)[name] = inner(item)
    state = None if isinstance(x, list | tuple) else object.__getstate__(x)
    for name, item in state[1].items() if type(state) is tuple else ():  # its __slots__
        object.__setattr__(new, name, inner(item))
    return new


def _is_scipy_object(x: object) -> bool:
    """Whether `x` is made by its attributes alone. A distribution such as `stats.norm` is left
    out: it has generated methods that are bound to it, and it holds none of the user's numbers."""
    kind = type(x)
    is_python = (
        hasattr(x, "__dict__") and not isinstance(x, type) and not hasattr(kind, "_parse_args")
    )
    makers = (vars(base).get("__new__") for base in kind.__mro__[:-1])
    is_compiled = BuiltinFunctionType in map(type, makers)
    return is_python and package_of(kind) in ("scipy", "xpgrad") and not is_compiled


def arrays_in(tree: Any) -> list[Any]:
    found: list[Any] = []
    _map_arrays(lambda x: found.append(x) or x, tree)  # type: ignore[func-returns-value]
    return found


def with_arrays(tree: Any, arrays: list[Any]) -> Any:
    remaining = iter(arrays)
    return _map_arrays(lambda _: next(remaining), tree)
