"""Compiled steps on several ranks. A step that fell back to eager code would warn, and so fail."""

import warnings

import pytest
from support.replicas import (
    RANK,
    RANKS,
    assert_close,
    assert_replicated,
    batch,
    gradients,
    make_step,
    network,
    several_ranks,
    share,
)

import xpgrad as xg
from xpgrad import distributed, nn, optim
from xpgrad.distributed import DistributedDataParallel, ShardedOptimizer
from xpgrad.nn import functional as F


def recordings(step):
    report = step.explain()
    assert report.variants, report
    return report.recordings


@pytest.mark.parametrize("sharded", [False, True])
def test_training_with_a_schedule(sharded, device):
    alone = network(0, device)
    wrapped = DistributedDataParallel(network(RANK, device), bucket_cap_mb=0.01)
    optimizers = [optim.AdamW(m.parameters(), lr=0.01) for m in (alone, wrapped)]
    if sharded:
        optimizers[1] = ShardedOptimizer(optim.AdamW, wrapped.parameters(), lr=0.01)
    schedules = [optim.lr_scheduler.ExponentialLR(x, 0.9) for x in optimizers]
    eager, step = make_step(alone, optimizers[0]), make_step(wrapped, optimizers[1])
    compiled = xg.compile(step)
    for number in range(10):
        eager(*batch(number, device))
        (step if number == 6 + RANK else compiled)(*share(batch(number, device)))
        for schedule in schedules:
            schedule.step()
    assert recordings(compiled) <= 4
    assert_close(wrapped.parameters(), alone.parameters())
    assert_replicated(wrapped.parameters())


def test_accumulation_buffers_autocast_and_a_metric():
    found = []
    for prepare in (lambda f: f, xg.compile):
        xg.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        wrapped, optimizer = DistributedDataParallel(model), optim.SGD(model.parameters(), 0.1)

        @prepare
        def add(x, y, wrapped=wrapped):
            with xg.amp.autocast(dtype="float16"):
                loss = F.cross_entropy(wrapped(x), y)
            loss.backward()
            return distributed.all_reduce(loss.detach(), "mean")

        for number in range(5):
            optimizer.zero_grad()
            with wrapped.no_sync():
                add(*share(batch(number)))
            loss = add(*share(batch(10 + number)))
            optimizer.step()
            assert_replicated([loss, *gradients(model), *model.buffers()])
        found.append([loss, *model.state_dict().values()])
    assert recordings(add) <= 6
    assert_close(*found, 5e-3)


@pytest.mark.parametrize("outer", [True, False])
def test_a_compiled_model_with_backward_outside(outer):
    alone, wrap = network(), DistributedDataParallel
    model = xg.compile(wrap(network(RANK))) if outer else wrap(xg.compile(network(RANK)))
    steps = [make_step(m, optim.SGD(m.parameters(), 0.1)) for m in (alone, model)]
    for number in range(5):
        steps[0](*batch(number))
        steps[1](*share(batch(number)))
    assert_close(model.parameters(), alone.parameters())


def test_collectives_are_never_dropped_shared_or_folded():
    def function(x):
        distributed.barrier()
        _ = distributed.broadcast(x)
        twice = distributed.all_reduce(x) + distributed.all_reduce(x)
        count = distributed.all_reduce(xg.ones(()))
        return distributed.reduce_scatter(distributed.all_gather(twice)) * count

    chosen = xg.compile(function) if RANK == 0 else function
    for number in range(5):
        assert chosen(xg.full(2, float(number))).tolist() == [2 * number * RANKS**3] * 2
    assert RANK or recordings(chosen) == 2


def test_a_parameter_that_ranks_use_now_and_then():
    def loss(model, x, uses):
        return model[0](x).sum() + (model[1](x).sum() if uses else 0)

    def step(x, uses):
        optimizers[1].zero_grad()
        loss(wrapped.module, x, uses).backward()
        optimizers[1].step()

    def build():
        xg.manual_seed(0)
        return nn.ModuleList([nn.Linear(5, 2), nn.Linear(5, 2)]).double()

    alone, wrapped, compiled = build(), DistributedDataParallel(build()), xg.compile(step)
    optimizers = [optim.AdamW(m.parameters(), 0.1) for m in (alone, wrapped)]
    for number in range(14):
        x, uses = batch(number)[0], [rank == 0 and number % 5 < 4 for rank in range(RANKS)]
        alone.zero_grad()
        (sum(loss(alone, x, flag) for flag in uses) / RANKS).backward()
        optimizers[0].step()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*leaves a parameter unused")
            compiled(x, uses[RANK])
    assert_close(wrapped.parameters(), alone.parameters())


def test_a_scaler_skips_a_step_on_all_ranks():
    wrapped = DistributedDataParallel(network().float())
    optimizer, scaler = optim.SGD(wrapped.parameters(), 0.1), xg.amp.GradScaler(init_scale=256)

    @xg.compile
    def step(x, y, factor):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(wrapped(x), y) * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*after it has communicated")
        for number in range(7):
            step(*share(batch(number)), xg.asarray(1e38 if (number, RANK) == (5, 0) else 1.0))
    assert scaler.get_scale() == 128
    assert_replicated(wrapped.parameters())


@several_ranks
def test_a_step_that_cannot_see_the_wrapper_stays_eager():
    model = network()
    wrapped, step = DistributedDataParallel(model), xg.compile(lambda x: model(x).sum().backward())
    with pytest.warns(RuntimeWarning, match="without going through"), wrapped.no_sync():
        for _ in range(5):
            step(share(batch(0))[0])
    with warnings.catch_warnings(action="ignore"):
        step(share(batch(0))[0])
    assert_replicated(gradients(model))


@several_ranks
def test_errors_in_a_replay_are_raised_and_change_no_parameter():
    alone, wrapped = network(), DistributedDataParallel(network())
    eager, step = (make_step(m, optim.SGD(m.parameters(), 0.1)) for m in (alone, wrapped))
    step = xg.compile(step)
    for number in range(6):
        x, y = share(batch(number))
        if number == 4:
            with pytest.raises(IndexError):
                step(x, y + 3)
            with pytest.raises(RuntimeError, match=r"backward\(\).*barrier\(\)"):
                distributed.barrier() if RANK else step(x, y)
        eager(*batch(number))
        step(x, y)
    assert_close(wrapped.parameters(), alone.parameters())
