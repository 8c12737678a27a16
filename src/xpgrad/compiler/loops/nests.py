"""The loops of one array statement (a loop nest), as a C function with vector code.

The iterations of a nest are independent, apart from additions to the same element. So `nests.c` of
the NumPy adapter may run parts of it on several threads. The tape has a column for each saved
register.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpgrad.compiler.cpu.expressions import C_TYPES, inner_loop
from xpgrad.compiler.loops import ir
from xpgrad.compiler.loops.ir import LoopProgram, Operand, Reg
from xpgrad.compiler.loops.statements import BINARY_LIBM, LIBM, StatementPrinter, stored_dtype
from xpgrad.core.dtypes import DType, bool_, float32, float64, int64
from xpgrad.core.graph import Instruction

MAX_AXES = 8  # as in nests.h
MIN_VECTOR = 8  # shorter rows are quicker as scalar code
COLUMN = ir.Statement("column")  # reads a saved register from the tape, or with an argument writes
_ACCESSES = ir.LOAD, ir.STORE, ir.ADD_TO
# C compilers cannot vectorize `exp` and its like, so a nest calls NumPy's loops on chunks.
UFUNCS = {
    (name, dtype): loop
    for name in (*LIBM.split(), *BINARY_LIBM)
    for dtype in (float32, float64)
    if (loop := inner_loop(getattr(np, name), *[dtype] * getattr(np, name).nargs))
}


def _is_short(length: Operand) -> bool:
    return not isinstance(length, Reg) and length <= ir.SMALL


def loops_of_nest(loop: Instruction) -> list[Instruction]:
    """The loops of the nest that starts here, or none if plain C loops would be quicker."""
    loops = [loop]
    while not (body := loops[-1].params["blocks"][0]).is_vector:
        if not loops[-1].params.get("is_outer"):
            return []
        loops += body
    shape = [x.args[0] for x in loops]
    if all(map(_is_short, shape)) and (shape[-1] < MIN_VECTOR or math.prod(shape) <= ir.MAX_LOCAL):
        return []
    return loops if len(loops) <= MAX_AXES else []


class Nest:
    """Finds what varies with which counter, and emits the instructions that vary with none."""

    def __init__(self, loops: list[Instruction], is_backward: bool) -> None:
        body = loops[-1].params["blocks"][0]
        self.counters, self.shape = [x.params["counter"] for x in loops], [x.args[0] for x in loops]
        self.saved, self.steps = body.saved, list[Instruction]()
        self.depends: dict[Any, set[Reg]] = {i: {i} for i in self.counters}  # on these counters
        # An affine integer is a constant term (under None), plus a multiple of each counter.
        self.affine: dict[Any, dict[Any, Operand]] = {i: {i: 1} for i in self.counters}
        self.indirect: set[Any] = set()  # from memory, and so may repeat as an index
        self.is_affine = True  # the counters serve only in affine indices
        reads = [Instruction(COLUMN, (), {}, x) for x in self.saved]
        writes = [Instruction(COLUMN, (x,), {}, None) for x in self.saved]
        for step in [*reads, *body] if is_backward else [*body, *writes]:
            self._add(step)
        self.accesses = [x for x in self.steps if x.op in _ACCESSES and x.args[1] in self.depends]
        self.calls = [x for x in self.steps if (x.name, x.params.get("takes")) in UFUNCS]
        # C knows the length of short rows, unless they follow each other and so merge into one.
        length, pairs = self.shape[-1], [self.layout(x)[-2:] for x in self.accesses]
        self.is_fixed = _is_short(length) and not (
            self.is_affine and all(ir.same(row, ir.times(length, step)) for row, step in pairs)
        )

    def _add(self, step: Instruction) -> None:
        depends = set().union(*(self.depends.get(x, ()) for x in step.reads))
        if not depends and step.op not in (ir.STORE, ir.ADD_TO, COLUMN):
            ir.builder.get().blocks[-1].append(step)
            return
        self.steps.append(step)
        if step.op in (ir.LOAD, COLUMN) or not self.indirect.isdisjoint(step.reads):
            self.indirect.add(step.out)
        self.depends[step.out or step] = set(self.counters) if step.op is COLUMN else depends
        if terms := self._terms(step):
            self.affine[step.out] = terms
        else:
            self.is_affine &= self.affine.keys().isdisjoint(step.args[2 * (step.op in _ACCESSES) :])

    def _terms(self, step: Instruction) -> dict[Any, Operand] | None:
        if step.name not in ("add", "subtract", "multiply") or step.out.dtype != int64:
            return None
        a, b = (self.affine.get(x) if x in self.depends else {None: x} for x in step.args)
        if a is None or b is None:
            return None
        if step.name != "multiply":
            return {k: ir.apply(step.name, a.get(k, 0), b.get(k, 0)) for k in a | b}
        a, b = (b, a) if [*a] == [None] else (a, b)
        return {k: ir.times(x, b[None]) for k, x in a.items()} if [*b] == [None] else None

    def layout(self, access: Instruction) -> tuple[Operand, ...]:
        """The offset and the strides. All are zero if the index is not affine."""
        return tuple(self.affine.get(access.args[1], {}).get(i, 0) for i in (None, *self.counters))

    def varies(self, x: Operand, first_axis: int) -> bool:
        return not self.depends.get(x, set()).isdisjoint(self.counters[first_axis:])

    def take_outer_products(self, program: LoopProgram) -> list[list[Instruction]]:
        """Remove each addition of a column times a row to the adjoint of a constant input.

        Nothing reads such an adjoint, so the addition can wait. Gives each, with its two loads.
        """
        made, found = {x.out: x for x in self.steps}, []
        for add in self.accesses if not any(map(_is_short, self.shape)) else ():
            product = add.op is ir.ADD_TO and made.get(add.args[2])
            if not product or product.name != "chain" or product.out.dtype != float64:
                continue
            loads = {self.layout(x)[1:]: x for x in self.accesses if x.out in product.args}
            is_outer = loads.keys() == {(1, 0), (0, 1)} and self.layout(add)[2] == 1
            if is_outer and program.is_constant_input(add.args[0]):
                found.append([add, loads[1, 0], loads[0, 1]])
        for add, *_ in found:
            self.steps.remove(add)
            self.accesses.remove(add)
        return found


class NestPrinter(StatementPrinter):
    """`function` is the nest's C, a `Body` of nests.h. `given` has its arguments for `caller`."""

    types = C_TYPES | {bool_: "int64_t"}  # one byte would make a vector 64 elements long

    def __init__(self, nest: Nest, caller: StatementPrinter, program: LoopProgram) -> None:
        super().__init__()
        self.nest, self.caller, self.program = nest, caller, program
        self.given: dict[str, str] = {}  # by the caller's initializer, the name here
        self.in_chunks: dict[Any, str] = {}  # registers that one pass leaves for later ones
        self.is_vector = not nest.is_fixed or nest.shape[-1] >= MIN_VECTOR
        effects = [x for x in nest.steps if x.out is None]
        adds = [x for x in effects if x.op is ir.ADD_TO and not nest.varies(x.args[1], -1)]
        self.row_sums = {x: f"sum{k}" for k, x in enumerate(adds)}
        # Each part of the nest has its own sum for an addition that always goes to one place.
        totals = [x for x in adds if not nest.varies(x.args[1], 0)]
        self.totals = {x: f"[{k}].{_field(stored_dtype(x))}" for k, x in enumerate(totals, start=1)}
        self.lines += [f"idx bad = 0; memset(sums, 0, {1 + len(totals)} * sizeof *sums);"]
        self.steps = _needed_for(effects, nest.steps)
        for k, i in enumerate(map(self.name, nest.counters[:-1])):
            self.lines.append(f"const idx n{k + 1} = lengths[{k + 1}];")
            self.lines.append(f"for (idx {i} = from[{k}]; {i} < to[{k}]; {i}++) {{")
            for step in [x for x in self.steps if x.out and not nest.varies(x.out, k + 1)]:
                self.step(step)
                self.steps.remove(step)
        self._row(effects, len(nest.shape) - 1)
        self.lines += ["}" * (len(nest.shape) - 1), "sums[0].i = bad;"]
        self.function = "\n".join([*self.variables.values(), *self.lines])

    def _take(self, kind: str, field: str, value: str) -> str:
        """The name of a constant that the caller provides."""
        count = len(self.given)
        name = self.given.setdefault(f"{{.{field} = {value}}}", f"given{count}")
        self.variables.setdefault(name, f"{kind} const {name} = given[{count}].{field};")
        return name

    def name(self, x: Operand, dtype: DType = int64) -> str:
        if isinstance(x, Reg) and x not in self.nest.depends:
            return self._take(self.types[x.dtype], _field(x.dtype), self.caller.name(x))
        return super().name(x, dtype)

    def base(self, step: Instruction) -> str:
        return self._take(f"{C_TYPES[stored_dtype(step)]} *", "p", self.caller.base(step))

    def _print_column(self, step: Instruction) -> None:
        x, (position, *others) = step.out or step.args[0], map(self.name, self.nest.counters)
        for k, i in enumerate(others, start=1):
            position = f"({position}) * n{k} + {i}"
        start = f"top + {self.nest.saved.index(x)} * count"
        cell = self._take(f"{self.types[x.dtype]} *", "p", start) + f"[{position}]"
        self.define(x, cell) if step.out else self.lines.append(f"{cell} = {self.name(x)};")

    def _row(self, effects: list[Instruction], axis: int) -> None:
        """The innermost loop. It takes several passes over each chunk if one cannot do it all."""
        calls = [x for x in self.nest.calls if x in self.steps and self.is_vector]
        later = self._overlapping(effects) if self.is_vector else []
        self.lines += [f"{C_TYPES[stored_dtype(x)]} {s} = 0;" for x, s in self.row_sums.items()]
        if self.nest.is_fixed:
            self.lines.append(f"{{ enum {{ first = 0, end = {self.nest.shape[-1]} }};")
        else:
            self.lines.append(f"{'EACH_CHUNK' if calls or later else 'WHOLE_ROW'}({axis}) {{")
        for call in calls:
            dtype = call.out.dtype
            arrays = ", ".join([*self._pass([], call.args, dtype), self._chunk(call.out, dtype)])
            ufunc = f"run->ufuncs + {list(UFUNCS).index((call.name, dtype))}"
            ufunc = self._take("Ufunc *", "p", ufunc)
            self.lines.append(
                f"apply({ufunc}, (void *[]){{{arrays}}}, end - first, {dtype.itemsize});"
            )
        self._pass([x for x in effects if x not in later], [x.args[2] for x in later])
        for add in later:
            self._pass([add])
        self.lines.append("}")
        for x, name in self.row_sums.items():
            place = f"sums{self.totals[x]}" if x in self.totals else self.place(x)
            self.lines.append(f"{place} += {name};")

    def _overlapping(self, effects: list[Instruction]) -> list[Instruction]:
        """The additions that need a pass of their own, as another may reach the same element.

        An array that the nest stores to is never read at another position, so it is safe.
        """
        stored = [x.args[:2] for x in effects if x.op is ir.STORE]
        later, taken = [], set[Any]()
        for x in effects:
            if x.op is ir.ADD_TO and x not in self.row_sums and x.args[:2] not in stored:
                if x.args[1] in self.nest.indirect or taken & self.program.targets[x.args[0]]:
                    later.append(x)
                else:
                    taken |= self.program.targets[x.args[0]]
        return later

    def _chunk(self, x: Operand, dtype: DType) -> str:
        self.in_chunks[x] = name = f"chunk{len(self.variables)}"
        self.variables[name] = f"_Alignas(64) {self.types[dtype]} {name}[CHUNK];"
        return name

    def _pass(
        self, effects: list[Instruction], results: Sequence[Operand] = (), dtype: DType = float64
    ) -> list[str]:
        """One loop over the chunk, with these effects. Gives the arrays that hold the results."""
        new = dict.fromkeys(x for x in results if not isinstance(x, Reg) or x not in self.in_chunks)
        steps = _needed_for(effects, [x for x in self.steps if x.out not in self.in_chunks], *new)
        i, reads = self.name(self.nest.counters[-1]), {x: None for s in steps for x in s.args}
        sums = ", ".join(self.row_sums[x] for x in effects if x in self.row_sums)
        # Unaligned rows are quickest in 256 bits, but a sum waits less often with wider vectors.
        width = 4 if any(x.dtype == float64 for step in steps for x in step.reads) else 8
        clauses = f"reduction(+:{sums})" if sums else f"simdlen({width})"
        clauses += " reduction(|:bad)" * any(x.op is ir.FLAG for x in effects)
        adds = [x for x in effects if x.op is ir.ADD_TO and x not in self.row_sums]
        if self.is_vector and self.nest.indirect.isdisjoint(x.args[1] for x in adds):
            self.lines.append(f"#pragma omp simd {clauses}")
        self.lines.append(f"for (idx {i} = first; {i} < end; {i}++) {{")
        for x in reads:
            if x in self.in_chunks and self.nest.varies(x, -1):
                self.define(x, f"{self.in_chunks[x]}[{i} - first]")
        for step in steps:
            if name := self.row_sums.get(step):
                self.lines.append(f"{name} += {self.name(step.args[2], stored_dtype(step))};")
            else:
                self.step(step)
        for x in new:
            chunk = self._chunk(x, getattr(x, "dtype", dtype))
            self.lines.append(f"{chunk}[{i} - first] = {self.name(x, dtype)};")
        self.lines.append("}")
        return [self.in_chunks[x] for x in results]


def _field(dtype: DType) -> str:
    """The member of a `Value` that holds this dtype."""
    return "d" if dtype.kind == "f" else "i"


def _needed_for(
    effects: list[Instruction], steps: list[Instruction], *results: Operand
) -> list[Instruction]:
    """The effects, and the instructions that compute their arguments and these results."""
    needed, kept = {*effects, *results}, []
    for step in reversed(steps):
        if (step.out or step) in needed:
            kept.append(step)
            needed.update(step.reads)
    return kept[::-1]
