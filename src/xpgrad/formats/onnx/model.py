"""Translate a graph into an ONNX model, one instruction at a time."""

import math
from collections.abc import Sequence
from typing import Any

from onnx import helper

from xpgrad.compiler.passes.basic import fold_constants
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import dtype_of, float32
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.core.op import Op
from xpgrad.core.trees import tree_leaves
from xpgrad.formats.onnx import arrays, elementwise, layers  # noqa: F401  (they fill the table)
from xpgrad.formats.onnx.builder import CONDITIONS, TRANSLATIONS, Builder, element_type
from xpgrad.formats.onnx.dims import varies

OPSET, IR_VERSION = 20, 9
LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the nodes
LARGEST_FILLED = 4096  # beyond this many elements, zeros and the like are made when the model runs


def needs_formula(op: Op, args: Sequence[Value], params: dict[str, Any]) -> bool:
    """Whether a composite op lacks a translation here, and must be exported as its formula."""
    if op.name not in TRANSLATIONS or dtype_of(args[0]) != float32:
        return True
    return op.name in CONDITIONS and not CONDITIONS[op.name](*args, **params)


def to_model(graph: Graph, inputs: list[str], outputs: list[str], weights: dict[int, str]) -> Any:
    """The model, with these names for the graph's inputs and outputs, and for arrays by id."""
    graph = translatable(graph)
    names = {var: weights[id(x)] for var, x in graph.constants.items() if id(x) in weights}
    names = {var: name for var, name in names.items() if name not in (*inputs, *outputs)}
    b = Builder(graph, names | dict(zip(graph.inputs, inputs, strict=True)), outputs)
    for instr in graph.steps:
        b.instr = instr
        b.names[instr.out] = TRANSLATIONS[instr.name](b, *instr.args, **instr.params)
    results = tree_leaves(graph.outputs)
    for var, name in zip(results, outputs, strict=True):
        source = b.input(var)
        b.nodes.append(helper.make_node("Identity", [source], [name]))
    ends = list(map(_declared, inputs, graph.inputs)), list(map(_declared, outputs, results))
    return helper.make_model(
        helper.make_graph(b.nodes, "model", *ends, b.initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="xpgrad",
    )


def _is_worth_storing(instr: Instruction) -> bool:
    if varies(instr.args, instr.params):
        return False
    is_filled = instr.name in ("full", "broadcast", "count_up")
    return not is_filled or math.prod(instr.out.shape) <= LARGEST_FILLED


def translatable(graph: Graph) -> Graph:
    """Fold the graph's constants, and raise if a remaining instruction has no translation."""
    graph = fold_constants(graph, _is_worth_storing)
    for instr in graph.steps:
        where = f" (from {instr.origin})" if instr.origin else ""
        if instr.name == "random_bits":
            raise NotImplementedError(
                f"The op random_bits{where} has no ONNX translation. Turn dropout off in "
                "evaluation, with training=self.training, and pass other noise in as an input."
            )
        if instr.name not in TRANSLATIONS:
            raise NotImplementedError(f"The op {instr.name}{where} has no ONNX translation.")
        if any(x.dtype.kind == "c" for x in (*instr.reads, *instr.results)):
            raise NotImplementedError(
                f"The op {instr.name}{where} has no ONNX translation for complex numbers."
            )
    size = sum(math.prod(var.shape) * var.dtype.itemsize for var in graph.constants)
    if size > LARGEST_FILE:
        raise ValueError(
            f"The weights take {size / 2**30:.2f} GiB, and an ONNX file holds under 2."
        )
    return graph


def _declared(name: str, var: Var) -> Any:
    shape = [str(n) if varies(n) else n for n in var.shape]
    return helper.make_tensor_value_info(name, element_type(var.dtype), shape)
