"""Fast special functions, from SciPy or its counterpart in CuPy, where that is installed."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any


def kernel_from(module: str) -> Callable[..., Any]:
    """A kernel that calls a function of `module` by name. It imports the module on first use."""

    def kernel(name: str, *arrays: Any) -> Any:
        function = getattr(_optional(module), name, None)
        return NotImplemented if function is None else function(*arrays)

    return kernel


@cache
def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None
