"""On any number of ranks, `SyncBatchNorm` is batch norm over the whole batch."""

import pytest
from support.replicas import RANK, RANKS, assert_close, batch, make_step, share

import xpgrad as xg
from xpgrad import distributed, nn, optim


def normalized(device, **options):
    xg.manual_seed(0)
    layers = nn.Linear(5, 8), nn.Unflatten(1, (4, 2)), nn.BatchNorm1d(4, **options), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 3)).double().to(device)


@pytest.mark.parametrize("prepare", [lambda f: f, xg.compile])
def test_training(prepare, device):
    alone = normalized(device, momentum=None)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(normalized(device, momentum=None))
    assert type(synced[2]) is nn.SyncBatchNorm
    assert list(synced.state_dict()) == list(alone.state_dict())
    wrapped = distributed.DistributedDataParallel(synced)
    eager, step = (make_step(m, optim.SGD(m.parameters(), 0.1)) for m in (alone, wrapped))
    step = prepare(step)
    for number in range(5):
        eager(*batch(number, device))
        step(*share(batch(number, device)))
    assert prepare is not xg.compile or step.explain().variants
    assert_close(synced.state_dict().values(), alone.state_dict().values())
    x = batch(RANK, device)[0]
    assert_close([synced.eval()(x)], [alone.eval()(x)])


def test_uneven_batches_with_a_large_mean():
    whole = (batch(0)[0] + 1e6).requires_grad_()
    rows = slice(RANK, RANK + 1 if RANK < RANKS - 1 else None)
    options = {"affine": False, "track_running_stats": False, "dtype": xg.float64}
    found, wanted = nn.SyncBatchNorm(5, **options)(whole[rows]), nn.BatchNorm1d(5, **options)(whole)
    assert_close([found], [wanted[rows]], 1e-7)
    ours, theirs = (xg.autograd.grad(xg.sin(y).sum(), whole)[0] for y in (found, wanted))
    assert_close([distributed.all_reduce(ours)], [theirs], 1e-7)
