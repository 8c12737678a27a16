"""Exported models pass ONNX's checker, and give our outputs in ONNX Runtime."""

import math
import re
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from op_cases import CASES
from support.derivatives import in_single_precision
from support.programs import random_program

import xpgrad as xg
from xpgrad import nn
from xpgrad.core.trees import tree_leaves, tree_map
from xpgrad.formats.onnx import model as translation
from xpgrad.nn import functional as F

OPTIONS = onnxruntime.SessionOptions()
OPTIONS.intra_op_num_threads, OPTIONS.log_severity_level = 1, 4


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def opened(path):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, OPTIONS, providers=["CPUExecutionProvider"])
    names = [x.name for x in onnx.load(path).graph.input]
    return lambda *args: session.run(None, dict(zip(names, tree_leaves(args), strict=True)))


def assert_agrees(run, function, *args, tolerance=2e-5):
    wanted = tree_leaves(function(*tree_map(xg.tensor, args)))
    for found, expected in zip(run(*args), wanted, strict=True):
        expected = xg.asarray(expected).numpy()
        np.testing.assert_allclose(found, expected, tolerance, tolerance, strict=True)


def check(path, model, make, example=2, batches=(1, 3, 8), **options):
    """Export at one batch size, and compare at others. `make(batch)` gives the arguments."""
    xg.onnx.export(model, make(example), path, dynamic_batch=True, **options)
    run = opened(path)
    for batch in batches:
        assert_agrees(run, model.eval() if isinstance(model, nn.Module) else model, *make(batch))
    return [node.op_type for node in onnx.load(path).graph.node]


def test_nan_is_not_skipped(path):
    def extremes(x):
        pooled = F.max_pool2d(x, 2)
        return (
            x.max(-1),
            x.min(-2),
            x.argmax(-1),
            x.argmin(-1),
            pooled,
            F.relu(x),
            xg.maximum(x, 0.5),
            xg.minimum(0.5, x),
        )

    x = floats(1, 2, 4, 40)
    xg.onnx.export(extremes, (x,), path)
    x.flat[[0, 45, 46, 119, 200]] = np.nan
    assert_agrees(opened(path), extremes, x)


@pytest.mark.parametrize("bad", [-1, 5])
def test_an_index_out_of_range_fails_in_the_runtime(bad, path):
    xg.onnx.export(nn.Embedding(5, 2), (np.array([0, 4]),), path)
    with pytest.raises(Exception, match="out of data bounds"):
        opened(path)(np.array([0, bad]))


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def batch_of(*shape):
    return lambda batch: (floats(batch, *shape),)


def shaken(model):
    """With no weight or statistic at a value that would hide a mix-up, such as 0 or 1."""
    rng = np.random.default_rng(0)
    state = {
        key: x + rng.uniform(0, 0.2, x.shape) if x.ndim else x
        for key, x in model.state_dict().items()
    }
    model.load_state_dict(state)
    return model


NAN_IN_A_MAXIMUM = {f"{name}-edges" for name in ("max", "min", "argmax", "argmin", "max_pool")}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_row_is_right_or_refused(case, path):
    arrays = case.arrays()
    if case.name in NAN_IN_A_MAXIMUM:  # ONNX leaves that to the runtime
        arrays = [np.where(np.isnan(x), 0, x) for x in arrays]
    with np.errstate(all="ignore"):
        arrays = arrays if case.no_float32 else in_single_precision(arrays)
        try:
            xg.onnx.export(case.function, tuple(arrays), path)
        except NotImplementedError as error:
            name = re.match(r"The op (\S+)", str(error))[1]
            assert name not in translation.TRANSLATIONS or "complex" in str(error)
        except xg.CaptureError:
            assert case.no_vmap or case.name == "lstsq"  # as its shapes depend on the data
        else:
            assert_agrees(opened(path), case.function, *arrays)


@pytest.mark.parametrize("example", [1, 2, 4, 6])
def test_mlp_whatever_the_examples_batch(path, example):
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(4, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Dropout(), nn.Linear(6, 2)
    )
    nodes = check(path, shaken(model), batch_of(2, 2), example, (0, 1, 2, 5, 33))
    assert nodes == ["Reshape", "Gemm", "BatchNormalization", "Gelu", "Gemm", "Identity"]
    saved = onnx.load(path).graph
    assert {"1.weight", "5.bias"} <= {x.name for x in saved.initializer}
    for end, name in (saved.input[0], "input"), (saved.output[0], "output"):
        assert (end.name, end.type.tensor_type.shape.dim[0].dim_param) == (name, "batch")


