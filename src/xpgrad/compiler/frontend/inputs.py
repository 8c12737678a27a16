"""The inputs of a step's graph: the arrays in its tensors and arguments, called slots."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpgrad.autodiff.reverse import TAPE, Node, ReverseBox
from xpgrad.compiler.frontend.python_source import Script
from xpgrad.core.boxes import CAPTURE_LEVEL, Box, Value, innermost
from xpgrad.core.graph import Var
from xpgrad.ops.indexing import Cell
from xpgrad.tensors.tape import strip_finished_traces
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.views import View


def tape_node(value: Value) -> Node | None:
    value = strip_finished_traces(value)
    return value.node if TAPE.owns(value) else None


def beneath_tape(value: Value) -> Value:
    """The raw array, or a capture's box around it."""
    while isinstance(value, Box) and value.trace.level != CAPTURE_LEVEL:
        value = value.value
    return value


def with_node(array: Value, node: Node | None) -> Value:
    return array if node is None else ReverseBox(array, TAPE, node)


def _unboxed(value: Value) -> Value:
    """The value with every box removed except the tape's."""
    return with_node(innermost(value), tape_node(value))


def unbox_cell(cell: Cell, view: View | None) -> None:
    cell.value = _unboxed(cell.value)
    for step in view.lineage() if view else ():
        step.alias = step.alias if step.alias is None else _unboxed(step.alias)


def view_steps(view: View) -> list[tuple[object, int]]:
    return [(step.step, step.paused) for step in view.lineage()]


@dataclass(eq=False)
class Slot:
    """One input array as it was before the call. The `*_name` fields are the guards' variables."""

    array: Value
    node: Node | None
    label: str
    source: str  # an expression for the value, with the tape's box if it has one
    array_name: str = ""
    node_name: str = "None"
    cell: Any = None  # the array is this cell's value, or a view of that
    cell_name: str = ""
    view: View | None = None
    version: int = 0
    shape_and_dtype_guards: tuple[int, ...] = ()  # the lines that check the shape and the dtype

    def __post_init__(self) -> None:
        self.var = Var.like(self.array)

    def guard(self, script: Script) -> None:
        """Guard the type, shape, dtype and `requires_grad`. A second call adds nothing."""
        if self.array_name:
            return
        value = self.array_name = script.let(self.source, self.label)
        if self.node is not None:
            label = f"{self.label}.requires_grad"
            script.require(f"type({value}) is ReverseBox and {value}.trace is TAPE", label)
            self.node_name = script.let(f"{value}.node")
            script.require(f"{self.node_name}.op is {'not ' * bool(self.node.op)}None", label)
            self.array_name = script.let(f"{value}.value")
        name, array, constant = self.array_name, self.array, script.constant
        label = f"the device or requires_grad of {self.label}"
        if not isinstance(array, np.ndarray | np.generic):
            kind, device = constant(type(array)), constant(array.device)
            script.require(f"type({name}) is {kind} and {name}.device == {device}", label)
        elif array.ndim:
            script.require(f"type({name}) is {constant(type(array))}", label)
        else:
            script.require(f"type({name}) in {constant((np.ndarray, array.dtype.type))}", label)
        self.shape_and_dtype_guards = len(script.lines), len(script.lines) + 1
        script.require(f"{name}.shape == {tuple(array.shape)}", f"the shape of {self.label}")
        dtype = constant(array.dtype)
        script.require(
            f"{name}.dtype is {dtype} or {name}.dtype == {dtype}", f"the dtype of {self.label}"
        )

    def install(self, box: Callable[[Value, Var], Box]) -> None:
        """Put a capture's box around the array, inside its tensor."""
        value = with_node(box(self.array, self.var), self.node)
        self.cell.exclusive = False
        if self.view is None:
            self.cell.value = value
        else:
            self.view.alias = value


@dataclass(eq=False)
class TensorInput:
    """A tensor that the guards reach, as it was before the call."""

    tensor: Tensor
    name: str
    slot: Slot
    grad: Tensor | None
    attributes: dict[str, Any]
    strides_guard: int  # the line that checks its memory order
