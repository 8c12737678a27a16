"""Tables for resizing one axis: the input indices that each output reads, and their weights.

They depend on the sizes alone, so they are worked out once, on the host.
"""

import math
from functools import lru_cache
from typing import Any

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Namespace, Value
from xpgrad.core.devices import host
from xpgrad.core.dtypes import dtype_of, native_dtype
from xpgrad.ops.conv_pool import resample
from xpgrad.ops.creation import to_device

Table = tuple[Any, Any]

xp = host().adapter.xp
cached = lru_cache(maxsize=32)


def resampled(x: Value, tables: dict[int, Table]) -> Value:
    """Apply each table along its axis."""
    dtype = native_dtype(xp, dtype_of(x))
    parts = [y for places, weights in tables.values() for y in (places, xp.astype(weights, dtype))]
    arrays = [to_device(part, device_of(x)) for part in parts]
    return resample(x, *arrays, axes=tuple(tables)) if tables else x


def _clamped(places: Any, length: int) -> Any:
    return xp.clip(xp.astype(places, xp.int64), 0, length - 1)


def _column(count: int) -> Any:
    return xp.arange(count)[:, None]


@cached
def cells(length: int, count: int) -> Table:
    """The means of `count` cells that cover the axis. Short cells pad with zero weights."""
    starts, stops = _column(count) * length // count, -((_column(count) + 1) * -length // count)
    places = starts + xp.arange(int(xp.max(stops - starts)))
    return xp.minimum(places, stops - 1), xp.astype(places < stops, xp.float64) / (stops - starts)


@cached
def nearest(length: int, count: int, step: float, offset: float) -> Table:
    """The nearest input. Like PyTorch it computes in float32, as rounding picks the neighbour."""
    sources = (xp.astype(_column(count), xp.float32) + offset) * xp.asarray(step, dtype=xp.float32)
    return _clamped(xp.floor(sources), length), xp.ones((count, 1))


def _tent(distance: Any) -> Any:
    return xp.clip(1 - distance, 0, None)


def cubic(distance: Any, a: float, xp: Namespace = xp) -> Any:
    """The cubic convolution kernel (Keys, 1981), whose derivative at a distance of 1 is `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return xp.where(distance < 1, near, xp.where(distance < 2, far, 0.0))


@cached
def interpolation(length: int, count: int, step: float, offset: float, is_cubic: bool) -> Table:
    """Two or four neighbours of each source, with the edge repeated beyond the ends."""
    sources = (_column(count) + offset) * step - offset
    sources = sources if is_cubic else xp.clip(sources, 0, length - 1)
    places = xp.floor(sources) + (xp.arange(-1, 3) if is_cubic else xp.arange(2))
    distances = xp.abs(places - sources)
    return _clamped(places, length), cubic(distances, -0.75) if is_cubic else _tent(distances)


@cached
def antialiased(length: int, count: int, step: float, is_cubic: bool) -> Table:
    """Pillow's method: when shrinking, widen the kernel so that every input pixel counts."""
    width = max(step, 1)
    centres, reach = (_column(count) + 0.5) * step, width * (2 if is_cubic else 1)
    places = xp.floor(centres - reach + 0.5) + xp.arange(math.ceil(2 * reach) + 1)
    distances = xp.abs(places + 0.5 - centres) / width
    weights = cubic(distances, -0.5) if is_cubic else _tent(distances)
    weights = weights * xp.astype((places >= 0) & (places < length), xp.float64)
    return _clamped(places, length), weights / xp.sum(weights, axis=1, keepdims=True)
