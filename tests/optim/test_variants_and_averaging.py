"""NAdam, RAdam, Adamax, Adafactor, Muon and weight averaging agree with PyTorch."""

import copy
import pickle

import numpy as np
import pytest
import torch

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.optim import swa_utils

CASES = [
    ("NAdam", {"weight_decay": 0.1, "momentum_decay": 0.1}),
    ("RAdam", {"weight_decay": 0.1, "betas": (0.8, 0.9)}),
    ("Adamax", {"weight_decay": 0.1, "maximize": True}),
    ("Adafactor", {"weight_decay": 0.1, "lr": 0.4}),
    ("Muon", {}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
    ("Adafactor", {"eps": (0.5, 2.0), "d": 1.1}),
    ("Muon", {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}),
]
NAMES = [name for name, _ in CASES[:5]]


@pytest.fixture(autouse=True)
def precise_pytorch(monkeypatch):
    """PyTorch's Muon rounds to bfloat16, and its NAdam keeps a product in the default dtype."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def training(lib, name, options, dtype="float64", device="cpu"):
    rng = np.random.default_rng(0)
    shapes = [(3, 5), (4, 2)] if name == "Muon" else [(2, 3, 4), (5,), ()]
    arrays = [rng.normal(size=shape).astype(dtype) for shape in shapes]
    weights = [lib.tensor(x, device=device, requires_grad=True) for x in arrays]
    optimizer = getattr(lib.optim, name)(weights, **{"lr": 0.05} | options)

    def step(shift):
        optimizer.zero_grad()
        sum(lib.sin(w + shift).sum() for w in weights).backward()
        optimizer.step()

    return weights, optimizer, step


def assert_close(ours, theirs, tolerance=1e-9):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(xg.asarray(a).numpy(), b.detach(), tolerance, tolerance)


def compare(name, options, prepare, dtype, device="cpu"):
    ours, our_optimizer, our_step = training(xg, name, options, dtype, device)
    theirs, their_optimizer, their_step = training(torch, name, options, dtype)
    our_step, tolerance = prepare(our_step), 1e-9 if dtype == "float64" else 2e-5
    schedules = [
        optim.lr_scheduler.ExponentialLR(our_optimizer, 0.9),
        torch.optim.lr_scheduler.ExponentialLR(their_optimizer, 0.9),
    ]
    for number in range(10):
        our_step(xg.tensor(number / 3, dtype, device=device))
        their_step(number / 3)
        for schedule in schedules:
            schedule.step()
    assert_close(ours, theirs, tolerance)
    for number, wanted in their_optimizer.state_dict()["state"].items():
        found = our_optimizer.state_dict()["state"][number]
        assert list(found) == list(wanted)
        assert_close(found.values(), wanted.values(), tolerance)
    return our_step


@pytest.mark.parametrize(("name", "options"), CASES)
def test_eager_steps(name, options, device):
    compare(name, options, lambda step: step, "float64", device)


@pytest.mark.parametrize(("name", "options"), CASES[:5])
def test_compiled_steps_follow_a_schedule(name, options):
    report = compare(name, options, xg.compile, "float32").explain()
    assert report.variants and report.recordings <= 3, report


@pytest.mark.parametrize("name", NAMES)
def test_resuming_from_pytorchs_state(name, tmp_path):
    (ours, optimizer, step), (theirs, source, their_step) = (
        training(lib, name, {}) for lib in (xg, torch)
    )
    their_step(0.5)
    for a, b in zip(ours, theirs, strict=True):
        a.data = b.detach().numpy()
    optimizer.load_state_dict(source.state_dict())
    xg.save(optimizer.state_dict(), tmp_path / "state")
    optimizer.load_state_dict(xg.load(tmp_path / "state"))
    step(1.0), their_step(1.0)
    assert_close(ours, theirs)
    wrong = copy.deepcopy(source.state_dict())
    wrong["state"][0][list(wrong["state"][0])[-1]] = torch.zeros(1)
    with pytest.raises(xg.ShapeError):
        optimizer.load_state_dict(wrong)


@pytest.mark.parametrize("name", NAMES)
def test_half_precision_weights_have_float32_state(name):
    ours, optimizer, step = training(xg, name, {}, "float16")
    theirs, _, their_step = training(torch, name, {}, "float32")
    step(0.5), their_step(0.5)
    assert_close(ours, theirs, 3e-3)
    state = optimizer.state[ours[0]]
    assert {state[key].dtype for key in state.keys() - {"step"}} == {xg.float32}


def test_bad_settings():
    layer = nn.Linear(2, 2)
    for name, options, message in [
        ("Muon", {}, "AdamW"),
        ("Muon", {"adjust_lr_fn": "other"}, "adjust_lr_fn"),
        ("Adafactor", {"eps": 1e-3}, "two numbers"),
        ("NAdam", {"betas": (1, 0.5)}, "betas"),
    ]:
        with pytest.raises(ValueError, match=message):
            getattr(optim, name)(layer.parameters(), **options)


@pytest.mark.parametrize(
    ("options", "compiles"),
    [
        (lambda utils: {}, True),
        (lambda utils: {"multi_avg_fn": utils.get_ema_multi_avg_fn(0.7)}, True),
        (lambda utils: {"avg_fn": utils.get_ema_avg_fn(0.7), "use_buffers": True}, False),
        (lambda utils: {"avg_fn": utils.get_swa_avg_fn()}, False),
    ],
)
def test_averaged_model(options, compiles):
    models = [
        lib.nn.Sequential(lib.nn.Linear(3, 2), lib.nn.BatchNorm1d(2)).double()
        for lib in (xg, torch)
    ]
    ours = swa_utils.AveragedModel(models[0], **options(swa_utils))
    theirs = torch.optim.swa_utils.AveragedModel(models[1], **options(torch.optim.swa_utils))
    ours = pickle.loads(pickle.dumps(ours))
    update = ours.update_parameters
    update = xg.compile(update) if compiles else update
    batches = np.random.default_rng(0).normal(size=(6, 4, 3))
    for batch in torch.tensor(batches):
        models[1][0].reset_parameters()
        models[1](batch)
        models[0].load_state_dict(models[1].state_dict())
        update(models[0])
        theirs.update_parameters(models[1])
    assert not compiles or (update.explain().variants and update.explain().recordings <= 2)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(ours.state_dict().values(), theirs.state_dict().values())
    swa_utils.update_bn([(batch, None) for batch in batches], ours.eval())
    torch.optim.swa_utils.update_bn(torch.tensor(batches), theirs)
    assert_close(ours.buffers(), theirs.buffers())
    assert not ours.training and ours.module[1].momentum == 0.1


@pytest.mark.parametrize(("epochs", "strategy"), [(4, "cos"), (3, "linear"), (0, "cos")])
def test_swalr(epochs, strategy):
    rates = []
    for lib in (xg, torch):
        optimizer = lib.optim.SGD(lib.nn.Linear(1, 1).parameters(), 0.5)
        schedule = lib.optim.swa_utils.SWALR(optimizer, 0.1, epochs, strategy)
        for _ in range(7):
            rates += schedule.get_last_lr()
            optimizer.step(), schedule.step()
    np.testing.assert_allclose(rates[:7], rates[7:])


def test_the_average_of_a_bfloat16_model_takes_small_updates():
    model = nn.Linear(1, 1, bias=False).to(xg.bfloat16)
    ema = swa_utils.AveragedModel(model, avg_fn=swa_utils.get_ema_avg_fn(0.999))
    for value in (1, 2, 2, 2):
        nn.init.constant_(model.weight, value)
        ema.update_parameters(model)
    assert ema(xg.ones(1, xg.bfloat16)).item() == pytest.approx(2 - 0.999**3, 1e-6)
    assert model.weight.dtype == xg.bfloat16


@pytest.mark.parametrize(("batches", "message"), [([], "no batches"), ([{"x": 1}], "numbers")])
def test_update_bn_keeps_the_statistics_if_it_fails(batches, message):
    norm = nn.BatchNorm1d(1, momentum=1.0)
    norm(xg.full((2, 1), 5.0))
    with pytest.raises((ValueError, TypeError), match=message):
        swa_utils.update_bn(batches, norm)
    assert norm.running_mean.tolist() == [5]
