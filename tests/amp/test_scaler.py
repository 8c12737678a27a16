"""GradScaler against PyTorch's."""

import numpy as np
import pytest
import torch

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.amp import GradScaler, autocast


def history(lib, slopes, **settings):
    """Two optimizers under one scaler, of which the first has its gradients looked at."""
    scaler = lib.amp.GradScaler("cpu", **settings)
    weights = [lib.nn.Parameter(lib.ones(2, dtype=lib.float32)) for _ in range(2)]
    optimizers, rows = [lib.optim.SGD([w], lr=0.1, momentum=0.5) for w in weights], []
    for step in slopes:
        for optimizer, w, slope in zip(optimizers, weights, step, strict=True):
            optimizer.zero_grad()
            scaler.scale((w * lib.asarray(slope)).sum()).backward()
        scaler.unscale_(optimizers[0])
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        rows.append(
            [scaler.get_scale(), *(x for w in weights for x in w.tolist() + w.grad.tolist())]
        )
    return rows, scaler.state_dict()


@pytest.mark.parametrize(
    "settings",
    [
        {"growth_interval": 3},
        {"init_scale": 1000.1, "growth_factor": 1.7, "backoff_factor": 0.3, "growth_interval": 2},
        {"init_scale": 2.0**126, "growth_factor": 8.0, "growth_interval": 1},
    ],
)
def test_steps_and_scales_follow_pytorch(settings):
    rng = np.random.default_rng(0)
    slopes = rng.uniform(-1, 1, (40, 2, 2)).astype(np.float32)
    slopes.flat[rng.choice(slopes.size, 9, replace=False)] = [np.inf, -np.inf, np.nan] * 3
    with np.errstate(all="ignore"):
        rows, state = history(xg, slopes, **settings)
    expected_rows, expected_state = history(torch, slopes, **settings)
    np.testing.assert_allclose(rows, expected_rows, rtol=1e-5, atol=1e-6)
    assert state == expected_state


@pytest.mark.parametrize(("enabled", "expected"), [(True, 1e-9), (False, 0)])
def test_scaling_rescues_a_gradient_that_float16_would_lose(enabled, expected):
    w, scaler = nn.Parameter([[1.0]]), GradScaler(enabled=enabled)
    optimizer = optim.SGD([w], lr=1)
    with autocast(dtype=xg.float16):
        loss = (xg.ones((1, 1), dtype=xg.float32) @ w).sum() * 1e-9
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert w.grad.item() == pytest.approx(expected, rel=1e-3, abs=0)


def test_several_losses_and_half_precision_ones_are_scaled():
    scaled = GradScaler().scale((xg.asarray(2, dtype=xg.float16), [xg.asarray(1.0)]))
    assert (type(scaled), scaled[0].item(), scaled[1][0].item()) == (tuple, 2**17, 2**16)


def test_the_state_survives_a_checkpoint(tmp_path):
    theirs = torch.amp.GradScaler("cpu", 8.0, 3.0, 0.25, 7).state_dict() | {"_growth_tracker": 5}
    xg.save(theirs, tmp_path / "scaler")
    scaler = GradScaler()
    scaler.load_state_dict(xg.load(tmp_path / "scaler"))
    for bad, cause in [({}, "disabled"), (theirs | {"scale": 2, "backoff_factor": 1}, "backoff")]:
        with pytest.raises(ValueError, match=cause):
            scaler.load_state_dict(bad)
    assert scaler.state_dict() == theirs


def test_calls_out_of_order_are_refused():
    w, scaler = nn.Parameter([1.0]), GradScaler()
    optimizer = optim.SGD([w], lr=1)
    with pytest.raises(RuntimeError, match="No loss was scaled"):
        scaler.step(optimizer)
    scaler.scale(w.sum()).backward()
    with pytest.raises(RuntimeError, match="no step"):
        scaler.update()
    with pytest.raises(RuntimeError, match="closure"):
        scaler.step(optimizer, w.sum)
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match=r"unscale_\(\) has already"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match=r"step\(\) has already"):
            call(optimizer)
    scaler.update(4.0)
    assert (w.item(), scaler.get_scale()) == (0, 4)


def test_float16_weights_are_refused():
    w, scaler = xg.ones(1, dtype=xg.float16, requires_grad=True), GradScaler(init_scale=2)
    scaler.scale(w.sum()).backward()
    with pytest.raises(ValueError, match="Keep the model in float32"):
        scaler.step(optim.SGD([w], lr=1))


@pytest.mark.parametrize(
    "setting",
    [{"init_scale": 0}, {"init_scale": 1e39}, {"growth_factor": 1}, {"growth_interval": 0}],
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(ValueError, match="must be a finite number"):
        GradScaler(**setting)
