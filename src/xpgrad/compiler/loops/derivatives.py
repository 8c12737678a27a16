"""Forward and reverse mode for native loops, from the pointwise ops' own rules.

`tangent_program` gives another program, so derivatives of any order follow. `Reversal` gives a
forward pass that pushes values onto a tape, and a backward pass that pops them.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from xpgrad.compiler.loops import ir
from xpgrad.compiler.loops.ir import Block, LoopProgram, Operand, Reg, ScalarSlot
from xpgrad.core.boxes import Box, Trace, Value
from xpgrad.core.dtypes import bool_, ignore_fp_errors
from xpgrad.core.graph import Instruction
from xpgrad.core.op import Op
from xpgrad.ops.pointwise import Singular

# Backward saves the results of all other ops on floats, which are slow to compute again.
_CHEAP = {"add", "subtract", "multiply", "negative", "square", "abs", "where", "convert", "chain"}


class _RegisterBox(Box):
    def __init__(self, register: Reg, trace: Trace) -> None:
        self.value, self.trace, self.register = np.empty((), register.dtype), trace, register


class _RuleTrace(Trace):
    """Emits an instruction for each op that a rule calls."""

    def process(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        if op.formula is not None:
            return op.formula(*args, **params)
        operands = list(map(self.unboxed, args))
        if op.name == "convert":
            return self.boxed(ir.convert(operands[0], params["dtype"]))
        return self.boxed(ir.apply(op.name, *operands))

    def boxed(self, x: Any) -> Value:
        if isinstance(x, list):
            return list(map(self.boxed, x))
        return _RegisterBox(x, self) if isinstance(x, Reg) else x

    def unboxed(self, x: Value) -> Any:
        if isinstance(x, list):
            return list(map(self.unboxed, x))
        return x.register if isinstance(x, _RegisterBox) else x


def _rule(rule: Callable[..., Value], *args: Any) -> Any:
    trace = _RuleTrace()
    with ignore_fp_errors():
        return trace.unboxed(rule(*map(trace.boxed, args)))


def tangent_program(program: LoopProgram, active: set[Any]) -> LoopProgram:
    """The program with tangents too. That of buffer `n` is buffer `n + program.count`."""
    tangents: dict[Any, Any] = {}

    def tangent(x: Operand) -> Operand:
        if isinstance(x, ScalarSlot) and x in active and x not in tangents:
            tangents[x] = ScalarSlot(x.dtype, x.element)
        return tangents.get(x, 0.0)

    def extend(block: Block) -> Block:
        with ir.inside(Block(is_vector=block.is_vector)) as new:
            for step in block:
                if "blocks" in step.params:
                    blocks = list(map(extend, step.params["blocks"]))
                    step = replace(step, params=step.params | {"blocks": blocks})
                new.append(step)
                if step.out in active or (step.out is None and step.args[0] in active):
                    tangents[step.out] = _tangent(step, tangent, active, program.count)
        return new

    with ir.building(ir.BlockBuilder()):
        return LoopProgram(extend(program.block), 2 * program.count)


def _tangent(step: Instruction, tangent: Callable[..., Any], active: set[Any], count: int) -> Any:
    op: Any = step.op
    args, out = step.args, step.out and Reg(step.out.dtype, step.out.element)
    if op is ir.BUFFER:
        site = replace(step.params["site"], number=step.params["site"].number + count)
        return ir.emit(op, *map(tangent, args), out=out, site=site)
    if op is ir.CALL:
        return ir.emit(op, tangent(args[0]), *args[1:])
    if isinstance(op, ir.Statement):
        return ir.emit(
            op, tangent(args[0]), args[1], *map(tangent, args[2:]), out=out, **step.params
        )
    if op.name == "convert":
        return ir.convert(tangent(args[0]), out.dtype)
    given = [tangent(x) if x in active else None for x in args]
    given = [x if isinstance(x, Reg) else None for x in given]
    return _rule(op.jvp, given, [*args, step.out]) or 0.0


def sums_of_squares(program: LoopProgram) -> set[Any]:
    """The registers and places whose derivative is zero wherever their value is."""
    needs: dict[Any, list[Any]] = {site: [None] * site.is_input for site in program.sites}
    for step in program.steps:
        if step.op in (ir.STORE, ir.ADD_TO, ir.CALL):  # a CALL's args[2] is no square
            for place in program.targets.get(step.args[0]) or [step.args[0]]:
                needs.setdefault(place, []).append(step.args[2])
        elif step.op is ir.LOAD:
            needs[step.out] = list(program.targets.get(step.args[0]) or [step.args[0]])
        elif step.name == "square" or (step.name == "multiply" and step.args[0] is step.args[1]):
            needs[step.out] = []
        elif step.name in ("add", "convert"):
            needs[step.out] = list(step.args)
    while others := [x for x in needs if any(y != 0 and y not in needs for y in needs[x])]:
        for x in others:
            del needs[x]
    return set(needs)


def with_singular_checks(block: Block, active: set[Any], squares: set[Any]) -> Block:
    """Leave points such as sqrt(0) to Python, whose backward pass finds their limits.

    A kink, as in abs(0) or the root of one of the `squares`, matters only to higher derivatives.
    """
    with ir.inside(Block(is_vector=block.is_vector)) as new:
        for step in block:
            if "blocks" in step.params:
                blocks = [
                    with_singular_checks(inner, active, squares) for inner in step.params["blocks"]
                ]
                step = replace(step, params=step.params | {"blocks": blocks})
            new.append(step)
            op = step.op
            if not isinstance(op, Singular) or op.name == "divide":  # 1 / 0 is not finite anyway
                continue
            if any(step.args[position] in active for position, _ in op.points):
                is_singular = _rule(op.is_singular, [*step.args, step.out])
                if op.is_kink or (op.name == "sqrt" and step.args[0] in squares):
                    is_nested = ir.emit(ir.QUERY, out=Reg(bool_), text="is_nested")
                    is_singular = ir.apply("logical_and", is_singular, is_nested)
                if is_singular is not False:
                    ir.emit(ir.FLAG, ir.apply("logical_not", is_singular))
    return new


class Reversal:
    """Each active place has an adjoint place. A load's adjoint adds to it, and a store's takes its
    value and leaves zero."""

    def __init__(self, program: LoopProgram, active: set[Any]) -> None:
        self.program, self.active = program, active
        self.slots: dict[Reg, ScalarSlot] = {}  # adjoints of slots, and of outer blocks' registers
        self.free: dict[int, set[Reg]] = {}  # by a backward block's id, what it reads from outside
        self.kept: set[Reg] = set()  # the pointers to arrays that can go onto the tape whole
        self.reloaded: set[Reg] = set()  # the pointers through which backward reads again

    def reverse(self, block: Block) -> tuple[Block, Block]:
        """The forward and the backward version of a block."""
        forward, keeps = Block(is_vector=block.is_vector), self._keeps(block)
        self.kept |= {step.args[0] for step in keeps}
        sums: dict[Reg, Operand] = {step.out: None for step in block if step.out is not None}
        with ir.inside(Block(is_vector=block.is_vector)) as backward:
            for step in reversed([*block, *keeps]):
                if "blocks" in step.params:
                    step = self._control(step)
                elif step.op is ir.KEEP:
                    backward.append(step)
                elif step.op is ir.CALL and step.args[0] in self.active:
                    ir.emit(ir.CALL, *step.args, is_adjoint=True)
                elif step.op in (ir.STORE, ir.ADD_TO):
                    self._store(step, sums)
                elif step.out in self.active and step.out.element is None:
                    self._value(step, sums)
                forward.insert(0, step)
        for step in keeps:
            self.kept.remove(step.args[0])
            if step.args[0] not in self.reloaded:
                forward.remove(step)
                backward.remove(step)
        self._restore(forward, backward)
        return forward, backward

    def _keeps(self, block: Block) -> list[Instruction]:
        """An instruction to save each large array that the block makes and then only reads."""
        last_store, first_load = dict[Reg, int](), dict[Reg, int]()
        for k, step in enumerate(block):
            for inner in ir.walk(Block([step])):
                if inner.op is ir.LOAD:
                    first_load.setdefault(inner.args[0], k)
                elif inner.op in (ir.STORE, ir.ADD_TO):
                    last_store[inner.args[0]] = k
        made = {step.out: step.params["site"] for step in block if step.op is ir.BUFFER}
        return [
            replace(step, op=ir.KEEP)
            for step in block
            if step.op is ir.RESERVE
            and (site := made.get(pointer := step.args[0]))
            and site.dtype.kind == "f"
            and not (site.is_small or site.is_input or site in self.program.escaping)
            and last_store.get(pointer, 0) < first_load.get(pointer, 0)
        ]

    def _control(self, step: Instruction) -> Instruction:
        forward, backward = zip(*map(self.reverse, step.params["blocks"]), strict=True)
        if any(backward):
            stops = step.op is ir.LOOP and any(x.op is ir.STOP for x in forward[0])
            params = step.params | {"blocks": backward, "is_reversed": True}
            ir.emit(step.op, step.out if stops else step.args[0], **params)
        return replace(step, params=step.params | {"blocks": forward})

    def _adjoint(self, place: Reg) -> Reg:
        if place.element is not None:
            return place
        return self.slots.setdefault(place, ScalarSlot(place.dtype))

    def _contribute(self, x: Operand, g: Operand, sums: dict[Reg, Operand]) -> None:
        if x not in self.active or not isinstance(g, Reg):
            return
        g = ir.convert(g, x.dtype)
        if x in sums:
            sums[x] = g if sums[x] is None else ir.apply("add", sums[x], g)
        else:
            ir.emit(ir.ADD_TO, self._adjoint(x), 0, g)

    def _store(self, step: Instruction, sums: dict[Reg, Operand]) -> None:
        place, index, value = step.args
        if place not in self.active or (
            isinstance(place, ScalarSlot) and place.element is not None
        ):
            return
        out = Reg(place.dtype if place.element is None else place.element)
        g = ir.emit(ir.LOAD, self._adjoint(place), index, out=out, is_adjoint=True)
        if step.op is ir.STORE:
            ir.emit(ir.STORE, self._adjoint(place), index, 0.0, is_adjoint=True)
        self._contribute(value, g, sums)

    def _value(self, step: Instruction, sums: dict[Reg, Operand]) -> None:
        if (slot := self.slots.get(step.out)) is not None:
            self._contribute(step.out, ir.load(slot), sums)
            ir.emit(ir.STORE, slot, 0, 0.0)
        if (g := sums[step.out]) is None:
            return
        if step.op is ir.LOAD:
            ir.emit(ir.ADD_TO, self._adjoint(step.args[0]), step.args[1], g, is_adjoint=True)
            return
        parents = [True if x in self.active else None for x in step.args]
        cotangents = _rule(step.op.vjp, g, [*step.args, step.out], parents)  # type: ignore[union-attr]
        for x, cotangent in zip(step.args, cotangents, strict=True):
            self._contribute(x, cotangent, sums)

    def _prune(self, block: Block) -> set[Reg]:
        """Drop the unused instructions, and find the registers that the others need."""
        needed: set[Any] = set()
        kept = []
        for step in reversed(block):
            if step.out is None or step.out in needed:
                kept.append(step)
                needed.update(x for x in step.reads if not isinstance(x, ScalarSlot))
                for inner in step.params.get("blocks", ()):
                    needed |= self.free[id(inner)]
                needed -= {step.out, step.params.get("counter")}
        block[:] = reversed(kept)
        return needed

    def _can_repeat(self, step: Instruction) -> bool:
        if step.op is ir.LOAD:
            if isinstance(step.args[0], ScalarSlot):
                return False
            return self.program.is_constant_input(step.args[0]) or step.args[0] in self.kept
        if isinstance(step.op, ir.Statement):
            return step.op is ir.BUFFER and not step.args
        return step.out.dtype.kind != "f" or step.name in _CHEAP

    def _restore(self, forward: Block, backward: Block) -> None:
        """Give backward the forward block's registers: from the tape, or computed again."""
        needed = self._prune(backward)
        steps = {step.out: step for step in forward if step.out is not None}
        roots: dict[Reg, set[Reg]] = {}  # the unrepeatable values from which each one follows
        for x, step in steps.items():
            parts = [roots.get(arg, set()) for arg in step.args]
            roots[x] = set().union(*parts) if self._can_repeat(step) else {x}
        wanted = [x for x in steps if x in needed]
        saved: set[Reg] = set()
        for x in sorted(wanted, key=lambda x: len(roots[x])):
            saved |= roots[x] if len(roots[x] - saved) < 2 else {x}
        saved = min(set().union(*map(roots.__getitem__, wanted)), saved, key=len)
        backward[:0] = [
            step for x, step in steps.items() if x not in saved and self._can_repeat(step)
        ]
        needed = self._prune(backward)
        forward.saved = backward.saved = [x for x in steps if x in needed]
        self.free[id(backward)] = needed - set(forward.saved)
        for step in backward:
            if step.op is ir.LOAD and not step.params.get("is_adjoint"):
                self.reloaded.add(step.args[0])
