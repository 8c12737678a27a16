"""Datasets, samplers and collation, in one process."""

import collections

import numpy as np
import pandas as pd
import pytest
import torch

import xpgrad as xg
from xpgrad import data
from xpgrad.core.trees import tree_map

Pair = collections.namedtuple("Pair", "left right")


def plain(tree):
    def described(x):
        return (str(x.dtype).removeprefix("torch."), x.tolist()) if hasattr(x, "dtype") else x

    return tree_map(lambda x: list(x) if isinstance(x, tuple) else described(x), tree)


def rich_sample(i):
    image = np.arange(2400, dtype=np.float32).reshape(40, 60).T[::-1] + i
    return {
        "image": image,
        "pair": Pair(i, [i / 2, i > 2]),
        "small": np.uint8([i]),
        "n": np.int16(i),
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 3},
        {"batch_size": 3, "drop_last": True},
        {"batch_size": None},
        {"batch_size": 2, "sampler": [6, 0, 0]},
        {"batch_sampler": [[1, 2], np.array([5]), range(3)]},
    ],
)
def test_batches_match_pytorch(options):
    samples = [rich_sample(i) for i in range(7)]
    ours = data.DataLoader(samples, **options)
    copies = [sample | {"image": sample["image"].copy()} for sample in samples]
    theirs = torch.utils.data.DataLoader(copies, **options)
    assert len(ours) == len(theirs)
    assert plain(list(ours)) == plain(list(theirs))
    assert type(next(iter(ours))["pair"]) is Pair


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([1, 2.5], [1, 2.5]),
        ([np.int8([1] * 5000), np.float32([0.5] * 5000)], [[1] * 5000, [0.5] * 5000]),
        ([np.ones(600, ">f8")], [[1] * 600]),
        ([xg.tensor([1, 2])[0], 3], [1, 3]),
        ([torch.ones(2), torch.zeros(2)], [[1, 1], [0, 0]]),
        ([pd.Series([1, 2]), pd.Series([3, 4], index=[1, 0])], [[1, 2], [3, 4]]),
    ],
)
def test_mixed_samples_lose_nothing(samples, expected):
    (nested,) = next(iter(data.DataLoader([(sample,) for sample in samples], 9)))
    for batch in (data.default_collate(samples), nested):
        assert (batch.tolist(), batch.device) == (expected, "cpu")


def test_tensors_are_stacked_where_they_are_and_keep_their_gradient(device):
    x = xg.asarray([[1.0], [2.0], [3.0]], device=device).requires_grad_()
    for dataset in (data.TensorDataset(x), [(row,) for row in x]):
        (batch,) = next(iter(data.DataLoader(dataset, 2)))
        batch.sum().backward()
    assert (batch.device, x.grad.tolist()) == (device, [[2], [2], [0]])


def test_a_tensor_dataset_is_gathered_at_once_unless_a_subclass_reads_otherwise():
    class Doubled(data.TensorDataset):
        def __getitem__(self, index):
            return [2 * x for x in super().__getitem__(index)]

    class Negated(data.Subset):
        def __getitem__(self, index):
            return [-x for x in super().__getitem__(index)]

    frame = pd.DataFrame({"a": [0, 1, 2, 3], "b": [4, 5, 6, 7]}, index=[9, 8, 7, 6])
    for kind, subset, factor in [
        (data.TensorDataset, data.Subset, 1),
        (Doubled, data.Subset, 2),
        (data.TensorDataset, Negated, -1),
    ]:
        inner = data.Subset(kind(frame, frame["b"]), pd.Series([3, 1, -2], index=[2, 1, 0]))
        rows, labels = next(iter(data.DataLoader(subset(inner, xg.tensor([2, 0])), 2)))
        assert (rows.tolist(), labels.tolist()) == (
            [[2 * factor, 6 * factor], [3 * factor, 7 * factor]],
            [6 * factor, 7 * factor],
        )


