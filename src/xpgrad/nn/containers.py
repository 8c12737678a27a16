"""Modules that hold other modules, or parameters, in order or by name."""

from __future__ import annotations

import operator
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from xpgrad.nn.module import Module
from xpgrad.nn.parameter import Parameter
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.tensor import Tensor

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Container(Module):
    """Stores its items as attributes, like any module, and keeps their names in `_names`."""

    _holds: type = Module
    _names: Any = ()  # in the order of the attributes: a list, or for lookup by key a dict
    _reindex: Callable[[], None]  # a subclass defines these three methods, to keep `_names` current
    _add_name: Callable[[str], None]
    _remove_name: Callable[[str], None]

    def _is_item(self, name: str, value: object) -> bool:
        """None holds the place of a numbered item."""
        return isinstance(value, self._holds) or (value is None and name.isdigit())

    def _item_names(self) -> list[str]:
        return [name for name, value in vars(self).items() if self._is_item(name, value)]

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = name not in vars(self)
        was_item = not is_new and self._is_item(name, vars(self)[name])
        super().__setattr__(name, value)
        if self._is_item(name, value) != was_item and name in vars(self):
            self._add_name(name) if is_new and self._names else self._reindex()

    def __delattr__(self, name: str) -> None:
        was_item = self._is_item(name, vars(self).get(name, ...))
        super().__delattr__(name)
        if was_item:
            self._remove_name(name)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._reindex()

    def __len__(self) -> int:
        return len(self._names)

    def _put(self, name: str, item: Any) -> None:
        is_data = is_array(item) or (isinstance(item, Tensor) and not isinstance(item, Parameter))
        if self._holds is Parameter and is_data:
            item = Parameter(item)
        self._register(name, item, self._holds)

    def extra_repr(self) -> str:
        return "\n".join(f"({name}): {p.dtype} {p.shape}" for name, p in self._own_parameters())


class _Ordered(_Container):
    def _reindex(self) -> None:
        self._names = self._item_names()

    def _add_name(self, name: str) -> None:
        self._names.append(name)

    def _remove_name(self, name: str) -> None:
        del self._names[-1 if self._names[-1] == name else self._names.index(name)]

    def __iter__(self) -> Iterator[Any]:
        return iter([*map(vars(self).__getitem__, self._names)])

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._slice({name: vars(self)[name] for name in self._names[index]})
        if isinstance(index, str) and self._is_item(index, vars(self).get(index, ...)):
            return vars(self)[index]
        return vars(self)[self._names[index]]

    def _slice(self, items: dict[str, Any]) -> _Ordered:
        return (ParameterList if self._holds is Parameter else ModuleList)(items.values())

    def __setitem__(self, index: int, item: Any) -> None:
        self._put(self._names[index], item)

    def __delitem__(self, index: int | slice) -> None:
        positions = range(len(self))
        removed = positions[index] if isinstance(index, slice) else [positions[index]]
        start, tail = self._take_from(min(removed, default=len(self)))
        self.extend(item for i, item in enumerate(tail, start) if i not in removed)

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
        position = slice(operator.index(index), None).indices(len(self))[0]
        start, tail = self.append(module)._take_from(position)  # appending checks the module
        tail.insert(position - start, tail.pop())
        self.extend(tail)
        return self

    def pop(self, key: int | slice = -1) -> Any:
        item = self[key]
        del self[key]
        return item

    def _take_from(self, start: int) -> tuple[int, list[Any]]:
        """Remove the items from `start` on, to be renumbered: all, unless numbered from 0 now."""
        if self._names and (self._names[0], self._names[-1]) != ("0", str(len(self) - 1)):
            start = 0
        tail = [vars(self)[name] for name in self._names[start:]]
        for name in reversed(self._names[start:]):
            delattr(self, name)
        return start, tail


class Sequential(_Ordered):
    """Apply modules one after another. A dict gives them names in place of numbers."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self._put(name, module)
        else:
            self.extend(modules)

    def _slice(self, items: dict[str, Module]) -> Sequential:
        return Sequential(items)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_Ordered):
    """A list whose modules are trained, moved and saved with their owner."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)


class ParameterList(_Ordered):
    """A list of parameters. Tensors and arrays that are put in it become parameters."""

    _holds = Parameter

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        self.extend(() if values is None else values)


class _Keyed(_Container):
    def _is_item(self, name: str, value: object) -> bool:
        return value is None or isinstance(value, self._holds)

    def _reindex(self) -> None:
        self._names = dict.fromkeys(self._item_names())

    def _add_name(self, name: str) -> None:
        self._names[name] = None

    def _remove_name(self, name: str) -> None:
        del self._names[name]

    def _items(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self._names}

    def __getitem__(self, key: str) -> Any:
        if key not in self._names:
            raise KeyError(key)
        return vars(self)[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._names))

    def __contains__(self, key: str) -> bool:
        return key in self._names

    def keys(self) -> KeysView[str]:
        return KeysView(self)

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


class ModuleDict(_Keyed):
    """A dict whose modules are trained, moved and saved with their owner."""

    def __init__(self, modules: Any = None) -> None:
        self.update(modules or ())


class ParameterDict(_Keyed):
    """A dict of parameters. Tensors and arrays that are put in it become parameters."""

    _holds = Parameter

    def __init__(self, parameters: Any = None) -> None:
        self.update(parameters or ())

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._names else default

    def update(self, items: Any) -> None:
        """As in PyTorch, the keys of a plain dict come in sorted order."""
        super().update(sorted(items.items()) if type(items) is dict else items)
