"""A sharded optimizer takes the steps of the plain one, with a share of its state."""

import pytest
from support.replicas import (
    RANKS,
    assert_close,
    assert_replicated,
    batch,
    make_step,
    network,
    share,
)

import xpgrad as xg
from xpgrad import distributed, nn, optim
from xpgrad.core.trees import tree_leaves, tree_map
from xpgrad.distributed import DistributedDataParallel, ShardedOptimizer


class Normalized(optim.Optimizer):
    """A user's own, which needs whole tensors."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @xg.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                total = self.state[p]["total"] = self.state[p].get("total", 0) + p.grad
                p -= group["lr"] * total / xg.linalg.vector_norm(total)


KINDS = [
    (optim.AdamW, {"amsgrad": True}),
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.5, "maximize": True}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    (optim.Adagrad, {"initial_accumulator_value": 0.1, "lr_decay": 0.1}),
    (optim.Adadelta, {}),
    (optim.Adamax, {}),
    (Normalized, {}),
]


def assert_same_state(ours, theirs):
    def same(a, b):
        if isinstance(a, xg.Tensor):
            assert_close([a], [b])
        else:
            assert a == b

    tree_map(same, ours.state_dict(), theirs.state_dict())


def groups(model):
    return [{"params": model[:3].parameters()}, {"params": model[3].parameters(), "lr": 0.02}]


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_steps_and_states_are_the_plain_optimizers(kind, options, device):
    alone, model = network(0, device), network(0, device)
    wrapped = DistributedDataParallel(model)
    plain = kind(groups(alone), lr=0.01, **options)
    sharded = ShardedOptimizer(kind, groups(model), lr=0.01, **options)
    schedules = [optim.lr_scheduler.ExponentialLR(x, 0.5) for x in (plain, sharded)]
    for number in range(5):
        for m, optimizer in ((alone, plain), (model, sharded)):
            m.zero_grad()
            m[0].requires_grad_(number > 0)
            m[2].requires_grad_(number != 2)
            if number == 1:
                optimizer.add_param_group({"params": m[4].parameters()})
        if number == 3:  # each goes on from the other's state
            states = plain.state_dict(), sharded.state_dict()
            sharded.load_state_dict(states[0])
            plain.load_state_dict(states[1])
        make_step(alone, plain)(*batch(number, device))
        make_step(wrapped, sharded)(*share(batch(number, device)))
        for schedule in schedules if number == 0 else ():
            schedule.step()
        assert_close(model.parameters(), alone.parameters())
    assert_same_state(sharded, plain)
    assert_replicated(model.parameters())


@pytest.mark.parametrize("size", [1, 7, 100_001])
def test_each_rank_keeps_its_share_even_of_one_tensor(size):
    frozen, weight = nn.Parameter(xg.ones(10**5), False), nn.Parameter(xg.ones(size))
    optimizer = ShardedOptimizer(optim.Adam, [frozen, weight], lr=0.25)
    assert optimizer.step(lambda: weight.sum().backward() or "loss") == "loss"
    assert weight.numpy() == pytest.approx(0.75)
    for _ in range(2):
        tensors = [x for x in tree_leaves(list(optimizer.state.values())) if hasattr(x, "array")]
        kept = sum(x.size for x in tensors)
        assert kept <= 2 * -(-size // RANKS) * 1.002
        assert distributed.all_reduce(kept).item() == 2 * size
        optimizer.load_state_dict(optimizer.state_dict())


def test_the_state_follows_the_model(other_device):
    alone, model = network().float(), network().float()
    plain, sharded = (
        optim.SGD(alone.parameters(), 0.1, 0.9),
        ShardedOptimizer(optim.SGD, model.parameters(), lr=0.1, momentum=0.9),
    )
    for m, optimizer in ((alone, plain), (model, sharded)):
        make_step(m, optimizer)(*batch(0))
        make_step(m.to(other_device).double(), optimizer)(*batch(1, other_device))
    assert_close(model.parameters(), alone.parameters(), 1e-6)


def test_bad_input_changes_nothing():
    model = network()
    optimizer = ShardedOptimizer(optim.Adam, model.parameters())
    make_step(model, optimizer)(*batch(0))
    state = optimizer.state_dict()
    state["state"][7]["exp_avg"] = xg.zeros(4)
    with pytest.raises(xg.ShapeError, match=r"exp_avg has shape \(4,\)"):
        optimizer.load_state_dict(state)
    assert optimizer.state_dict()["state"][7]["exp_avg"].shape == (3,)
    with pytest.raises(TypeError, match="optimizer's class"):
        ShardedOptimizer(model.parameters(), optim.Adam)
    with pytest.raises(TypeError, match="LBFGS"):
        ShardedOptimizer(optim.LBFGS, model.parameters())


@pytest.mark.parametrize("kind", [optim.Muon, optim.Adafactor, optim.NAdam, optim.RAdam])
def test_updates_that_need_whole_tensors(kind):
    alone, wrapped = network(), distributed.DistributedDataParallel(network())
    weights = [[p for p in model.parameters() if p.ndim == 2] for model in (alone, wrapped)]
    plain, sharded = kind(weights[0]), distributed.ShardedOptimizer(kind, weights[1])
    for number in range(3):
        make_step(alone, plain)(*batch(number))
        make_step(wrapped, sharded)(*share(batch(number)))
        sharded.load_state_dict(sharded.state_dict())
    assert_close(*weights)