def test_a_dataset_may_read_a_whole_batch():
    class Table(list):
        def __getitems__(self, indices):
            return [len(indices)] * len(indices)

    assert [x.tolist() for x in data.DataLoader(Table("abc"), 2)] == [[2, 2], [1]]


def test_joined_datasets():
    joined = data.Subset(range(9), [8, 7]) + data.ConcatDataset([[], [1, 2], [], [3]])
    assert (list(joined), joined[-5]) == ([8, 7, 1, 2, 3], 8)
    assert data.StackDataset(a="xy", b=[1, 2])[1] == {"a": "y", "b": 2}
    assert list(data.StackDataset("xy", [1, 2])) == [("x", 1), ("y", 2)]
    loader = data.DataLoader(data.ChainDataset([[1, 2], [3]]), 2)
    assert (len(loader), [x.tolist() for x in loader]) == (2, [[1, 2], [3]])


@pytest.mark.parametrize("lengths", [[3, 0, 20], [0.8, 0.2], [0.35, 0.35, 0.3], [1.0]])
def test_random_split(lengths):
    parts = data.random_split(range(23), lengths, xg.Generator().manual_seed(0))
    theirs = torch.utils.data.random_split(range(23), lengths)
    assert list(map(len, parts)) == list(map(len, theirs))
    assert sorted(x for part in parts for x in part) == list(range(23))
    again = data.random_split(range(23), lengths, xg.Generator().manual_seed(0))
    assert list(parts[-1]) == list(again[-1]) != sorted(parts[-1])


def test_shuffling_follows_the_seed_and_changes_with_each_epoch():
    def epochs(seed, **options):
        xg.manual_seed(seed)
        loader = data.DataLoader(range(20), 20, shuffle=True, **options)
        return [batch.tolist() for _ in range(2) for batch in loader]

    first, second = epochs(0)
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert epochs(0) == [first, second] != epochs(1)
    assert len({str(epochs(n, generator=xg.Generator().manual_seed(5))) for n in range(2)}) == 1


def test_samplers_draw_with_the_right_chances():
    xg.manual_seed(0)
    for sampler, shares in [
        (data.RandomSampler(range(3), True, 20000), [1 / 3] * 3),
        (data.WeightedRandomSampler(xg.tensor([1, 0, 3]), 20000), [0.25, 0, 0.75]),
    ]:
        np.testing.assert_allclose(np.bincount(list(sampler)) / 20000, shares, atol=0.015)
    distinct = data.WeightedRandomSampler([1, 0, 3], 2, replacement=False)
    draws = collections.Counter(tuple(distinct) for _ in range(500))
    assert draws.keys() == {(0, 2), (2, 0)}
    assert 335 < draws[2, 0] < 415
    assert sorted(np.bincount(list(data.RandomSampler(range(3), num_samples=7)))) == [2, 2, 3]
    assert sorted(data.SubsetRandomSampler(np.array([9, 4, 6]))) == [4, 6, 9]


def test_pinning(other_device, monkeypatch):
    with pytest.warns(UserWarning, match="no effect"):
        (batch,) = data.DataLoader([1], pin_memory=True, pin_memory_device="cpu")
    assert batch.to(other_device, non_blocking=True).tolist() == [1]
    monkeypatch.setattr(other_device.adapter, "pinned", lambda array: -array, raising=False)
    loader = data.DataLoader([{"x": (1, "a")}], pin_memory=True, pin_memory_device=other_device)
    assert plain(list(loader)) == [{"x": [("int64", [-1]), ["a"]]}]


def test_pinned_batches_reach_the_card(other_device):
    if other_device.adapter.name != "cupy":
        pytest.skip("needs --device cuda or --device emulated")
    (x,) = next(iter(data.DataLoader(data.TensorDataset([1.0, 2.0]), 2, pin_memory=True)))
    assert other_device.adapter.cupy.cuda.pinned_memory.is_memory_pinned(x.numpy().ctypes.data)
    assert x.to("cuda", non_blocking=True).tolist() == [1, 2]


