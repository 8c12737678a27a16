"""Each layer against PyTorch's, and with inputs as users have them."""

import math

import array_api_strict
import numpy as np
import pandas as pd
import pytest
import torch
from nn.against_torch import assert_close, both, compare_results

import xpgrad as xg
from xpgrad import nn
from xpgrad.nn import functional as F

IMAGES = (3, 4, 7, 5)
LAYERS = [
    ("Linear", (5, 3), {}),
    ("Linear", (5, 1, False), {}),
    ("Conv2d", (4, 6, 3), {}),
    ("Conv2d", (4, 6, (2, 3), (2, 1), (0, 2), (1, 2), 2, False), {}),
    *(("Conv2d", (4, 2, (2, 3)), {"padding": padding, "padding_mode": mode})
      for mode in ("reflect", "replicate", "circular") for padding in ("same", (3, 1))),
    ("BatchNorm2d", (4,), {}),
    ("BatchNorm2d", (4, 0.01, None), {}),
    ("BatchNorm2d", (4,), {"momentum": 0.5, "affine": False}),
    ("BatchNorm2d", (4,), {"track_running_stats": False}),
    ("LayerNorm", (5,), {}),
    ("LayerNorm", ([7, 5], 0.1), {"bias": False}),
    ("LayerNorm", (5,), {"elementwise_affine": False}),
    ("MaxPool2d", (2,), {}),
    ("MaxPool2d", (3, 2, 1, (2, 1), False, True), {}),
    ("AdaptiveAvgPool2d", ((3, None),), {}),
    ("Flatten", (), {}),
    ("Flatten", (0, -2), {}),
    ("Embedding", (6, 3), {}),
    ("Embedding", (6, 3, -2, 1.0, 1.0, True), {}),
    ("Dropout", (0.0,), {}),
    ("GELU", ("tanh",), {}),
    *((name, (), {}) for name in ("GELU", "ReLU", "Tanh", "Sigmoid", "Identity")),
]  # fmt: skip
layers = pytest.mark.parametrize(("name", "args", "options"), LAYERS, ids=[c[0] for c in LAYERS])


def batch(name, rng):
    return rng.integers(6, size=(3, 5)) if name == "Embedding" else rng.normal(1, 2, IMAGES)


@layers
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_layer_matches_in_training_and_evaluation(name, args, options, dtype):
    rng = np.random.default_rng(0)
    ours, theirs = (getattr(library, name)(*args, **options) for library in (nn, torch.nn))
    assert [(k, v.shape, v.dtype.name) for k, v in ours.state_dict().items()] == [
        (k, v.shape, v.numpy().dtype.name) for k, v in theirs.state_dict().items()
    ]
    for parameter in theirs.parameters():
        parameter.data = torch.tensor(rng.standard_normal(parameter.shape, np.float32))
    ours.to(dtype).load_state_dict(theirs.double().state_dict())
    leaves = list(zip(ours.parameters(), theirs.parameters(), strict=True))
    for training in (True, True, False, True):
        x = both(batch(name, rng), dtype, rng)
        results = ours.train(training)(x[0]), theirs.train(training)(x[1])
        compare_results(*results, leaves + [x] * x[1].requires_grad, dtype)
        for key, value in theirs.state_dict().items():
            assert_close(ours.state_dict()[key], value, dtype)


@layers
def test_layer_gives_the_same_on_another_namespace(name, args, options):
    x, results = batch(name, np.random.default_rng(0)), []
    for place in [(np,), (array_api_strict, array_api_strict.Device("device1"))]:
        xg.manual_seed(0)
        with xg.use(*place) as device:
            layer = getattr(nn, name)(*args, **options).to(xg.float64)
        given = xg.tensor(x, device=device, requires_grad=x.dtype.kind == "f")
        out = layer(given)
        (out**3).sum().backward()
        tensors = [out, *(p.grad for p in layer.parameters()), *layer.buffers()]
        tensors += [given.grad] * given.requires_grad
        assert all(tensor.device == device for tensor in tensors)
        results.append(np.concatenate([tensor.numpy().ravel() for tensor in tensors]))
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-9)  # first drawn in float32


