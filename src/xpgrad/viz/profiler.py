"""`profile`: the time and the memory that each op takes."""

import json
import math
import os
from collections.abc import Sequence
from functools import partial
from time import perf_counter_ns
from typing import Any, NamedTuple, Self

from xpgrad import cuda
from xpgrad.autodiff.reverse import Node
from xpgrad.core.adapters import device_of, owner_of
from xpgrad.core.boxes import Box, Shape, Value, innermost
from xpgrad.core.dtypes import dtype_of
from xpgrad.core.op import Op
from xpgrad.core.trees import tree_leaves
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.tensor import Tensor
from xpgrad.viz.markup import Table, in_bytes, write
from xpgrad.viz.observers import Call, ModuleNames, Observer, name_of, unwrapped, watching_rules


class Event(NamedTuple):
    name: str
    kind: str  # "op", or "span" for a module or a backward pass
    start: int
    end: int
    bytes: int = 0
    shapes: Sequence[Shape] = ()


class OpTotals(NamedTuple):
    """All the calls of one op. `bytes` is the memory of its results, without views."""

    name: str
    calls: int
    seconds: float
    bytes: int
    largest: int


class profile(Observer):
    """Measure each op in a block. Print it for a table, or export a trace for Perfetto or Chrome.

    >>> import xpgrad as xg
    >>> x = xg.ones(1000, requires_grad=True)
    >>> with xg.profile() as measured:
    ...     xg.exp(x).sum().backward()
    >>> [(row.calls, row.bytes) for row in measured.rows if row.name == "exp"]
    [(1, 8000)]
    """

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._inside, self._names = False, ModuleNames()

    def __enter__(self) -> Self:
        self._start = perf_counter_ns()
        return super().__enter__()

    def on_op(self, call: Call, op: Op, /, *args: Value, **params: Any) -> Value:
        if self._inside:
            return call(op, *args, **params)
        return self._measure(name_of(op), args, lambda: call(op, *args, **params))

    def on_module(self, call: Call, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = f"{self._names.of(module)} {type(module).__name__}".strip()
        return self._span(name, lambda: call(module, *args, **kwargs))

    def on_compiled(self, call: Call, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A compiled function is measured as it runs: as one op."""
        run = partial(call, compiled, *args, **kwargs)
        return run() if self._inside else self._measure(f"compiled {compiled._name}", args, run)

    def on_backward(self, call: Call, /, *args: Any, **options: Any) -> Any:
        if self._inside:
            return call(*args, **options)
        return self._span("backward", lambda: call(*args, **watching_rules(self._rule, options)))

    def _rule(self, rule: Call, node: Node, g: Value, saved: Any, parents: Any) -> Any:
        name = f"{name_of(node.op)}.backward"
        return self._measure(name, [unwrapped(g)], lambda: list(rule(node, g, saved, parents)))

    def _span(self, name: str, run: Call) -> Any:
        start = perf_counter_ns()
        try:
            return run()
        finally:
            self._events.append(Event(name, "span", start, perf_counter_ns()))

    def _measure(self, name: str, inputs: Sequence[Value], run: Call) -> Any:
        given = _arrays(inputs)
        _wait_for(given)
        self._inside, start = True, perf_counter_ns()
        try:
            out = run()
        finally:
            self._inside = False
        made = _arrays(list(map(unwrapped, out)) if isinstance(out, list) else tree_leaves(out))
        _wait_for(made or given)
        end = perf_counter_ns()
        size = sum(_bytes(x) for x in made if not any(_shares_memory(x, y) for y in given))
        self._events.append(Event(name, "op", start, end, size, [tuple(x.shape) for x in given]))
        return out

    @property
    def rows(self) -> list[OpTotals]:
        """For each op its name, calls, seconds, bytes and largest result, the slowest first."""
        by_name: dict[str, list[Event]] = {}
        for event in self._events:
            if event.kind == "op":
                by_name.setdefault(event.name, []).append(event)
        rows = []
        for name, events in by_name.items():
            seconds = sum(event.end - event.start for event in events) / 1e9
            sizes = [event.bytes for event in events]
            rows.append(OpTotals(name, len(events), seconds, sum(sizes), max(sizes)))
        return sorted(rows, key=lambda row: -row.seconds)

    def table(self, sort_by: str = "seconds", limit: int | None = 25) -> Table:
        """The first `limit` rows, by "seconds", "bytes" or "calls"."""
        if sort_by not in ("seconds", "bytes", "calls"):
            raise ValueError(f'sort_by is "seconds", "bytes" or "calls", not {sort_by!r}.')
        rows = sorted(self.rows, key=lambda row: -getattr(row, sort_by))
        total, rest = _sum("Total", rows), rows[limit:] if limit is not None else []
        shown = rows[:limit] + ([_sum(f"{len(rest)} more", rest)] if rest else [])

        def cells(row: OpTotals) -> list[str]:
            share = row.seconds / (total.seconds or 1)
            times = [f"{row.seconds * 1e3:,.2f} ms", f"{share:.1%}"]
            return [row.name, f"{row.calls:,}", *times, in_bytes(row.bytes), in_bytes(row.largest)]

        header = ["Op", "Calls", "Time", "Share", "Memory", "Largest"]
        bars = [getattr(row, sort_by) / (getattr(total, sort_by) or 1) for row in shown]
        return Table("Profile", header, list(map(cells, shown)), cells(total), bars)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write JSON that https://ui.perfetto.dev and chrome://tracing open."""
        events = [
            {
                "name": event.name,
                "cat": event.kind,
                "ph": "X",
                "pid": os.getpid(),
                "tid": 0,
                "ts": (event.start - self._start) / 1e3,
                "dur": (event.end - event.start) / 1e3,
                "args": {"bytes": event.bytes, "shapes": event.shapes}
                if event.kind == "op"
                else {},
            }
            for event in sorted(self._events, key=lambda event: (event.start, -event.end))
        ]
        write(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def _sum(name: str, rows: list[OpTotals]) -> OpTotals:
    calls, seconds, size = (sum(row[column] for row in rows) for column in (1, 2, 3))  # type: ignore
    return OpTotals(name, calls, seconds, size, max((row.largest for row in rows), default=0))


def _arrays(values: Sequence[Value]) -> list[Value]:
    values = [x._borrow() if isinstance(x, Tensor) else x for x in values]
    return [innermost(x) for x in values if isinstance(x, Box) or is_array(x)]


def _bytes(array: Value) -> int:
    return math.prod(array.shape) * dtype_of(array).itemsize


def _shares_memory(a: Value, b: Value) -> bool:
    """The standard cannot tell, so on libraries other than NumPy and CuPy a view counts as new."""
    test = getattr(owner_of(a).xp, "may_share_memory", None)
    return a is b or (test is not None and type(a) is type(b) and bool(test(a, b)))


def _wait_for(arrays: list[Value]) -> None:
    if arrays and owner_of(arrays[0]).name == "cupy":
        cuda.synchronize(device_of(arrays[0]))
