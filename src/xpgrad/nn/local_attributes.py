"""Overriding attributes of modules in one thread, while all other threads see the originals.

The overrides live in a context variable, and the module's own `__dict__` is never changed. A
`__getattribute__` method looks them up. That method slows every attribute read, so a class has it
only while one of its instances is overridden.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple


class LocalAttributes(NamedTuple):
    overridden: set[str]  # reads and writes of these names stay in this thread
    attributes: dict[str, Any]  # what `vars(module)` returns in this thread


# By the id of the module.
local_attributes: ContextVar[Mapping[int, LocalAttributes]] = ContextVar(
    "local_attributes", default=MappingProxyType({})
)

_lock = threading.Lock()
_users: Counter[type] = Counter()  # how many open blocks need each class's lookup
_own_lookups: dict[type, object] = {}  # the `__getattribute__` that a class defines, or None


@contextmanager
def overriding(overrides: Iterable[tuple[object, Mapping[str, object]]]) -> Iterator[None]:
    """A block in which each of these modules has the attributes given with it."""
    outer = local_attributes.get()
    inner, opened = dict(outer), []
    for module, values in overrides:
        inherited = outer[id(module)].overridden if id(module) in outer else set()
        inner[id(module)] = LocalAttributes(inherited | values.keys(), {**vars(module), **values})
        opened.append((module, values, dict(vars(module))))
    with ExitStack() as stack:
        for cls in {type(module) for module, _, _ in opened}:
            stack.enter_context(_lookup_installed(cls))
        token = local_attributes.set(inner)
        try:
            yield
        finally:
            local_attributes.reset(token)
            for module, values, before in opened:  # keep what was written directly to vars(module)
                shared = vars(module)
                for name, value in inner[id(module)].attributes.items():
                    if name not in values and shared.get(name) is before.get(name) is not value:
                        shared[name] = value


@contextmanager
def _lookup_installed(cls: Any) -> Iterator[None]:
    with _lock:
        if not _users[cls]:
            _own_lookups[cls] = vars(cls).get("__getattribute__")
            cls.__getattribute__ = _local_first(cls.__getattribute__)
        _users[cls] += 1
    try:
        yield
    finally:
        with _lock:
            _users[cls] -= 1
            if not _users[cls]:
                del _users[cls], cls.__getattribute__
                if (own := _own_lookups.pop(cls)) is not None:
                    cls.__getattribute__ = own


def _local_first(usual: Callable[[object, str], object]) -> Callable[[object, str], object]:
    def __getattribute__(module: object, name: str) -> object:
        if (local := local_attributes.get().get(id(module))) is not None:
            if name == "__dict__":
                return local.attributes
            if name in local.overridden and name in local.attributes:
                return local.attributes[name]
        return usual(module, name)

    return __getattribute__
