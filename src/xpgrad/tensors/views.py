"""Views: tensors that show part of another tensor's cell, and follow its changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xpgrad.autodiff.modes import NOTHING_PAUSED, paused_below, run_paused
from xpgrad.autodiff.reverse import TAPE, ReverseBox
from xpgrad.core.boxes import Box, Shape, Value
from xpgrad.core.capture_api import cached_unless_capturing
from xpgrad.core.symbols import SYMBOLS, hint, symbols_in
from xpgrad.ops.indexing import Cell, read
from xpgrad.ops.view_steps import Path, Permute, Reshape, Slice, ViewStep, selected


def move_retain_grad(old: Value, new: Value) -> None:
    """After a write, move `retain_grad` to the new value's node. Hooks stay on the old node."""
    if not (TAPE.owns(old) and old.node.watch and TAPE.owns(new)):
        return
    new.node.watched().receiver, old.node.watch.receiver = old.node.watch.receiver, None


def _updated_view(old: Value, new: Value) -> Value:
    """A view's value after a write. If the tape did not see the write, the view keeps its node."""
    if TAPE.owns(old) and TAPE.owns(new) and old.node.parents == new.node.parents:
        return ReverseBox(new.value, TAPE, old.node)
    move_retain_grad(old, new)
    return new


@dataclass
class ReadOnlyStep:
    """A view that `function` computes from its parent, such as a broadcast or a diagonal.

    It is read-only unless it has `indices`, or `put(old_parent, new_view)` to update the parent.
    """

    name: str
    function: Callable[[Value], Value]
    put: Callable[[Value, Value], Value] | None = None
    layout: Callable[[Layout], Layout] | None = None  # the strides of NumPy's view, if known
    indices: Sequence[Value] = ()  # for `x[i]` with a traced `i`: a write goes back to that index


class View:
    """One step from a parent view, or from the whole cell. A step of None changes nothing.

    Traces below the level `paused` do not record the step. That serves `.data`, and views that were
    taken under `no_grad`. `alias` caches the view's value, as of the cell's `version`.
    """

    __slots__ = ("alias", "parent", "paused", "step", "version")

    def __init__(
        self,
        parent: View | None,
        step: ViewStep | ReadOnlyStep | None,
        paused: int = NOTHING_PAUSED,
    ) -> None:
        self.parent, self.step = parent, step
        self.paused: int = paused if parent is None else max(paused, parent.paused)
        self.alias: Value = None
        self.version = -1

    def peek(self, cell: Cell) -> Value:
        """The view's current value. It shares memory with the cell, so a write may change it."""
        if self.version != cell.version:
            stale = self.lineage(cell.version)
            parent = stale[0].parent
            value = cell.value if parent is None else parent.alias
            for view in stale:
                value = view._take(value)
                if view.alias is not None:
                    value = _updated_view(view.alias, value)
                view.alias, view.version = value, cell.version
        return self.alias

    def _take(self, value: Value) -> Value:
        if paused_below.get() != self.paused:
            return run_paused(self.paused, self._take, value)
        if isinstance(self.step, ReadOnlyStep):
            return self.step.function(value)
        return read(value, path=() if self.step is None else (self.step,))

    def lineage(self, fresh: int | None = None) -> list[View]:
        """This view and its ancestors, oldest first. Stops before one whose version is `fresh`."""
        lineage: list[View] = []
        view: View | None = self
        while view is not None and view.version != fresh:
            lineage.append(view)
            view = view.parent
        return lineage[::-1]

    def path(self) -> Path:
        """The steps that lead here from the last computed view, or else from the cell."""
        steps: list[ViewStep] = []
        view: View | None = self
        while view is not None and not isinstance(view.step, ReadOnlyStep):
            steps += [] if view.step is None else [view.step]
            view = view.parent
        return tuple(reversed(steps))

    def last_computed(self) -> View | None:
        """The nearest view, among this one and its ancestors, that has a `ReadOnlyStep`."""
        view: View | None = self
        while view is not None and not isinstance(view.step, ReadOnlyStep):
            view = view.parent
        return view

    def is_writeable(self) -> bool:
        computed = [v.step for v in self.lineage() if isinstance(v.step, ReadOnlyStep)]
        return all(step.put or step.indices for step in computed)

    def layout(self, base: Shape) -> Layout | None:
        """The view's lengths and strides, if the cell is a C-order array of shape `base`."""
        layout: Layout | None = c_layout(base)
        for view in self.lineage():
            if layout is not None and view.step is not None:
                layout = layout_after(view.step, layout)
            if layout is not None and isinstance(view.alias, Box):
                layout = _with_lengths(layout, view.alias.shape)
        return layout


Layout = list[tuple[int, int]]  # the length and the stride of each axis


@cached_unless_capturing
def c_layout(shape: Shape) -> Layout:
    return [(length, math.prod(shape[axis + 1 :])) for axis, length in enumerate(shape)]


def _with_lengths(layout: Layout, shape: Shape) -> Layout:
    """Put the symbolic lengths that `xg.compile` gave `shape` in place of the layout's own."""
    if SYMBOLS.isdisjoint(map(type, shape)) or symbols_in(layout):
        return layout
    if layout == c_layout(tuple(map(hint, shape))):
        return c_layout(shape)
    return [(length, stride) for length, (_, stride) in zip(shape, layout, strict=True)]


def layout_after(step: ViewStep | ReadOnlyStep, layout: Layout) -> Layout | None:
    if isinstance(step, Permute):
        return [layout[axis] for axis in step.axes]
    if isinstance(step, Reshape):
        return reshaped(layout, step.after)
    if isinstance(step, Slice):
        kept = [
            (selected(item, length)[1], stride * (item.step or 1))
            for item, (length, stride) in zip(step.key[:-1], layout, strict=False)
            if isinstance(item, slice)
        ]
        return kept + layout[len(step.key) - 1 :]
    return step.layout(layout) if step.layout else None


def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """The layout in a new shape, or None if no strides can describe it."""
    if 0 in shape:
        return c_layout(shape)
    runs: Layout = []  # stretches of evenly spaced elements
    for length, stride in layout:
        if runs and runs[-1][1] == length * stride:
            runs[-1] = (runs[-1][0] * length, stride)
        elif length > 1:
            runs.append((length, stride))
    result, left, stride = [], 1, 1
    for length in reversed(shape):
        if left == 1 and length > 1:
            left, stride = runs.pop()
        if left % length:
            return None
        result.append((length, stride))
        left, stride = left // length, stride * length
    return result[::-1]
