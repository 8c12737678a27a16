"""Builds and runs a native loop, as one op with derivatives of every order.

Forward keeps its tape while all tapes fit the memory budget. Otherwise backward runs forward again.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xpgrad.adapters.numpy import native
from xpgrad.adapters.numpy.build import load_generated
from xpgrad.compiler.loops import fourier
from xpgrad.compiler.loops.derivatives import tangent_program
from xpgrad.compiler.loops.ir import LoopProgram
from xpgrad.compiler.loops.nests import UFUNCS
from xpgrad.compiler.loops.printer import LoopPrinter
from xpgrad.compiler.loops.snapshot import INTEGER_RESULTS
from xpgrad.core.boxes import Array, Namespace, Shape, Value
from xpgrad.core.errors import GradientError
from xpgrad.core.op import Op, Parents
from xpgrad.ops.indexing import read
from xpgrad.ops.linear import stack
from xpgrad.ops.view_steps import Slice

OUT_OF_MEMORY, NOT_FINITE, TAPE_FULL = -2, -3, -4  # as in prelude.h
SMALL_TAPE = 1 << 22  # bytes
REASONS = {
    NOT_FINITE: "a number is not finite, or a derivative is singular",
    TAPE_FULL: "one iteration needs more tape than the budget",
}
Buffers = dict[int, np.ndarray]  # by number
_library = functools.lru_cache(maxsize=64)(load_generated)
_spare_tapes: list[tuple[int, int]] = []  # addresses and sizes. New memory is slow to touch.
_tapes: weakref.WeakSet[NativeRun] = weakref.WeakSet()


def memory_budget() -> int:
    return int(float(os.environ.get("XPGRAD_LOOP_MEMORY_MB", "1024")) * 2**20)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Pause the profile hook by which `xg.compile` watches a call. Translation calls a lot."""
    hook = sys.getprofile()
    if is_ours := getattr(hook, "__qualname__", "") == "CallWatcher._on_event":
        sys.setprofile(None)
    try:
        yield
    finally:
        if is_ours:
            sys.setprofile(hook)


