"""Finding, moving, copying and loading a module's parts."""

import copy
import pickle

import array_api_strict
import numpy as np
import pytest
import torch

import xpgrad as xg
from xpgrad import nn, optim

OTHER_DEVICE = array_api_strict.Device("device1")


def nested(library):
    """Own state that is set after children, a shared layer, a tied weight and an unsaved buffer."""
    layers, model = library.nn, library.nn.Module()
    model.embed = layers.Embedding(5, 3)
    model.register_buffer("count", library.zeros(1))
    model.register_buffer("cache", library.zeros(1), persistent=False)
    shared = layers.Linear(3, 3)
    model.blocks = layers.ModuleList([layers.Sequential(shared, layers.BatchNorm2d(2)), shared])
    model.head = layers.Linear(3, 5, bias=False)
    model.head.weight = model.embed.weight
    model.gain = layers.Parameter(library.ones(1))
    model.register_parameter("absent", None)
    return model


def values(model):
    return {key: value.tolist() for key, value in model.state_dict().items()}


def tied():
    xg.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Tanh(), nn.Conv2d(2, 2, 1))
    model[3].weight = model[0].weight
    return model, optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def step(model, optimizer):
    optimizer.zero_grad()
    images = np.random.default_rng(0).standard_normal((3, 2, 2, 2)).tolist()
    (model(images) ** 2).mean().backward()
    optimizer.step()
    return np.concatenate([value.numpy().ravel() for value in model.state_dict().values()])


@pytest.mark.parametrize("walk", ["parameters", "buffers", "modules", "children"])
def test_names_and_order_are_pytorchs(walk):
    ours, theirs = (
        [name for name, _ in getattr(nested(x), f"named_{walk}")()] for x in (xg, torch)
    )
    assert ours == theirs


def test_state_dict_keys_are_pytorchs():
    assert list(nested(xg).state_dict()) == list(nested(torch).state_dict())


@pytest.mark.parametrize("kind", ["Sequential", "ModuleList"])
def test_containers_edit_as_pytorchs_do(kind):
    def edited(layers):
        make = [layers.Linear(n, 1, bias=False) for n in range(1, 10)].pop
        box = getattr(layers, kind)().extend([make(), make(), make()]).append(make())
        box.insert(1, make())
        box.insert(4, make())
        box[-2] = make()
        del box[0]
        box += getattr(layers, kind)().append(make())
        parts = box, box[1:4], box[::-2], box[-1], box[0]
        return len(box), [[(k, tuple(v.shape)) for k, v in p.state_dict().items()] for p in parts]

    assert edited(nn) == edited(torch.nn)


@pytest.mark.parametrize("index", [-9, -2, -1, 0, 2, 9])
def test_insert_is_a_lists(index):
    expected, new = [nn.ReLU(), nn.Tanh()], nn.GELU()
    modules = nn.ModuleList(expected).insert(index, new)
    expected.insert(index, new)
    assert [modules[i] for i in range(3)] == list(modules) == expected


def test_modes_freezing_and_apply_reach_every_part():
    model = nested(xg).eval().requires_grad_(False)
    assert not any(module.training for module in model.modules())
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert all(module.training for module in model.train().modules())
    seen = []
    model.apply(seen.append)
    assert (seen[0], seen[-1]) == (model.embed, model)
    assert "    (1): Linear(3, 3, bias=True)" in repr(model).splitlines()


def test_a_reference_to_the_owner_is_not_a_part():
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].owner = model
    assert list(model.state_dict()) == ["0.weight", "0.bias"]


def test_zero_grad():
    model, optimizer = tied()
    step(model, optimizer)
    model.zero_grad(set_to_none=False)
    assert model[0].weight.grad.ravel().tolist() == [0] * 4
    model.zero_grad()
    assert all(parameter.grad is None for parameter in model.parameters())


def test_parts_that_would_be_lost_are_reported():
    model = nn.Linear(1, 1)
    with pytest.raises(TypeError, match=r"Linear\.weight is a parameter"):
        model.weight = model.weight * 2
    model.extras = {"heads": [nn.Linear(1, 1)]}
    with pytest.warns(UserWarning, match=r"Linear\.extras is a plain dict"):
        model.parameters()


def test_parameter_copies_and_picks_its_dtype():
    source = np.ones(2)
    parameter = nn.Parameter(source)
    source[:] = 5
    assert (parameter.tolist(), parameter.dtype) == ([1, 1], xg.float64)
    assert nn.Parameter([1, 2]).dtype == nn.Parameter(1.0).dtype == xg.float32


