"""One translation of a loop: its guards, its program, and how to run it on the user's objects."""

from __future__ import annotations

import ast
import os
import threading
import weakref
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np

from xpgrad.autodiff import singular_points
from xpgrad.autodiff.forward import ForwardBox
from xpgrad.autodiff.reverse import TAPE, ReverseBox
from xpgrad.compiler.capture import unrecorded
from xpgrad.compiler.loops import ir, replay
from xpgrad.compiler.loops.complex_numbers import as_pairs
from xpgrad.compiler.loops.control import NO_JUMP
from xpgrad.compiler.loops.inputs import Inputs, Object
from xpgrad.compiler.loops.ir import UnsupportedError
from xpgrad.compiler.loops.results import Encoded, Encoder, Results, differs, extent, layout_of
from xpgrad.compiler.loops.runtime import REASONS, TAPE_FULL, Buffers, LoopKernel, LoopOp, NativeRun
from xpgrad.compiler.loops.snapshot import (
    FLOAT_RESULTS,
    INTEGER_RESULTS,
    INTEGERS,
    MARKS,
    MISSING,
    USED_UP,
    Snapshot,
)
from xpgrad.compiler.loops.translator import Translator
from xpgrad.compiler.loops.values import UNBOUND, PairSite
from xpgrad.core.boxes import Box, Shape, Trace, Value, innermost
from xpgrad.core.capture_api import fall_back
from xpgrad.core.dtypes import float64, int64
from xpgrad.dropin.lift.loop_headers import ENDED, variables_of
from xpgrad.ops.indexing import Cell
from xpgrad.ops.singular import FLAGGED, Flagged
from xpgrad.tensors.from_python import snapshot as copy_once

MAX_RESTARTS = 200
MAX_DRAWS = 2**22  # for one run, from one generator
_regular = weakref.WeakKeyDictionary[Trace, set[int]]()  # nodes that follow no singular point
_committing = threading.RLock()
if hasattr(os, "register_at_fork"):  # the thread that holds the lock is not in the child
    os.register_at_fork(after_in_child=_committing._at_fork_reinit)  # type: ignore[attr-defined]


@dataclass
class Outcome:
    iterations: int
    variables: dict[str, object]
    saved_seconds: float  # a rough estimate, from counts alone
    exit: tuple[str, str] | None  # the line and the reason, if an iteration was left to Python


def _differentiating(value: Value) -> list[Trace]:
    """The running traces that take derivatives of a value, newest first."""
    traces = []
    while isinstance(value, Box):
        traces += [value.trace] * (
            type(value) in (ReverseBox, ForwardBox) and not value.trace.finished
        )
        value = value.value
    return traces


def _follows_singular_point(value: Value, is_nested: bool) -> bool:
    """Whether the value comes from a point such as sqrt(0), whose limit needs every later op."""
    while isinstance(value, Box):
        if getattr(value.trace, "met_singular_point", False):
            return True
        if type(value) is ReverseBox and FLAGGED:
            regular, found = _regular.setdefault(value.trace, set()), {}
            pending: list[Any] = [value.node]
            while pending:
                if (
                    (node := pending.pop())
                    and node.order not in regular
                    and node.order not in found
                ):
                    found[node.order] = node
                    pending += node.parents or ()
            flagged = [node for node in found.values() if type(node.saved) is Flagged]
            if flagged and unrecorded(singular_points.needs_later_ops, flagged, is_nested):
                return True
            regular.update(found if value.trace is not TAPE else ())
        value = value.value
    return False


