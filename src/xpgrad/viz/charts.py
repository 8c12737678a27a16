"""Line charts in SVG."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from xpgrad.viz.array_preview import spell
from xpgrad.viz.drawing import text_width
from xpgrad.viz.markup import Markup, shortened, tag

COLOURS = ("#1c7ed6", "#e8590c", "#2f9e44", "#ae3ec9", "#c99a06", "#0ca6a6", "#e64980", "#868e96")
LEFT, TOP, PLOT_HEIGHT = 64, 28, 200


class Series(NamedTuple):
    label: str
    xs: Sequence[float]
    ys: Sequence[float]


def ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """A few round numbers that reach from `low` to `high`, or just beyond."""
    if not high - low > 1e-9 * max(abs(low), abs(high), 1e-290):
        room = 1 if whole else abs(low) / 10 or 1
        low, high = low - room, high + room
    unit = 10 ** math.floor(math.log10(high / 5 - low / 5))
    step = next(unit * n for n in (1, 2, 5, 10) if unit * n >= high / 5 - low / 5)
    step = max(step, 1) if whole else step
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def chart(
    title: str,
    series: Sequence[Series],
    marks: Sequence[tuple[float, str]],
    width: float,
    log: bool,
    slanted: bool = False,
) -> list[Any]:
    """Plot the series, with `marks` on the x axis. A value off the scale is drawn as a cross."""

    def height_of(y: float) -> float | None:
        if not math.isfinite(y) or (log and y <= 0):
            return None
        return math.log10(y) if log else max(min(y, 1e300), -1e300)

    heights = [h for line in series for h in map(height_of, line.ys) if h is not None] or [0]
    levels = ticks(min(heights), max(heights), whole=log)
    xs = [x for line in series for x in line.xs] + [x for x, _ in marks]
    first, span = min(xs, default=0), max(xs, default=0) - min(xs, default=0) or 1

    if log:
        words = [f"{10**level:g}" if abs(level) < 4 else f"1e{level:.0f}" for level in levels]
    else:  # a nearly flat curve needs more digits to tell its ticks apart
        digits = math.ceil(math.log10(max(map(abs, levels)) / (levels[1] - levels[0]))) + 1
        words = [f"{level:.{max(digits, 4)}g}" for level in levels]
    left = max(LEFT, *(text_width(word) + 10 for word in words))
    right = max([28, *(text_width(word) / 2 for _, word in marks if not slanted)])

    def across(x: float) -> float:
        return left + 8 + (width - left - 8 - right) * (x - first) / span

    def down(height: float) -> float:
        return TOP + PLOT_HEIGHT * (levels[-1] - height) / (levels[-1] - levels[0])

    parts = [tag("text.xg-name", title, x=LEFT, y=16)]
    for y, word in zip(map(down, levels), words, strict=True):
        parts.append(tag("path.xg-gridline", d=f"M{left:.0f},{y:.1f}H{width - 20:.0f}"))
        parts.append(tag("text.xg-dim", word, x=left - 6, y=y + 4, text_anchor="end"))
    for x, word in marks:
        place = f"translate({across(x):.1f},{TOP + PLOT_HEIGHT + 18})" + " rotate(-90)" * slanted
        anchor, shift = "end" if slanted else "middle", {"x": 8 * slanted, "y": 4 * slanted}
        parts.append(tag("text.xg-dim", word, transform=place, text_anchor=anchor, **shift))
    for number, line in enumerate(series):
        path, dots, pen = [], [], "M"
        for x, y in zip(line.xs, line.ys, strict=True):
            height, tip = height_of(y), tag("title", f"{line.label} {spell(y)}".strip())
            if height is None:
                edge, pen = TOP + (PLOT_HEIGHT if y <= 0 else 0), "M"
                dots.append(
                    tag("path.xg-line", tip, d=f"M{across(x) - 4:.1f},{edge - 4}l8,8m0,-8l-8,8")
                )
                continue
            path.append(f"{pen}{across(x):.1f},{down(height):.1f}")
            pen = "L"
            if len(line.xs) <= 64:
                dots.append(tag("circle", tip, cx=across(x), cy=down(height), r=2.5))
        colour = COLOURS[number % len(COLOURS)]
        parts.append(
            tag("g", tag("path.xg-line", d="".join(path)), dots, stroke=colour, fill=colour)
        )
    return parts


def legend(labels: Sequence[str], top: float, width: float) -> tuple[float, list[Markup]]:
    """The bottom of the legend, and its entries, in as many rows as they need."""
    x, y, parts = float(LEFT), top + 12, []
    for number, label in enumerate(shortened(label, 40) for label in labels):
        if x + text_width(label) + 16 > width and x > LEFT:
            x, y = LEFT, y + 18
        parts.append(tag("circle", cx=x + 5, cy=y - 4, r=5, fill=COLOURS[number % len(COLOURS)]))
        parts.append(tag("text", label, x=x + 16, y=y))
        x += text_width(label) + 36
    return (y + 10 if parts else top), parts
