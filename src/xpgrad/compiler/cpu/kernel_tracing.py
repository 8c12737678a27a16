"""Find the C calls that a kernel's Python wrapper makes, by running it on dummy arrays.

The calls are recorded, not made. They can be replayed only if NumPy did no work between them. To
check that, the dummies are read-only, and the wrapper runs twice on different contents: anything
that NumPy computed from the contents would differ between the runs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from xpgrad.adapters.numpy.native import recorder
from xpgrad.compiler.cpu.calls import CCall
from xpgrad.compiler.cpu.expressions import inner_loop
from xpgrad.compiler.cpu.symbolic_arrays import SymbolicArray
from xpgrad.compiler.cpu.views import MemoryBlock, StridedView, allocated, constant
from xpgrad.core.boxes import Shape
from xpgrad.core.dtypes import DType, is_floating
from xpgrad.core.graph import Instruction, ScalarInput
from xpgrad.core.symbols import symbols_in
from xpgrad.core.trees import tree_leaves, tree_map

MARKED = 1 << 12  # elements filled at each end of a dummy; the untouched pages cost no memory


class _NotReplayable(Exception):
    pass


def trace_kernel(
    instr: Instruction, wrapper: Callable[..., Any], operands: Sequence[Any]
) -> tuple[list[CCall], list[StridedView]] | None:
    """The C calls and the views of the results, or None if the instruction needs Python."""
    first, second = _CallRecorder(is_blank=True), _CallRecorder(is_blank=False)
    views = [x[1:4] if isinstance(x, StridedView) else x for x in operands]
    try:
        if symbols_in((views, instr.params)):
            symbolic = _SymbolicRecorder(is_blank=True)
            return symbolic.calls, symbolic.run(instr, wrapper, operands)
        results = first.run(instr, wrapper, operands)
        second.run(instr, wrapper, operands)
    except (_NotReplayable, ArithmeticError, AttributeError, IndexError, TypeError, ValueError):
        return None  # the wrapper wrote to a dummy, used its contents, or computed with a scalar
    return (first.calls, results) if first.log == second.log else None


class _CallRecorder:
    def __init__(self, is_blank: bool) -> None:
        self.is_blank = is_blank
        self.calls: list[CCall] = []
        self.log: list[Any] = []
        self.memory: list[tuple[np.ndarray, MemoryBlock, int]] = []  # and the address of its byte 0

    def run(
        self, instr: Instruction, wrapper: Callable[..., Any], operands: Sequence[Any]
    ) -> list[StridedView]:
        args = [
            self.dummy(x) if isinstance(x, StridedView) and not isinstance(arg, ScalarInput) else x
            for x, arg in zip(operands, instr.args, strict=True)
        ]
        token = recorder.set(self)
        try:
            out = wrapper(*args, **instr.params)
        finally:
            recorder.reset(token)
        if out is NotImplemented:
            raise _NotReplayable
        arrays = tree_leaves(tree_map(lambda _, x: x, instr.out, out))
        return [self.view_of(x, may_be_table=False) for x in arrays]

    def dummy(self, view: StridedView) -> np.ndarray:
        if not view.size:
            return np.empty(view.shape, view.dtype)
        memory, start = view.buffer.contents, 0
        if memory is None:  # only the bytes that the view spans
            reach = [(n - 1) * s for n, s in zip(view.shape, view.strides, strict=True)]
            start = view.offset + sum(min(x, 0) for x in reach)
            memory = np.zeros(sum(map(abs, reach)) // view.dtype.itemsize + 1, view.dtype)
            for end in () if self.is_blank else (memory[:MARKED], memory[-MARKED:]):
                is_float = view.dtype.kind == "f"
                end[...] = 1.5 if is_float else np.frombuffer(b"\x7f" * 16, view.dtype)[0]
                end[::3] = np.nan if is_float else end[0]
        memory = memory.view()
        memory.flags.writeable = False
        self.memory.append((memory, view.buffer, memory.ctypes.data - start))
        return view.on(memory, -start)

    def empty(self, shape: Shape, dtype: DType) -> np.ndarray:
        return self.dummy(allocated(shape, dtype))

    def call(self, name: str, args: Sequence[Any]) -> None:
        self.log += [name, *(repr(x) for x in args if not isinstance(x, np.ndarray | StridedView))]
        self.calls.append(
            CCall(name, [self.view_of(x) if isinstance(x, np.ndarray) else x for x in args])
        )

    def matmul(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        loop = inner_loop(np.matmul, a.dtype, b.dtype, a.dtype)
        if loop is None or (a.ndim, b.ndim) != (2, 2):
            raise _NotReplayable
        out = self.empty((a.shape[0], b.shape[1]), a.dtype)
        self.call("numpy_product", [a[None], b[None], out[None], *loop])
        return out

    def view_of(self, array: Any, may_be_table: bool = True) -> StridedView:
        if not isinstance(array, np.ndarray):
            raise _NotReplayable
        for number, (memory, buffer, zero) in enumerate(self.memory):
            low, high = byte_bounds(memory)
            if array.size and low <= array.ctypes.data < high:
                view = StridedView(
                    buffer, array.ctypes.data - zero, array.shape, array.strides, array.dtype
                )
                self.log.append((number, *view[1:]))
                return view
        # NumPy made this array. A lookup table or a number can be a constant, but a buffer cannot.
        is_work = is_floating(array.dtype) and array.flags.writeable and array.ndim
        if array.size and (is_work or not may_be_table):
            raise _NotReplayable
        view = constant(array)
        assert view.buffer.contents is not None
        self.log.append((view.buffer.contents.tobytes(), *view[1:]))
        return view


class _SymbolicRecorder(_CallRecorder):
    """Its dummies have no contents that NumPy could compute with, so one run is enough."""

    def dummy(self, view: StridedView) -> Any:
        return SymbolicArray(view, self.calls)

    def view_of(self, array: Any, may_be_table: bool = True) -> StridedView:
        return array.view if type(array) is SymbolicArray else super().view_of(array, may_be_table)
