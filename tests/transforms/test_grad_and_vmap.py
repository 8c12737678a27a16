"""What the transforms take, return and refuse."""

from collections import namedtuple

import numpy as np
import pytest

import xpgrad as xg

Pair = namedtuple("Pair", "left right")


def test_raw_arrays_give_writeable_arrays_of_their_own_library(device):
    array = xg.ones(2, device=device).array
    results = [
        xg.grad(lambda x: (x + xg.zeros(2)).sum())(array),
        xg.vmap(lambda x: x)(array),
        *xg.jvp(lambda x: x, (array,), (array,)),
        *xg.vjp(lambda x: x, array)[1](array),
    ]
    for result in results:
        assert (type(result), result.device) == (type(array), array.device)
        result += 1
    assert [xg.asarray(x).tolist() for x in (array, *results)] == [[1, 1]] + [[2, 2]] * 5


def test_a_tensor_or_a_traced_result_gives_tensors():
    weight = xg.tensor(3.0, requires_grad=True)
    assert type(xg.grad(xg.sin)(xg.tensor(1.0))) is xg.Tensor
    xg.grad(lambda x: (weight * x) ** 2)(1.0).backward()
    assert weight.grad.item() == 12


def test_trees_argnums_keywords_and_aux():
    def loss(tree, label, y, *, scale):
        return scale * y * (tree["pair"].left * tree["list"]).sum(), {"label": label, "y": y * 2}

    tree = {"pair": Pair(2.0, np.float32([1, 1])), "list": [1.0, 2.0], "none": None}
    (value, aux), (by_tree, by_y) = xg.value_and_grad(loss, (0, -1), True)(tree, "a", 5.0, scale=2)
    assert (value, aux, by_y) == (60, {"label": "a", "y": 10}, 12)
    assert (by_tree["pair"].left, by_tree["list"].tolist(), by_tree["none"]) == (30, [20, 20], None)
    np.testing.assert_array_equal(by_tree["pair"].right, np.float32([0, 0]), strict=True)


def test_a_pull_back_serves_many_times_and_outlives_changes_to_its_input():
    x = np.array([1.0, 2.0])
    out, pull_back = xg.vjp(lambda x: {"square": x * x, "twice": (x, x)}, x)
    x[:] = out["square"][:] = 0
    for _ in range(2):
        assert pull_back({"square": [1, 1], "twice": ([1, 0], [0, 5])})[0].tolist() == [3, 9]


def test_other_arguments_are_passed_on_whatever_they_hold():
    assert xg.grad(lambda x, names: x * len(names))(1.0, np.array(["a", "b"])) == 2


def test_constant_results_have_zero_derivatives():
    assert xg.grad(lambda x: 3.0)(1.0) == xg.jvp(lambda x: 3.0, (1.0,), (1.0,))[1] == 0
    assert xg.grad(lambda x: x * xg.stop_gradient({"x": x})["x"])(3.0) == 3


def test_no_grad_pauses_the_transforms_around_it_and_not_those_inside():
    def partly_constant(x):
        with xg.no_grad():
            constant = xg.grad(lambda y: y * y * x)(x)
        return constant * x

    assert xg.grad(partly_constant)(3.0) == xg.jvp(partly_constant, (3.0,), (1.0,))[1] == 18


def test_vmap_axes():
    a, b = np.arange(6.0).reshape(2, 3), np.array([1.0, 10.0])

    def function(tree, shared, *, shift):
        return tree["x"] * shared + shift, shared, tree["y"]

    mapped = xg.vmap(function, ({"x": -1, "y": None}, None), (1, None, 0))
    scaled, shared, repeated = mapped({"x": a, "y": 7.0}, b, shift=np.arange(3))
    np.testing.assert_array_equal(scaled, a * b[:, None] + np.arange(3))
    assert (shared.tolist(), repeated.tolist()) == ([1, 10], [7, 7, 7])


def test_vmap_over_no_examples(device):
    gradients = xg.vmap(xg.grad(lambda x: x[[0, 0]].sum() * (x @ x)))
    assert gradients(xg.ones((0, 3), device=device)).shape == (0, 3)
    assert xg.vmap(lambda x: xg.searchsorted(x, 1.0))(xg.ones((0, 3), device=device)).shape == (0,)


