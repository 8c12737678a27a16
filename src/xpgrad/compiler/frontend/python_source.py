"""Builds Python functions line by line. Users' values enter as named constants, never as text."""

import enum
import operator
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from xpgrad.core.adapters import Device
from xpgrad.core.symbols import SYMBOLS, names_in
from xpgrad.tensors.pytorch_hints import Size

PARAMETERS = ("function", "args", "kwargs")  # of every generated function
SINGLETONS = (NoneType, bool, EllipsisType, enum.Enum)
PLAIN = frozenset((int, Size, float, complex, str, bytes, range, NoneType, bool))


def is_atom(value: Any) -> bool:
    """Whether the value is immutable, and equal to any other with the same `repr`."""
    kind = type(value)
    if kind is slice:
        return is_atom((value.start, value.stop, value.step))
    if kind is tuple or kind is frozenset:
        return all(map(is_atom, value))
    if kind is np.void:  # a view of one record of an array
        return False
    return kind in PLAIN or issubclass(kind, (*SINGLETONS, np.generic, np.dtype, Device, PurePath))


def same(a: object, b: object) -> bool:
    """Unlike ==, this tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to itself."""
    return a is b or (type(a) is type(b) and is_atom(a) and repr(a) == repr(b))


def same_items(items: Any, atoms: Sequence[Any]) -> bool:
    return len(items) == len(atoms) and (
        all(map(operator.is_, items, atoms)) or all(map(same, items, atoms))
    )


def has_keys(mapping: Iterable[Any], keys: list[str]) -> bool:
    return [*mapping] == keys


def are_distinct(*objects: object) -> bool:
    return len(set(map(id, objects))) == len(objects)


class Unguardable(Exception):
    """The function depends on something that no guard can check."""


class Script:
    """Lines of Python and their constants. A line's label names what it guards, for messages."""

    def __init__(self, prefix: str, is_guards: bool = False) -> None:
        self.prefix = prefix
        self.is_guards = is_guards  # whose constants are the user's own objects, never templates
        self.lines: list[str] = []
        self.labels: list[str] = []
        self.constants: dict[str, Any] = {}
        self.conditions: dict[int, str] = {}  # by the number of the line that requires each
        self._shared: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        if value is None or type(value) is bool:
            return repr(value)
        if type(value) in SYMBOLS:
            return f"({value.text})"
        name = f"{self.prefix.upper()}{len(self.constants)}"
        if isinstance(value, type | np.dtype):
            name = self._shared.setdefault(id(value), name)
        self.constants[name] = value
        if not self.is_guards and (names := sorted(names_in(value))):
            return f"evaluated({name}, dict({', '.join(f'{x}={x}' for x in names)}))"
        return name

    def add(self, line: str, label: str = "") -> None:
        self.lines.append(line)
        self.labels.append(label)

    def let(self, expression: str, label: str = "") -> str:
        """A variable that holds the value of the expression."""
        if expression.isidentifier():
            return expression
        name = f"{self.prefix}{len(self.lines)}"
        self.add(f"{name} = {expression}", label)
        return name

    def unpack(self, expression: str, count: int, label: str = "") -> list[str]:
        names = [f"{self.prefix}{len(self.lines)}_{i}" for i in range(count)]
        self.add(f"[{', '.join(names)}] = {expression}", label)
        return names

    def require(self, condition: str, label: str) -> None:
        self.conditions[len(self.lines)] = condition
        self.add(f"if not ({condition}): raise LookupError", label)

    def replace(self, line: int, condition: str) -> None:
        """Require this condition in place of the one in that line."""
        self.conditions[line] = condition
        self.lines[line] = f"if not ({condition}): raise LookupError"


def tuple_of(expressions: Iterable[str]) -> str:
    return f"({''.join(f'{x}, ' for x in expressions)})"


def define(lines: Sequence[str], constants: dict[str, Any]) -> Callable[..., Any]:
    """Compile the lines as the body of a function of `PARAMETERS`."""
    source = "\n ".join([f"def call({', '.join(PARAMETERS)}):", *lines])
    namespace: dict[str, Any] = constants | {"__name__": __name__}
    exec(compile(source, "<xg.compile>", "exec"), namespace)
    return namespace.pop("call")
