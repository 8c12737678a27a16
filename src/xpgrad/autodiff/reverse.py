"""Reverse mode, first half: record a graph while the ops run."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from xpgrad.autodiff.modes import paused_below
from xpgrad.core.boxes import Box, Trace, Value
from xpgrad.core.op import Op

_countdown = itertools.count(0, -1).__next__


class Node:
    """One recorded op, or a leaf. It holds what the op's rule reads, and not its result."""

    __slots__ = ("dtype", "op", "order", "params", "parents", "saved", "shape", "watch")

    def __init__(
        self,
        result: Value,
        op: Any = None,
        parents: list[Any] | None = None,
        saved: list[Value] | None = None,
        params: Any = None,
    ) -> None:
        self.op, self.parents, self.params = op, parents, params
        self.saved = saved  # None in a leaf, and once backward has freed it
        self.shape, self.dtype = result.shape, result.dtype
        self.order = _countdown()  # later nodes sort first
        self.watch: Watch | None = None

    def __repr__(self) -> str:
        return f"<{'leaf' if self.op is None else self.op.name} {tuple(self.shape)}>"

    def watched(self) -> Watch:
        self.watch = self.watch or Watch()
        return self.watch


class Watch:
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
        values, parents = [], []
        for arg in args:
            mine = type(arg) is ReverseBox and arg.trace is self
            values.append(arg.value if mine else arg)
            parents.append(arg.node if mine else None)
        if self.finished or not op.differentiable or self.level < paused_below.get():
            return op(*values, **params)
        if op.formula is None:
            out = op(*values, **params)
        elif (out := op.fused_forward(values, params)) is NotImplemented:
            return op.formula(*args, **params)
        values.append(out)
        return ReverseBox(out, self, Node(out, op, parents, op.save(values, parents), params))


TAPE = ReverseTrace()
TAPE.level, TAPE.name = 0, "backward()"
