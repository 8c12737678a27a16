"""The optimizers against PyTorch's, and their state."""

import array_api_strict
import numpy as np
import pytest
import torch

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.core.adapters import ExtraKernel
from xpgrad.core.trees import tree_map
from xpgrad.nn import functional as F

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": np.float64(0.1), "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"lr": 0.1, "betas": (0.0, 0.0), "weight_decay": 0.1, "maximize": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "betas": (0.8, 0.7), "weight_decay": 3, "amsgrad": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.7, "eps": 0.1, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"maximize": True}),
    ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.6, "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
]
settings = pytest.mark.parametrize(("name", "options"), SETTINGS)
SHAPES = [(), (0, 2), (37,), (5, 19), (3, 2, 3, 3)]


class Run:
    """An optimizer of either library, with two groups, which is fed the same gradients."""

    def __init__(self, library, name, options, dtype="float64"):
        self.library, self.dtype = library, getattr(library, dtype, dtype)
        rng = np.random.default_rng(0)
        self.parameters = [library.nn.Parameter(self.draw(rng, shape)) for shape in SHAPES]
        groups = [{"params": self.parameters[:3]}, {"params": self.parameters[3:], "lr": 0.05}]
        self.optimizer = getattr(library.optim, name)(groups, **options)

    def draw(self, rng, shape):
        array = rng.standard_normal(shape[::-1], np.float32).T  # not in C order
        return self.library.tensor(array, dtype=self.dtype)

    def train(self, steps):
        for step in steps:
            rng = np.random.default_rng(step + 1)
            self.optimizer.zero_grad()
            for number, parameter in enumerate(self.parameters):
                if (step + number) % 4:  # one without a gradient is skipped
                    parameter.grad = self.draw(rng, tuple(parameter.shape))
            self.optimizer.param_groups[1]["lr"] *= 0.9
            self.optimizer.step()
        return np.concatenate([np.ravel(parameter.tolist()) for parameter in self.parameters])


def plain(tree):
    return tree_map(lambda x: x.tolist() if hasattr(x, "tolist") else x, tree)


@settings
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 3e-6)])
def test_steps_match_pytorch(name, options, dtype, tolerance):
    ours, theirs = Run(xg, name, options, dtype), Run(torch, name, options)
    np.testing.assert_allclose(ours.train(range(8)), theirs.train(range(8)), 0, tolerance)
    assert all(p.dtype == dtype and p.is_leaf and p.requires_grad for p in ours.parameters)
    assert len(ours.optimizer.state) == len(theirs.optimizer.state)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 5e-3), ("bfloat16", 4e-2)])
def test_half_precision_stays_half(name, dtype, tolerance):
    options = {"lr": 0.1} | ({"momentum": 0.9} if name == "SGD" else {"eps": 0.01})
    ours, theirs = Run(xg, name, options, dtype), Run(torch, name, options)
    np.testing.assert_allclose(ours.train(range(3)), theirs.train(range(3)), 0, tolerance)
    assert {parameter.dtype.name for parameter in ours.parameters} == {dtype}


@settings
def test_steps_on_another_namespace(name, options):
    with xg.use(array_api_strict, array_api_strict.Device("device1")) as device:
        run = Run(xg, name, options)
    run.draw = lambda *args: Run.draw(run, *args).to(device)
    for parameter in run.parameters:
        parameter.data = parameter.to(device)
    np.testing.assert_allclose(run.train(range(3)), Run(torch, name, options).train(range(3)))
    assert all(parameter.device == device for parameter in run.parameters)


