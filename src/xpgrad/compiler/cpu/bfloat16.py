"""Widen the bfloat16 instructions that generated loops cannot run as they are."""

from typing import Any

from xpgrad.compiler.cpu.expressions import fits
from xpgrad.compiler.expressions import FOR_ALL, operand_dtypes
from xpgrad.compiler.passes.basic import rewrite
from xpgrad.compiler.passes.decompose import instructions_of
from xpgrad.core.boxes import Box, Value
from xpgrad.core.dtypes import DType, float32, is_bfloat16
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.ops.pointwise import Pointwise, cast, convert, divide


def widen_bfloat16(graph: Graph) -> Graph:
    """Where a loop can run a bfloat16 ufunc only in float32, put casts around it.

    As in NumPy, each number is rounded to bfloat16 first, and the result is rounded once. That
    suits arithmetic and functions of one argument, but not `nextafter` or a cast to an integer.
    """

    def rule(instr: Instruction) -> Any:
        op = instr.op
        if not isinstance(op, Pointwise) or not any(is_bfloat16(x.dtype) for x in instr.reads):
            return [instr]
        takes = operand_dtypes(instr)
        if not (takes and is_bfloat16(half := takes[-1])) or fits(instr):
            return [instr]
        suits = op is divide or op.name in FOR_ALL or (op.kernel is None and len(takes) == 1)
        if not suits or op is convert or any(type(x) not in (Var, int, float) for x in instr.args):
            return [instr]

        def wide(x: Value, dtype: DType) -> Value:
            if dtype != half:
                return x
            if isinstance(x, Box):
                return cast(cast(x, half), float32)
            return float(half.type(float(x)))

        def formula(*args: Value, **params: Any) -> Value:
            return cast(op(*map(wide, args, takes), **params), instr.out.dtype)

        steps = instructions_of(instr, formula, lambda _: False)
        return steps if all(map(fits, steps[:-1])) else [instr]

    return rewrite(graph, rule)
