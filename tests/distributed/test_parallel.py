"""Ranks that share out a batch get the gradients of one process on the whole of it."""

import copy

import numpy as np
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
from xpgrad.distributed import DistributedDataParallel, gradient_averaging
from xpgrad.nn import functional as F


def backward(model, x, y):
    F.cross_entropy(model(x), y).backward()


@pytest.mark.parametrize("cap", [None, 0, 0.01])
def test_training_from_the_first_ranks_weights(cap, device):
    alone = network(0, device)
    wrapped = DistributedDataParallel(network(RANK, device), bucket_cap_mb=cap)
    steps = [make_step(m, optim.AdamW(m.parameters(), lr=0.01)) for m in (alone, wrapped)]
    for number in range(3):
        steps[0](*batch(number, device))
        steps[1](*share(batch(number, device)))
    assert_close(wrapped.parameters(), alone.parameters())
    assert_replicated(wrapped.parameters())


def test_accumulation_with_and_without_no_sync():
    alone, wrapped = network(), DistributedDataParallel(network())
    local = network()
    with wrapped.no_sync():
        backward(wrapped, *share(batch(0)))
    backward(local, *share(batch(0)))
    assert_close(gradients(wrapped), gradients(local))
    backward(alone, *batch(0))
    for number in (1, 2):
        backward(wrapped, *share(batch(number)))
        backward(alone, *batch(number))
        assert_close(gradients(wrapped), gradients(alone))


class Experts(nn.Module):
    def __init__(self):
        xg.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(5))
        self.layers[1].weight = self.layers[0].weight
        self.double()

    def forward(self, x, route):
        for i in route:
            x = xg.tanh(self.layers[i](x)) + self.layers[i].weight[0, ...]
        return x.sum()


@pytest.mark.parametrize("cap", [None, 0])
def test_ranks_use_other_parameters_in_other_orders(cap, device):
    alone = Experts().to(device)
    wrapped = DistributedDataParallel(Experts().to(device), bucket_cap_mb=cap)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        routes = [rng.integers(4, size=rng.integers(1, 4)).tolist() for _ in range(RANKS)]
        x = batch(seed, device)[0]
        for model in (alone, wrapped):
            model.zero_grad()
        (sum(alone(x, route) for route in routes) / RANKS).backward()
        wrapped(x, routes[RANK]).backward()
        assert_close(gradients(wrapped), gradients(alone))
        assert wrapped.module.layers[4].weight.grad is None


@several_ranks
def test_buckets_start_while_backward_is_running(monkeypatch):
    wrapped, events = DistributedDataParallel(network(), bucket_cap_mb=0), []
    start = gradient_averaging.start_mean
    monkeypatch.setattr(
        gradient_averaging, "start_mean", lambda *a, **k: events.append("sent") or start(*a, **k)
    )
    hidden = wrapped.module[0](batch(0)[0])
    hidden.register_hook(lambda g: events.append("first layer"))
    wrapped.module[1:](hidden).sum().backward()
    assert events == ["sent"] * 6 + ["first layer"] + ["sent"] * 2


def test_hooks_freezing_checkpoints_and_two_models():
    found = []
    for wrap, pick in ((lambda m: m, list), (DistributedDataParallel, share)):
        body, head = network(), nn.Linear(3, 3).double()
        first, second = wrap(body), wrap(head)
        body[0].requires_grad_(False)
        head.bias.register_hook(lambda g: 2 * g)
        x, y = pick(batch(0))
        loss = F.cross_entropy(second(xg.checkpoint(first)(x)), y)
        loss.backward(retain_graph=True)
        loss.backward()
        backward(second, first(x).detach(), y)
        found.append(gradients(body) + gradients(head))
    assert_close(*found)


