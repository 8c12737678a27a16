"""A compiled graph as boxes and arrows. Each fused loop is a box around its steps."""

from collections.abc import Sequence

from xpgrad.core.graph import Graph, Instruction, ScalarInput
from xpgrad.core.trees import tree_leaves
from xpgrad.viz.array_preview import Preview
from xpgrad.viz.diagram import Item, listed, shape_text, with_numbers
from xpgrad.viz.formulas import op_title


def compiled_diagram(graph: Graph) -> Item:
    root = Item("graph", "module")
    kinds = ["number" if isinstance(x, ScalarInput) else "leaf" for x in graph.inputs]
    inputs = [
        Item(f"input {i}", kinds[i], shape_text(x), tip=repr(x)) for i, x in enumerate(graph.inputs)
    ]  # a number, such as a learning rate, gets no box
    outputs = _add_steps(root, graph, inputs)
    for number, item in enumerate(outputs):
        item.value = f"{item.value}, {number}" if item.kind == "op" and item.value else item.value
        item.value = item.value or f"output {number}"
    used = {*outputs, *(source for item in root.contents() for source in item.sources)}
    for item in inputs:
        if item in used:
            root.add(item)
    return root


def _add_steps(box: Item, graph: Graph, inputs: Sequence[Item]) -> list[Item]:
    """Put the graph's steps in the box, and give the item of each of its outputs."""
    makers = dict(zip(graph.inputs, inputs, strict=True))
    for x, array in graph.constants.items():
        makers[x] = Item("constant", "constant", shape_text(x), Preview(array), tip=repr(x))
        box.add(makers[x])
    for step in graph.steps:
        sources = [makers[x] for x in step.reads]
        if step.name == "fused":
            body = step.params["loop"].body
            item = Item("fused loop", "fused", detail=listed(map(_title, body.steps)))
            makers.update(zip(step.results, _add_steps(item, body, sources), strict=True))
        else:
            title, shapes = _title(step), " ".join(map(shape_text, step.results)).strip()
            tip = f"{', '.join(map(repr, step.results))}\n{step.origin}"
            item = Item(title, "op", shapes, detail=with_numbers(title, step.args), tip=tip)
            item.sources = [x for x in sources if x.kind != "number"]
            makers.update(dict.fromkeys(step.results, item))
        box.add(item)
    return [makers[x] for x in tree_leaves(graph.outputs)]


def _title(step: Instruction) -> str:
    return op_title(step.op, step.params, len(step.args))
