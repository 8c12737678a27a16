"""Containers and loops do work in proportion to their job. Work is counted in executed lines."""

import copy
import pickle
import random
import sys

import pytest

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.optim import lr_scheduler


def lines_run(job, n):
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        job(n)
    finally:
        sys.settrace(previous)
    return count


def use_as_list(items, make, n):
    for _ in range(n):
        items.append(make())
        items.insert(len(items), make())
    for i in range(len(items)):
        items[i] = items[-1 - i]
    while len(items):
        items.pop()


def use_as_dict(items, make, n):
    for i in range(n):
        items[f"k{i}"] = make()
    for key in items:
        assert key in items.keys() and len(items) and items[key] is not None  # noqa: SIM118
        del items[key]


def look_up_parts(n):
    model = nn.Sequential(*(nn.ReLU() for _ in range(n)))
    for i in range(n):
        model.register_buffer(f"b{i}", xg.zeros(1))
        assert model.get_submodule(str(i)) is model._modules[str(i)]
        model.get_buffer(f"b{i}")
    model.load_state_dict(model.state_dict())


def share_a_large_part(n):
    shared = nn.Sequential(*(nn.PReLU() for _ in range(n)))
    model = nn.ModuleList(nn.Sequential(shared) for _ in range(n))
    assert len(list(model.eval().parameters())) == n
    model.zero_grad()


def prepend_hooks(n):
    layer = nn.Identity()
    for _ in range(n):
        layer.register_forward_hook(lambda *_: None, prepend=True)
    layer(1)


def add_groups(n):
    optimizer = optim.SGD([nn.Parameter(1.0)])
    for _ in range(n):
        optimizer.add_param_group({"params": nn.Parameter(1.0)})


def follow_schedules(n):
    optimizer = optim.SGD([nn.Parameter(1.0)])
    parts = [lr_scheduler.MultiStepLR(optimizer, range(n), 0.99), lr_scheduler.StepLR(optimizer, 2)]
    schedule = lr_scheduler.SequentialLR(optimizer, parts, [n])
    for epoch in range(n):
        schedule.step(epoch)


JOBS = {
    "ModuleList": lambda n: use_as_list(nn.ModuleList(), nn.ReLU, n),
    "Sequential": lambda n: use_as_list(nn.Sequential(), nn.ReLU, n),
    "ParameterList": lambda n: use_as_list(nn.ParameterList(), nn.Parameter, n),
    "ModuleDict": lambda n: use_as_dict(nn.ModuleDict(), nn.ReLU, n),
    "ParameterDict": lambda n: use_as_dict(nn.ParameterDict(), nn.Parameter, n),
    **{f.__name__: f for f in (look_up_parts, share_a_large_part, prepend_hooks)},
    **{f.__name__: f for f in (add_groups, follow_schedules)},
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_work_is_linear(job):
    job(2)
    assert lines_run(job, 240) < 8.5 * lines_run(job, 30)


def test_a_long_log_does_not_slow_parameters():
    def job(n):
        model = nn.Linear(1, 1)
        model.losses = [0.0] * n
        list(model.parameters())

    job(1)
    assert lines_run(job, 100_000) < 1.1 * lines_run(job, 2000)


@pytest.mark.parametrize("kind", [nn.ModuleList, nn.Sequential])
def test_random_edits_agree_with_a_list(kind):
    rng, ours, plain = random.Random(0), kind(), []
    for _ in range(400):
        i, j, layer = rng.randint(-6, 6), rng.randint(-6, 6), nn.ReLU()
        edit = rng.choice(["append", "insert", "insert", "pop", "set", "slice", "copy"])
        if edit == "copy":
            earlier, ours = ours, copy.copy(ours)
            earlier.append(layer)
        for items in (ours, plain):
            if edit in ("append", "insert"):
                getattr(items, edit)(*[i, layer][edit == "append" :])
            elif edit == "slice":
                del items[i : j : -2 if i > j else 1]
            elif edit == "pop" and -len(items) <= i < len(items):
                items.pop(i)
            elif edit == "set" and -len(items) <= i < len(items):
                items[i] = layer
        assert list(ours) == plain == [ours[k] for k in range(-len(ours), 0)]
        assert list(ours.named_children()) == [(str(k), x) for k, x in enumerate(plain)]


def test_a_pickle_without_the_index_of_names_opens():
    layers = nn.ModuleDict({"a": nn.Sequential(nn.ReLU(), nn.Tanh())})
    del vars(layers["a"])["_names"], vars(layers)["_names"]
    assert type(pickle.loads(pickle.dumps(layers))["a"][-1]) is nn.Tanh


def test_a_repeated_parameter_is_refused_only_while_it_is_held():
    a, b = nn.Parameter(1.0), nn.Parameter(2.0)
    optimizer = optim.SGD([{"params": a}, {"params": b}])
    twin = copy.deepcopy(optimizer)
    for each in (optimizer, twin):
        with pytest.raises(ValueError, match="twice"):
            each.add_param_group({"params": each.param_groups[1]["params"]})
    optimizer.param_groups.pop()
    optimizer.add_param_group({"params": b})
