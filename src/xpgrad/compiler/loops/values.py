"""What a Python value is while its loop is translated: a number, an array or a sequence.

None, strings and known functions stand for themselves. `inputs` has the user's other objects.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from xpgrad.compiler.loops import ir
from xpgrad.compiler.loops.ir import Operand, Reg, UnsupportedError
from xpgrad.core.dtypes import DType, bool_, float64, int64

Symbolic: TypeAlias = Any  # one of the classes below, or a constant
Index = Sequence[Operand]
MAX_ELEMENTS = 2.0**40


@dataclass(frozen=True, eq=False)
class Pair:
    """The operands of a complex number."""

    real: Operand
    imag: Operand

    def __bool__(self) -> bool:
        raise UnsupportedError("it takes a complex number for a real one")

    __float__ = __bool__


class PairSite(ir.BufferSite):
    """A site of complex arrays. Its dtype is that of their parts."""


def parts_of(dtype: DType) -> DType:
    return dtype.type(0).real.dtype


@dataclass(frozen=True, eq=False)
class Scalar:
    """A number. Its Python type may depend on the path taken, as after `s = 0` and `s += x`."""

    value: Operand
    dtype: DType
    is_numpy: Operand = False  # or else it is one of Python's numbers
    is_integer: Operand = False  # although it is held as a float64
    shape, ndim = (), 0

    @staticmethod
    def of(x: Operand, is_numpy: bool = False) -> Scalar:
        if type(x) is int and abs(x) >= 2**63:
            raise UnsupportedError("an integer needs more than 64 bits")
        if type(x) is complex:
            return Scalar(Pair(x.real, x.imag), np.dtype(complex), is_numpy)
        return Scalar(x, x.dtype if isinstance(x, Reg) else np.dtype(type(x)), is_numpy)

    def element(self, index: Index) -> Operand:
        return self.value


class Array:
    shape: tuple[Operand, ...]
    dtype: DType
    is_c_order: bool  # NumPy's array would have its longest stride first

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def element(self, index: Index) -> Operand:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class ArrayView(Array):
    """An array in a buffer."""

    pointer: Reg
    offset: Operand
    shape: tuple[Operand, ...]
    strides: tuple[Operand, ...]
    is_c_order: bool = True
    is_contiguous: bool = False
    is_whole: bool = False  # the very array that owns the buffer
    is_complex: bool = False  # then positions count pairs of the buffer's elements
    is_writeable: bool = True

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        assert self.pointer.element is not None
        return np.result_type(self.pointer.element, 1j) if self.is_complex else self.pointer.element

    def position(self, index: Index) -> Operand:
        return ir.add(self.offset, *map(ir.times, index, self.strides))

    def element(self, index: Index) -> Operand:
        return self.load(self.position(index))

    def load(self, at: Operand) -> Operand:
        if not self.is_complex:
            return ir.load(self.pointer, at)
        return Pair(*(ir.load(self.pointer, ir.add(ir.times(at, 2), k)) for k in range(2)))

    def store(self, at: Operand, x: Operand, how: ir.Statement = ir.STORE) -> None:
        for k, part in enumerate((x.real, x.imag) if self.is_complex else (x,)):
            ir.emit(how, self.pointer, ir.add(ir.times(at, 1 + self.is_complex), k), part)

    def is_like(self, other: ArrayView) -> bool:
        mine, theirs = ((x.pointer, x.offset, *x.shape, *x.strides) for x in (self, other))
        is_alike = len(mine) == len(theirs) and self.dtype == other.dtype
        return is_alike and all(map(ir.same, mine, theirs))


class Lazy(Array):
    """An array expression, whose elements are computed in the loop that uses them.

    It is pending until something uses it, and `flush` stores it before memory can change. `reads`
    has the views that it reads, each with whether it reads only the element at its own index.
    """

    def __init__(
        self,
        shape: Index,
        dtype: DType,
        element: Callable[[Index], Operand],
        operands: Sequence[Symbolic] = (),
        is_aligned: bool = False,
        is_c_order: bool = True,
    ) -> None:
        self.shape, self.dtype, self.compute = tuple(shape), dtype, element
        self.is_c_order = is_c_order or self.ndim < 2
        self.stored: ArrayView | None = None
        self.reads = [
            (view, is_aligned and flag and x.ndim == self.ndim)
            for x in operands
            for view, flag in take(x)
        ]
        ir.builder.get().pending.append(self)

    def element(self, index: Index) -> Operand:
        return self.compute(index) if self.stored is None else self.stored.element(index)


def take(x: Symbolic) -> list[tuple[ArrayView, bool]]:
    """Note that `x` is being used, and give the views that it reads."""
    if isinstance(x, Lazy) and x.stored is None:
        pending = ir.builder.get().pending
        pending[:] = [other for other in pending if other is not x]
        return x.reads
    x = x.stored if isinstance(x, Lazy) else x
    return [(x, True)] if isinstance(x, ArrayView) else []


def stored(x: Symbolic) -> Symbolic:
    """`x`, or if it is an array expression, a new array with its elements."""
    if not isinstance(x, Lazy):
        return x
    if x.stored is None:
        take(x)
        x.stored = copy_of(x, x.is_c_order)
    return x.stored


def flush() -> None:
    while pending := ir.builder.get().pending:
        stored(pending[0])


def c_strides(shape: Index) -> tuple[Operand, ...]:
    return tuple(ir.times(*shape[axis + 1 :]) for axis in range(len(shape)))


def allocate(shape: Index, dtype: DType, is_c_order: bool = True) -> ArrayView:
    """A new array, of which the caller stores every element."""
    extent = ir.times(*(ir.convert(length, float64) for length in shape), 1.0)
    ir.check(ir.apply("less", extent, MAX_ELEMENTS), "an array is too large")
    is_complex = dtype.kind == "c"
    size, kind = ir.times(*shape, 1 + is_complex), PairSite if is_complex else ir.BufferSite
    site = kind(parts_of(dtype), size=None if isinstance(size, Reg) else size)
    pointer = ir.emit(ir.BUFFER, out=Reg(int64, site.dtype), site=site)
    ir.emit(ir.RESERVE, pointer, size)
    if (marks := ir.builder.get().marks) is not None:
        ir.emit(ir.STORE, marks, pointer, 0)
    return ArrayView(pointer, 0, tuple(shape), c_strides(shape), is_c_order, True, True, is_complex)


@contextmanager
def each(shape: Index, is_vector: bool = True) -> Iterator[list[Operand]]:
    """Nested loops over all indices. With `is_vector`, the last may run in any order."""
    used = [axis for axis, length in enumerate(shape) if length != 1]
    with ExitStack() as loops:
        yield [
            loops.enter_context(ir.loop(n, is_vector, axis != used[-1])) if n != 1 else 0
            for axis, n in enumerate(shape)
        ]


def copy_of(x: Array, is_c_order: bool = True) -> ArrayView:
    new = allocate(x.shape, x.dtype, is_c_order)
    with each(x.shape) as index:
        new.store(new.position(index), x.element(index))
    return new


def broadcast_shape(*shapes: Index) -> tuple[Operand, ...]:
    """A length that is known only at run time must be equal to the others, and not 1."""
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        lengths = [s[axis] for s in shapes if len(s) >= -axis and s[axis] != 1] or [1]
        for length in lengths[1:]:
            ir.check(ir.apply("equal", length, lengths[0]), "the shapes of two arrays differ")
        result.append(min(lengths, key=lambda length: isinstance(length, Reg)))
    return tuple(result)


def element_at(x: Symbolic, index: Index) -> Operand:
    """An element of `x`, broadcast to the shape that `index` belongs to."""
    own = index[len(index) - x.ndim :]
    return x.element([0 if n == 1 else i for i, n in zip(own, x.shape, strict=True)])


def is_stretched(x: Symbolic, shape: Index) -> bool:
    return sum(n != 1 for n in x.shape) < sum(n != 1 for n in shape)


@dataclass(frozen=True, eq=False)
class Items:
    """A tuple, or a list that the loop has made."""

    items: list[Symbolic]
    kind: type = tuple
    block: ir.Block = field(default_factory=lambda: ir.builder.get().blocks[-1])


@dataclass(frozen=True, eq=False)
class Stream:
    """A range, or an iterator. `finish` runs after a loop over it."""

    count: Operand
    item: Callable[[Operand], Symbolic]
    is_iterator: bool = True
    finish: Callable[[], object] = lambda: None
    block: ir.Block = field(default_factory=lambda: ir.builder.get().blocks[-1])


@dataclass(frozen=True, eq=False)
class Unknown:
    """A value that native code can pass over, but not use."""

    reason: str


UNBOUND = Unknown("a variable has no value")


def truth(x: Symbolic) -> Operand:
    if isinstance(x, Array) and all(length == 1 for length in x.shape):
        x = Scalar(stored(x).element([0] * x.ndim), x.dtype)
    if isinstance(x, Scalar):
        return ir.convert(x.value, bool_)
    if x is None or isinstance(x, str | Items):
        return bool(getattr(x, "items", x))
    raise UnsupportedError("it tests the truth of an array or an object")


def integer(x: Symbolic) -> Operand:
    """`operator.index(x)`."""
    if isinstance(x, Scalar) and x.dtype.kind in "iuf":
        ir.check(x.dtype.kind != "f" or x.is_integer, "an index or a length is no integer")
        return ir.convert(x.value, int64)
    raise UnsupportedError("an index or a length is no integer")


def constant_integer(x: Symbolic, what: str) -> int:
    return ir.constant(integer(x), what)