def test_loss_modules_pass_on_their_options():
    rng = np.random.default_rng(0)
    x, y, labels = (both(a, "float64", rng) for a in (*rng.random((2, 4, 3)), np.arange(4) % 3))
    weight = both(rng.random(3), "float64", rng, False)
    options = {"ignore_index": 1, "reduction": "sum", "label_smoothing": 0.1}
    ours = nn.CrossEntropyLoss(weight[0], **options)
    theirs = torch.nn.CrossEntropyLoss(weight[1], **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    compare_results(ours(x[0], labels[0]), theirs(x[1], labels[1]), [x], "float64")
    ours, theirs = nn.MSELoss(reduction="none"), torch.nn.MSELoss(reduction="none")
    compare_results(ours(x[0], y[0]), theirs(x[1], y[1]), [x, y], "float64")


@pytest.mark.parametrize("dtype", [None, xg.float64, xg.float16])
def test_initial_values_have_pytorchs_distributions(dtype):
    xg.manual_seed(0)
    affine = {
        50: nn.Linear(50, 2000, dtype=dtype),
        24: nn.Conv2d(8, 2000, (2, 3), groups=2, dtype=dtype),
    }
    for fan_in, layer in affine.items():
        for parameter in layer.parameters():
            assert parameter.dtype == (dtype or xg.float32)
            values = parameter.numpy().astype(float) * math.sqrt(fan_in)
            assert (values.min(), values.max()) == pytest.approx((-1, 1), abs=0.01)
            assert (values.mean(), values.var()) == pytest.approx((0, 1 / 3), abs=0.04)
    table = nn.Embedding(500, 100, padding_idx=0, dtype=dtype).weight.numpy().astype(float)
    assert not table[0].any()
    assert [(table[1:] ** n).mean() for n in (1, 2)] == pytest.approx([0, 1], abs=0.02)
    assert (table[1:] ** 4).mean() == pytest.approx(3, abs=0.15)
    for name in ("LayerNorm", "BatchNorm2d"):
        ours, theirs = getattr(nn, name)(3, dtype=dtype), getattr(torch.nn, name)(3)
        assert [x.tolist() for x in ours.state_dict().values()] == [
            x.tolist() for x in theirs.state_dict().values()
        ]


def test_complex_initial_values_have_both_parts():
    xg.manual_seed(0)
    for layer, variance in [
        (nn.Linear(100, 100, dtype=xg.complex64), 1 / 300),
        (nn.Embedding(100, 100, dtype=xg.complex128), 1 / 2),
    ]:
        weight = layer.weight.numpy()
        assert (weight.real.var(), weight.imag.var()) == pytest.approx((variance,) * 2, rel=0.05)


def read_only(array):
    array = np.array(array)
    array.flags.writeable = False
    return array


ROWS = [[1, 0.5], [0, -2.0], [1, 4.0]]


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        tuple(map(np.array, ROWS)),
        np.array(ROWS),
        np.array(ROWS, ">f4"),
        np.array(ROWS, np.float16),
        read_only(np.float32(ROWS)),
        xg.tensor(ROWS),
        pd.DataFrame(ROWS),
        pd.DataFrame(ROWS).astype({0: bool}),
        pd.DataFrame(ROWS).convert_dtypes(),
    ],
    ids=lambda rows: type(rows).__name__,
)
def test_rows_as_users_have_them(rows):
    layer = nn.Linear(2, 2)
    layer.load_state_dict({"weight": [[1, 2], [0, -1]], "bias": [0, 1]})
    out = layer(rows)
    loss = F.mse_loss(out, rows, reduction="sum")
    loss.backward()
    assert out.dtype == loss.dtype == layer.weight.grad.dtype == xg.float32
    assert out.tolist() == [[2, 0.5], [-4, 3], [9, -3]]
    assert layer.weight.grad.tolist() == [[18, 81], [-14, -76]]


@pytest.mark.parametrize(
    "make",
    [list, pd.Series, read_only, np.int32, np.uint8, np.uint64, lambda x: pd.Series(x, [2, 0, 1])],
)
def test_labels_as_users_have_them(make):
    table = np.log([[0.5, 0.25, 0.25], [0.1, 0.1, 0.8], [0.2, 0.4, 0.4]])
    labels = make([0, 2, 1])
    assert F.cross_entropy(table, labels).item() == pytest.approx(-math.log(0.5 * 0.8 * 0.4) / 3)
    assert F.embedding(labels, table).tolist() == table[[0, 2, 1]].tolist()


def test_uint8_label_is_not_taken_for_the_ignored_one():
    loss = F.cross_entropy(np.zeros((1, 200)), np.uint8([156]))  # -100 wraps around to 156
    assert loss.item() == pytest.approx(math.log(200))


def test_integer_images_feed_float_layers():
    image = np.full((2, 1, 3, 3), 255, np.uint8)
    layer = nn.Conv2d(1, 2, 3)
    assert layer(image).tolist() == layer(image.astype(np.float32)).tolist()
    assert nn.AdaptiveAvgPool2d(1)(image).ravel().tolist() == [255, 255]


def test_refilling_an_input_buffer_leaves_gradients_alone():
    layer, rows, labels = (
        nn.Linear(300, 2, bias=False),
        np.ones((1, 300), np.float32),
        np.array([0]),
    )
    layer.weight.data[...] = 0
    loss = F.cross_entropy(layer(rows), labels)
    rows[:], labels[:] = 7, 1
    loss.backward()
    assert layer.weight.grad.tolist() == [[-0.5] * 300, [0.5] * 300]


def test_per_example_gradients_through_a_model():
    xg.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(4, 2, 3), nn.BatchNorm2d(2).eval(), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(),
        nn.LayerNorm(4), nn.Linear(4, 3),
    ).to(xg.float64)  # fmt: skip
    images, labels = np.random.default_rng(0).standard_normal(IMAGES), np.array([2, 0, 1])
    slope = xg.grad(lambda image, label: F.cross_entropy(model(image[None]), label[None]))
    x = xg.tensor(images, requires_grad=True)
    F.cross_entropy(model(x), labels, reduction="sum").backward()
    with xg.no_grad():
        np.testing.assert_allclose(xg.vmap(slope)(images, labels), x.grad.numpy(), atol=1e-12)