def test_buffers_follow_the_first_rank(device):
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4))
    model.register_buffer("mask", xg.asarray([RANK == 0, False]), persistent=False)
    model.register_buffer("stretched", xg.broadcast_to(xg.asarray(RANK), (2,)))
    wrapped = DistributedDataParallel(model.to(device))
    assert (model.mask.tolist(), model.stretched.tolist()) == ([True, False], [0, 0])
    wrapped(share(batch(0, device))[0]).sum().backward()
    assert_replicated(model.buffers())
    assert model[1].running_mean.numpy().any()
    if RANK == 0:  # which needs no other rank
        wrapped.eval()(batch(0, device)[0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex64"])
def test_parameters_of_several_dtypes(dtype, device):
    if device.adapter.name == "array_api_strict" and dtype != "complex64":
        pytest.skip("the standard has no half precision")
    model = nn.ParameterList(nn.Parameter(xg.ones(2).to(device, x)) for x in (dtype, "float32"))
    wrapped = DistributedDataParallel(model)
    factor = 1j if dtype == "complex64" else 1
    sum(
        (p * factor * (RANK + 1)).imag.sum() + (p * 6e4 * (factor == 1)).real[0] for p in model
    ).backward()
    first, second = gradients(wrapped)
    assert (first.dtype.name, second.dtype.name) == (dtype, "float32")
    expected = [(RANKS + 1) / 2] * 2 if factor == 1j else [6e4, 0]
    assert first.tolist() == pytest.approx(expected, rel=1e-2)


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    wrapped = DistributedDataParallel(network().float())
    optimizer = distributed.ShardedOptimizer(optim.Adam, wrapped.parameters())
    scaler, before = xg.amp.GradScaler(init_scale=256), copy.deepcopy(wrapped.module)
    for overflows in (True, False):
        x, y = share(batch(0))
        optimizer.zero_grad()
        with xg.amp.autocast(dtype="float16"):
            loss = F.cross_entropy(wrapped(x), y) * (1e9 if overflows and RANK == RANKS - 1 else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 128
        assert (wrapped.module[0].weight == before[0].weight).all() == overflows
    backward(before, *batch(0))
    assert_close(gradients(wrapped), gradients(before), 5e-3)
    assert_replicated(wrapped.parameters())


def test_the_state_is_the_models_own():
    wrapped, other = DistributedDataParallel(network()), network(1)
    outer = nn.ModuleDict({"a": wrapped, "b": nn.Linear(1, 1)})
    assert list(wrapped.state_dict()) == list(other.state_dict())
    assert list(outer.state_dict())[0::8] == ["a.0.weight", "b.weight"]
    outer.load_state_dict(outer.state_dict())
    for prefix, source in (("", other), ("module.", network(2))):
        wrapped.load_state_dict(source.state_dict(prefix=prefix))
        assert_close(wrapped.parameters(), source.parameters())


def test_a_copy_averages_too_and_a_dropped_wrapper_does_not():
    alone, twin = network(), copy.deepcopy(DistributedDataParallel(network()))
    backward(alone, *batch(0))
    backward(twin, *share(batch(0)))
    assert_close(gradients(twin), gradients(alone))
    model = twin.module
    del twin
    if RANK == 0:
        backward(model, *batch(0))


def test_a_failed_pass_changes_no_gradient():
    alone, wrapped = network(), DistributedDataParallel(network(), bucket_cap_mb=0)
    with wrapped.module[0].bias.register_hook(lambda g: 1 / 0), pytest.raises(ZeroDivisionError):
        backward(wrapped, *share(batch(1)))
    assert gradients(wrapped) == [None] * 8
    backward(alone, *batch(0))
    backward(wrapped, *share(batch(0)))
    assert_close(gradients(wrapped), gradients(alone))


@several_ranks
def test_models_that_differ_are_named():
    is_odd = RANK == RANKS - 1
    with pytest.raises(RuntimeError, match=rf"1.weight of shape \(2, 3\).*rank {RANKS - 1}.*4, 3"):
        DistributedDataParallel(nn.Sequential(nn.Linear(1, 3), nn.Linear(3, 4 if is_odd else 2)))
    with pytest.raises(RuntimeError, match=r"parameter bias .* nothing more"):
        DistributedDataParallel(nn.Linear(1, 1, bias=not is_odd))
    with pytest.raises(RuntimeError, match="frozen parameter weight"):
        DistributedDataParallel(nn.Linear(1, 1).requires_grad_(not is_odd))


@several_ranks
def test_what_cannot_be_averaged_is_refused():
    wrapped = DistributedDataParallel(network(), bucket_cap_mb=0)
    with pytest.raises(RuntimeError, match=r"backward\(\).*barrier\(\).*same number of batches"):
        distributed.barrier() if RANK else backward(wrapped, *batch(0))
    with pytest.raises(xg.GradientError, match="create_graph"):
        wrapped(batch(0)[0]).sum().backward(create_graph=True)
    backward(wrapped, *batch(0))
    wrapped.module[4] = nn.Linear(65, 3)
    with pytest.raises(RuntimeError, match=r"4\.weight is newer"):
        backward(wrapped, *batch(0))


def test_a_collective_in_the_model_with_parameters_that_some_ranks_use():
    alone, wrapped = Experts(), DistributedDataParallel(Experts(), bucket_cap_mb=0)
    xs = [xg.full((1, 5), rank + 1.0) for rank in range(RANKS)]
    routes = [[4] * (rank % 2) for rank in range(RANKS)]
    gathered = distributed.all_gather(wrapped.module.layers[2](xs[RANK]))
    wrapped(gathered, routes[RANK]).backward()
    whole = alone.layers[2](xg.concat(xs))
    (sum(alone(whole, route) for route in routes) / RANKS).backward()
    for ours, theirs in zip(wrapped.parameters(), alone.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            assert_close([ours.grad], [theirs.grad])


@several_ranks
def test_saving_on_one_rank_alone_gets_advice():
    wrapped = DistributedDataParallel(network())
    optimizer = distributed.ShardedOptimizer(optim.AdamW, wrapped.parameters())
    with pytest.raises(RuntimeError, match=r"state_dict\(\) on all ranks"):
        distributed.barrier() if RANK else optimizer.state_dict()
