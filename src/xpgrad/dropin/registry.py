"""What stands in for each of NumPy's functions and ufuncs when it is given a tensor."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
REFUSALS: dict[Any, str] = {}


def implements(*originals: Any) -> Callable[[Function], Function]:
    """Register a function that takes the originals' arguments, under their names."""

    def register(function: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(originals, function))
        return function

    return register


def refuses(reason: str, *originals: Any) -> None:
    REFUSALS.update(dict.fromkeys(originals, reason))