@settings
@pytest.mark.parametrize(("source", "target"), [(xg, torch), (torch, xg)], ids=["out", "in"])
def test_state_is_exchanged_with_pytorch(name, options, source, target):
    first, second = Run(source, name, options), Run(target, name, {})
    first.train(range(3))
    for theirs, ours in zip(first.parameters, second.parameters, strict=True):
        ours.data = target.tensor(theirs.detach().numpy())
    state = first.optimizer.state_dict()
    if target is torch:
        state = tree_map(lambda x: torch.tensor(x.numpy()) if type(x) is xg.Tensor else x, state)
    second.optimizer.load_state_dict(state)
    np.testing.assert_allclose(second.train(range(3, 6)), first.train(range(3, 6)), 0, 1e-12)


@settings
def test_snapshot_outlasts_later_steps(name, options):
    run = Run(xg, name, options, "float32")
    run.train(range(3))
    snapshot = run.optimizer.state_dict()
    before = plain(snapshot)
    run.train(range(3, 5))
    run.optimizer.load_state_dict(snapshot)
    assert plain(run.optimizer.state_dict()) == before
    run.train(range(5, 7))
    assert plain(snapshot) == before


@settings
def test_resumed_run_equals_unbroken_run(name, options, tmp_path):
    rng = np.random.default_rng(0)
    images, labels = rng.standard_normal((6, 2, 5, 5)), rng.integers(3, size=6)

    def start(**options):
        model = nn.Sequential(
            nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten(), nn.Linear(27, 3)
        )
        return model, getattr(optim, name)(model.named_parameters(), **options)

    def train(model, optimizer):
        xg.manual_seed(1)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
        return plain([model.state_dict(), optimizer.state_dict()])

    xg.manual_seed(0)
    unbroken, resumed = start(**options), start()
    train(*unbroken)
    xg.save([part.state_dict() for part in unbroken], tmp_path / "run")
    for part, state in zip(resumed, xg.load(tmp_path / "run"), strict=True):
        part.load_state_dict(state)
    assert train(*resumed) == train(*unbroken)


def with_gradient(*values):
    parameter = nn.Parameter(values)
    parameter.grad = xg.ones_like(parameter)
    return parameter


@settings
def test_step_leaves_gradients_and_saved_values_alone(name, options):
    parameter = with_gradient(3.0, 4.0)
    optimizer = getattr(optim, name)([parameter], **options)
    loss = (parameter * parameter).sum()
    optimizer.step(), optimizer.step()
    loss.backward()
    assert parameter.grad.tolist() == [1 + 6, 1 + 8]


def test_centred_rmsprop_survives_a_steady_gradient():
    """The variance is then zero, and rounding takes the difference that gives it below zero."""
    parameter = nn.Parameter(xg.zeros(200, xg.float32))
    parameter.grad = np.linspace(0.1, 1, 200)
    optimizer = optim.RMSprop([parameter], alpha=0.5, centered=True)
    for _ in range(40):
        optimizer.step()
    assert (parameter < 0).all()


@settings
def test_an_adapter_can_update_all_parameters_in_one_call(name, options, monkeypatch):
    run, sizes = Run(xg, name, options), []
    op = run.optimizer._op

    def many(calls, **params):
        sizes.append(len(calls))
        return [op(*arguments, **params) for arguments in calls]

    expected = Run(xg, name, options).train(range(3))
    monkeypatch.setitem(run.parameters[0].device.adapter.kernels, ExtraKernel(op, "many"), many)
    np.testing.assert_array_equal(run.train(range(3)), expected)
    assert sizes == [3, 4, 4]


def test_closure_runs_with_the_tape_on():
    parameter = nn.Parameter(3.0)

    def closure():
        loss = parameter * parameter
        loss.backward()
        return loss

    with xg.no_grad():
        loss = optim.SGD([parameter], lr=0.25).step(closure)
    assert (loss.item(), parameter.item()) == (9, 1.5)


def test_gradient_replaced_through_data_keeps_the_parameters_dtype():
    parameter = with_gradient(1.0)
    parameter.grad.data = np.float64([2.0])
    optim.SGD([parameter], lr=0.25).step()
    assert (parameter.tolist(), parameter.dtype) == ([0.5], xg.float32)


