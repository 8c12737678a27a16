"""`steps`: the backward pass, one rule at a time."""

import linecache
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from xpgrad.autodiff.reverse import Node
from xpgrad.core.op import OPS
from xpgrad.ops.pointwise import Pointwise
from xpgrad.viz.array_preview import Preview
from xpgrad.viz.diagram import TapeDiagram, op_title
from xpgrad.viz.drawing import Picture
from xpgrad.viz.formulas import formulas
from xpgrad.viz.graph_picture import callers_names
from xpgrad.viz.markup import Markup, Page, shortened, tag
from xpgrad.viz.recording import (
    BackwardRecord,
    Constant,
    backward_pass,
    history,
    parents_of,
    record_of,
    result_node,
)

MAX_NODES = 3000
MAX_ARGUMENTS = 8  # the most arguments that the stepper shows for one op
FEW_NODES = 12  # with no more than these, every box starts open
BESIDE_THE_PANEL = 480  # pixels
SUMMING = (  # ops that broadcast an argument, whose gradient is therefore a sum
    "affine", "batch_norm", "broadcast", "convolution", "layer_norm", "rms_norm",
    "transposed_convolution",
)  # fmt: skip


class BackwardStep:
    """One rule: the gradient that came in, and for each argument what went out."""

    def __init__(self, node: Node, watched: BackwardRecord, diagram: TapeDiagram) -> None:
        self.node, self.kept, self.formulas = node, record_of(node), formulas(node)
        self.parents = parents_of(node)
        self.title = op_title(node.op, node.params, len(self.parents))
        self.gradient, self.passed = watched.gradients[node.order], watched.passed_by(node)
        self.args = self.kept.args if self.kept else [None] * len(self.parents)
        self._diagram = diagram

    def _label(self, place: int) -> str:
        arg, parent = self.args[place], self.parents[place]
        source = arg if isinstance(arg, Constant) else parent
        if source is None:
            return ""
        made_by = f"from {self._diagram.items[source].title}" if parent and parent.op else ""
        return self._diagram.label(source) or made_by

    def rules(self) -> list[tuple[int, str, str, Preview]]:
        """The place, name, formula and value of each gradient that went out."""
        rows = zip(self.formulas.names, self.formulas.gradients, self.passed, strict=False)
        return [
            (i, name, text, preview)
            for i, (name, text, preview) in enumerate(rows)
            if text and preview
        ]

    def _remarks(
        self, place: int, name: str, preview: Preview, sharers: Mapping[Node, int]
    ) -> list[str]:
        remarks = []
        if _is_summed(self.node.op.name, place, preview, self.gradient, self.kept):
            remarks.append(f"summed to the shape of {name}")
        if (count := sharers[self.parents[place]]) > 1:
            remarks.append(f"one of {count} terms that add up to its gradient")
        return remarks

    def text(self, sharers: Mapping[Node, int]) -> str:
        lines = [f"{self.title}: out = {self.formulas.forward}", f"  g: {self.gradient.brief}"]
        lines += [f"  {line}" for line in self.formulas.where]
        for place, name, text, preview in self.rules():
            remarks = filter(
                None, [self._label(place), *self._remarks(place, name, preview, sharers)]
            )
            remark = f"  ({joined})" if (joined := "; ".join(remarks)) else ""
            lines.append(f"  grad {name} = {text}: {preview.brief}{remark}")
        return "\n".join(lines)

    def html(self, sharers: Mapping[Node, int]) -> list[Any]:
        scope = self.kept and self.kept.scope
        while scope and not scope.is_module:
            scope = scope.parent
        inside = scope and tag("span.xg-chip", f"{scope.name} {scope.kind}".strip())
        head = tag("div.xg-head", tag("b.xg-big", self.title), inside)
        source = self.kept and linecache.getline(*self.node.note.line).strip()
        previews = self.kept.values if self.kept else []
        read = [
            _value(name, self._label(place), preview)
            for place, (name, preview) in enumerate(
                zip(self.formulas.names, previews, strict=False)
            )
            if isinstance(preview, Preview) and place < MAX_ARGUMENTS
        ]
        where: list[Any] = []
        before: list[Any] = []  # definitions that only the gradient formulas use
        for line in self.formulas.where:
            place = before if re.search(r"\b(g|rule|last)\b", line) else where
            place.append(_formula(line) if " = " in line else tag("div.xg-dim", line))
        if self.gradient.dtype.kind == "c":
            before.append(
                tag("div.xg-dim", "Complex gradients are conjugated into and out of rules.")
            )
        rules = self.rules()
        out = [
            tag(
                "div.xg-rule",
                _formula(f"grad {name} = {text}"),
                _value("", self._label(place).replace("from ", "to ", 1), preview),
                [tag("div.xg-dim", x) for x in self._remarks(place, name, preview, sharers)],
            )
            for place, name, text, preview in rules[:MAX_ARGUMENTS]
        ]
        more = len(rules) > MAX_ARGUMENTS and tag("div.xg-dim", f"and {len(rules) - len(out)} more")
        result = self.kept and _value("out", self._diagram.label(self.node), self.kept.out)
        return [
            head,
            tag("div.xg-source", shortened(source, 120)) if source else None,
            _section(
                "Forward",
                _formula(f"out = {self.formulas.forward}"),
                where,
                tag("div.xg-values", read, result),
            ),
            _section("Gradient in", _value("g", "the gradient of out", self.gradient)),
            _section("Gradients out", before, out or tag("div.xg-dim", "none"), more or None),
        ]


