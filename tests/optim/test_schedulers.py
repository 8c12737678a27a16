"""The schedulers against PyTorch's, step by step, and their saved state."""

import numpy as np
import pytest
import torch

import xpgrad as xg
from xpgrad.optim import lr_scheduler

STEPS = 24
METRICS = np.abs(np.random.default_rng(0).standard_normal(STEPS)).cumsum() % 3 + 1


class Halving:
    """A callable with state of its own."""

    def __init__(self):
        self.factor = 2.0

    def __call__(self, epoch):
        self.factor /= 2
        return self.factor


SCHEDULES = {
    "step": lambda L, o, **k: L.StepLR(o, 3, 0.5, **k),
    "multistep": lambda L, o, **k: L.MultiStepLR(o, [9, 0, 4, 4], 0.7, **k),
    "exponential": lambda L, o, **k: L.ExponentialLR(o, np.float64(0.9), **k),
    "constant": lambda L, o, **k: L.ConstantLR(o, 0.25, 6, **k),
    "linear": lambda L, o, **k: L.LinearLR(o, 0.1, 0.8, 12, **k),
    "linear-to-zero": lambda L, o, **k: L.LinearLR(o, 1.0, 0.0, 8, **k),
    "polynomial": lambda L, o, **k: L.PolynomialLR(o, 15, 2.5, **k),
    "cosine": lambda L, o, **k: L.CosineAnnealingLR(o, 7, 0.01, **k),
    "lambda": lambda L, o, **k: L.LambdaLR(o, [lambda e: e / 9, lambda e: 0.9**e], **k),
    "restarts": lambda L, o, **k: L.CosineAnnealingWarmRestarts(o, 5, **k),
    "growing-restarts": lambda L, o, **k: L.CosineAnnealingWarmRestarts(o, 2, 3, 0.01, **k),
    "one-cycle": lambda L, o, **k: L.OneCycleLR(o, [1.0, 2.0], STEPS, **k),
    "three-phase": lambda L, o, **k: L.OneCycleLR(
        o, 1.0, None, 5, 5, 0.25, "linear", base_momentum=[0.1, 0.2], three_phase=True, **k
    ),
    "cyclic": lambda L, o, **k: L.CyclicLR(o, 0.1, [1, 2], 3, 4, "triangular2", **k),
    "cyclic-exp": lambda L, o, **k: L.CyclicLR(o, 0.1, 1, 4, mode="exp_range", gamma=0.9, **k),
    "cyclic-custom": lambda L, o, **k: L.CyclicLR(o, 0.1, 1, 4, scale_fn=lambda n: 1 / n, **k),
    "sequential": lambda L, o, **k: L.SequentialLR(
        o, [L.LinearLR(o, 0.1), L.CosineAnnealingLR(o, 9), L.ConstantLR(o)], [5, 12], **k
    ),
}
OTHERS = {
    "stateful": lambda L, o: L.LambdaLR(o, Halving()),
    "multiplicative": lambda L, o: L.MultiplicativeLR(o, lambda e: 1 - 0.5 / e),
    "chained": lambda L, o: L.ChainedScheduler(
        [L.LinearLR(o), L.CosineAnnealingLR(o, 30, 0.01), L.StepLR(o, 4)]
    ),
    "plateau": lambda L, o: L.ReduceLROnPlateau(o, "min", 0.5, 1, 0.1, cooldown=2, min_lr=[0.1, 0]),
    "plateau-max": lambda L, o: L.ReduceLROnPlateau(o, "max", 0.1, 2, 0.3, "abs", eps=1e-3),
}
ALL = SCHEDULES | OTHERS


def optimizer_of(library, name="SGD"):
    first, second = library.nn.Linear(1, 1).parameters()
    return getattr(library.optim, name)([{"params": first}, {"params": second, "lr": 0.2}], lr=0.5)


def settings(optimizer):
    groups = optimizer.param_groups
    return [[g["lr"], g["betas"][0] if "betas" in g else g["momentum"]] for g in groups]


def follow(schedule, start, stop):
    seen = [settings(schedule.optimizer)]
    for step in range(start, stop):
        schedule.optimizer.step()
        schedule.step(*[METRICS[step]] * hasattr(schedule, "patience"))
        seen.append(settings(schedule.optimizer))
        assert schedule.get_last_lr() == [rate for rate, _ in seen[-1]]
    return seen


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("name", ALL)
def test_rates_match_pytorch(name, optimizer):
    runs = []
    for library in (xg, torch):
        schedule = ALL[name](library.optim.lr_scheduler, optimizer_of(library, optimizer))
        runs.append(follow(schedule, 0, 10))
        schedule.optimizer.param_groups[0]["lr"] *= 1.5  # as users do by hand
        runs[-1] += follow(schedule, 10, STEPS)
    np.testing.assert_allclose(*runs, rtol=1e-11, atol=1e-15)


