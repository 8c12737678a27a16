"""Graphs, steppers, plots and displays, read back as text and XML."""

import gc
import pickle
import runpy
import sys
import threading
import weakref
import xml.etree.ElementTree as ET
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from viz.reading import scenes

import xpgrad as xg
from xpgrad import nn
from xpgrad.nn import functional as F
from xpgrad.viz.observers import POINTS

ROOT = Path(__file__).parents[2]
HOSTILE = "<script>alert(1)</script>\"'&\x00"


def test_a_graph_has_names_values_and_gradients(device):
    x = xg.tensor([2.0, -1.0], device=device)
    w = xg.tensor([0.5, 3.0], device=device, requires_grad=True)
    with xg.viz.record():
        loss = xg.sum(w * x) * 3
        loss.backward()
    assert sorted(scenes(xg.viz.graph(loss))[0]) == [
        ["loss = multiply", "a * 3", "-6", "grad 1"],
        ["multiply (2,)", "[1, -3]", "grad [3, 3]"],
        ["sum", "-2", "grad 3"],
        ["w (2,)", "[0.5, 3]", "grad [6, -3]"],
        ["x (2,)", "[2, -1]"],
    ]
    assert "grad " not in str(scenes(xg.viz.graph(loss, gradients=False)))


def test_without_a_record_there_are_ops_and_shapes_but_no_steps():
    w = xg.ones((2, 3), requires_grad=True)
    loss = xg.exp(w).sum()
    assert ["exp (2, 3)"] in scenes(xg.viz.graph(loss))[0]
    for call in (xg.viz.steps, xg.viz.layers):
        with pytest.raises(xg.GradientError, match="record"):
            call(loss)
    loss.backward()
    assert "freed" in xg.viz.graph(loss)._repr_svg_()


@pytest.mark.parametrize("when", ["inside", "after", "never"])
def test_backward_may_run_at_any_time(when):
    w = xg.tensor(3.0, requires_grad=True)
    with xg.viz.record():
        loss = w * w
        if when == "inside":
            loss.backward()
    if when == "after":
        loss.backward()
    assert "grad a = g * b: 3  (w; term 1 of 2" in repr(xg.viz.steps(loss))
    assert ["w", "3", "grad 6"] in scenes(xg.viz.graph(loss))[0]
    if when == "never":
        assert w.grad is None
    else:
        with pytest.raises(xg.GradientError, match="freed"):
            loss.backward()
        assert w.grad.item() == 6


def test_the_pass_that_ran_is_the_one_shown():
    w = xg.tensor([1.0, 2.0], requires_grad=True)
    with xg.viz.record():
        y = w * 2
        with pytest.raises(xg.GradientError, match="backward"):
            xg.viz.steps(y)
        y.register_hook(lambda g: -g)
        y.backward([1.0, 5.0])
    assert "g: [-1, -5]\n  grad a = 2 * g: [-2, -10]" in repr(xg.viz.steps(y))


def test_later_writes_and_updates_leave_the_record_alone():
    w = nn.Parameter([1.0, 2.0])
    optimizer = xg.optim.SGD([w], lr=1)
    with xg.viz.record():
        y = w * 1
        y[0] = 5
        y[1] = 7 * y[0]
        loss = (y * w).sum()
        for _ in range(2):
            w.grad = xg.ones_like(w)
            optimizer.step()
    values = [lines[-2] for lines in scenes(xg.viz.graph(loss))[0]]
    assert {"[1, 2]", "[5, 2]", "[5, 35]", "75"} <= set(values)


def test_a_view_gets_the_gradient_of_its_slices():
    w = xg.tensor([1.0, 2.0, 3.0, 4.0], requires_grad=True)
    with xg.viz.record():
        loss = w.reshape(2, 2)[0, 1] * 3
    rows = ["[[1, 2],", " [3, 4]]", "grad [[0, 3],", "      [0, 0]]"]
    assert ["reshape (2, 2)", *rows] in scenes(xg.viz.graph(loss))[0]


def test_ops_from_outside_the_block_are_stepped_through_too():
    layer, w = nn.Linear(2, 2), xg.tensor([[1.0, 2.0]], dtype=xg.float32, requires_grad=True)
    earlier = xg.exp(w)
    with xg.viz.record():
        with xg.amp.autocast("cpu"):  # which makes the node of the weight's cast by itself
            loss = layer(earlier).sum()
        loss.backward()
    assert repr(xg.viz.steps(loss)).count("exp: out") == 1
    whole, inside = scenes(xg.viz.graph(loss))[:2]
    assert "weight" not in str(whole) and "weight" in str(inside)


