"""Drawing a diagram as SVG. Graphviz places the boxes from their sizes, and never sees any text."""

import math
import unicodedata
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from xpgrad.viz.array_preview import Preview
from xpgrad.viz.diagram import Item
from xpgrad.viz.markup import Markup, asset, image, packed, shortened, svg, tag
from xpgrad.viz.scenes import CROWDED, Scene, Scenes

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


def labelled(label: str, value: Preview | str) -> list[str]:
    """A value's lines, of equal length so that they line up when centred."""
    rows = [row for row in getattr(value, "text", str(value)).splitlines() if row]
    rows = [(" " * len(label) if number else label) + row for number, row in enumerate(rows)]
    return [row.ljust(max(map(len, rows))) for row in rows]


def _lines(item: Item, outside: bool = False) -> Lines:
    """The text of an item. Its name drops the prefix that the enclosing module's box shows."""
    title = item.title
    if not outside and item.box and item.box.kind == "module":
        title = title.removeprefix(f"{item.box.title}.")
        if item.kind == "leaf":
            title = title.removeprefix(f"{item.box.title.rpartition(' ')[2]}.")
    detail = f"\N{MULTIPLICATION SIGN} {item.number:,}" if item.kind == "loop" else item.detail
    if item.members and title.isdigit():
        title, detail = f"{detail} {title}", ""
    name = shortened(title, LONGEST) + (" ⊕" if item.members and not outside else "")
    detail, shape = shortened(detail, 30), shortened(item.shape, 30)
    if len(name + shape) <= 22:
        lines = [("name", name, shape), ("dim", detail, "")]
    else:
        lines = [("name", name, ""), ("dim", f"{detail} {shape}".strip(), "")]
    if not outside:
        lines += [("value", row, "") for row in labelled("", item.value)]
        lines += [("grad", row, "") for row in labelled("grad ", item.gradient)]
    return [(style, text, rest and f" {rest}") for style, text, rest in lines if text]


def _size(item: Item, lines: Lines) -> tuple[float, float]:
    texts = [text + end for _, text, end in lines]
    texts += [row for x in item.partial_sums for row in labelled("so far ", x)]
    return max(map(text_width, texts)) + 2 * PAD, LINE * len(lines) + PAD + 2


def _caption(box: Item) -> str:
    if box.kind == "loop":
        return f"{shortened(box.title, LONGEST)}  \N{MULTIPLICATION SIGN} {box.number:,}"
    has_kind = box.detail and box.kind == "module"
    return shortened(f"{box.title}: {box.detail}" if has_kind else box.title, LONGEST)


def iteration_title(iteration: Item) -> str:
    return shortened(iteration.title + (iteration.detail and f" ({iteration.detail})"), LONGEST)


def _caption_size(box: Item) -> tuple[float, int]:
    """A loop's caption has a second line, for the iteration."""
    second = [iteration_title(box.members[-1])] if box.kind == "loop" else []
    return max(map(text_width, [_caption(box), *second])), 14 + LINE * len(second)


def _dot(scene: Scene, names: dict[Item, str]) -> str:
    """The scene's structure, without the sizes of its boxes."""

    def statement(item: Item) -> str:
        if item not in scene.opened:
            return f"{names[item]};"
        room = '<table border="0"><tr><td fixedsize="true" width="{:.0f}" height="{}"></td></tr>'
        label = room.format(*_caption_size(item)) + "</table>"
        inside = "".join(map(statement, scene.opened[item]))
        return f"subgraph {names[item]}{{label=<{label}>;margin=10;{inside}}}"

    items = "".join(map(statement, [*scene.members, *scene.outside]))
    arrows = "".join(f"{names[a]}->{names[b]};" for a, b in scene.arrows)
    style = 'node[shape=box,fixedsize=true,label=""];edge[arrowsize=0.7];labeljust=l;'
    return f"{style}nodesep=0.22;ranksep=0.32;{items}{arrows}"


def _names(scene: Scene) -> dict[Item, str]:
    names = {item: f"n{i}" for i, item in enumerate([*scene.shown, *scene.outside])}
    return names | {item: f"cluster{i}" for i, item in enumerate(scene.opened)}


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


def _arrow(points: list[tuple[float, float]]) -> list[Markup]:
    *curve, (x, y) = points
    first, *rest = (f"{a:.1f},{b:.1f}" for a, b in curve)
    angle = math.atan2(y - curve[-1][1], x - curve[-1][0])
    barbs = (
        f"{x - 7 * math.cos(angle + a):.1f},{y - 7 * math.sin(angle + a):.1f}"
        for a in (-0.45, 0.45)
    )
    return [
        tag("path.xg-edge", d=f"M{first}C{' '.join(rest)}"),
        tag("path.xg-tip", d=f"M{x:.1f},{y:.1f}L{' '.join(barbs)}z"),
    ]


