"""Translate a graph into an ONNX model, one instruction at a time."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx import helper

from xpgrad.compiler.passes.basic import fold_constants
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import dtype_of, float32
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.core.op import Op
from xpgrad.core.symbols import Scope, names_in
from xpgrad.core.trees import tree_leaves
from xpgrad.formats.onnx import arrays, elementwise, layers, quantized  # noqa: F401  (they fill the table)
from xpgrad.formats.onnx.builder import (
    CONDITIONS,
    TRANSLATIONS,
    Builder,
    ExternalData,
    element_type,
)

IR_VERSIONS = {20: 9, 21: 10}  # the version of the file format, for each opset
LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the nodes
LARGEST_FILLED = 4096  # beyond this many elements, zeros and the like are made when the model runs


def needs_formula(op: Op, args: Sequence[Value], params: dict[str, Any]) -> bool:
    """Whether a composite op lacks a translation here, and must be exported as its formula."""
    if op.name == "dequantize":  # its operands are integers
        return False
    if op.name not in TRANSLATIONS or dtype_of(args[0]) != float32:
        return True
    return op.name in CONDITIONS and not CONDITIONS[op.name](*args, **params)


class ModelEnds(NamedTuple):
    """The names by which users know the model's inputs, outputs and free axes."""

    inputs: list[str]
    outputs: list[str]
    symbols: dict[str, str]  # the name of the axis that each symbol stands for
    axes: dict[str, dict[int, str]]  # the user's `dynamic_axes`, which may name the outputs' too

    def declared(self, name: str, var: Var) -> Any:
        given = {axis % var.ndim: x for axis, x in self.axes.get(name, {}).items() if var.ndim}
        shape = [
            n if type(n) is int else given.get(axis) or self._spelled(n)
            for axis, n in enumerate(var.shape)
        ]
        return helper.make_tensor_value_info(name, element_type(var.dtype), shape)

    def _spelled(self, length: Any) -> str | None:
        """A formula of the free axes' names, or None, which ONNX reads as unknown."""
        if not names_in(length) <= self.symbols.keys():
            return None
        return re.sub(r"s\d+", lambda match: self.symbols[match[0]], length.text)


def to_model(
    graph: Graph, scope: Scope, ends: ModelEnds, weights: dict[int, str], data: ExternalData | None
) -> Any:
    """The model of a `translatable` graph. `weights` names arrays by their id."""
    inputs, outputs = ends.inputs, ends.outputs
    names = {var: weights[id(x)] for var, x in graph.constants.items() if id(x) in weights}
    names = {var: name for var, name in names.items() if name not in (*inputs, *outputs)}
    b = Builder(graph, names | dict(zip(graph.inputs, inputs, strict=True)), outputs, scope, data)
    for instr in graph.steps:
        b.instr = instr
        b.names[instr.out] = TRANSLATIONS[instr.name](b, *instr.args, **instr.params)
    results = tree_leaves(graph.outputs)
    for var, name in zip(results, outputs, strict=True):
        source = b.input(var)
        b.nodes.append(helper.make_node("Identity", [source], [name]))
    declared = [*map(ends.declared, inputs, graph.inputs)], [*map(ends.declared, outputs, results)]
    return helper.make_model(
        helper.make_graph(b.nodes, "model", *declared, b.initializers),
        opset_imports=[helper.make_opsetid("", b.opset)],
        ir_version=IR_VERSIONS[b.opset],
        producer_name="xpgrad",
    )


def _is_worth_storing(instr: Instruction) -> bool:
    if instr.name == "dequantize" and instr.args[2] is None:  # the whole weight, as floats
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
    return graph


def needs_external_data(graph: Graph) -> bool:
    return sum(var.size * var.dtype.itemsize for var in graph.constants) > LARGEST_FILE
