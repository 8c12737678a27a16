"""Linear layers and embeddings with quantized weights, against NumPy on the rounded weights."""

import numpy as np
import pytest
from support.cuda_kernels import kernel_for

import xpgrad as xg
from xpgrad import nn
from xpgrad.ops import quantized
from xpgrad.quantization import fake_quantize, quantize

pytestmark = [pytest.mark.usefixtures("order"), pytest.mark.parametrize("bits", [4, 8, 16])]
TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [((), 5, 3), ((2, 3), 150, 37), ((17,), 40, 16)], ids=str
)
def test_linear(bits, dtype, rows, inputs, outputs):
    layer = nn.Linear(inputs, outputs, bias=inputs > 5)
    small, rng = quantize(layer, bits).to("cuda", dtype), np.random.default_rng(0)
    x, g = (
        xg.tensor(rng.standard_normal((*rows, n, 2))).to("cuda", dtype)[..., 0]
        for n in (inputs, outputs)
    )
    weight = fake_quantize(layer.weight.detach(), bits).numpy().astype(float)
    arrays = [t if t is None else t.array for t in (x, small.codes, small.scales, small.bias)]
    settings = {"bits": bits, "outputs": outputs}
    out = kernel_for(quantized.quantized_linear)(*arrays, **settings)
    backward = kernel_for(quantized.quantized_linear.backward)
    dx = backward(g.array, *arrays, **settings, needs=(True, False, False, False))[0]
    bias = 0 if layer.bias is None else layer.bias.numpy()
    expected = x.numpy().astype(float) @ weight.T + bias, g.numpy().astype(float) @ weight
    for found, wanted in zip((out, dx), expected, strict=True):
        assert found.dtype == x.dtype
        np.testing.assert_allclose(found.get().astype(float), wanted, 0, TOLERANCES[dtype] * 2)


def test_embedding(bits):
    small = quantize(nn.Embedding(35, 21), bits)
    rows, table = np.array([[34, 0], [17, 17]]), small.weight.numpy()
    found = small.to("cuda")(xg.tensor(rows, device="cuda").T)
    np.testing.assert_array_equal(found.numpy(), table[rows.T])
    assert small(xg.zeros(0, int, device="cuda")).shape == (0, 21)


def test_a_compiled_model(bits):
    model = nn.Sequential(nn.Embedding(20, 32), nn.Linear(32, 5)).to("cuda")
    small = quantize(model, bits)
    compiled = xg.compile(small)
    with xg.no_grad():
        for first in range(5):
            tokens = xg.tensor([first, 19], device="cuda")
            np.testing.assert_array_equal(compiled(tokens).numpy(), small(tokens).numpy())
