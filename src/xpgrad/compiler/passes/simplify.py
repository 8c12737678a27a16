"""Algebraic simplification. Each rule is exact for all values, even NaN, infinities and -0.0.

So x * 0, x - x and x + 0 stay as they are.
"""

import math
from dataclasses import replace
from typing import Any

from xpgrad.compiler.passes.basic import rewrite
from xpgrad.compiler.passes.effects import is_view
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.ops.elementary import power, square
from xpgrad.ops.indexing import read
from xpgrad.ops.linear import broadcast, total
from xpgrad.ops.pointwise import (
    chain,
    convert,
    divide,
    multiply,
    negative,
    scale_gradient,
    stop_gradient,
    subtract,
)
from xpgrad.ops.scatter import duplicate


def simplify(graph: Graph) -> Graph:
    negated: dict[Var, Var] = {}
    parts = {instr.out for instr in graph.steps if is_view(instr) and instr.params.get("path")}

    def rule(instr: Instruction) -> Any:
        out = instr.out
        if not isinstance(out, Var) or out.dtype.kind == "c":  # complex inf * 1 contains a NaN
            return [instr]
        if instr.op is chain and any(map(_is_ordinary_factor, instr.args)):
            instr = replace(instr, op=multiply)
        if instr.op is power and _is(instr.args[1], 2) and instr.args[0].dtype == out.dtype:
            return [replace(instr, op=square, args=instr.args[:1])]
        same = _unchanged(instr)
        if instr.op is duplicate and instr.args[0] not in parts:  # copying a slice frees its base
            same = instr.args[0]
        if instr.op is negative:
            same, negated[out] = negated.get(instr.args[0]), instr.args[0]
        is_alike = type(same) is Var and (same.shape, same.dtype) == (out.shape, out.dtype)
        return same if is_alike else [instr]

    return rewrite(graph, rule)


def _unchanged(instr: Instruction) -> Any:
    """The operand that the instruction returns unchanged, provided that shape and dtype match."""
    op, args = instr.op, instr.args
    if op in (stop_gradient, scale_gradient, convert, broadcast, total):
        return args[0]
    if op is read and len(args) == 1 and not instr.params["path"] and not instr.params.get("copy"):
        return args[0]
    if op in (multiply, divide, power) and _is(args[1], 1):
        return args[0]
    if op is subtract and _is(args[1], 0):
        return args[0]
    return args[1] if op is multiply and _is(args[0], 1) else None


def _is(x: object, number: int) -> bool:
    return type(x) in (int, float) and x == number and math.copysign(1, x) > 0


def _is_ordinary_factor(x: Any) -> bool:
    """Whether x is a number that is neither zero nor infinite, even in half precision."""
    return type(x) in (int, float) and 1e-4 < abs(x) < 1e4
