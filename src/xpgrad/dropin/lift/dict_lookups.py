"""Dict lookups that keep a cache from returning a result that has another value's derivative.

A traced number hashes and compares as its value, as in NumPy. So a dict may hold an entry under an
equal key whose derivative differs. If the code can compute a missing entry, that entry is reported
as missing. The code must then store an equal result, which shows that the dict is a cache.
"""

import contextlib
import gc
import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, cast

import numpy as np

from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.core.user_code import package_of
from xpgrad.dropin.lift.rewriting import has_hooks
from xpgrad.dropin.lift.rewritten_functions import (
    HOOKS,
    hook,
    is_in_try,
    lifted_frames,
    lifted_line,
    special_method,
)
from xpgrad.dropin.shadows import PLAIN_CONTAINERS, SHADOWS, find_tensors
from xpgrad.dropin.unwrapping import ATOMS, DICTS, concrete_value
from xpgrad.tensors.numpy_bridge import derivative_key, lifted_call
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.to_python import is_followed

Entry = tuple[int, int]  # a dict's id and a key's hash
Place = tuple[CodeType, int]  # code, and the offset of an instruction in it

_DECIMAL = re.compile(r"(?:\d+\.\d*|\.\d+|\d+(?=[eE][-+]?\d))(?:[eE][-+]?\d+)?")
_IMPLICIT = "xpgrad.dropin.lift.implicit_calls"  # its frames lie between C and a `__hash__`
_ABSENT, _SUSPECT = object(), object()
_with_traced_keys: set["CallState"] = set()  # if any, dict lookups go through the hooks


class CallState:
    """What one outermost lifted call remembers about keys and text."""

    roots: tuple[Any, ...] = ()  # the function and its arguments, until `trampolines` reads them
    has_traced_keys = False
    found_input_equal = False  # whether an input equalled a number that may be in a cache

    # For the digits of each number in text: its derivative, by the instruction that formatted it.
    formatted = cached_property(lambda self: dict[str, dict[Place, Hashable]]())
    just_formatted = cached_property(lambda self: list[tuple[str, Place]]())  # since the last print
    # For each number, the derivatives that it had as a key.
    hashed = cached_property(lambda self: dict[Any, set[Hashable]]())
    # For each entry, what was stored under each of the equal keys, by their derivatives.
    versions = cached_property(lambda self: dict[Entry, dict[Hashable, Any]]())
    # Entries that were reported as missing, with their results, and those that `in` has found.
    skipped = cached_property(lambda self: dict[Entry, tuple[Any, Exception]]())
    tested = cached_property(lambda self: set[Entry]())
    memo = cached_property(lambda self: dict[Hashable, Any]())  # in place of an lru_cache

    def note_hash(self, x: Tensor, caller: Any) -> None:
        while caller.f_code.co_name == "__hash__" or caller.f_globals.get("__name__") == _IMPLICIT:
            caller = caller.f_back
        is_ours = package_of(caller) == "xpgrad" or caller.f_code.co_qualname.startswith("Counter.")
        if not is_ours and not has_hooks(caller.f_code):
            raise sticky(_mixed_up("Code that is not lifted uses"))
        self.hashed.setdefault(concrete_value(x), set()).add(derivative_key(x._borrow()))
        self.watch_dicts()

    def watch_dicts(self) -> None:
        self.has_traced_keys = True
        _with_traced_keys.add(self)
        PLAIN_CONTAINERS.difference_update(DICTS)

    def end(self, failed: bool) -> None:
        _with_traced_keys.discard(self)
        if not _with_traced_keys:
            PLAIN_CONTAINERS.update(DICTS - {defaultdict} if SHADOWS else DICTS)
        if self.skipped and not failed:
            raise next(iter(self.skipped.values()))[1]


def call_state() -> CallState:
    """The running call's state. A generator that is resumed after the call gets a blank one."""
    return cast(CallState, lifted_call.get()) or CallState()


class _SkippedKey(GradientError, KeyError):
    __str__ = GradientError.__str__


def _mixed_up(subject: str = "A dict has an entry for") -> Exception:
    return _SkippedKey(
        f"At {lifted_line()}: {subject} a key that equals a number being differentiated. As a "
        "cache, it would return a result with the wrong derivative. If it is no cache, use "
        "xg.stop_gradient(key) as the key."
    )


