"""Prints single instructions as lines of C. No text of the user's goes into the source."""

import math
from typing import Any

from xpgrad.compiler.cpu.expressions import C_TYPES, FOR_FLOATS
from xpgrad.compiler.expressions import FOR_ALL, FOR_INTEGERS
from xpgrad.compiler.loops import ir
from xpgrad.compiler.loops.ir import BufferSite, Operand, Reg, ScalarSlot
from xpgrad.core.dtypes import DType, float32, int64
from xpgrad.core.graph import Instruction

LIBM = "exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
BINARY_LIBM = "pow", "atan2", "hypot"
_FLOATS = FOR_FLOATS | {name: name + "{f}({0})" for name in LIBM.split()}
_FLOATS |= {name: name + "{f}({0}, {1})" for name in (*BINARY_LIBM, "chain")}
_FLOATS |= {name: name + "_f({0}, {1})" for name in ("remainder", "floor_divide")}
_FLOATS |= {"signbit": "signbit({0}) != 0", "stop_gradient": "{0}"}
_INTEGERS = FOR_INTEGERS | {name: name + "_i({0}, {1})" for name in ("remainder", "floor_divide")}


def expression_for(name: str, dtype: DType) -> str | None:
    text = (_FLOATS if dtype.kind == "f" else _INTEGERS).get(name) or FOR_ALL.get(name)
    return text and text.replace("{f}", "f" if dtype == float32 else "")


def _literal(x: float, dtype: DType) -> str:
    if dtype.kind != "f":
        return f"({C_TYPES[dtype]}){int(x)}LL"
    text = float(x).hex() if math.isfinite(x) else repr(x).replace("inf", "INFINITY").upper()
    return f"({C_TYPES[dtype]})({text})"


def stored_dtype(step: Instruction) -> DType:
    return step.args[0].dtype if isinstance(step.args[0], ScalarSlot) else step.args[0].element


class StatementPrinter:
    """The lines of one C function."""

    types = C_TYPES  # of registers

    def __init__(self) -> None:
        self.names: dict[Any, str] = {}
        self.lines: list[str] = []
        self.variables: dict[str, str] = {}  # the declarations of slots and small arrays

    def name(self, x: Operand, dtype: DType = int64) -> str:
        if not isinstance(x, Reg | BufferSite):
            return _literal(x, dtype)
        name = self.names.setdefault(x, f"v{len(self.names)}")
        if isinstance(x, ScalarSlot):
            self.variables[name] = f"{C_TYPES[x.dtype]} {name} = 0;"
        return name

    def base(self, step: Instruction) -> str:
        """The address of the array that a load or a store uses."""
        raise NotImplementedError

    def place(self, step: Instruction) -> str:
        if isinstance(step.args[0], ScalarSlot):
            return self.name(step.args[0])
        return f"{self.base(step)}[{self.name(step.args[1])}]"

    def define(self, x: Reg, value: str) -> None:
        self.lines.append(f"const {self.types[x.dtype]} {self.name(x)} = {value};")

    def step(self, step: Instruction) -> None:
        if isinstance(step.op, ir.Statement):
            getattr(self, f"_print_{step.name}")(step)
            return
        takes = step.params["takes"]
        text = expression_for(step.name, takes)
        if step.name == "convert" and step.out.dtype.kind == "b":
            text = "{0} != 0"
        if text is None:
            raise ir.UnsupportedError(f"{step.name} has no native version")
        self.define(step.out, text.format(*(self.name(x, takes) for x in step.args)))

    def _print_load(self, step: Instruction) -> None:
        self.define(step.out, self.place(step))

    def _print_store(self, step: Instruction, sign: str = "=") -> None:
        value = self.name(step.args[2], stored_dtype(step))
        self.lines.append(f"{self.place(step)} {sign} {value};")

    def _print_add_to(self, step: Instruction) -> None:
        self._print_store(step, "+=")

    def _print_flag(self, step: Instruction) -> None:
        self.lines.append(f"bad |= !{self.name(step.args[0])};")
