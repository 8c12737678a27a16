"""The sampler's shares, and loaders that resume on another number of ranks."""

import warnings

import numpy as np
import pytest
from support.replicas import RANK, RANKS, shared_folder

import xpgrad as xg
from xpgrad import distributed
from xpgrad.data import DataLoader
from xpgrad.distributed import DistributedSampler


@pytest.mark.skipif(RANKS > 1, reason="PyTorch is slow to import, and one process covers it")
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("size", "ranks"), [(6, 3), (7, 3), (11, 4), (5, 1), (0, 2)])
def test_unshuffled_shares_are_pytorchs(size, ranks, drop_last):
    import torch

    for rank in range(ranks):
        arguments = range(size), ranks, rank, False, 0, drop_last
        ours = DistributedSampler(*arguments, pad=not drop_last)
        theirs = torch.utils.data.DistributedSampler(*arguments)
        assert (list(ours), len(ours)) == (list(theirs), len(theirs))


def test_epochs_have_one_order_on_all_ranks():
    xg.manual_seed(RANK)
    sampler, orders = DistributedSampler(range(23), pad=False), []
    for epoch in (0, 1, 0):
        sampler.set_epoch(epoch)
        orders.append(distributed.all_gather(list(sampler)).tolist())
        assert sorted(orders[-1]) == list(range(23))
        assert len(sampler) == len(list(sampler))
    assert orders[0] == orders[2] != orders[1]


def test_repeats_are_announced():
    with pytest.warns(UserWarning, match="2 samples do not divide among 5 ranks.*repeats 3"):
        assert len(list(DistributedSampler(range(2), 5, 0))) == 1
    assert list(DistributedSampler(range(2), 5, 3, shuffle=False, pad=True)) == [1]
    with warnings.catch_warnings(action="error"):
        list(DistributedSampler(range(10), 5, 0))


def test_bad_arguments():
    with pytest.raises(ValueError, match="below num_replicas=2"):
        DistributedSampler(range(4), 2, 2)
    with pytest.raises(ValueError, match="none of 1 samples"):
        DistributedSampler(range(1), 2, 0, drop_last=True)
    with pytest.raises(TypeError, match="length"):
        DistributedSampler(iter([]))


def loader_for(dataset, ranks=None, rank=None, batch_size=2):
    return DataLoader(
        dataset, batch_size, sampler=DistributedSampler(dataset, ranks, rank, pad=False)
    )


def test_an_epoch_is_finished_on_other_numbers_of_ranks():
    state, seen = None, []
    for ranks, batch_size, batches in ((2, 3, 2), (3, 2, 1), (3, 2, 1), (1, 4, 1), (4, 1, 99)):
        draws = set()
        for rank in reversed(range(ranks)):
            loader = loader_for(range(41), ranks, rank, batch_size)
            if state:
                loader.load_state_dict(state)
            draws.add(xg.random.normal().item())
            loader.sampler.set_epoch(3)
            seen += [i for _, x in zip(range(batches), loader, strict=False) for i in x.tolist()]
        state = loader.state_dict()
        assert len(draws) == ranks
    assert sorted(seen) == list(range(41))
    assert len(list(loader)) == len(loader) == 11


def test_another_dataset_is_refused():
    loader = loader_for(range(12))
    next(iter(loader))
    with pytest.raises(ValueError, match=r"'samples': 12.*'samples': 18"):
        loader_for(range(18)).load_state_dict(loader.state_dict())


class Noisy:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index + np.random.rand() + xg.random.uniform().item()


def test_each_rank_gets_its_own_random_numbers_back(tmp_path):
    path = shared_folder(tmp_path) / "run.safetensors"
    xg.manual_seed(RANK)
    np.random.seed(RANK)
    loader = loader_for(Noisy())
    batches = iter(loader)
    next(batches)
    distributed.save({"loaders": [loader.state_dict()]}, path)
    expected = [x.tolist() for x in batches]
    resumed = loader_for(Noisy())
    resumed.load_state_dict(xg.load(path)["loaders"][0])
    assert [x.tolist() for x in resumed] == expected
    assert len(expected) == 12 // RANKS - 1
