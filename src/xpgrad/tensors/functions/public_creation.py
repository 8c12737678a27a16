"""The functions that make tensors, as users get them: they follow `xg.set_default_dtype`.

xpgrad itself calls the originals, so NumPy code under a transform keeps NumPy's dtypes.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from xpgrad.core import default_dtype
from xpgrad.core.dtypes import PYTHON_NUMBERS
from xpgrad.core.symbols import SymInt
from xpgrad.tensors.functions import creation

Function = TypeVar("Function", bound=Callable[..., Any])


def with_default_dtype(function: Function, *data: str, module: str = "xpgrad") -> Function:
    """Fill in `dtype`, unless the arguments named in `data` hold arrays or only integers."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def create(*args: Any, **keywords: Any) -> Any:
        if default_dtype.chosen is None:
            return function(*args, **keywords)
        call = signature.bind(*args, **keywords)
        found = _types([call.arguments[name] for name in data if name in call.arguments])
        is_whole = found and found <= {bool, int, SymInt} and function is not creation.linspace
        if call.arguments.get("dtype") is None and found <= PYTHON_NUMBERS and not is_whole:
            call.arguments["dtype"] = default_dtype.tensor_dtype("c" if complex in found else "f")
        return function(*call.args, **call.kwargs)

    create.__module__ = module  # where pickle looks for it
    return cast(Function, create)


def _types(items: list[Any] | tuple[Any, ...]) -> set[type]:
    """The types of the items in nested lists."""
    found = set(map(type, items))
    if found.isdisjoint((list, tuple)):
        return found
    return (found - {list, tuple}).union(*(_types(x) for x in items if type(x) in (list, tuple)))


zeros, ones = with_default_dtype(creation.zeros), with_default_dtype(creation.ones)
empty, eye = with_default_dtype(creation.empty), with_default_dtype(creation.eye)
full = with_default_dtype(creation.full, "fill_value")
tensor = with_default_dtype(creation.tensor, "data")
asarray = with_default_dtype(creation.asarray, "obj")
arange = with_default_dtype(creation.arange, "start", "stop", "step")
linspace = with_default_dtype(creation.linspace, "start", "stop")