class Picture:
    """An SVG of the first scene. The others are packed into it, for the script to swap in."""

    def __init__(self, scenes: Scenes, caption: str = "", widest: int = WIDEST_ROW) -> None:
        self._numbers = {scene.focus: number for number, scene in enumerate(scenes)}
        self._caption, self._widest = caption, widest
        # Scenes of one structure share a layout, so that no box moves between iterations.
        self._sizes: dict[str, Any] = {}
        contents = []
        for scene in scenes:
            lines = {item: _lines(item) for item in scene.shown}
            lines |= {item: _lines(item, outside=True) for item in scene.outside}
            dot, sizes = _dot(scene, _names(scene)), [_size(*pair) for pair in lines.items()]
            self._sizes[dot] = np.maximum(self._sizes.get(dot, 0), sizes)
            contents.append((scene, lines, dot))
        self._scenes = [self._draw(*each) for each in contents]
        self._controls = {self._numbers[x.box]: self._bar(x) for x in scenes if x.focus is x.box}
        self._packed = packed([self._scenes, self._controls]) if len(scenes) > 1 else None

    def svg(self, *extra: Markup, is_static: bool = False) -> Markup:
        width, height, drawn, _ = self._scenes[0]
        scene, data = tag("g.xg-scene", drawn, data_scene=0), None if is_static else self._packed
        return svg(width, height, "computation graph", extra, scene, data_packed=data)

    def html(self, kind: str) -> Markup:
        bar = tag("div.xg-nav", self._controls[0], data_box=0)
        popup = tag("pre.xg-listing", popover="")
        return tag("div.xg-picture", bar, tag(f"div.{kind}", self.svg()), popup)

    def image(self) -> Markup:
        return image(self.svg(asset("viz.css"), is_static=True), "computation graph")

    def _bar(self, scene: Scene) -> Markup:
        """The controls above a scene: the way back, and the choice of each loop's iteration."""
        outer = [self._numbers[x] for x in scene.box.lineage()[:-1] if x in self._numbers]
        parts = [tag("button", "← Back", type="button", data_show=x) for x in outer[-1:]]
        for loop, now in scene.chosen.items():
            options = [
                tag("option", iteration_title(x), value=self._numbers[x], selected=x is now or None)
                for x in loop.members
            ]
            ends = {"max": len(options) - 1, "value": loop.members.index(now)}
            menu = tag("select", options, aria_label=_caption(loop), autocomplete="off")
            slider = tag("input", type="range", aria_label="iteration", autocomplete="off", **ends)
            name = tag("span.xg-dim", shortened(loop.title, 24)) if len(scene.chosen) > 1 else None
            parts.append(tag("div.xg-choice", name, menu, slider))
        return Markup("".join(parts))

    def _draw(self, scene: Scene, lines: dict[Item, Lines], dot: str) -> tuple[Any, ...]:
        names, sizes = _names(scene), enumerate((self._sizes[dot] / 72).tolist())
        dot += "".join(f"n{i}[width={w:.3f},height={h:.3f}];" for i, (w, h) in sizes)
        if len(lines) > CROWDED:  # fewer rounds of Graphviz's search, which could take minutes
            dot += "nslimit=1;mclimit=0.1;"
        layout = _lay_out(dot, "LR")
        if layout.width > self._widest:
            layout = min(layout, _lay_out(dot, "TB"), key=lambda each: each.width)
        parts: list[Any] = []
        clip = "M-99,-99H999999V999999H-99z"  # where arrows show; each caption cuts a hole
        for item in scene.opened:
            x, y, width, height = layout.boxes[names[item]]
            frame = f"rect.xg-frame.xg-around-{item.kind}"
            parts += [
                tag(frame, x=x, y=y, width=width, height=height, rx=10),
                tag(f"text.xg-caption.xg-over-{item.kind}", _caption(item), x=x + 10, y=y + 17),
            ]
            if now := scene.chosen.get(item):
                parts.append(tag("text.xg-dim", iteration_title(now), x=x + 10, y=y + 33))
            width, height = _caption_size(item)
            clip += f"M{x + 7:.0f},{y + 4:.0f}h{width + 6:.0f}v{height + 3}H{x + 7:.0f}z"
        arrows = list(map(_arrow, layout.arrows))
        parts.append(tag("g", arrows, style=f"clip-path:path(evenodd,'{clip}') view-box"))
        for item, rows in lines.items():
            parts.append(self._item(item, rows, layout.boxes[names[item]], scene))
        trail_width, trail = self._breadcrumbs(scene.box)
        top = MARGIN + (TRAIL if trail else 0)
        width, height = max(layout.width, trail_width) + 2 * MARGIN, layout.height + top + MARGIN
        drawn = tag("g", trail, tag("g", parts, transform=f"translate({MARGIN},{top})"))
        return round(width), round(height), drawn, self._numbers[scene.box]

    def _item(self, item: Item, rows: Lines, place: Any, scene: Scene) -> Markup:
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
        is_round = item.kind in ("leaf", "constant", "carried")
        frame = tag("rect", x=x, y=y, width=width, height=height, rx=12 if is_round else 5)
        listings = {"value": item.value, "grad": item.gradient}.items()
        more = [f"{k}:\n{x.listing}" for k, x in listings if isinstance(x, Preview) and x.listing]
        tip = tag("title", "\n".join([item.title, item.tip, *more]).strip())
        if item in scene.outside:
            return tag("g.xg-item.xg-outside", tip, frame, texts)
        target = scene.leads_to.get(item, item)
        options = self._link(target) if target.members else {"data_goto": item.step}
        return tag(f"g.xg-item.xg-{item.kind}", tip, frame, texts, **options, data_sum=item.sum_key)

    def _link(self, box: Item) -> dict[str, Any]:
        return {"data_show": self._numbers[box], "role": "button", "tabindex": 0}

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
