"""Softmax and the class loss."""

import numpy as np
import pytest
from support.cuda_kernels import check, every_float, kernel_for, normal, shifted

from xpgrad.ops import activations, losses

pytestmark = pytest.mark.usefixtures("order")

# Teams of a few lanes, of a warp, of several warps, and rows too long for their registers.
SHAPES = [(1,), (37, 3), (2, 5, 10), (9, 64), (3, 509), (3, 1100), (2, 8203)]
both = pytest.mark.parametrize("op", [activations.softmax, activations.log_softmax], ids=repr)


@both
@every_float
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_softmax(op, shape, dtype):
    check(op, normal(shape, dtype, scale=3))


@both
@every_float
@pytest.mark.parametrize("layout", [shifted, np.asfortranarray, np.flip])
def test_softmax_of_views(op, layout, dtype):
    check(op, layout(normal((5, 24), dtype)), layout=layout)


@both
@pytest.mark.parametrize("width", [5, 700])
def test_softmax_of_extremes(op, width):
    x = normal((6, width), np.float32)
    x[0, :-1], x[1], x[3, 2] = -np.inf, -np.inf, np.nan
    x[4] += 1e4
    x[5] = np.finfo(np.float32).min
    check(op, x)
    x[2, 3] = np.inf
    assert np.isnan(kernel_for(op)(x).get()[2]).all()


@every_float
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if len(shape) == 2], ids=str)
def test_class_loss(shape, dtype):
    labels = np.random.default_rng(0).integers(shape[1], size=2 * shape[0])[::2]
    labels[0], labels[-1] = -100, shape[1] - 1
    check(activations.class_loss, normal(shape, dtype, scale=3), labels, ignored=-100)


@every_float
@pytest.mark.parametrize("shape", [(37, 3), (3, 1100)], ids=str)
def test_smoothed_class_loss(shape, dtype):
    labels = np.arange(shape[0]) % shape[1]
    check(losses.smoothed_class_loss, normal(shape, dtype), labels, ignored=1, smoothing=0.2)
