"""The table from NumPy's functions and ufuncs to their implementations on tensors."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
UNSUPPORTED: dict[Any, str] = {}


def implements(*originals: Any) -> Callable[[Function], Function]:
    """Register an implementation. Its parameters must have the same names as NumPy's."""

    def register(function: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(originals, function))
        return function

    return register


def refuses(reason: str, *originals: Any) -> None:
    UNSUPPORTED.update(dict.fromkeys(originals, reason))


def name_of(original: Any) -> str:
    """The public name of a NumPy function, such as np.linalg.solve or np.add.reduce."""
    owner = getattr(original, "__self__", None)
    if isinstance(owner, np.ufunc):
        return name_of(owner) + f".{original.__name__}".removesuffix(".__call__")
    name = getattr(original, "__name__", type(original).__name__)
    if getattr(np, name, None) is original:
        return f"np.{name}"
    module = getattr(original, "__module__", None)
    return f"{module}.{name}".replace("numpy", "np", 1) if module else name
