"""Warnings of slips that would leave a model's weights untrained, unsaved or unfrozen."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from xpgrad.nn.hooks import Hooked
from xpgrad.nn.parameter import Parameter

if TYPE_CHECKING:
    from xpgrad.nn.module import Module

PLAIN = int, float, str, bool, type(None)


def warn_of_hidden_parts(root: Module, stacklevel: int) -> None:
    modules = list(root.modules())
    known = {id(x) for module in modules for x in (module, *vars(module).values())}
    for module in modules:
        for name, value in vars(module).items():
            if any(id(part) not in known for part in _parts_in(value)):
                warnings.warn(
                    f"{type(module).__name__}.{name} is a plain {type(value).__name__}, so the "
                    "layers or parameters in it are not trained, moved or saved. "
                    "Use an nn.ModuleList, ModuleDict, ParameterList or ParameterDict.",
                    stacklevel=stacklevel,
                )


def _parts_in(container: Any, depth: int = 3) -> Iterator[Hooked | Parameter]:
    for item in _items(container) if depth else ():
        if isinstance(item, Hooked | Parameter):
            yield item
        elif type(item) not in PLAIN:
            yield from _parts_in(item, depth - 1)


def _items(container: Any) -> Iterable[Any]:
    if isinstance(container, list | tuple | set | frozenset | deque):
        return container
    if isinstance(container, dict):
        return container.values()
    is_record = isinstance(container, SimpleNamespace) or dataclasses.is_dataclass(type(container))
    if is_record and not isinstance(container, Hooked):
        return getattr(container, "__dict__", {}).values()
    return ()


def warn_of_idle_assignment(module: Module, name: str, value: Any) -> None:
    """For `Module.__setattr__`. A module's methods may keep a flag, and `forward` a result."""
    caller, owner = sys._getframe(2), type(module).__name__
    if name == "requires_grad":
        if caller.f_locals.get("self") is not module:
            warnings.warn(
                f"Setting {owner}.requires_grad changes no parameter. "
                f"Call .requires_grad_({value}).",
                stacklevel=3,
            )
    elif (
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
