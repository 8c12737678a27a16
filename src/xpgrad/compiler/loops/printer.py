"""Prints a native loop as C: its control flow, its buffers and its tape."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from xpgrad.adapters.numpy.build import SOURCES
from xpgrad.compiler.cpu.expressions import C_TYPES
from xpgrad.compiler.loops import ir, nests
from xpgrad.compiler.loops.derivatives import Reversal, sums_of_squares, with_singular_checks
from xpgrad.compiler.loops.ir import Block, BufferSite, LoopProgram, Operand, Reg
from xpgrad.compiler.loops.statements import StatementPrinter, stored_dtype
from xpgrad.core.graph import Instruction

_HEADERS = SOURCES / "nests.h", Path(__file__).with_name("prelude.h")
_START = """Buffer *const m = run->buffers, *const d = run->adjoints;
idx *top = (idx *)run->tape.data + run->used / 8;
idx *end = (idx *)run->tape.data + run->tape.bytes / 8;
const idx budget = run->budget, is_nested = run->is_nested;
idx fuel = POLL_EVERY, bad = 0, steps = 0, elements = 0;"""
_END = """run->used = TAPE_USED, run->steps = steps, run->elements = elements;
if (fetestexcept(FE_OVERFLOW)) return run->done = 0, NOT_FINITE;"""


def _may_accumulate(loop: Instruction) -> bool:
    """Whether a loop stores a float at an index that does not depend on its counter."""
    varying = {loop.params["counter"]}
    for step in ir.walk(loop.params["blocks"][0]):
        if step.op in (ir.STORE, ir.ADD_TO):
            if stored_dtype(step).kind == "f" and step.args[1] not in varying:
                return True
        elif not varying.isdisjoint(step.reads):
            varying.add(step.out)
    return False


class LoopPrinter(StatementPrinter):
    """`source` defines `forward`, and with `is_taping` also `backward`."""

    def __init__(
        self,
        program: LoopProgram,
        active: set[Any],
        traced: set[Any],
        is_taping: bool,
        checks: bool,
    ) -> None:
        super().__init__()
        self.program, self.traced = program, traced
        self.exits: list[tuple[str, str]] = []  # the line and the reason for each positive status
        self.nests: dict[str, int] = {}  # the number of each distinct function
        self.queues = 0
        with ir.building(ir.BlockBuilder()):
            passes = [program.block]
            if checks:
                squares = sums_of_squares(program) if is_taping else set()
                passes = [with_singular_checks(program.block, active, squares)]
            if is_taping:
                passes = list(Reversal(program, active).reverse(passes[0]))
        functions = list(map(self._function, ("forward", "backward"), passes))
        bodies = [f"NEST(nest{k}) {{\n{text}\n}}" for text, k in self.nests.items()]
        self.source = "\n".join([*map(Path.read_text, _HEADERS), *bodies, *functions])

    def _function(self, name: str, block: Block) -> str:
        self.is_backward, self.lines, self.variables = name == "backward", [], {}
        self._block(block)
        body = [_START, *self.variables.values(), *self.lines, "" if self.is_backward else _END]
        export = f"EXPORT int {name}(Run *run) {{ return call({name}_pass, run, {self.queues}); }}"
        return "\n".join([f"static int {name}_pass(Run *run) {{", *body, "return 0;\n}", export])

    def _local(self, pointer: Reg) -> BufferSite | None:
        site, *others = self.program.targets[pointer]
        return site if site.is_small and not others and site not in self.program.escaping else None

    def base(self, step: Instruction) -> str:
        pointer = step.args[0]
        kind = C_TYPES[pointer.element]
        if site := self._local(pointer):
            name = self.name(site)
            self.variables[name] = f"{kind} {name}[{site.size or 1}] = {{0}};"
            return name
        table = "d" if step.params.get("is_adjoint") else "m"
        return f"(({kind} *){table}[{self.name(pointer)}].data)"

    def _block(self, block: Block) -> None:
        count = len(block.saved)
        cells = [f"*({C_TYPES[x.dtype]} *)(top + {i})" for i, x in enumerate(block.saved)]
        if count and self.is_backward:
            self.lines.append(f"top -= {count};")
            for x, cell in zip(block.saved, cells, strict=True):
                self.define(x, cell)
        for step in block:
            self.step(step)
        if count and not self.is_backward:
            stores = [f"{c} = {self.name(x)};" for x, c in zip(block.saved, cells, strict=True)]
            self.lines += [f"TAPE_ROOM({count})", *stores, f"top += {count};"]

    def _print_buffer(self, step: Instruction) -> None:
        name = self.name(step.out)
        self.lines.append(f"idx {name} = {step.params['site'].number};")
        if taken := " || ".join(f"{name} == {self.name(x)}" for x in step.args):
            self.lines.append(f"while ({taken}) {name}++;")

    def _bytes(self, step: Instruction) -> str:
        return f"{self.name(step.args[1])} * {step.args[0].element.itemsize}"

    def _print_reserve(self, step: Instruction) -> None:
        if not self._local(step.args[0]):
            self.lines.append(f"RESERVE(m[{self.name(step.args[0])}], {self._bytes(step)})")

    def _print_keep(self, step: Instruction) -> None:
        data, size = f"m[{self.name(step.args[0])}].data", self._bytes(step)
        cells = f"({size} + 7) / 8"
        if self.is_backward:
            self.lines.append(f"top -= {cells}; {data} = top;")
        else:
            self.lines.append(f"TAPE_ROOM({cells}) memcpy(top, {data}, {size}); top += {cells};")

    def _print_call(self, step: Instruction) -> None:
        numbers = self._listed(["is_adjoint" in step.params, *step.args[1:]])
        self.lines.append(f"if (call_back(run, {self.base(step)}, {numbers})) return INTERRUPTED;")

    def _print_check(self, step: Instruction) -> None:
        self.exits.append((step.origin, step.params["reason"]))
        self.lines.append(f"if (RARE(!{self.name(step.args[0])})) return {len(self.exits)};")

    def _print_query(self, step: Instruction) -> None:
        self.define(step.out, f"{step.params['text']} != 0")

    def _print_is_active(self, step: Instruction) -> None:
        self.define(step.out, str(int(step.params["of"] in self.traced)))

    def _print_stop(self, step: Instruction) -> None:
        """`_print_loop` prints the jump, after the block's pushes."""

    def _print_if(self, step: Instruction) -> None:
        openings = f"if ({self.name(step.args[0])}) {{", "} else {"
        for opening, block in zip(openings, step.params["blocks"], strict=True):
            self.lines.append(opening)
            self._block(block)
        self.lines.append("}")

    def _print_loop(self, step: Instruction) -> None:
        (body,), count = step.params["blocks"], step.args[0]
        is_short = not isinstance(count, Reg) and count <= ir.SMALL
        if loops := nests.loops_of_nest(step):
            self._nest(loops)
            return
        i, n = self.name(step.params["counter"]), self.name(count)
        if self.is_backward:
            self.lines.append(f"for (idx {i} = {n} - 1; {i} >= 0; {i}--) {{")
        else:
            trips = self.name(step.out)
            self.lines.append(f"idx {trips} = 0; while ({trips} < {n}) {{ idx {i} = {trips}++;")
        if step.params.get("is_outermost") and not self.is_backward:
            self.lines.append(f"run->done = {i};")
        self._block(body)
        self.lines += ["STAY_SCALAR"] * _may_accumulate(step) + ["POLL(1)"] * (not is_short)
        if step.params.get("is_users") and not self.is_backward:
            self.lines.append("steps++; if (RARE(bad)) return NOT_FINITE;")
        self.lines += [f"if ({self.name(x.args[0])}) break;" for x in body if x.op is ir.STOP]
        self.lines.append("}")
        if step.params.get("is_outermost") and not self.is_backward:
            self.lines.append(f"run->done = {self.name(step.out)};")

    def _nest(self, loops: list[Instruction]) -> None:
        with ir.building(ir.BlockBuilder()) as shared:
            nest = nests.Nest(loops, self.is_backward)
        cells = f"{len(nest.saved)} * count"
        self.lines.append(f"{{ const idx count = {' * '.join(map(self.name, nest.shape))};")
        self.lines.append(f"top -= {cells};" if self.is_backward else f"TAPE_ROOM({cells})")
        self.lines.append("if (count) {")
        self._block(shared.blocks[0])
        for accesses in nest.take_outer_products(self.program) if self.is_backward else ():
            starts = ", ".join(f"{self.base(x)} + {self.name(nest.layout(x)[0])}" for x in accesses)
            sizes = self._listed([*nest.shape, nest.layout(accesses[0])[1]])
            self.lines.append(f"ENQUEUE({self.queues}, {starts}, {sizes})")
            self.queues += 1
        self._run_nest(nest, nests.NestPrinter(nest, self, self.program))
        self.lines.append("}" if self.is_backward else f"}} top += {cells}; elements += count;")
        self.lines.append("POLL(count / 16) }")

    def _listed(self, operands: Iterable[Operand]) -> str:
        return ", ".join(map(self.name, operands)) or "0"

    def _run_nest(self, nest: nests.Nest, body: nests.NestPrinter) -> None:
        """Describe the nest as nests.h asks, run it, and add up the sums of its parts."""
        accesses: dict[tuple[Any, ...], None] = dict.fromkeys(
            (self.base(x), *nest.layout(x)) if x.op is ir.ADD_TO else ("0", 0, *nest.layout(x)[1:])
            for x in nest.accesses
        )
        work = len(nest.accesses) + len(nest.saved) + 8 * len(nest.calls)
        numbers = len(nest.shape), nest.is_fixed, nest.is_affine, work, 1 + len(body.totals)
        number = self.nests.setdefault(body.function, len(self.nests))
        self.lines += [
            f"Value sums[MAX_PARTS][{numbers[-1]}], given[] = {{{', '.join(body.given) or 0}}};",
            f"const Nest nest = {{nest{number}, given,",
            f"(idx[]){{{self._listed(nest.shape)}}}, {self._listed([*numbers, len(accesses)])},",
            f"(void *[]){{{', '.join(x[0] for x in accesses) or 0}}},",
            f"(idx[]){{{self._listed(y for x in accesses for y in x[1:])}}}}};",
            "for (idx k = run->run_nest(&nest, count, *sums); k--;) { bad |= sums[k][0].i;",
            *(f"{self.place(x)} += sums[k]{cell};" for x, cell in body.totals.items()),
            "}",
        ]
