"""Float64 convolution by im2col and BLAS, a few images at a time."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

from xpgrad.adapters.numpy.layouts import Grads, OptArray, channels_first, channels_last
from xpgrad.ops.composite import Needs
from xpgrad.ops.conv_pool import Window

CHUNK = 1 << 18  # im2col elements per chunk, few enough to stay in the cache


def suits(*arrays: OptArray) -> bool:
    given = (x for x in arrays if x is not None)
    return all(type(x) is ndarray and x.dtype == np.float64 and x.size for x in given)


def _chunks(x: ndarray, window: Window) -> Iterator[slice]:
    size = math.prod(window.positions(x.shape[2:]) + window.size) * x.shape[1]
    step = max(1, CHUNK // size)
    return (slice(start, start + step) for start in range(0, len(x), step))


def _framed(x: ndarray, window: Window) -> tuple[ndarray, ndarray]:
    """Two views of new, padded zeros: the interior, and (batch, *positions, *taps, channels)."""
    sides, dims = list(zip(x.shape[2:], window.padding, strict=True)), len(window.size)
    padded = np.zeros((len(x), *(n + sum(border) for n, border in sides), x.shape[1]))
    inside = padded[(slice(None), *(slice(before, before + n) for n, (before, _) in sides))]
    spans: Any = window.extent(), tuple(range(1, dims + 1))
    windows = np.moveaxis(sliding_window_view(padded, *spans, writeable=True), dims + 1, -1)
    steps = (slice(None, None, step) for step in (1, *window.stride, *window.dilation))
    return channels_first(inside), windows[tuple(steps)]


def _columns(x: ndarray, window: Window) -> ndarray:
    inside, windows = _framed(x, window)
    inside[...] = x
    return windows.reshape(-1, math.prod(window.size) * x.shape[1])


def _matrix(weight: ndarray) -> ndarray:
    return channels_last(weight).reshape(len(weight), -1)


def convolution(x: ndarray, weight: ndarray, bias: OptArray, window: Window) -> ndarray:
    out, filters = np.empty((len(x), *window.positions(x.shape[2:]), len(weight))), _matrix(weight)
    for chunk in _chunks(x, window):
        np.matmul(_columns(x[chunk], window), filters.T, out=out[chunk].reshape(-1, len(weight)))
        out[chunk] += 0 if bias is None else bias
    return channels_first(out)


def _reversed(window: Window) -> Window | None:
    """With a stride of 1, dx is a convolution of g with the flipped filters, by this window."""
    axes = zip(window.extent(), window.padding, strict=True)
    padding = tuple((n - 1 - before, n - 1 - after) for n, (before, after) in axes)
    fits = max(window.stride) == 1 and min(map(min, padding)) >= 0
    return window._replace(padding=padding) if fits else None


def _by_columns_of_g(g: ndarray, x: ndarray, weight: ndarray, window: Window) -> list[ndarray]:
    """dx and dw from one im2col, which saves the col2im. `window` is the reversed one."""
    taps = tuple(range(2, weight.ndim))
    flipped = np.flip(weight, taps).swapaxes(0, 1)
    filters = _matrix(flipped)
    dx, dw = np.empty(channels_last(x).shape), np.zeros(filters.shape)
    for chunk in _chunks(g, window):
        columns = _columns(g[chunk], window)
        np.matmul(columns, filters.T, out=dx[chunk].reshape(-1, x.shape[1]))
        dw += channels_last(x[chunk]).reshape(-1, x.shape[1]).T @ columns
    dw = channels_first(dw.reshape(channels_last(flipped).shape))
    return [channels_first(dx), np.ascontiguousarray(np.flip(dw, taps).swapaxes(0, 1))]


def convolution_backward(
    g: ndarray, x: ndarray, weight: ndarray, window: Window, needs: Needs
) -> Grads:
    filters, dims = _matrix(weight), len(window.size)
    d_bias = g.sum((0, *range(2, dims + 2))) if needs[2] else None
    if all(needs[:2]) and len(weight) <= 2 * x.shape[1] and (back := _reversed(window)):
        grads = _by_columns_of_g(g, x, weight, back)
        if np.isfinite(grads[1]).all():  # else an infinite x may have met the zeros around g
            return [*grads, d_bias]
    dx, dw = channels_first(np.empty(channels_last(x).shape)), np.zeros(filters.shape)
    for chunk in _chunks(x, window):
        rows = channels_last(g[chunk]).reshape(-1, len(weight))
        if needs[1]:
            dw += rows.T @ _columns(x[chunk], window)
        if needs[0]:
            inside, windows = _framed(x[chunk], window)
            seen = (rows @ filters).reshape(windows.shape)
            for tap in itertools.product(*map(range, window.size)):  # in turn, as windows overlap
                key: Any = (..., *tap, slice(None))
                windows[key] += seen[key]
            dx[chunk] = inside
    dw = np.ascontiguousarray(channels_first(dw.reshape(channels_last(weight).shape)))
    found = dx, dw, d_bias
    return [gradient if need else None for gradient, need in zip(found, needs, strict=True)]
