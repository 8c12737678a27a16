"""Drawing a diagram as SVG. Graphviz places the boxes from their sizes, and never sees any text."""

import math
import unicodedata
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from xpgrad.viz.collapsing import Scene, prepare, scenes
from xpgrad.viz.diagram import Item
from xpgrad.viz.markup import Markup, shortened, svg, tag

LETTER, LINE, PAD = 7.3, 16, 9  # pixels, for a monospace font of 12
MARGIN, TRAIL, LONGEST = 8, 30, 36
WIDEST_ROW = 1050  # a picture that would be wider runs downwards

Lines = list[tuple[str, str, str]]  # each line's style, its text, and a fainter end


class Layout(NamedTuple):
    width: float
    height: float
    boxes: dict[str, tuple[float, ...]]  # left, top, width and height, by the name in the DOT text
    arrows: list[list[tuple[float, float]]]  # the points of a spline, and then the arrow's tip


def text_width(text: str) -> float:
    return LETTER * sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)


def _lines(item: Item, outside: bool = False) -> Lines:
    """The text of an item. Its name drops the prefix that the enclosing module's box shows."""
    title = item.title
    if not outside and item.box and item.box.kind == "module":
        title = title.removeprefix(f"{item.box.title}.")
        if item.kind == "leaf":
            title = title.removeprefix(f"{item.box.title.rpartition(' ')[2]}.")
    detail = item.detail
    if item.members and title.isdigit():
        title, detail = f"{detail} {title}", ""
    name = shortened(title, LONGEST) + (" ⊕" if item.members and not outside else "")
    detail, shape = shortened(detail, 30), shortened(item.shape, 30)
    if len(name + shape) <= 22:
        lines = [("name", name, shape), ("dim", detail, "")]
    else:
        lines = [("name", name, ""), ("dim", f"{detail} {shape}".strip(), "")]
    if not outside:
        lines += [
            ("value", item.value, ""),
            ("grad", item.gradient and f"grad {item.gradient}", ""),
        ]
    return [(style, text, rest and f" {rest}") for style, text, rest in lines if text]


def _caption(box: Item) -> str:
    has_kind = box.detail and box.kind == "module"
    return shortened(f"{box.title}: {box.detail}" if has_kind else box.title, LONGEST)


def _dot(scene: Scene, lines: dict[Item, Lines], names: dict[Item, str]) -> str:
    def statement(item: Item) -> str:
        if item in lines:
            width = max(text_width(text + end) for _, text, end in lines[item]) + 2 * PAD
            height = LINE * len(lines[item]) + PAD + 2
            return f"{names[item]}[width={width / 72:.3f},height={height / 72:.3f}];"
        room = (
            f'<table border="0"><tr><td fixedsize="true" width="{text_width(_caption(item)):.0f}"'
        )
        room += ' height="14"></td></tr></table>'
        inside = "".join(map(statement, item.members))
        return f"subgraph {names[item]}{{label=<{room}>;margin=10;{inside}}}"

    items = "".join(map(statement, [*scene.box.members, *scene.outside]))
    arrows = "".join(f"{names[a]}->{names[b]};" for a, b in scene.arrows)
    style = 'node[shape=box,fixedsize=true,label=""];edge[arrowsize=0.7];labeljust=l;'
    return f"{style}nodesep=0.22;ranksep=0.32;{items}{arrows}"


@lru_cache(maxsize=64)  # a model's repeated blocks have the same layout
def _lay_out(dot: str, direction: str) -> Layout:
    try:
        import pygraphviz
    except ImportError as error:
        message = "xg.viz draws graphs with PyGraphviz: pip install 'pygraphviz>=2'"
        raise ImportError(message) from error
    graph = pygraphviz.AGraph(string=f"digraph{{rankdir={direction};{dot}}}")
    graph.layout("dot")

    def numbers(text: str) -> list[float]:
        return [float(number) for number in text.removeprefix("e,").split(",")]

    *_, width, height = numbers(graph.graph_attr["bb"])
    boxes: dict[str, tuple[float, ...]] = {}
    clusters = graph.subgraphs()
    for node in graph.nodes():
        x, y = numbers(node.attr["pos"])
        w, h = (72 * float(node.attr[k]) for k in ("width", "height"))
        boxes[str(node)] = (x - w / 2, height - y - h / 2, w, h)
    for cluster in clusters:
        left, bottom, right, top = numbers(cluster.graph_attr["bb"])
        boxes[cluster.name] = (left, height - top, right - left, top - bottom)
        clusters += cluster.subgraphs()
    arrows = []
    for edge in graph.edges():
        tip, *points = [(x, height - y) for x, y in map(numbers, edge.attr["pos"].split())]
        arrows.append([*points, tip])
    return Layout(width, height, boxes, arrows)


def _arrow(points: list[tuple[float, float]], captions: list[tuple[float, ...]]) -> list[Markup]:
    *curve, (x, y) = points
    first, *rest = (f"{a:.1f},{b:.1f}" for a, b in curve)
    angle = math.atan2(y - curve[-1][1], x - curve[-1][0])
    barbs = (
        f"{x - 7 * math.cos(angle + a):.1f},{y - 7 * math.sin(angle + a):.1f}"
        for a in (-0.45, 0.45)
    )
    line = _behind(curve, captions) or f"M{first}C{' '.join(rest)}"
    return [
        tag("path.xg-edge", d=line),
        tag("path.xg-tip", d=f"M{x:.1f},{y:.1f}L{' '.join(barbs)}z"),
    ]


