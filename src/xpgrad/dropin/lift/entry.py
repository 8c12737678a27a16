"""Into lifted code and out again."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.boxes import innermost
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import adviser, reraise_sticky, sticky
from xpgrad.dropin.lift.inlining import HOOKS, lifted_line
from xpgrad.dropin.shadows import SHADOWS, is_marked, lifted_call, release, shadow_or_self
from xpgrad.tensors.pytorch_hints import written_for_numpy
from xpgrad.tensors.tensor import Tensor


def _advice() -> str:
    return (
        f"At {lifted_line() or 'the lifted call'}, the value goes into compiled code, or into "
        "other code that xg.lift cannot follow. Give that call its derivative with xg.custom_vjp, "
        "or pass it xg.stop_gradient(value) if a constant is what you want."
    )


def lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if lifted_call.get() is not None:
            return _handed_back(HOOKS["callee"](function)(*args, **kwargs))
        owner, failed = object(), True
        tokens: tuple[Any, ...] = (
            lifted_call.set(owner),
            adviser.set(_advice),
            written_for_numpy.set(True),
        )
        try:
            with reraise_sticky():
                result = call(*args, **kwargs)
            failed = False
            return result
        finally:
            for token in tokens:
                token.var.reset(token)
            release(owner, failed)

    return call


def _handed_back(result: Any, depth: int = 0) -> Any:
    """The result with shadows in place of their arrays, for a caller that has no hooks."""
    if isinstance(result, np.ndarray | np.inexact | float | Tensor):
        _check_unmarked(result := shadow_or_self(result))
        return result
    if not SHADOWS or depth > 64 or not isinstance(result, tuple | list | dict):
        return result
    items = dict(result.items() if isinstance(result, dict) else enumerate(result))
    handed = {key: _handed_back(item, depth + 1) for key, item in items.items()}
    if all(handed[key] is item for key, item in items.items()):
        return result
    if isinstance(result, tuple):
        return getattr(type(result), "_make", tuple)(handed.values())
    result = copy.copy(result)
    for key, item in handed.items():
        result[key] = item
    return result


def _check_unmarked(result: Any) -> None:
    numbers = innermost(result._borrow()) if isinstance(result, Tensor) else np.asarray(result)
    is_float = isinstance(numbers, np.ndarray | np.generic) and numbers.dtype.kind in "fc"
    if is_float and np.isnan(numbers).any() and is_marked(np.atleast_1d(numbers)).any():
        message = (
            "Code that xg.lift cannot follow has read a plain array that was given traced values, "
            "and the result depends on it. Give that call its derivative with xg.custom_vjp."
        )
        raise sticky(GradientError(message))
