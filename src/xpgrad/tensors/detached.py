"""`detach()`: a snapshot whose writes also reach the tensor that it came from, as in PyTorch."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from xpgrad.autodiff.modes import ALL_PAUSED, NOTHING_PAUSED, run_paused
from xpgrad.core.boxes import Box, Value
from xpgrad.core.errors import GradientError
from xpgrad.ops.indexing import Cell
from xpgrad.ops.pointwise import add, isfinite, stop_gradient, subtract, where
from xpgrad.ops.view_steps import Path, ViewStep
from xpgrad.tensors import writes
from xpgrad.tensors.tape import strip_finished_traces
from xpgrad.tensors.tensor import Tensor, wrap_mutable
from xpgrad.tensors.views import ReadOnlyStep, View

Steps = tuple[ViewStep | ReadOnlyStep | None, ...]


class Source(NamedTuple):
    """Where a snapshot came from. The reference is weak, so that it keeps no graph alive."""

    cell: weakref.ref[Cell]
    steps: Steps  # from that cell to the view that was detached
    version: int


class DetachedCell(Cell):
    __slots__ = ()


def steps_of(x: Tensor) -> Steps:
    return () if x._view is None else tuple([view.step for view in x._view.lineage()])


def source_of(cell: Cell) -> Source | None:
    source = getattr(cell, "source", None) if type(cell) is DetachedCell else None
    return source if source and source.cell() is not None else None


def detach(x: Tensor) -> Tensor:
    snapshot, cell = x._constant(), x._cell
    if type(cell) is writes.FrozenCell:
        snapshot._cell.__class__ = writes.FrozenCell
    elif (x._is_mutable or x.ndim) and (x._view is None or x._view.is_writeable()):
        origin = source_of(cell) or Source(weakref.ref(cell), (), cell.version)
        snapshot._cell.__class__ = DetachedCell
        snapshot._cell.source = Source(origin.cell, origin.steps + steps_of(x), origin.version)
    return snapshot


def store(x: Tensor, value: Value, path: Path, indices: Sequence[Value], adds: bool) -> None:
    """`writes.store` for a detached tensor, or a view of one."""
    source = source_of(x._cell)
    if source is None or (cell := source.cell()) is None:  # nobody could see the write there
        x._cell.__class__ = Cell
        return writes.store_in_cell(x, value, path, indices, adds)
    if cell.version != source.version:
        raise GradientError(
            "A write to a .detach() also changes the tensor that it came from, but that has "
            "changed since. Write to a new .detach() of it, or keep a .detach().copy() instead."
        )
    writes.store_in_cell(x, value, path, indices, adds)
    old, steps = strip_finished_traces(cell.value), source.steps + steps_of(x)
    if isinstance(old, Box) and old.trace.level > 0:  # a transform follows the source
        run_paused(NOTHING_PAUSED, _swap_numbers, _view(cell, steps, NOTHING_PAUSED), x)
    else:
        writes.store_in_cell(_view(cell, steps, ALL_PAUSED), value, path, indices, adds)
    x._cell.source = source._replace(version=cell.version)


def _view(cell: Cell, steps: Steps, paused: int) -> Tensor:
    x = wrap_mutable(None)
    x._cell = cell
    for step in (None, *steps):
        x._view = View(x._view, step, paused)
    return x


def _swap_numbers(target: Tensor, numbers: Tensor) -> None:
    """Set `target` to `numbers + (target - stop_gradient(target))`, which keeps its derivative."""
    old = target._share()
    finite = where(isfinite(old), old, False)
    zero = subtract(finite, stop_gradient(finite)) if target.dtype.kind != "b" else False
    writes.store_in_cell(target, add(stop_gradient(numbers._share()), zero), (), (), False)
