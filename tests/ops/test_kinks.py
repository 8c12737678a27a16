"""Derivatives where finite differences cannot judge: kinks, ties, infinities and conventions."""

import math

import numpy as np
import pytest
from support.derivatives import assert_same

import xpgrad as xg
from xpgrad.nn import functional as F

inf = math.inf

# A function, a point, and the gradient of the sum of its results.
KINKS = {
    "abs": (abs, [0.0, -0.0], [0, 0]),
    "abs-complex": (abs, [0j, 3 + 4j], [0, 0.6 + 0.8j]),
    "relu": (F.relu, [0.0, inf, -inf], [0, 1, 0]),
    "max": (xg.max, [3.0, 1.0, 3.0], [0.5, 0, 0.5]),
    "min": (xg.min, [-inf, -inf, 1.0, -inf], [1 / 3, 1 / 3, 0, 1 / 3]),
    "maximum": (lambda x: xg.maximum(x, 1), [0.0, 1.0, 2.0], [0, 0.5, 1]),
    "minimum": (lambda x: xg.minimum(1, x), [0.0, 1.0, 2.0], [1, 0.5, 0]),
    "clip": (lambda x: xg.clip(x, 0, 1), [-1.0, 0.0, 1.0, 2.0], [0, 1, 1, 0]),
    "sqrt": (xg.sqrt, [0.0], [inf]),
    "std": (xg.std, [2.0, 2.0], [0, 0]),
    "hypot": (lambda x: xg.hypot(x, x), [0.0, 1e30], [0, math.sqrt(2)]),
    "atan2": (lambda x: xg.atan2(x, 0.0), [0.0], [0]),
    "base-0": (lambda x: x ** [0.0, 1.0, 2.0], [0.0, 0.0, 0.0], [0, 1, 0]),
    "exponent": (lambda x: 0.0**x, [0.0, 2.0], [0, 0]),
    "logaddexp": (lambda x: xg.logaddexp(x, -inf), [-inf, 1e3], [0.5, 1]),
    "logsumexp": (xg.logsumexp, [1e3, 1e3, -inf], [0.5, 0.5, 0]),
    "sigmoid": (F.sigmoid, [-1e3, 1e3], [0, 0]),
    "tanh": (xg.tanh, [-inf, 1e3], [0, 0]),
    "prod": (xg.prod, [0.0, 2.0, 3.0], [6, 0, 0]),
    "discarded-log": (lambda x: xg.where(x > 0, xg.log(x), x), [-1.0, 0.0, 2.0], [1, 1, 0.5]),
    "discarded-root": (lambda x: xg.where(x > 0, x * xg.sqrt(x), 0), [-1.0, 4.0], [0, 3]),
    "discarded-ratio": (lambda x: xg.where(x == 0, 1, xg.sin(x) / x), [0.0], [0]),
    "discarded-element": (lambda x: (1 / x)[1:], [0.0, 2.0], [0, -0.25]),
    "max_pool": (lambda x: F.max_pool2d(x.reshape(1, 2, 2), 2), [1.0, 5.0, 5.0, 5.0], [0, 1, 0, 0]),
    "max_pool-border": (lambda x: F.max_pool2d(x.reshape(1, 1, 2), 2, 2, 1), [-inf, -inf], [1, 1]),
    "blind-attention": (
        lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, x[:, None] > 9),
        [1.0, 2.0],
        [0, 0],
    ),
}


@pytest.mark.parametrize("name", KINKS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-6)])
def test_both_modes_agree_on_the_convention(name, dtype, tolerance, device):
    function, point, slopes = KINKS[name]
    x = xg.tensor(point, np.result_type(dtype, *point), device=device)
    expected, directions = np.array(slopes, x.dtype), xg.eye(len(point), device=device)

    def total(x):
        return function(x).sum()

    with np.errstate(all="ignore"):  # the values themselves warn, as NumPy's do
        assert_same(xg.grad(total)(x), expected, device, tolerance)
        forward = xg.vmap(lambda v: xg.jvp(total, (x,), (v,))[1])(directions)
    assert_same(forward.astype(dtype), expected.real, device, tolerance)


def test_a_zero_factor_does_not_hide_the_second_derivative():
    assert xg.grad(xg.grad(lambda x: xg.sin(x) * xg.sin(x)))(0.0) == 2
    assert xg.grad(xg.grad(lambda x: xg.cos(x * x) * x * x))(0.0) == 2


@pytest.mark.parametrize("name", ["abs", "sqrt", "log", "conj", "imag", "tanh", "acosh"])
def test_complex_gradients_are_pytorchs(name):
    torch = pytest.importorskip("torch")
    point, weight = np.array([0.3 + 0.4j, -1.2 - 0.7j]), 2 - 1j
    theirs = torch.tensor(point, requires_grad=True)
    (getattr(torch, name)(theirs) * weight).real.sum().backward()
    ours = xg.grad(lambda z: (getattr(xg, name)(z) * weight).real.sum())(point)
    np.testing.assert_allclose(ours, theirs.grad.resolve_conj().numpy(), rtol=1e-12)