class _RunFields(ctypes.Structure):
    """`Run` in prelude.h."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "buffers", "adjoints", "tape", "tape_bytes", "tape_is_ours", "used", "budget",
            "is_nested", "done", "steps", "elements", "polls", "release_gil", "take_gil", "thread",
            "check_signals", "call_python", "callback", "run_nest", "enqueue",
            "empty_queue", "ufuncs", "queues",
        )
    )  # fmt: skip


_UFUNCS = np.array(list(UFUNCS.values()), np.int64)


@functools.cache
def _addresses() -> dict[str, Any]:
    """What the generated C calls."""
    python, kernels = ctypes.pythonapi, native.library()
    functions = {
        "release_gil": python.PyEval_SaveThread, "take_gil": python.PyEval_RestoreThread,
        "check_signals": python.PyErr_CheckSignals, "run_nest": kernels.run_nest,
        "enqueue": kernels.enqueue, "empty_queue": kernels.empty_queue,
        "call_python": python.PyObject_CallFunction,
    }  # fmt: skip
    addresses = {name: ctypes.cast(x, ctypes.c_void_p).value for name, x in functions.items()}
    return addresses | {"ufuncs": _UFUNCS.ctypes.data, "callback": id(fourier.callback)}


_PASS = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(_RunFields)
)  # raises what a signal handler did
_RELEASE = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


class LoopKernel:
    """A program with its active inputs. It builds each version of the C when that is first used."""

    def __init__(
        self, program: LoopProgram, active: set[Any], traced: set[Any], is_tangent: bool = False
    ) -> None:
        self.program, self.active, self.is_tangent = program, active, is_tangent
        self.traced = traced  # see `LoopProgram.traced_results`
        self.outputs = {s.number + k for s in program.written & traced for k in range(s.copies)}
        self.dtypes = {s.number + k: s.dtype for s in program.sites for k in range(s.copies)}
        self.written = {site.number for site in program.written if site.is_input}
        sites = [site for site in program.sites if site in active]
        self.differentiable = {site.number + k for site in sites for k in range(site.copies)}
        self.inputs = sorted(site.number for site in sites if site.is_input)
        self.exits: list[tuple[str, str]] = []
        self.built: dict[bool, dict[str, Any]] = {}
        self.longest_tape = 0  # in bytes, of the runs so far

    def functions(self, is_taping: bool) -> dict[str, Any]:
        if is_taping not in self.built:
            with unwatched():
                printer = LoopPrinter(
                    self.program, self.active, self.traced, is_taping, checks=not self.is_tangent
                )
            library, self.exits = _library(printer.source), printer.exits
            kinds = {"forward": _PASS, "release": _RELEASE}
            kinds |= {"backward": _PASS} if is_taping else {}
            self.built[is_taping] = {name: kind((name, library)) for name, kind in kinds.items()}
        return self.built[is_taping]

    @functools.cached_property
    def tangent(self) -> LoopKernel:
        program = tangent_program(self.program, self.active)
        traced = [*self.inputs, *(n + self.program.count for n in self.inputs)]
        return LoopKernel(program, program.activity(traced), self.traced, is_tangent=True)


def _table(count: int, buffers: Buffers) -> np.ndarray:
    table = np.zeros((count, 3), np.int64)
    rows = [(x.__array_interface__["data"][0], x.nbytes) for x in buffers.values()]
    table[list(buffers), :2] = np.reshape(rows, (-1, 2))
    return table


def _reuse_tape(state: _RunFields, needed: int) -> None:
    """Take the largest spare tape of up to a few times `needed`. Longer loops need the others."""
    fitting = [tape for tape in list(_spare_tapes) if tape[1] <= 4 * needed + SMALL_TAPE]
    with contextlib.suppress(ValueError):  # there is none, or another thread has taken it
        _spare_tapes.remove(tape := max(fitting, key=lambda tape: tape[1]))
        state.tape, state.tape_bytes, state.tape_is_ours = *tape, 1


def _free_tape(state: _RunFields, release: Any) -> None:
    if state.tape_bytes + sum(size for _, size in _spare_tapes) <= memory_budget() // 2:
        _spare_tapes.extend([(state.tape, state.tape_bytes)] * state.tape_is_ours)
    else:
        release(ctypes.addressof(state) + _RunFields.tape.offset, 1)


class NativeRun:
    """One forward pass. It leaves the given buffers as they are."""

    def __init__(
        self,
        kernel: LoopKernel,
        given: Buffers,
        is_taping: bool,
        may_pause: bool = False,
        is_nested: bool = False,
    ) -> None:
        self.kernel, self.functions = kernel, kernel.functions(is_taping)
        self.buffers = {
            n: np.array(x, order="C")
            if n in kernel.written
            else np.require(x, requirements=["C", "A"])
            for n, x in given.items()
        }
        self.table = table = _table(kernel.program.count, self.buffers)
        self.state = state = _RunFields(table.ctypes.data, is_nested=is_nested, **_addresses())
        state.budget = max(memory_budget() // 4, 1) * may_pause
        release = self.functions["release"]
        self.release = weakref.finalize(self, lambda: release(table.ctypes.data, len(table)))
        if is_taping:
            _reuse_tape(state, kernel.longest_tape)
            weakref.finalize(self, _free_tape, state, release).atexit = False
        self.status = self.functions["forward"](state)
        kernel.longest_tape = max(kernel.longest_tape, state.used)
        if self.status == OUT_OF_MEMORY:
            raise MemoryError("A native loop could not get its working memory.")

    def contents(self, number: int, shape: Shape) -> np.ndarray:
        """The first elements of a buffer."""
        (address, size, is_ours), dtype = self.table[number].tolist(), self.kernel.dtypes[number]
        if number in self.buffers and not is_ours and self.buffers[number].shape == shape:
            return self.buffers[number]
        out = np.zeros(shape, dtype)
        ctypes.memmove(out.ctypes.data, address, min(size, out.nbytes))
        return out

    def keep_tape(self) -> bool:
        """Free all that backward does not need. False if the tape would exceed the budget."""
        self.release()
        self.buffers = {n: x for n, x in self.buffers.items() if n not in self.kernel.written}
        if sum(run.state.used for run in list(_tapes)) + self.state.used > memory_budget():
            return False
        _tapes.add(self)
        return True

    def backward(self, seeds: Buffers) -> Buffers:
        """The adjoint of each buffer at the start, given the adjoints of some at the end."""
        kernel, sizes, adjoints = self.kernel, self.table[:, 1].tolist(), {}
        for n in kernel.differentiable:
            dtype, seed = kernel.dtypes[n], seeds.get(n)
            if seed is not None and seed.nbytes == sizes[n]:
                adjoints[n] = np.array(seed, dtype, order="C").reshape(-1)
            elif sizes[n] or n in kernel.inputs:
                adjoints[n] = np.zeros(sizes[n] // dtype.itemsize, dtype)
                if seed is not None:
                    adjoints[n][: seed.size] = seed.reshape(-1)
        tables = [_table(len(sizes), buffers) for buffers in (self.buffers, adjoints)]
        state = _RunFields.from_buffer_copy(self.state)
        state.budget = 0
        state.buffers, state.adjoints = (table.ctypes.data for table in tables)
        self.functions["backward"](state)
        return adjoints


def _map_examples(op: Op, values: list[Value], batched: list[bool]) -> tuple[Value, ...]:
    def example(i: int) -> list[Value]:
        pairs = zip(values, batched, strict=True)
        return [read(x, path=(Slice((i, ...)),)) if flag else x for x, flag in pairs]

    results = [op(*example(i)) for i in range(values[batched.index(True)].shape[0])]
    return tuple(stack(list(column), 0) for column in zip(*results, strict=True))


def _or_zeros(values: Sequence[Value], likes: Sequence[tuple[Shape, Any]]) -> list[Value]:
    return [np.zeros(*like) if x is None else x for x, like in zip(values, likes, strict=True)]


@dataclass(eq=False, repr=False)
class LoopOp(Op):
    """Some iterations of a loop, from the buffers `kernel.inputs` to the buffers `outputs`."""

    kernel: LoopKernel
    fixed: Buffers  # the inputs without derivatives
    outputs: dict[int, Shape]
    integers: np.ndarray  # the loop's integer results, which every later run must repeat
    results: tuple[Array, ...] | None = None  # of the run that has taken place already
    run: NativeRun | None = None  # that earlier run, if it has kept its tape
    name = "native_loop"

    def forward(self, arrays: Sequence[Array], is_taping: bool) -> NativeRun:
        run = NativeRun(
            self.kernel, self.fixed | dict(zip(self.kernel.inputs, arrays, strict=True)), is_taping
        )
        if run.status or not np.array_equal(run.buffers[INTEGER_RESULTS], self.integers):
            raise GradientError(
                "A native loop took another branch when it ran again for a derivative, as a test "
                "in it is within rounding of a tie. Set XPGRAD_NATIVE_LOOPS=0."
            )
        return run

    def portable(self, xp: Namespace, /, *arrays: Array) -> tuple[Array, ...]:
        if (results := self.results) is not None:
            self.results = None
            return results
        run = self.forward(arrays, is_taping=False)
        return tuple(run.contents(*output) for output in self.outputs.items())

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return values[: len(parents)]

    def types(self) -> list[tuple[Shape, Any]]:
        return [(shape, self.kernel.dtypes[n]) for n, shape in self.outputs.items()]

    def with_tangents(self) -> LoopOp:
        """The op that takes tangents after the inputs, and gives tangents after the outputs."""
        tangents = {n + self.kernel.program.count: shape for n, shape in self.outputs.items()}
        return replace(
            self,
            kernel=self.kernel.tangent,
            outputs=self.outputs | tangents,
            results=None,
            run=None,
        )

    def jvp(self, tangents: list[Value], values: list[Value], /) -> tuple[Value, ...]:
        inputs = values[: len(tangents)]
        tangents = _or_zeros(tangents, [(x.shape, x.dtype) for x in inputs])
        return self.with_tangents()(*inputs, *tangents)[len(self.outputs) :]

    def vjp(self, g: Value, saved: list[Value], parents: Parents, /) -> Sequence[Value]:
        return AdjointOp(self)(*saved[: len(parents)], *_or_zeros(g, self.types()))

    def batch(self, values: list[Value], batched: list[bool], /) -> tuple[Value, ...]:
        return _map_examples(self, values, batched)


@dataclass(eq=False, repr=False)
class AdjointOp(Op):
    """The backward pass: from a loop's inputs x and the outputs' cotangents g, it gives J(x)ᵀ g."""

    loop: LoopOp
    name = "native_loop_backward"

    def portable(self, xp: Namespace, /, *arrays: Array) -> tuple[Array, ...]:
        loop, count = self.loop, len(self.loop.kernel.inputs)
        run = loop.run or loop.forward(arrays[:count], is_taping=True)
        adjoints = run.backward(dict(zip(loop.outputs, arrays[count:], strict=True)))
        pairs = zip(loop.kernel.inputs, arrays, strict=False)
        return tuple(adjoints[n][: x.size].reshape(x.shape) for n, x in pairs)

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return values[: len(parents)]

    def _second(self, values: list[Value], tangents: Sequence[Value]) -> Sequence[Value]:
        """The tangent of Jᵀ g, which is the adjoint of x in the loop with tangents."""
        count = len(self.loop.kernel.inputs)
        tangents = _or_zeros(tangents, [(x.shape, x.dtype) for x in values])
        args = *values[:count], *tangents[:count], *tangents[count:], *values[count:]
        return AdjointOp(self.loop.with_tangents())(*args)[:count]

    def jvp(self, tangents: list[Value], values: list[Value], /) -> tuple[Value, ...]:
        return tuple(self._second(values[: len(tangents)], tangents))

    def vjp(self, g: Value, saved: list[Value], parents: Parents, /) -> Sequence[Value]:
        """The Hessian is symmetric, so it is its own transpose."""
        count, values = len(g), saved[: len(parents)]
        by_x = self._second(values, [*g, *[None] * len(self.loop.outputs)])
        return [*by_x, *self.loop.jvp(list(g), values[:count])]

    def batch(self, values: list[Value], batched: list[bool], /) -> tuple[Value, ...]:
        return _map_examples(self, values, batched)