def values_in(item: Any, depth: int = 4) -> list[Any]:
    """The values inside containers and objects."""
    if isinstance(item, Tensor | np.ndarray | type | ModuleType) or not depth:
        return [find_tensors(item)[0]]
    if type(item) is FunctionType:
        item = gc.get_referents(*item.__closure__ or ())
    parts = item.values() if isinstance(item, dict) else item
    if not isinstance(item, tuple | list | set | frozenset | dict):
        slots = [getattr(item, name, None) for name in getattr(item, "__slots__", ())]
        if not (parts := [*getattr(item, "__dict__", {}).values(), *slots]):
            return [item]
    if ATOMS.issuperset(map(type, parts)):
        return list(parts)
    return [leaf for part in parts for leaf in values_in(part, depth - 1)]


def differentiated_in(item: Any) -> list[Tensor]:
    return [x for x in values_in(item) if isinstance(x, Tensor) and is_followed(x)]


def _derivatives(key: Any) -> Hashable:
    return *(derivative_key(x._borrow()) for x in differentiated_in(key)), *_text_derivatives(key)


def digits(number: Any) -> str:
    """Five digits, by which a traced number is recognised in text."""
    return f"{abs(number.real):.5g}"


def decimals_in(text: str) -> list[float]:
    return [float(number) for number in _DECIMAL.findall(text)]


def _text_derivatives(key: Any) -> list[Hashable]:
    """The derivatives of the traced numbers that a key such as `str(x)` spells out."""
    noted = call_state().formatted
    parts = (key if type(key) is tuple else (key,)) if noted else ()
    texts = [x for x in parts if type(x) is str and not x.isidentifier()]
    found = [noted.get(digits(number)) for text in texts for number in decimals_in(text)]
    return [next(reversed(places.values())) for places in found if places]


class _Probe:
    """Looking this up in a dict finds the stored key that equals `key`."""

    __array_ufunc__ = None

    def __init__(self, key: Any) -> None:
        self.key, self.found = key, _ABSENT

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        if other is self.key or other == self.key:
            self.found = other
        return self.found is not _ABSENT


def _find(table: dict[Any, Any], key: Any) -> Any:
    """The entry for `key`. _SUSPECT if its key may have had this value but another derivative."""
    result, state = dict.get(table, key, _ABSENT), call_state()
    if result is _ABSENT or not state.has_traced_keys:
        return result
    if (is_text := bool(_text_derivatives(key))) and not assigns(next(lifted_frames(), None)):
        return result  # a table, which the code only reads
    if not state.hashed and not is_text:
        return result
    own, versions = _derivatives(key), state.versions.get((id(table), hash(key)), {})
    if own in versions and (versions[own] is result or _agree(versions[own], result)):
        return versions[own]
    probe = _Probe(key)
    with contextlib.suppress(AttributeError, TypeError):  # an `__eq__` that expects its own class
        dict.__contains__(table, probe)
    stored = differentiated_in(probe.found)
    # A dict keeps the first of two equal keys, and the second one's value.
    numbers = (number for x in stored for number in np.ravel(concrete_value(x)))
    is_only_key = all(len(state.hashed.get(number, ())) < 2 for number in numbers)
    is_only_key &= probe.found is not _ABSENT
    is_only_key &= not is_text  # stored text does not tell where it came from
    if not versions and is_only_key and _derivatives(probe.found) == own:
        return result
    writer = next((found for found, x in versions.items() if x is result), stored)
    is_constant = bool(own) and not writer  # the result was computed from a plain number
    is_inexact = any(np.asarray(x).dtype.kind in "fc" for x in numbers_in(result))
    return _SUSPECT if differentiated_in(result) or (is_constant and is_inexact) else result


def numbers_in(item: Any) -> list[Any]:
    kinds = Tensor, np.ndarray, np.generic, float, complex, int
    return [concrete_value(x) for x in values_in(item) if isinstance(x, kinds)]


def _skip(table: dict[Any, Any], key: Any) -> Exception:
    error = _mixed_up()
    call_state().skipped[id(table), hash(key)] = dict.__getitem__(table, key), error
    return error


def contains(table: dict[Any, Any], key: Any) -> bool:
    if _find(table, key) is not _SUSPECT:
        return dict.__contains__(table, key)
    if assigns(next(lifted_frames(), None)):
        _skip(table, key)
        return False
    call_state().tested.add((id(table), hash(key)))
    return True