@pytest.mark.parametrize("example", [1, 3])
def test_cnn(path, example):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 2, padding="same", groups=4, bias=False), nn.AdaptiveAvgPool2d(1),
        nn.Flatten(), nn.Linear(4, 3), nn.LogSoftmax(1),
    )  # fmt: skip
    nodes = check(path, shaken(model), batch_of(3, 7, 6), example)
    assert nodes[:3] == ["Conv", "BatchNormalization", "Relu"]
    assert (nodes.count("MaxPool"), nodes.count("Conv")) == (2, 2)  # one pool looks for NaN


LAYERS = {
    (4, 7): """
        Conv1d(4,6,3,2,2,2,2) ConvTranspose1d(4,2,3,2,1,1) ConvTranspose1d(4,2,3,1,0,1,dilation=2)
        MaxPool1d(3,2,1,ceil_mode=True) MaxPool1d(2,4,1,3,ceil_mode=True) MaxPool1d(2,2,0,1,True)
        AvgPool1d(3,2,1,True,False) AdaptiveMaxPool1d(3) InstanceNorm1d(4,affine=True)
        BatchNorm1d(4,affine=False) BatchNorm1d(4,track_running_stats=False) RMSNorm(7)
        LayerNorm((4,7)) LayerNorm(7,bias=False) LayerNorm(7,elementwise_affine=False)
        Linear(7,2,False) PReLU(4) LeakyReLU(0.2) ELU(0.7) SELU() CELU(2) SiLU() Mish() ReLU6()
        Hardswish() Hardsigmoid() Hardtanh(-0.5,2) Softplus(2,1) GELU('tanh') GLU(1) Softsign()
        LogSigmoid() Softmax(0) Softmax(1) Tanh() Sigmoid() Unflatten(1,(2,2)) Flatten(0,1)
        Upsample(11,mode='linear') Dropout1d() RReLU() Softshrink() Threshold(0.1,3) LPPool1d(2,2)
    """,
    (4, 5, 6): """
        Conv2d(4,2,3,padding=(1,2),padding_mode='reflect') Conv2d(4,2,3,2,1,padding_mode='circular')
        ConvTranspose2d(4,6,(2,3),(2,3),(0,1),(1,2),2) MaxPool2d(3,2,1) AvgPool2d(2,ceil_mode=True)
        AvgPool2d(3,1,1) AdaptiveAvgPool2d((3,4)) GroupNorm(2,4) InstanceNorm2d(4)
        Upsample(scale_factor=2) Upsample((7,4),mode='bilinear',align_corners=True)
        Upsample(scale_factor=1.5,mode='bicubic') PixelShuffle(2) ZeroPad2d((1,0,2,-1))
        ReflectionPad2d(2) ReplicationPad2d(1) Unfold(2) LocalResponseNorm(2) ChannelShuffle(2)
    """,
    (2, 4, 3, 5): "Conv3d(2,3,2,padding=1) ConvTranspose3d(2,2,2,2) MaxPool3d(2) AvgPool3d(2,1,1)",
}


@pytest.mark.parametrize(
    ("shape", "layer"), [(shape, x) for shape, layers in LAYERS.items() for x in layers.split()]
)
def test_layer(path, shape, layer):
    check(path, shaken(eval(layer, vars(nn))), batch_of(*shape), batches=(1, 7))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "dropout": 0.5}),
        ("LSTM", {"proj_size": 2}),
        ("GRU", {"bidirectional": True}),
        ("RNN", {"nonlinearity": "relu", "bias": False}),
    ],
)
def test_recurrent(path, kind, options, batch_first):
    model = getattr(nn, kind)(3, 4, batch_first=batch_first, **options)
    make = batch_of(5, 3) if batch_first else lambda batch: (floats(5, batch, 3),)
    nodes = check(path, model, make, example=5 if batch_first else 1)
    assert (kind in nodes) == ("proj_size" not in options)


