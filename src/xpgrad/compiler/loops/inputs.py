"""The user's objects, as the translator sees them. Each is read through the `Snapshot`."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from xpgrad.compiler.loops import ir
from xpgrad.compiler.loops.indexing import range_length
from xpgrad.compiler.loops.ir import BufferSite, Operand, Reg
from xpgrad.compiler.loops.snapshot import INTEGERS, Description, Draws, Snapshot
from xpgrad.compiler.loops.values import (
    UNBOUND,
    ArrayView,
    Items,
    PairSite,
    Scalar,
    Stream,
    Symbolic,
    Unknown,
    c_strides,
    integer,
    parts_of,
)
from xpgrad.core.dtypes import DType, bool_, float64, int64


@dataclass(eq=False)
class Object:
    """A list, a dict, a cell, a class or an instance, among others. `kind` says which."""

    kind: str
    index: int  # in the snapshot
    path: tuple[Hashable, ...]  # the reads that lead here, which a new translation repeats
    details: Description = ()


@dataclass(eq=False)
class Function:
    code: CodeType
    filename: str
    home: Object


@dataclass(eq=False)
class BoundMethod:
    function: Symbolic
    owner: Symbolic


def range_of(start: Operand, stop: Operand, step: Operand) -> Stream:
    ir.check(ir.apply("not_equal", step, 0), "a range's step is zero")
    for x in start, stop, step:
        fits = ir.apply("logical_and", ir.apply("less", -(2**61), x), ir.apply("less", x, 2**61))
        ir.check(fits, "a range is too long")
    count = range_length(start, stop, step)
    return Stream(count, lambda k: Scalar.of(ir.add(start, ir.times(k, step))), is_iterator=False)


class Inputs:
    """Each object's symbolic value. The loads for it go into `block`, which runs first."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.block = snapshot, ir.builder.get().blocks[0]
        self.reads: list[tuple[tuple[Any, ...], Description]] = []
        self.values: dict[Hashable, Symbolic] = {}
        self.objects: dict[int, Object] = {}
        self.pointers: dict[int, Reg] = {}
        self.draws: dict[Object, Draws] = {}

    def pointer(self, number: int, dtype: DType) -> Reg:
        if number not in self.pointers:
            kind = PairSite if dtype.kind == "c" else BufferSite
            site = kind(parts_of(dtype), number, is_input=True)
            with ir.inside(self.block):
                self.pointers[number] = ir.emit(ir.BUFFER, out=Reg(int64, site.dtype), site=site)
        return self.pointers[number]

    def read(
        self, parent: Object, how: str, key: Hashable = None, is_constant: bool = False
    ) -> Symbolic:
        path = (*parent.path, how, key)
        if path not in self.values:
            snapshot, state = self.snapshot, ir.builder.get()
            first = len(snapshot.integers)
            read = parent.index, how, key, is_constant or path in state.facts
            self.reads.append((read, description := snapshot.read(*read)))
            found = Object(description[0], len(snapshot.objects) - 1, path, description[1:])
            with ir.building(ir.BlockBuilder([self.block], state.origin, facts=state.facts)):
                self.values[path] = self._value(found, first)
        return self.values[path]

    def _integer(self, position: int, fact: Hashable = None) -> Reg:
        register = ir.load(self.pointer(INTEGERS, int64), position)
        register.fact = fact
        return register

    def _value(self, x: Object, first: int) -> Symbolic:
        last = len(self.snapshot.buffers) - 1
        match x.kind, x.details:
            case "constant", (kind, value):
                return Scalar.of(value) if kind in (bool, int) else value
            case "integer", (dtype, is_numpy, value):
                value = ir.convert(self._integer(first, x.path), dtype) if value is None else value
                return Scalar(value, dtype, is_numpy)
            case "float", (dtype,):
                view = ArrayView(self.pointer(last, dtype), 0, (), (), is_complex=dtype.kind == "c")
                if isinstance(value := view.element([]), Reg):
                    value.fact = "float"
                is_numpy = parts_of(dtype) != float64 or ir.convert(self._integer(first), bool_)
                return Scalar(value, dtype, is_numpy)
            case "numbers", (width,):
                values, tags = self.pointer(last - 1, float64), self.pointer(last, int64)
                return values, tags, self._integer(first), width
            case "draws", _:
                return self.pointer(last, float64), self._integer(first)
            case "array", details:
                return self._view(first, *details)
            case "unknown", (what,):
                return Unknown(f"it uses {what}")
        return UNBOUND if x.kind == "missing" else self._object(x)

    def _view(
        self,
        first: int,
        dtype: DType,
        number: int,
        lengths: tuple[int | None, ...],
        has_unit_stride: bool,
        flags: tuple[bool, bool, bool],
    ) -> ArrayView:
        shape = tuple(
            self._integer(first + 1 + k) if n is None else n for k, n in enumerate(lengths)
        )
        _, is_contiguous, is_whole = flags
        strides = c_strides(shape)
        if not is_contiguous:
            strides = tuple(self._integer(first + 1 + len(shape) + k) for k in range(len(shape)))
            strides = (*strides[:-1], 1) if has_unit_stride else strides
        offset = 0 if is_whole else self._integer(first)
        pointer = self.pointer(number, dtype)
        return ArrayView(pointer, offset, shape, strides, *flags, dtype.kind == "c")

    def _object(self, x: Object) -> Symbolic:
        def attributes(*names: str) -> list[Symbolic]:
            return [self.read(x, "attribute", name) for name in names]

        match x.kind, x.details:
            case "function", (code, filename):
                return Function(code, filename, x)
            case "tuple", (kind, length) if kind is not None:
                return Items([self.read(x, "item", i) for i in range(length)], kind)
            case "range", _:
                return range_of(*map(integer, attributes("start", "stop", "step")))
            case "slice", _:
                return slice(*attributes("start", "stop", "step"))
            case "method", _:
                return BoundMethod(*attributes("__func__", "__self__"))
            case "draw", (name,):
                return BoundMethod(name, *attributes("__self__"))
            case (("list" | "dict" | "cell" | "type" | "instance" | "generator"), (first, *_)):
                return self.objects.setdefault(first, x)
        return x