class LoopVariant:
    def __init__(
        self,
        code: CodeType,
        loop: ast.For | ast.While,
        modes: tuple[bool, bool],
        roots: tuple[object, ...],
    ) -> None:
        facts: set[Hashable] = set()
        for _ in range(MAX_RESTARTS):
            snapshot = Snapshot(*roots)
            with ir.building(ir.BlockBuilder(facts=facts)) as builder:
                try:
                    self._translate(Inputs(snapshot), code, loop, modes)
                except ir.RestartError:
                    continue
                except UnsupportedError as error:
                    error.origin = error.origin or builder.origin
                    raise
                finally:  # the translator has cycles, which must not keep the user's arrays alive
                    vars(snapshot).clear()
            self.kernels: dict[frozenset[int], LoopKernel] = {}
            return
        raise UnsupportedError("it uses too many lists")

    def _translate(
        self, inputs: Inputs, code: CodeType, loop: Any, modes: tuple[bool, bool]
    ) -> None:
        builder, encoder = ir.builder.get(), Encoder(inputs)
        for number, dtype in enumerate((int64, int64, float64, int64)):
            inputs.pointer(number, dtype)
        builder.marks = inputs.pointer(MARKS, int64) if "marks" in builder.facts else None
        translator = Translator(inputs, code, loop)
        self.variables: dict[str, Encoded] = {}
        self.stores: list[tuple[Object, Any, Encoded]] = []
        with ir.inside(ir.Block()) as main:
            translator.translate(*modes)
            self.has_ended = encoder.put(translator.control.jumped("not_equal", NO_JUMP))
            for key, value in translator.control.state.items():
                owner, name = key
                if owner is None or value is UNBOUND or value is translator.control.initial(key):
                    continue
                if owner is translator.outermost:
                    self.variables[str(name)] = encoder.encode(value)
                elif isinstance(owner, Object) and owner.kind != "list":
                    self.stores.append((owner, name, encoder.encode(value)))
            self.lists = [
                (
                    x.index,
                    b.is_read,
                    b.is_changed,
                    encoder.put(b.values, b.tags, *map(ir.load, b.counts)),
                )
                for x, b in translator.objects.lists.buffered.items()
            ]
        edits = any(is_read and is_changed for _, is_read, is_changed, _ in self.lists)
        self.assigns_shared = bool(edits or self.stores or {*code.co_freevars} & {*self.variables})
        self.reads, self.counts, self.views = inputs.reads, encoder.counts, encoder.views
        self.draws = inputs.draws.values()
        self.program = ir.LoopProgram(ir.Block([*inputs.block, *main]))
        sites = [site for site in self.program.sites if isinstance(site, PairSite)]
        self.pairs = {site.number + k for site in sites for k in range(site.copies)}

    def matches(self, roots: Sequence[object]) -> Snapshot | None:
        snapshot = Snapshot(*roots)
        return snapshot if all(snapshot.read(*read) == seen for read, seen in self.reads) else None

    def kernel(self, traced: frozenset[int]) -> LoopKernel:
        if traced not in self.kernels:
            sets = self.program.activity(traced), self.program.traced_results(traced)
            equal = (
                known for known in self.kernels.values() if (known.active, known.traced) == sets
            )
            self.kernels[traced] = next(equal, None) or LoopKernel(self.program, *sets)
        return self.kernels[traced]

    def buffers(self, snapshot: Snapshot) -> dict[int, Value]:
        given = dict(enumerate(snapshot.buffers))
        given[INTEGERS] = np.array(snapshot.integers, int64)
        given[MARKS] = np.zeros(self.program.count, int64)
        given[FLOAT_RESULTS], given[INTEGER_RESULTS] = map(np.zeros, self.counts, (float64, int64))
        return given

    def plain(self, given: dict[int, Value]) -> Buffers:
        return {n: as_pairs(np.asarray(innermost(x))) for n, x in given.items()}

    def _traces_any(self, names: Collection[str], kernel: LoopKernel) -> bool:
        """Whether a traced value reaches one of these ops, or becomes an integer or a bool."""
        return bool(names) and any(
            (step.name in names or (step.name == "convert" and step.out.dtype.kind != "f"))
            and not kernel.active.isdisjoint(step.reads)
            for step in self.program.steps
        )

    def run(
        self, snapshot: Snapshot, may_build: bool, refused: Collection[str] = ()
    ) -> Outcome | None:
        """None if the loop is not hot enough to wait for other C, or traces a `refused` op."""
        outcome = self._run(snapshot, may_build, refused)
        if outcome and outcome.exit and outcome.exit[1] == USED_UP:
            for draws in self.draws:  # only now, as `_would_lose_writes` draws the same count again
                draws.count = min(4 * draws.count, MAX_DRAWS)
        return outcome

    def _run(self, snapshot: Snapshot, may_build: bool, refused: Collection[str]) -> Outcome | None:
        given = self.buffers(snapshot)
        traces = {n: found for n, x in given.items() if (found := _differentiating(x))}
        kernel, every = (
            self.kernel(frozenset(traces)),
            {t for found in traces.values() for t in found},
        )
        is_taping = len(every) == 1 and any(type(x) is ReverseBox for x in given.values())
        if (not may_build and is_taping not in kernel.built) or self._traces_any(refused, kernel):
            return None
        for storage in snapshot.storages.values():
            value = given[storage.number]
            is_leaf = TAPE.owns(value) and value.node.op is None
            if storage.number in kernel.written and (is_leaf or not storage.is_writeable):
                raise UnsupportedError("it may write to a read-only array")
            needs_copy = every or storage.number in kernel.written
            if needs_copy and isinstance(storage.owner, np.ndarray):  # which the user may change
                given[storage.number] = unrecorded(copy_once, value)
        given = {n: as_pairs(x) for n, x in given.items()}
        raw = self.plain(given)
        # `cost`, `lost` and `saved` are seconds, estimated from counts and not from a clock.
        cost = 1e-9 * sum(x.nbytes for x in raw.values()) + snapshot.seconds
        is_nested = len(every) > 1 or TAPE in every
        if any(_follows_singular_point(given[n], is_nested) for n in traces):
            raise UnsupportedError("an input comes from a singular point, such as sqrt(0)")
        run, left = NativeRun(kernel, raw, is_taping, may_pause=True, is_nested=is_nested), None
        done = raw[INTEGERS][0] = run.state.done
        if run.status:
            left = kernel.exits[run.status - 1] if run.status > 0 else ("", REASONS[run.status])
            lost = 2 * cost + 2e-9 * run.state.tape_bytes * (run.status == TAPE_FULL)
            lost += 2e-8 * run.state.steps + 1e-9 * run.state.elements  # an overflow shows last
            del run  # it stopped inside an iteration, so only the whole ones run again
            if not done or (run := NativeRun(kernel, raw, is_taping, is_nested=is_nested)).status:
                return Outcome(0, {}, -lost, left)
        saved = 2e-5 * run.state.steps + 1e-8 * run.state.elements - cost
        if not is_taping or is_nested or kernel in replay.VARYING:
            fall_back(replay.VARIES if kernel in replay.VARYING else replay.NOT_REPLAYED)
        with _committing:
            if threading.active_count() > 1 and self._would_lose_writes(snapshot, run, raw):
                return Outcome(0, {}, -1.0, ("", "another thread writes to the same objects"))
            variables = self._commit(snapshot, run, given, raw, is_taping) if done else {}
        return Outcome(done, variables, saved, left)

    def _would_lose_writes(self, snapshot: Snapshot, run: NativeRun, raw: Buffers) -> bool:
        """Whether a number that the run replaces may have changed since the run read it."""
        arrays = {x.number: x for x in snapshot.storages.values()}
        for n in run.kernel.written & {*arrays}:
            theirs, ours = (
                differs(raw[n], as_pairs(x)) for x in (arrays[n].memory, run.buffers[n])
            )
            if np.any(theirs & ours):
                return True
        if not self.assigns_shared:
            return False
        _, *roots = snapshot.objects[:3]
        now = self.matches([variables_of(roots[1].frame), *roots])
        if now is None or now.integers != snapshot.integers:
            return True
        numbers = self.plain({n: x for n, x in enumerate(now.buffers) if x is not None})
        return any(differs(raw[n], x).any() for n, x in numbers.items() if n not in arrays)

    def _commit(
        self,
        snapshot: Snapshot,
        run: NativeRun,
        given: dict[int, Value],
        raw: Buffers,
        is_taping: bool,
    ) -> dict[str, object]:
        kernel, integers = run.kernel, run.buffers[INTEGER_RESULTS].tolist()
        layouts = [layout_of(integers[place]) for place in self.views]
        layouts = [x for x in layouts if x[0] in kernel.dtypes]  # an unbound variable has any
        shapes: dict[int, Shape] = {n: raw[n].shape for n in kernel.written | {MARKS}}
        for layout in layouts:
            if (number := layout[0]) not in raw:
                size = run.table[number, 1] // kernel.dtypes[number].itemsize
                if not run.buffers[MARKS][number]:  # a list's item may be more than this view
                    size = min(extent(layout), size)
                    size += size % 2 * (number in self.pairs)
                shapes[number] = max(shapes.get(number, (0,)), (int(size),))
        for _, _, is_changed, place in self.lists:
            values, tags, *counts = integers[place]
            shapes |= {values: (counts[0],), tags: (counts[1],)} if is_changed else {}
        outputs: dict[int, Value] = {n: run.contents(n, shape) for n, shape in shapes.items()}
        if traced := {n: shapes[n] for n in shapes if n in kernel.outputs}:
            fixed = {n: x for n, x in raw.items() if n not in kernel.differentiable}
            op = LoopOp(
                kernel, fixed, traced, outputs[INTEGER_RESULTS], tuple(map(outputs.get, traced))
            )
            for storage in snapshot.storages.values():
                if isinstance(storage.owner, Cell):  # the op keeps the value, so a write must copy
                    storage.owner.exclusive = False
            op.run = run if is_taping and run.keep_tape() else None
            inputs = {n: x if isinstance(x, Box) else raw[n] for n, x in given.items()}
            if replay.is_recording():
                plain = {n: x.copy() for n, x in outputs.items() if n not in traced}
                found = replay.recorded(op, inputs, plain, run.state.done)
            else:
                found = op(*map(inputs.get, kernel.inputs))
            outputs |= zip(traced, found, strict=True)
        else:
            fall_back(replay.NOT_REPLAYED)
        results = Results(snapshot, outputs, layouts, self.pairs)
        results.write_arrays(raw)
        variables = self._write_back(results)
        for n, parts in results.untraced.items() if replay.is_recording() else ():
            replay.guard_numbers(kernel, outputs[n], parts)
        return variables

    def _write_back(self, results: Results) -> dict[str, object]:
        objects = results.snapshot.objects
        alive = {*results.storages, *(layout[0] for layout in results.layouts)}
        marks = {mark: n for n in alive if (mark := int(results.values[MARKS][n]))}
        for k, (index, is_read, is_changed, place) in enumerate(self.lists, start=1):
            if is_changed:
                values, tags, *_ = results.integers[place]
                known = {mark - (k << 40): n for mark, n in marks.items() if mark >> 40 == k}
                items: Any = objects[index]
                items[0 if is_read else len(items) :] = results.items(
                    values, results.values[tags], known, items
                )
        for owner, name, encoded in self.stores:
            target: Any = objects[owner.index]
            if owner.kind == "dict":
                target[name] = results.decode(encoded)
            elif owner.kind == "generator":  # skip the numbers that the run has used
                getattr(target, name)(results.decode(encoded))
            else:
                setattr(target, name or "cell_contents", results.decode(encoded))
        variables = {name: results.decode(encoded) for name, encoded in self.variables.items()}
        variables[ENDED] = results.integers[self.has_ended.start] or MISSING
        return {name: x for name, x in variables.items() if x is not MISSING}
