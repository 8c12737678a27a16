"""Lower instructions to C calls. Each variable becomes a view, laid out as suits its producer."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpgrad.compiler.cpu.calls import CCall
from xpgrad.compiler.cpu.expressions import C_TYPES, inner_loop
from xpgrad.compiler.cpu.kernel_calls import KernelLowering
from xpgrad.compiler.cpu.loops import copying, fused_calls, number
from xpgrad.compiler.cpu.views import StridedView, allocated, constant
from xpgrad.compiler.passes.effects import can_fail, overwritten
from xpgrad.core.boxes import Shape
from xpgrad.core.dtypes import float32, float64, int64, is_bfloat16
from xpgrad.core.graph import Graph, Var
from xpgrad.core.shapes import broadcast_shapes
from xpgrad.core.symbols import hint
from xpgrad.ops.creation import full
from xpgrad.ops.indexing import write
from xpgrad.ops.sparse import ROW_UPDATES
from xpgrad.ops.view_steps import Path

LOWERED_OPS = (
    "fused", "read", "write", "full", "broadcast", "duplicate", "concat", "check_range", "expect",
    "matmul", "count_up",
)  # fmt: skip


class Lowering:
    """An op's method returns the views of its results, or None to run the op in Python."""

    def __init__(self, graph: Graph, inputs: Sequence[StridedView]) -> None:
        self.calls: list[CCall] = []
        self.views = dict(zip(graph.inputs, inputs, strict=True))
        self.views |= {var: constant(value) for var, value in graph.constants.items()}
        self.located: dict[tuple[Any, ...], StridedView] = {}
        self.kernels = KernelLowering()
        own: dict[str, Callable[..., Any]] = {name: getattr(self, name) for name in LOWERED_OPS}
        for instr in graph.steps:
            self.instr, first = instr, len(self.calls)
            for place in overwritten(instr):
                x = self.views[instr.args[place]]
                if not x.is_whole or x.buffer.contents is not None:
                    self.views[instr.args[place]] = self.copy(x, x.order)
            args = [self.views[x] if isinstance(x, Var) else x for x in instr.args]
            results = own.get(instr.name, self.kernel)(*args, **instr.params) or self.in_python(
                args
            )
            self.views.update(zip(instr.results, results, strict=True))
            for call in self.calls[first:]:
                call.instr = instr
                if call.can_fail or call.is_python:
                    call.operands = args

    def copy(self, x: StridedView, order: Sequence[int] | None = None) -> StridedView:
        out = allocated(x.shape, x.dtype, order)
        self.calls += copying(out, x)
        return out

    def dense(self, x: StridedView, shape: Shape | None = None) -> StridedView:
        """`x` in C order, copied if necessary, and reshaped to `shape`."""
        out = (x if x.is_dense else self.copy(x)).reshaped(x.shape if shape is None else shape)
        assert out is not None
        return out

    def in_python(self, args: list[Any]) -> list[StridedView]:
        models = {x.shape: x.order for x in reversed(args) if isinstance(x, StridedView)}
        if self.instr.name.endswith(".forward"):  # the backward kernel needs residuals in C order
            models = {}
        results = [allocated(x.shape, x.dtype, models.get(x.shape)) for x in self.instr.results]
        if self.instr.op in (write, *ROW_UPDATES):  # these work in place
            results = [args[place] for place in overwritten(self.instr)]
        self.calls.append(CCall(args=list(results), can_fail=can_fail(self.instr)))
        return results

    def kernel(self, /, *args: Any, **params: Any) -> list[StridedView] | None:
        calls, results = self.kernels.calls_for(self.instr, args) or ([], None)
        self.calls += calls
        return results

    def fused(self, *args: StridedView, loop: Any) -> list[StridedView]:
        calls, results = fused_calls(loop, args)
        self.calls += calls
        return results

    def full(self, *, shape: Shape, fill: Any, dtype: Any, device: Any) -> list[StridedView]:
        return [constant(full(shape=(), fill=fill, dtype=dtype, device=device)).broadcast(shape)]

    def count_up(self, *, length: int, device: Any) -> list[StridedView]:
        out = allocated(self.instr.out.shape, int64)
        self.calls.append(CCall("count_up", [out]))
        return [out]

    def broadcast(self, x: StridedView, *, shape: Shape) -> list[StridedView]:
        return [x.broadcast(shape)]

    def duplicate(self, x: StridedView) -> list[StridedView]:
        return [self.copy(x, x.order)]

    def concat(self, *pieces: StridedView, axis: int, lengths: Shape) -> list[StridedView]:
        whole, start = self.instr.out, 0
        out = allocated(whole.shape, whole.dtype, max(pieces, key=lambda x: hint(x.size)).order)
        for piece, length in zip(pieces, lengths, strict=True):
            key = (*[slice(None)] * axis, slice(start, start + length), ...)
            self.calls += copying(out.sliced(key), piece)
            start += length
        return [out]

    def matmul(self, a: StridedView, b: StridedView) -> list[StridedView] | None:
        """A matrix product. Where the adapter would use `np.matmul`, C calls NumPy's inner loop."""
        if a.dtype != b.dtype or not a.size * b.size:
            return None
        if (found := self.kernel(a, b)) or a.dtype not in (float32, float64):
            return found
        if not (loop := inner_loop(np.matmul, a.dtype, a.dtype, a.dtype)):
            return None
        out, stacks = allocated(self.instr.out.shape, a.dtype), []
        for x in (a, b, out):
            x = x.broadcast(out.shape[:-2] + x.shape[-2:])
            shape = (math.prod(out.shape[:-2]), *x.shape[-2:])
            stacks.append(x.reshaped(shape) or self.dense(x, shape))
        self.calls.append(CCall("numpy_product", [*stacks, *loop]))
        return [out]

    def check_range(
        self, x: StridedView, *, size: int, what: str, ignored: int | None = None
    ) -> Any:
        if x.dtype != int64 or not -(2**63) <= (ignored or 0) < 2**63:
            return None
        arguments = [self.dense(x), size, ignored or 0, ignored is not None]
        self.calls.append(CCall("check_range", arguments, can_fail=True))
        return [x]

    def expect(self, flag: StridedView, *, value: bool) -> list[StridedView]:
        self.calls.append(CCall("expect", [flag, value], can_fail=True))
        return [flag]

    def read(
        self, x: StridedView, *indices: StridedView, path: Path, copy: bool = False
    ) -> list[StridedView] | None:
        if indices and not self.can_index(x, indices):
            return None
        for view_step in path:
            x = x.viewed(view_step) or self.dense(x, view_step.after)  # type: ignore[union-attr]
        if not indices:
            return self.duplicate(x) if copy else [x]
        rows, out = self.rows(x.shape, indices), allocated(self.instr.out.shape, x.dtype)
        width = out.size // rows.size * x.dtype.itemsize
        self.calls.append(CCall("take_rows", [out, self.dense(x), rows, width]))
        return [out]

    def write(
        self, x: StridedView, update: Any, *indices: StridedView, path: Path, add: bool, reuse: bool
    ) -> Any:
        part: Any = x
        for view_step in path:
            part = part and part.viewed(view_step)
        is_number = not isinstance(update, StridedView)
        if is_number and x.dtype in C_TYPES and np.result_type(x.dtype, hint(update)) == x.dtype:
            update = number(update, x.dtype)
        if part is None or not isinstance(update, StridedView):
            return None
        is_cast = {x.dtype, update.dtype} == {float32, float64} and not (add or indices)
        can_add = x.dtype in (float32, float64, int64) or (is_bfloat16(x.dtype) and not indices)
        if (update.dtype != x.dtype and not is_cast) or (add and not can_add):
            return None
        if not indices:
            self.calls += copying(part, update, add)
            return [x]
        if not (part.is_dense and part.size and self.can_index(x, indices)):
            return None
        rows, row = self.rows(part.shape, indices), part.shape[len(indices) :]
        table = self.dense(part, (part.size // math.prod(row), math.prod(row)))
        update = self.dense(update.broadcast(rows.shape + row))
        if add and x.dtype == float32:
            self.calls.append(CCall("scatter_add", [table, update, rows]))
        else:
            adds = ord(x.dtype.kind) if add else 0
            self.calls.append(CCall("put_rows", [table, update, rows, x.dtype.itemsize, adds]))
        return [x]

    def can_index(self, x: StridedView, indices: Sequence[StridedView]) -> bool:
        are_plain = all(index.dtype == int64 and index.size for index in indices)
        return are_plain and x.size > 0 and self.instr.out.size > 0

    def rows(self, shape: Shape, indices: Sequence[StridedView]) -> StridedView:
        """Flat, range-checked positions for the indices, cached so that backward reuses them."""
        key = (*self.instr.args[-len(indices) :], *shape[: len(indices)])
        if key not in self.located:
            out = allocated(broadcast_shapes(*(index.shape for index in indices)), int64)
            for axis, index in enumerate(indices):
                arguments = [out, self.dense(index.broadcast(out.shape)), shape[axis], axis == 0]
                self.calls.append(CCall("locate", arguments, can_fail=True))
            self.located[key] = out
        return self.located[key]
