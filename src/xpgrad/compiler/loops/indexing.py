"""Reading and writing parts of arrays. Every position is checked before it reaches memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from xpgrad.compiler.loops import ir
from xpgrad.compiler.loops.arithmetic import cast, mapped, operand
from xpgrad.compiler.loops.ir import Operand, ScalarSlot
from xpgrad.compiler.loops.values import (
    Array,
    ArrayView,
    Index,
    Items,
    Lazy,
    Scalar,
    Symbolic,
    allocate,
    constant_integer,
    copy_of,
    each,
    element_at,
    flush,
    integer,
    stored,
    take,
)
from xpgrad.core.dtypes import bool_, int64


def from_end(i: Operand, length: Operand) -> Operand:
    return ir.apply("where", ir.apply("less", i, 0), ir.add(i, length), i)


def checked(i: Operand, length: Operand) -> Operand:
    i = from_end(i, length)
    is_inside = ir.apply("logical_and", ir.apply("less_equal", 0, i), ir.apply("less", i, length))
    ir.check(is_inside, "an index is out of bounds")
    return i


def range_length(start: Operand, stop: Operand, step: Operand) -> Operand:
    last = ir.apply(
        "subtract", ir.add(stop, step), ir.apply("where", ir.apply("less", 0, step), 1, -1)
    )
    return ir.apply("maximum", ir.apply("floor_divide", ir.apply("subtract", last, start), step), 0)


def slice_bounds(key: slice, length: Operand) -> tuple[Operand, Operand, int]:
    """The first index, the count and the step, as `slice.indices` has them."""
    step = 1 if key.step is None else constant_integer(key.step, "a slice's step")
    ir.check(0 < abs(step) < 2**31, "a slice's step is zero")
    first, end = (x if x is None else integer(x) for x in (key.start, key.stop))
    first = 0 if first is None else first
    is_one = type(first) is int and end == (first + 1 or None)
    if is_one and step == 1 and isinstance(length, ir.Reg):  # only a constant 1 can broadcast
        return checked(first, length), 1, 1
    low, high = (0, length) if step > 0 else (-1, ir.add(length, -1))

    def bound(x: Symbolic, default: Operand) -> Operand:
        if x is None:
            return default
        return ir.apply("minimum", ir.apply("maximum", from_end(integer(x), length), low), high)

    start, stop = map(bound, (key.start, key.stop), (low, high)[:: 1 if step > 0 else -1])
    is_all = key.start is None and key.stop is None and abs(step) == 1
    return start, length if is_all else range_length(start, stop, step), step


@dataclass
class _IndexedPart:
    """The elements that index arrays or a mask choose. They may repeat."""

    base: ArrayView
    shape: tuple[Operand, ...]
    position: Callable[[Index], Operand]
    is_leading: bool


def _axes_used(part: Symbolic) -> int:
    if isinstance(part, Array) and part.dtype == bool_:
        return part.ndim
    return part is not None and part is not ...


def _parts(x: ArrayView, key: Symbolic) -> list[Symbolic]:
    parts = key.items if isinstance(key, Items) and key.kind is not list else [key]
    parts = [operand(part) if isinstance(part, Items) else part for part in parts]
    missing, gaps = x.ndim - sum(map(_axes_used, parts)), [p is ... for p in parts]
    ir.check(missing >= 0 and sum(gaps) < 2, "an array has too many indices")
    at = gaps.index(True) if any(gaps) else len(parts)
    return [*parts[:at], *[slice(None)] * missing, *parts[at + 1 :]]


def _locate(x: ArrayView, key: Symbolic) -> ArrayView | _IndexedPart:
    parts, offset, axis = _parts(x, key), x.offset, 0
    axes: list[tuple[Operand, Operand]] = []
    arrays, first = [], None
    for part in parts:
        span = slice(axis, axis := axis + _axes_used(part))
        if part is None:
            axes.append((1, 0))
        elif isinstance(part, slice):
            start, count, step = slice_bounds(part, x.shape[span][0])
            offset = ir.add(offset, ir.times(start, x.strides[span][0]))
            axes.append((count, ir.times(step, x.strides[span][0])))
        elif isinstance(part, Array):
            first = len(axes) if first is None else first
            arrays.append(_offsets(part, x.shape[span], x.strides[span]))
        else:
            offset = ir.add(
                offset, ir.times(checked(integer(part), x.shape[span][0]), x.strides[span][0])
            )
    is_row = all(isinstance(part, Scalar) or part == slice(None) for part in parts)
    is_row &= not any(isinstance(part, Scalar) for part in parts[x.ndim - len(axes) :])
    shape, strides = tuple(n for n, _ in axes), tuple(stride for _, stride in axes)
    flags = x.is_c_order or len(axes) < 2, x.is_contiguous and is_row, False, x.is_complex
    view = ArrayView(x.pointer, offset, shape, strides, *flags, x.is_writeable)
    if first is None:
        return view
    places = [k for k, part in enumerate(parts) if isinstance(part, Array | Scalar)]
    ir.check(places[-1] - places[0] < len(places), "index arrays have slices between them")
    ir.check(len(places) < 2 or not _has_ellipsis(key), "index arrays stand beside an ellipsis")
    offsets = arrays[0] if len(arrays) == 1 else stored(mapped(ir.add, arrays, int64))
    end = first + offsets.ndim

    def position(index: Index) -> Operand:
        return ir.add(
            offsets.element(index[first:end]), view.position([*index[:first], *index[end:]])
        )

    return _IndexedPart(view, (*shape[:first], *offsets.shape, *shape[first:]), position, not first)


def _has_ellipsis(key: Symbolic) -> bool:
    return any(part is ... for part in (key.items if isinstance(key, Items) else [key]))


def _offsets(key: Array, lengths: Index, strides: Index) -> ArrayView:
    """A new array with the offset of each element that an index array or a mask chooses."""
    ir.check(key.ndim > 0 and key.dtype.kind != "f", "an index array is 0-d, or holds floats")
    take(key)
    if key.dtype != bool_:
        offsets = allocate(key.shape, int64)
        with each(key.shape, is_vector=False) as index:
            i = checked(cast(key.element(index), int64), lengths[0])
            ir.emit(ir.STORE, offsets.pointer, offsets.position(index), ir.times(i, strides[0]))
        return offsets
    for mine, theirs in zip(key.shape, lengths, strict=True):
        ir.check(ir.apply("equal", mine, theirs), "a mask has another shape than its array")
    offsets, count = allocate([ir.times(*key.shape)], int64), ScalarSlot(int64)
    ir.emit(ir.STORE, count, 0, 0)
    with each(key.shape, is_vector=False) as index:  # each offset is stored, to avoid a branch
        ir.emit(ir.STORE, offsets.pointer, ir.load(count), ir.add(*map(ir.times, index, strides)))
        ir.emit(ir.ADD_TO, count, 0, ir.convert(key.element(index), int64))
    return replace(offsets, shape=(ir.load(count),))


def get_item(array: Array, key: Symbolic) -> Symbolic:
    part = _locate(x := stored(array), key)
    if isinstance(part, ArrayView):
        return part if part.ndim or _has_ellipsis(key) else Scalar(part.element([]), x.dtype, True)

    def element(index: Index) -> Operand:
        return x.load(part.position(index))

    return Lazy(part.shape, x.dtype, element, [x], is_c_order=part.is_leading and x.is_c_order)


def set_item(array: Array, key: Symbolic, value: Symbolic, adds: bool = False) -> None:
    part, value = _locate(stored(array), key), operand(value)
    if isinstance(part, ArrayView) and not adds:
        write(part, value)
        return
    take(value)
    flush()
    value = copy_of(value) if isinstance(value, Array) else value
    target = part if isinstance(part, ArrayView) else part.base
    _prepare(target, part.shape, value)
    with each(part.shape, is_vector=False) as index:
        element = cast(element_at(value, index), target.dtype)
        target.store(part.position(index), element, ir.ADD_TO if adds else ir.STORE)


def _prepare(target: ArrayView, shape: Index, value: Scalar | Array) -> None:
    ir.check(target.is_writeable, "it writes to a read-only view")
    ir.check(value.ndim <= len(shape), "an array is stored in a smaller one")
    for mine, theirs in zip(value.shape[::-1], shape[::-1], strict=False):
        ir.check(
            mine == 1 or ir.apply("equal", mine, theirs), "an array is stored in another shape"
        )
    if (marks := ir.builder.get().marks) is not None:
        ir.check(ir.apply("equal", ir.load(marks, target.pointer), 0), "an array changes in a list")


def write(target: ArrayView, value: Scalar | Array) -> None:
    """`target[...] = value`. As in NumPy, all of `value` is read before any of it can change."""
    reads = take(value)
    flush()
    if isinstance(value, ArrayView) and value.is_like(target):
        return
    _prepare(target, target.shape, value)
    own = [
        is_aligned and x.is_like(target) for x, is_aligned in reads if x.pointer is target.pointer
    ]
    if not all(own):
        value = copy_of(value)  # type: ignore[arg-type]
    else:
        for x, _ in reads:
            may_be_same = (
                x.pointer is not target.pointer and x.pointer.element == target.pointer.element
            )
            if may_be_same and any(p.source.op is ir.LOAD for p in (x.pointer, target.pointer)):  # type: ignore[union-attr]
                ir.check(
                    ir.apply("not_equal", x.pointer, target.pointer), "two names share an array"
                )
    with each(target.shape) as index:
        target.store(target.position(index), cast(element_at(value, index), target.dtype))