@pytest.mark.parametrize("example", [1, 2])
def test_the_batch_axes_of_further_inputs_are_found(path, example):
    def make(batch):
        return floats(batch, 4, 3), (floats(2, batch, 4), -floats(2, batch, 4))

    check(path, nn.LSTM(3, 4, 2, batch_first=True), make, example)
    assert [x.name for x in onnx.load(path).graph.input] == ["input", "hx_0", "hx_1"]
    check(path, nn.GRUCell(3, 4), lambda batch: (floats(batch, 3), floats(batch, 4)), example)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("example", [1, 4])
def test_transformer_with_masks(path, batch_first, example):
    def make(batch):
        src, tgt = (floats(batch, n, 4).swapaxes(0, 1 - batch_first) for n in (5, 4))
        padding = np.arange(5) >= np.arange(batch)[:, None]  # the first is nothing but padding
        return src, tgt, None, np.triu(np.ones((4, 4), bool), 1), None, padding

    check(path, nn.Transformer(4, 2, 1, 1, 8, batch_first=batch_first), make, example)


def test_a_stack_that_takes_the_time_first(path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 2)
    assert "Softmax" in check(path, model, lambda batch: (floats(3, batch, 4),), 3)


@pytest.mark.parametrize("transposes", [False, True])
def test_the_batch_is_what_a_time_first_layer_takes_for_it(path, transposes):
    embedding, lstm = nn.Embedding(5, 3), nn.LSTM(3, 2)

    def make(batch):
        return (
            np.random.default_rng(0).integers(5, size=(batch, 2) if transposes else (2, batch)),
        )

    check(path, lambda tokens: lstm(embedding(tokens.T if transposes else tokens))[0][-1], make)


class Language(nn.Module):
    def __init__(self):
        self.tokens, self.places = nn.Embedding(11, 4, padding_idx=0), nn.Embedding(50, 4)
        self.start = nn.Parameter(floats(1, 1, 4))
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, norm_first=True)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places(xg.arange(tokens.shape[1]))
        x = xg.concat([xg.broadcast_to(self.start, (len(x), 1, 4)), x], axis=1)
        x = self.layer(x, is_causal=True)
        return {"logits": F.linear(x, self.tokens.weight), "last": x[:, -1]}


@pytest.mark.parametrize("axis", [0, 1])
def test_language_model_with_any_batch_or_any_length(path, axis):
    def make(size):
        return (np.random.default_rng(size).integers(11, size=(size, 4)).swapaxes(0, axis),)

    check(path, Language(), make, 4, (1, 3, 20), batch_axes=axis)
    saved = onnx.load(path).graph
    assert [x.name for x in saved.output] == ["output_logits", "output_last"]
    assert sum(list(x.dims) == [11, 4] for x in saved.initializer) == 1


def filled(x):
    out = np.zeros((len(x), 2))
    out[:, 1] = np.asarray(x).sum(axis=1)
    return out


def written(x):
    out = xg.zeros((len(x), 5), x.dtype)
    out[:, 1:4] = x
    out[xg.arange(len(x)), x.argmax(axis=1)] += 10
    out[-1] = 3
    return out


