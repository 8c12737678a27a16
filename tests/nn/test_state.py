"""Containers, buffers, loading, and calling a module as a function of its state."""

import collections

import numpy as np
import pytest
import torch
from nn.against_torch import normal

import xpgrad as xg
from xpgrad import nn
from xpgrad.nn import functional as F


def containers(lib):
    nn, one = lib.nn, lib.ones(1)
    model = nn.ModuleDict({"z": nn.Linear(1, 1), "a": nn.ModuleList([None, nn.PReLU()])})
    model["named"] = nn.ParameterDict({"b": one, "a": nn.Parameter(one)})
    model["named"].update(collections.OrderedDict(y=one, x=one))
    model.update([("listed", nn.ParameterList([one, nn.Parameter(one)]))])
    model["listed"].append(one)
    model["chain"] = nn.Sequential(nn.PReLU(), nn.Tanh()) + nn.Sequential(nn.Linear(1, 1))
    model["chain"].pop(0)
    model.set_submodule("chain.0", nn.PReLU())
    model.count, model.cache = nn.Buffer(one), nn.Buffer(one, persistent=False)
    del model["z"], model["named"]["x"]
    return [
        list(model.state_dict()), list(model), len(model), "z" in model, len(model["a"]),
        model["a"][0], list(model["named"].keys()), len(model["listed"][1:]), list(model._modules),
        [name for name, _ in model.named_buffers()], model.get_buffer("cache") is model.cache,
        model.get_parameter("a.1.weight") is model["a"][1].weight, model["named"].get("q"),
    ]  # fmt: skip


def test_containers_act_as_in_pytorch():
    assert containers(xg) == containers(torch)


def test_a_partial_load_reports_what_was_left():
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1, affine=False))
    report = model.load_state_dict({"0.bias": [5], "head.bias": [1]}, strict=False)
    assert report.missing_keys == ["0.weight", "1.running_mean", "1.running_var"]
    assert (report.unexpected_keys, model[0].bias.tolist()) == (["head.bias"], [5])
    state = {key: x for key, x in model.state_dict().items() if "num_batches" not in key}
    assert repr(model.load_state_dict(state)) == "<All keys matched successfully>"


def test_assign_takes_the_dtype_of_the_state_and_keeps_ties():
    model = nn.Sequential(nn.Linear(1, 1, False), nn.Linear(1, 1, False))
    model[1].weight = weight = model[0].weight
    model.load_state_dict(dict.fromkeys(model.state_dict(), np.full((1, 1), 0.1)), assign=True)
    assert (weight.dtype, weight.item(), weight.requires_grad) == (xg.float64, 0.1, True)
    assert [x is weight for x in model.state_dict(keep_vars=True).values()] == [True, True]


def test_extra_state_is_saved_and_loaded():
    class Counter(nn.Module):
        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    source, target = nn.Sequential(Counter()), nn.Sequential(Counter())
    source[0].calls = 3
    assert source.state_dict() == {"0._extra_state": {"calls": 3}}
    target.load_state_dict(source.state_dict())
    assert target[0].calls == 3


def network():
    layers = nn.Conv1d(2, 4, 3, groups=2), nn.GroupNorm(2, 4), nn.SiLU(), nn.AvgPool1d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3)).double()


def test_per_example_gradients_equal_a_loop():
    model, x, labels = network(), normal(3, 2, 6), np.array([2, 0, 1])

    def loss(parameters, x, label):
        return F.cross_entropy(nn.functional_call(model, parameters, x[None]), label[None])

    found = xg.vmap(xg.grad(loss), in_axes=(None, 0, 0))(model.state_dict(), x, labels)
    assert all(p.grad is None for p in model.parameters())
    for i in range(3):
        model.zero_grad()
        F.cross_entropy(model(x[i : i + 1]), labels[i : i + 1]).backward()
        for name, parameter in model.named_parameters():
            np.testing.assert_allclose(found[name][i].numpy(), parameter.grad.numpy(), atol=1e-12)


