"""`steps`: the backward pass, one rule at a time."""

import linecache
import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from xpgrad.autodiff.reverse import Node
from xpgrad.core.op import OPS
from xpgrad.ops.pointwise import Pointwise
from xpgrad.transforms.common import Argnums
from xpgrad.viz.array_preview import MAX_SHOWN, Preview
from xpgrad.viz.diagram import Item, TapeDiagram, shape_text
from xpgrad.viz.drawing import Picture, iteration_title, labelled
from xpgrad.viz.formulas import formulas, op_title
from xpgrad.viz.graph_picture import callers_names, nodes_of
from xpgrad.viz.markup import Markup, Page, packed, shortened, tag
from xpgrad.viz.recording import BackwardRecord, Constant, backward_pass, parents_of, record_of
from xpgrad.viz.scenes import Scenes, own_items

MAX_PRINTED = 60  # steps, above which the listing has one iteration of each loop
MAX_ARGUMENTS = 8  # the most arguments that the stepper shows for one op
FEW_NODES = 12  # with no more than these, every box starts open
BESIDE_THE_PANEL = 480  # pixels
SUMMING = (  # ops that broadcast an argument, whose gradient is therefore a sum
    "affine", "batch_norm", "broadcast", "convolution", "layer_norm", "rms_norm",
    "transposed_convolution",
)  # fmt: skip


class Term(NamedTuple):
    """One of the terms of a gradient. A small gradient has the sums before and after this term."""

    number: int
    total: int
    before: Preview | None
    after: Preview | None


