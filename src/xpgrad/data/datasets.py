"""Datasets, and the ways to split and join them."""

import bisect
import itertools
import math
import operator
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from xpgrad.data.seeding import shuffler
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.generator import Generator
from xpgrad.tensors.tensor import Tensor

Sample = TypeVar("Sample", covariant=True)


class Dataset(Generic[Sample]):
    """Samples by index. A loader also accepts any object with `__getitem__` and `__len__`."""

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__().")

    def __add__(self, other: Any) -> "Dataset[Sample]":
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Sample]):
    """A stream of samples. Each worker iterates a copy: split the work by `get_worker_info`."""

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__().")

    def __add__(self, other: Any) -> "Dataset[Sample]":
        return ChainDataset([self, other])


def is_stream(dataset: Any) -> bool:
    """Whether a dataset is iterated rather than indexed. PyTorch's IterableDataset counts too."""
    kinds = type(dataset).__mro__
    is_marked = any(kind.__name__ == "IterableDataset" for kind in kinds)
    return is_marked or (isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__"))


def by_position(dataset: Any) -> Any:
    """An object whose [n] is the n-th sample. A pandas object would treat n as a label."""
    return dataset.iloc if hasattr(type(dataset), "iloc") else dataset


def _common_length(owner: object, parts: Iterable[Any]) -> int:
    lengths = [len(part) for part in parts]
    if len(set(lengths)) != 1:
        raise ValueError(f"{type(owner).__name__} needs parts of one length, not of {lengths}.")
    return lengths[0]


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample i is the tuple of row i of each tensor. NumPy arrays are used without a copy."""

    def __init__(self, *tensors: Any) -> None:
        self.tensors = tuple(
            asarray(x, device=None if isinstance(x, Tensor) or is_array(x) else "cpu")
            for x in tensors
        )
        _common_length(self, self.tensors)

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple([tensor[index] for tensor in self.tensors])

    def __len__(self) -> int:
        return len(self.tensors[0])


class StackDataset(Dataset[Any]):
    """Sample i is the tuple of sample i of each dataset, or a dict if the datasets are named."""

    def __init__(self, *datasets: Any, **named: Any) -> None:
        if datasets and named:
            raise ValueError("StackDataset takes datasets with names or without, but not both.")
        self.datasets = named or datasets
        self._length = _common_length(self, named.values() or datasets)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.datasets, dict):
            return {name: by_position(dataset)[index] for name, dataset in self.datasets.items()}
        return tuple([by_position(dataset)[index] for dataset in self.datasets])

    def __len__(self) -> int:
        return self._length


class ConcatDataset(Dataset[Sample]):
    """The concatenation of several indexed datasets."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(map(is_stream, self.datasets)):
            raise ValueError(
                "ConcatDataset needs datasets with indices. ChainDataset joins streams."
            )
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: Any) -> Sample:
        if not -len(self) <= index < len(self):
            raise IndexError(f"The index {index} is out of range for {len(self)} samples.")
        index = operator.index(index) % len(self)
        which = bisect.bisect_right(self.cumulative_sizes, index)
        start = self.cumulative_sizes[which - 1] if which else 0
        return by_position(self.datasets[which])[index - start]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Sample]):
    """The concatenation of several streams."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)

    def __iter__(self) -> Iterator[Sample]:
        return itertools.chain.from_iterable(self.datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


def as_indices(indices: Any) -> Any:
    """Convert indices, such as a pandas Series, to a list or array that is indexed by position."""
    if not hasattr(indices, "tolist"):
        return indices
    if np.dtype(bool) == getattr(indices, "dtype", None):
        raise TypeError("Expected indices, but got a mask of booleans: use np.flatnonzero(mask).")
    return indices if isinstance(indices, np.ndarray) else indices.tolist()


class Subset(Dataset[Sample]):
    """The samples at some indices."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, as_indices(indices)

    def __getitem__(self, index: Any) -> Sample:
        if isinstance(index, list):
            return by_position(self.dataset)[[self.indices[i] for i in index]]
        return by_position(self.dataset)[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[Any]]:
    """Disjoint random subsets of these lengths, or of these fractions of the whole.

    >>> [len(part) for part in random_split(range(11), [0.8, 0.2])]
    [9, 2]
    """
    total, counts = len(dataset), list(lengths)
    if math.isclose(sum(counts), 1) and min(counts) >= 0:
        counts = [math.floor(total * fraction) for fraction in lengths]
        for turn in range(total - int(sum(counts))):
            counts[turn % len(counts)] += 1
        if any(fraction and not count for fraction, count in zip(lengths, counts, strict=True)):
            warnings.warn(f"A split of {total} samples is empty: {counts}.", stacklevel=2)
    if sum(counts) != total or any(count < 0 or count % 1 for count in counts):
        raise ValueError(
            f"The lengths {list(lengths)} must be counts that sum to {total}, "
            "or fractions that sum to 1."
        )
    order = shuffler(generator).permutation(total).tolist()
    bounds = itertools.pairwise(itertools.accumulate(map(int, counts), initial=0))
    return [Subset(dataset, order[start:stop]) for start, stop in bounds]
