"""Prints a native loop's instructions as C. No text of the user's goes into the source."""

import math
from pathlib import Path
from typing import Any

from xpgrad.compiler.cpu.expressions import C_TYPES, FOR_FLOATS
from xpgrad.compiler.expressions import FOR_ALL, FOR_INTEGERS
from xpgrad.compiler.loops import ir
from xpgrad.compiler.loops.derivatives import Reversal, sums_of_squares, with_singular_checks
from xpgrad.compiler.loops.ir import Block, BufferSite, LoopProgram, Operand, Reg, ScalarSlot
from xpgrad.core.dtypes import DType, float32, int64
from xpgrad.core.graph import Instruction

LIBM = "exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_FLOATS = FOR_FLOATS | {name: name + "{f}({0})" for name in LIBM.split()}
_FLOATS |= {name: name + "{f}({0}, {1})" for name in ("pow", "atan2", "hypot")}
_FLOATS |= {name: name + "_f({0}, {1})" for name in ("remainder", "floor_divide")}
_FLOATS |= {"signbit": "signbit({0}) != 0", "stop_gradient": "{0}"}
_INTEGERS = FOR_INTEGERS | {name: name + "_i({0}, {1})" for name in ("remainder", "floor_divide")}
_START = """Buffer *const m = run->buffers, *const d = run->adjoints;
idx *top = (idx *)run->tape.data + run->used / 8;
idx *end = (idx *)run->tape.data + run->tape.bytes / 8;
const idx budget = run->budget, is_nested = run->is_nested;
idx fuel = POLL_EVERY, bad = 0, steps = 0, elements = 0;"""
_END = """run->used = TAPE_USED, run->steps = steps, run->elements = elements;
if (fetestexcept(FE_OVERFLOW)) return run->done = 0, NOT_FINITE;"""


def expression_for(name: str, dtype: DType) -> str | None:
    text = (_FLOATS if dtype.kind == "f" else _INTEGERS).get(name) or FOR_ALL.get(name)
    return text and text.replace("{f}", "f" if dtype == float32 else "")


def _literal(x: float, dtype: DType) -> str:
    if dtype.kind != "f":
        return f"({C_TYPES[dtype]}){int(x)}LL"
    text = float(x).hex() if math.isfinite(x) else repr(x).replace("inf", "INFINITY").upper()
    return f"({C_TYPES[dtype]})({text})"


