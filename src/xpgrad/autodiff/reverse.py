"""Reverse mode, first half: record a graph while the ops run."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from xpgrad.autodiff.modes import paused_below
from xpgrad.core.boxes import Box, Trace, Value
from xpgrad.core.op import Op

_countdown = itertools.count(0, -1).__next__
_new = object.__new__


class Node:
    """One recorded op, or a leaf. It holds what the op's rule reads, and not its result."""

    __slots__ = ("dtype", "note", "op", "order", "params", "parents", "saved", "shape", "watch")
    note: Any  # set only while `xg.viz` is watching

    def __init__(self, value: Value) -> None:
        """Make a leaf. `ReverseTrace.process` makes the other nodes."""
        self.op: Any = None
        self.params: Any = None
        self.parents: list[Any] | None = None
        self.saved: list[Value] | None = None  # None again once backward has freed the node
        self.shape, self.dtype = value.shape, value.dtype
        self.order = _countdown()  # later nodes sort first
        self.watch: NodeHooks | None = None

    def __repr__(self) -> str:
        return f"<{'leaf' if self.op is None else self.op.name} {tuple(self.shape)}>"

    def watched(self) -> NodeHooks:
        self.watch = self.watch or NodeHooks()
        return self.watch


class NodeHooks:
    """Who wants to see a node's gradient: hooks, which may replace it, and then a receiver."""

    def __init__(self) -> None:
        self.hooks: dict[object, Callable[[Value], Value]] = {}
        self.receiver: Any = None


class ReverseBox(Box):
    __slots__ = ("node",)

    def __init__(self, value: Value, trace: Trace, node: Node) -> None:
        self.value, self.trace, self.node = value, trace, node


class ReverseTrace(Trace):
    name = "xg.grad"

    def leaf(self, value: Value) -> ReverseBox:
        return ReverseBox(value, self, Node(value))

    def process(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        values: list[Value] = []
        parents: list[Node | None] = []
        for arg in args:
            if type(arg) is ReverseBox and arg.trace is self:
                values.append(arg.value)
                parents.append(arg.node)
            else:
                values.append(arg)
                parents.append(None)
        if self.finished or not op.differentiable or self.level < paused_below.get():
            return op(*values, **params)
        if op.formula is None:
            out = op(*values, **params)
        elif (out := op.fused_forward(values, params)) is NotImplemented:
            return op.formula(*args, **params)
        values.append(out)
        # Every op pays for these two objects, and a call of `__init__` would double their cost.
        box, node = _new(ReverseBox), _new(Node)
        box.value, box.trace, box.node = out, self, node
        node.op, node.parents, node.params = op, parents, params
        node.saved, node.watch = op.save(values, parents), None
        node.shape, node.dtype, node.order = out.shape, out.dtype, _countdown()
        return box


TAPE = ReverseTrace()
TAPE.level, TAPE.name = 0, "backward()"
