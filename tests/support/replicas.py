"""What the tests of xg.distributed share. They hold for any number of ranks, one included."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import distributed, nn
from xpgrad.nn import functional as F

RANK, RANKS = distributed.rank(), distributed.world_size()
several_ranks = pytest.mark.skipif(RANKS == 1, reason="make mpi-check runs it on several ranks")


def network(seed=0, device="cpu"):
    """One weight is large enough to be aligned, and no size divides evenly among the ranks."""
    xg.manual_seed(seed)
    layers = nn.Linear(5, 67), nn.Tanh(), nn.Linear(67, 65), nn.LayerNorm(65), nn.Linear(65, 3)
    return nn.Sequential(*layers).double().to(device)


def batch(number, device="cpu"):
    rng = np.random.default_rng(number)
    arrays = rng.standard_normal((12, 5)), rng.integers(3, size=12)
    return [xg.asarray(x).to(device) for x in arrays]


def share(tensors):
    return [x[RANK::RANKS] for x in tensors]


def make_step(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    return step


def assert_close(ours, theirs, tolerance=1e-9):
    for a, b in zip(ours, theirs, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
            a, b = (x.numpy().astype(complex) for x in (a, b))
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_replicated(tensors):
    for x in tensors:
        np.testing.assert_array_equal(x.numpy(), distributed.broadcast(x.detach()).numpy())


def shared_folder(own):
    """Rank 0's temporary folder."""
    name = np.frombuffer(bytes(own) if RANK == 0 else b"", np.uint8)
    return type(own)(distributed.all_gather(name).numpy().tobytes().decode())
