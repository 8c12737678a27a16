"""What happens when users write as they would in NumPy or PyTorch."""

import numpy as np
import pytest

import xpgrad as xg


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "max", "min", "cumsum"])
@pytest.mark.parametrize("axis", [None, 1])
def test_numpys_reductions_differentiate(name, axis):
    x = np.random.default_rng(0).standard_normal((2, 3))
    value, gradient = xg.value_and_grad(lambda x: getattr(np, name)(x, axis=axis).sum())(x)
    np.testing.assert_allclose(value, getattr(np, name)(x, axis=axis).sum())
    expected = xg.grad(lambda x: getattr(xg, name)(x, axis).sum())(x)
    np.testing.assert_array_equal(gradient, expected)


def test_numpy_cannot_ask_for_what_a_method_would_ignore():
    with pytest.raises(TypeError, match="out"):
        np.sum(xg.ones(2), out=np.empty(()))
    with pytest.raises(TypeError, match="order"):
        xg.ones((2, 2)).reshape(4, order="F")


@pytest.mark.parametrize(
    ("habit", "advice"),
    [
        (lambda x: x.sum(dim=0), "axis="),
        (lambda x: x.max(0, keepdim=True), "keepdims="),
        (lambda x: x.flatten(1), "reshape"),
        (lambda x: x.exp(), r"xg\.exp"),
        (lambda x: xg.cat([x, x]), r"xg\.concat"),
        (lambda x: xg.zeros(2, 3), "one tuple"),
    ],
)
def test_a_pytorch_habit_gets_our_spelling(habit, advice):
    with pytest.raises((TypeError, AttributeError), match=advice):
        habit(xg.ones((2, 3)))
