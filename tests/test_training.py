"""A few training steps on any device equal those on NumPy."""

import copy

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.nn import functional as F


class Attender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(6, 8), nn.LayerNorm(8)
        self.mix, self.head = nn.Linear(8, 24, bias=False), nn.Linear(8, 3)

    def forward(self, tokens):
        x = self.tokens(tokens)
        heads = self.mix(self.norm(x)).reshape(*tokens.shape, 6, 4).swapaxes(1, 2)
        seen = F.scaled_dot_product_attention(*xg.split(heads, 3, axis=1), is_causal=True)
        return self.head(F.gelu(x + seen.swapaxes(1, 2).reshape(x.shape)).mean(1))


def cnn_task(rng):
    model = nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 6, 2, stride=2), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.Dropout(0.1), nn.Linear(6, 3)),
    )
    return model, rng.standard_normal((8, 1, 8, 8)), lambda p: optim.SGD(p, 0.1, momentum=0.9)


def attention_task(rng):
    return Attender(), rng.integers(6, size=(8, 5)), lambda p: optim.AdamW(p, 0.02, eps=1e-4)


def train(model, make_optimizer, inputs, labels, device):
    xg.manual_seed(1)
    model = copy.deepcopy(model).to(device)
    inputs, labels = (xg.asarray(x, device=device) for x in (inputs, labels))
    optimizer, losses = make_optimizer(model.parameters()), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-10)])
@pytest.mark.parametrize("task", [cnn_task, attention_task])
def test_training_equals_numpys(task, dtype, tolerance, device):
    """The reference runs in float64, so on NumPy itself this checks the float32 kernels."""
    xg.manual_seed(0)
    rng = np.random.default_rng(0)
    model, inputs, make_optimizer = task(rng)
    setting = make_optimizer, inputs, rng.integers(3, size=8)
    expected_losses, expected = train(model.to("float64"), *setting, "cpu")
    losses, state = train(model.to(dtype), *setting, device)
    assert losses[-1] < losses[0]
    np.testing.assert_allclose(losses, expected_losses, rtol=tolerance)
    for name, tensor in state.items():
        assert tensor.device == device
        np.testing.assert_allclose(
            tensor.numpy(), expected[name].numpy(), 0, tolerance, err_msg=name
        )
