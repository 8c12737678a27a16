"""Batch norm and group norm in C, on images whose channels come first or last in memory."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.elementwise import dense
from xpgrad.adapters.numpy.layouts import Grads, OptArray, channels_first, channels_last
from xpgrad.adapters.numpy.native import ABSENT, FLOAT32, accepts, call
from xpgrad.adapters.numpy.softmax import column_sums, optional
from xpgrad.core.adapters import Kernels
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.ops import norms
from xpgrad.ops.composite import Needs

SMALLEST_PLANE = 16  # pixels; smaller planes would not fill a SIMD vector


class ChannelLayout(NamedTuple):
    """The shape in which C gets images: (batch, channels, pixels) or (batch, pixels, channels)."""

    has_planes: bool
    shape: tuple[int, ...]

    @classmethod
    def of(cls, x: ndarray) -> "ChannelLayout":
        is_large = math.prod(x.shape[2:]) >= SMALLEST_PLANE
        return cls(is_large and (x.shape[1] == 1 or x.strides[1] != x.itemsize), x.shape)

    def pack(self, x: ndarray) -> ndarray:
        if self.has_planes:
            return dense(x).reshape(*self.shape[:2], -1)
        return dense(channels_last(x)).reshape(self.shape[0], -1, self.shape[1])

    def unpack(self, x: ndarray) -> ndarray:
        if self.has_planes:
            return x.reshape(self.shape)
        return channels_first(x.reshape(self.shape[0], *self.shape[2:], self.shape[1]))

    def sums(
        self,
        g: ndarray,
        x: ndarray,
        centre: ndarray,
        out: ndarray = ABSENT,
        scale: ndarray = ABSENT,
    ) -> ndarray:
        """For each channel, the sums of g and of g * (x - centre). g defaults to x - centre.

        The same pass fills `out`, if it is given, with g * scale.
        """
        totals = empty((2, len(centre)))
        if not self.has_planes:
            g, x = (a.reshape(-1, len(centre)) if a.size else a for a in (g, x))
        call("plane_sums" if self.has_planes else "column_sums", totals, g, x, centre, out, scale)
        return totals

    def combined(self, x: ndarray, *factors: ndarray) -> ndarray:
        """(x - centre) * x_scale + shift + g * g_scale, with `factors` in that order."""
        out = empty(x.shape)
        if self.has_planes:
            call("combine_planes", out, x, *factors)
        else:
            call("combine_columns", out, x.reshape(-1, self.shape[1]), *factors)
        return self.unpack(out)


def channel_moments(x: ndarray) -> ndarray:
    if not accepts(x):
        return NotImplemented
    layout, count = ChannelLayout.of(x), x.size // x.shape[1]
    packed = layout.pack(x)
    centre = layout.sums(ABSENT, packed, np.zeros(x.shape[1], FLOAT32))[0] / count
    moments = layout.sums(ABSENT, packed, centre) / count
    moments[0] = centre
    return moments


def batch_norm(
    x: ndarray, moments: ndarray, weight: OptArray, bias: OptArray, *, eps: float, from_batch: bool
) -> ndarray:
    if not accepts(x, moments, weight, bias):
        return NotImplemented
    with ignore_fp_errors():
        scale = (1 if weight is None else weight) / np.sqrt(moments[1] + eps)
    shift, layout = (
        np.zeros(len(scale), FLOAT32) if bias is None else dense(bias),
        ChannelLayout.of(x),
    )
    return layout.combined(layout.pack(x), dense(moments[0]), scale, shift, ABSENT, ABSENT)


def batch_norm_backward(
    g: ndarray, x: ndarray, moments: ndarray, weight: OptArray, bias: OptArray, *, eps: float,
    from_batch: bool, needs: Needs,
) -> Grads:  # fmt: skip
    """With n the normalized input, dx = scale * (g - mean(g) - n * mean(g n))."""
    if needs[1] or not accepts(g):
        return NotImplemented
    layout, centre = ChannelLayout.of(x), dense(moments[0])
    x, g = layout.pack(x), layout.pack(g)
    inverse = 1 / np.sqrt(moments[1] + eps)
    scale = inverse if weight is None else inverse * weight
    out = empty(x.shape) if needs[0] and not from_batch else ABSENT
    d_bias, covariance = layout.sums(g, x, centre, out, scale)
    dx, d_weight = layout.unpack(out) if out.size else None, covariance * inverse
    if needs[0] and from_batch:
        share = scale / -(x.size // len(centre))
        dx = layout.combined(x, centre, share * inverse * d_weight, share * d_bias, g, scale)
    return [dx, None, d_weight, d_bias]


def group_norm(x: ndarray, weight: OptArray, bias: OptArray, *, groups: int, eps: float) -> ndarray:
    if not accepts(x, weight, bias):
        return NotImplemented
    layout = ChannelLayout.of(x)
    x = layout.pack(x)
    out, options = empty(x.shape), (layout.has_planes, groups, eps)
    call("group_norm", out, ABSENT, ABSENT, x, optional(weight), optional(bias), *options)
    return layout.unpack(out)


def group_norm_backward(
    g: ndarray, x: ndarray, weight: OptArray, bias: OptArray, *, groups: int, eps: float,
    needs: Needs,
) -> Grads:  # fmt: skip
    if not accepts(g):
        return NotImplemented
    layout, totals = ChannelLayout.of(x), empty((x.shape[0], 2, x.shape[1]))
    x, g = layout.pack(x), layout.pack(g)
    out, options = empty(x.shape), (layout.has_planes, groups, eps)
    call("group_norm", out, totals, g, x, optional(weight), ABSENT, *options)
    return [layout.unpack(out), *column_sums(totals.reshape(x.shape[0], -1)).reshape(2, -1)]


KERNELS: Kernels = {
    norms.channel_moments: channel_moments,
    norms.batch_norm: batch_norm,
    norms.batch_norm.backward: batch_norm_backward,
    norms.group_norm: group_norm,
    norms.group_norm.backward: group_norm_backward,
}
