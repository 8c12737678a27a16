"""Writing to tensors. A write gives the cell a new value, so nothing that a trace saved changes."""

from collections.abc import Sequence

import numpy as np

from xpgrad.autodiff.batching import BatchBox
from xpgrad.autodiff.borrowed import unborrowed
from xpgrad.autodiff.modes import ALL_PAUSED, paused_below, run_paused
from xpgrad.autodiff.reverse import TAPE, ReverseBox
from xpgrad.core.adapters import device_of, mixed_devices
from xpgrad.core.boxes import CAPTURE_LEVEL, Box, Value
from xpgrad.core.errors import GradientError, ShapeError
from xpgrad.ops.indexing import Cell, identity
from xpgrad.ops.pointwise import cast
from xpgrad.ops.scatter import duplicate
from xpgrad.ops.view_steps import Path
from xpgrad.tensors import detached
from xpgrad.tensors.tape import node_of, off_tape, strip_finished_traces
from xpgrad.tensors.tensor import Tensor, wrap_mutable
from xpgrad.tensors.views import ReadOnlyStep, View, move_retain_grad

READ_ONLY = (
    "This tensor is a read-only snapshot, from state_dict() or of a weight that weight_norm, "
    "spectral_norm or a parametrization computes. Writing to it would not change the model. "
    "Use load_state_dict(), or write to the .data of one of the parameters() or to a .copy()."
)


class FrozenCell(Cell):
    """The cell of a `state_dict()` entry or a computed weight, where a write would be lost."""

    __slots__ = ()


def frozen(tensor: Tensor) -> Tensor:
    """A read-only snapshot of the tensor, which does not require grad."""
    snapshot = wrap_mutable(None)
    snapshot._cell = FrozenCell(tensor._constant()._share())
    if tensor._shard is not None:
        snapshot._shard = tensor._shard
    return snapshot


def update(tensor: Tensor, result: Tensor) -> Tensor:
    """Finish `tensor += other`, given `tensor + other`."""
    if not tensor._is_mutable and tensor.ndim == 0:
        return result  # as with NumPy's scalars
    if result.shape != tensor.shape:
        raise ShapeError(
            f"A result of shape {result.shape} cannot be stored in place in shape {tensor.shape}."
        )
    if not np.can_cast(result.dtype, tensor.dtype, "same_kind"):
        raise TypeError(
            f"A {result.dtype} result cannot be stored in place in a tensor of {tensor.dtype}. "
            "Write x = x + y instead of x += y."
        )
    store(tensor, cast(result._share(), tensor.dtype))
    return tensor


def store(
    tensor: Tensor, value: Value, path: Path = (), indices: Sequence[Value] = (), add: bool = False
) -> None:
    """Write a value of the tensor's dtype into a part of it, or `add` it there."""
    run = detached.store if type(tensor._cell) is detached.DetachedCell else store_in_cell
    run(tensor, value, path, indices, add)


def store_in_cell(
    tensor: Tensor, value: Value, path: Path, indices: Sequence[Value], add: bool
) -> None:
    cell, view = tensor._cell, tensor._view
    if type(cell) is FrozenCell:
        raise ValueError(READ_ONLY)
    if device_of(value) != device_of(cell.value):
        raise mixed_devices("Assignment", (cell.value, value))
    old = strip_finished_traces(cell.value)
    paused = max(paused_below.get(), 0 if view is None else view.paused)
    if view is not None:
        while view is not None and (computed := view.last_computed()) is not None:
            path = view.path() + path
            value = run_paused(
                paused, _write_through_computed, cell, computed, value, path, indices, add
            )
            view, path, indices, add = computed.parent, (), computed.step.indices, False  # type: ignore[union-attr]
        path = path if view is None else view.path() + path
        if isinstance(old, Box) and paused_below.get() <= old.trace.level < paused < ALL_PAUSED:
            raise GradientError(
                "This view was taken under no_grad(), so a write through it would be missing from "
                "the gradient. Write to it under no_grad() too, or take it outside."
            )
    run_paused(paused, _store_as_traced, cell, old, value, path, indices, add)


