"""Whole steps under `xg.compile` equal eager steps on the GPU, and are one CUDA graph."""

import cupy
import numpy as np
import pytest
from support.cuda_models import cnn, gpt, recurrent

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.nn import functional as F


class Run:
    """Training with a new batch, learning rate and dropout mask at each step."""

    def __init__(self, task, compiler, half=None, scaler=None):
        xg.manual_seed(0)
        model, self.data, make_optimizer = task(np.random.default_rng(0))
        self.model, self.seed = model.to("cuda"), 0
        self.optimizer = optimizer = make_optimizer(model.parameters())
        self.schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def step(x, y):
            optimizer.zero_grad()
            with xg.amp.autocast("cuda", half or "bfloat16", enabled=half is not None):
                loss = F.cross_entropy(model(x), y)
            (scaler.scale(loss) if scaler else loss).backward()
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            return loss

        self.step = compiler(step)

    def batch(self):
        self.seed += 1
        order = np.random.default_rng(self.seed).permutation
        return [xg.asarray(order(x)).to("cuda") for x in self.data]

    def train(self, steps):
        losses = []
        for _ in range(steps):
            if self.seed == 8:
                xg.manual_seed(1)
            losses.append(self.step(*self.batch()))
            self.schedule.step()
        return losses


def dense(rng):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    return model, (rng.standard_normal((4, 8)), np.arange(4)), lambda p: optim.Adam(p, eps=1e-3)


def eager(step):
    return step


def assert_alike(found, expected, tolerance=2e-5):
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(x.numpy(), y.numpy(), tolerance, tolerance)


@pytest.mark.parametrize(
    ("task", "half", "tolerance"),
    [(cnn, None, 2e-5), (gpt, None, 2e-5), (recurrent, None, 2e-5), (gpt, "bfloat16", 2e-2)],
)
def test_compiled_steps_equal_eager_ones(task, half, tolerance):
    """All that the caller keeps on the way has its old value at the end."""
    kept = []
    for compiler in (eager, xg.compile):
        run = Run(task, compiler, half)
        kept.append(run.train(7))
        kept[-1] += [*run.model.state_dict().values(), *(p.grad for p in run.model.parameters())]
        kept[-1] += [*run.train(3), *run.model.state_dict().values()]
    assert_alike(*kept, tolerance)
    assert run.step.explain().description.runs_on == "one CUDA graph"


@pytest.mark.parametrize("route", ["cublas", "cupy"], indirect=True)
def test_steps_without_the_libraries(route):
    expected, run = Run(cnn, eager).train(6), Run(cnn, xg.compile)
    assert_alike(run.train(6), expected)
    assert ("one CUDA graph" in run.step.explain()) == (route == "cublas")


def test_a_compiled_step_is_one_graph_that_updates_in_place(emulated, monkeypatch):
    run = Run(gpt, xg.compile)
    run.train(7)
    addresses = [p._borrow().value.data.ptr for p in run.model.parameters()]
    batch, copies, assign = run.batch(), [], cupy.ndarray.__setitem__
    monkeypatch.setattr(cupy.ndarray, "__setitem__", lambda *args: copies.append(assign(*args)))
    with emulated.waits() as waits, emulated.launches() as launches:
        run.step(*batch)
    assert (launches, waits) == (["set_numbers", "copy_many", "graph", "copy_many"], [])
    assert not copies
    assert [p._borrow().value.data.ptr for p in run.model.parameters()] == addresses


def test_a_bad_label_raises_at_the_next_read_and_changes_no_parameter():
    run = Run(gpt, xg.compile)
    run.train(6)
    before, (x, y) = [p + 0 for p in run.model.parameters()], run.batch()
    loss = run.step(x, y + 100)
    with pytest.raises(IndexError, match="label"):
        loss.item()
    assert_alike(run.model.parameters(), before, 0)


def test_a_loss_scale_that_overflows():
    settings = {"init_scale": 2.0**20, "growth_interval": 3}
    losses = [
        Run(dense, compiler, "float16", xg.amp.GradScaler(**settings)).train(10)
        for compiler in (eager, xg.compile)
    ]
    assert_alike(*losses, 5e-3)


def test_a_compiled_model_with_backward_outside():
    xg.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.Linear(8, 2)).to("cuda")
    found = []
    for function in (model, xg.compile(model)):
        model.zero_grad()
        outs = [function(xg.full((3, 4), i / 4, device="cuda")) for i in range(6)]
        sum((out * out).sum() for out in outs).backward()
        found.append([*outs, *(p.grad for p in model.parameters())])
    assert_alike(*found)
