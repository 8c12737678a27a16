"""Small changes and users' writes are not lost, in 16 bits either."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.core.trees import tree_map
from xpgrad.nn import functional as F

halves = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
modes = pytest.mark.parametrize("wrap", [lambda f: f, xg.compile], ids=["eager", "compiled"])
SLOW = {
    "SGD": {"momentum": 0.9999},
    "Adam": {"betas": (0.9999, 0.9999), "amsgrad": True},
    "RMSprop": {"alpha": 0.9999, "centered": True, "momentum": 0.9999},
    "Adagrad": {},
    "Adadelta": {"rho": 0.9999},
}


@pytest.fixture
def place(request):
    return "cpu" if request.config.getoption("--device") == "cpu" else "cuda"


def numbers(x):
    return x.astype(xg.float64).numpy()


@halves
@modes
@pytest.mark.parametrize("name", SLOW)
def test_optimizer_state_takes_small_steps(name, dtype, wrap, place):
    weight, exact = nn.Parameter(xg.ones(19, dtype=dtype).to(place)), torch.ones(19).double()
    ours = getattr(optim, name)([weight], lr=0.0, **SLOW[name])
    theirs = getattr(torch.optim, name)([exact], lr=0.0, **SLOW[name])

    @wrap
    def step(gradient):
        ours.zero_grad()
        (weight * gradient).sum().backward()
        ours.step()

    for size in [8.0] + [2.0**-8] * 11:
        step(xg.full(19, size, dtype=dtype).to(place))
        exact.grad = torch.full_like(exact, size)
        theirs.step()
    assert weight.dtype.name == dtype
    for key, expected in theirs.state[exact].items():
        if key != "step":
            assert_allclose(numbers(ours.state[weight][key]), expected, rtol=1e-5)


@halves
def test_a_half_precision_state_loads_and_then_decays(dtype):
    weight = nn.Parameter(xg.ones(1, dtype=dtype))
    optimizer, weight.grad = optim.Adam([weight]), xg.zeros(1, dtype=dtype)
    saved = {"step": 5, "exp_avg": xg.zeros(1, dtype=dtype), "exp_avg_sq": xg.ones(1, dtype=dtype)}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: saved}})
    for state in (optimizer.state[weight], tree_map(lambda x: x + 0, saved)):  # or from a pickle
        optimizer.state[weight] = state
        optimizer.step()
        assert_allclose(state["exp_avg_sq"].item(), 0.999, rtol=1e-6)


def test_a_custom_optimizer_gets_its_float32_state_back():
    weight = nn.Parameter(xg.ones(1, dtype="bfloat16"))
    optimizer = optim.Optimizer([weight], {})
    optimizer.state[weight]["master"] = xg.tensor(np.float32([1.001]))
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[weight]["master"].item() == np.float32(1.001)


@halves
def test_lbfgs_sums_in_float32(dtype):
    x = nn.Parameter(xg.full(3000, 6.0, dtype=dtype))
    optimizer = optim.LBFGS([x], line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := ((x.astype(xg.float32) - 2) ** 2).sum()).backward()
        return loss

    optimizer.step(closure)
    assert_allclose(numbers(x), 2, rtol=1e-2)


@halves
@modes
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("momentum", [1e-4, None])
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_take_small_steps(kind, momentum, affine, dtype, wrap, place):
    layer = kind(1, momentum=momentum, affine=affine, track_running_stats=True).to(place, dtype)
    call, mean, variance = wrap(layer), 0.0, 1.0
    for count, centre in enumerate([4.0, 1.0, 1.0, 2.0, 1.0], 1):
        x = xg.tensor([[[centre - 1, centre + 1]]], dtype=dtype).to(place)
        with xg.no_grad():
            assert call(x).dtype == x.dtype
        share = momentum or 1 / count
        mean, variance = mean + share * (centre - mean), variance + share * (2 - variance)
    assert_allclose([layer.running_mean.item(), layer.running_var.item()], [mean, variance], 1e-5)
    assert_allclose(
        numbers(layer.eval()(x))[0, 0], ([0, 2] - np.array(mean)) / variance**0.5, 0, 2e-2
    )


def test_running_statistics_keep_their_range_and_digits():
    layer = nn.BatchNorm1d(1)
    layer.running_var[...] = 1e6
    resumed = nn.BatchNorm1d(1, dtype=xg.float16)
    resumed.load_state_dict(layer.half().state_dict())
    assert_allclose(resumed.eval()(np.float16([[1000]])).item(), 1, 1e-3)
    state = {"running_mean": xg.ones(1, dtype="bfloat16")}
    layer = nn.BatchNorm1d(1, momentum=1e-3).bfloat16()
    layer.load_state_dict(state, strict=False, assign=True)
    layer(xg.zeros((2, 1)))
    assert_allclose(layer.running_mean.item(), 0.999, 1e-6)


def test_overlapping_patches_add_up_in_bfloat16():
    x = xg.ones((1, 1, 35, 35), dtype="bfloat16").requires_grad_()
    patches = F.unfold(x, 18)
    patches.sum().backward()
    assert x.grad.max().item() == F.fold(patches, 35, 18).max().item() == 18 * 18


def test_zero_grad_keeps_a_flat_buffer_connected():
    layer, flat = nn.Linear(2, 1, bias=False), xg.ones(3, dtype=xg.float32)
    layer.weight.grad = flat[:2].reshape(1, 2)
    layer.zero_grad(set_to_none=False)
    layer(xg.tensor([2.0, 3.0])).sum().backward()
    assert flat.tolist() == [2, 3, 1]


def test_a_gradient_that_two_optimizers_share_is_unscaled_once():
    w, scaler = nn.Parameter([1.0]), xg.amp.GradScaler()
    scaler.scale(w.sum()).backward()
    for optimizer in [optim.SGD([w], lr=0.25), optim.SGD([w], lr=0.5)]:
        scaler.step(optimizer)
    assert w.item() == 0.25


def test_a_fractional_milestone_counts():
    optimizer = optim.SGD([nn.Parameter(1.0)], lr=1.0)
    schedule = optim.lr_scheduler.MultiStepLR(optimizer, [1.5, 3, 3], 0.5)
    stored = copy.deepcopy(schedule)
    stored.milestones = {1.5: 1, 3: 2}  # as earlier releases pickled them
    stored = pickle.loads(pickle.dumps(stored))
    assert [stored.step() or stored.get_last_lr()[0] for _ in range(3)] == [1, 0.5, 0.125]
    assert [schedule.step() or schedule.get_last_lr()[0] for _ in range(3)] == [1, 0.5, 0.125]


def test_a_setting_that_is_assigned_to_the_optimizer_takes_effect():
    w = xg.ones(1).requires_grad_()
    optimizer = xg.optim.SGD([w], lr=1.0)
    optimizer.lr, w.grad = 0.25, xg.ones(1)
    optimizer.step()
    assert w.item() == 0.75