def test_an_ensemble_trains_as_its_members_do():
    models = [nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double() for _ in range(3)]
    (parameters, buffers), x = nn.stack_module_state(models), normal(5, 3)

    def member(parameters, buffers):
        return nn.functional_call(models[0], (parameters, buffers), x, strict=True), buffers

    out, buffers = xg.vmap(member)(parameters, buffers)
    (out**3).sum().backward()
    for i, model in enumerate(models):
        (model(x) ** 3).sum().backward()
        for name, parameter in model.named_parameters():
            np.testing.assert_allclose(parameters[name].grad[i], parameter.grad, atol=1e-9)
        for name, buffer in model.named_buffers():
            np.testing.assert_allclose(buffers[name][i], buffer)


def test_a_tied_weight_is_replaced_under_all_its_names():
    model = nn.Sequential(nn.Linear(1, 1, False), nn.Linear(1, 1, False))
    model[0].weight = model[1].weight = nn.Parameter([[3.0]])

    def slope(parameters, **options):
        return xg.grad(lambda p: nn.functional_call(model, p, [1.0], **options).sum())(parameters)

    five = np.float32([[5]])
    assert slope({"1.weight": five})["1.weight"] == 10
    assert slope({"1.weight": five}, tie_weights=False)["1.weight"] == 3
    with pytest.raises(ValueError, match="tied"):
        slope({"0.weight": five, "1.weight": five})


@pytest.mark.parametrize(
    ("values", "options", "error", "cause"),
    [
        ({"wieght": [[1.0]]}, {}, KeyError, "wieght"),
        ({"weight": [[1.0]]}, {"strict": True}, KeyError, "bias"),
        ({"weight": np.ones((4, 1, 1))}, {}, xg.ShapeError, r"\(4, 1, 1\).*vmap"),
        ([{"bias": [1.0]}] * 2, {}, ValueError, "several values"),
        ({"bias": [1.0]}, {"kwargs": {"mask": 1}}, TypeError, "mask"),
    ],
)
def test_a_failed_functional_call_leaves_the_module_alone(values, options, error, cause):
    layer = nn.Linear(1, 1)
    weight, bias = layer.parameters()
    with pytest.raises(error, match=cause):
        nn.functional_call(layer, values, [1.0], **options)
    assert layer.weight is weight and layer.bias is bias


def test_a_functional_call_records_on_the_tape_and_shows_its_parameters():
    class Penalty(nn.Linear):
        def forward(self):
            return sum((p * p).sum() for p in self.parameters())

    leaf = xg.tensor([[3.0]], requires_grad=True)
    nn.functional_call(Penalty(1, 1), {"weight": 2 * leaf}).backward()
    assert leaf.grad.item() == 24


def tied_pair():
    model = nn.Sequential(nn.Linear(1, 2, bias=False), nn.Linear(1, 2, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_warn_of_a_state_in_which_they_differ():
    model = tied_pair()
    model.load_state_dict({"0.weight": [[1.0], [float("nan")]], "1.weight": [[1], [float("nan")]]})
    with pytest.warns(UserWarning, match="0.weight and 1.weight are tied") as caught:
        model.load_state_dict({"0.weight": [[1.0], [2.0]], "1.weight": [[1.0], [3.0]]})
    assert (model[0].weight.tolist(), caught[0].filename) == ([[1], [3]], __file__)


def test_a_tied_weight_that_was_saved_once_is_explained():
    with pytest.raises(RuntimeError, match=r"also fills \['1.weight'\]"):
        tied_pair().load_state_dict({"0.weight": [[1.0], [2.0]]})


def test_a_deleted_buffer_frees_its_name():
    model = nn.Module()
    model.register_buffer("cache", xg.ones(1))
    del model.cache
    model.cache = xg.ones(2)
    assert model.state_dict() == {}