def resize(optimizer, parameter):
    parameter.data = np.float32([1, 2, 3])
    parameter.grad = xg.ones_like(parameter)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (resize, r"shape \(3,\).*exp_avg has \(2,\)"),
        (lambda _, p: setattr(p.grad, "data", np.float32([1])), r"\(2,\), not \(1,\)"),
        (lambda o, _: o.param_groups[1].update(lr=-1), "lr.*-1"),
        (lambda o, _: o.param_groups[1].update(lr=np.nan), "lr.*nan"),
    ],
)
def test_failed_step_changes_nothing(spoil, cause):
    parameters = [with_gradient(1.0, 2.0) for _ in range(3)]
    optimizer = optim.Adam([{"params": parameter} for parameter in parameters])
    optimizer.step()
    spoil(optimizer, parameters[1])
    before = plain([parameters, optimizer.state_dict()["state"]])
    with pytest.raises(ValueError, match=cause):
        optimizer.step()
    assert plain([parameters, optimizer.state_dict()["state"]]) == before


def stepped(kind, *parameters, **options):
    optimizer = kind(parameters or [with_gradient(1.0, 2.0)], **options)
    optimizer.step()
    return optimizer


def scalar_state():
    parameter = nn.Parameter(1.0)
    parameter.grad = 1.0
    return stepped(optim.Adam, parameter).state_dict()


def renumbered():
    state = stepped(optim.Adam).state_dict()
    return state | {"state": {"0": state["state"][0]}}  # as JSON would leave it


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (lambda: stepped(optim.SGD).state_dict(), "no state of Adam.*betas"),
        (lambda: stepped(optim.Adam, with_gradient(1.0)).state_dict(), r"\(1,\).*\(2,\)"),
        (scalar_state, r"exp_avg has shape \(\)"),
        (lambda: optim.Adam(nn.Linear(1, 1).parameters()).state_dict(), r"\[2\].*\[1\]"),
        (renumbered, r"\['0'\]"),
        (lambda: nn.Linear(1, 1).state_dict(), "param_groups"),
    ],
)
def test_failed_load_changes_nothing(state, cause):
    optimizer = stepped(optim.Adam, lr=0.5)
    before = plain(optimizer.state_dict())
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(state())
    assert plain(optimizer.state_dict()) == before


def test_adamw_stays_decoupled_with_adams_or_an_older_state():
    optimizer, state = stepped(optim.AdamW), stepped(optim.Adam, lr=0.5).state_dict()
    optimizer.load_state_dict(state)
    assert optimizer.param_groups[0]["decoupled_weight_decay"]
    del state["param_groups"][0]["decoupled_weight_decay"], state["param_groups"][0]["maximize"]
    optimizer = stepped(optim.AdamW)
    optimizer.load_state_dict(state)
    assert optimizer.param_groups[0].items() >= {"lr": 0.5, "decoupled_weight_decay": True}.items()