def test_a_transformer_collapses_into_few_boxes():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(4)))
    with xg.viz.record():
        loss = model(xg.ones((3, 2, 8), dtype=xg.float32)).sum()
    drawn = scenes(xg.viz.graph(loss))
    assert sum(lines[0].startswith("TransformerEncoderLayer") for lines in drawn[0]) == 4
    assert len(drawn[0]) == 6 and max(map(len, drawn)) < 40
    assert any(lines[0].startswith("in_proj_weight") for scene in drawn for lines in scene)
    assert len(scenes(xg.viz.graph(loss, depth=0))[0]) == 3


def test_many_inputs_collapse_into_boxes():
    ws = [xg.tensor(0.1, requires_grad=True) for _ in range(100)]
    with xg.viz.record():
        y = xg.sum(xg.stack(ws))
    drawn = scenes(xg.viz.graph(y))
    assert max(map(len, drawn)) < 60
    assert sum(lines == ["leaf", "0.1", "grad 1"] for scene in drawn for lines in scene) == 100


def test_a_compiled_function_shows_its_fused_loops():
    function, x = xg.compile(lambda x: xg.exp(x @ x * 2 + 1)), xg.eye(8, dtype=xg.float32)
    with pytest.raises(ValueError, match="Call the function"):
        xg.viz.graph(function)
    for _ in range(3):
        function(x)
    titles = [[box[0].split()[0] for box in x] for x in scenes(xg.viz.graph(function, depth=0))]
    if function.explain().description.groups:  # as with a C compiler
        assert sorted(titles[0]) == ["fused", "input", "matmul"]
    assert {"multiply", "add", "exp"} <= set(titles[-1])


def test_users_text_stays_text():
    kind = type("<b>Kind</b>", (nn.Linear,), {"extra_repr": lambda self: HOSTILE})
    model = nn.Sequential()
    model.add_module(HOSTILE, kind(2, 2))
    x, curve = xg.ones((1, 2), dtype=xg.float32), xg.viz.LossCurve(HOSTILE)
    curve.add(**{HOSTILE: 1.0})
    with xg.viz.record(), xg.profile() as measured:
        loss = model(x).sum()
    drawings = [xg.viz.graph(loss, names={HOSTILE: x}), xg.viz.layers({HOSTILE: loss}), curve]
    for shown in [*drawings, model, xg.viz.steps(loss), xg.viz.summary(model, x)]:
        html = shown._repr_html_()
        assert "&lt;script&gt;" in html and "<script>alert" not in html and "<b>Kind" not in html
    for drawing in drawings:
        assert "<script>" in "".join(ET.fromstring(drawing._repr_svg_()).itertext())
    assert "affine" in measured._repr_html_()


def test_blocks_leave_nothing_behind_in_any_order():
    def engine():
        return [getattr(owner, name) for owner, name in POINTS.values()]

    before = engine()
    blocks = [xg.amp.autocast("cpu"), xg.profile(), xg.viz.record(), xg.detect_anomaly()]
    for block in blocks:
        block.__enter__()
    assert not set(engine()) & set(before)
    for block in blocks:
        block.__exit__(None, None, None)
    assert engine() == before


def test_other_threads_are_not_recorded():
    w, results = xg.tensor(1.0, requires_grad=True), []
    with xg.viz.record():
        thread = threading.Thread(target=lambda: results.append(w * 2))
        thread.start()
        thread.join()
    with pytest.raises(ValueError, match="record"):
        xg.viz.steps(results[0])


def test_the_record_dies_with_the_loss():
    model = nn.Linear(3, 3)
    gc.disable()
    try:
        with xg.viz.record():
            hidden = xg.exp(model(xg.ones((1, 3), dtype=xg.float32)))
            loss, alive = (hidden * 2).sum(), weakref.ref(hidden._borrow().value)
            loss.backward()
        del hidden
        assert alive() is not None
        del loss
        assert alive() is None
    finally:
        gc.enable()
    assert pickle.loads(pickle.dumps(model)).weight.shape == (3, 3)


