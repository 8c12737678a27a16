"""Attributes that a module computes from its parameters whenever they are read.

Python looks for such a descriptor on the class, so the module becomes an instance of a subclass.
"""

import functools
from dataclasses import dataclass
from typing import Any

from xpgrad.nn.module import Module
from xpgrad.tensors.tensor import Tensor, wrap_mutable
from xpgrad.tensors.writes import FrozenCell


@dataclass(unsafe_hash=True)
class ComputedWeight:
    name: str

    def weight(self, module: Module) -> Tensor:
        raise NotImplementedError

    def __get__(self, module: Module | None, owner: type) -> Any:
        if module is None:
            return self
        weight = wrap_mutable(None)  # read-only, as a write would be gone at the next read
        weight._cell = FrozenCell(self.weight(module)._share())
        return weight

    def __set__(self, module: Module, value: Any) -> None:
        raise AttributeError(
            f"{type(module).__name__}.{self.name} is computed from other parameters: set those."
        )

    def attach(self, module: Module) -> None:
        base, weights = parts_of_class(module)
        vars(module).pop(self.name, None)
        module.__class__ = _subclass(base, (*weights, self))

    def detach(self, module: Module) -> None:
        base, weights = parts_of_class(module)
        module.__class__ = _subclass(base, tuple(w for w in weights if w.name != self.name))


def parts_of_class(module: Module) -> tuple[type, tuple[ComputedWeight, ...]]:
    """The class that the module was made with, and its computed weights."""
    kind = type(module)
    weights = tuple(x for x in vars(kind).values() if isinstance(x, ComputedWeight))
    return kind.__bases__[0] if weights else kind, weights


@functools.cache
def _subclass(base: type, weights: tuple[ComputedWeight, ...]) -> Any:
    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        """Pickle cannot find the subclass by name, so it stores how to make it."""
        return _blank, (base, weights), module.__getstate__()

    entries = {"__module__": base.__module__, "__reduce_ex__": reduce}
    return type(base.__name__, (base,), entries | {w.name: w for w in weights}) if weights else base


def _blank(base: type, weights: tuple[ComputedWeight, ...]) -> Module:
    return object.__new__(_subclass(base, weights))