def look_up(table: dict[Any, Any], key: Any) -> Any:
    """`table[key]`. A suspect entry counts as missing if the caller can compute it again."""
    found, missing = _find(table, key), special_method(type(table), "__missing__")
    if found is _SUSPECT:
        frame, entry = next(lifted_frames(), None), (id(table), hash(key))
        is_tested = entry in call_state().tested or entry in call_state().skipped
        may_compute = missing or is_tested or (frame and is_in_try(frame))
        is_grouping = getattr(table, "default_factory", None) in (list, set, int, float)
        may_compute = may_compute or bool(differentiated_in(dict.get(table, key)))
        if is_tested or (may_compute and not is_grouping):
            found, error = _ABSENT, _skip(table, key)
            if missing is None:
                raise error
    if found is _ABSENT and missing is not None:
        return missing(table, key)
    if found is _ABSENT and isinstance(table, defaultdict) and table.default_factory is not None:
        table[key] = HOOKS["callee"](table.default_factory)()
    is_plain = found is _ABSENT or found is _SUSPECT or found is dict.get(table, key)
    return dict.__getitem__(table, key) if is_plain else found


def get(table: dict[Any, Any], key: Any, default: Any = None, /) -> Any:
    """`table.get(key)`. A suspect constant is trusted if `default` is a number, as in a counter."""
    if (found := _find(table, key)) is _SUSPECT:
        if numbers_in(default) and not differentiated_in(dict.__getitem__(table, key)):
            return dict.__getitem__(table, key)
        _skip(table, key)
    return default if found is _ABSENT or found is _SUSPECT else found


def setdefault(table: dict[Any, Any], key: Any, default: Any = None, /) -> Any:
    if type(default) in (list, set) and not default:  # the code groups items by key
        return _base(table).setdefault(table, key, default)
    if (found := get(table, key, _ABSENT)) is _ABSENT:
        _base(table).__setitem__(table, key, found := default)
        _note(table, key, found)
    return found


def pop(table: dict[Any, Any], key: Any, /, *default: Any, **named: Any) -> Any:
    found = get(table, key, _ABSENT)
    if found is _ABSENT:
        _base(table).pop(table, key, None)
    popped = _base(table).pop(table, key, *default, **named)
    return popped if found is _ABSENT else found


def _base(table: dict[Any, Any]) -> Any:
    return OrderedDict if isinstance(table, OrderedDict) else dict


def store(table: dict[Any, Any], key: Any, value: Any) -> None:
    table[key] = value
    _note(table, key, value)


def _note(table: dict[Any, Any], key: Any, value: Any) -> None:
    if (state := call_state()).has_traced_keys and (state.hashed or _text_derivatives(key)):
        entry = id(table), hash(key)
        state.memo[id(table)] = table  # kept, so that no other dict gets its id
        state.versions.setdefault(entry, {})[_derivatives(key)] = value
        if entry in state.skipped and _agree(state.skipped[entry][0], value):
            del state.skipped[entry]


@hook
def add_entry(key: Any, value: Any, table: dict[Any, Any]) -> None:
    store(table, key, value)


@hook
def build_dict(items: tuple[Any, ...]) -> dict[Any, Any]:
    return dict_of(list(zip(items[::2], items[1::2], strict=True)))


def dict_of(pairs: list[Any], /, **named: Any) -> dict[Any, Any]:
    table = dict(pairs, **named)
    for key, value in pairs if call_state().has_traced_keys else ():
        _note(table, key, value)
    return table


def _agree(first: Any, second: Any) -> bool:
    """Whether two results hold the same numbers, up to rounding."""
    old, new = numbers_in(first), numbers_in(second)
    if not old or [*map(np.shape, old)] != [*map(np.shape, new)]:
        return False
    return all(
        np.allclose(a, b, 1e-6, 1e-12, equal_nan=True) for a, b in zip(old, new, strict=True)
    )


def assigns(frame: FrameType | None) -> bool:
    """Whether the frame's code assigns to an item, an attribute or an outer variable."""
    return frame is not None and bool(frame.f_code.co_consts[-1].stores)


METHODS: dict[str, Callable[..., Any]] = {
    "get": get, "setdefault": setdefault, "pop": pop, "__contains__": contains,
    "__getitem__": look_up,
}  # fmt: skip
