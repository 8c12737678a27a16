"""`build` optimizes a captured graph, and picks the back end that turns it into a program."""

from collections.abc import Mapping

from xpgrad.adapters.numpy.native import library
from xpgrad.compiler.dynamic import DynamicProgram
from xpgrad.compiler.interpreter import Program
from xpgrad.compiler.passes.pipeline import optimize
from xpgrad.core.devices import host
from xpgrad.core.graph import Graph
from xpgrad.core.symbols import Scope


def build(
    graph: Graph, donated: Mapping[int, int] | None = None, any_size: bool = False
) -> Program:
    """The fastest program for the graph's device. See `Program` for its contract.

    `donated` maps an input's index to the index of the output that may reuse its memory, such as
    a parameter and its next value. With `any_size`, the graph is one of many that differ in their
    lengths, and its GPU kernels are printed so that they all share them.
    """
    donated = dict(donated or {})
    is_in_c = runs_in_c(graph)
    if graph.symbols:
        return DynamicProgram(graph, donated, build, _plan if is_in_c else None)
    graph = optimize(graph)
    if is_in_c:
        from xpgrad.compiler.cpu.program import CpuProgram

        return CpuProgram(graph, donated)
    if gpus := [x.device for x in graph.variables() if x.device.adapter.name == "cupy"]:
        from xpgrad.compiler.cuda.program import CudaProgram

        return CudaProgram(graph, donated, gpus[-1], any_size)
    return Program(graph, donated)


def runs_in_c(graph: Graph) -> bool:
    return all(x.device is host() for x in graph.variables()) and bool(library())


def _plan(graph: Graph, scope: Scope, donated: dict[int, int]) -> Program:
    from xpgrad.compiler.cpu.program import CpuProgram

    return CpuProgram(optimize(graph), donated, scope)
