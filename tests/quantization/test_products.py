"""The quantized ops against NumPy on the rounded weights, on every kernel."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn
from xpgrad.adapters.numpy import native
from xpgrad.nn import functional as F
from xpgrad.quantization import fake_quantize, quantize

every_width = pytest.mark.parametrize("bits", [4, 8, 16])
needs_c = pytest.mark.skipif(not native.library(), reason="it needs the C kernels")


def exact_input(rng, *shape):
    """Numbers that rounding to 8 bits keeps: each run of 16 is bytes times a power of two."""
    x = rng.integers(-127, 128, shape).astype("float32")
    x[..., ::16] = rng.choice([-127, 127], x[..., ::16].shape)
    return x * 2.0 ** rng.integers(-9, -5, (*shape[:-1], 1)).astype("float32")


def rounded(layer, bits, group_size=32):
    return fake_quantize(layer.weight.detach(), bits, group_size).numpy().astype(float)


@every_width
@pytest.mark.parametrize("seed", range(14))
def test_linear(bits, seed):
    rng = np.random.default_rng(seed)
    rows = [(), (2,), (3,), (5,), (2, 7), (13,), (101,)][seed % 7]
    inputs, outputs = rng.choice([1, 7, 33, 128, 301]), rng.choice([1, 16, 37, 130])
    layer, size = nn.Linear(inputs, outputs, bias=seed % 2), int(rng.choice([16, 32, 48, 256]))
    x = exact_input(rng, *rows, inputs)
    expected = x @ rounded(layer, bits, size).T + (layer.bias.numpy() if seed % 2 else 0)
    small = quantize(layer, bits, group_size=size)
    for view in (x, np.asfortranarray(x), np.repeat(x, 2, -1)[..., ::2]):
        np.testing.assert_allclose(small(xg.asarray(view)).numpy(), expected, 0, 1e-5)
    np.testing.assert_array_equal(small.weight.numpy(), rounded(layer, bits, size))


@every_width
def test_more_rows_than_are_converted_at_once(bits):
    layer, x = nn.Linear(2050, 5, bias=False), exact_input(np.random.default_rng(0), 700, 2050)
    expected = x @ rounded(layer, bits).T
    np.testing.assert_allclose(quantize(layer, bits)(x).numpy(), expected, 0, 3e-5)


@every_width
def test_the_largest_products_do_not_saturate(bits):
    layer = nn.Linear(256, 2, bias=False)
    layer.weight.data[:] = np.float32([[127], [-127]])
    x = np.float32([[127], [-127]]).repeat(256, 1)
    np.testing.assert_array_equal(quantize(layer, bits)(x).numpy(), x @ rounded(layer, bits).T)


@every_width
def test_rounding_the_input_costs_little_and_rows_are_independent(bits):
    layer, x = nn.Linear(300, 40), np.random.default_rng(0).standard_normal((9, 300), "float32")
    small, expected = quantize(layer, bits), x @ rounded(layer, bits).T + layer.bias.numpy()
    found = small(x).numpy()
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)
    x[0, 5], x[1, 299], x[2], x[3] = np.nan, np.inf, 1e30, 0
    with np.errstate(invalid="ignore"):
        mixed = small(x).numpy()
    assert not np.isfinite(mixed[:2]).any() and np.isfinite(mixed[2:]).all()
    np.testing.assert_array_equal(mixed[3], layer.bias.numpy())
    np.testing.assert_array_equal(mixed[4:], found[4:])


@every_width
def test_any_array_library(bits, other_device):
    model = nn.Sequential(nn.Embedding(21, 35), nn.Linear(35, 18))
    tokens = np.array([[20, 0, 17]])
    table, weight = rounded(model[0], max(bits, 8)), rounded(model[1], bits)
    found = quantize(model.to(other_device), bits)(xg.tensor(tokens, device=other_device))
    assert found.device == other_device
    np.testing.assert_allclose(
        found.numpy(), table[tokens] @ weight.T + model[1].bias.numpy(), 0, 1e-5
    )


@pytest.mark.parametrize("bits", [8, 16])
def test_embedding(bits):
    layer, rows = nn.Embedding(35, 21), np.array([[34, 0, 3], [17, 17, 16]])
    small = quantize(layer, bits)
    for indices in (rows, rows.T, rows[0, 0], rows[:0], rows.astype("uint8")):
        np.testing.assert_array_equal(small(indices).numpy(), rounded(layer, bits)[indices])
    for bad in (35, -1):
        with pytest.raises(IndexError):
            small([bad])


def test_every_finite_bfloat16_survives(device):
    numbers = np.arange(2**16, dtype="uint16").view(xg.bfloat16).astype("float32")
    numbers = numbers[np.isfinite(numbers) & ((abs(numbers) > 2e-38) | (numbers == 0))]
    table = nn.Embedding.from_pretrained(numbers[:, None]).to(device)
    np.testing.assert_allclose(quantize(table, 16).weight.numpy()[:, 0], numbers, 3e-7)


@every_width
def test_derivatives_through_a_frozen_layer(bits):
    layer, rng = nn.Linear(40, 19), np.random.default_rng(0)
    small, weight = quantize(layer, bits), rounded(layer, bits)
    x, g = xg.tensor(exact_input(rng, 2, 3, 40), requires_grad=True), exact_input(rng, 2, 3, 19)
    small(x).backward(g)
    np.testing.assert_allclose(x.grad.numpy(), g @ weight, 0, 1e-5)
    np.testing.assert_allclose(small.bias.grad.numpy(), g.sum((0, 1)), 0, 1e-5)
    x = x.detach()
    np.testing.assert_allclose(xg.jacobian(small)(x[0, 0]).numpy(), weight, 0, 1e-6)
    np.testing.assert_allclose(xg.vmap(small)(x).numpy(), small(x).numpy(), 0, 1e-5)
    hessian = xg.hessian(lambda x: (small(x) ** 2).sum() / 2)(x[0, 0])
    np.testing.assert_allclose(hessian.numpy(), weight.T @ weight, 0, 1e-5)


CONVS = [
    (lambda: nn.Conv2d(3, 20, 7, 2, 3), (2, 3, 19, 16)),
    (lambda: nn.Conv2d(70, 66, 3, padding=1, bias=False), (1, 70, 6, 9)),
    (lambda: nn.Conv2d(16, 5, 1, 2), (3, 16, 5, 5)),
    (lambda: nn.Conv2d(1, 1, (2, 3), dilation=2, padding="same"), (1, 8, 7)),
    (lambda: nn.Conv2d(2, 4, 3, padding=(1, 2), padding_mode="reflect"), (2, 2, 5, 4)),
    (lambda: nn.Conv1d(5, 17, 4, 3, 2), (2, 5, 30)),
    (lambda: nn.Conv3d(2, 3, 2, padding=(1, 0, 1)), (2, 2, 3, 4, 5)),
]


@pytest.mark.parametrize(("make", "shape"), CONVS)
@pytest.mark.parametrize("low", [0, -100, -255])
def test_convolution(make, shape, low, device):
    conv, rng = make(), np.random.default_rng(0)
    x = rng.integers(low - 9, low + 265, shape) + rng.uniform(-0.4, 0.4, shape)
    sample = np.resize(np.float32([low, low + 255]), shape) / 64
    small = quantize(conv, calibration=[sample]).to(device)
    conv.weight.data = fake_quantize(conv.weight.detach())
    expected = conv.double()(x.round().clip(low, low + 255) / 64).numpy()
    np.testing.assert_allclose(small(xg.tensor(x / 64, device=device)).numpy(), expected, 0, 2e-5)
    np.testing.assert_allclose(small.weight.numpy(), conv.weight.numpy(), 1e-6)


def test_a_nan_pixel_shows_in_its_own_image_alone():
    x = np.random.default_rng(0).standard_normal((3, 2, 6, 6), "float32")
    small = quantize(nn.Conv2d(2, 4, 3), calibration=[x])
    expected = small(x).numpy()
    x[1, 0, 0, 0] = np.nan
    with np.errstate(invalid="ignore"):
        found = small(x).numpy()
    assert np.isnan(found[1, :, 0, 0]).all()
    np.testing.assert_array_equal(found[::2], expected[::2])


def test_the_gradient_of_a_convolution_passes_straight_through():
    x = np.random.default_rng(0).uniform(-1, 1, (2, 2, 6, 6)).astype("float32")
    small = quantize(nn.Conv2d(2, 4, 3), calibration=[1.1 * x])
    x[0, 0, 2, 2] = 5
    found = xg.grad(lambda x: small(x).sum())(xg.tensor(x)).numpy()
    expected = xg.grad(lambda x: F.conv2d(x, small.weight).sum())(xg.tensor(x)).numpy()
    np.testing.assert_allclose(found, expected * (x < 5), 0, 1e-5)


@needs_c
@every_width
def test_compiled_programs_need_no_python(bits):
    rng = np.random.default_rng(0)
    images, tokens = xg.tensor(rng.standard_normal((2, 3, 20, 20), "float32")), xg.arange(2)
    layers = nn.Conv2d(3, 24, 3, padding=1), nn.ReLU(), nn.Flatten(2), nn.Linear(400, 400)
    net = quantize(nn.Sequential(*layers, nn.ReLU()), bits, calibration=[images])
    table, adapter = quantize(nn.Embedding(5, 400), bits), nn.Linear(400, 400)

    def step(images, tokens):
        adapter.zero_grad()
        with xg.no_grad():
            features = net(images) + table(tokens)[:, None]
        net[3](adapter(features)).sum().backward()
        return features, adapter.bias.grad

    net.requires_grad_(False)
    compiled, expected = xg.compile(step), step(images, tokens)
    for _ in range(5):
        found = compiled(images, tokens)
    assert "Steps that run through the adapter:\n  none" in str(compiled.explain())
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-5, 1e-5)


@needs_c
def test_one_program_serves_every_batch_size():
    x = xg.random.normal(size=(9, 3, 6, 6)).astype(xg.float32)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)
    small = quantize(nn.Sequential(*layers), calibration=[x]).requires_grad_(False)
    compiled = xg.compile(small)
    for size in range(2, 10):
        np.testing.assert_array_equal(compiled(x[:size].copy()).numpy(), small(x[:size]).numpy())
    assert "Steps that run through the adapter:\n  none" in str(compiled.explain())
