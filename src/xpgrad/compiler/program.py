"""`build` optimizes a captured graph, and picks the back end that turns it into a program."""

from collections.abc import Mapping

from xpgrad.adapters.numpy.native import library
from xpgrad.compiler.interpreter import Program
from xpgrad.compiler.passes.pipeline import optimize
from xpgrad.core.devices import host
from xpgrad.core.graph import Graph


def build(graph: Graph, donated: Mapping[int, int] | None = None) -> Program:
    """The fastest program for the graph's device. See `Program` for its contract.

    `donated` maps an input's index to the index of the output that may reuse its memory, such as
    a parameter and its next value.
    """
    graph, donated = optimize(graph), dict(donated or {})
    if all(x.device is host() for x in graph.variables()) and library():
        from xpgrad.compiler.cpu.program import CpuProgram

        return CpuProgram(graph, donated)
    if gpus := [x.device for x in graph.variables() if x.device.adapter.name == "cupy"]:
        from xpgrad.compiler.cuda.program import CudaProgram

        return CudaProgram(graph, donated, gpus[-1])
    return Program(graph, donated)
