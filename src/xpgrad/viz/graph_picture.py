"""`graph`: a picture of the computation."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from xpgrad.autodiff.reverse import TAPE, Node
from xpgrad.compiler.frontend.compiled import Compiled, CompiledModule
from xpgrad.core.dtypes import is_inexact
from xpgrad.core.errors import GradientError
from xpgrad.core.trees import tree_leaves
from xpgrad.dropin.lift import lift
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.tape import enable_grad, node_of
from xpgrad.tensors.tensor import Tensor, as_tensor
from xpgrad.transforms.common import Argnums, as_argument, is_numbers
from xpgrad.viz.compiled_diagram import compiled_diagram
from xpgrad.viz.diagram import TapeDiagram
from xpgrad.viz.drawing import Picture
from xpgrad.viz.markup import Drawing, Markup
from xpgrad.viz.observers import note_on
from xpgrad.viz.recording import (
    MAX_OPS,
    backward_pass,
    history,
    parents_of,
    record,
    record_of,
    result_node,
)
from xpgrad.viz.scenes import Scenes

FEW_OPS = 24  # with no more than these, the fused loops start open
FREED = "backward() freed this graph: draw it first, or compute it inside xg.viz.record()"


class GraphPicture(Drawing):
    title = "Computation graph"
    _assets = ("viz.css", "viz.js")

    def __init__(self, picture: Picture, ops: int) -> None:
        self._picture, self._ops = picture, ops

    def _svg(self, *extra: Markup) -> Markup:
        return self._picture.svg(*extra)

    def _body(self) -> Markup:
        return self._picture.html("xg-scroll")

    def _static(self) -> Markup:
        return self._picture.image()

    def __repr__(self) -> str:
        return f"<graph of {self._ops} ops: show it in a notebook, or .save() it as .svg or .html>"


def callers_names() -> dict[str, Any]:
    """The user's variables, two frames up. Names with a leading _, such as IPython's, are out."""
    frame = sys._getframe(2)
    scopes = (frame.f_globals, frame.f_locals)
    found = {name: x for scope in scopes for name, x in scope.items() if str(name)[:1] != "_"}
    return {name: found[name] for name in (*frame.f_locals, *found) if name in found}


def _as_input(name: str, x: Any) -> Any:
    """The argument, with a named leaf of the tape in place of each float and each float array."""
    if isinstance(x, dict):
        return {key: _as_input(f"{name}[{key!r}]", part) for key, part in x.items()}
    if isinstance(x, tuple | list) and not is_numbers(x):
        parts = [_as_input(f"{name}[{i}]", part) for i, part in enumerate(x)]
        return type(x)(*parts) if hasattr(x, "_fields") else type(x)(parts)
    is_data = isinstance(x, float | list | Tensor) or (is_array(x) and not hasattr(x, "iloc"))
    if not is_data or getattr(getattr(x, "dtype", None), "kind", "f") not in "fc":
        return x
    if not is_inexact((copy := as_tensor(x).detach().copy()).dtype):
        return x
    leaf = TAPE.leaf(copy._share())
    note_on(leaf.node).variable = name
    return as_argument(x, leaf)


class _LimitedRecord(record):
    """Stops a long simulation as soon as it is too large to draw."""

    ops = 0

    def on_node(self, *args: Any) -> Any:
        self.ops += 1
        if self.ops > MAX_OPS:
            raise ValueError(f"A picture shows at most {MAX_OPS:,} ops. Run fewer iterations.")
        return super().on_node(*args)


def _recorded_call(
    function: Any, args: Sequence[Any], argnums: Argnums | None, call: str
) -> Tensor:
    names = [f"input {i}" for i in range(len(args))]
    try:
        bound = inspect.signature(getattr(function, "forward", function)).bind(*args).arguments
        names = list(bound) if len(bound) == len(args) else names  # unless it takes *args
    except TypeError as error:
        raise TypeError(f"{call}(f, x, ...) calls f(x, ...), and here: {error}.") from None
    except ValueError:  # a built-in function has no signature
        pass
    chosen = range(len(args)) if argnums is None else np.arange(len(args))[np.ravel(argnums)]
    inputs = [_as_input(names[i], x) if i in chosen else x for i, x in enumerate(args)]
    is_numpy = not any(isinstance(x, Tensor) for x in tree_leaves(args))
    with enable_grad(), _LimitedRecord():
        out = (lift(function) if is_numpy else function)(*inputs)
        if isinstance(out, Tensor) and (node := node_of(out)) and node.op:
            return out
    raise TypeError(
        f"{call}(f, x) needs f to return one number or array that it computes from a float "
        f"argument (write 2.0 for 2). This {type(out).__name__} is not such a result."
    )


def nodes_of(subject: Any, args: Sequence[Any], argnums: Argnums | None, call: str) -> list[Node]:
    """The nodes that lead to a tensor, or to the result of a function, which is recorded now."""
    if callable(subject):
        subject = _recorded_call(subject, args, argnums, call)
    elif args:
        raise TypeError(f"{call} takes a tensor alone, or a function and its arguments.")
    return history(result_node(subject, call, recorded=call == "steps"), call)


def _compiled(function: Any, depth: int | None, iteration: int | None) -> GraphPicture:
    explanation = function.explain()
    if (found := explanation.description) is None:
        raise ValueError(
            "graph has no program to draw. Call the function three times first, outside record(). "
            f"Its explain() says:\n{explanation}"
        )
    root, loops = compiled_diagram(found.graph), len(found.groups)
    ops = sum(item.kind == "op" for item in root.contents())
    caption = f"{ops} ops, {loops} fused loop{'s' * (loops != 1)}, on {found.runs_on}"
    scenes = Scenes(root, 1 if depth is None and ops <= FEW_OPS else depth, iteration)
    return GraphPicture(Picture(scenes, caption), ops)


def graph(
    subject: Any,
    /,
    *args: Any,
    argnums: Argnums | None = None,
    iteration: int | None = None,
    depth: int | None = None,
    names: Mapping[str, Any] | None = None,
    gradients: bool = True,
) -> GraphPicture:
    """Draw the ops behind a tensor, a call `subject(*args)`, or a compiled function's program.

    A call may be plain NumPy code. Its float arguments get gradients, or only those in `argnums`.
    A tensor has values and gradients if it was computed inside `record()`. A loop is drawn once,
    at `iteration`, and a module is a box that opens on a click. `depth` levels of boxes start open.
    `names` maps labels to tensors; by default they are the caller's variables.
    """
    if not args and isinstance(getattr(subject, "__func__", subject), Compiled | CompiledModule):
        return _compiled(subject, depth, iteration)
    nodes, watched = nodes_of(subject, args, argnums, "graph"), None
    if gradients and record_of(nodes[-1]):
        with suppress(GradientError):  # if backward cannot run, show the values alone
            watched = backward_pass(nodes, "graph")
    diagram = TapeDiagram(nodes, callers_names() if names is None else names, watched)
    ops = [each for each in nodes if each.op is not None]
    caption = FREED if any(not parents_of(each) for each in ops) else ""
    return GraphPicture(Picture(Scenes(diagram.root, depth, iteration), caption), len(ops))
