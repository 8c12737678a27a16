"""Layer, RMS, batch and group norm, and the sums that share their kernels."""

import numpy as np
import pytest
from support.cuda_kernels import (
    assert_close,
    channels_last,
    check,
    every_float,
    exact,
    kernel_for,
    normal,
    shifted,
)

from xpgrad.adapters.cupy import batch_norm
from xpgrad.adapters.cupy.operands import wide
from xpgrad.ops import linear, norms

pytestmark = pytest.mark.usefixtures("order")

ROWS = [(5,), (300, 8), (2, 5, 10), (150, 64), (7, 509), (9, 1104), (5, 2051), (4, 8208)]
IMAGES = [(7, 3), (70, 40), (3, 5, 7), (2, 16, 4, 6), (1, 2, 90, 88), (40, 6, 3, 2, 3), (2, 264, 3)]
both_layouts = pytest.mark.parametrize("layout", [np.ascontiguousarray, channels_last])


def weights(length, dtype):
    return normal((length,), dtype, seed=1), normal((length,), dtype, seed=2)


def moments_of(x):
    axes = (0, *range(2, x.ndim))
    return np.stack([exact(x).mean(axes), exact(x).var(axes)])


@every_float
@pytest.mark.parametrize("shape", ROWS, ids=str)
def test_row_norms(shape, dtype):
    x, (weight, bias) = normal(shape, dtype), weights(shape[-1], wide(dtype))
    check(norms.layer_norm, x, weight, bias, eps=1e-5)
    check(norms.rms_norm, x, weight, eps=1e-5)


@every_float
@pytest.mark.parametrize("layout", [shifted, np.asfortranarray, np.flip])
def test_row_norms_of_views_and_without_weights(layout, dtype):
    x, (weight, bias) = layout(normal((5, 24), dtype)), map(layout, weights(24, dtype))
    check(norms.layer_norm, x, weight, bias, eps=0.1, layout=layout)
    check(norms.layer_norm, x, weight, None, eps=0.1)
    check(norms.rms_norm, x, None, eps=0.1)


@every_float
@both_layouts
@pytest.mark.parametrize("shape", IMAGES, ids=str)
def test_batch_norm(shape, layout, dtype):
    x, (weight, bias) = layout(normal(shape, dtype)), weights(shape[1], wide(dtype))
    assert_close(kernel_for(norms.channel_moments)(x), moments_of(x), wide(dtype))
    moments = moments_of(x).astype(wide(dtype))
    check(norms.batch_norm, x, moments, weight, bias, eps=1e-5, from_batch=True, constants=[1])


@every_float
@pytest.mark.parametrize("layout", [shifted, np.asfortranarray, channels_last])
def test_batch_norm_by_running_moments(layout, dtype):
    x, moments = layout(normal((3, 8, 4, 2), dtype)), abs(normal((2, 8), dtype))
    options = {"eps": 0.1, "from_batch": False, "constants": [1], "layout": layout}
    check(norms.batch_norm, x, moments, *weights(8, dtype), **options)
    check(norms.batch_norm, x, moments, None, None, **options)


@every_float
@both_layouts
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((5, 12), 2), ((3, 6, 7), 6), ((2, 24, 4, 6), 4), ((2, 2, 70, 64), 1), ((3, 264, 3), 2)],
    ids=str,
)
def test_group_norm(shape, groups, layout, dtype):
    x = layout(normal(shape, dtype))
    check(norms.group_norm, x, *weights(shape[1], wide(dtype)), groups=groups, eps=1e-5)
    check(norms.group_norm, x, None, None, groups=groups, eps=1e-5, layout=channels_last)


@both_layouts
@pytest.mark.parametrize("first", [1e4, 0.0], ids=["large mean", "first pixel an outlier"])
def test_moments_stay_accurate(layout, first):
    x = layout(normal((4, 4, 50, 50), np.float32) + np.float32(1e4))
    x[0, :, 0, 0] = first
    np.testing.assert_allclose(kernel_for(norms.channel_moments)(x).get(), moments_of(x), 1e-5)


def test_batch_norm_keeps_the_layout():
    x, moments = channels_last(normal((2, 4, 3, 5), np.float32)), np.ones((2, 4), np.float32)
    out = kernel_for(norms.batch_norm)(x, moments, None, None, eps=0.1, from_batch=False)
    assert out.strides == x.strides


@every_float
@pytest.mark.parametrize(
    ("shape", "axes", "layout"),
    [
        ((700, 24), (0,), np.asarray),
        ((9, 31, 1, 7), (0, 1), np.asarray),
        ((5, 6, 4, 8), (0, 2, 3), np.asarray),
        ((5, 8, 4, 7), (0, 2, 3), channels_last),
        ((5, 8, 9, 11), (2, 3), channels_last),
        ((3, 70, 5), (1,), np.asfortranarray),
    ],
)
def test_sums(shape, axes, layout, dtype, monkeypatch):
    monkeypatch.setattr(batch_norm, "LARGE_SUM", 0)
    check(linear.total, layout(normal(shape, dtype)), axes=axes)