def test_a_box_that_outlives_grad_or_jvp_is_its_value():
    kept, weight = [], xg.tensor(2.0, requires_grad=True)

    def keeping(x):
        kept.append(x * weight)
        return x

    xg.grad(keeping)(3.0)
    xg.jvp(keeping, (4.0,), (1.0,))
    assert [x.item() for x in kept] == [6, 8]
    assert xg.grad(lambda x: x * kept[0] * kept[1])(1.0).item() == 48
    sum(kept).backward()
    assert weight.grad.item() == 7


@pytest.mark.parametrize("use", [lambda x: x + 1, lambda x: x.numpy(), xg.grad(xg.sum)])
def test_a_box_that_outlives_vmap_raises(use):
    kept = []
    xg.vmap(kept.append)(np.ones((2, 3)))
    with pytest.raises(xg.GradientError, match="has returned"):
        use(kept[0])


def test_an_error_inside_a_transform_leaves_nothing_running(other_device):
    with pytest.raises(ZeroDivisionError):
        xg.vmap(xg.grad(lambda x: 1 / 0))(xg.ones(2, device=other_device))
    assert type(xg.grad(xg.sin)(0.0)) is np.ndarray
    assert xg.random.random(3).device == "cpu"


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: xg.grad(xg.sin)(X), xg.GradientError, r"\(2, 3\)"),
        (lambda: xg.grad(lambda x: (x, x))(1.0), xg.GradientError, "has_aux"),
        (lambda: xg.grad(lambda x: x * 1j)(1.0), xg.GradientError, "complex"),
        (lambda: xg.grad(lambda x: "a")(1.0), TypeError, "'a'"),
        (lambda: xg.grad(xg.sin)(1), TypeError, "int64"),
        (lambda: xg.grad(xg.sin, 1)(1.0), TypeError, "argnums=1"),
        (lambda: xg.grad(xg.sin, has_aux=True)(1.0), TypeError, "pair"),
        (lambda: xg.jvp(xg.sin, X, X), TypeError, "tuples"),
        (lambda: xg.jvp(xg.sin, (X,), (X.T,)), xg.ShapeError, r"\(3, 2\)"),
        (lambda: xg.jvp(xg.sin, (X,), (X, X)), ValueError, "length 2"),
        (lambda: xg.jvp(xg.sin, (1.0,), (1j,)), TypeError, "complex"),
        (lambda: xg.vjp(xg.sin, X)[1](1.0), xg.ShapeError, "cotangent"),
        (lambda: xg.vmap(xg.add)(X, X.T), xg.ShapeError, r"\[2, 3\]"),
        (lambda: xg.vmap(xg.add, (0,))(X, X), ValueError, "in_axes"),
        (lambda: xg.vmap(xg.sin, 2)(X), xg.ShapeError, "Axis 2"),
        (lambda: xg.vmap(xg.sin, 0, None)(X), xg.ShapeError, "out_axes"),
        (lambda: xg.vmap(lambda x: x[x > 0])(X), xg.ShapeError, r"xg\.where"),
    ],
)
def test_misuse_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_writes_to_arguments_that_are_only_passed_on_stay_inside():
    def scaled(x, y):
        y *= x
        return y.sum()

    tensor, array = xg.ones(3), np.ones(3)
    assert xg.grad(scaled)(np.full(3, 2.0), tensor).tolist() == [1, 1, 1]
    assert xg.grad(scaled)(np.full(3, 2.0), y=tensor).tolist() == [1, 1, 1]
    assert xg.vmap(scaled, (0, None))(np.array([2.0, 3.0]), array).tolist() == [6, 9]
    assert tensor.tolist() == array.tolist() == [1, 1, 1]


def test_a_batch_indexes_an_unmapped_array():
    found = xg.vmap(lambda i, table: table[i], (0, None))(np.array([2, 0]), np.array([5, 6, 7]))
    assert found.tolist() == [7, 5]


def test_no_grad_lets_a_number_out_of_a_transform_as_a_constant():
    def scaled(x):
        with xg.no_grad():
            factor = float(x)
        return factor * x

    assert xg.grad(scaled)(3.0) == 3
