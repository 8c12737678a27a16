"""A compiled step that tests a tensor gets a program for each outcome."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.nn import functional as F


def train(wrap, scales):
    xg.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))
    optimizer = optim.Adam(model.parameters(), 0.01)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        if loss > 9:
            loss = xg.log(loss)
        loss.backward()
        optimizer.step()
        if (model[0].bias.sum() * 0 + y.sum()) < 0:  # after the update, which must happen once
            return -loss
        return loss

    step, x = wrap(step), xg.random.random((8, 4))
    losses = [step(x, xg.ones((8, 1)) * scale).item() for scale in scales]
    return step, [*losses, *model[0].bias.tolist()]


@pytest.mark.parametrize("scales", [[1, 9] * 8, [1, 1, 1, 9, -1, 9, 1, -1, -1, 9, 1, 9, -1, 1]])
def test_a_training_step_takes_each_branch(scales, replays):
    step, found = train(xg.compile, scales)
    np.testing.assert_allclose(found, train(lambda f: f, scales)[1], rtol=1e-5, atol=1e-6)
    assert step.explain().variants == len(set(scales)) and len(replays) > 5


def test_generated_code_takes_each_branch():
    scales = [1, 1, 1, 1, -1, -1, -1, 1, -1]
    expected = train(lambda f: f, scales)[1]
    np.testing.assert_allclose(train(xg.compile, scales)[1], expected, rtol=1e-5, atol=1e-6)


def test_a_branch_that_prints_is_never_replayed(capsys):
    @xg.compile
    def f(x):
        if x.sum() < 0:
            print("negative")
        return x * 2

    with pytest.warns(RuntimeWarning, match="print"):
        for sign in 1, -1, -1, -1, -1, -1:
            np.testing.assert_array_equal(f(sign * np.ones(2)), [2 * sign] * 2)
    assert capsys.readouterr().out == "negative\n" * 5
