"""Layers on empty input, and on more elements than 32 bits can count."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn
from xpgrad.nn import functional as F

LAYERS = {
    "softmax": lambda: nn.Softmax(-1),
    "gelu": nn.GELU,
    "relu": nn.ReLU,
    "dropout": nn.Dropout,
    "layer_norm": lambda: nn.LayerNorm(4),
    "rms_norm": lambda: nn.RMSNorm(4),
    "batch_norm": lambda: nn.BatchNorm1d(2).eval(),
    "group_norm": lambda: nn.GroupNorm(1, 2),
    "max_pool": lambda: nn.MaxPool1d(2),
    "average_pool": lambda: nn.AvgPool1d(2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_an_empty_batch(name):
    layer, x = LAYERS[name]().to("cuda"), xg.zeros((0, 2, 4), xg.float32, device="cuda")
    out = layer(x.requires_grad_())
    out.sum().backward()
    assert out.shape[:2] == (0, 2) and x.grad.shape == x.shape
    assert all(not p.grad.numpy().any() for p in layer.parameters())


def test_no_tokens():
    embedding, nothing = nn.Embedding(3, 2).to("cuda"), xg.zeros(0, int, device="cuda")
    loss = F.cross_entropy(embedding(nothing), nothing, reduction="sum")
    loss.backward()
    assert loss.item() == 0 and not embedding.weight.grad.numpy().any()


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "dropout"])
def test_the_end_of_a_huge_batch(name, request):
    """The emulator would take hours, so it runs only the test's own logic, on a small batch."""
    import cupy

    is_real = request.config.getoption("--device") == "cuda"
    if is_real and cupy.cuda.Device().mem_info[1] < 70 << 30:
        pytest.skip("it needs 70 GiB on the GPU")
    layer, tail = LAYERS[name]().to("cuda", xg.float16), xg.random.normal(size=(3, 2, 4))
    tail = tail.astype(xg.float16).to("cuda")
    x = xg.zeros(((1 << 28) + 3 if is_real else 99, 2, 4), xg.float16, device="cuda")
    x[-3:] = tail
    with xg.no_grad():
        np.testing.assert_allclose(layer(x)[-3:].numpy(), layer(tail).numpy(), 2e-3, 1e-3)
