"""Whole training steps equal NumPy's, use the kernels, and never wait for the GPU."""

import copy

import numpy as np
import pytest
from support.cuda_models import cnn, gpt, recurrent

import xpgrad as xg
from xpgrad import nn
from xpgrad.nn import functional as F


def stepper(task, device, dtype, autocast=None):
    xg.manual_seed(0)
    model, batch, make_optimizer = task(np.random.default_rng(0))
    model = copy.deepcopy(model).to(device, dtype)
    optimizer = make_optimizer(model.parameters())

    def step():
        x, y = (xg.asarray(array).to(device) for array in batch)
        optimizer.zero_grad()
        with xg.amp.autocast(device, autocast or "bfloat16", enabled=autocast is not None):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return model, step


def trained(*setting):
    model, step = stepper(*setting)
    return [step().item() for _ in range(4)], model.state_dict()


@pytest.mark.parametrize("task", [cnn, gpt, recurrent])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-11)])
def test_steps_equal_numpys(task, dtype, tolerance, order):
    expected_losses, expected = trained(task, "cpu", "float64")
    losses, state = trained(task, "cuda", dtype)
    assert losses[-1] < losses[0]
    np.testing.assert_allclose(losses, expected_losses, tolerance)
    for name, tensor in state.items():
        np.testing.assert_allclose(tensor.numpy(), expected[name].numpy(), 0, tolerance, True, name)


@pytest.mark.parametrize("task", [cnn, gpt, recurrent])
@pytest.mark.parametrize(("half", "tolerance"), [("float16", 5e-3), ("bfloat16", 4e-2)])
def test_mixed_precision_follows_numpy(task, half, tolerance):
    losses, _ = trained(task, "cuda", "float32", half)
    np.testing.assert_allclose(losses, trained(task, "cpu", "float64")[0], tolerance)


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
@pytest.mark.parametrize(
    ("task", "kernels"),
    [
        (cnn, "moment_parts normalize_backward activate_backward max_pool pool_backward"),
        (gpt, "gather scatter_add row_norm_backward random_bits masked_scale"),
        (recurrent, "lstm_cell_backward gru_cell_backward"),
    ],
)
def test_a_step_never_waits(task, kernels, autocast, emulated):
    _, step = stepper(task, "cuda", "float32", autocast)
    step()
    with emulated.waits() as waits, emulated.launches() as launches:
        step()
    assert waits == []
    names = [name.partition("<")[0] for name in launches]
    assert {*kernels.split(), "check_range", "class_loss_backward"} <= set(names)
    assert names.count("update") == 1


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, labels: F.l1_loss(x, 2 * x) + F.huber_loss(x, -x),
        lambda x, labels: F.binary_cross_entropy(F.sigmoid(x), xg.zeros_like(x)),
        lambda x, labels: F.nll_loss(x, labels, weight=abs(x[0]).detach()),
        lambda x, labels: (x * F.one_hot(labels, 4)).sum() + x[labels, labels].sum(),
        lambda x, labels: F.interpolate(x[None, None], scale_factor=1.5, mode="bilinear").sum(),
    ],
)
def test_other_losses_never_wait(loss, emulated):
    slopes = []
    for device in ("cpu", "cuda", "cuda"):  # the first use of a GPU makes its error slot
        x = xg.linspace(-2, 3, 12, device=device).reshape(3, 4)
        with emulated.waits() as waits:
            slopes.append(xg.grad(loss)(x, xg.asarray([0, 2, 2], device=device)))
    assert waits == []
    np.testing.assert_allclose(slopes[2].numpy(), slopes[0].numpy(), atol=1e-12)


@pytest.mark.parametrize("task", [cnn, gpt])
def test_steps_on_a_gpu_that_is_not_the_current_one(task, emulated):
    assert trained(task, "cuda:1", "float32")[0] == trained(task, "cuda:0", "float32")[0]
