"""`summary`, `profile` and `detect_anomaly`."""

import dataclasses
import json

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn
from xpgrad.nn import functional as F


def ones(*shape):
    return xg.ones(shape, dtype=xg.float32)


class Attend(nn.Module):
    def forward(self, q, *, memory):
        return F.scaled_dot_product_attention(q, memory, memory)


@pytest.mark.parametrize(
    ("layer", "shape", "multiply_adds"),
    [
        (lambda: nn.Linear(5, 7), (2, 3, 5), 2 * 3 * 5 * 7),
        (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5), 2 * 6 * 3 * 3 * (2 * 9)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5), 2 * 4 * 25 * (6 * 9)),
        (lambda: nn.LSTM(5, 7), (3, 2, 5), 3 * 2 * 4 * 7 * (5 + 7)),
        (lambda: nn.GRU(5, 7, bias=False), (3, 2, 5), 3 * 2 * 3 * 7 * (5 + 7)),
        (lambda: nn.Embedding(5, 7), None, 0),
    ],
)
def test_summary_counts_products(layer, shape, multiply_adds):
    example = xg.tensor([1, 2]) if shape is None else np.ones(shape, np.float32)
    assert xg.viz.summary(layer(), example).rows[0].flops == 2 * multiply_adds


def test_summary_passes_keywords_on():
    (row,) = xg.viz.summary(Attend(), ones(2, 2, 3, 4), memory=ones(2, 2, 5, 4)).rows
    assert (row.shapes, row.flops) == ([(2, 2, 3, 4)], 2 * 2 * (2 * 2 * 3 * 5 * 4))


def test_summary_counts_shared_layers_once_and_changes_nothing():
    shared = nn.Linear(4, 4)
    model = nn.Sequential(shared, nn.BatchNorm1d(4), nn.Dropout().eval(), shared)
    state = {name: x.tolist() for name, x in model.state_dict().items()}
    whole, first, *_ = xg.viz.summary(model, ones(2, 4)).rows
    assert (whole.parameters, whole.parameter_bytes) == (28, 112)
    assert (first.calls, first.flops, first.output_bytes) == (2, 128, 64)
    assert [x.training for x in model.modules()] == [True, True, True, False]
    assert {name: x.tolist() for name, x in model.state_dict().items()} == state


def test_profile_counts_calls_and_new_memory(tmp_path):
    model, x = nn.Sequential(nn.Tanh(), nn.Tanh()), xg.ones((10, 10), requires_grad=True)
    with xg.profile() as measured:
        model(x.T).sum().backward()
    rows = {row.name: row for row in measured.rows}
    assert (rows["tanh"].calls, rows["tanh"].bytes, rows["tanh"].largest) == (2, 1600, 800)
    assert (rows["tanh.backward"].calls, rows["sum.backward"].bytes) == (2, 0)
    assert rows["read"].bytes <= 8
    assert "more" in repr(measured.table(limit=2))

    measured.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    span, op = (next(x for x in events if x["name"] == name) for name in ("0 Tanh", "tanh"))
    assert span["ts"] <= op["ts"] <= op["ts"] + op["dur"] <= span["ts"] + span["dur"]
    assert op["ph"] == "X" and op["args"] == {"bytes": 800, "shapes": [[10, 10]]}


def test_profile_runs_on_every_device(device):
    x = xg.ones(8, dtype=xg.float32, device=device, requires_grad=True)
    with xg.profile() as measured:
        xg.exp(x).sum().backward()
    assert {row.name: row.bytes for row in measured.rows}["exp"] == 32


def anomaly(function, *args):
    with pytest.raises(FloatingPointError) as caught, xg.detect_anomaly():
        function(*args)
    return str(caught.value)


def test_a_nan_in_the_forward_pass_names_the_op_and_the_line(device):
    def loss(x):
        return xg.log(x - 2) * 3

    message = anomaly(loss, xg.tensor([1.0, 5.0], device=device))
    assert message.startswith("log made a NaN in the forward pass")
    assert f"{__file__}:{loss.__code__.co_firstlineno + 1}" in message
    assert "return xg.log(x - 2) * 3" in message and "from -1 to 3" in message


