"""A native loop as a step of the graph that `xg.compile` records.

The Python after a loop has seen its plain results, such as counters and the lengths of lists, and
the graph holds them as constants. So a replay is valid only if the loop gives the same ones again.
"""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from xpgrad.compiler.capture import CaptureBox
from xpgrad.compiler.loops.runtime import AdjointOp, Buffers, LoopKernel, LoopOp, NativeRun
from xpgrad.core.boxes import Array, Box, Namespace, Value, innermost
from xpgrad.core.capture_api import capturing, fall_back
from xpgrad.core.op import Op, Parents
from xpgrad.ops.checks import anywhere

NOT_REPLAYED = "it has a long loop, which runs natively by itself"
VARIES = "it has a long loop whose number of steps or other plain results differ between calls"
# The loops whose plain results have changed. A program for each outcome would not pay.
VARYING = weakref.WeakSet[LoopKernel]()


def is_recording() -> bool:
    """Whether `xg.compile` is recording a call that it can still replay."""
    return getattr(capturing.get(), "fallback_reason", None) == ""


def recorded(loop: LoopOp, given: dict[int, Value], plain: Buffers, done: int) -> list[Value]:
    """The traced outputs of a loop that has just run `done` iterations, as results of a step."""
    inputs = [*loop.kernel.inputs, *loop.fixed]
    op = ReplayedLoop(loop, inputs, list(plain), done)
    is_valid, *outputs = op(*map(given.get, inputs), *plain.values())
    anywhere(is_valid)  # which makes a guard of it
    return outputs


def guard_numbers(kernel: LoopKernel, output: Value, parts: list[slice]) -> None:
    """Guard the plain results that are parts of a traced output."""
    mask = np.zeros(output.shape, bool)
    for part in parts:
        mask[part] = True
    anywhere(SameNumbers(kernel)(output, mask, innermost(output)[mask]))


class SameNumbers(Op):
    """Whether the masked elements of a loop's output have the expected bits."""

    differentiable = False

    def __init__(self, kernel: LoopKernel) -> None:
        self.kernel, self.name = kernel, f"native_loop_{id(kernel):x}_same_numbers"

    def portable(self, xp: Namespace, /, output: Array, mask: Array, expected: Array) -> Array:
        if not (is_same := output[mask].tobytes() == expected.tobytes()):
            VARYING.add(self.kernel)
        return np.array(is_same)


class ReplayedLoop(Op):
    """From a loop's buffers and the plain results that are expected, to a flag and its outputs."""

    def __init__(self, loop: LoopOp, inputs: list[int], plain: list[int], done: int) -> None:
        """`inputs` and `plain` are buffers' numbers, and `done` is the number of iterations."""
        self.loop, self.inputs, self.plain, self.done = loop, inputs, plain, done
        self.name = f"native_loop_{id(loop.kernel):x}"  # graphs are compared by their text
        self.latest = threading.local()  # its `run` has the tape, until backward takes it
        self.latest.run, loop.run = loop.run, None

    def portable(self, xp: Namespace, /, *arrays: Array) -> tuple[Array, ...]:
        loop = self.loop
        if loop.results is not None:  # the call that is being recorded
            return np.array(True), *loop.portable(xp)
        if loop.kernel not in VARYING:
            given = dict(zip(self.inputs, map(np.asarray, arrays), strict=False))
            run = NativeRun(loop.kernel, given, is_taping=True, may_pause=True)
            expected = zip(self.plain, arrays[len(given) :], strict=True)
            if (run.status, run.state.done) == (0, self.done) and all(
                run.contents(n, x.shape).tobytes() == x.tobytes() for n, x in expected
            ):
                outputs = [run.contents(*output) for output in loop.outputs.items()]
                self.latest.run = run if run.keep_tape() else None
                return np.array(True), *outputs
        VARYING.add(loop.kernel)
        return np.array(False), *(np.zeros(*kind) for kind in loop.types())

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return values[: len(parents) + 1]

    def vjp(self, g: Value, saved: list[Value], parents: Parents, /) -> Sequence[Value]:
        loop, rest = self.loop, [None] * (len(parents) - len(self.loop.kernel.inputs))
        if any(isinstance(x, Box) and type(x) is not CaptureBox for x in g):  # as in a Jacobian
            fall_back(NOT_REPLAYED)
            return [*loop.vjp(g[1:], saved, parents[: -len(rest)]), *rest]
        pairs = zip(g[1:], loop.types(), strict=True)
        seeds = [np.zeros(*kind) if x is None else x for x, kind in pairs]
        return [*ReplayedAdjoint(self)(saved[-1], *saved[: len(self.inputs)], *seeds), *rest]


class ReplayedAdjoint(Op):
    """From the flag, the loop's buffers and its outputs' cotangents, to its inputs' cotangents."""

    def __init__(self, forward: ReplayedLoop) -> None:
        self.forward, self.name = forward, f"{forward.name}_backward"

    def portable(self, xp: Namespace, /, is_valid: Array, *arrays: Array) -> tuple[Array, ...]:
        forward, count = self.forward, len(self.forward.loop.kernel.inputs)
        if not is_valid:
            return tuple(map(np.zeros_like, arrays[:count]))
        arrays = tuple(map(np.asarray, arrays))
        fixed = dict(zip(forward.inputs[count:], arrays[count:], strict=False))
        loop = replace(forward.loop, fixed=fixed, run=vars(forward.latest).pop("run", None))
        return AdjointOp(loop).portable(xp, *arrays[:count], *arrays[len(forward.inputs) :])