def test_a_subclass_keeps_state_of_any_kind():
    parameter = with_gradient(1.0, 2.0)
    first, second = (optim.Optimizer([parameter], {}) for _ in range(2))
    first.state[parameter] = {"hits": xg.tensor([2**40 + 1]), "history": [xg.ones(3)]}
    second.load_state_dict(first.state_dict())
    second.state[parameter]["history"][0] += 1
    assert plain(second.state[parameter]) == {"hits": [2**40 + 1], "history": [[2, 2, 2]]}


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda p: optim.SGD(p), TypeError, "not a Parameter"),
        (lambda p: optim.SGD(nn.Linear(1, 1)), TypeError, "not a Linear"),
        (lambda p: optim.SGD([np.ones(2)]), TypeError, "not a ndarray"),
        (lambda p: optim.SGD({p}), TypeError, "set"),
        (lambda p: optim.SGD([{"params": {p}}]), TypeError, "set"),
        (lambda p: optim.SGD([p], lr="1e-3"), TypeError, "lr.*string '1e-3'"),
        (lambda p: optim.SGD([]), ValueError, "no parameters"),
        (lambda p: optim.SGD([p * 2]), ValueError, "computed"),
        (lambda p: optim.SGD([p, p]), ValueError, "twice"),
        (lambda p: optim.SGD([p], nesterov=True), ValueError, "momentum"),
        (lambda p: optim.SGD([p], momentum=-1), ValueError, "momentum.*-1"),
        (lambda p: optim.Adam([p], betas=(0.9, 1)), ValueError, r"\(0.9, 1\)"),
        (lambda p: optim.Adadelta([p], rho=1.5), ValueError, "rho.*1.5"),
        (lambda p: optim.RMSprop([p], alpha=-1), ValueError, "alpha.*-1"),
        (lambda p: optim.AdamW([p], capturable=True), NotImplementedError, "capturable"),
        (lambda p: stepped(optim.SGD, with_gradient(1j)), TypeError, "complex"),
    ],
)
def test_bad_arguments(make, error, cause):
    with pytest.raises(error, match=cause):
        make(with_gradient(1.0))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta"])
@pytest.mark.parametrize("compiled", [False, True])
def test_float16_weights_survive_small_gradients(name, compiled):
    def start():
        weight = nn.Parameter(np.float16([0.0, 0.0, 0.0]))
        return weight, getattr(optim, name)([weight], lr=0.01)

    def step(weight, optimizer):
        optimizer.zero_grad()
        (weight * slopes).sum().backward()
        optimizer.step()

    slopes, exact = xg.tensor(np.float16([0, 1e-4, -500])), torch.zeros(3, dtype=torch.float64)
    reference, (weight, optimizer) = getattr(torch.optim, name)([exact], lr=0.01), start()
    exact.grad, step = (
        torch.tensor(slopes.tolist()).double(),
        xg.compile(step) if compiled else step,
    )
    for turn in range(6):
        if turn == 2:
            saved, values, (weight, optimizer) = optimizer.state_dict(), weight.data, start()
            weight.data = values
            optimizer.load_state_dict(saved)
        step(weight, optimizer)
        reference.step()
    assert weight.dtype == xg.float16
    np.testing.assert_allclose(weight.tolist(), exact.tolist(), rtol=3e-3, atol=2e-7)


@pytest.mark.parametrize("key", ["weight_decy", "learning_rate", "LR", "beta"])
def test_a_misspelt_setting_of_a_group_warns(key):
    with pytest.warns(UserWarning, match=f"does not read '{key}'"):
        optim.Adam([{"params": nn.Parameter(1.0), key: 0.1}])


def test_a_group_may_carry_notes():
    notes = {
        "name": "head",
        "lr_scale": 0.5,
        "initial_lr": 1,
        "weight_decay_mult": 0,
        "fused": True,
    }
    assert optim.Adam([{"params": nn.Parameter(1.0), **notes}]).param_groups[0]["name"] == "head"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda m: nn.Sequential(m), "not a Sequential"),
        (lambda m: dict(m.named_parameters()), "not a dict"),
        (lambda m: [{"params": m.weight}, m.bias], "group is a dict"),
        (lambda m: [{"parameters": m.weight}], "group is a dict"),
        (lambda m: [{"params": m.weight, "differentiable": True}], "differentiable"),
    ],
)
def test_what_is_no_list_of_parameters_or_groups(make, cause):
    with pytest.raises((TypeError, NotImplementedError), match=cause):
        optim.Adam(make(nn.Linear(1, 1)))


def test_state_does_not_go_to_parameters_of_other_names():
    named = [("first", nn.Parameter(1.0)), ("second", nn.Parameter(1.0))]
    with pytest.raises(ValueError, match="another order"):
        optim.Adam(named[::-1]).load_state_dict(optim.Adam(named).state_dict())
