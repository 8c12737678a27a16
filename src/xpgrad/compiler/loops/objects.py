"""Items, attributes and iteration, for each kind of symbolic value."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.compiler.loops import indexing, ir, values
from xpgrad.compiler.loops.control import MAX_UNROLLED, Control, Key
from xpgrad.compiler.loops.inputs import BoundMethod, Function, Inputs, Object
from xpgrad.compiler.loops.ir import Operand, Reg, UnsupportedError
from xpgrad.compiler.loops.lists import Lists
from xpgrad.compiler.loops.merging import bound
from xpgrad.compiler.loops.values import (
    UNBOUND,
    Array,
    Items,
    Scalar,
    Stream,
    Symbolic,
    Unknown,
    integer,
    stored,
)

LAST = -1  # a list's last item is a variable, so that `path[-1]` needs none of the others
# The snapshot's reader for each kind of owner. An instance is an owner only through its __slots__.
_STORAGE = {
    "dict": "key",
    "cell": "cell",
    "list": "last",
    "generator": "drawn",
    "instance": "attribute",
}


def _is(x: Symbolic, *kinds: str) -> bool:
    return isinstance(x, Object) and x.kind in kinds


def _has_method(x: Symbolic, name: str) -> bool:
    """Whether `x.name` is a method of a number, an array, a list, a ufunc or a generator."""
    if _is(x, "generator"):
        return callable(getattr(x.details[1], name, None))
    if isinstance(x, Scalar | Array):
        return callable(getattr(np.ndarray, name, None))
    is_list = _is(x, "list") or (isinstance(x, Items) and x.kind is list)
    return (is_list and name == "append") or (isinstance(x, np.ufunc) and name in ("at", "reduce"))


def zipped(streams: list[Stream]) -> Stream:
    count = streams[0].count
    for stream in streams[1:]:
        count = ir.apply("minimum", count, stream.count)
    finish = lambda: [x.finish() for x in streams]  # noqa: E731
    return Stream(count, lambda k: Items([x.item(k) for x in streams]), finish=finish)


def counting(start: Operand) -> Stream:
    return Stream(ir.FOREVER, lambda k: Scalar.of(ir.add(start, k)))


class Objects:
    def __init__(self, inputs: Inputs, control: Control, call: Callable[..., Symbolic]) -> None:
        self.inputs, self.control, self.call = inputs, control, call
        self.lists = Lists(inputs)
        self.used: set[Stream] = set()

    def initial(self, key: Key) -> Symbolic:
        return self.inputs.read(key[0], _STORAGE[key[0].kind], key[1])

    def written_in_python(self, name: str) -> Function:
        """A function of the `library` module."""
        module = self.inputs.read(Object("dict", 1, (1,)), "key", "library")
        return self.attribute(module, name)

    def plain(self, x: Symbolic) -> Symbolic:
        """One of the user's short lists as its items, and anything else as it is."""
        return self.lists.items(x) or x if _is(x, "list", "tuple") else x

    def truth(self, x: Symbolic) -> Operand:
        if _is(x, "list", "tuple"):
            return ir.apply("less", 0, self.lists.length(x))
        return isinstance(x, Function | BoundMethod) or values.truth(x)

    # Attributes

    def _attribute_key(self, owner: Object, name: str) -> tuple[Symbolic, Key | None]:
        """The class's attribute, and where the instance's own value is, if it can have one."""
        ir.check(not name.startswith("__"), "it uses a private name")
        shared = self.inputs.read(owner, "class", name)
        if _is(shared, "member_descriptor"):
            return UNBOUND, (owner, name)
        is_descriptor = _is(shared, "instance") and not shared.details[2]
        if is_descriptor or (isinstance(shared, Unknown) and shared is not UNBOUND):
            raise UnsupportedError(f"it uses .{name}, which is compiled code or a descriptor")
        table = (
            self.inputs.read(owner, "attribute", "__dict__") if owner.kind == "instance" else None
        )
        return shared, (table, name) if _is(table, "dict") and not _is(shared, "property") else None

    def attribute(self, owner: Symbolic, name: str) -> Symbolic:
        if isinstance(owner, Items) and name in getattr(owner.kind, "_fields", ()):
            return bound(owner.items[owner.kind._fields.index(name)])  # type: ignore[attr-defined]
        if not _is(owner, "instance", "type"):
            if name in ("shape", "ndim", "size", "T", "dtype", "real", "imag"):
                return self.call(BoundMethod(name, owner), [], {})
            ir.check(_has_method(owner, name), f"it uses the attribute {name}")
            return BoundMethod(name, owner)
        shared, key = self._attribute_key(owner, name)
        if key is not None and (own := self.control.get(key)) is not UNBOUND:
            return bound(own)
        if _is(shared, "staticmethod"):
            return self.inputs.read(shared, "attribute", "__func__")
        if owner.kind == "instance" and _is(shared, "property"):
            return self.call(self.inputs.read(shared, "attribute", "fget"), [owner], {})
        ir.check(not callable(shared), f"the attribute {name} is a library's function")
        is_method = isinstance(shared, Function) and owner.kind == "instance"
        return BoundMethod(shared, owner) if is_method else bound(shared)

    def special(self, owner: Object, name: str) -> BoundMethod:
        if not isinstance(method := self.inputs.read(owner, "class", name), Function):
            raise UnsupportedError(f"an object has no {name} that is written in Python")
        return BoundMethod(method, owner)

    def set_attribute(self, owner: Symbolic, name: str, value: Symbolic) -> None:
        key = (
            self._attribute_key(owner, name)[1]
            if _is(owner, "instance") and owner.details[1]
            else None
        )
        if key is None:
            raise UnsupportedError(f"the attribute {name} is not set in the ordinary way")
        self._replace(key, value)

    def _replace(self, key: Key, value: Symbolic) -> None:
        ir.check(self.initial(key) is not UNBOUND, "it adds an attribute, or a key to a dict")
        self.control.state[key] = stored(value)

    # Items

    def _dict_key(self, key: Symbolic) -> Any:
        return key if isinstance(key, str) else values.constant_integer(key, "a dict's key")

    def get_item(self, owner: Symbolic, key: Symbolic) -> Symbolic:
        if isinstance(owner, Array):
            parts = key.items if isinstance(key, Items) and key.kind is not list else None
            key = self.plain(key) if parts is None else Items([self.plain(bound(x)) for x in parts])
            return indexing.get_item(owner, key)
        if _is(owner, "dict"):
            return bound(self.control.get((owner, self._dict_key(key))))
        if _is(owner, "list") and isinstance(key, Scalar) and ir.same(key.value, -1):
            ir.assume(("last", owner.path))
            if ("read", owner.path) not in self.lists.facts:
                return bound(self.control.get((owner, LAST)))
        return self._sequence_item(owner, key)

    def _sequence_item(self, owner: Symbolic, key: Symbolic) -> Symbolic:
        if isinstance(items := self.plain(owner), Items):
            if isinstance(key, slice):
                ends = (
                    x and values.constant_integer(x, "a slice")
                    for x in (key.start, key.stop, key.step)
                )
                return Items(items.items[slice(*ends)], list if items.kind is list else tuple)
            if (
                items is not owner
                and isinstance(integer(key), Reg)
                and all(isinstance(x, Scalar) for x in items.items)
            ):
                ir.assume(("long", owner.path))
            return self._select(items, key)
        if _is(owner, "list", "tuple"):
            return self.lists.get(owner, key)
        raise UnsupportedError("it indexes something that is no array, list or dict")

    def _select(self, items: Items, key: Symbolic) -> Symbolic:
        def from_item(k: int) -> Symbolic:
            if k == len(items.items) - 1:
                return bound(items.items[k])
            is_here = ir.apply("equal", i, k)
            return self.control.choose(is_here, lambda: items.items[k], lambda: from_item(k + 1))

        try:
            return bound(items.items[self._position(items, key)])
        except UnsupportedError:  # unrolling does not make the index a constant
            ir.check(len(items.items) > 0, "it indexes an empty sequence")
            i = indexing.checked(integer(key), len(items.items))
            return from_item(0)

    def _position(self, items: Items, key: Symbolic) -> int:
        return indexing.checked(
            values.constant_integer(key, "the index of a list or tuple"), len(items.items)
        )

    def set_item(self, owner: Symbolic, key: Symbolic, value: Symbolic) -> None:
        if isinstance(owner, Array):
            indexing.set_item(owner, self.plain(key), self.plain(value))
        elif _is(owner, "dict"):
            self._replace((owner, self._dict_key(key)), value)
        elif _is(owner, "list"):
            self.lists.set(owner, key, value)
        else:
            self._own_list(owner).items[self._position(owner, key)] = stored(value)

    def append(self, owner: Symbolic, item: Symbolic) -> None:
        if _is(owner, "list"):
            self.lists.append(owner, stored(item))
            if ("last", owner.path) in self.lists.facts:
                self.control.state[owner, LAST] = stored(item)
        else:
            self._own_list(owner).items.append(stored(item))

    def _own_list(self, x: Symbolic) -> Items:
        """A list that the loop has made can change only where that is certain to happen once."""
        ir.check(isinstance(x, Items) and x.kind is list, "it changes something that is no list")
        if x.block is not ir.builder.get().blocks[-1]:
            ir.assume(*self.control.running[-1:])
            raise UnsupportedError("a list that it makes changes in a branch")
        return x

    # Iteration

    def stream(self, x: Symbolic) -> Stream:
        if isinstance(x, Stream):
            is_fresh = x not in self.used and x.block is ir.builder.get().blocks[-1]
            ir.check(not x.is_iterator or is_fresh, "it keeps an iterator")
            self.used.add(x)
            return x
        if isinstance(x, Array) and x.ndim:
            x = stored(x)
            return Stream(x.shape[0], lambda k: indexing.get_item(x, Scalar.of(k)))
        if not isinstance(x, Items) and not _is(x, "list", "tuple"):
            raise UnsupportedError("it loops over something that is no range, array or list")

        def length() -> Operand:
            return len(x.items) if isinstance(x, Items) else self.lists.length(x)

        def finish() -> None:
            ir.check(ir.apply("equal", length(), count), "a list grows in a loop over it")

        count = length()
        return Stream(count, lambda k: self.get_item(x, Scalar.of(k)), finish=finish)

    def unpack(self, x: Symbolic, wanted: int | None = None) -> list[Symbolic]:
        stream = self.stream(x)
        if wanted is None:
            wanted = ir.constant(stream.count, "the length of a sequence")
        ir.check(wanted <= MAX_UNROLLED, "it takes a long sequence apart")
        ir.check(ir.apply("equal", stream.count, wanted), "it unpacks the wrong number of values")
        return [stream.item(k) for k in range(wanted)]

    def iterator(self, x: Symbolic) -> Stream:
        """The rest of the outermost loop's iterator, from `entry.remaining`."""
        if x is None:
            return Stream(ir.FOREVER, lambda _: None)
        kind, *parts = map(bound, x.items)
        if kind == "zip":
            return zipped(list(map(self.iterator, parts)))
        if kind == "count":
            return counting(integer(parts[0]))
        positions = self.stream(parts[0])
        if kind == "range":
            return positions
        return Stream(positions.count, lambda k: self.get_item(parts[1], positions.item(k)))
