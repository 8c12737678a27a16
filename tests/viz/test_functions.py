"""`graph(f, x)` and `steps(f, x)` on plain NumPy code, and the numbers that they show."""

import math

import numpy as np
import pytest
from viz.reading import scene_elements, scenes, titles

import xpgrad as xg
from xpgrad.nn import functional as F

W, X, TARGET = np.arange(6.0).reshape(3, 2), np.array([1.0, -2.0]), np.array([1.0, 0.0, 2.0])


def layer(weight, x):
    error = weight @ x - TARGET
    return np.mean(error**2)


def test_inputs_have_their_names_and_only_the_written_ops_show():
    picture = xg.viz.graph(layer, W, X)
    assert titles(picture) == [
        "TARGET (3,)", "error = subtract (3,)", "matmul (3,)", "mean", "pow (3,)",
        "weight (3, 2)", "x (2,)",
    ]  # fmt: skip
    g = 2 * (W @ X - TARGET) / 3
    assert ["x (2,)", "[1, -2]", "grad [{:.4g}, {:.4g}]".format(*g @ W)] in scenes(picture)[0]
    text = repr(xg.viz.steps(layer, W, X))
    assert "reshape" not in text and "grad a = outer(g, b): [[-2, 4], [-2.667, 5.333]," in text


def test_argnums_leaves_the_other_arguments_as_named_constants():
    assert ["x (2,)", "[1, -2]"] in scenes(xg.viz.graph(layer, W, X, argnums=0))[0]


def test_the_loss_of_one_example_has_no_division_by_one():
    for loss in (F.mse_loss, F.l1_loss, lambda x, y: F.cross_entropy(x, xg.tensor([0]))):
        drawn = titles(xg.viz.graph(loss, xg.ones((1, 1)), xg.zeros((1, 1))))
        assert not any("divide" in title or "slice" in title for title in drawn), drawn
    assert "divide" in titles(xg.viz.graph(lambda x: x / 1, 2.0))


def test_a_list_becomes_an_array_in_one_op():
    drawn = titles(xg.viz.graph(lambda x, y: np.array([x, y, x]).sum(), 1.0, 2.0))
    assert drawn == ["stack (3,)", "sum", "x", "y"]


def test_a_call_of_scipy_is_one_box():
    integrate = pytest.importorskip("scipy.integrate")

    def decay(k):
        return integrate.solve_ivp(lambda t, y: -k * y, (0, 1), [1.0]).y[0, -1]

    boxes = scenes(xg.viz.graph(decay, 0.5))[0]
    assert sorted(box[0].split()[0] for box in boxes) == ["k", "slice", "solve_ivp"]
    assert ["k", "0.5", f"grad {-math.exp(-0.5):.3g}"] in boxes


def test_an_object_of_scipy_s_shows_under_its_class():
    spline = pytest.importorskip("scipy.interpolate").CubicSpline
    drawn = titles(xg.viz.graph(lambda y: spline([0, 1, 2, 3], y)(1.5), np.arange(4.0)))
    assert [title.split()[0] for title in drawn] == ["CubicSpline", "CubicSpline", "y"]


def test_a_slice_and_a_write_show_their_index():
    def f(u):
        u[0] = u[-1]
        return u

    boxes = scenes(xg.viz.graph(f, np.arange(6.0)))[0]
    assert ["slice", "a[-1]", "5"] in boxes
    assert ["write (6,)", "a[0] = b", "[5, 1, 2, 3, 4, 5]"] in boxes


def test_a_plain_array_keeps_its_name_after_a_write():
    def f(x):
        buffer = np.zeros(2)
        buffer[0] = x
        return buffer.sum()

    assert "buffer = write (2,)" in titles(xg.viz.graph(f, 1.0))


def test_arguments_as_users_have_them():
    def f(params, xs, counts, label):
        xs = np.array(xs)
        params["w"][0] = 5.0
        buffer = np.zeros(2)
        buffer[0] = math.exp(params["b"][0])
        return float((params["w"] * xs + buffer)[counts].sum()) * len(label)

    w = np.ones(2)
    boxes = scenes(xg.viz.graph(f, {"w": w, "b": (0.0,)}, [2.0, 3.0], [0, 1], "ab"))[0]
    assert ["params['w'] (2,)", "[1, 1]", "grad [0, 6]"] in boxes
    assert ["params['b'][0]", "0", "grad 2"] in boxes
    assert ["xs (2,)", "[2, 3]", "grad [10, 2]"] in boxes
    assert w.tolist() == [1, 1]


def test_a_refilled_constant_shows_the_value_that_was_used():
    def f(x):
        scale = np.ones(2)
        y = x * scale
        scale[:] = 3
        return (y * scale).sum()

    boxes = scenes(xg.viz.graph(f, X))[0]
    assert ["scale (2,)", "[1, 1]"] in boxes and ["scale (2,)", "[3, 3]"] in boxes


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((layer,), "missing a required argument: 'weight'"),
        ((np.float64(2),), r"give the function and its arguments: steps\(f, x\)"),
        ((lambda x: x * 2, 3), "write 2.0 for 2"),
        ((lambda x: None, 3.0), "NoneType"),
        ((np.sin, X), "Reduce it to one number"),
    ],
)
def test_a_refusal_gives_the_next_step(args, words):
    with pytest.raises((TypeError, ValueError), match=words):
        xg.viz.steps(*args)


@pytest.mark.parametrize("shapes", [[3, 3], [(2, 3), 3], [3, (2, 3, 4)], [(2, 4, 3), (3, 2)]])
def test_recording_changes_no_derivative_of_a_product_or_a_mean(shapes):
    def derivatives():
        rng = np.random.default_rng(0)
        a, b = (xg.tensor(rng.normal(size=shape), requires_grad=True) for shape in shapes)
        (first,) = xg.autograd.grad(xg.tanh(a @ b).mean() ** 2, a, create_graph=True)
        (first**2).mean().backward()
        return [x.detach().numpy() for x in (first, a.grad, b.grad)]

    with xg.viz.record():
        recorded = derivatives()
    for found, expected in zip(recorded, derivatives(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_a_classroom_s_numbers_are_shown_and_more_are_listed():
    (box,) = (x for x in scenes(xg.viz.graph(layer, W, X))[0] if x[0].startswith("weight"))
    assert box[1:4] == ["[[0, 1],", " [2, 3],", " [4, 5]]"]
    html = xg.arange(100.0, 111.0)._repr_html_()
    assert all(f">{n}</span>" in html for n in range(100, 111)) and "<img" not in html
    for size, last in [(30, "29]"), (1000, "255]")]:
        (scene,) = scene_elements(xg.viz.graph(np.sum, np.arange(float(size))))
        assert any(last in tip.text for tip in scene.iterfind(".//{*}title"))


def test_a_gradient_s_terms_add_up():
    text = repr(xg.viz.steps(lambda x: (x * 2 + x * 3 + x[0]).sum(), X))
    assert "(x; term 1 of 3 of its gradient)" in text
    assert "term 2 of 3 of its gradient: [2, 0] + [3, 3] = [5, 3])" in text
    assert "term 3 of 3 of its gradient: [5, 3] + [2, 2] = [7, 5])" in text
