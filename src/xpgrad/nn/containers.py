"""Modules that hold other modules in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from xpgrad.nn.module import Module


class _Ordered(Module):
    def __iter__(self) -> Iterator[Module]:
        return (module for _, module in self._own(Module))

    def __len__(self) -> int:
        return len(self._own(Module))

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._own(Module)[index][0], module)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def append(self, module: Module) -> Self:
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        number = len(self)
        for module in list(modules):
            while str(number) in vars(self):  # a slice keeps the numbers that it had
                number += 1
            self.add_module(str(number), module)
        return self

    def insert(self, index: int, module: Module) -> Self:
        modules = list(self.append(module))
        modules.insert(index if index >= 0 else index - 1, modules[-1])
        self._renumber(modules[:-1])
        return self

    def _renumber(self, modules: list[Module]) -> None:
        for name, _ in self._own(Module):
            delattr(self, name)
        self.extend(modules)


class Sequential(_Ordered):
    """Apply modules one after another. A dict gives them names in place of numbers."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def __getitem__(self, index: int | slice) -> Any:
        named = self._own(Module)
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
        if isinstance(index, slice):
            return ModuleList(list(self)[index])
        return vars(self).get(str(index)) or list(self)[index]