def test_state_dict_is_a_read_only_snapshot():
    model, optimizer = tied()
    step(model, optimizer)
    snapshot, before = model.state_dict(), values(model)
    step(model, optimizer)
    model[1].reset_parameters()
    assert {key: value.tolist() for key, value in snapshot.items()} == before != values(model)
    with pytest.raises(ValueError, match="read-only"):
        snapshot["0.bias"][...] = 0
    model.load_state_dict(snapshot)
    step(model, optimizer)
    assert {key: value.tolist() for key, value in snapshot.items()} == before


def test_load_copies_and_keeps_dtypes():
    model, weight = nn.Linear(2, 1), np.float32([[1, 2]])
    keys = model.load_state_dict({"weight": weight, "other": 1}, strict=False)
    weight[:] = 0
    model.load_state_dict({"bias": np.float64([3])}, strict=False)
    assert keys == (["bias"], ["other"])
    assert values(model) == {"weight": [[1, 2]], "bias": [3]}
    assert all(p.dtype == xg.float32 and p.requires_grad and p.is_leaf for p in model.parameters())


def test_load_copies_pytorchs_tensors():
    model, theirs = nn.Linear(2, 1), torch.nn.Linear(2, 1).state_dict()
    model.load_state_dict(theirs)
    expected = {key: value.tolist() for key, value in theirs.items()}
    theirs["weight"].zero_()
    assert values(model) == expected


def test_load_into_a_broadcast_buffer():
    model = nn.Module()
    model.register_buffer("positions", xg.broadcast_to(xg.arange(2), (1, 2)))
    model.load_state_dict({"positions": [[3, 4]]})
    assert values(model) == {"positions": [[3, 4]]}


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"bias": np.ones(2)}, xg.ShapeError, r"bias has shape \(2,\).*\(1,\)"),
        ({"bias": 1.0}, xg.ShapeError, r"bias has shape \(\)"),
        ({"bias": np.array([1j])}, TypeError, "bias is complex128"),
        ({"bias": "1"}, TypeError, "bias in the state is not an array"),
        ({"bias": [1.0], "gain": 1}, RuntimeError, r"Unexpected keys: \['gain'\]"),
        ({}, RuntimeError, r"Missing keys: \['bias'\]"),
    ],
)
def test_failed_load_changes_nothing(change, error, cause):
    model = nn.Linear(2, 1)
    before = values(model)
    with pytest.raises(error, match=cause):
        model.load_state_dict({"weight": np.ones((1, 2))} | change)
    assert values(model) == before


def test_load_of_a_path_points_to_xg_load():
    with pytest.raises(TypeError, match=r"xg\.load"):
        nn.Linear(1, 1).load_state_dict("model.safetensors")


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        ((xg.float64,), {}),
        ((array_api_strict,), {"device": OTHER_DEVICE}),
        ((array_api_strict, "float64"), {"device": OTHER_DEVICE}),
    ],
)
def test_training_goes_on_after_a_move(targets, options):
    still, moved = tied(), tied()
    step(*still), step(*moved)
    model, probe = moved[0], xg.ones(1, "float32").to(*targets, **options)
    assert model.to(*targets, **options) is model
    for tensor in [*model.parameters(), model[0].weight.grad, model[1].running_var]:
        assert (tensor.dtype, tensor.device) == (probe.dtype, probe.device)
    assert model[1].num_batches_tracked.dtype == xg.int64
    assert model[0].weight is model[3].weight
    np.testing.assert_allclose(step(*moved), step(*still), atol=1e-6)
    model.to("cpu", xg.float32)
    np.testing.assert_allclose(step(*moved), step(*still), atol=1e-6)


def test_moving_leaves_the_callers_buffer_where_it_was():
    weight = xg.ones(2)
    loss = nn.CrossEntropyLoss(weight).to(xg.float32)
    assert (weight.dtype, loss.weight.dtype) == (xg.float64, xg.float32)


def test_to_refuses_integers():
    with pytest.raises(TypeError, match="int32"):
        nn.Linear(1, 1).to(xg.int32)


@pytest.mark.parametrize("place", [(np, None), (array_api_strict, OTHER_DEVICE)])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x, 5))])
def test_copies_train_on_alone_and_stay_tied(clone, place):
    with xg.use(*place) as device:
        original = tied()
    step(*original)
    model, optimizer = clone(original)
    assert model[0].weight is model[3].weight is optimizer.param_groups[0]["params"][0]
    assert type(model[0].weight) is nn.Parameter
    assert model[0].weight.device == device
    before = values(original[0])
    results = [step(model, optimizer) for _ in range(2)]
    assert values(original[0]) == before
    np.testing.assert_array_equal(results, [step(*original) for _ in range(2)])
