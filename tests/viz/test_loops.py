"""A loop is drawn once, and each iteration can be chosen."""

import functools

import numpy as np
import pytest
from viz.reading import captions, scenes, titles

import xpgrad as xg
from xpgrad import nn
from xpgrad.compiler.loops.entry import NativeLoop
from xpgrad.dropin.lift import loop_headers
from xpgrad.viz import collapsing, graph_picture


def growth(x, rate, count=200):
    for t in range(count):  # noqa: B007
        x = x + rate * x
    return x


def test_the_body_is_drawn_once_beside_the_inputs():
    picture = xg.viz.graph(growth, 2.0, 0.01)
    assert captions(picture) == ["for t in range(count) x 200"]
    first, *iterations = scenes(picture)
    assert titles(picture) == ["iterations 2 to 200", "multiply", "rate", "x", "x = add"]
    assert ["x", "2", f"grad {1.01**200:.4g}"] in first
    assert ["rate", "0.01", f"grad {400 * 1.01**199:.4g}"] in first
    assert len(iterations) == 200
    for n, boxes in enumerate(iterations[:-1], 1):
        assert ["x = add", f"{2 * 1.01**n:.4g}", f"grad {1.01 ** (200 - n):.4g}"] in boxes


def test_the_graph_and_the_stepper_number_iterations_alike():
    boxes = scenes(xg.viz.graph(growth, 2.0, 0.01, 40, iteration=7))[0]
    assert ["iterations 1 to 6"] in boxes
    assert ["iterations 8 to 40", f"{2 * 1.01**40:.4g}"] in boxes  # the loop's result
    assert ["x", f"{2 * 1.01**6:.4g}", f"grad {1.01**34:.4g}"] in boxes
    heading, step, gradient, *_ = lines = repr(
        xg.viz.steps(growth, 2.0, 0.01, 40, iteration=7)
    ).splitlines()
    assert heading == "-- for t in range(count), iteration 7 of 40 --"
    assert (step, gradient) == ("67. add: out = a + b", f"  g: {1.01**33:.4g}")
    totals = [f"grad rate: {80 * 1.01**39:.4g}", f"grad x: {1.01**40:.4g}"]
    assert lines[9:] == ["-- after all 80 steps --", *totals]
    with pytest.raises(ValueError, match="1 to 40"):
        xg.viz.graph(growth, 2.0, 0.01, 40, iteration=41)


def test_a_long_loop_offers_some_iterations_and_any_on_request(monkeypatch):
    monkeypatch.setattr(collapsing, "MAX_ITERATIONS", 5)
    picture = xg.viz.graph(growth, 2.0, 0.01, 101, iteration=33)
    assert len(scenes(picture)) == 1 + 6 and "iteration 33 (t = 32)" in picture._repr_svg_()
    text = repr(xg.viz.steps(growth, 2.0, 0.01, 101, iteration=1))
    assert f"= {202 * 1.01**100:.4g})" in text  # the sum has the terms of all iterations


def test_a_hot_loop_still_shows_its_body(monkeypatch):
    monkeypatch.setattr(loop_headers, "HOT_OPS", 0)
    monkeypatch.setattr(NativeLoop, "advance", lambda *_: pytest.fail("the loop went native"))
    assert "x = add" in titles(xg.viz.graph(growth, 2.0, 0.01, 20))


def test_too_many_ops_stop_the_function_at_once(monkeypatch):
    monkeypatch.setattr(graph_picture, "MAX_OPS", 50)
    with pytest.raises(ValueError, match="at most 50 ops"):
        xg.viz.graph(growth, 2.0, 0.0, 10**12)


def branches(x):
    for i in range(6):
        if i % 2:
            x = np.sin(x)
            continue
        x = np.cos(x) * 2
    return x


def counting(x):
    n = 0
    while n < 7:
        x = np.sin(x)
        n += 1
    return x


def skipping(x):
    n = 0
    while n < 6:
        x, n = np.sin(x), n + 1
        if n % 2:
            continue
        x = x * 2
    return x


