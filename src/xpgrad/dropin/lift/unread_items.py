"""The traced items that a native loop appends to a list. Each is a part of one long array.

An op for each would cost more than the whole loop. So an item reads its part only when it is first
used, and `np.array(items)` reads a run of unused items with one op.
"""

import gc
import math
from typing import Any

import numpy as np

from xpgrad.autodiff.modes import NOTHING_PAUSED, run_paused
from xpgrad.core.boxes import Shape, Value
from xpgrad.dropin.shadows import find_tensors
from xpgrad.ops.indexing import Cell, read, reshape
from xpgrad.ops.linear import concat
from xpgrad.ops.view_steps import Slice
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap

JOINING = {np.array, np.asarray, np.stack, np.sum, np.mean, np.var, np.std, np.max, np.min}


def part_of(flat: Value, start: int, shape: Shape) -> Value:
    if not shape:
        return read(flat, path=(Slice((start, ...)),))
    if math.prod(shape) < flat.shape[0]:
        flat = read(flat, path=(Slice((slice(start, start + math.prod(shape), 1), ...)),))
    return reshape(flat, shape)


class UnreadCell(Cell):
    """Until its first use, `source` has the long array and a shape, and `copied` the start."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name not in ("value", "exclusive", "version"):
            raise AttributeError(name)
        return getattr(self._read(), name)

    def replace(self, value: Value, exclusive: bool = False) -> None:
        self._read().replace(value, exclusive)

    def _read(self) -> Cell:
        flat, shape = self.source
        Cell.__init__(self, run_paused(NOTHING_PAUSED, part_of, flat, self.copied, shape))
        self.__class__, self.source = Cell, None  # type: ignore[assignment]
        return self


def unread_items(
    source: tuple[Value, Shape], starts: range, is_python: bool = False
) -> list[Tensor]:
    items, new = [], object.__new__
    # So many new objects would set off full garbage collections, which take longer than the loop.
    if pauses := len(starts) > 1000 and gc.isenabled():
        gc.disable()
    try:
        for start in starts:
            item = new(Tensor)
            item._cell = cell = new(UnreadCell)
            cell.source, cell.copied = source, start
            item._is_weak_scalar = is_python
            items.append(item)
    finally:
        if pauses:
            gc.enable()
    return items


def joined(items: object) -> object:
    """A list with a long run of unread items as one tensor, and anything else as it is."""
    if (
        type(items) is not list
        or len(items) < 8
        or type(middle := items[len(items) // 2]) is not Tensor
    ):
        return items
    if type(middle._cell) is not UnreadCell:
        return items
    source = flat, shape = middle._cell.source
    cells: list[Any] = [x._cell if type(x) is Tensor else None for x in items]
    starts = np.array(
        [x.copied if type(x) is UnreadCell and x.source is source else -1 for x in cells]
    )
    first, last = np.flatnonzero(starts >= 0)[[0, -1]].tolist()
    if (run := starts[first : last + 1]).min() < 0:
        return items
    ends = [find_tensors(part)[0] for part in (items[:first], items[last + 1 :])]
    if not all(_fits(x, shape) for part in ends for x in part):
        return items
    if np.all(np.diff(run) == (size := math.prod(shape))):
        value = part_of(flat, int(run[0]), (len(run), *shape))
    else:
        value = reshape(read(flat, run[:, None] + np.arange(size), path=()), (len(run), *shape))
    before, after = ([as_tensor(part)._share()] if part else [] for part in ends)
    return wrap(concat([*before, value, *after], 0))


def _fits(x: Any, shape: Shape) -> bool:
    if type(x) in (Tensor, np.ndarray, np.float64):
        return x.shape == shape and x.dtype == np.float64 and not getattr(x, "_is_real", False)
    return type(x) in (float, int) and not shape
