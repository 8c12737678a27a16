"""Activations, dropout, casts, arithmetic and random bits."""

import numpy as np
import pytest
from support.cuda_kernels import (
    channels_last,
    check,
    every_float,
    exact,
    kernel_for,
    normal,
    portable,
    shifted,
)

from xpgrad.adapters.cupy.pointwise import CASTS, HALVES
from xpgrad.core.devices import as_device, host
from xpgrad.ops import activations, elementary, pointwise, relu_family, threefry

pytestmark = pytest.mark.usefixtures("order")

ACTIVATIONS = [
    (activations.relu, {}),
    (elementary.tanh, {}),
    (elementary.sigmoid, {}),
    (activations.gelu, {"approximate": False}),
    (activations.gelu, {"approximate": True}),
    (relu_family.leaky_relu, {"slope": 0.2}),
    (relu_family.hardtanh, {"low": -1, "high": 3.0}),
    (relu_family.hardsigmoid, {}),
    (relu_family.hardswish, {}),
    (relu_family.elu, {"alpha": 1.5}),
    (relu_family.softplus, {"threshold": 20.0}),
    (relu_family.silu, {}),
    (relu_family.mish, {}),
]
BINARY = [
    activations.relu_backward,
    elementary.tanh_backward,
    pointwise.add,
    pointwise.multiply,
    pointwise.chain,
]


@every_float
@pytest.mark.parametrize(("op", "params"), ACTIVATIONS, ids=str)
def test_activations(op, params, dtype):
    x = normal((2, 1103), dtype, scale=3)
    x[0, :5] = 0, -1, 3, -3, 1  # the kinks
    check(op, x, **params)
    check(op, np.array(0.5, dtype), **params)
    for far in (20, 100, 6e4):
        check(op, np.array([far], dtype), **params)
        check(op, np.array([-far], dtype), **params)
    assert np.isnan(exact(kernel_for(op)(np.array([np.nan], dtype), **params).get()))


@every_float
@pytest.mark.parametrize("op", BINARY, ids=repr)
def test_two_operands(op, dtype):
    a, b = normal((3, 701), dtype), normal((3, 701), dtype, seed=1)
    a[0, :4], b[0, :4] = (0, np.nan, np.inf, 0), (np.nan, 0, 1, np.inf)
    check(op, a, b)


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_half_precision_adds_to_float32(half):
    a, b = normal((3, 701), np.float32), normal((3, 701), half, seed=1)
    for operands in ((a, b), (b, a)):
        found = kernel_for(pointwise.add)(*operands).get()
        np.testing.assert_array_equal(found, a + b.astype(np.float32), strict=True)


@pytest.mark.parametrize("layout", [shifted, np.flip, np.asfortranarray, channels_last])
def test_operands_in_different_layouts(layout):
    x = normal((2, 3, 4, 5), np.float32)
    check(relu_family.silu, layout(x))
    check(relu_family.silu, x, layout=layout)
    check(activations.relu_backward, np.broadcast_to(np.float32([2]), x.shape), layout(x))


def test_results_keep_the_layout():
    x = channels_last(normal((2, 3, 4, 5), np.float32))
    assert kernel_for(activations.relu)(x).strides == x.strides
    assert kernel_for(pointwise.add)(x, x).strides == x.strides
    check(pointwise.add, x, x)


@every_float
@pytest.mark.parametrize("layout", [np.asarray, channels_last, shifted])
def test_dropout(layout, dtype):
    x, keep = normal((3, 5, 141), dtype), normal((3, 5, 141), np.float32, seed=1) > 0
    x[~keep] = np.inf
    check(activations.masked_scale, layout(x), keep, scale=1.25)


@pytest.mark.parametrize(("to", "source"), CASTS, ids=str)
def test_casts(to, source):
    x = channels_last(normal((3, 5, 141), source))
    found = kernel_for(pointwise.convert)(x, dtype=to).get()
    assert found.dtype == to
    np.testing.assert_array_equal(exact(found), exact(x.astype(to)))


@pytest.mark.parametrize("blocks", [0, 1, 1500])
@pytest.mark.parametrize(("seed", "offset"), [(0, 0), (2**64 - 1, 2**32 - 3), (7, 2**64 - 2000)])
def test_random_bits_are_those_of_the_cpu(seed, offset, blocks):
    found = kernel_for(threefry.random_bits)(seed, offset, blocks=blocks, device=as_device("cuda"))
    with portable():
        expected = threefry.random_bits(seed, offset, blocks=blocks, device=host())
    np.testing.assert_array_equal(found.get(), expected, strict=True)