@pytest.mark.parametrize("how", ["backward", "grad", "vmap"])
def test_a_nan_in_the_backward_pass_names_the_forward_line(how):
    def loss(x):
        y = x**x
        return y.sum()

    run = {"backward": lambda x: loss(x).backward(), "grad": xg.grad(loss)}
    run["vmap"] = xg.vmap(run["grad"])
    message = anomaly(run[how], xg.tensor([-2.0, 1.0], requires_grad=how == "backward"))
    assert message.startswith("The derivative of pow made a NaN in the backward pass")
    assert "y = x**x" in message


def test_a_nan_in_a_tangent_or_a_custom_rule():
    assert "derivative of pow" in anomaly(lambda: xg.jvp(lambda x: x**x, (-2.0,), (1.0,)))

    @xg.custom_vjp
    def broken(x):
        return x

    broken.defvjp(lambda x: (x, None), lambda _, g: (g * np.nan,))
    assert "derivative of broken" in anomaly(xg.grad(broken), 1.0)


def test_a_compiled_function_is_checked_op_by_op_but_profiled_whole():
    function, x = xg.compile(xg.log), ones(4)
    for _ in range(3):
        function(x)
    assert anomaly(function, -x).startswith("log made")
    with xg.profile() as measured:
        function(x)
    assert [(row.name, row.bytes) for row in measured.rows] == [("compiled log", 16)]


def test_the_infinity_behind_a_nan_is_traced_back():
    def softmax(x):
        weights = xg.exp(x)
        return weights / weights.sum()

    message = anomaly(softmax, xg.tensor([1000.0, 0.0]))
    assert message.startswith("divide made") and "The first infinity: exp at" in message


def test_nan_in_the_data_may_be_masked_but_not_used():
    x = xg.tensor([[1.0, np.nan]], requires_grad=True)
    with xg.detect_anomaly():
        xg.where(xg.isnan(x.T), 0, x.T).sum().backward()
    assert x.grad.tolist() == [[1, 0]]
    assert "look at the data" in anomaly(lambda: x * 2)


def test_nan_that_a_layer_masks_itself_is_no_anomaly():
    q, blind = xg.ones((1, 2, 2), requires_grad=True), xg.zeros((2, 2), dtype=bool)
    with xg.detect_anomaly():
        F.scaled_dot_product_attention(q, q, q, attn_mask=blind).sum().backward()
    assert not xg.any(q.grad)


def test_summary_counts_every_example_under_vmap():
    class Mapped(nn.Module):
        def forward(self, a, b):
            return xg.vmap(xg.matmul)(a, b)

    assert xg.viz.summary(Mapped(), ones(10, 2, 3), ones(10, 3, 4)).rows[0].flops == 2 * 10 * 24


def test_summary_tells_a_shape_from_an_example():
    with pytest.raises(TypeError, match=r"not its shape: pass xg.zeros\(\(2, 3\)\)"):
        xg.viz.summary(nn.Linear(3, 4), (2, 3))


def test_an_output_in_a_dataclass_is_measured():
    Output = dataclasses.make_dataclass("Output", ["logits", "loss"])

    class Model(nn.Module):
        def forward(self, x):
            return Output(2 * x, None)

    (row,) = xg.viz.summary(Model(), ones(2, 3)).rows
    assert (row.shapes, row.output_bytes) == ([(2, 3)], 24)
    with xg.viz.record():
        loss = Model()(xg.ones(3, requires_grad=True)).logits.sum()
    assert xg.viz.layers(loss).rows == [("Model", 2.0, 1.0)]


def test_a_lone_nan_in_a_large_tensor_is_counted():
    x = xg.ones(2**19)
    x[1] = float("nan")
    assert "1 NaN" in x._repr_html_()
