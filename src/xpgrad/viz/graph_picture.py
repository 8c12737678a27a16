"""`graph`: a picture of the computation."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from xpgrad.compiler.frontend.compiled import Compiled, CompiledModule
from xpgrad.core.errors import GradientError
from xpgrad.viz.compiled_diagram import compiled_diagram
from xpgrad.viz.diagram import TapeDiagram
from xpgrad.viz.drawing import Picture
from xpgrad.viz.markup import Drawing, Markup
from xpgrad.viz.recording import backward_pass, history, parents_of, record_of, result_node

MAX_NODES = 20_000
FEW_OPS = 24  # with no more than these, the fused loops start open
FREED = "backward() freed this graph: draw it first, or compute it inside xg.viz.record()"


class GraphPicture(Drawing):
    title = "Computation graph"
    _assets = ("viz.css", "viz.js")

    def __init__(self, picture: Picture, ops: int) -> None:
        self._picture, self._ops = picture, ops

    def _svg(self, *extra: Markup) -> Markup:
        return self._picture.svg(*extra)

    def __repr__(self) -> str:
        return f"<graph of {self._ops} ops: show it in a notebook, or .save() it as .svg or .html>"


def callers_names() -> dict[str, Any]:
    """The user's variables, two frames up. Names with a leading _, such as IPython's, are out."""
    frame = sys._getframe(2)
    scopes = (frame.f_globals, frame.f_locals)
    found = {name: x for scope in scopes for name, x in scope.items() if str(name)[:1] != "_"}
    return {name: found[name] for name in (*frame.f_locals, *found) if name in found}


def _compiled(function: Any, depth: int | None) -> GraphPicture:
    explanation = function.explain()
    if (found := explanation.description) is None:
        raise ValueError(
            "graph has no program to draw. Call the function three times first, outside record(). "
            f"Its explain() says:\n{explanation}"
        )
    root, loops = compiled_diagram(found.graph), len(found.groups)
    ops = sum(item.kind == "op" for item in root.contents())
    caption = f"{ops} ops, {loops} fused loop{'s' * (loops != 1)}, on {found.runs_on}"
    return GraphPicture(
        Picture(root, int(ops <= FEW_OPS) if depth is None else depth, caption), ops
    )


def graph(
    loss: Any,
    /,
    *,
    depth: int | None = None,
    names: Mapping[str, Any] | None = None,
    gradients: bool = True,
) -> GraphPicture:
    """Draw the ops that led to a tensor, or the latest program of a compiled function.

    What ran inside `record()` has values and gradients, and each module is a box that opens on a
    click. `depth` levels of boxes start open. `names` maps labels to tensors; by default they are
    the caller's variables.
    """
    if isinstance(getattr(loss, "__func__", loss), Compiled | CompiledModule):  # also a method
        return _compiled(loss, depth)
    node = result_node(loss, "graph", recorded=False)
    nodes, watched = history(node, MAX_NODES, "graph"), None
    if gradients and record_of(node):
        with suppress(GradientError):  # if backward cannot run, show the values alone
            watched = backward_pass(nodes, "graph")
    diagram = TapeDiagram(nodes, callers_names() if names is None else names, watched)
    ops = [each for each in nodes if each.op is not None]
    is_cut_short = any(not parents_of(each) for each in ops)
    return GraphPicture(Picture(diagram.root, depth, FREED if is_cut_short else ""), len(ops))
