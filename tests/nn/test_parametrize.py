"""Parametrized weights agree with PyTorch's, and a write to a computed weight is never lost."""

import copy
import pickle

import numpy as np
import pytest
import torch

import xpgrad as xg
from xpgrad import nn
from xpgrad.nn.utils import parametrize


def parametrized(lib):
    class Scaled(lib.nn.Module):
        factor = 3

        def forward(self, x):
            return self.factor * x

        def right_inverse(self, x):
            return x / self.factor

    class Sum(lib.nn.Module):
        def forward(self, a, b):
            return a + b * b * b

        def right_inverse(self, x):
            return x - 1, lib.ones_like(x)

    layer = lib.nn.Linear(3, 2).double()
    for name, step in [("weight", Scaled()), ("weight", lib.nn.PReLU().double()), ("bias", Sum())]:
        lib.nn.utils.parametrize.register_parametrization(layer, name, step)
    return layer


def assert_same_state(ours, theirs):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for a, b in zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True):
        np.testing.assert_allclose(a, b)


@pytest.mark.parametrize("prepare", [lambda f: f, xg.compile])
def test_training_assigning_and_removing(prepare):
    def trainer(lib, layer):
        optimizer, cached = lib.optim.SGD(layer.parameters(), 0.01), lib.nn.utils.parametrize.cached

        def step(x):
            optimizer.zero_grad()
            with cached():
                (layer(x) * layer(x)).sum().backward()
            optimizer.step()

        return step

    ours, theirs = copy.deepcopy(parametrized(xg)), parametrized(torch)
    ours.load_state_dict(theirs.state_dict())
    step, their_step = prepare(trainer(xg, ours)), trainer(torch, theirs)
    for number, x in enumerate(np.random.default_rng(0).normal(size=(8, 4, 3))):
        for lib, layer in ((xg, ours), (torch, theirs)) if number == 4 else ():
            layer.bias = lib.tensor(x[0, :2])
            layer.parametrizations.weight[0].factor = 2
        step(x), their_step(torch.tensor(x))
    assert prepare is not xg.compile or step.explain().variants
    assert_same_state(ours, theirs)
    original = ours.parametrizations.weight.original
    for lib, layer in ((xg, ours), (torch, theirs)):
        for name in ("weight", "bias"):
            lib.nn.utils.parametrize.remove_parametrizations(layer, name)
    assert_same_state(ours, theirs)
    assert type(ours) is nn.Linear and ours.weight is original
    assert not parametrize.is_parametrized(ours)


def softplus(layer):
    return parametrize.register_parametrization(layer, "weight", nn.Softplus())


@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, softplus])
def test_a_computed_weight_is_current_and_read_only(wrap):
    layer = pickle.loads(pickle.dumps(wrap(nn.Linear(2, 2, bias=False)))).eval()
    for parameter in layer.parameters():
        parameter.data[0] += 1
    np.testing.assert_allclose(layer.weight.numpy(), layer(np.eye(2)).numpy().T, 1e-6)
    for write in (
        lambda: nn.init.normal_(layer.weight),
        lambda: layer.weight.data[0].fill(0),
        lambda: layer.weight.detach().fill(0),
        lambda: setattr(layer.weight, "data", xg.zeros((2, 2))),
    ):
        with pytest.raises(ValueError, match="weight_norm"):
            write()
    with pytest.raises((AttributeError, RuntimeError), match=r"computed|right_inverse"):
        layer.weight = nn.Parameter(np.eye(2))


def test_transforms_and_buffers():
    layer, x = softplus(nn.Linear(2, 1, bias=False)), xg.ones(2)
    loss = lambda weights: nn.functional_call(layer, weights, x).sum()  # noqa: E731
    key = "parametrizations.weight.original"
    assert xg.grad(loss)({key: xg.zeros((1, 2), "float32")})[key].tolist() == [[0.5, 0.5]]
    norm = parametrize.register_parametrization(nn.BatchNorm1d(2), "running_var", nn.Tanh())
    assert "parametrizations.running_var.original" in dict(norm.named_buffers())
    parametrize.remove_parametrizations(norm, "running_var", leave_parametrized=False)
    assert norm.get_buffer("running_var").tolist() == [1, 1]


def test_a_refused_parametrization_changes_nothing():
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="unsafe=True"):
        parametrize.register_parametrization(layer, "weight", nn.Flatten(0))
    with pytest.raises(ValueError, match="no parameter or buffer"):
        parametrize.register_parametrization(layer, "wieght", nn.Tanh())
    assert type(layer) is nn.Linear and list(layer.state_dict()) == ["weight", "bias"]
