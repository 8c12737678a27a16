"""Reverse mode, first half: record a graph while the ops run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from xpgrad.autodiff.borrowed import BORROWED, unborrow_constants, unborrowed
from xpgrad.autodiff.modes import paused_below
from xpgrad.autodiff.multiple_results import ResultOf
from xpgrad.core.boxes import Box, Trace, Value
from xpgrad.core.dtypes import dtype_of, is_inexact
from xpgrad.core.op import Op

next_order = itertools.count(0, -1).__next__
_new, _get_paused_below = object.__new__, paused_below.get  # bound once, as every op calls them


class Node:
    """One recorded op, or a leaf. It keeps only the values that the op's `vjp` rule reads.

    `shape` and `dtype` describe the result. For several results they are `(count,)` and None.
    """

    __slots__ = (
        "dtype", "is_spent", "note", "op", "order", "params", "parents", "saved", "shape", "watch",
    )  # fmt: skip
    note: Any  # what `xg.viz` has recorded about this node, if anything

    def __init__(self, value: Value) -> None:
        """Make a leaf. `ReverseTrace.process` makes the other nodes."""
        self.op: Any = None
        self.params: Any = None
        self.parents: list[Any] | None = None
        self.saved: list[Value] | None = None  # backward frees a node by resetting this to None
        self.is_spent = False  # backward has passed, but kept `saved`, which holds no array
        self.shape, self.dtype = value.shape, value.dtype
        self.order = next_order()  # newer nodes sort first, so backward can use a min-heap
        self.watch: NodeHooks | None = None

    def __repr__(self) -> str:
        return f"<{'leaf' if self.op is None else self.op.name} {tuple(self.shape)}>"

    def watched(self) -> NodeHooks:
        self.watch = self.watch or NodeHooks()
        return self.watch


Parents = list[Any]  # for each argument of an op, its `Node`, or None if it needs no cotangent


class NodeHooks:
    """The hooks on a node's gradient, and a weak reference to the tensor whose `.grad` gets it."""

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
        return ReverseBox(unborrowed(value), self, Node(value))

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
        if self.finished or not op.differentiable or self.level < _get_paused_below():
            return op(*values, **params)
        if op.formula is None:
            out = op(*values, **params) if params else op(*values)  # `**` would copy a dict
        elif (out := op.fused_forward(values, params)) is NotImplemented:
            return op.formula(*args, **params)
        if type(out) is tuple:
            return self._record_several(op, values, parents, params, out)
        values.append(out)
        # Skip `__init__`: every op makes these two objects, and the calls would double their cost.
        box, node = _new(ReverseBox), _new(Node)
        box.value, box.trace, box.node = out, self, node
        node.op, node.parents, node.params = op, parents, params
        node.saved, node.watch, node.is_spent = op.save(values, parents), None, False
        node.shape, node.dtype, node.order = out.shape, out.dtype, next_order()
        if BORROWED and None in parents:
            unborrow_constants(node.saved, parents)
        return box

    def _record_several(
        self,
        op: Op,
        values: list[Value],
        parents: Parents,
        params: dict[str, Any],
        results: tuple[Value, ...],
    ) -> tuple[Value, ...]:
        node = _new(Node)
        node.op, node.parents, node.params = op, parents, params
        node.saved, node.watch, node.is_spent = op.save([*values, *results], parents), None, False
        node.shape, node.dtype, node.order = (len(results),), None, next_order()
        unborrow_constants(node.saved, parents)
        return self.box_results(node, results)

    def box_results(self, node: Node, results: Sequence[Value]) -> tuple[Value, ...]:
        """Give each floating-point result of `node` a node of its own."""
        boxed = list(results)
        for i, result in enumerate(results):
            if result is not None and is_inexact(dtype_of(result)):
                part = Node(result)
                part.op, part.parents = ResultOf(node.op, i, len(results)), [node]
                part.saved, part.params = [], {}
                boxed[i] = ReverseBox(result, self, part)
        return tuple(boxed)


TAPE = ReverseTrace()
TAPE.level, TAPE.name = 0, "backward()"
