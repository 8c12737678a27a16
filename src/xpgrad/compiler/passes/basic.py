"""Dead code elimination, constant folding, and `rewrite`, on which other passes are built."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.core.trees import tree_leaves, tree_map
from xpgrad.ops.threefry import random_bits


def prune(graph: Graph, kept: Callable[[Instruction], bool] = lambda step: False) -> Graph:
    """Remove instructions and constants that neither an output nor a `kept` instruction needs."""
    needed, steps = set(tree_leaves(graph.outputs)), []
    for step in reversed(graph.steps):
        if not needed.isdisjoint(step.results) or kept(step):
            needed.update(step.reads)
            steps.append(step)
    constants = {var: value for var, value in graph.constants.items() if var in needed}
    return replace(graph, constants=constants, steps=steps[::-1])


def fold_constants(
    graph: Graph,
    allowed: Callable[[Instruction], bool] = lambda step: True,
    kept: Callable[[Instruction], bool] = lambda step: False,
) -> Graph:
    """Run the `allowed` instructions that read only constants. Their results become constants."""
    constants, steps = dict(graph.constants), []
    for step in graph.steps:
        if step.op is not random_bits and all(x in constants for x in step.reads) and allowed(step):
            with ignore_fp_errors():
                step.run(constants)
        else:
            steps.append(step)
    return prune(replace(graph, constants=constants, steps=steps), kept)


def rewrite(graph: Graph, rule: Callable[[Instruction], list[Instruction] | Any]) -> Graph:
    """Apply `rule` to each instruction. It returns either a list of replacement instructions, or
    existing variables to use in place of the results."""
    equal: dict[Var, Var] = {}
    steps: list[Instruction] = []
    for step in graph.steps:
        args = tuple([equal.get(x, x) if isinstance(x, Var) else x for x in step.args])
        found = rule(Instruction(step.op, args, step.params, step.out, step.origin))
        if isinstance(found, list):
            steps += found
        else:
            equal.update(zip(step.results, tree_leaves(found), strict=True))
    return replace(graph, steps=steps, outputs=tree_map(lambda x: equal.get(x, x), graph.outputs))
