"""The kernels on seeded random shapes, layouts and dtypes, which vary their grids and blocks."""

import math

import numpy as np
import pytest
from emulator import machine
from support.cuda_kernels import FLOATS, channels_last, check, normal, shifted

from xpgrad.adapters.cupy.operands import wide
from xpgrad.ops import activations, conv_pool, linear, norms
from xpgrad.ops.conv_pool import Window

LENGTHS = [1, 2, 3, 4, 5, 8, 12, 16, 31, 32, 33, 40, 64, 72, 129, 256, 260, 513, 1024]
LAYOUTS = [
    np.asarray,
    np.asarray,
    channels_last,
    channels_last,
    np.asfortranarray,
    np.flip,
    shifted,
]


@pytest.fixture(params=range(30))
def rng(request, monkeypatch):
    monkeypatch.setattr(machine, "reverse", request.param % 2 == 1)
    return np.random.default_rng(request.param)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def draw(rng, ndim, suits=lambda shape: True):
    while True:
        shape = tuple(pick(rng, LENGTHS) for _ in range(ndim))
        if math.prod(shape) < 30_000 and suits(shape):
            return pick(rng, LAYOUTS)(normal(shape, pick(rng, FLOATS)))


def weights(x, axis):
    return [normal((x.shape[axis],), wide(x.dtype), seed) for seed in (1, 2)]


def test_rows(rng):
    x, layout = draw(rng, 2), pick(rng, LAYOUTS)
    check(pick(rng, [activations.softmax, activations.log_softmax]), x, layout=layout)
    check(activations.class_loss, x, rng.integers(x.shape[1], size=len(x)), ignored=0)
    check(norms.layer_norm, x, *weights(x, 1), eps=0.5, layout=layout)


def test_channels(rng):
    x, layout = draw(rng, rng.integers(2, 5)), pick(rng, LAYOUTS)
    groups = math.gcd(x.shape[1], pick(rng, LENGTHS))
    while min(x[0].size // groups, x[:, 0].size) == 1:  # its slope would be rounding alone
        x = draw(rng, rng.integers(2, 5))
        groups = math.gcd(x.shape[1], pick(rng, LENGTHS))
    check(norms.group_norm, x, *weights(x, 1), groups=groups, eps=0.5, layout=layout)
    axes, exact = (0, *range(2, x.ndim)), x.astype(float)
    moments = np.stack([exact.mean(axes), exact.var(axes)]).astype(wide(x.dtype))
    options = {"eps": 0.5, "from_batch": True, "constants": [1], "layout": layout}
    check(norms.batch_norm, x, moments, *weights(x, 1), **options)


def test_sums(rng):
    x = draw(rng, 3, lambda s: math.prod(s) >= 1 << 14 and s[1] >= 64 and s[2] > 1).copy()
    check(linear.total, x, axes=pick(rng, [(1,), (0, 1)]))


def test_pooling(rng):
    ndim = rng.integers(1, 4)
    size, stride, dilation = (tuple(rng.integers(1, most, ndim).tolist()) for most in (4, 4, 3))
    padding = tuple(tuple(rng.integers(n // 2 + 1, size=2).tolist()) for n in size)
    window = Window(size, stride, padding, dilation)
    shape = (pick(rng, [1, 3]), pick(rng, [1, 3, 8]), *rng.integers(5, 9, ndim).tolist())
    x = pick(rng, LAYOUTS)(normal(shape, pick(rng, FLOATS)))
    op = pick(rng, [conv_pool.max_pool, conv_pool.average_pool])
    check(op, x, window=window, layout=pick(rng, LAYOUTS))