def batch_of(*samples):
    return list(data.DataLoader(samples, 2))


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (
            lambda: batch_of({"x": np.ones(2)}, {"x": np.ones(3)}),
            r"sample\['x'\].*\(2,\) and \(3,\)",
        ),
        (lambda: batch_of([np.ones(900)], [np.ones((1, 900))]), r"sample\[0\].*\(1, 900\)"),
        (lambda: batch_of([np.ones(900)], [np.ones(900), 2]), "lengths 1 and 2"),
        (lambda: batch_of({"x": np.ones(900)}, {"y": np.ones(900)}), "keys"),
        (lambda: batch_of([1], [1, 2]), "lengths 1 and 2.*pad_sequence"),
        (lambda: batch_of({"x": 1}, {"x": 1, "y": 2}), "keys"),
        (lambda: batch_of((1, 1), (2, None)), r"sample\[1\], a NoneType"),
        (lambda: batch_of(np.array(["a"])), "Cannot put sample"),
        (lambda: batch_of(np.ma.array([1.0], mask=True)), "mask"),
        (lambda: list(data.DataLoader([1], collate_fn=lambda _: next(iter(())))), "StopIteration"),
        (lambda: data.DataLoader(pd.DataFrame({0: [1]})), "TensorDataset"),
        (lambda: data.DataLoader([], shuffle=True), "empty"),
        (lambda: data.DataLoader([1], 0), "batch_size.*0"),
        (lambda: data.DataLoader([1], shuffle=True, sampler=[0]), "sampler.*shuffle"),
        (lambda: data.DataLoader([1], 2, batch_sampler=[[0]]), "batch_sampler.*batch_size"),
        (lambda: data.DataLoader(iter([1]), shuffle=True), "stream.*shuffle"),
        (lambda: data.DataLoader([1], persistent_workers=True), "num_workers=0"),
        (lambda: data.DataLoader([1], generator=np.random.default_rng()), "xg.Generator"),
        (lambda: setattr(data.DataLoader([1]), "batch_size", 2), "cannot change"),
        (lambda: data.TensorDataset([1], [1, 2]), r"\[1, 2\]"),
        (lambda: data.Subset([1, 2], np.array([True, False])), "mask"),
        (lambda: data.random_split(range(5), [2, 2]), "sum to 5"),
        (lambda: data.WeightedRandomSampler([1, -1], 1), "from 0 up"),
        (lambda: data.WeightedRandomSampler([1, 0], 2, False), "1 weights"),
    ],
)
def test_bad_input_is_named(action, cause):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
        action()


@pytest.mark.parametrize("batch_size", [None, 2])
def test_pandas_is_read_by_position_whatever_its_index(batch_size):
    def read(dataset):
        return [plain(batch) for batch in data.DataLoader(dataset, batch_size)]

    values, table = np.array([10, 20, 30]), np.arange(9).reshape(3, 3)
    series, frame = pd.Series(values, index=[2, 0, 1]), pd.DataFrame(table, index=[2, 0, 1])
    for wrap in (
        lambda x: x,
        lambda x: data.Subset(x, [2, 0]),
        lambda x: data.StackDataset(values, x),
        lambda x: data.StackDataset(labels=x),
        lambda x: data.ConcatDataset([values, x]),
    ):
        assert read(wrap(series)) == read(wrap(values))
    assert read(data.Subset(frame, [2, 0])) == read(data.Subset(table, [2, 0]))


@pytest.mark.parametrize("role", ["dataset", "sampler"])
def test_an_iterator_that_is_used_up_warns(role):
    loader = data.DataLoader(**{"dataset": range(3), role: iter([0, 1])})
    assert [batch.item() for batch in loader] == [0, 1]
    with pytest.warns(UserWarning, match="only once"):
        assert not list(loader)
