"""Dead code elimination, constant folding, and `rewrite`, on which other passes are built."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.core.trees import tree_leaves, tree_map
from xpgrad.ops.threefry import random_bits


def prune(graph: Graph, kept: Callable[[Instruction], bool] = lambda instr: False) -> Graph:
    """Remove instructions and constants that neither an output nor a `kept` instruction needs."""
    needed, instrs = set(tree_leaves(graph.outputs)), []
    for instr in reversed(graph.steps):
        if not needed.isdisjoint(instr.results) or kept(instr):
            needed.update(instr.reads)
            instrs.append(instr)
    constants = {var: value for var, value in graph.constants.items() if var in needed}
    return replace(graph, constants=constants, steps=instrs[::-1])


def fold_constants(
    graph: Graph,
    allowed: Callable[[Instruction], bool] = lambda instr: True,
    kept: Callable[[Instruction], bool] = lambda instr: False,
) -> Graph:
    """Run the `allowed` instructions that read only constants. Their results become constants."""
    constants, instrs = dict(graph.constants), []
    for instr in graph.steps:
        if (
            instr.op is not random_bits
            and all(x in constants for x in instr.reads)
            and not (graph.symbols and instr.has_symbols)
            and allowed(instr)
        ):
            with ignore_fp_errors():
                instr.run(constants)
        else:
            instrs.append(instr)
    return prune(replace(graph, constants=constants, steps=instrs), kept)


def rewrite(graph: Graph, rule: Callable[[Instruction], list[Instruction] | Any]) -> Graph:
    """Apply `rule` to each instruction. It returns either a list of replacement instructions, or
    existing variables to use in place of the results."""
    equal: dict[Var, Var] = {}
    instrs: list[Instruction] = []
    for instr in graph.steps:
        args = tuple([equal.get(x, x) if isinstance(x, Var) else x for x in instr.args])
        found = rule(Instruction(instr.op, args, instr.params, instr.out, instr.origin))
        if isinstance(found, list):
            instrs += found
        else:
            equal.update(zip(instr.results, tree_leaves(found), strict=True))
    return replace(graph, steps=instrs, outputs=tree_map(lambda x: equal.get(x, x), graph.outputs))
