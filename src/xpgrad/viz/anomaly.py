"""`detect_anomaly`: stop at the op that makes the first NaN."""

import linecache
from collections.abc import Sequence
from typing import Any

from xpgrad.autodiff.forward import ForwardBox
from xpgrad.autodiff.reverse import Node, ReverseBox
from xpgrad.core.adapters import owner_of
from xpgrad.core.boxes import Box, Value, innermost, is_number
from xpgrad.core.dtypes import dtype_of, ignore_fp_errors, is_inexact
from xpgrad.core.op import Op
from xpgrad.core.sticky_errors import sticky
from xpgrad.core.trees import tree_leaves
from xpgrad.core.user_code import UNKNOWN_LINE, SourceLine, user_line
from xpgrad.viz.observers import Call, Observer, name_of, note_on, unwrapped, watching_rules

# Ops that only copy numbers. They may pass a NaN on, so that code can mask missing data.
COPYING_OPS = {
    "broadcast", "concat", "convert", "duplicate", "full", "read", "stop_gradient", "transfer",
    "where", "write",
}  # fmt: skip


class AnomalyError(FloatingPointError, RuntimeError):
    """For a NaN, NumPy and JAX raise FloatingPointError and PyTorch RuntimeError. This is both."""


class detect_anomaly(Observer):
    """Raise `FloatingPointError` at the first NaN, forward or backward, with its op and your line.

    >>> import xpgrad as xg
    >>> with xg.detect_anomaly():
    ...     xg.log(xg.tensor([1.0, -1.0]))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    xpgrad...AnomalyError: log made a NaN in the forward pass, at ...
    """

    def __init__(self) -> None:
        self._inside = False  # ops within an op are not checked: it may make a NaN and mask it
        self._in_backward = False
        self._first_infinity = ""

    def _unchecked(self, call: Call, /, *args: Any, **params: Any) -> Any:
        was, self._inside = self._inside, True
        try:
            with ignore_fp_errors():  # our error says more than NumPy's warning
                return call(*args, **params)
        finally:
            self._inside = was

    def on_op(self, call: Call, op: Op, /, *args: Value, **params: Any) -> Value:
        if self._inside or op.name in COPYING_OPS:
            return self._unchecked(call, op, *args, **params)
        out = self._unchecked(call, op, *args, **params)
        phase = "backward pass" if self._in_backward else "forward pass"
        self._check(name_of(op), phase, None, args, tree_leaves(out))
        tangents = _tangents(args), _tangents(tree_leaves(out))
        self._check(f"The derivative of {op.name}", "jvp", None, *tangents)
        return out

    def on_node(self, call: Call, /, *args: Any) -> Value:
        out = call(*args)
        for y in out if type(out) is tuple else [out]:
            if type(y) is ReverseBox:  # one of several results has the op's node as its parent
                note_on(y.node.parents[0] if type(out) is tuple else y.node)  # type: ignore[index]
        return out

    def on_backward(self, call: Call, /, *args: Any, **options: Any) -> Any:
        if self._inside or options.get("probing"):
            return self._unchecked(call, *args, **options)
        was, self._in_backward = self._in_backward, True
        try:
            return call(*args, **watching_rules(self._on_rule, options))
        finally:
            self._in_backward = was

    def _on_rule(self, rule: Call, node: Node, g: Value, saved: Any, parents: Any) -> Any:
        cotangents = self._unchecked(rule, node, g, saved, parents)
        pairs = zip(cotangents, parents, strict=False)
        passed = [unwrapped(cotangent) for cotangent, parent in pairs if parent is not None]
        line = node.note.line if hasattr(node, "note") else None
        phase = "backward pass" if line else "backward pass, for an op from before this block"
        inputs = [unwrapped(g), *(x for x in saved if hasattr(x, "dtype"))]
        self._check(f"The derivative of {name_of(node.op)}", phase, line, inputs, passed)
        return cotangents

    def _check(
        self, what: str, phase: str, line: SourceLine | None, inputs: Sequence[Any], results: Any
    ) -> None:
        if not _count("not finite", results):
            return
        line = line or user_line() or UNKNOWN_LINE
        if not (count := _count("isnan", results)):
            self._first_infinity = self._first_infinity or f"{what} at {line}"
            return
        came_in = _count("isnan", inputs)
        verb = "was given" if came_in else "made"
        lines = [f"{what} {verb} a NaN in the {phase}, at {line}"]
        if source := linecache.getline(*line).strip():
            lines.append(f"    {source}")
        lines.append(f"NaN among its results: {count}. It read:")
        lines += [f"    {_describe(x)}" for x in inputs[:8] if x is not None]
        if came_in:
            lines.append("No op in this block computed that NaN: look at the data and parameters.")
        elif self._first_infinity and _count("isinf", inputs):
            lines.append(f"The first infinity: {self._first_infinity}")
        raise sticky(AnomalyError("\n".join(lines)))


def _tangents(values: Sequence[Value]) -> list[Value]:
    found = []
    for value in values:
        while isinstance(value, Box):
            found += [value.tangent] if isinstance(value, ForwardBox) else []
            value = value.value
    return found


def _count(test: str, values: Sequence[Value]) -> int:
    """How many elements pass the test. It works on raw arrays, so that no trace sees it."""
    count = 0
    for x in map(innermost, values):
        if is_number(x):
            count += (x != x) if test == "isnan" else (x - x != 0)
        elif x is not None and is_inexact(dtype_of(x)):
            xp = owner_of(x).xp
            count += int(
                xp.count_nonzero(~xp.isfinite(x) if test == "not finite" else getattr(xp, test)(x))
            )
    return count


def _describe(value: Value) -> str:
    x = innermost(value)
    if is_number(x):
        return repr(x)
    text = f"{dtype_of(x)} of shape {tuple(x.shape)}"
    if count := _count("isnan", [x]):
        return f"{text}, with {count} NaN"
    if dtype_of(x).kind in "bc" or 0 in x.shape:
        return text
    if not x.shape:
        return f"{dtype_of(x)} {float(x):.4g}"
    xp = owner_of(x).xp
    return f"{text}, from {float(xp.min(x)):.4g} to {float(xp.max(x)):.4g}"
