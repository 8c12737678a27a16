"""`LossCurve`: a plot that grows while a model trains."""

import math
import sys
import time
from typing import Any

import numpy as np

from xpgrad.tensors.tensor import Tensor
from xpgrad.viz.array_preview import spell
from xpgrad.viz.charts import PLOT_HEIGHT, TOP, Series, chart, legend, ticks
from xpgrad.viz.markup import Drawing, Markup, shortened, svg

WIDTH, MAX_POINTS = 640, 600
PAUSE = 0.25  # seconds between two drawings


class LossCurve(Drawing):
    """Add each step's loss. In a notebook the plot shows by itself, and keeps up with the loop.

    >>> curve = LossCurve()
    >>> for step in range(3):
    ...     curve.add(train=1 / (step + 1))
    >>> curve.add(validation=0.4, step=2)
    >>> curve
    <loss curve: train 0.333, validation 0.4>
    """

    def __init__(self, title: str = "Loss", *, log: bool = False) -> None:
        self.title, self._log = str(title), log
        self.history: dict[str, list[tuple[float, float]]] = {}
        self._shown: Any = None
        self._drawn_at, self._is_behind = -math.inf, False

    def add(self, loss: Any = None, /, *, step: float | None = None, **named: Any) -> None:
        """Add a point to the line "loss", or to each named line.

        With no `step`, it follows that line's last point. It keeps numbers, and never a graph.
        """
        values = named if loss is None else {"loss": loss, **named}
        if not values:
            raise TypeError("add() needs a loss, as in add(loss) or add(train=a, validation=b).")
        if step is not None and not math.isfinite(step):
            raise ValueError(f"The step must be a finite number, not {step}.")
        for name, number in {name: _number(name, x) for name, x in values.items()}.items():
            points = self.history.setdefault(name, [])
            following = points[-1][0] + 1 if points else 0
            points.append((following if step is None else float(step), number))
        self._refresh()

    def _refresh(self) -> None:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if not hasattr(shell, "kernel"):
            return
        if not self._is_behind:
            self._is_behind = True
            shell.events.register("post_execute", self._finish)  # type: ignore[union-attr]
        if time.monotonic() - self._drawn_at > PAUSE:
            self._draw()

    def _draw(self) -> None:
        data = {"text/html": self._repr_html_(), "text/plain": repr(self)}
        if self._shown is None:
            self._shown = sys.modules["IPython"].display.display(data, raw=True, display_id=True)
        else:
            self._shown.update(data, raw=True)
        self._drawn_at = time.monotonic()

    def _finish(self) -> None:
        """When the cell ends, draw the last points. A later cell gets a plot of its own."""
        sys.modules["IPython"].get_ipython().events.unregister("post_execute", self._finish)
        self._draw()
        self._shown, self._drawn_at, self._is_behind = None, -math.inf, False

    def _labels(self) -> list[str]:
        return [f"{name} {spell(points[-1][1])}" for name, points in self.history.items()]

    def __repr__(self) -> str:
        return f"<loss curve: {', '.join(self._labels()) or 'empty'}>"

    def _svg(self, *extra: Markup) -> Markup:
        series = [Series(name, *_thinned(points)) for name, points in self.history.items()]
        steps = [x for line in series for x in line.xs] or [0]
        low, high = min(steps), max(steps)
        marks = [(x, f"{x:,.0f}") for x in ticks(low, high, whole=True) if low <= x <= high]
        bottom, key = legend(self._labels(), TOP + PLOT_HEIGHT + 30, WIDTH)
        drawn = chart(f"{shortened(self.title, 60)} by step", series, marks, WIDTH, self._log)
        return svg(WIDTH, bottom, self.title, extra, drawn, key)


def _number(name: str, value: Any) -> float:
    if math.prod(getattr(value, "shape", ())) != 1:
        raise ValueError(f"{name} must be one number, but has shape {value.shape}: take its mean.")
    value = value.detach() if isinstance(value, Tensor) else value
    return float(value.item() if hasattr(value, "item") else value)


def _thinned(points: list[tuple[float, float]]) -> tuple[list[float], list[float]]:
    """The lowest and the highest point of each stretch, so that no spike and no NaN is lost."""
    xs, ys = np.array(points).T
    length = math.ceil(2 * len(ys) / MAX_POINTS)
    kept = {0, len(ys) - 1}
    for start in range(0, len(ys), length):
        stretch = ys[start : start + length]
        kept |= {start + int(stretch.argmin()), start + int(stretch.argmax())}
    return xs[sorted(kept)].tolist(), ys[sorted(kept)].tolist()
