"""Captured graphs, replayed on other inputs, against eager code."""

import gc
import threading
import weakref

import numpy as np
import pytest
from op_cases import CASES
from support.derivatives import on

import xpgrad as xg
from xpgrad import nn
from xpgrad.compiler.capture import capture
from xpgrad.compiler.passes.basic import fold_constants, prune
from xpgrad.core.symbols import Scope
from xpgrad.nn import functional as F


def names(graph):
    return [step.name for step in graph.steps]


# What vmap can do does not depend on the data, but for the shape of lstsq's residuals.
FIXED = [case for case in CASES if not case.no_vmap and case.name != "lstsq"]


@pytest.mark.parametrize("case", FIXED, ids=lambda case: case.name)
def test_every_row_replays_on_other_data(case):
    graph, arrays = capture(case.function, *case.arrays(0)), case.arrays(1)
    expected = case.function(*map(xg.tensor, arrays))
    np.testing.assert_array_equal(fold_constants(graph).run(*arrays), expected.numpy(), strict=True)


def test_graph_prints_legibly():
    graph = capture(lambda x: {"y": xg.exp(x) * np.ones(2) + 1}, np.zeros((3, 2), "float32"))
    assert str(graph).splitlines() == [
        "x0: float32[3, 2] = input",
        "c0: float64[2] = constant",
        "v0: float32[3, 2] = exp(x0)",
        "v1: float64[2] = duplicate(c0)",
        "v2: float64[3, 2] = multiply(v0, v1)",
        "v3: float64[3, 2] = add(v2, 1)",
        "return v3",
    ]
    assert graph.steps[0].origin.startswith(__file__)
    with pytest.raises(ValueError, match=r"takes \[float32\[3, 2\]\]"):
        graph.run(np.zeros((4, 2), "float32"))


def test_forward_backward_and_update_make_one_graph(device):
    def step(w, x, labels):
        w.requires_grad_()
        loss = F.cross_entropy(F.gelu(F.linear(x, w)), labels)
        loss.backward()
        xg.optim.SGD([w], lr=0.5).step()
        return loss, w

    def draw(seed):
        rng = np.random.default_rng(seed)
        floats = (rng.standard_normal(shape, "float32") for shape in [(3, 4), (5, 4)])
        return on(device, [*floats, rng.integers(3, size=5)])

    graph = capture(step, *(x.array for x in draw(0)))
    for found, wanted in zip(graph.run(*(x.array for x in draw(1))), step(*draw(1)), strict=True):
        np.testing.assert_allclose(xg.asarray(found).numpy(), wanted.numpy(), atol=1e-6)
    assert "sgd_update" in names(graph)


def test_fused_backward_kernels_stay_whole():
    layer = nn.LSTM(3, 4).requires_grad_(False)
    slope = xg.grad(lambda x: F.gelu(layer(x)[0]).sum())
    first, second = np.random.default_rng(0).standard_normal((2, 5, 2, 3), "float32")
    with xg.no_grad():
        graph = prune(capture(slope, first))
        np.testing.assert_allclose(graph.run(second), slope(second), atol=1e-6)
    if xg.adapters.numpy.native.library():
        assert {"lstm.forward", "lstm.backward", "gelu.backward"} <= set(names(graph))


def test_a_replay_changes_neither_inputs_nor_constants():
    def fill(x):
        out = xg.asarray(np.zeros(3))
        for i in range(3):
            out[i] += x[i]
            x[i] = 7
        return out, x

    graph, x = fold_constants(capture(fill, np.ones(3))), np.arange(3.0)
    for _ in range(2):
        assert [y.tolist() for y in graph.run(x)] == [[0, 1, 2], [7, 7, 7]]


def test_a_refilled_buffer_counts_with_each_of_its_contents():
    def total(x):
        buffer, scale = np.empty(2), xg.ones(2)
        for row in ([1.0, 2.0], [30.0, 40.0]):
            buffer[:] = row
            x = x + scale * buffer + xg.tensor(buffer, xg.float32)
        return x

    assert capture(total, np.ones(2)).run(np.zeros(2)).tolist() == [62, 84]


def swallowing(x):
    try:
        return x * float(x[0])
    except Exception:
        return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x[0].item(),
        lambda x: x * int(x[0]),
        lambda x: x * np.asarray(x),
        lambda x: x * x.detach().numpy(),
        lambda x: x[: x.argmax()],
        lambda x: x[x > 0],
        lambda x: x * sum(x.tolist()),
        lambda x: x * max(x),
        lambda x: x if xg.random.random() < 0.5 else -x,
        lambda x: x * np.from_dlpack(x),
        lambda x: xg.unique_values(x),
        lambda x: np.linalg.eigvals(x[:, None] * x),  # which is real or complex, by the values
        swallowing,
    ],
)
def test_reading_a_value_that_changes_is_refused(function):
    with pytest.raises(xg.CaptureError, match="capture"):
        capture(function, np.ones(3))


def test_code_may_branch_on_constants():
    scale = nn.Parameter([2.0, 0.0])
    graph = capture(lambda x: x * (scale[scale > 0] * 2).item(), np.ones(1))
    assert graph.run(np.array([5.0])) == 20


def test_passes():
    def function(x):
        xg.sin(x)
        return x + xg.exp(xg.zeros(2)) + xg.random.random(2)

    graph = capture(function, np.ones(2))
    assert set(names(graph)) - set(names(prune(graph))) == {"sin"}
    assert set(names(prune(graph))) - set(names(fold_constants(graph))) == {"full", "exp"}


def test_a_stored_tensor_outlives_the_capture_but_keeps_no_graph():
    kept = []
    graph = weakref.ref(capture(lambda x: kept.append(x * 2), np.ones(2)))
    gc.collect()
    assert graph() is None
    assert (kept[0] + 1).tolist() == [3, 3]
    assert capture(lambda x: x + kept[0], np.ones(2)).run(np.zeros(2)).tolist() == [2, 2]
    assert capture(lambda: kept[0] + 1).run().tolist() == [3, 3]


def test_other_threads_are_not_recorded():
    def function(x):
        thread = threading.Thread(target=lambda: xg.sin(xg.ones(2)))
        thread.start(), thread.join()
        return -x

    assert names(capture(function, np.ones(2))) == ["negative"]


def test_captures_do_not_nest():
    with pytest.raises(xg.CaptureError, match="while outer is recording"):
        capture(lambda: capture(lambda: 1.0), name="outer")


def test_one_graph_serves_every_batch_size():
    def function(x):
        return (x[:, None] - x).reshape(len(x) ** 2, 3).mean(axis=0) + x[1:].T.reshape(-1, 3)

    scope = Scope()
    general = capture(function, np.ones((5, 3)), scope=scope, shapes=[(scope.input(5), 3)])
    assert "float64[s0 - 1, 3]" in str(general)
    x = np.random.default_rng(0).standard_normal((40, 3))
    np.testing.assert_allclose(general.at(scope.values_at([40])).run(x), function(x), atol=1e-12)
