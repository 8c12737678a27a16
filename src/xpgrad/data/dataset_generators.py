"""Finds the random generators that a dataset, its transforms or a sampler use.

A loader saves their states, so that a resumed run does not repeat its draws. A worker reseeds them,
because otherwise every worker's copy would draw the same numbers.
"""

import contextlib
import dis
import functools
import gc
from collections import deque
from collections.abc import Iterable, Iterator
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from xpgrad.core.user_code import is_library, is_library_class
from xpgrad.data.seeding import GeneratorAccess, access_to, generator_types
from xpgrad.tensors.tensor import Tensor

LONG = 64  # items in a container, beyond which it counts as data and is searched only once
_CONTAINERS = (list, tuple, deque, set, frozenset)
_LEAVES = {str, bytes, int, float, bool, complex, type(None), Tensor, *np.sctypeDict.values()}

Parts = Iterable[tuple[object, object]]  # an object's attributes or items, with their keys
_Searched = tuple[object, int, Parts | None]  # a container, its length and its records' classes


class _Reached(NamedTuple):
    parent: "_Reached | None"
    key: object
    item: Any


class GeneratorSearch:
    """A breadth-first search, which remembers the long containers that hold no generator."""

    def __init__(self) -> None:
        self.plain_data: dict[int, _Searched] = {}  # by the container's id

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return GeneratorSearch, ()  # ids mean nothing in another process

    def find(self, **roots: object) -> dict[str, GeneratorAccess]:
        """The generators, nearest first, by paths such as "dataset.transforms.0.rng"."""
        found, types = {}, generator_types()
        seen: dict[int, object] = {id(self): self}
        plain_data: dict[int, _Searched] = {}
        waiting = deque(_Reached(None, name, root) for name, root in roots.items())
        while waiting:
            item = (node := waiting.popleft()).item
            if id(item) in seen:
                continue
            seen[id(item)] = item  # the reference keeps the id from being used again
            if issubclass(type(item), types):
                path = list(_ancestry(node))[::-1]
                for step in path:
                    plain_data.pop(id(step.item), None)
                if (access := access_to(item)) is not None:
                    found[".".join(str(step.key) for step in path)] = access
                continue
            parts = None
            if type(item) in (*_CONTAINERS, dict, np.ndarray) and (size := _size(item)) > LONG:
                _, old_size, parts = self.plain_data.get(id(item), (None, 0, None))
                parts = parts if old_size == size else _classes_of_records(item)
                plain_data[id(item)] = item, size, parts or []
            parts = _parts(item) if parts is None else parts
            waiting.extend(_Reached(node, k, x) for k, x in parts if type(x) not in _LEAVES)
        self.plain_data = plain_data
        return found


def _ancestry(node: _Reached | None) -> Iterator[_Reached]:
    while node is not None:
        yield node
        node = node.parent


def _size(container: Any) -> int:
    return container.size if type(container) is np.ndarray else len(container)


def _classes_of_records(container: Any) -> Parts | None:
    """Scan a long container quickly. Return None if it may hold a generator. Otherwise return the
    classes of the objects in it, since their methods may use a global generator.
    """
    level, seen, classes = [container], set[int](), dict[str, type]()
    while level:
        kinds = set(map(type, level))
        if any(issubclass(kind, (*generator_types(), FunctionType, ModuleType)) for kind in kinds):
            return None
        if np.ndarray in kinds and any(type(x) is np.ndarray and x.dtype.hasobject for x in level):
            return None
        metaclasses = {kind for kind in kinds if issubclass(kind, type)}
        if metaclasses:
            classes |= {x.__qualname__: x for x in level if type(x) in metaclasses}
        skipped = _LEAVES | metaclasses | {np.ndarray}
        new = {id(x): x for x in level if type(x) not in skipped and id(x) not in seen}
        seen.update(new)
        level = gc.get_referents(*new.values())
    return sorted(classes.items())


def _parts(item: Any) -> Parts:
    """What an object refers to. No property, `__getattr__` or `__iter__` of the user's is run."""
    kind = type(item)
    if issubclass(kind, np.ndarray):
        return enumerate(item.flat) if kind is np.ndarray and item.dtype == object else ()
    if issubclass(kind, Tensor | ModuleType):
        return ()
    if issubclass(kind, type):
        bases = [base for base in item.__mro__ if not is_library_class(base)]
        return [part for base in bases for part in vars(base).items()]
    if kind is FunctionType:
        return _function_parts(item)
    if kind in (MethodType, staticmethod, classmethod, property, functools.partial):
        names = "__self__", "__func__", "fget", "func", "args", "keywords"
        return [(name, getattr(item, name, None)) for name in names]
    if kind is BuiltinMethodType:  # such as `rng.random`, kept as a callable
        return [("__self__", item.__self__)]
    if kind in (list, tuple, dict):
        return _items(item)
    return [*_items(item), *_attributes(item), ("__class__", kind)]


def _items(item: Any) -> Parts:
    if issubclass(type(item), dict):
        pairs = enumerate(list(dict.items(item)))
        return [(key if type(key) in (str, int) else n, x) for n, (key, x) in pairs]
    bases = (base for base in _CONTAINERS if issubclass(type(item), base))
    return next((enumerate(list(base.__iter__(item))) for base in bases), ())


def _attributes(item: Any) -> Parts:
    yield from list(vars(item).items()) if type(item).__dictoffset__ else ()
    for base in type(item).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # a slot that was never set
                    yield name, slot.__get__(item)


def _function_parts(function: FunctionType) -> Parts:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that was never set
            yield name, cell.cell_contents
    yield "__defaults__", (function.__defaults__, function.__kwdefaults__)
    for name, *attributes in () if is_library(function) else _global_names(function.__code__):
        item = function.__globals__.get(name)
        while attributes and type(item) is ModuleType and not is_library(item.__name__):
            name, item = f"{name}.{attributes[0]}", vars(item).get(attributes.pop(0))
        yield name, item


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> list[list[str]]:
    """The globals that code reads, each with the attributes that follow it: ["utils", "rng"]."""
    names: list[list[str]] = []
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            names.append(chain := [instruction.argval])
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            chain = []
    inner = (constant for constant in code.co_consts if type(constant) is CodeType)
    return names + [name for constant in inner for name in _global_names(constant)]
