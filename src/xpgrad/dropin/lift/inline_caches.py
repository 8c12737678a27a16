"""Inline caches: the types and callees for which rewritten code can skip its hooks.

An operand's type is tested in the bytecode itself, against a `Site`. Most of what is cached here
refers to the user's classes and functions, so it is dropped when the outermost lifted call ends.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from xpgrad.core.user_code import HEAP_TYPE
from xpgrad.dropin import shadows, unwrapping

Lookup = TypeVar("Lookup", bound=Callable[..., Any])

_NO_CALLEE = (object(), None)
_filled_sites: set["Site"] = set()
_filled_lookups: set[Any] = set()


class Site:
    """The cache of one instruction, which rewritten code holds as a constant."""

    __slots__ = ("arguments", "callee", "kind", "name", "native", "types")

    def __init__(self, name: str = "", types: Any = None, arguments: int = 0) -> None:
        self.name, self.arguments = name, arguments  # an attribute's name, a call's count
        self.types = set() if types is None else types  # operands that need no hook
        self.kind: type | None = None  # the type that was added last
        self.native: object = self  # a callee that needs no hook if it is given only numbers
        self.callee: tuple[object, Any] = _NO_CALLEE  # the last callee, and what to call instead

    def filled(self) -> "Site":
        """This site, noted as one that `clear_caches` must empty."""
        _filled_sites.add(self)
        return self


ATOMS = Site(types=unwrapping.ATOMS)
NUMBERS = Site(types=unwrapping.ATOMS - {str, bytes, range})
OPERANDS = Site(types=shadows.PLAIN_OPERANDS)
INDEXED = Site(types=shadows.PLAIN_CONTAINERS)
KEYS = Site(types=unwrapping.ATOMS - {slice})
ITERABLES = Site(types=unwrapping.CONTAINERS)
TESTED = Site(types=unwrapping.ATOMS | unwrapping.CONTAINERS)


def may_change(kind: type) -> bool:
    """Whether a class may be modified or freed, so that what is cached for it must be dropped."""
    return bool(kind.__flags__ & HEAP_TYPE) and kind.__module__ != "xpgrad"


def cached(lookup: Lookup) -> Lookup:
    """`functools.cache` for a lookup in classes, until the next `clear_caches`."""

    @functools.cache
    def noting(*args: Any) -> Any:
        if any(isinstance(x, type) and may_change(x) for x in args):
            _filled_lookups.add(noting)
        return lookup(*args)

    return cast(Lookup, noting)


class TypeTable(dict[type, Any]):
    """`cached` for a function of one class. Indexing it takes half the time of a call."""

    def __init__(self, lookup: Callable[[type], Any]) -> None:
        self.lookup, self.cache_clear = lookup, self.clear

    def __missing__(self, kind: type) -> Any:
        self[kind] = found = self.lookup(kind)
        if may_change(kind):
            _filled_lookups.add(self)
        return found

    __hash__ = object.__hash__  # type: ignore[assignment]


def clear_caches() -> None:
    while _filled_lookups or _filled_sites:
        with contextlib.suppress(KeyError):  # another thread may be clearing them too
            if _filled_lookups:
                _filled_lookups.pop().cache_clear()
            else:
                site = _filled_sites.pop()
                Site.__init__(site, site.name, arguments=site.arguments)
