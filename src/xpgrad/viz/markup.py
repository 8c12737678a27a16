"""Building HTML and SVG: elements with escaped text, the style sheet, tables and saving."""

import base64
import gzip
import json
import os
import re
from collections.abc import Sequence
from functools import cache
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

from xpgrad.formats.atomic import replacing

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Markup(str):
    """HTML or SVG. Any other string is text, and is escaped on its way in."""


def _as_markup(item: Any) -> str:
    if isinstance(item, Markup):
        return item
    if isinstance(item, list | tuple):
        return "".join(map(_as_markup, item))
    if isinstance(item, float):
        return f"{item:.1f}".removesuffix(".0")
    return "" if item is None else escape(_NOT_IN_XML.sub("\ufffd", str(item)))


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """An element. `name` may end in classes, as in "div.card", and `data_x` becomes `data-x`."""
    name, *classes = name.split(".")
    listed = {"class": " ".join(filter(None, classes)) or None, **attributes}
    written = [
        f' {key.replace("_", "-")}="{_as_markup(value)}"'
        for key, value in listed.items()
        if value is not None
    ]
    end = "" if name in ("img", "input") else f"{_as_markup(children)}</{name}>"
    return Markup(f"<{name}{''.join(written)}>{end}")


@cache
def asset(name: str) -> Markup:
    """The style sheet or the script, as an element. Neither contains < or &, for XML's sake."""
    source = files("xpgrad.viz").joinpath(name).read_text("utf-8")
    source = re.sub(r"/\*.*?\*/", "", source, flags=re.S)
    return tag("style" if name.endswith(".css") else "script", Markup(" ".join(source.split())))


def packed(data: Any) -> str:
    """Data for the script. A loop's iterations differ only in numbers, so they compress well."""
    return base64.b64encode(gzip.compress(json.dumps(data).encode(), 6, mtime=0)).decode()


def image(drawing: Markup, label: str) -> Markup:
    source = f"data:image/svg+xml;base64,{base64.b64encode(drawing.encode()).decode()}"
    return tag("img", src=source, alt=label, style="max-width:100%")


def svg(width: float, height: float, label: str, *children: Any, **attributes: Any) -> Markup:
    box = f"0 0 {width:.0f} {height:.0f}"
    size = {"viewBox": box, "width": round(width), "height": round(height), "aria_label": label}
    size["style"] = f"min-width:{0.7 * width:.0f}px"  # below this width, text is illegible
    attributes |= {"xmlns": "http://www.w3.org/2000/svg", "role": "group"}
    return tag("svg.xg", *children, **size, **attributes)


def write(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, "utf-8")


class Page:
    """Something that shows in a notebook, and saves as one file that needs nothing else."""

    title = "xpgrad"
    _assets: Sequence[str] = ("viz.css",)

    def _body(self) -> Any:
        raise NotImplementedError

    def _static(self) -> Any:
        """What shows in a notebook that is not trusted: Jupyter removes styles, scripts and SVG."""
        return tag("pre", repr(self))

    def _html(self, *content: Any) -> Markup:
        # The last two classes keep MathJax from reading dollar signs in names.
        return tag("div.xg.tex2jax_ignore.mathjax_ignore", list(map(asset, self._assets)), content)

    def _repr_html_(self) -> str:
        """The style sheet, if it is still there, swaps which of the two parts is hidden."""
        live = tag("div.xg-live", self._body(), hidden="hidden")  # Jupyter drops hidden=""
        return str(self._html(live, tag("div.xg-static", self._static())))

    def _files(self) -> dict[str, Any]:
        return {".html": self._document}

    def _document(self) -> str:
        viewport = '<meta name="viewport" content="width=device-width, initial-scale=1">'
        head = tag("head", Markup(f'<meta charset="utf-8">{viewport}'), tag("title", self.title))
        body = tag("body", self._html(self._body()))
        return f"<!doctype html>{tag('html.xg-page', head, body, lang='en')}\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file. Its suffix chooses the format: .html, or for a drawing also .svg."""
        formats, suffix = self._files(), Path(path).suffix.lower()
        if suffix not in formats:
            raise ValueError(f"This saves as {' or '.join(formats)}, not as {Path(path).name!r}.")
        write(path, formats[suffix]())


class Drawing(Page):
    """A page that is one SVG image."""

    def _svg(self, *extra: Markup) -> Markup:
        raise NotImplementedError

    def _body(self) -> Any:
        return tag("div.xg-scroll", self._svg())

    def _static(self) -> Any:
        return image(self._svg(asset("viz.css")), self.title)

    def _repr_svg_(self) -> str:
        return str(self._svg(*map(asset, self._assets)))

    def _files(self) -> dict[str, Any]:
        return {".html": self._document, ".svg": lambda: f"{self._repr_svg_()}\n"}


class Table(Page):
    """Rows of text: HTML in a notebook, aligned in a terminal. `bars` shade the first cells."""

    def __init__(
        self,
        title: str,
        header: list[str],
        cells: list[list[str]],
        total: list[str],
        bars: Sequence[float],
        notes: Sequence[str] = (),
    ) -> None:
        self.title, self._header, self._cells, self._total = title, header, cells, total
        self._bars, self._notes = bars, notes

    def __repr__(self) -> str:
        rows = [self._header, *self._cells, self._total]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        head, *body, total = (
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        )
        rule = "-" * (sum(widths) + 2 * len(widths) - 2)
        return "\n".join([head, rule, *body, rule, total, *self._notes])

    def _body(self) -> Any:
        def row(cells: list[str], kind: str = "td", bar: float = 0) -> Markup:
            first = tag(kind, cells[0], style=f"background-size:{bar:.0%} 70%")
            return tag("tr", first, [tag(kind, cell) for cell in cells[1:]])

        body = [row(cells, bar=bar) for cells, bar in zip(self._cells, self._bars, strict=True)]
        parts = tag("thead", row(self._header, "th")), tag("tbody", body)
        table = tag("table.xg-table", parts, tag("tfoot", row(self._total)))
        return [tag("div.xg-scroll", table), [tag("div.xg-dim", note) for note in self._notes]]


def in_bytes(count: float) -> str:
    return in_units(count, "B", "kB", "MB", "GB", "TB")


def in_units(count: float, *units: str) -> str:
    """Three digits, in the largest of these units, each a thousand times the last, that fits."""
    power = 0
    while count >= 999.5 and power + 1 < len(units):
        count, power = count / 1000, power + 1
    return f"{count:.3g} {units[power]}".rstrip()


def shortened(text: str, length: int) -> str:
    """The text on one line, with its middle left out if it is too long."""
    text = " ".join(text.splitlines())
    half = (length - 1) // 2
    return text if len(text) <= length else f"{text[:half]}…{text[-half:]}"