@pytest.mark.parametrize("example", [1, 3])
@pytest.mark.parametrize(
    "function",
    [
        written,
        xg.lift(filled),
        lambda x: x - x.mean(axis=0) + x.sum() / x.size,
        lambda x: x.T.reshape(-1)[::-1],
        lambda x: x.reshape(3, -1) @ x,
        lambda x: (x[:, None] - x).reshape(-1, 3),
        lambda x: x[np.arange(len(x)), x.argmin(axis=1)],
        lambda x: xg.concat([x, np.ones((len(x), 2))], axis=1),
        lambda x: x + np.tile(np.arange(3), (len(x), 1)) + np.arange(len(x))[:, None],
        lambda x: x / len(x) + np.prod(x.shape),
        lambda x: x[::2] * len(x) ** 0.5 / math.sqrt(len(x) // 2 + len(x) % 3 + 1),
        lambda x: np.eye(len(x)) @ x,
        lambda x: np.einsum("bi,bj->bij", np.tanh(x), x),
        lambda x: xg.sort(x, axis=0)[1:],
        lambda x: F.normalize(x) + F.one_hot(x.argmax(axis=1), 3),
        lambda x: x / np.linalg.norm(x, axis=1, keepdims=True),
        lambda x: [getattr(xg.special, name)(x) for name in ("erf", "erfc", "ndtr", "expit")],
        lambda x: F.binary_cross_entropy(F.sigmoid(x), x > 0),
        xg.vmap(xg.grad(lambda row: xg.logsumexp(row * row))),
        xg.grad(lambda x: F.gelu(F.softmax(x, 1)).sum()),
        xg.checkpoint(lambda x: xg.sin(x) * 2),
        xg.custom_vjp(lambda x: xg.round(x)),
        xg.lift(lambda x: np.array([row * 2 for row in np.asarray(x).T])),
        lambda x: (x, x, xg.ones(2)),
    ],
)
def test_array_code(path, function, example):
    check(path, function, batch_of(3), example, (1, 2, 17))


@pytest.mark.parametrize("seed", range(44))
def test_random_programs_of_views_and_writes(path, seed):
    program, shapes = random_program(seed)
    rng = np.random.default_rng(seed)

    def make(*batch):
        return tuple(rng.uniform(-1, 1, (*batch, *shape)) for shape in shapes)

    if seed % 4:
        xg.onnx.export(partial(program, xg), make(), path)
        arrays = make()
        np.testing.assert_allclose(opened(path)(*arrays)[0], program(np, *arrays), atol=1e-9)
    else:
        check(path, xg.vmap(partial(program, xg)), make, batches=(1, 8), batch_axes=0)


def test_squeeze_keeps_a_batch_of_one(path):
    xg.onnx.export(lambda x: x[:, :1].squeeze(), floats(1, 3), path, dynamic_batch=True)
    assert opened(path)(floats(1, 3))[0].shape == (1,)


def test_static_export_fixes_the_shape_and_takes_python_loops(path):
    def function(x, scale):
        return xg.stack([row * scale for row in x])

    options = {"kwargs": {"scale": 2}, "input_names": ["rows"], "output_names": ["doubled"]}
    xg.onnx.export(function, (floats(3, 2),), str(path), **options)
    assert_agrees(opened(path), lambda x: x * 2, -floats(3, 2))
    assert onnx.load(path).graph.output[0].name == "doubled"
    with pytest.raises(Exception, match="invalid dimensions for input: rows"):
        opened(path)(floats(4, 2))


@pytest.mark.parametrize(
    "example", [[[1.0, 2.0]], pd.DataFrame([[1.0, 2.0]]), np.ones((2, 4))[:, ::-2]]
)
def test_examples_as_users_have_them(path, example):
    model = nn.Linear(2, 3)
    xg.onnx.export(model, (example,), path, dynamic_batch=True)
    assert_agrees(opened(path), model, floats(5, 2).astype(float))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float16", 1e-2)])
def test_other_precisions(path, dtype, tolerance):
    model = nn.Sequential(
        nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.GELU(), nn.MaxPool1d(2), nn.LayerNorm(4),
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.GRU(4, 2, batch_first=True),
    )  # fmt: skip
    model, x = shaken(model).to(dtype).eval(), floats(5, 2, 9).astype(dtype)
    xg.onnx.export(model, (x[:2],), path, dynamic_batch=True)
    assert_agrees(opened(path), model, x, tolerance=tolerance)


def test_a_model_on_another_device(path, other_device):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.LayerNorm(2)).to(other_device), floats(4, 3)
    xg.onnx.export(model, (xg.tensor(x[:2], device=other_device),), path, dynamic_batch=True)
    assert_agrees(opened(path), model.to("cpu"), x)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
def test_export_leaves_the_model_as_it_was(path, wrap):
    model = nn.Sequential(nn.Embedding(5, 3, max_norm=0.1), nn.BatchNorm1d(3), nn.Dropout().eval())
    before = model.state_dict()
    xg.onnx.export(wrap(model), (np.array([1, 2]),), path, dynamic_batch=True)
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert all((x == before[key]).all() for key, x in model.state_dict().items())
    assert_agrees(opened(path), model.eval(), np.array([4, 0, 3]))


