"""The user's lists. A short one that the loop leaves alone is a sequence of separate values.

Any other list is two buffers, of numbers and of their tags. If the loop only appends, it may also
append tuples and arrays, each of which starts with a header among the tags.
"""

from dataclasses import dataclass

from xpgrad.compiler.loops import ir
from xpgrad.compiler.loops.arithmetic import cast
from xpgrad.compiler.loops.indexing import checked
from xpgrad.compiler.loops.inputs import Inputs, Object
from xpgrad.compiler.loops.ir import Operand, Reg, ScalarSlot, UnsupportedError
from xpgrad.compiler.loops.merging import bound, widened
from xpgrad.compiler.loops.snapshot import IS_INTEGER, IS_NUMPY, IS_TRACED, TAGS
from xpgrad.compiler.loops.values import ArrayView, Items, Scalar, Symbolic, each, integer
from xpgrad.core.dtypes import bool_, float64, int64

TUPLE, ARRAY = 16, 32  # headers. The length follows, or else the dimensions and the shape.


@dataclass
class Buffered:
    values: Reg
    tags: Reg
    counts: tuple[ScalarSlot, ScalarSlot]  # of values and of tags
    is_read: bool  # then the buffers hold the whole list, and otherwise only what is appended
    width: int  # of the tuples in a list that is only read, or 0 for numbers
    is_changed: bool = False


def is_active(x: Operand) -> Operand:
    return isinstance(x, Reg) and ir.emit(ir.IS_ACTIVE, out=Reg(bool_), of=x)


def _tag(*flags: tuple[Operand, int]) -> Operand:
    return ir.add(*(ir.times(ir.convert(flag, int64), bit) for flag, bit in flags))


def _encoded(x: Symbolic) -> tuple[Operand, Operand]:
    if not isinstance(x, Scalar) or x.dtype not in (float64, int64):
        raise UnsupportedError("it puts something other than an int or a float into a list")
    x = widened(x) if x.dtype == int64 else x
    flags = (x.is_numpy, IS_NUMPY), (x.is_integer, IS_INTEGER), (is_active(x.value), IS_TRACED)
    return x.value, _tag(*flags)


class Lists:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.facts = inputs, ir.builder.get().facts
        self.buffered: dict[Object, Buffered] = {}

    def items(self, x: Object) -> Items | None:
        """The separate items, or None if the list is in buffers."""
        if ("changed", x.path) in self.facts or ("long", x.path) in self.facts or x.kind == "tuple":
            ir.assume(("read", x.path))
            return None
        real = self.inputs.snapshot.objects[x.index]
        if len(real) > 2 * ir.SMALL or (len(real) > 4 and TAGS.keys() >= set(map(type, real))):
            ir.assume(("long", x.path))
        length = self.inputs.read(x, "length", is_constant=True).value
        return Items([self.inputs.read(x, "item", i) for i in range(length)], list, ir.Block())

    def _buffers(self, x: Object, changes: bool = False) -> Buffered:
        ir.assume(("changed" if changes else "read", x.path))
        if x not in self.buffered:
            is_read = ("read", x.path) in self.facts
            with ir.inside(self.inputs.block):
                if is_read:
                    values, tags, count, width = bound(self.inputs.read(x, "numbers"))
                else:
                    sites, count, width = map(ir.BufferSite, (float64, int64)), 0, 0
                    values, tags = (
                        ir.emit(ir.BUFFER, out=Reg(int64, s.dtype), site=s) for s in sites
                    )
                counts = ScalarSlot(int64), ScalarSlot(int64)
                for slot in counts:
                    ir.emit(ir.STORE, slot, 0, count)
            self.buffered[x] = Buffered(values, tags, counts, is_read, width)
        ir.check(not (changes and self.buffered[x].width), "it reads and changes a list of tuples")
        self.buffered[x].is_changed |= changes
        return self.buffered[x]

    def length(self, x: Object) -> Operand:
        items = self.items(x)
        return ir.load(self._buffers(x).counts[0]) if items is None else len(items.items)

    def get(self, x: Object, key: Symbolic) -> Symbolic:
        buffers = self._buffers(x)
        i, width = checked(integer(key), ir.load(buffers.counts[0])), buffers.width
        row = [self._number(buffers, ir.add(ir.times(i, width), k)) for k in range(width)]
        return Items(row) if width else self._number(buffers, i)

    def _number(self, buffers: Buffered, i: Operand) -> Scalar:
        tag = ir.load(buffers.tags, i)
        flags = (
            ir.convert(ir.apply("bitwise_and", tag, bit), bool_) for bit in (IS_NUMPY, IS_INTEGER)
        )
        return Scalar(ir.load(buffers.values, i), float64, *flags)

    def set(self, x: Object, key: Symbolic, item: Symbolic) -> None:
        ir.assume(("read", x.path))
        buffers = self._buffers(x, changes=True)
        i = checked(integer(key), ir.load(buffers.counts[0]))
        for pointer, value in zip((buffers.values, buffers.tags), _encoded(item), strict=True):
            ir.emit(ir.STORE, pointer, i, value)

    def append(self, x: Object, item: Symbolic) -> None:
        buffers = self._buffers(x, changes=True)
        if isinstance(item, Items) and item.kind is tuple and not buffers.is_read:
            self._push(buffers, 1, TUPLE, len(item.items))
            for part in item.items:
                self.append(x, part)
        elif isinstance(item, ArrayView) and not buffers.is_read:
            self._append_array(buffers, item)
        else:
            for which, value in enumerate(_encoded(item)):
                self._push(buffers, which, value)

    def _room(self, buffers: Buffered, which: int, count: Operand) -> Operand:
        start = ir.load(buffers.counts[which])
        ir.emit(ir.STORE, buffers.counts[which], 0, end := ir.add(start, count))
        ir.emit(ir.RESERVE, (buffers.values, buffers.tags)[which], end)
        return start

    def _push(self, buffers: Buffered, which: int, *items: Operand) -> None:
        start = self._room(buffers, which, len(items))
        for k, item in enumerate(items):
            ir.emit(ir.STORE, (buffers.values, buffers.tags)[which], ir.add(start, k), item)

    def _append_array(self, buffers: Buffered, x: ArrayView) -> None:
        """The list gets a copy, which is right as long as the array does not change afterwards.

        So its buffer is marked, until it is used for a new array. The mark also tells which item
        of the list is the same object as a variable's array.
        """
        ir.check(
            x.is_whole and x.is_c_order and x.dtype == float64, "it appends a view, or no float64"
        )
        ir.assume("marks")
        marks = ir.builder.get().marks
        ir.check(ir.apply("equal", ir.load(marks, x.pointer), 0), "it appends one array twice")
        place = list(self.buffered.values()).index(buffers) + 1
        ir.emit(ir.STORE, marks, x.pointer, ir.add(place << 40, ir.load(buffers.counts[1])))
        self._push(
            buffers, 1, ir.add(ARRAY, _tag((is_active(x.pointer), IS_TRACED))), x.ndim, *x.shape
        )
        start = self._room(buffers, 0, ir.times(*x.shape))
        copy = ArrayView(buffers.values, start, x.shape, x.strides)
        with each(x.shape) as index:
            ir.emit(ir.STORE, copy.pointer, copy.position(index), cast(x.element(index), float64))
