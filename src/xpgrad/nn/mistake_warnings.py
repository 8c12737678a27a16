"""Warnings of common mistakes that would leave some of a model's weights untrained, or slow."""

from __future__ import annotations

import dataclasses
import itertools
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from xpgrad.core import dtypes
from xpgrad.nn.hooks import Hooked
from xpgrad.nn.parameter import Parameter
from xpgrad.tensors.tensor import Tensor

if TYPE_CHECKING:
    from xpgrad.nn.module import Module

PLAIN = int, float, str, bool, type(None)
MAX_SEARCHED = 1000  # items of one attribute, so that a growing log does not slow parameters()

_reported: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def warn_of_mixed_dtypes(root: Module, named: list[tuple[str, Tensor]]) -> None:
    """Warn of float64 parameters beside float32 ones, once for each."""
    wide = {name: p for name, p in named if p.dtype == dtypes.float64 and id(p) not in _reported}
    if wide and any(p.dtype == dtypes.float32 for _, p in named):
        _reported.update({id(p): p for p in wide.values()})
        warnings.warn(
            f"{type(root).__name__} mixes float32 parameters with float64 ones, such as "
            f"{next(iter(wide))}, which slows it. Call xg.set_default_dtype(xg.float32) before "
            "making it, or convert it with .float() or .double().",
            stacklevel=4,
        )


def warn_of_hidden_parts(root: Module, stacklevel: int) -> None:
    modules = list(root.modules())
    known = {id(x) for module in modules for x in (module, *vars(module).values())}
    for module in modules:
        for name, value in vars(module).items():
            items = itertools.islice(_nested_items(value), MAX_SEARCHED)
            if any(isinstance(x, Hooked | Parameter) and id(x) not in known for x in items):
                warnings.warn(
                    f"{type(module).__name__}.{name} is a plain {type(value).__name__}, so the "
                    "layers or parameters in it are not trained, moved or saved. "
                    "Use an nn.ModuleList, ModuleDict, ParameterList or ParameterDict.",
                    stacklevel=stacklevel,
                )


def _nested_items(container: object, depth: int = 3) -> Iterator[object]:
    for item in _items(container) if depth else ():
        yield item
        if type(item) not in PLAIN:
            yield from _nested_items(item, depth - 1)


def _items(container: Any) -> Iterable[Any]:
    if isinstance(container, list | tuple | set | frozenset | deque):
        return container
    if isinstance(container, dict):
        return container.values()
    is_record = isinstance(container, SimpleNamespace) or dataclasses.is_dataclass(type(container))
    if is_record and not isinstance(container, Hooked):
        return getattr(container, "__dict__", {}).values()
    return ()


def warn_if_computed(module: Module, name: str, value: Tensor) -> None:
    """Warn of `self.w = 0.1 * Parameter(...)` in a constructor. `Module.__setattr__` calls this."""
    caller, owner = sys._getframe(2), type(module).__name__
    if (
        caller.f_code.co_name == "__init__"
        and caller.f_locals.get("self") is module
        and not value.is_leaf
        and not value._view
    ):
        warnings.warn(
            f"{owner}.{name} was computed from a parameter, so it is not trained or saved. "
            "Put nn.Parameter(...) around the whole expression, or compute it in forward().",
            stacklevel=3,
        )