class BackwardStep:
    """One rule: the gradient that came in, and for each argument what went out."""

    def __init__(
        self, node: Node, watched: BackwardRecord, diagram: TapeDiagram, terms: dict[int, Term]
    ) -> None:
        self._terms = terms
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
        return [(place, name, text, x) for place, (name, text, x) in enumerate(rows) if text and x]

    def _remarks(self, place: int, name: str, preview: Preview) -> list[str]:
        remarks = []
        if _is_summed(self.node.op.name, place, preview, self.gradient, self.kept):
            remarks.append(f"summed to the shape of {name}")
        if term := self._terms.get(place):
            remarks.append(f"term {term.number} of {term.total} of its gradient")
        return remarks

    def _sum(self, place: int, preview: Preview) -> list[Preview]:
        """The sum of the earlier terms, this term, and the new sum, if there are such to show."""
        term = self._terms.get(place)
        return [term.before, preview, term.after] if term and term.before and term.after else []

    def text(self) -> str:
        lines = [f"{self.title}: out = {self.formulas.forward}", f"  g: {self.gradient.brief}"]
        lines += [f"  {line}" for line in self.formulas.where]
        for place, name, text, preview in self.rules():
            words = [self._label(place), *self._remarks(place, name, preview)]
            remarks = "; ".join(filter(None, words))
            if parts := self._sum(place, preview):
                remarks += ": {} + {} = {}".format(*(x.brief for x in parts))
            remark = remarks and f"  ({remarks})"
            lines.append(f"  grad {name} = {text}: {preview.brief}{remark}")
        return "\n".join(lines)

    def _rule(self, place: int, name: str, text: str, preview: Preview) -> Markup:
        parts = [x.html(thumbnail=True) for x in self._sum(place, preview)]
        return tag(
            "div.xg-rule",
            _formula(f"grad {name} = {text}"),
            _value("", self._label(place).replace("from ", "to ", 1), preview),
            [tag("div.xg-dim", x) for x in self._remarks(place, name, preview)],
            parts and tag("div.xg-sum", parts[0], "+", parts[1], "=", parts[2]),
        )

    def html(self) -> list[Any]:
        scope = self.kept and self.kept.scope and self.kept.scope.module()
        around = self._diagram.items[self.node].lineage()
        chips = [iteration_title(x) for x in around if x.kind == "iteration"]
        chips += [f"in {x.title}" for x in around if x.kind == "call"]
        chips += [f"{scope.name} {scope.detail}".strip()] if scope else []
        inside = [tag("span.xg-chip", x) for x in chips]
        source = self.kept and linecache.getline(*self.node.note.line).strip()
        previews = self.kept.values if self.kept else []
        named = zip(range(MAX_ARGUMENTS), self.formulas.names, previews, strict=False)
        read = [_value(name, self._label(i), x) for i, name, x in named if isinstance(x, Preview)]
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
        out = [self._rule(*rule) for rule in rules[:MAX_ARGUMENTS]]
        more = len(rules) > MAX_ARGUMENTS and tag("div.xg-dim", f"and {len(rules) - len(out)} more")
        result = self.kept and _value("out", self._diagram.label(self.node), self.kept.out)
        return [
            tag("div.xg-head", tag("b.xg-big", self.title), inside),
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
        has_vector = op == "matmul" and any(len(x.shape) == 1 for x in kept.values)
        return not has_vector and preview.shape[:-2] != g.shape[:-2]
    if op == "attention":
        return preview.shape != (*g.shape[:-1], kept.values[1].shape[-2])
    if op.endswith("convolution") and place < 2:
        return False
    is_pointwise = isinstance(OPS.get(op), Pointwise)
    return (is_pointwise or op in SUMMING) and preview.size < g.size


def _section(title: str, *content: Any) -> Markup:
    return tag("div.xg-section", tag("div.xg-label", title), content, data_title=title)


def _value(name: str, label: str, preview: Preview) -> Markup:
    facts = f"{shortened(label, 48)}  {shape_text(preview)}".strip()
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


def _terms(ran: list[Node], watched: BackwardRecord) -> list[dict[int, Term]]:
    """For each step, by argument, the terms that it adds to gradients that have several."""
    totals = Counter(parent for node in ran for _, parent in _receivers(node, watched))
    latest: dict[Node, Term] = {}
    found: list[dict[int, Term]] = [{} for _ in ran]
    for node, terms in zip(ran, found, strict=True):
        for place, parent in _receivers(node, watched):
            if totals[parent] > 1:
                last, after = latest.get(parent, Term(0, 0, None, None)), None
                if parent.dtype is not None and math.prod(parent.shape) <= MAX_SHOWN:
                    term: Any = watched.passed_by(node)[place]
                    after = Preview(term.numbers + last.after.numbers) if last.after else term
                terms[place] = Term(last.number + 1, totals[parent], last.after, after)
                latest[parent] = terms[place]
    return found


def _receivers(node: Node, watched: BackwardRecord) -> list[tuple[int, Node]]:
    pairs = enumerate(zip(parents_of(node), watched.passed[node.order], strict=False))
    return [(place, parent) for place, (parent, x) in pairs if parent and x is not None]


class Steps(Page):
    """A stepper in a notebook or a saved page, and a listing when printed."""

    title = "The backward pass"
    _assets = ("viz.css", "viz.js")

    def __init__(self, nodes: list[Node], names: Mapping[str, Any], iteration: int | None) -> None:
        watched = backward_pass(nodes, "steps")
        diagram = TapeDiagram(nodes, names, watched)
        ran = [x for x in reversed(nodes) if x.order in watched.passed and x not in diagram.merged]
        for number, node in enumerate(ran):
            diagram.items[node].step = number
            for _, parent in _receivers(node, watched):
                for item in diagram.items_of(parent):
                    item.known_at = number
        depth = len(nodes) if len(nodes) <= FEW_NODES else None
        self._scenes = Scenes(diagram.root, depth, -1 if iteration is None else iteration)
        homes = {x: number for number, each in enumerate(self._scenes) for x in own_items(each)}
        self._count, self._diagram, self._iteration = len(ran), diagram, iteration
        self._steps: list[BackwardStep] = []  # without those of iterations that are not offered
        self._places: list[dict[str, Any]] = []
        sums: dict[int, Preview] = {}  # of the gradients of the first few leaves, so far
        for number, (node, terms) in enumerate(zip(ran, _terms(ran, watched), strict=True)):
            for place, term in terms.items():
                leaf = parents_of(node)[place]
                if term.after and not leaf.op and (len(sums) < MAX_ARGUMENTS or leaf.order in sums):
                    sums[leaf.order] = term.after
                    for item in diagram.items_of(leaf):
                        item.sum_key = leaf.order
                        item.partial_sums.append(term.after)
            if (scene := homes.get(diagram.items[node])) is not None:
                self._steps.append(BackwardStep(node, watched, diagram, terms))
                rows = {key: labelled("so far ", x) for key, x in sums.items()}
                self._places.append({"number": number, "scene": scene, "sums": rows})

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        lines: list[str] = []
        last: list[Item] = []
        shown = {x for it in self._scenes if it.focus is it.box for x in it.chosen.values()}
        for step, place in zip(self._steps, self._places, strict=True):
            around = [x for x in self._diagram.items[step.node].lineage() if x.kind == "iteration"]
            if len(self) <= MAX_PRINTED or shown.issuperset(around):
                if around != last:
                    where = [f"{x.box.title}, {x.title} of {x.box.number}" for x in around if x.box]
                    lines.append(f"-- {'; '.join(where) or 'before the loop'} --")
                lines.append(f"{place['number'] + 1}. {step.text()}")
                last = around
        if len(self) > MAX_PRINTED:  # the steps that complete the inputs' gradients may be left out
            lines.append(f"-- after all {len(self):,} steps --")
            for x in self._diagram.items.values():
                if x.kind == "leaf" and isinstance(x.gradient, Preview):
                    lines.append(f"grad {x.title}: {x.gradient.brief}")
        return "\n".join(lines)

    @cached_property
    def _picture(self) -> Picture:
        return Picture(self._scenes, widest=BESIDE_THE_PANEL)

    def _static(self) -> Any:
        summary = tag("summary", "The backward pass, step by step")
        return [self._picture.image(), tag("details", summary, super()._static())]

    def _body(self) -> Any:
        panels = [tag("div.xg-panel", step.html()) for step in self._steps]
        slider = {"max": len(panels) - 1, "value": 0, "autocomplete": "off"}
        bar = tag(
            "div.xg-bar",
            tag("button", "← Previous", type="button", data_by=-1),
            tag("button", "Next →", type="button", data_by=1),
            tag("input", type="range", aria_label="step", **slider),
            tag("span.xg-count", f"Step 1 of {len(self)}", aria_live="polite"),
        )
        data = [place | {"panel": panel} for place, panel in zip(self._places, panels, strict=True)]
        sides = tag("div.xg-sides", self._picture.html("xg-map"), tag("div.xg-panels", panels[:1]))
        iterations = [self._scenes[place["scene"]].focus.number for place in self._places]
        at = iterations.index(self._iteration) if self._iteration in iterations else 0
        return tag("div.xg-stepper", bar, sides, tabindex=0, data_at=at, data_packed=packed(data))


def steps(
    subject: Any,
    /,
    *args: Any,
    argnums: Argnums | None = None,
    iteration: int | None = None,
    names: Mapping[str, Any] | None = None,
) -> Steps:
    """Step backward from a call `subject(*args)`, or a loss that was computed inside `record()`.

    Each step shows one rule's formula, the gradient that came in, and those that went out. The
    options are those of `graph`.

    >>> import numpy as np
    >>> steps(lambda x: np.log(x**2), 3.0)
    1. log: out = log(a)
      g: 1
      grad a = g / a: 0.111  (from pow)
    2. pow: out = a ** 2
      g: 0.111
      grad a = g * 2 * a: 0.667  (x)
    """
    nodes = nodes_of(subject, args, argnums, "steps")
    return Steps(nodes, callers_names() if names is None else names, iteration)
