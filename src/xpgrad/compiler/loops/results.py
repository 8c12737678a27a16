"""What a native run leaves behind: new values of variables, and changes to arrays and lists.

`encode` emits the instructions that store a symbolic value among the results, and `Results` makes
the object that Python would have had.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xpgrad.compiler.loops import ir
from xpgrad.compiler.loops.complex_numbers import as_pairs, from_pairs
from xpgrad.compiler.loops.inputs import Inputs
from xpgrad.compiler.loops.ir import Operand, UnsupportedError
from xpgrad.compiler.loops.lists import ARRAY, TUPLE, is_active
from xpgrad.compiler.loops.merging import Maybe
from xpgrad.compiler.loops.snapshot import (
    FLOAT_RESULTS,
    INTEGER_RESULTS,
    IS_INTEGER,
    IS_NUMPY,
    IS_TRACED,
    IS_UNCHANGED,
    MISSING,
    TAGS,
    Snapshot,
    layout_key,
)
from xpgrad.compiler.loops.values import ArrayView, Items, Scalar, Symbolic
from xpgrad.core.boxes import Box, Shape, Value, innermost
from xpgrad.core.dtypes import float64, int64
from xpgrad.dropin.lift.items import set_item
from xpgrad.dropin.lift.unread_items import part_of, unread_items
from xpgrad.dropin.strided_views import strided
from xpgrad.ops.indexing import Cell, reshape
from xpgrad.ops.pointwise import cast
from xpgrad.tensors.tensor import Tensor, wrap, wrap_mutable
from xpgrad.tensors.writes import store

Encoded = tuple[Any, ...]  # a kind, and where the parts are among the results
Layout = tuple[int, int, Shape, Shape]  # a buffer's number, an offset, a shape and strides
_TYPES = {tag: kind for kind, tag in TAGS.items()}


@dataclass
class Encoder:
    inputs: Inputs
    counts: list[int] = field(default_factory=lambda: [0, 0])  # of floats and of integers
    views: list[slice] = field(default_factory=list)

    def put(self, *parts: Operand, is_float: bool = False) -> slice:
        number, dtype = (FLOAT_RESULTS, float64) if is_float else (INTEGER_RESULTS, int64)
        pointer, start = self.inputs.pointer(number, dtype), self.counts[not is_float]
        self.counts[not is_float] += len(parts)
        for k, part in enumerate(parts):
            ir.emit(ir.STORE, pointer, start + k, ir.convert(part, dtype))
        return slice(start, start + len(parts))

    def encode(self, x: Symbolic) -> Encoded:
        if isinstance(x, Maybe):
            return "maybe", self.put(x.is_bound), self.encode(x.value)
        if isinstance(x, Scalar):
            parts = [x.value.real, x.value.imag] if x.dtype.kind == "c" else [x.value]
            place = self.put(*parts, is_float=x.dtype.kind in "fc")
            is_traced = ir.add(*(ir.convert(is_active(part), int64) for part in parts))
            return "number", self.put(x.is_numpy, x.is_integer, is_traced), place, x.dtype
        if isinstance(x, ArrayView) and (x.is_c_order or x.ndim < 2):
            offset, *strides = (ir.times(n, 1 + x.is_complex) for n in (x.offset, *x.strides))
            self.views.append(self.put(x.pointer, offset, *x.shape, *strides))
            return "view", self.views[-1], x.is_complex
        if isinstance(x, Items) and x.kind is tuple:
            return "tuple", *map(self.encode, x.items)
        if x is None or isinstance(x, str):
            return "constant", x
        raise UnsupportedError("it leaves a list, an object or a transposed array in a variable")


def layout_of(numbers: list[int]) -> Layout:
    ndim = len(numbers) // 2 - 1
    return numbers[0], numbers[1], tuple(numbers[2 : 2 + ndim]), tuple(numbers[2 + ndim :])


def extent(layout: Layout) -> int:
    """How many elements of its buffer a view needs."""
    _, offset, shape, strides = layout
    return (
        0
        if 0 in shape
        else offset + 1 + sum((n - 1) * max(s, 0) for n, s in zip(shape, strides, strict=True))
    )


def differs(a: np.ndarray, b: np.ndarray) -> Any:
    """Where the bits differ, so that a NaN equals itself."""
    return a.view(bits := f"u{a.itemsize}") != b.view(bits)


class Results:
    def __init__(
        self, snapshot: Snapshot, values: dict[int, Value], layouts: list[Layout], pairs: set[int]
    ) -> None:
        """`pairs` has the numbers of the buffers that hold complex numbers."""
        self.snapshot, self.pairs = snapshot, pairs
        self.values = dict(values)
        self.layouts = list(map(self._in_elements, layouts))
        self.integers: list[int] = values[INTEGER_RESULTS].tolist()
        self.storages = {storage.number: storage for storage in snapshot.storages.values()}
        for n in pairs & {*values}:
            shape = values[n].shape if n in self.storages else (values[n].shape[0] // 2, 2)
            self.values[n] = from_pairs(reshape(values[n], shape))
        self.flats: dict[int, Tensor | np.ndarray] = {}
        self.untraced: dict[int, list[slice]] = {}  # by buffer, the parts that `_plain` has given

    def _plain(self, number: int, start: int, stop: int) -> np.ndarray:
        """Numbers without derivatives, which may share their buffer with traced ones."""
        if isinstance(value := self.values[number], Box):
            self.untraced.setdefault(number, []).append(slice(start, stop))
        return innermost(value)[start:stop]

    def write_arrays(self, before: dict[int, np.ndarray]) -> None:
        for number, storage in self.storages.items():
            if number not in self.values:
                continue
            value = self.values[number]
            if isinstance(storage.owner, Cell):
                store(self._tensor_of(storage.owner), value)
            elif isinstance(value, Box):
                set_item(wrap(value), storage.memory, ...)
            else:  # only what has changed, as other threads may have written to the rest
                is_changed = differs(before[number], as_pairs(value))
                is_changed = is_changed.any(-1) if number in self.pairs else is_changed
                np.copyto(storage.memory, value, where=is_changed)

    def _tensor_of(self, cell: Cell) -> Tensor:
        whole = wrap_mutable(None)
        whole._cell, whole._is_real = cell, False
        return whole

    def decode(self, encoded: Encoded) -> Any:
        match encoded:
            case "maybe", flag, inner:
                return self.decode(inner) if self.integers[flag.start] else MISSING
            case "number", slice() as flags, place, dtype:
                return self._number(self.integers[flags], place.start, dtype)
            case "view", slice() as place, is_complex:
                layout = layout_of(self.integers[place])
                array: Any = self.array(self._in_elements(layout))
                is_part = not is_complex and array.dtype.kind == "c"
                return (array.imag if layout[1] % 2 else array.real) if is_part else array
            case "tuple", *items:
                return tuple(map(self.decode, items))
        return encoded[1]

    def _in_elements(self, layout: Layout) -> Layout:
        """A layout counts real numbers, of which a complex element has two."""
        number, offset, shape, strides = layout
        width = 2 if number in self.pairs else 1
        return number, offset // width, shape, tuple(stride // width for stride in strides)

    def _number(self, flags: list[int], place: int, dtype: Any) -> object:
        is_numpy, is_integer, is_traced = flags
        is_complex = dtype.kind == "c"
        if dtype.kind not in "fc":
            x = dtype.type(self.integers[place])
        elif is_traced and not is_integer:
            value = part_of(self.values[FLOAT_RESULTS], place, (2,) * is_complex)
            number = wrap(cast(from_pairs(value) if is_complex else value, dtype))
            number._is_weak_scalar = not is_numpy
            return number
        else:
            parts = self._plain(FLOAT_RESULTS, place, place + 1 + is_complex)
            x = (
                np.int64(*parts)
                if is_integer
                else dtype.type(complex(*parts) if is_complex else parts[0])
            )
        return x if is_numpy else x.item()

    def array(self, layout: Layout) -> object:
        """One object for each layout, so that aliases stay aliases."""
        arrays, key = self.snapshot.arrays, layout_key(*layout)
        if key not in arrays:
            number, offset, shape, strides = layout
            is_alone = all(layout_key(*x) == key for x in self.layouts if x[0] == number)
            is_alone &= number not in self.flats
            if number not in self.storages and is_alone and (0 in shape or _is_plain(layout)):
                arrays[key] = _array_of(self.values[number], 0, shape)
            elif isinstance(flat := self._flat(number), Tensor):
                arrays[key] = (
                    strided(flat, offset, shape, list(strides))
                    if 0 not in shape
                    else np.empty(shape, flat.dtype)
                )
            else:
                steps = [stride * flat.itemsize for stride in strides]
                arrays[key] = np.ndarray(
                    shape, flat.dtype, flat, offset * flat.itemsize * (0 not in shape), steps
                )
        return arrays[key]

    def _flat(self, number: int) -> Tensor | np.ndarray:
        if number not in self.flats:
            if (storage := self.storages.get(number)) is None:
                whole = _array_of(self.values[number], 0, self.values[number].shape)
            else:
                whole = (
                    self._tensor_of(storage.owner)
                    if isinstance(storage.owner, Cell)
                    else storage.memory
                )
            self.flats[number] = flat = whole.reshape(-1)
            if storage is not None and not storage.is_writeable:
                flat.setflags(write=False)
        return self.flats[number]

    def items(
        self, number: int, tags: np.ndarray, known: dict[int, int], old: list[Any]
    ) -> list[Any]:
        """A list's new items. `known` has the arrays that still exist, by their header's place."""
        if np.any(tags >= TUPLE):
            return list(self._records(number, tags.tolist(), known))
        starts = [0, *(np.flatnonzero(np.diff(tags)) + 1).tolist(), len(tags)]
        items, source = [], (self.values[number], ())
        for start, stop in zip(starts, starts[1:] if len(tags) else (), strict=False):
            tag = int(tags[start])
            if tag & IS_UNCHANGED:
                items += old[start:stop]
            else:
                items += self._numbers(number, source, range(start, stop), tag)
        return items

    def _numbers(self, number: int, source: tuple[Value, Shape], at: range, tag: int) -> list[Any]:
        if tag & IS_TRACED and not tag & IS_INTEGER:
            return unread_items(source, at, is_python=not tag & IS_NUMPY)
        return list(map(_TYPES[tag & ~IS_TRACED], self._plain(number, at.start, at.stop).tolist()))

    def _records(self, number: int, tags: list[int], known: dict[int, int]) -> Iterator[object]:
        """The items of a list that has tuples or arrays. `at` counts tags, and `start` numbers."""
        whole = self.values[number]
        at, start, source = 0, 0, functools.cache(lambda shape: (whole, shape))

        def record() -> object:
            nonlocal at, start
            header, first, tag = at, start, tags[at]
            if tag == TUPLE:
                at += 2
                return tuple([record() for _ in range(tags[header + 1])])
            if not tag & ARRAY:
                at, start = at + 1, start + 1
                return self._numbers(number, source(()), range(first, start), tag)[0]
            at += 2 + tags[header + 1]
            start += math.prod(shape := tuple(tags[header + 2 : at]))
            if header in known:
                return self.array((known[header], 0, shape, _c_strides(shape)))
            if tag & IS_TRACED and shape:
                return unread_items(source(shape), range(first, first + 1))[0]
            if tag & IS_TRACED:
                return _array_of(whole, first, shape)
            return _array_of(self._plain(number, first, start), 0, shape)

        while at < len(tags):
            yield record()


def _array_of(value: Value, start: int, shape: Shape) -> Tensor | np.ndarray:
    if isinstance(value, Box):
        return wrap_mutable(part_of(value, start, shape))
    return value[start : start + math.prod(shape)].reshape(shape).copy()


@functools.lru_cache(maxsize=64)
def _c_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[k + 1 :]) for k in range(len(shape)))


def _is_plain(layout: Layout) -> bool:
    number, _, shape, _ = layout
    return layout_key(*layout) == layout_key(number, 0, shape, _c_strides(shape))
