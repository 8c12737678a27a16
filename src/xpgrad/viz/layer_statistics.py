"""`layers`: the size of the activations and of their gradients, layer by layer."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from xpgrad.viz.array_preview import spell
from xpgrad.viz.charts import PLOT_HEIGHT, TOP, Series, chart, legend
from xpgrad.viz.drawing import text_width
from xpgrad.viz.formulas import op_title
from xpgrad.viz.markup import Drawing, Markup, shortened, svg, tag
from xpgrad.viz.recording import backward_pass, history, record_of, result_node
from xpgrad.viz.scopes import Enclosure

PANEL, MAX_LABELS = 440, 24


class LayerRecord(NamedTuple):
    """The root mean squares of a layer's output, and of the gradient by that output."""

    name: str
    activation: float
    gradient: float


def _measure(loss: Any) -> list[LayerRecord]:
    nodes = history(result_node(loss, "layers", recorded=True), "layers")
    gradients = backward_pass(nodes, "layers").gradients
    records = {node.order: (node, kept) for node in nodes if (kept := record_of(node))}
    innermost: dict[Enclosure, None] = {}
    for _, kept in records.values():
        scope = kept.scope and kept.scope.module()
        if scope and not scope.has_modules and scope.order in records:
            innermost[scope] = None
    places = [(f"{x.name} {x.detail}".strip(), x.order) for x in innermost] or [
        (op_title(node.op, node.params, len(kept.args)), order)
        for order, (node, kept) in records.items()
    ]
    return [
        LayerRecord(name, records[at][1].out.rms, gradients[at].rms if at in gradients else 0.0)
        for name, at in places
        if at is not None
    ]


class Layers(Drawing):
    title = "Activations and gradients"

    def __init__(self, runs: dict[str, list[LayerRecord]]) -> None:
        self._runs = runs

    @property
    def rows(self) -> list[LayerRecord]:
        """The name, activation and gradient of each layer, one loss after another."""
        return [layer for run in self._runs.values() for layer in run]

    def __repr__(self) -> str:
        return "\n".join(
            f"{label} {name}: activation {spell(activation)}, gradient {spell(gradient)}".strip()
            for label, run in self._runs.items()
            for name, activation, gradient in run
        )

    def _svg(self, *extra: Markup) -> Markup:
        listed = [[layer.name for layer in run] for run in self._runs.values()]
        count, are_alike = max(map(len, listed)), all(names == listed[0] for names in listed)
        words = listed[0] if are_alike else [f"layer {n + 1}" for n in range(count)]
        marks = [
            (n, shortened(words[n], 28)) for n in range(0, count, math.ceil(count / MAX_LABELS))
        ]
        panels = []
        for column, title in enumerate(("Activations", "Gradients"), 1):
            series = [
                Series(label, range(len(run)), [layer[column] for layer in run])  # type: ignore
                for label, run in self._runs.items()
            ]
            drawn = chart(f"{title} (root mean square)", series, marks, PANEL, True, slanted=True)
            panels.append(tag("g", drawn, transform=f"translate({(column - 1) * PANEL},0)"))
        top = TOP + PLOT_HEIGHT + 20 + max(text_width(word) for _, word in marks)
        bottom, key = legend(list(self._runs) if any(self._runs) else [], top, 2 * PANEL)
        return svg(2 * PANEL, bottom, self.title, extra, panels, key)


def layers(loss: Any, /) -> Layers:
    """Plot each layer's activations and gradients, on a scale that shows them vanish or explode.

    `loss` was computed inside `record()`. A dict of losses compares them, under its keys.
    """
    losses = loss if isinstance(loss, Mapping) else {"": loss}
    if not losses:
        raise ValueError("layers needs at least one loss.")
    return Layers({str(label): _measure(each) for label, each in losses.items()})
