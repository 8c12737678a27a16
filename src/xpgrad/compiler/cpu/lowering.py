"""From steps to calls. Each variable becomes a view, in the layout that its producer likes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpgrad.compiler.cpu.calls import Call
from xpgrad.compiler.cpu.expressions import C_TYPES, inner_loop
from xpgrad.compiler.cpu.loops import copying, fused_calls, number
from xpgrad.compiler.cpu.recording import record
from xpgrad.compiler.cpu.views import Buffer, View, allocated, constant
from xpgrad.compiler.effects import UPDATES, can_fail, overwritten
from xpgrad.compiler.graph import Graph, Var
from xpgrad.core.boxes import Shape
from xpgrad.core.devices import host
from xpgrad.core.dtypes import float32, float64, int64
from xpgrad.ops.bits import random_bits
from xpgrad.ops.composite import Composite
from xpgrad.ops.creation import full
from xpgrad.ops.cuts import Path
from xpgrad.ops.linear import matrix_product

OWN_FORMS = (
    "fused", "read", "write", "full", "broadcast", "duplicate", "concat", "check_range", "expect",
    "matmul",
)  # fmt: skip


class Lowering:
    """A method for an op returns the views of its results, or None to leave it to the adapter."""

    def __init__(self, graph: Graph, inputs: Sequence[View]) -> None:
        self.calls: list[Call] = []
        self.views = dict(zip(graph.inputs, inputs, strict=True))
        self.views |= {var: constant(value) for var, value in graph.constants.items()}
        self.located: dict[tuple[Any, ...], View] = {}
        self.packed: dict[tuple[Any, ...], Buffer] = {}
        own: dict[str, Callable[..., Any]] = {name: getattr(self, name) for name in OWN_FORMS}
        for step in graph.steps:
            self.step, first = step, len(self.calls)
            for place in overwritten(step):
                if (
                    not (x := self.views[step.args[place]]).is_whole
                    or x.buffer.contents is not None
                ):
                    self.views[step.args[place]] = self.copy(x, x.order)
            args = [self.views[x] if isinstance(x, Var) else x for x in step.args]
            results = own.get(step.name, self.kernel)(*args, **step.params) or self.in_python(args)
            self.views.update(zip(step.results, results, strict=True))
            for call in self.calls[first:]:
                call.step = step
                if call.can_fail or call.is_python:
                    call.operands = args

    def copy(self, x: View, order: Sequence[int] | None = None) -> View:
        out = allocated(x.shape, x.dtype, order)
        self.calls += copying(out, x)
        return out

    def dense(self, x: View, shape: Shape | None = None) -> View:
        """In C order, and in this shape."""
        out = (x if x.is_dense else self.copy(x)).reshaped(x.shape if shape is None else shape)
        assert out is not None
        return out

    def in_python(self, args: list[Any]) -> list[View]:
        models = {x.shape: x.order for x in reversed(args) if isinstance(x, View)}
        results = [allocated(x.shape, x.dtype, models.get(x.shape)) for x in self.step.results]
        self.calls.append(Call(args=list(results), can_fail=can_fail(self.step)))
        return results

    def kernel(self, /, *args: Any, **params: Any) -> list[View] | None:
        """Through the adapter's launcher, which may need dense operands to stay out of NumPy."""
        step, launcher = self.step, host().adapter.kernels.get(self.step.op)
        has_c = isinstance(step.op, Composite | str) or step.op in (*UPDATES, matrix_product)
        if step.op is not random_bits and not (has_c and step.reads[0].dtype == float32):
            return None
        if launcher is None or not step.results[0].size:
            return None
        found, copies = record(step, launcher, args), []
        if found is None:
            loose = {
                x: allocated(x.shape, x.dtype)
                for x in args
                if isinstance(x, View) and not x.is_dense
            }
            copies = [call for x, out in loose.items() for call in copying(out, x)]
            found = record(step, launcher, [loose.get(x, x) for x in args]) if loose else None
        if found is None:
            return None
        calls, results = found
        if (
            step.op in UPDATES
            and len(calls) == 1
            and args[0].is_whole
            and args[1].buffer is not args[0].buffer
        ):
            calls[0].reuses = [(results[0].buffer, args[0].buffer)]
        given = {x.buffer for x in args if isinstance(x, View) and step.op not in UPDATES}
        for call in calls:
            call.only_reads = frozenset(given)
        if "convolution" in step.name:
            calls = self.packed_once(calls, step.args[2 if step.name.endswith("backward") else 1])
        self.calls += copies + calls
        return results

    def packed_once(self, calls: list[Call], weight: Var) -> list[Call]:
        """Filters that an earlier convolution has rearranged in the same way are used again."""
        kept: list[Call] = []
        earlier: dict[Buffer, Buffer] = {}
        for call in calls:
            out, *sources = call.args = [
                x._replace(buffer=earlier[x.buffer])
                if isinstance(x, View) and x.buffer in earlier
                else x
                for x in call.args
            ]
            if (
                call.function == "map_copy"
                and sources[0].buffer is self.views[weight].buffer
                and out.is_whole
            ):
                first = self.packed.setdefault((weight, sources[0], out.strides), out.buffer)
                earlier[out.buffer] = first
                if first is not out.buffer:
                    continue
            else:
                call.only_reads |= set(earlier.values())
            kept.append(call)
        return kept

    def fused(self, *args: View, loop: Any) -> list[View]:
        calls, results = fused_calls(loop, args)
        self.calls += calls
        return results

    def full(self, *, shape: Shape, fill: Any, dtype: Any, device: Any) -> list[View]:
        return [constant(full(shape=(), fill=fill, dtype=dtype, device=device)).broadcast(shape)]

    def broadcast(self, x: View, *, shape: Shape) -> list[View]:
        return [x.broadcast(shape)]

    def duplicate(self, x: View) -> list[View]:
        return [self.copy(x, x.order)]

    def concat(self, *pieces: View, axis: int, lengths: Shape) -> list[View]:
        whole, start = self.step.out, 0
        out = allocated(whole.shape, whole.dtype, max(pieces, key=lambda x: x.size).order)
        for piece, length in zip(pieces, lengths, strict=True):
            key = (*[slice(None)] * axis, slice(start, start + length), ...)
            self.calls += copying(out.sliced(key), piece)
            start += length
        return [out]

    def matmul(self, a: View, b: View) -> list[View] | None:
        """Where the adapter would call `np.matmul`, C calls the loop behind it."""
        if a.dtype != b.dtype or a.dtype not in (float32, float64) or not a.size * b.size:
            return None
        if found := self.kernel(a, b):
            return found
        if not (loop := inner_loop(np.matmul, a.dtype, a.dtype, a.dtype)):
            return None
        out, stacks = allocated(self.step.out.shape, a.dtype), []
        for x in (a, b, out):
            x = x.broadcast(out.shape[:-2] + x.shape[-2:])
            shape = (math.prod(out.shape[:-2]), *x.shape[-2:])
            stacks.append(x.reshaped(shape) or self.dense(x, shape))
        self.calls.append(Call("numpy_product", [*stacks, *loop]))
        return [out]

    def check_range(self, x: View, *, size: int, what: str, ignored: int | None = None) -> Any:
        if x.dtype != int64 or not -(2**63) <= (ignored or 0) < 2**63:
            return None
        arguments = [self.dense(x), size, ignored or 0, ignored is not None]
        self.calls.append(Call("check_range", arguments, can_fail=True))
        return [x]

    def expect(self, flag: View, *, value: bool) -> list[View]:
        self.calls.append(Call("expect", [flag, value], can_fail=True))
        return [flag]

    def read(self, x: View, *indices: View, path: Path, copy: bool = False) -> list[View] | None:
        if indices and not self.can_index(x, indices):
            return None
        for cut in path:
            x = x.cut(cut) or self.dense(x, cut.after)  # type: ignore[union-attr]
        if not indices:
            return self.duplicate(x) if copy else [x]
        rows, out = self.rows(x.shape, indices), allocated(self.step.out.shape, x.dtype)
        width = out.size // rows.size * x.dtype.itemsize
        self.calls.append(Call("take_rows", [out, self.dense(x), rows, width]))
        return [out]

    def write(
        self, x: View, update: Any, *indices: View, path: Path, add: bool, reuse: bool
    ) -> Any:
        part: Any = x
        for cut in path:
            part = part and part.cut(cut)
        if (
            not isinstance(update, View)
            and x.dtype in C_TYPES
            and np.can_cast(np.result_type(x.dtype, update), x.dtype)
        ):
            update = number(update, x.dtype)
        if part is None or not isinstance(update, View):
            return None
        is_cast = {x.dtype, update.dtype} == {float32, float64} and not (add or indices)
        if (update.dtype != x.dtype and not is_cast) or (
            add and x.dtype not in (float32, float64, int64)
        ):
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
            self.calls.append(Call("scatter_add", [table, update, rows]))
        else:
            self.calls.append(
                Call("put_rows", [table, update, rows, x.dtype.itemsize, ord(x.dtype.kind) * add])
            )
        return [x]

    def can_index(self, x: View, indices: Sequence[View]) -> bool:
        return bool(x.size and self.step.out.size) and all(
            i.dtype == int64 and i.size for i in indices
        )

    def rows(self, shape: Shape, indices: Sequence[View]) -> View:
        """The checked positions that indices name among the leading axes. Backward reuses them."""
        key = (*self.step.args[-len(indices) :], *shape[: len(indices)])
        if key not in self.located:
            out = allocated(np.broadcast_shapes(*(index.shape for index in indices)), int64)
            for axis, index in enumerate(indices):
                arguments = [out, self.dense(index.broadcast(out.shape)), shape[axis], axis == 0]
                self.calls.append(Call("locate", arguments, can_fail=True))
            self.located[key] = out
        return self.located[key]