def _is_summed(op: str, place: int, preview: Preview, g: Preview, kept: Any) -> bool:
    """Whether the formula gives more elements than the argument has, as it was broadcast."""
    if kept is None:
        return False
    if op in ("matmul", "solve", "attention", "affine") and place < (2 if op == "affine" else 3):
        return preview.shape[:-2] != g.shape[:-2]
    if op == "attention":
        return preview.shape != (*g.shape[:-1], kept.values[1].shape[-2])
    if op.endswith("convolution") and place < 2:
        return False
    is_pointwise = isinstance(OPS.get(op), Pointwise)
    return (is_pointwise or op in SUMMING) and preview.size < g.size


def _section(title: str, *content: Any) -> Markup:
    return tag("div.xg-section", tag("div.xg-label", title), content)


def _value(name: str, label: str, preview: Preview) -> Markup:
    facts = "  ".join(
        filter(None, [shortened(label, 48), str(preview.shape) if preview.shape else ""])
    )
    return tag(
        "div.xg-array",
        tag("div", tag("b", name), " ", tag("span.xg-dim", facts)),
        preview.html(thumbnail=True),
    )


def _formula(text: str) -> Markup:
    """Typeset lightly, with the gradient in its colour."""
    text = text.replace(".mT", "ᵀ").replace(" ** 2 ", "² ").replace(" * ", " · ")
    parts = re.split(r"(^grad \w+|\bg\b)", re.sub(r" \*\* 2(?![.\d])", "²", text))
    return tag("div.xg-math", [tag("b.xg-g", x) if i % 2 else x for i, x in enumerate(parts)])


class Steps(Page):
    """A stepper in a notebook or a saved page, and a listing when printed."""

    title = "The backward pass"
    _assets = ("viz.css", "viz.js")

    def __init__(
        self, nodes: list[Node], watched: BackwardRecord, names: Mapping[str, Any]
    ) -> None:
        self._diagram = diagram = TapeDiagram(nodes, names, watched)
        ran = [node for node in reversed(nodes) if node.order in watched.passed]
        ran = [node for node in ran if node not in diagram.merged]
        self._steps = [BackwardStep(node, watched, diagram) for node in ran]
        self._sharers: dict[Node, int] = {}
        self._depth = len(nodes) if len(nodes) <= FEW_NODES else None
        for number, step in enumerate(self._steps):
            diagram.items[step.node].step = number
            for parent, preview in zip(step.parents, step.passed, strict=True):
                if parent is not None and preview is not None:
                    self._sharers[parent] = self._sharers.get(parent, 0) + 1
                    for item in diagram.items_of(parent):
                        item.known_at = number

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        return "\n".join(f"{i}. {x.text(self._sharers)}" for i, x in enumerate(self._steps, 1))

    @cached_property
    def _picture(self) -> Picture:
        return Picture(self._diagram.root, self._depth, widest=BESIDE_THE_PANEL)

    def _body(self) -> Any:
        def button(label: str, move: str, off: bool) -> Markup:
            return tag("button", label, type="button", data_move=move, disabled="" if off else None)

        last, slider = len(self) - 1, {"value": 0, "autocomplete": "off"}
        bar = tag(
            "div.xg-bar",
            button("← Previous", "-1", True),
            button("Next →", "1", not last),
            tag("input", type="range", min=0, max=last, aria_label="step", **slider),
            tag("span.xg-count", f"Step 1 of {len(self)}", aria_live="polite"),
        )
        panels = [
            tag("div.xg-panel", step.html(self._sharers), hidden="" if number else None)
            for number, step in enumerate(self._steps)
        ]
        sides = tag("div.xg-map", self._picture.svg()), tag("div.xg-panels", panels)
        return tag("div.xg-stepper", bar, tag("div.xg-sides", sides), tabindex=0, data_at=0)


def steps(loss: Any, /, *, names: Mapping[str, Any] | None = None) -> Steps:
    """Step backward from a loss that was computed inside `record()`, one op at a time.

    Each step shows the rule's formula, the gradient that came in, and those that went out.

    >>> import xpgrad as xg
    >>> x = xg.tensor(3.0, requires_grad=True)
    >>> with xg.viz.record():
    ...     loss = xg.log(x**2)
    >>> xg.viz.steps(loss)
    1. log: out = log(a)
      g: 1
      grad a = g / a: 0.111  (from pow)
    2. pow: out = a ** 2
      g: 0.111
      grad a = g * 2 * a: 0.667  (x)
    """
    nodes = history(result_node(loss, "steps", recorded=True), MAX_NODES, "steps")
    return Steps(nodes, backward_pass(nodes, "steps"), callers_names() if names is None else names)