def calling(x):
    for _ in range(5):
        x = growth(x, 0.1, 3)
    return x


def catching(x):
    for x_scale in np.ones(4):
        try:
            x = np.sin(x) * x_scale
        except ValueError:
            return x
        with np.errstate(all="ignore"):
            x = x + 1
    return x * 2


def generating(x):
    def states(x):
        while True:
            yield (x := np.sin(x))

    total = 0
    for _, state in zip(range(5), states(x), strict=False):
        total = total + state
    return total


def comprehension(x):
    return np.stack([x * k + 1 for k in range(4)]).sum()


def two_loops(x):
    return growth(x, 0.1, 3) * counting(x)


def nested_whiles(x):
    i = 0
    while i < 3:  # no op runs between the inner loops
        j = 0
        while j < 4:
            x, j = np.sin(x), j + 1
        i += 1
    return x


def unpacking(x):
    for _, is_odd in zip([1] * 8, [False, True] * 4, strict=True):
        x = x / 3 if not is_odd else x * x
    return x


def many_calls(x):
    for _ in range(310):  # lifting rewrites a function again once it is called often
        x = growth(x, 0.1, 1)
    return x


@pytest.mark.parametrize(
    ("function", "counts"),
    [
        (branches, [6]),
        (counting, [7]),
        (skipping, [6]),
        (calling, [5]),
        (catching, [4]),
        (generating, [5]),
        (comprehension, [4]),
        (two_loops, [3, 7]),
        (nested_whiles, [3]),
        (unpacking, [8]),
        (many_calls, [310]),
        (functools.partial(growth, rate=0.1, count=2), []),
        (lambda x: np.stack([x * k for k in range(3)]).sum(), []),
    ],
)
@pytest.mark.parametrize("make", [float, xg.tensor])
def test_loops_of_every_kind_are_counted(function, counts, make):
    found = captions(xg.viz.graph(function, make(0.5)))
    assert [int(caption.split()[-1]) for caption in found] == counts


def test_the_menus_of_two_loops_say_which_is_which():
    assert '"xg-dim">while n &lt; 7</span><select' in xg.viz.graph(two_loops, 0.5)._repr_html_()


def test_each_iteration_shows_its_own_branch():
    _, *iterations = scenes(xg.viz.graph(branches, 0.5))
    assert [any("sin" in box[0] for box in x) for x in iterations] == [False, True] * 3


def test_an_inner_loop_is_a_box_that_opens():
    picture = xg.viz.graph(calling, 1.0)
    assert "for t in range(count) ⊕" in titles(picture)
    values = {box[1] for scene in scenes(picture) for box in scene if box[0].endswith("add")}
    assert values >= {f"{1.1**n:.4g}" for n in range(1, 16)}


def test_a_loop_needs_no_source():
    exec("def f(x):\n for i in range(4): x = x * x + i\n return x", names := {})
    assert captions(xg.viz.graph(names["f"], 0.5)) == ["loop x 4"]


def test_one_cell_is_a_loop_and_different_layers_are_not():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.layers = nn.Linear(2, 2), nn.ModuleList([nn.Tanh() for _ in range(3)])

        def forward(self, h):
            for _ in range(5):
                h = self.cell(h)
            for layer in self.layers:
                h = layer(h)
            return h.sum()

    picture = xg.viz.graph(Model(), xg.ones(2, dtype=xg.float32))
    assert captions(picture) == ["Model", "for _ in range(5) x 5"]
    assert [x[:4] for x in titles(picture) if "⊕" in x] == ["cell", "laye", "laye", "laye"]


def test_repeats_without_a_recorded_loop_are_drawn_once_too():
    def recurse(x, n):
        return recurse(xg.sin(x) * 2, n - 1) if n else x

    x = xg.tensor(0.5, requires_grad=True)
    assert captions(xg.viz.graph(recurse, x, 30)) == ["repeated x 30"]
    assert captions(xg.viz.graph(growth(xg.exp(x), 0.1))) == ["repeated x 200"]