def _write_through_computed(
    cell: Cell, view: View, value: Value, path: Path, indices: Sequence[Value], add: bool
) -> Value:
    """What to store in a computed view's parent: for `z.real[0] = 1`, the whole of `z`."""
    assert isinstance(view.step, ReadOnlyStep)
    if view.step.put is None and not view.step.indices:
        raise ValueError(
            f"The result of {view.step.name} is a read-only view. Write to a .copy() of it, or to "
            "the tensor that it came from."
        )
    whole = cell.value if view.parent is None else view.parent.peek(cell)
    whole = whole if view.step.indices else cell.share(whole)
    part = Cell(view.step.function(whole))
    _store(part, value, path, indices, add)
    return view.step.put(whole, part.value) if view.step.put else part.value


def _store_as_traced(
    cell: Cell, old: Value, value: Value, path: Path, indices: Sequence[Value], add: bool
) -> None:
    """Do the write, which is recorded unless the old value's trace is paused."""
    if isinstance(old, BatchBox):
        _check_write_under_vmap(old)
    elif isinstance(old, Box) and old.trace.level != CAPTURE_LEVEL:
        if old.trace.level < paused_below.get():
            _store_unrecorded(cell, old, value, path, indices, add)
            return
        # The leaves that `xg.viz` makes of a function's arguments have no `.grad`, and no `watch`.
        if old.trace is TAPE and old.node.op is None and old.node.watch:  # type: ignore[attr-defined]
            raise GradientError(
                f"A leaf that requires grad, here of shape {tuple(old.shape)}, cannot be "
                "written to. Do it under xg.no_grad(), through .data, or on a .copy()."
            )
    _store(cell, value, path, indices, add)
    move_retain_grad(old, cell.value)


def _check_write_under_vmap(batch: BatchBox) -> None:
    """Inside vmap, a write under `no_grad` would drop the derivative of the whole tensor."""
    inside = batch
    while isinstance(inside, BatchBox):
        inside = strip_finished_traces(inside.value)
    if isinstance(inside, Box) and batch.trace.level < paused_below.get():
        raise GradientError(
            "Inside xg.vmap, a write under no_grad, or through .data, cannot take a tensor that "
            "is being differentiated. Write to a .detach().copy() of it, or store a detached value."
        )


def _store(cell: Cell, value: Value, path: Path, indices: Sequence[Value], add: bool) -> None:
    if path or indices or add or value.shape != cell.value.shape:
        cell.write(value, path, indices, add)
    else:
        cell.replace(identity(unborrowed(value)))


def _store_unrecorded(
    cell: Cell, old: Box, value: Value, path: Path, indices: Sequence[Value], add: bool
) -> None:
    """Change the numbers, and keep the tensor's node on the tape."""
    action = "A write under no_grad, or through .data,"
    inner = Cell(off_tape(old, action), cell.exclusive)
    _store(
        inner, off_tape(identity(value), action), path, [off_tape(i, action) for i in indices], add
    )
    cell.replace(ReverseBox(inner.value, TAPE, old.node), inner.exclusive)  # type: ignore[attr-defined]


def overwrite(tensor: Tensor, array: Value, exclusive: bool = False) -> None:
    """Swap in an array of the same shape and dtype, unrecorded, as an optimizer does."""
    cell = tensor._cell
    if tensor._view is not None or type(cell) is FrozenCell:
        store(tensor.data, array)
        return
    if isinstance(cell.value, Box) and (node := node_of(tensor)) is not None:
        array = ReverseBox(array, TAPE, node)
    elif type(cell) is detached.DetachedCell:  # such as a buffer, which now has a value of its own
        tensor._cell.__class__ = Cell
    cell.replace(array, exclusive)


def claim(tensor: Tensor) -> Value:
    """The tensor's array, or a copy, for a kernel to update in place. Then call `overwrite`."""
    cell = tensor._cell
    is_own = cell.exclusive and tensor._view is None
    if is_own and not isinstance(cell.value, Box):  # the usual case, for an optimizer's state
        return cell.value
    value = off_tape(tensor._borrow(), "An optimizer")
    return value if is_own and not isinstance(value, Box) else duplicate(value)
