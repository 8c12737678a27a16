"""Finds the numbers and lengths that change between calls, and puts symbols in their places."""

import inspect
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from xpgrad.compiler.frontend.guards.base import MANY, Guards
from xpgrad.compiler.frontend.inputs import Slot
from xpgrad.compiler.frontend.python_source import is_atom, tuple_of
from xpgrad.core.symbols import SYMBOLS, Scope, can_be_symbol, hint, map_symbols, spelled
from xpgrad.tensors.memory_order import axis_order, dense_strides

Place = tuple[Any, ...]  # a key that says where in the arguments or the state a number or length is
Visitor = Callable[[Place, Any], Any]  # given a place and its number, returns the replacement

LENGTH = "length"  # the first item of a length's place
REMEMBERED = 16  # how many recorded calls a `History` keeps
MAX_SYMBOLS = 64
MAX_FAILURES = 2


class History:
    """The numbers and lengths of the calls that were recorded last."""

    def __init__(self) -> None:
        self.calls: deque[dict[Place, Any]] = deque(maxlen=REMEMBERED)
        self.changed: set[Place] = set()
        self.pinned: Counter[Place] = Counter()  # how often Python has needed the exact value
        self.proven: set[Place] = set()  # these have been symbols in a program
        self.failures = 0  # of recordings with symbols, less the successes

    def note(self, guards: Guards, args: Any, kwargs: Any) -> None:
        found: dict[Place, Any] = {}
        replace_numbers(guards, args, kwargs, found.setdefault)
        for place, slot in _arrays(guards):
            found |= {(*place, axis): n for axis, n in enumerate(slot.array.shape)}
        for earlier in self.calls:
            both = found.keys() & earlier.keys()
            self.changed.update(x for x in both if not _is_same(found[x], earlier[x]))
        self.calls.append(found)

    def symbols(self, scope: Scope, excluded: set[Place]) -> dict[Place, Any]:
        """A symbol for each place that has changed. Empty if a recording would not pay."""
        *earlier, now = self.calls
        fixed = {x for x, count in self.pinned.items() if count >= MAX_FAILURES} - self.proven
        shared: dict[str, Any] = {}  # places that have always been equal get one symbol
        found = {}
        for place, value in now.items():
            is_length = place[0] is LENGTH
            if place not in self.changed or (is_length and value < 2):
                continue
            values = [call.get(place) for call in earlier]
            if place not in fixed and place not in excluded:
                if (key := repr((is_length, value, values))) not in shared:
                    shared[key] = scope.input(value, 2 if is_length else None)
                found[place] = shared[key]
            elif not any(_is_same(value, x) for x in values):  # a new value, which may never recur
                return {}
        return found if self.failures <= MAX_FAILURES and len(shared) <= MAX_SYMBOLS else {}


def _is_same(a: Any, b: Any) -> bool:
    return a is b or repr(a) == repr(b)


def replace_numbers(guards: Guards, args: Any, kwargs: Any, visit: Visitor) -> Any:
    """Visit the numbers in the arguments and in all containers. Returns the new arguments."""

    def replaced(place: Place, x: Any) -> Any:
        if can_be_symbol(x):
            return visit(place, x)
        if type(x) is not tuple or len(x) > MANY:
            return x
        items = [replaced((*place, i), item) for i, item in enumerate(x)]
        return x if all(new is old for new, old in zip(items, x, strict=True)) else tuple(items)

    labels: Counter[str] = Counter()

    def visit_all(label: str, items: Any, store: Callable[[Any, Any], None]) -> None:
        labels[label] += 1
        for key, old in items:
            if (new := replaced((label, labels[label], key), old)) is not old:
                store(key, new)

    for entries in guards.dicts:
        keys = [x for x in entries.before if is_atom(x) and x not in entries.runtime_keys]
        visit_all(entries.label, [(key, entries.before[key]) for key in keys], entries.store)
    for items in guards.lists:
        if len(items.before) <= MANY and not isinstance(items.items, set):
            visit_all(items.label, enumerate(items.before), items.items.__setitem__)
    args, kwargs = list(args), dict(kwargs)
    visit_all("args", list(enumerate(args)), args.__setitem__)
    visit_all("kwargs", list(kwargs.items()), kwargs.__setitem__)
    return tuple(args), kwargs


def _arrays(guards: Guards) -> Iterator[tuple[Place, Slot]]:
    labels: Counter[str] = Counter()
    for slot in (*guards.cells.values(), *guards.views.values(), *guards.arguments.values()):
        if slot.shape_and_dtype_guards:  # the base of a view has none
            labels[slot.label] += 1
            yield (LENGTH, slot.label, labels[slot.label], slot.array.ndim), slot


def free_lengths(guards: Guards, symbols: Mapping[Place, Any]) -> None:
    """Give the inputs their symbolic shapes, and guard those in place of the present ones."""
    script, owners = guards.script, {x.slot: x for x in guards.tensors}
    for place, slot in _arrays(guards):
        shape = tuple([symbols.get((*place, i), n) for i, n in enumerate(slot.var.shape)])
        if SYMBOLS.isdisjoint(map(type, shape)):
            continue
        slot.var.shape, label = shape, f"the shape of {slot.label}"
        script.replace(slot.shape_and_dtype_guards[0], f"{slot.array_name}.ndim == {len(shape)}")
        for axis, n in enumerate(shape):
            if type(n) in SYMBOLS:
                guards.bind(n, f"{slot.array_name}.shape[{axis}]", label)
            else:
                script.require(f"{slot.array_name}.shape[{axis}] == {n}", label)
        if (found := owners.get(slot)) and found.tensor._strides:
            strides = inspect.unwrap(dense_strides)(shape, tuple(axis_order(found.tensor)))
            if strides and map_symbols(hint, strides) == found.tensor._strides:
                found.tensor._strides = strides
                script.replace(found.strides_guard, "True")
                wanted = tuple_of(map(spelled, strides))
                script.require(f"{found.name}._strides == {wanted}", label)
