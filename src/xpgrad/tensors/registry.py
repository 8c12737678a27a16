"""What `Tensor` needs from the packages above it. Those are registered here, never imported."""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, Protocol

import numpy as np


class NumpyDispatch(Protocol):
    """NumPy's functions, methods and ufuncs on tensors: see `dropin/numpy/protocols.py`."""

    def apply_function(self, func: Any, args: Any, kwargs: Any, like: Any = None) -> Any: ...
    def apply_method(self, name: str, args: Any, kwargs: Any) -> Any: ...
    def apply_ufunc(self, ufunc: np.ufunc, method: str, inputs: Any, options: Any) -> Any: ...


NEWEST_LIFTED_PYTHON = (3, 15)  # lifting rewrites bytecode, which changes with each Python

functions = SimpleNamespace()  # the array functions that Tensor's methods forward to
UFUNCS: dict[np.ufunc, Callable[..., Any]] = {}  # the array function for each common NumPy ufunc

# Set by `xpgrad/lazy_links.py`, so that the packages behind them load on first use.
dropin: Callable[[], NumpyDispatch]
lifted: Callable[[Callable[..., Any]], Callable[..., Any]]  # see `dropin/lift/entry.py`
with_labels: Callable[[Any, Any], Any]  # a tensor in place of a DataArray: see `dropin/wrappers`
native_loop: Callable[[Any], Any]  # see `compiler/loops/entry.py`
standalone_loop: Callable[[Any], Any]  # see `compiler/loops/standalone.py`
distributed: Callable[[], ModuleType]  # `xg.distributed`, for `nn.SyncBatchNorm`
render_html: Callable[[Any], str | None]  # how a notebook shows a tensor or a module


def register_functions(module: ModuleType) -> None:
    """Add the functions that a module of `tensors/functions` defines."""
    for name, function in vars(module).items():
        if name in module.__all__ or getattr(function, "__module__", None) == module.__name__:
            setattr(functions, name, function)
