"""Slips that would leave weights untrained, unsaved or unfrozen give a warning."""

from collections import deque
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest

import xpgrad as xg
from xpgrad import nn

HOLDERS = [
    lambda layer: [layer],
    lambda layer: deque([layer]),
    lambda layer: SimpleNamespace(first=layer),
    lambda layer: [make_dataclass("Stage", ["layer"])(layer)],
]


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("method", ["parameters", "state_dict"])
def test_layers_in_plain_containers(holder, method):
    model, layer = nn.Module(), nn.Linear(1, 1)
    model.stages = holder(layer)
    with pytest.warns(UserWarning, match="stages") as caught:
        getattr(model, method)()
    assert caught[0].filename == __file__
    model.layer = layer
    assert len(list(getattr(model, method)())) == 2


class Scale(nn.Module):
    def __init__(self, make):
        self.requires_grad = True
        self.gain = make(nn.Parameter([1.0, 2.0]))

    def forward(self, x):
        self.last = self.gain * x
        return self.last


@pytest.mark.parametrize("make", [lambda p: 0.02 * p, lambda p: p.to(xg.float64)])
def test_a_parameter_that_is_lost_in_an_expression(make):
    with pytest.warns(UserWarning, match="Scale.gain was computed"):
        Scale(make)


@pytest.mark.parametrize("make", [lambda p: p, lambda p: p[::-1], lambda p: 2 * p.detach()])
def test_views_constants_and_kept_results_do_not_warn(make):
    assert Scale(make)(1.0).shape == (2,)


def test_freezing_a_module_by_assignment():
    layer = nn.Linear(1, 1)
    layer.requires_grad = False
    assert [p.requires_grad for p in layer.parameters()] == [False, False]


def test_clipping_what_are_no_parameters():
    with pytest.warns(UserWarning, match="gradients themselves"):
        nn.utils.clip_grad_norm_([xg.ones(2)], 1.0)
    with pytest.raises(TypeError, match="not a tuple"):
        nn.utils.clip_grad_norm_(nn.Linear(1, 1).named_parameters(), 1.0)
    assert nn.utils.clip_grad_norm_(nn.Linear(1, 1).requires_grad_(False).parameters(), 1.0) == 0


def test_losses_name_arguments_that_they_would_not_use():
    x = xg.ones((2, 2))
    with pytest.warns(UserWarning, match="ignore_index=0"):
        nn.functional.cross_entropy(x, x / 2, ignore_index=0)
    with pytest.raises(TypeError, match="then call it"):
        nn.MSELoss(x, x)
