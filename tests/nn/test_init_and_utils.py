"""Initial values, clipping and reparametrized weights against PyTorch's."""

import copy
import math

import numpy as np
import pytest
import torch
from nn.against_torch import assert_close, both, compare_results, normal
from scipy import stats

import xpgrad as xg
from xpgrad import nn


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("uniform_", (-1, 3)),
        ("normal_", (1, 3)),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", (2,)),
        ("kaiming_uniform_", (math.sqrt(5),)),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
        ("orthogonal_", (3,)),
    ],
)
def test_distribution(name, args):
    xg.manual_seed(0), torch.manual_seed(0)
    parameter = nn.Parameter(np.zeros((30, 100, 3), np.float32))
    assert getattr(nn.init, name)(parameter, *args) is parameter
    assert parameter.is_leaf and parameter.requires_grad and parameter.dtype == xg.float32
    theirs = getattr(torch.nn.init, name)(torch.zeros(30, 100, 3), *args)
    assert stats.ks_2samp(parameter.numpy().ravel(), theirs.ravel()).statistic < 0.025


@pytest.mark.parametrize(
    ("mean", "std", "a", "b"),
    [(0, 0.02, -2, 2), (1, 2, 0, 9), (0, 1, -0.1, 0.2), (0, 1, 30, math.inf), (5, 1, -9, 2)],
)
def test_truncated_normal(mean, std, a, b):
    xg.manual_seed(0)
    values = nn.init.trunc_normal_(xg.zeros((50, 100)), mean, std, a, b).numpy().ravel()
    law = stats.truncnorm((a - mean) / std, (b - mean) / std, mean, std)
    assert a <= values.min() and values.max() <= b
    assert stats.ks_1samp(values, law.cdf).statistic < 0.025


@pytest.mark.parametrize(
    ("name", "shape", "args"),
    [
        ("constant_", (2,), (0.5,)),
        ("ones_", (), ()),
        ("eye_", (3, 5), ()),
        ("dirac_", (6, 2, 3, 2), (2,)),
        ("dirac_", (2, 4, 3), ()),
    ],
)
def test_fixed_values(name, shape, args):
    ours, theirs = (getattr(lib.nn.init, name)(lib.full(shape, 7.0), *args) for lib in (xg, torch))
    assert ours.tolist() == theirs.tolist()


def test_gains():
    for args in [("conv_transpose2d",), ("tanh",), ("relu",), ("selu",), ("leaky_relu", 0.2)]:
        assert nn.init.calculate_gain(*args) == torch.nn.init.calculate_gain(*args)


def test_orthogonal_and_sparse(device):
    for shape in [(3, 5), (5, 3)]:
        q = nn.init.orthogonal_(xg.zeros(shape, device=device), 2).numpy()
        np.testing.assert_allclose(q @ q.T if len(q) == 3 else q.T @ q, 4 * np.eye(3), atol=1e-12)
    sparse = nn.init.sparse_(xg.ones((10, 4), device=device), 0.25).numpy()
    assert (sparse == 0).sum(0).tolist() == [3] * 4


def test_a_generator_and_a_slice_leave_the_rest_alone():
    before, bias = xg.get_rng_state(), nn.Parameter(np.zeros(4))
    for part in (bias[:2], bias.data[2:]):
        nn.init.normal_(part, generator=xg.Generator().manual_seed(1))
    assert bias.tolist()[:2] == bias.tolist()[2:] != [0, 0]
    assert xg.get_rng_state() == before


def with_gradients(lib, *gradients):
    parameters = [lib.nn.Parameter(lib.tensor(np.zeros_like(g))) for g in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = lib.tensor(gradient)
    return [*parameters, lib.nn.Parameter(lib.ones(1))]


@pytest.mark.parametrize("limit", [0.5, 100])
@pytest.mark.parametrize("order", [2, 1, 3.5, "inf"])
def test_clipping_by_norm(order, limit):
    ours, theirs = (with_gradients(lib, normal(3, 4), normal(), normal(5)) for lib in (xg, torch))
    norm = nn.utils.clip_grad_norm_(iter(ours + ours[:1]), limit, order)
    assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, limit, order), "float64")
    for a, b in zip(ours[:-1], theirs[:-1], strict=True):
        assert_close(a.grad, b.grad, "float64")


def test_clipping_edge_cases():
    large, _ = with_gradients(xg, np.float16([6e4, -6e4]))
    assert nn.utils.clip_grad_norm_(large, 1).item() == pytest.approx(6e4 * 2**0.5)
    nn.utils.clip_grad_value_([large, _], 0.5)
    assert large.grad.tolist() == [0.5, -0.5]
    broken = with_gradients(xg, np.ones(1), np.array([np.inf]))
    with pytest.raises(RuntimeError, match="inf"):
        nn.utils.clip_grad_norm_(broken, 1, error_if_nonfinite=True)
    assert broken[0].grad.item() == 1
    with pytest.warns(UserWarning, match="iterator is empty"):
        assert nn.utils.clip_grad_norm_(iter([]), 1).item() == 0


def test_parameters_as_one_vector():
    layer = nn.Linear(2, 1)
    nn.utils.vector_to_parameters([1, 2, 3], layer.parameters())
    vector = nn.utils.parameters_to_vector(layer.parameters())
    (vector**2).sum().backward()
    assert (vector.dtype, layer.weight.grad.tolist(), layer.bias.item()) == ("float32", [[2, 4]], 3)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("weight_norm", {}),
        ("weight_norm", {"dim": None}),
        ("weight_norm", {"dim": 2}),
        ("spectral_norm", {"n_power_iterations": 2}),
    ],
)
def test_reparametrized_weights(name, options):
    rng = np.random.default_rng(0)
    ours, theirs = (
        getattr(lib.nn.utils, name)(lib.nn.ConvTranspose1d(2, 3, 4).double(), **options)
        for lib in (xg, torch)
    )
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours = copy.deepcopy(ours)
    ours.load_state_dict(theirs.state_dict())
    for training in (True, False, None):
        if training is None:
            for lib, layer in ((xg, ours), (torch, theirs)):
                getattr(lib.nn.utils, f"remove_{name}")(layer)
            assert list(ours.state_dict()) == list(theirs.state_dict())
        x = both(normal(2, 5), "float64", rng)
        leaves = list(zip(ours.parameters(), theirs.parameters(), strict=True))
        results = ours.train(bool(training))(x[0]), theirs.train(bool(training))(x[1])
        compare_results(*results, [*leaves, x], "float64")
