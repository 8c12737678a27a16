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


def test_a_transpose_that_changes_nothing_warns():
    x = xg.ones((2, 3))
    for axes in [(0, 1), (-2, -1)]:
        with pytest.warns(UserWarning, match="swapaxes") as caught:
            assert x.transpose(*axes).shape == (2, 3)
        assert caught[0].filename == __file__
    assert np.transpose(x, (0, 1)).shape == x.transpose((0, 1)).shape == (2, 3)
    assert x.transpose(1, 0).shape == (3, 2)


@pytest.mark.parametrize(
    ("habit", "advice"),
    [
        (lambda x: x.sum(dim=0), "axis="),
        (lambda x: x.max(0, keepdim=True), "keepdims="),
        (lambda x: x.flatten(1), "reshape"),
        (lambda x: x.exp(), r"xg\.exp"),
        (lambda x: xg.cat([x, x]), r"xg\.concat"),
        (lambda x: xg.sigmoid(x), r"F\.sigmoid"),
        (lambda x: xg.randn_like(x), r"xg\.random\.normal"),
        (lambda x: xg.autocast("cpu"), r"xg\.amp\.autocast"),
        (lambda x: xg.zeros(2, 3), "one tuple"),
    ],
)
def test_a_pytorch_habit_gets_our_spelling(habit, advice):
    with pytest.raises((TypeError, AttributeError), match=advice):
        habit(xg.ones((2, 3)))


def test_hints_do_not_get_in_the_way():
    x = xg.ones(2)
    assert "chunk" not in dir(x) and "sum" in dir(x) and not hasattr(xg.Tensor, "chunk")
    x.name = "mine"
    assert x.name == "mine"
