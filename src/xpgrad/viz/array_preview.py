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
WARM, COOL, BROKEN = (232, 89, 12), (28, 126, 214), (214, 51, 214)


class Preview:
    """An array as pictures show it. With `now`, it is read at once, as a write may change it."""

    def __init__(self, value: Value, now: bool = False) -> None:
        self._array = innermost(value)
        self.shape, self.dtype = tuple(self._array.shape), dtype_of(self._array)
        self.size = math.prod(self.shape)
        if now:
            _ = self.plane, self.brief, self.statistics, self.rms, self.non_finite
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
        """The numbers if they fit on a short line, and else their size."""
        if not self.size:
            return "empty"
        if self.size <= 4 and len(text := _nested(self.numbers.tolist())) <= 30:
            return text
        if not math.isfinite(self.rms):
            return "has NaN" if math.isnan(self.rms) else "has inf"
        if not is_inexact(self.dtype):
            return f"{spell(self.numbers.min().item())} to {spell(self.numbers.max().item())}"
        return f"rms {spell(self.rms)}"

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
        """A grid of tinted numbers if they fit, and else a heat map with statistics."""
        if not self.size:
            return tag("div.xg-dim", "no elements")
        height, width = (1, 1, *self.shape)[-2:]
        plane, fits = self.plane, max(height, width) <= (5 if thumbnail else 10)
        if thumbnail:
            plane = plane[tuple(_every(n, THUMBNAIL_CELLS) for n in plane.shape)]
        notes = []
        if height * width < self.size:
            notes.append(f"showing [{'0, ' * (len(self.shape) - 2)}:, :]")
        if plane.size < height * width:
            notes.append("thinned to {} by {}".format(*plane.shape))
        if notes or not fits:
            notes = [*self.statistics, ", ".join(notes)]
        picture = _grid(plane) if fits else _heat_map(plane, 64 if thumbnail else 200)
        text = tag("div.xg-dim", [tag("div", note) for note in notes])
        return tag("div.xg-figure", tag("div.xg-scroll", picture), text)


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


def _colours(plane: np.ndarray) -> np.ndarray:
    """RGBA. Zero is transparent, so that the map suits a light page and a dark one."""
    numbers = _real(plane)
    finite = np.isfinite(numbers)
    sizes = np.abs(np.where(finite, numbers, 0))
    alpha = np.where(finite, sizes / (sizes.max() or 1), 1)
    hue = np.where(finite[..., None], np.where(numbers[..., None] < 0, COOL, WARM), BROKEN)
    return np.dstack([hue, np.round(alpha * 255)]).astype(np.uint8)


def _grid(plane: np.ndarray) -> Markup:
    colours = _colours(plane).reshape(-1, 4).tolist()
    cells = [
        tag("span", spell(number), style=f"background:rgba({r},{g},{b},{alpha / 600:.2f})")
        for number, (r, g, b, alpha) in zip(plane.ravel().tolist(), colours, strict=True)
    ]
    return tag("div.xg-grid", cells, style=f"grid-template-columns:repeat({plane.shape[1]},auto)")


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
