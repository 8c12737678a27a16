"""L-BFGS and its line search, against PyTorch's and against known minima."""

import numpy as np
import pytest
import torch

import xpgrad as xg
from xpgrad import optim

WOLFE = {"line_search_fn": "strong_wolfe"}


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def bumpy(x):
    return (x**4 / 50 - x**2 + x / (1 + x**2)).sum() + x.sum() ** 2 / 100


class Run:
    """A vector in two parameters, beside one that gets no gradient."""

    def __init__(self, library, function, start, **options):
        self.library, self.function, self.visited = library, function, []
        parts = [np.array(start[:1], float), np.ones((2, 1)), np.array(start[1:], float)]
        self.parts = [library.tensor(part, requires_grad=True) for part in parts]
        self.optimizer = library.optim.LBFGS(self.parts, **options)

    @property
    def x(self):
        return self.library.concat(self.parts[::2])

    def closure(self):
        self.optimizer.zero_grad()
        self.visited.append(self.x.tolist())
        loss = self.function(self.x)
        loss.backward()
        return loss

    def steps(self, count):
        return [self.optimizer.step(self.closure).item() for _ in range(count)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (rosenbrock, {"lr": 0.1, "max_iter": 4}),
        (rosenbrock, {"max_iter": 5, "max_eval": 30, "history_size": 2, **WOLFE}),
        (bumpy, {"lr": 0.001, "max_iter": 3, "max_eval": 30, **WOLFE}),
        (bumpy, {"lr": 30, "max_iter": 5, **WOLFE}),
    ],
)
def test_it_tries_the_points_that_pytorch_tries(function, options, seed):
    start = np.random.default_rng(seed).standard_normal(4)
    ours, theirs = (Run(library, function, start, **options) for library in (xg, torch))
    np.testing.assert_allclose(ours.steps(2), theirs.steps(2), rtol=1e-8)
    np.testing.assert_allclose(ours.visited, theirs.visited, rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(ours.x.tolist(), theirs.x.tolist(), rtol=1e-6)


def test_it_finds_the_minimum(device):
    with xg.use(device):
        run = Run(xg, rosenbrock, [0.9, 0.8], max_iter=100, **WOLFE)
    for part in run.parts:
        part.data = part.to(device)
    run.steps(1)
    np.testing.assert_allclose(run.x.tolist(), 1, atol=1e-4)


def test_single_iterations_get_past_a_step_that_is_too_long():
    run = Run(xg, rosenbrock, [-1.2, 1], max_iter=1, **WOLFE)
    assert run.steps(60)[-1] < 1e-8


@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_search_backs_away_from_nan():
    run = Run(xg, lambda x: (x - xg.log(x)).sum(), [5, 9], lr=100, max_eval=100, **WOLFE)
    run.steps(2)
    assert min(map(min, run.visited)) < 0
    np.testing.assert_allclose(run.x.tolist(), 1, atol=1e-3)


def test_an_error_in_the_search_leaves_no_trial_point():
    run = Run(xg, lambda x: rosenbrock(x) * (1 // (2 - len(run.visited))), [-1.2, 1], **WOLFE)
    with pytest.raises(ZeroDivisionError):
        run.steps(1)
    assert run.x.tolist() == [-1.2, 1]


@pytest.mark.parametrize("source", [xg, torch])
def test_a_resumed_run_equals_the_unbroken_one(source, tmp_path):
    first = Run(source, rosenbrock, [-1.2, 1, 0.3], max_iter=3, max_eval=30, **WOLFE)
    first.steps(2)
    second, state = Run(xg, rosenbrock, first.x.tolist()), first.optimizer.state_dict()
    xg.save(state, tmp_path / "run")
    second.optimizer.load_state_dict(xg.load(tmp_path / "run"))
    np.testing.assert_allclose(first.steps(3), second.steps(3), rtol=0 if source is xg else 1e-8)
    with pytest.raises(ValueError, match=r"\(5,\).*\(4,\)"):
        Run(xg, rosenbrock, [0, 0]).optimizer.load_state_dict(xg.load(tmp_path / "run"))


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda p: optim.LBFGS(p).step(), "closure"),
        (lambda p: optim.LBFGS(p).step(lambda: None), "return the loss"),
        (lambda p: optim.LBFGS(p, line_search_fn="armijo"), "armijo"),
        (lambda p: optim.LBFGS([{"params": x} for x in p]), "one group"),
    ],
)
def test_bad_arguments(action, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        action(xg.nn.Linear(1, 1).parameters())