def _behind(curve: list[tuple[float, float]], captions: list[tuple[float, ...]]) -> str:
    """If the spline crosses a caption, a path of short lines with a gap there. Otherwise ""."""
    t = np.linspace(0, 1, 40)[:, None]
    weights = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    points = np.vstack([weights @ curve[i : i + 4] for i in range(0, len(curve) - 1, 3)])
    hidden = np.zeros(len(points), bool)
    for caption in captions:
        hidden |= ((caption[:2] < points) & (points < caption[2:])).all(axis=1)
    if not hidden.any():
        return ""
    pens = np.where([True, *hidden[:-1]], "M", "L")
    return "".join(
        f"{pen}{x:.1f},{y:.1f}" for pen, (x, y) in zip(pens[~hidden], points[~hidden], strict=True)
    )


class Picture:
    """All scenes in one SVG. The script shows one at a time; without it, the first shows."""

    def __init__(
        self, root: Item, depth: int | None, caption: str = "", widest: int = WIDEST_ROW
    ) -> None:
        prepare(root)
        found = scenes(root, depth)
        self._numbers = {scene.box: number for number, scene in enumerate(found)}
        self._caption, self._widest = caption, widest
        self._scenes = [self._draw(scene) for scene in found]

    def svg(self, *extra: Markup) -> Markup:
        width, height, _ = self._scenes[0]
        return svg(width, height, "computation graph", extra, [x for *_, x in self._scenes])

    def _draw(self, scene: Scene) -> tuple[float, float, Markup]:
        lines = {item: _lines(item) for item in scene.shown}
        lines |= {item: _lines(item, outside=True) for item in scene.outside}
        names = {item: f"n{number}" for number, item in enumerate(lines)}
        names |= {item: f"cluster{number}" for number, item in enumerate(scene.opened)}
        dot = _dot(scene, lines, names)
        layout = _lay_out(dot, "LR")
        if layout.width > self._widest:
            layout = min(layout, _lay_out(dot, "TB"), key=lambda each: each.width)
        parts: list[Any] = []
        captions: list[tuple[float, ...]] = []
        for item in scene.opened:
            x, y, width, height = layout.boxes[names[item]]
            frame = tag(
                f"rect.xg-frame.xg-around-{item.kind}", x=x, y=y, width=width, height=height, rx=10
            )
            parts += [
                frame,
                tag(f"text.xg-caption.xg-over-{item.kind}", _caption(item), x=x + 10, y=y + 17),
            ]
            captions.append((x + 7, y + 4, x + 13 + text_width(_caption(item)), y + 21))
        parts += [_arrow(points, captions) for points in layout.arrows]
        for item, rows in lines.items():
            parts.append(self._item(item, rows, layout.boxes[names[item]], item in scene.outside))
        trail_width, trail = self._breadcrumbs(scene.box)
        top = MARGIN + (TRAIL if trail else 0)
        width, height = max(layout.width, trail_width) + 2 * MARGIN, layout.height + top + MARGIN
        number = self._numbers[scene.box]
        drawn = tag(
            "g.xg-scene",
            trail,
            tag("g", parts, transform=f"translate({MARGIN},{top})"),
            data_scene=number,
            data_size=f"{width:.0f} {height:.0f}",
            display="none" if number else None,
        )
        return width, height, drawn

    def _item(self, item: Item, rows: Lines, place: Any, outside: bool) -> Markup:
        x, y, width, height = place
        texts = [
            tag(
                f"text.xg-{style}",
                text,
                tag("tspan.xg-dim", end) if end else None,
                x=x + width / 2,
                y=y + LINE * (row + 1) + 1,
                data_known=item.known_at if style == "grad" else None,
            )
            for row, (style, text, end) in enumerate(rows)
        ]
        is_round = item.kind in ("leaf", "constant")
        frame = tag("rect", x=x, y=y, width=width, height=height, rx=12 if is_round else 5)
        tip = tag("title", f"{item.title}\n{item.tip}".strip())
        if outside:
            return tag("g.xg-item.xg-outside", tip, frame, texts)
        options = self._link(item) if item.members else {"data_step": item.step}
        return tag(f"g.xg-item.xg-{item.kind}", tip, frame, texts, **options)

    def _link(self, box: Item) -> dict[str, Any]:
        return {"data_open": self._numbers[box], "role": "button", "tabindex": 0}

    def _breadcrumbs(self, box: Item) -> tuple[float, list[Markup]]:
        """The breadcrumb links above an opened box, or the caption above the whole graph."""
        if box.box is None:
            caption = tag("text.xg-dim", self._caption, x=MARGIN, y=20)
            return text_width(self._caption), [caption] if self._caption else []
        x, parts = float(MARGIN), []
        for each in [item for item in box.lineage() if item in self._numbers]:
            word = shortened(each.title, 24) if each.box else "← graph"
            if each is box:
                parts.append(tag("text.xg-name", word, x=x, y=20))
            else:
                parts.append(tag("text.xg-link", word, x=x, y=20, **self._link(each)))
                parts.append(tag("text.xg-dim", "/", x=x + text_width(word) + LETTER, y=20))
            x += text_width(word) + 3 * LETTER
        return x - 3 * LETTER, parts