class LoopPrinter:
    """`source` defines `forward`, and with `is_taping` also `backward`."""

    def __init__(
        self,
        program: LoopProgram,
        active: set[Any],
        traced: set[Any],
        is_taping: bool,
        checks: bool,
    ) -> None:
        self.program, self.traced = program, traced
        self.exits: list[tuple[str, str]] = []  # the line and the reason for each positive status
        self.names: dict[Any, str] = {}
        with ir.building(ir.BlockBuilder()):
            passes = [program.block]
            if checks:
                squares = sums_of_squares(program) if is_taping else set()
                passes = [with_singular_checks(program.block, active, squares)]
            if is_taping:
                passes = list(Reversal(program, active).reverse(passes[0]))
        functions = map(self._function, ("forward", "backward"), passes)
        self.source = "\n".join([Path(__file__).with_name("prelude.h").read_text(), *functions])

    def _function(self, name: str, block: Block) -> str:
        self.is_backward = name == "backward"
        self.lines: list[str] = []
        self.variables: dict[str, str] = {}  # the declarations of slots and small arrays
        self.hoisted: dict[str, str] = {}
        self._block(block)
        body = [_START, *self.variables.values(), *self.lines, "" if self.is_backward else _END]
        export = f"EXPORT int {name}(Run *run) {{ return call({name}_pass, run); }}"
        return "\n".join([f"static int {name}_pass(Run *run) {{", *body, "return 0;\n}", export])

    def _name(self, x: Operand, dtype: DType = int64) -> str:
        if not isinstance(x, Reg | BufferSite):
            return _literal(x, dtype)
        name = self.names.setdefault(x, f"v{len(self.names)}")
        if isinstance(x, ScalarSlot):
            self.variables[name] = f"{C_TYPES[x.dtype]} {name} = 0;"
        return name

    def _local(self, pointer: Reg) -> BufferSite | None:
        site, *others = self.program.targets[pointer]
        return site if site.is_small and not others and site not in self.program.escaping else None

    def _base(self, step: Instruction) -> str:
        pointer = step.args[0]
        kind = C_TYPES[pointer.element]
        if site := self._local(pointer):
            name = self._name(site)
            self.variables[name] = f"{kind} {name}[{site.size or 1}] = {{0}};"
            return name
        table = "d" if step.params.get("is_adjoint") else "m"
        base = f"(({kind} *){table}[{self._name(pointer)}].data)"
        return self.hoisted.get(base, base)

    def _place(self, step: Instruction) -> str:
        if isinstance(step.args[0], ScalarSlot):
            return self._name(step.args[0])
        return f"{self._base(step)}[{self._name(step.args[1])}]"

    def _define(self, x: Reg, value: str) -> None:
        self.lines.append(f"const {C_TYPES[x.dtype]} {self._name(x)} = {value};")

    def _block(self, block: Block) -> None:
        count = len(block.saved)
        cells = [f"*({C_TYPES[x.dtype]} *)(top + {i})" for i, x in enumerate(block.saved)]
        if count and self.is_backward:
            self.lines.append(f"top -= {count};")
            for x, cell in zip(block.saved, cells, strict=True):
                self._define(x, cell)
        for step in block:
            self._step(step)
        if count and not self.is_backward:
            stores = [f"{c} = {self._name(x)};" for x, c in zip(block.saved, cells, strict=True)]
            self.lines += [f"TAPE_ROOM({count})", *stores, f"top += {count};"]

    def _step(self, step: Instruction) -> None:
        if isinstance(step.op, ir.Statement):
            getattr(self, f"_print_{step.name}")(step)
            return
        takes = step.params["takes"]
        text = expression_for(step.name, takes)
        if step.name == "convert" and step.out.dtype.kind == "b":
            text = "{0} != 0"
        if text is None:
            raise ir.UnsupportedError(f"{step.name} has no native version")
        self._define(step.out, text.format(*(self._name(x, takes) for x in step.args)))

    def _print_load(self, step: Instruction) -> None:
        self._define(step.out, self._place(step))

    def _print_store(self, step: Instruction, sign: str = "=") -> None:
        place, _, value = step.args
        is_slot = isinstance(place, ScalarSlot)
        value = self._name(value, place.dtype if is_slot else place.element)
        self.lines.append(f"{self._place(step)} {sign} {value};")

    def _print_add_to(self, step: Instruction) -> None:
        self._print_store(step, "+=")

    def _print_buffer(self, step: Instruction) -> None:
        name = self._name(step.out)
        self.lines.append(f"idx {name} = {step.params['site'].number};")
        if taken := " || ".join(f"{name} == {self._name(x)}" for x in step.args):
            self.lines.append(f"while ({taken}) {name}++;")

    def _bytes(self, step: Instruction) -> str:
        return f"{self._name(step.args[1])} * {step.args[0].element.itemsize}"

    def _print_reserve(self, step: Instruction) -> None:
        if not self._local(step.args[0]):
            self.lines.append(f"RESERVE(m[{self._name(step.args[0])}], {self._bytes(step)})")

    def _print_keep(self, step: Instruction) -> None:
        data, size = f"m[{self._name(step.args[0])}].data", self._bytes(step)
        cells = f"({size} + 7) / 8"
        if self.is_backward:
            self.lines.append(f"top -= {cells}; {data} = top;")
        else:
            self.lines.append(f"TAPE_ROOM({cells}) memcpy(top, {data}, {size}); top += {cells};")

    def _print_check(self, step: Instruction) -> None:
        self.exits.append((step.origin, step.params["reason"]))
        self.lines.append(f"if (RARE(!{self._name(step.args[0])})) return {len(self.exits)};")

    def _print_flag(self, step: Instruction) -> None:
        self.lines.append(f"bad |= !{self._name(step.args[0])};")

    def _print_query(self, step: Instruction) -> None:
        self._define(step.out, f"{step.params['text']} != 0")

    def _print_is_active(self, step: Instruction) -> None:
        self._define(step.out, str(int(step.params["of"] in self.traced)))

    def _print_stop(self, step: Instruction) -> None:
        """`_print_loop` prints the jump, after the block's pushes."""

    def _print_if(self, step: Instruction) -> None:
        openings = f"if ({self._name(step.args[0])}) {{", "} else {"
        for opening, block in zip(openings, step.params["blocks"], strict=True):
            self.lines.append(opening)
            self._block(block)
        self.lines.append("}")

    def _print_loop(self, step: Instruction) -> None:
        (body,), count = step.params["blocks"], step.args[0]
        is_short = not isinstance(count, Reg) and count <= ir.SMALL
        if body.is_vector and not is_short:
            self._vector_loop(step, body)
            return
        i, n = self._name(step.params["counter"]), self._name(count)
        if self.is_backward:
            self.lines.append(f"for (idx {i} = {n} - 1; {i} >= 0; {i}--) {{")
        else:
            trips = self._name(step.out)
            self.lines.append(f"idx {trips} = 0; while ({trips} < {n}) {{ idx {i} = {trips}++;")
        if step.params.get("is_outermost") and not self.is_backward:
            self.lines.append(f"run->done = {i};")
        self._block(body)
        self.lines += ["POLL(1)"] * (not is_short)
        if step.params.get("is_users") and not self.is_backward:
            self.lines.append("steps++; if (RARE(bad)) return NOT_FINITE;")
        self.lines += [f"if ({self._name(x.args[0])}) break;" for x in body if x.op is ir.STOP]
        self.lines.append("}")
        if step.params.get("is_outermost") and not self.is_backward:
            self.lines.append(f"run->done = {self._name(step.out)};")

    def _vector_loop(self, step: Instruction, body: Block) -> None:
        """Iterations run side by side. The tape has a column for each saved register."""
        counter, n = step.params["counter"], self._name(step.args[0])
        i, cells = self._name(counter), f"{len(body.saved)} * {n}"
        self.lines.append(f"{{ top -= {cells};" if self.is_backward else f"{{ TAPE_ROOM({cells})")
        for k, r in enumerate(body.saved):
            self.lines.append(f"{C_TYPES[r.dtype]} *{self._name(r)}s = (void *)(top + {k} * {n});")
        steps, varying, indirect = self._hoist(body, counter)
        adds = [x for x in steps if x.op is ir.ADD_TO]
        sums = {x: f"sum{k}" for k, x in enumerate(adds) if x.args[1] not in varying}
        later = {
            x: f"part{k}"
            for k, x in enumerate(adds)
            if x not in sums and (x.args[1] in indirect or self._may_overlap(x, steps))
        }
        for x, name in (sums | later).items():
            kind = C_TYPES[
                x.args[0].dtype if isinstance(x.args[0], ScalarSlot) else x.args[0].element
            ]
            self.lines.append(f"{kind} {name}" + (" = 0;" if x in sums else "[CHUNK];"))
        span = f"for (idx {i} = 0; {i} < {n}; {i}++) {{"
        if later:
            self.lines.append(f"for (idx from = 0; from < {n}; from += CHUNK) {{")
            self.lines.append(f"const idx to = from + CHUNK < {n} ? from + CHUNK : {n};")
            span = f"for (idx {i} = from; {i} < to; {i}++) {{"
        clauses = "".join(f" reduction(+:{name})" for name in sums.values())
        clauses += " reduction(|:bad)" * any(x.op is ir.FLAG for x in steps)
        self.lines += [f"#pragma omp simd{clauses}", span]
        targets = {x: f"{name} +=" for x, name in sums.items()}
        targets |= {x: f"{name}[{i} - from] =" for x, name in later.items()}
        self._vector_body(body, i, steps, targets)
        for x, name in later.items():
            self.lines += ["#pragma omp simd"] * (x.args[1] not in indirect) + [span]
            self._vector_body(body, i, _slice_for(x.args[1], steps), {}, closes=False)
            self.lines.append(f"{self._place(x)} += {name}[{i} - from]; }}")
        self.lines += ["}"] * bool(later) + [f"{self._place(x)} += {s};" for x, s in sums.items()]
        self.lines.append("}" if self.is_backward else f"top += {cells}; elements += {n}; }}")
        self.lines.append(f"fuel -= {n} / 16;")
        self.hoisted = {}

    def _hoist(self, body: Block, counter: Reg) -> tuple[list[Instruction], set[Any], set[Any]]:
        """Print what all iterations share. Gives the other instructions, the registers that vary,
        and those among them that come from memory, and so may repeat as an index."""
        indirect = set(body.saved) if self.is_backward else set()
        varying, steps = {counter, *indirect}, []
        for step in body:
            if step.out is not None and step.op is not ir.LOAD and varying.isdisjoint(step.reads):
                self._step(step)
                continue
            steps.append(step)
            varying.add(step.out)
            if step.op is ir.LOAD or not indirect.isdisjoint(step.reads):
                indirect.add(step.out)
            is_access = step.op in (ir.LOAD, ir.STORE, ir.ADD_TO)
            if (
                is_access
                and not isinstance(step.args[0], ScalarSlot)
                and "(" in (base := self._base(step))
            ):
                self.hoisted[base] = name = f"base{len(self.hoisted)}"
                self.lines.append(f"{C_TYPES[step.args[0].element]} *const {name} = {base};")
        return steps, varying, indirect

    def _may_overlap(self, add: Instruction, steps: list[Instruction]) -> bool:
        """Whether other iterations may touch the same element, as in a stencil's adjoint."""
        targets = self.program.targets
        return any(
            x.op in (ir.LOAD, ir.STORE, ir.ADD_TO)
            and x.params.get("is_adjoint") == add.params.get("is_adjoint")
            and x.args[:2] != add.args[:2]
            and targets.get(x.args[0], set()) & targets[add.args[0]]
            for x in steps
        )

    def _vector_body(
        self,
        body: Block,
        i: str,
        steps: list[Instruction],
        targets: dict[Instruction, str],
        closes: bool = True,
    ) -> None:
        for x in body.saved if self.is_backward else ():
            self._define(x, f"{self._name(x)}s[{i}]")
        for step in steps:
            if step in targets:
                place, _, value = step.args
                dtype = place.dtype if isinstance(place, ScalarSlot) else place.element
                self.lines.append(f"{targets[step]} {self._name(value, dtype)};")
            else:
                self._step(step)
        if closes:
            saved = [] if self.is_backward else map(self._name, body.saved)
            self.lines += [*(f"{name}s[{i}] = {name};" for name in saved), "}"]


def _slice_for(x: Reg, steps: list[Instruction]) -> list[Instruction]:
    """The instructions that compute `x`."""
    needed: set[Any] = {x}
    for step in reversed(steps):
        if step.out in needed:
            needed.update(step.reads)
    return [step for step in steps if step.out in needed]
