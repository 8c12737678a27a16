"""Samplers: the order in which a loader visits a dataset."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.data.datasets import as_indices
from xpgrad.data.seeding import checked, shuffler
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.generator import Generator

Index = TypeVar("Index", covariant=True)
CHUNK = 1 << 14  # indices are made this many at a time, so that a long epoch starts at once


def count_of(name: str, count: Any, least: int = 1) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < least:
        raise ValueError(f"{name} must be an integer from {least} up, not {count!r}.")
    return operator.index(count)


def _listed(indices: np.ndarray) -> Iterator[int]:
    for start in range(0, len(indices), CHUNK):
        yield from indices[start : start + CHUNK].tolist()


class Sampler(Generic[Index]):
    """The indices of one epoch. A loader also accepts any other iterable of indices."""

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__().")


class SequentialSampler(Sampler[int]):
    """The indices in order: 0, 1, 2 and so on."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """A new random order each epoch. Without replacement, no index repeats until all are used."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement = data_source, replacement
        self._count = None if num_samples is None else count_of("num_samples", num_samples)
        self.generator = checked(generator)
        self._size()

    def _size(self) -> int:
        if not len(self.data_source):
            raise ValueError("The dataset is empty, so there is nothing to shuffle.")
        return len(self.data_source)

    @property
    def num_samples(self) -> int:
        return self._count or len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        rng, size, left = shuffler(self.generator), self._size(), self.num_samples
        while left:
            drawn = rng.integers(size, size=CHUNK) if self.replacement else rng.permutation(size)
            yield from _listed(drawn[:left])
            left -= min(left, len(drawn))

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The given indices, in a new random order in each epoch."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = as_indices(indices), checked(generator)

    def __iter__(self) -> Iterator[int]:
        order = shuffler(self.generator).permutation(len(self))
        return map(self.indices.__getitem__, _listed(order))

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """Random indices, each drawn with a probability in proportion to its weight."""

    def __init__(
        self, weights: ArrayLike, num_samples: int, replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:  # fmt: skip
        self.weights = asarray(weights, "float64", device="cpu", copy=True).detach()
        self.num_samples, self.replacement = count_of("num_samples", num_samples), replacement
        self.generator = checked(generator)
        self._chances()

    def _chances(self) -> np.ndarray:
        weights = asarray(self.weights, "float64").numpy()
        if weights.ndim != 1 or not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError(f"weights must be one row of finite numbers from 0 up, not {weights}.")
        if (possible := np.count_nonzero(weights)) < (1 if self.replacement else len(self)):
            raise ValueError(
                f"Cannot draw {len(self)} samples with replacement={self.replacement}, "
                f"as {possible} weights are above zero."
            )
        weights = weights / weights.max()
        return weights / weights.sum()

    def __iter__(self) -> Iterator[int]:
        rng, chances = shuffler(self.generator), self._chances()
        if self.replacement:
            return _listed(rng.choice(len(chances), len(self), p=chances))
        with np.errstate(divide="ignore"):  # the Gumbel top-k trick samples without replacement
            keys = np.log(chances) + rng.gumbel(size=len(chances))
        return _listed(np.argsort(-keys)[: len(self)])

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Any]]):
    """Another sampler's indices, in lists of `batch_size`.

    >>> list(BatchSampler(range(5), 2, drop_last=False))
    [[0, 1], [2, 3], [4]]
    """

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        self.sampler, self.drop_last = sampler, drop_last
        self.batch_size = count_of("batch_size", batch_size)

    def __iter__(self) -> Iterator[list[Any]]:
        items, least = iter(self.sampler), self.batch_size if self.drop_last else 1
        while len(batch := list(itertools.islice(items, self.batch_size))) >= least:
            yield batch

    def __len__(self) -> int:
        count = len(self.sampler)  # type: ignore[arg-type]
        return (count if self.drop_last else count + self.batch_size - 1) // self.batch_size