@pytest.mark.parametrize("optimizer_first", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_a_resumed_schedule_equals_the_unbroken_one(name, optimizer_first, tmp_path):
    """Making a scheduler sets the rates, so the order of making and loading could matter."""
    unbroken, optimizer = ALL[name](lr_scheduler, optimizer_of(xg)), optimizer_of(xg)
    follow(unbroken, 0, 7)
    states = [unbroken.optimizer.state_dict(), unbroken.state_dict()]
    expected = follow(unbroken, 7, STEPS)
    xg.save(states, tmp_path / "run")
    states = xg.load(tmp_path / "run")
    if optimizer_first:
        optimizer.load_state_dict(states[0])
    resumed = ALL[name](lr_scheduler, optimizer)
    if not optimizer_first:
        optimizer.load_state_dict(states[0])
    resumed.load_state_dict(states[1])
    assert follow(resumed, 7, STEPS) == expected


@pytest.mark.parametrize("saved_after", [8, 9])
@pytest.mark.parametrize("name", SCHEDULES)
def test_last_epoch_resumes_without_a_double_step(name, saved_after):
    expected = follow(SCHEDULES[name](lr_scheduler, optimizer_of(xg)), 0, STEPS)
    first = SCHEDULES[name](lr_scheduler, optimizer_of(xg))
    follow(first, 0, saved_after)
    resumed = SCHEDULES[name](lr_scheduler, first.optimizer, last_epoch=8)
    np.testing.assert_allclose(follow(resumed, 9, STEPS), expected[9:], atol=1e-15)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_jump_lands_where_the_steps_do(name):
    walked, jumped = (SCHEDULES[name](lr_scheduler, optimizer_of(xg)) for _ in range(2))
    jumped.step(13)
    np.testing.assert_allclose(follow(jumped, 13, 20), follow(walked, 0, 20)[13:], atol=1e-15)


def test_warm_restarts_within_an_epoch():
    schedule = lr_scheduler.CosineAnnealingWarmRestarts(optimizer_of(xg), 1, 2)
    schedule.step(4.5)  # 1.5 into the run of 4 that starts at 3
    assert schedule.get_last_lr()[0] == pytest.approx(0.25 * (1 + np.cos(np.pi * 1.5 / 4)))


def test_combined_schedules_nest():
    L, o = lr_scheduler, optimizer_of(xg)
    both = L.ChainedScheduler([L.ConstantLR(o, 0.5, 1), L.ExponentialLR(o, 0.1)])
    schedule = L.SequentialLR(o, [L.LinearLR(o, 0.0, 1.0, 2), both], [2])
    rates = [groups[0][0] for groups in follow(schedule, 0, 4)]
    assert rates == pytest.approx([0, 0.25, 0.25, 0.05, 0.005])


def test_a_plateau_below_zero_is_noticed_in_a_loss_on_the_tape():
    schedule = lr_scheduler.ReduceLROnPlateau(optimizer_of(xg), patience=1)
    for _ in range(3):
        schedule.step(-xg.tensor(2.0, requires_grad=True))
    assert schedule.get_last_lr() == pytest.approx([0.05, 0.02])


def test_a_subclass_needs_only_get_lr():
    class Noam(lr_scheduler.LRScheduler):
        def get_lr(self):
            return [base / self._step_count for base in self.base_lrs]

    assert follow(Noam(optimizer_of(xg)), 0, 1)[-1] == [[0.25, 0], [0.1, 0]]


def grown(L, o):
    schedule = L.LambdaLR(o, abs)
    o.add_param_group({"params": xg.nn.Parameter(1.0)})
    schedule.step()


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda L, o: L.StepLR(o, 0), "step_size"),
        (lambda L, o: L.StepLR(xg.nn.ReLU(), 1), "not a ReLU"),
        (lambda L, o: L.StepLR(o, 1, last_epoch=3), "initial_lr"),
        (lambda L, o: L.LambdaLR(o, [abs]), "1 entries for 2"),
        (lambda L, o: L.LambdaLR(o, 0.5), "function"),
        (lambda L, o: L.OneCycleLR(o, 1.0), "total_steps"),
        (lambda L, o: follow(L.OneCycleLR(o, 1.0, 3), 0, 4), "has 3 steps"),
        (lambda L, o: L.OneCycleLR(optimizer_of(xg, "Adagrad"), 1.0, 9), "cycle_momentum=False"),
        (lambda L, o: L.SequentialLR(o, [L.StepLR(o, 1)], [3]), "milestones"),
        (lambda L, o: L.SequentialLR(o, [L.StepLR(optimizer_of(xg), 1)], []), "its optimizer"),
        (lambda L, o: L.ChainedScheduler([L.ReduceLROnPlateau(o)]), "metric"),
        (lambda L, o: L.StepLR(o, 1).load_state_dict(L.LinearLR(o).state_dict()), "step_size"),
        (grown, "add_param_group"),
    ],
)
def test_bad_arguments(action, cause):
    with pytest.raises((TypeError, ValueError, KeyError), match=cause):
        action(lr_scheduler, optimizer_of(xg))


@pytest.mark.parametrize("name", ["step", "multistep", "exponential", "linear", "cosine"])
def test_a_group_that_is_thawed_later_follows_the_schedule(name):
    rates = []
    for library in (xg, torch):
        weights = [library.nn.Parameter(library.ones(1)) for _ in range(2)]
        optimizer = library.optim.SGD(weights[:1], lr=1.0)
        schedule = SCHEDULES[name](library.optim.lr_scheduler, optimizer)
        for epoch in range(6):
            if epoch == 2:
                optimizer.add_param_group({"params": weights[1:], "lr": 0.3})
            optimizer.step()
            schedule.step()
        rates.append(schedule.get_last_lr())
    np.testing.assert_allclose(*rates)


@pytest.mark.parametrize("loss", [0.73, xg.tensor(0.73)])
def test_a_metric_in_place_of_the_epoch_warns(loss):
    with pytest.warns(UserWarning, match="takes a metric"):
        lr_scheduler.StepLR(optimizer_of(xg), 1).step(loss)
