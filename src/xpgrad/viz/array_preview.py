"""A preview of an array: a few of its numbers, their statistics, and a small heat map."""

import base64
import math
import struct
import zlib
from functools import cached_property
from typing import Any

import numpy as np

from xpgrad.core.adapters import owner_of
from xpgrad.core.boxes import Value, innermost
from xpgrad.core.dtypes import dtype_of, is_inexact
from xpgrad.viz.markup import Markup, tag

MAX_READ = 2**18  # elements, above which the statistics come from a sample
MAX_CELLS, THUMBNAIL_CELLS = 80, 24  # along each side of a heat map
MAX_SHOWN, MAX_LISTED = 20, 256  # the numbers in a box of a graph, and on hover or tap
WARM, COOL, BROKEN = (232, 89, 12), (28, 126, 214), (214, 51, 214)


class Preview:
    """An array as pictures show it. With `now`, it is read at once, as a write may change it."""

    def __init__(self, value: Value, now: bool = False) -> None:
        self._array = innermost(value)
        self.shape, self.dtype = tuple(self._array.shape), dtype_of(self._array)
        self.size = math.prod(self.shape)
        if now and self.size <= MAX_LISTED:
            self._array = self.numbers
        elif now:
            _ = self.plane, self.brief, self.statistics, self.rms, self.non_finite, self.listing
            del self._array, self.numbers

    def _fetch(self, key: tuple[Any, ...]) -> np.ndarray:
        part = self._array[(*key, ...)]
        numbers = owner_of(part).to_host(part)
        return numbers.astype(
            np.result_type(numbers, float) if is_inexact(self.dtype) else numbers.dtype
        )

    @cached_property
    def numbers(self) -> np.ndarray:
        """All the elements, or those on an even grid."""
        counts = list(self.shape)
        while math.prod(counts) > MAX_READ:
            longest = counts.index(max(counts))
            counts[longest] = (counts[longest] + 1) // 2
        return self._fetch(tuple(map(_every, self.shape, counts)))

    @cached_property
    def non_finite(self) -> dict[str, int]:
        """Counts over the whole array, since a sample could miss a lone NaN."""
        if not self.size or not is_inexact(self.dtype):
            return {}
        x, xp = self._array, owner_of(self._array).xp
        strides = getattr(x, "strides", ())  # a broadcast axis is read once, however long it is
        x = x[(*(slice(None if stride else 1) for stride in strides), ...)]
        counts = {"NaN": xp.count_nonzero(xp.isnan(x)), "infinite": xp.count_nonzero(xp.isinf(x))}
        return {k: int(n) * (self.size // math.prod(x.shape)) for k, n in counts.items() if n}

    @cached_property
    def plane(self) -> np.ndarray:
        """The first matrix of a stack, thinned to fit a heat map."""
        if not self.size:
            return np.empty((0, 0))
        leading = max(len(self.shape) - 2, 0)
        key = (0,) * leading + tuple(_every(n, MAX_CELLS) for n in self.shape[leading:])
        return np.atleast_2d(self._fetch(key))

    @property
    def type_text(self) -> str:
        return f"{self.dtype} {self.shape}"

    @cached_property
    def rms(self) -> float:
        """The root mean square, which neither overflows nor underflows on the way."""
        if self.non_finite:
            return math.nan if "NaN" in self.non_finite else math.inf
        sizes = np.abs(_real(self.numbers))
        peak = float(sizes.max(initial=0))
        return peak * float(np.sqrt(np.mean((sizes / peak) ** 2))) if 0 < peak < math.inf else peak

    @cached_property
    def brief(self) -> str:
        """On one line: the numbers if they are few, and else their size."""
        if not self.size:
            return "empty"
        if self.size <= MAX_SHOWN:
            return _nested(self.numbers.tolist())
        if not math.isfinite(self.rms):
            return "has NaN" if math.isnan(self.rms) else "has inf"
        if not is_inexact(self.dtype):
            return f"{spell(self.numbers.min().item())} to {spell(self.numbers.max().item())}"
        return f"rms {spell(self.rms)}"

    @cached_property
    def text(self) -> str:
        """As `brief`, but in rows."""
        if not 0 < self.size <= MAX_SHOWN or (len(self.shape) < 2 and len(self.brief) <= 32):
            return self.brief
        return _aligned(self.numbers, math.ceil(self.size / math.ceil(self.size / 5)))  # even rows

    @cached_property
    def listing(self) -> str:
        """The numbers that `text` has no room for, or the first of them."""
        if self.size <= MAX_LISTED:
            return _aligned(self.numbers, 10) if self.size > MAX_SHOWN else ""
        lengths = [MAX_LISTED] if len(self.shape) == 1 else [16, 16]
        key = (0,) * (len(self.shape) - len(lengths))
        part = ", ".join([*map(str, key), *(f":{n}" for n in lengths)])
        return f"[{part}] is\n{_aligned(self._fetch((*key, *map(slice, lengths))), 10)}"

    @cached_property
    def statistics(self) -> list[str]:
        numbers = _real(self.numbers)
        finite, parts = numbers[np.isfinite(numbers)], []
        if finite.size:
            scale = float(np.abs(finite).max()) or 1.0
            found = {"min": finite.min(), "max": finite.max()}
            found |= {
                "mean": (finite / scale).mean() * scale,
                "std": (finite / scale).std() * scale,
            }
            parts = [f"{name} {spell(float(number))}" for name, number in found.items()]
        parts += [f"{count:,} {name}" for name, count in self.non_finite.items()]
        lines = [", ".join(parts[start : start + 2]) for start in range(0, len(parts), 2)]
        lines += ["of the magnitudes"] if self.dtype.kind == "c" else []
        return lines + [f"in a sample of {numbers.size:,}"] * (numbers.size < self.size)

    def html(self, thumbnail: bool = False) -> Markup:
        """Grids of tinted numbers if they fit, and else a heat map that opens to the numbers."""
        if not self.size:
            return tag("div.xg-dim", "no elements")
        height, width = (1, 1, *self.shape)[-2:]
        if self.size <= (48 if thumbnail else 100):
            columns = min(width, 6 if thumbnail else 12) if len(self.shape) < 2 else width
            grids = [_grid(plane, columns) for plane in self.numbers.reshape(-1, height, width)]
            return tag("div.xg-figure.xg-scroll", grids)
        plane, notes = self.plane, []
        if thumbnail:
            plane = plane[tuple(_every(n, THUMBNAIL_CELLS) for n in plane.shape)]
        if height * width < self.size:
            notes.append(f"showing [{'0, ' * (len(self.shape) - 2)}:, :]")
        if plane.size < height * width:
            notes.append("thinned to {} by {}".format(*plane.shape))
        text = tag("div.xg-dim", [tag("div", x) for x in (*self.statistics, ", ".join(notes))])
        picture = tag("div.xg-scroll", _heat_map(plane, 64 if thumbnail else 200))
        figure = tag("summary.xg-figure", picture, text, title=self.listing)
        return tag("details", figure, tag("pre.xg-listing", self.listing))


def _every(length: int, count: int) -> slice:
    return slice(None, None, math.ceil(length / count) if length else 1)


def _real(numbers: np.ndarray) -> np.ndarray:
    return np.abs(numbers) if numbers.dtype.kind == "c" else numbers.astype(float)


def spell(number: Any) -> str:
    if isinstance(number, int):
        return str(number)
    digits = 4 if 1 <= abs(number) < 1e4 else 3
    return f"{number + 0:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def _nested(items: Any) -> str:
    return f"[{', '.join(map(_nested, items))}]" if isinstance(items, list) else spell(items)


def _aligned(numbers: np.ndarray, per_line: int) -> str:
    """The numbers in columns. A vector wraps after `per_line` of them."""
    words = list(map(spell, numbers.ravel().tolist()))
    room, count = max(map(len, words)), per_line if numbers.ndim == 1 else 16
    cells = np.reshape([word.rjust(room) for word in words], numbers.shape)
    width = count * (room + 2) + 2 * numbers.ndim
    return np.array2string(cells, width, separator=", ", formatter={"all": str}, threshold=10**3)


def _colours(plane: np.ndarray) -> np.ndarray:
    """RGBA. Zero is transparent, so that the map suits a light page and a dark one."""
    numbers = _real(plane)
    finite = np.isfinite(numbers)
    sizes = np.abs(np.where(finite, numbers, 0))
    alpha = np.where(finite, sizes / (sizes.max() or 1), 1)
    hue = np.where(finite[..., None], np.where(numbers[..., None] < 0, COOL, WARM), BROKEN)
    return np.dstack([hue, np.round(alpha * 255)]).astype(np.uint8)


def _grid(plane: np.ndarray, columns: int) -> Markup:
    colours = _colours(plane).reshape(-1, 4).tolist()
    cells = [
        tag("span", spell(number), style=f"background:rgba({r},{g},{b},{alpha / 600:.2f})")
        for number, (r, g, b, alpha) in zip(plane.ravel().tolist(), colours, strict=True)
    ]
    return tag("div.xg-grid", cells, style=f"grid-template-columns:repeat({columns},auto)")


def _heat_map(plane: np.ndarray, room: int) -> Markup:
    height, width = plane.shape
    rows = b"".join(b"\0" + row.tobytes() for row in _colours(plane))
    header = struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"):
        png += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    cell = max(2, min(16, 2 * room // width, room // height))
    size = f"width:{max(width * cell, 16)}px;height:{max(height * cell, 16)}px"
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return tag("img.xg-heat", src=source, style=size, alt="heat map")