class Counter(nn.Module):
    def __init__(self):
        self.register_buffer("calls", xg.zeros(1))

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    ("function", "error", "cause"),
    [
        (lambda x: x.cumprod(1), NotImplementedError, r"op cumprod \(from .*test_onnx.py:\d+"),
        (lambda x: abs(x * 1j), NotImplementedError, "op multiply .* complex"),
        (F.dropout, NotImplementedError, "training=self.training"),
        (lambda x: x if x.sum() > 0 else -x, xg.CaptureError, "truth test.*xg.where"),
        (lambda x: x / x.max().item(), xg.CaptureError, r"\.item\(\)"),
        (lambda x: x[x > 0], xg.CaptureError, "depends on the data"),
        (Counter(), xg.CaptureError, "buffer calls"),
        (lambda x: xg.stack(list(x)), xg.CaptureError, r"exact value of one at .*test_onnx.py:\d+"),
        (lambda x: x.reshape(2, 3), xg.CaptureError, "runs only at the lengths"),
        (lambda x: x * math.gamma(len(x)), NotImplementedError, "gamma of a free length"),
        (lambda x: x if len(x) else xg.ones(3), xg.CaptureError, "'batch': 0"),
        (lambda x: x[1] * 2 if len(x) < 4 else x[1], xg.CaptureError, "because of a test"),
        (lambda x: x * max(0.5, len(x) / 9), xg.CaptureError, "a test at .*test_onnx"),
        (lambda x: x[:8] * (len(x) != 100), xg.CaptureError, "'batch': 100"),
        (lambda x: x * 2 if len(x) == 1 else x, xg.CaptureError, "'batch': 1}.*test_onnx"),
        (lambda x: x * 2 if len(x) > 5000 else x, xg.CaptureError, "'batch': 5001"),
        (lambda x: x * 2 if len(x) > 10**9 else x, xg.CaptureError, "because of a test"),
        (lambda x: x * 2 if len(x) % 7 == 3 else x, xg.CaptureError, "because of a test"),
        (lambda x: x * 2 if len(x) * 3 == 300 else x, xg.CaptureError, "'batch': 100}"),
        (lambda x: x * 2 if (len(x) + 1) % 9000 == 0 else x, xg.CaptureError, "'batch': 8999}"),
        (lambda x: x * 2 if len(x) * 3 == 30000 else x, xg.CaptureError, "a test at .*test_onnx"),
        (lambda x: x * 2 if len(x) / 8 == 777.0 else x, xg.CaptureError, "a test at .*test_onnx"),
        (lambda x: np.tri(len(x)) @ x, xg.CaptureError, "exact value"),
        (lambda x: None, TypeError, "returns no tensor"),
        (lambda x: "cat", TypeError, "must return arrays"),
    ],
)
def test_what_cannot_be_exported_raises_and_keeps_the_old_file(path, function, error, cause):
    path.write_bytes(b"old")
    with pytest.raises(error, match=cause):
        xg.onnx.export(function, (np.zeros((2, 3), "float32"),), path, dynamic_batch=True)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
    assert not isinstance(function, Counter) or function.calls == 0


def test_an_op_on_weights_alone_needs_no_translation(path):
    weight = nn.Parameter(floats(3))
    check(path, lambda x: x * weight.cumprod(), batch_of(3))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch_axes": 1}, "needs dynamic_batch"),
        ({"dynamic_batch": True, "batch_axes": [0]}, r"each of the inputs \['x', 'y'\]"),
        ({"dynamic_batch": True, "batch_axes": [0, 1]}, "one batch size"),
        ({"dynamic_batch": True, "batch_axes": 2}, "Axis 2"),
        ({"dynamic_axes": {"z": [0]}}, r"\['z'\], which are not among"),
        ({"dynamic_axes": {"x": {0: "n"}, "y": {1: "n"}}}, "named 'n' need one length"),
        ({"dynamic_axes": {"x": [0]}, "dynamic_batch": True}, "not both"),
        ({"input_names": "xy"}, "a list with a name for each"),
        ({"output_names": ["x"]}, "distinct names"),
    ],
)
def test_bad_options(path, options, cause):
    with pytest.raises(ValueError, match=cause):
        xg.onnx.export(lambda x, y: x + y, (floats(2, 3), floats(2, 3)), path, **options)