def test_layers_measures_each_output_and_its_gradient():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 2)).double()
    x = xg.tensor(np.arange(8.0).reshape(2, 4))
    outputs = [x]
    for layer in model:
        outputs.append(layer(outputs[-1]))
        outputs[-1].retain_grad()
    F.mse_loss(outputs[-1], xg.zeros((2, 2))).backward()
    with xg.viz.record():
        loss = F.mse_loss(model(x), xg.zeros((2, 2)))
    rows = xg.viz.layers(loss).rows
    assert [row.name for row in rows] == ["0 Linear", "1 Sigmoid", "2 Linear"]
    expected = [[(y**2).mean().item() ** 0.5 for y in (out, out.grad)] for out in outputs[1:]]
    np.testing.assert_allclose([row[1:] for row in rows], expected)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("losses", [[], [1.0], [0.0, 0.0], [1, np.nan, np.inf, -1, 1e308, 1e-320]])
def test_a_curve_takes_any_losses(losses, log):
    curve = xg.viz.LossCurve(log=log)
    for loss in losses:
        curve.add(xg.tensor(float(loss), requires_grad=True))
    paths = [path.get("d") for path in ET.fromstring(curve._repr_svg_()).iterfind(".//{*}path")]
    assert paths and not any("nan" in path or "inf" in path for path in paths)
    np.testing.assert_equal([y for _, y in curve.history.get("loss", [])], losses)


@pytest.mark.parametrize("level", [0.6931, -123456.7, 2.3e-9])
@pytest.mark.parametrize("wobble", [0, 1e-12, 1e-8, 1e-5])
def test_a_flat_curve_s_ticks_differ(level, wobble):
    curve = xg.viz.LossCurve()
    for step in range(5):
        curve.add(level * (1 + wobble * step))
    texts = ET.fromstring(curve._repr_svg_()).iterfind("{*}text[@text-anchor='end']")
    ticks = [float(text.text) for text in texts]
    assert len(ticks) > 1 and ticks[0] <= level <= ticks[-1] and ticks[0] < ticks[1]
    np.testing.assert_allclose(np.diff(ticks), ticks[1] - ticks[0], rtol=1e-4)


def test_a_curve_redraws_one_output_and_ends_on_its_last_point(monkeypatch):
    ipython = Mock()
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    monkeypatch.setattr("xpgrad.viz.loss_curve.PAUSE", 1e9)
    curve = xg.viz.LossCurve()
    for loss in (3, 2, 1):
        curve.add(loss)
    ipython.display.display.assert_called_once()
    ((event, at_the_cell_s_end), _) = ipython.get_ipython().events.register.call_args
    at_the_cell_s_end()
    ((data,), _) = ipython.display.display.return_value.update.call_args
    assert (event, data["text/plain"]) == ("post_execute", "<loss curve: loss 1>")


def test_a_long_curve_stays_small_and_keeps_its_spike():
    curve = xg.viz.LossCurve()
    for step in range(20_000):
        curve.add(500.0 if step == 12_345 else 1.0)
    assert len(curve._repr_svg_()) < 30_000 and ">500<" in curve._repr_svg_()
    with pytest.raises(ValueError, match="one number"):
        curve.add(xg.ones(3))


@pytest.mark.parametrize("shape", [(0,), (3, 0), (3,), (50, 2), (2, 3, 20, 100)])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "float32", "complex64"])
def test_tensors_display(shape, dtype, device):
    html = xg.ones(shape, dtype=dtype, device=device)._repr_html_()
    assert f"shape {shape}" in html and dtype in html


def test_a_huge_tensor_displays_from_a_sample():
    html = xg.broadcast_to(xg.tensor(2.0), (10**5, 10**5))._repr_html_()
    assert "mean 2" in html and "sample" in html and len(html) < 20_000


def test_saving_chooses_the_format_by_the_suffix(tmp_path):
    curve = xg.viz.LossCurve("Ünïcode")
    curve.save(tmp_path / "a.HTML")
    assert "<title>Ünïcode</title>" in (tmp_path / "a.HTML").read_text("utf-8")
    with pytest.raises(ValueError, match=r"\.html or \.svg"):
        curve.save(tmp_path / "a.png")


def test_the_readme_s_picture_is_current(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["picture.py", str(tmp_path / "graph.svg")])
    runpy.run_path(str(ROOT / "examples/picture.py"))
    new, old = (
        list(ET.parse(x / "graph.svg").getroot().itertext()) for x in (tmp_path, ROOT / "docs")
    )
    assert new == old, "run `make picture`"
    assert not any(str(ROOT) in text for text in new)


def test_one_number_shows_its_dtype_its_device_and_all_its_digits():
    html = xg.tensor(1.2345678)._repr_html_()
    assert all(fact in html for fact in ("shape ()", "float64", "cpu", "1.2345678"))


def test_the_text_of_many_short_axes_is_short():
    text = repr(xg.zeros((2,) * 17))
    assert len(text) < 200 and str((2,) * 17) in text
