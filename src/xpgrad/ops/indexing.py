"""Reading and writing parts of arrays. Every view, index and assignment is one of these two ops.

A part is selected by a path of view steps, and then by integer arrays for its leading axes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Array, Namespace, Shape, Value, shape_of
from xpgrad.core.op import Op, Parents
from xpgrad.core.symbols import hint
from xpgrad.ops.creation import count_up, full_like
from xpgrad.ops.scatter import assign, duplicate, flat_positions, gather, scatter
from xpgrad.ops.view_steps import Path, Permute, Reshape, Slice, moving, selected, within_bounds


class SparseCotangent(NamedTuple):
    """A cotangent that is zero outside one part. Adding it takes time only for that part."""

    value: Value
    path: Path
    indices: Sequence[Value]


class Cell:
    """A mutable holder of a value, with copy-on-write. It backs tensors and gradient sums.

    While `exclusive` is set, nobody else holds the array, so a write may happen in place.
    """

    __slots__ = ("__weakref__", "copied", "exclusive", "source", "value", "version")
    source: Any  # set only for the result of `detach()`: see `tensors/detached.py`

    def __init__(self, value: Value, exclusive: bool = False) -> None:
        self.value = value
        self.exclusive = exclusive
        self.version = self.copied = 0

    def share(self, part: Value) -> Value:
        """Return `part`, a view of the value, such that later writes to the cell cannot change it.

        While the cell is exclusive, the part is copied. Once those copies add up to the whole
        array, it is cheaper to give up `exclusive` and copy once at the next write.
        """
        if self.exclusive:
            self.copied += hint(math.prod(part.shape))
            self.exclusive = self.copied < hint(math.prod(self.value.shape))
        return read(part, path=(), copy=True) if self.exclusive else part

    def replace(self, value: Value, exclusive: bool = False) -> None:
        self.value, self.exclusive, self.copied = value, exclusive, 0
        self.version += 1

    def write(
        self, update: Value, path: Path, indices: Sequence[Value] = (), add: bool = False
    ) -> None:
        written = write(self.value, update, *indices, path=path, add=add, reuse=self.exclusive)
        self.replace(written, exclusive=True)


class Read(Op):
    """A part of `x`. Without indices, it shares memory with `x` unless `copy` is set."""

    def portable(
        self, xp: Namespace, /, x: Array, *indices: Array, path: Path, copy: bool = False
    ) -> Array:
        for step in path:
            x = step.take(xp, x)
        if indices:
            return gather(x, *indices)
        return duplicate(x) if copy else x

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return [None, *values[1:-1]]

    def vjp(
        self, g: Value, saved: list[Value], parents: object, /, *, path: Path, copy: bool = False
    ) -> list[Value]:
        undo = [step.inverse() for step in reversed(path) if not isinstance(step, Slice)]
        if len(saved) > 1 or len(undo) < len(path):
            return [SparseCotangent(g, path, saved[1:])]
        return [self(g, path=tuple(undo))]

    def jvp(self, tangents: list[Value], values: list[Value], /, **params: Any) -> Value:
        return self(tangents[0], *values[1:-1], **params)

    def batch(
        self, values: list[Value], batched: list[bool], /, *, path: Path, copy: bool = False
    ) -> Value:
        x, *indices = values
        if indices:
            indices = _batch_indices(indices, batched[1:], x.shape[0] if batched[0] else None)
        if batched[0]:
            path = tuple(step.batched(x.shape[0]) for step in path)
        return self(x, *indices, path=path, copy=copy)


class Write(Op):
    """`x` with `update` stored in, or added to, one part. `reuse` allows overwriting `x`."""

    takes_cell = True

    def portable(
        self,
        xp: Namespace,
        /,
        x: Array,
        update: Array,
        *indices: Array,
        path: Path,
        add: bool,
        reuse: bool,
    ) -> Array:
        wholes = [x if reuse else duplicate(x)]
        for step in path:
            wholes.append(step.take(xp, wholes[-1]))
        if indices:
            part = scatter(wholes.pop(), update, *indices, add=add)
        else:
            part = assign(wholes.pop(), update, key=(...,), add=add)
        for step in reversed(path):  # this copies nothing where the part is a view
            part = step.put_back(xp, wholes.pop(), part)
        return part

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return [None, None, *values[2:-1]]

    def vjp(
        self,
        g: Value,
        saved: list[Value],
        parents: Parents,
        /,
        *,
        path: Path,
        add: bool,
        reuse: bool,
    ) -> list[Value]:
        """The update gets g[part], and `x` gets g with that part zeroed. `g` may be a `Cell`."""
        cell, indices, part = g if isinstance(g, Cell) else Cell(g), saved[2:], None
        if parents[1] is not None:
            part = read(cell.value, *indices, path=path, copy=cell.exclusive)
            if indices and not add:
                part = _last_writes_only(part, read(cell.value, path=path).shape, indices)
        if parents[0] is not None and not add:
            cell.write(0, path, indices)
        return [cell, part]

    def jvp(
        self, tangents: list[Value], values: list[Value], /, *, path: Path, add: bool, reuse: bool
    ) -> Value:
        whole, update = tangents[:2]
        if whole is None:
            whole, reuse = full_like(values[-1], 0), True
        update = 0 if update is None else update
        return self(whole, update, *values[2:-1], path=path, add=add, reuse=reuse)

    def batch(
        self, values: list[Value], batched: list[bool], /, *, path: Path, add: bool, reuse: bool
    ) -> Value:
        x, update, *indices = values
        size = values[batched.index(True)].shape[0]
        if not batched[0]:
            copies = Cell(full_like(x, 0, (size, *x.shape)), exclusive=True)
            copies.write(x, ())
            x, reuse = copies.value, True
        path = tuple(step.batched(size) for step in path)
        ndim = read(x, path=path).ndim
        if indices:
            indices = _batch_indices(indices, batched[2:], size)
            ndim += indices[0].ndim - len(indices)
        if batched[1]:
            update = pad_batch(update, ndim)
        return self(x, update, *indices, path=path, add=add, reuse=reuse)


class LastWrites(Op):
    """For each index, whether it is the last to name its position, so that its write survives."""

    differentiable = False

    def portable(self, xp: Namespace, /, *indices: Array, sizes: Shape) -> Array:
        positions = flat_positions(xp, indices, sizes)
        line = xp.reshape(positions, (-1,))
        order = xp.argsort(line, stable=True)
        ranks = xp.searchsorted(xp.take(line, order), line, side="right") - 1
        is_last = xp.take(order, ranks) == xp.arange(line.shape[0], device=line.device)
        return xp.reshape(is_last, positions.shape)

    def batch(self, values: list[Value], batched: list[bool], /, *, sizes: Shape) -> Value:
        size = values[batched.index(True)].shape[0]
        return self(*_batch_indices(values, batched, size), sizes=(size, *sizes))


read, write, last_writes = Read("read"), Write("write"), LastWrites("last_writes")


def _batch_indices(indices: list[Value], batched: list[bool], size: int | None) -> list[Value]:
    """Align indices behind a batch axis. Given `size`, also index the array's own batch axis."""
    if size is None:
        return align_batch(indices, batched)
    examples = count_up(length=size, device=device_of(indices[0]))
    return align_batch([examples, *indices], [True, *batched])


