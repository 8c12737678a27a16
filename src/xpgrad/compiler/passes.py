"""Passes that simplify a graph. Each returns a new one with the same inputs and outputs."""

from collections.abc import Callable
from dataclasses import replace

from xpgrad.compiler.graph import Graph, Step
from xpgrad.core.dtypes import quietly
from xpgrad.core.trees import tree_leaves
from xpgrad.ops.bits import random_bits


def prune(graph: Graph) -> Graph:
    """Drop the steps and the constants on which no output depends."""
    needed, steps = set(tree_leaves(graph.outputs)), []
    for step in reversed(graph.steps):
        if not needed.isdisjoint(step.results):
            needed.update(step.reads)
            steps.append(step)
    constants = {var: value for var, value in graph.constants.items() if var in needed}
    return replace(graph, constants=constants, steps=steps[::-1])


def fold_constants(graph: Graph, allowed: Callable[[Step], bool] = lambda step: True) -> Graph:
    """Run the `allowed` steps that read only constants now, and keep their results as constants."""
    constants, steps = dict(graph.constants), []
    for step in graph.steps:
        if step.op is not random_bits and all(x in constants for x in step.reads) and allowed(step):
            with quietly():
                step.run(constants)
        else:
            steps.append(step)
    return prune(replace(graph, constants=constants, steps=steps))