def test_a_list_of_arguments_is_refused(path):
    with pytest.raises(TypeError, match="as a tuple"):
        xg.onnx.export(nn.Linear(3, 2), [floats(2, 3)], path)


def test_weights_beyond_the_formats_limit_go_in_a_second_file(path, monkeypatch):
    monkeypatch.setattr(translation, "LARGEST_FILE", 5000)
    model = nn.Sequential(nn.Linear(33, 50), nn.Linear(50, 41))
    for _ in range(2):
        check(path, model, batch_of(2, 33))
    assert path.stat().st_size < 2000 and path.with_name("model.onnx.data").stat().st_size > 14000


def test_a_text_encoder_with_any_batch_and_any_length(path):
    model = Language().eval()

    def encode(tokens, mask):
        assert tokens.shape == mask.shape and tokens.shape[1] <= 50
        return (model(tokens)["logits"][:, 1:] * mask[..., None]).sum(1) / tokens.shape[1]

    def make(*shape):
        return np.random.default_rng(0).integers(11, size=shape), floats(*shape)

    both = {0: "batch", -1: "length"}
    axes = {"tokens": both, "mask": both, "output": {0: "rows"}}
    xg.onnx.export(encode, make(1, 4), path, dynamic_axes=axes)
    for shape in (1, 1), (4, 4), (3, 50), (9, 1):
        assert_agrees(opened(path), encode, *make(*shape))
    saved = onnx.load(path).graph
    dims = [
        [d.dim_param for d in x.type.tensor_type.shape.dim] for x in (*saved.input, *saved.output)
    ]
    assert dims == [["batch", "length"], ["batch", "length"], ["rows", ""]]
    constants = {x.name for x in saved.initializer}
    assert sum(x.op_type == "MatMul" and x.input[1] in constants for x in saved.node) >= 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[-3:] * 2,
        lambda x: x[10:] * 2,
        lambda x: x[:12].mean(0),
        lambda x: x[:-12:-2] * 2,
        lambda x: x[len(x) - 3 : 8 - len(x) : 3] * 2,
        lambda x: x[: min(len(x), 4)] / max(len(x), 2),
    ],
)
def test_bounds_are_clamped_when_the_file_runs(path, function):
    check(path, function, batch_of(3), example=6, batches=(1, 2, 3, 10, 11, 13, 70))


def test_a_cache_that_is_empty_in_the_example(path):
    def attend(x, past):
        keys = xg.concat([past, x])[-8:]
        return F.scaled_dot_product_attention(x, keys, keys), keys

    xg.onnx.export(attend, (floats(3, 4), floats(0, 4)), path, dynamic_axes={"x": [0], "past": [0]})
    for new, old in (3, 0), (1, 0), (1, 5), (4, 20):
        assert_agrees(opened(path), attend, floats(new, 4), floats(old, 4))


@pytest.mark.parametrize(
    "layer",
    [
        "Conv2d(2,3,3,2,1)",
        "Conv2d(2,3,3,1,1,padding_mode='reflect')",
        "ConvTranspose2d(2,3,3,2)",
        "MaxPool2d(2)",
        "MaxPool2d(3,2,1,ceil_mode=True)",
        "lambda x: functional.avg_pool2d(x, x.shape[2:]) * functional.max_pool2d(x, x.shape[2:])",
    ],
)
def test_images_of_any_size(path, layer):
    model = eval(layer, vars(nn))
    xg.onnx.export(
        model, floats(1, 2, 8, 8), path, dynamic_axes={"x": [0, 2, 3]}, input_names=["x"]
    )
    for shape in (1, 2, 2, 3), (3, 2, 9, 14):
        assert_agrees(opened(path), model, floats(*shape))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_shifts(path, dtype):
    x = np.array([[0], [1], [-1], [-77], [100]]).astype(dtype)
    counts = np.array([0, 1, 7, 8, 31, 63, 64, 100], dtype)
    xg.onnx.export(lambda x, n: (x << n, x >> n), (x, counts), path)
    np.testing.assert_array_equal(opened(path)(x, counts), [x << counts, x >> counts], strict=True)
