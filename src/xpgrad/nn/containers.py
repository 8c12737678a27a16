"""Modules that hold other modules, or parameters, in order or by name."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from xpgrad.nn.module import Module
from xpgrad.nn.parameter import Parameter
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.tensor import Tensor

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Container(Module):
    """The items are attributes, as all parts of a module are."""

    _holds: Any = Module

    def _entries(self) -> list[tuple[str, Any]]:
        """A numbered None keeps its place."""
        items, kind = vars(self).items(), self._holds
        return [(k, x) for k, x in items if isinstance(x, kind) or (x is None and k.isdigit())]

    def __len__(self) -> int:
        return len(self._entries())

    def _put(self, name: str, item: Any) -> None:
        is_bare = is_array(item) or (isinstance(item, Tensor) and not isinstance(item, Parameter))
        if self._holds is Parameter and is_bare:
            item = Parameter(item)
        self._register(name, item, self._holds)

    def extra_repr(self) -> str:
        return "\n".join(f"({name}): {p.dtype} {p.shape}" for name, p in self._own_parameters())


class _Ordered(_Container):
    def __iter__(self) -> Iterator[Any]:
        return (item for _, item in self._entries())

    def __setitem__(self, index: int, item: Any) -> None:
        self._put(self._entries()[index][0], item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def __iadd__(self, items: Iterable[Any]) -> Self:
        return self.extend(items)

    def __add__(self, items: Iterable[Any]) -> Self:
        return type(self)().extend(self).extend(items)

    def append(self, module: Any) -> Self:
        return self.extend([module])

    def extend(self, modules: Iterable[Any]) -> Self:
        number = len(self)
        for item in list(modules):
            while str(number) in vars(self):  # a slice keeps the numbers that it had
                number += 1
            self._put(str(number), item)
        return self

    def insert(self, index: int, module: Any) -> Self:
        items = list(self.append(module))
        items.insert(index if index >= 0 else index - 1, items[-1])
        self._renumber(items[:-1])
        return self

    def pop(self, key: int | slice = -1) -> Any:
        item = self[key]
        del self[key]
        return item

    def __getitem__(self, index: int | slice) -> Any:
        item = vars(self).get(str(index))
        return list(self)[index] if item is None else item

    def _renumber(self, items: list[Any]) -> None:
        for name, _ in self._entries():
            delattr(self, name)
        self.extend(items)


class Sequential(_Ordered):
    """Apply modules one after another. A dict gives them names in place of numbers."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self._put(name, module)
        else:
            self.extend(modules)

    def __getitem__(self, index: int | slice) -> Any:
        named = self._entries()
        return Sequential(dict(named[index])) if isinstance(index, slice) else named[index][1]

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_Ordered):
    """A list whose modules are trained, moved and saved with their owner."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def __getitem__(self, index: int | slice) -> Any:
        item = super().__getitem__(index)
        return ModuleList(item) if isinstance(index, slice) else item


class ParameterList(_Ordered):
    """A list of parameters. Tensors and arrays that are put in it become parameters."""

    _holds = Parameter

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        self.extend(() if values is None else values)

    def __getitem__(self, index: int | slice) -> Any:
        item = super().__getitem__(index)
        return ParameterList(item) if isinstance(index, slice) else item


class _Named(_Container):
    def _entries(self) -> list[tuple[str, Any]]:
        return self._own(self._holds | None)

    def _items(self) -> dict[str, Any]:
        return dict(self._entries())

    def __getitem__(self, key: str) -> Any:
        return self._items()[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __contains__(self, key: str) -> bool:
        return key in self._items()

    def keys(self) -> KeysView[str]:
        return self._items().keys()

    def values(self) -> ValuesView[Any]:
        return self._items().values()

    def items(self) -> ItemsView[str, Any]:
        return self._items().items()

    def pop(self, key: str) -> Any:
        item = self[key]
        delattr(self, key)
        return item

    def clear(self) -> None:
        for key in self:
            delattr(self, key)

    def update(self, items: Any) -> None:
        for key, item in dict(items).items():
            self[key] = item


class ModuleDict(_Named):
    """A dict whose modules are trained, moved and saved with their owner."""

    def __init__(self, modules: Any = None) -> None:
        self.update(modules or ())


class ParameterDict(_Named):
    """A dict of parameters. Tensors and arrays that are put in it become parameters."""

    _holds = Parameter

    def __init__(self, parameters: Any = None) -> None:
        self.update(parameters or ())

    def get(self, key: str, default: Any = None) -> Any:
        return self._items().get(key, default)

    def update(self, items: Any) -> None:
        """As in PyTorch, the keys of a plain dict come in sorted order."""
        super().update(sorted(items.items()) if type(items) is dict else items)