def _last_writes_only(part: Value, shape: Shape, indices: Sequence[Value]) -> Value:
    """Zero the cotangent of each update that a later update at the same index overwrote."""
    from xpgrad.ops.pointwise import where  # `pointwise` imports this module

    if all(math.prod(index.shape) == 1 for index in indices):
        return part
    won = last_writes(*indices, sizes=tuple(shape[: len(indices)]))
    return where(reshape(won, (*won.shape, *[1] * (part.ndim - won.ndim))), part, 0)


def identity(x: Value) -> Value:
    """`x`, passed through an op: a running trace adds a node, and a paused trace unboxes it."""
    return read(x, path=())


def reshape(x: Value, shape: Shape) -> Value:
    """Reshape to a shape that is given in full, with no -1."""
    before = x.shape
    is_same = len(before) == len(shape) and before == shape  # `==` alone would guard symbols
    return x if is_same else read(x, path=(Reshape(before, shape),))


def permute_dims(x: Value, axes: Sequence[int]) -> Value:
    return read(x, path=(Permute(tuple(axes)),))


def moveaxis(x: Value, source: int, destination: int) -> Value:
    ndim = x.ndim
    source, destination = source % ndim, destination % ndim
    return x if source == destination else read(x, path=(moving((source,), (destination,), ndim),))


_TRANSPOSE = (Permute((1, 0)),)


def matrix_transpose(x: Value) -> Value:
    return read(x, path=_TRANSPOSE) if x.ndim == 2 else moveaxis(x, -1, -2)


def narrow(x: Value, axis: int, span: slice) -> Value:
    """`x[span]` along one axis."""
    axis %= x.ndim
    key = (*[slice(None)] * axis, within_bounds(*selected(span, x.shape[axis])), ...)
    return read(x, path=(Slice(key),))


def pad_batch(x: Value, ndim: int) -> Value:
    """Insert axes of length 1 after the batch axis, so that examples broadcast from the right."""
    return reshape(x, (x.shape[0], *[1] * (ndim - x.ndim), *x.shape[1:]))


def align_batch(values: list[Value], batched: list[bool]) -> list[Value]:
    """Pad the batched values, so that they broadcast against the others example by example."""
    pairs = list(zip(values, batched, strict=True))
    ndim = 1 + max(len(shape_of(x)) - flag for x, flag in pairs)
    return [pad_batch(x, ndim) if flag else x for x, flag in pairs]
