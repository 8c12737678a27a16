"""Reading batches from a dataset, in the loader's own process or in a worker."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpgrad.data.collate import collated_as_read, default_collate
from xpgrad.data.datasets import Subset, TensorDataset, by_position
from xpgrad.data.samplers import BatchSampler
from xpgrad.tensors.tensor import Tensor, wrap_mutable


class Exhausted(Exception):
    """The stream has no more samples."""


@dataclass
class Reader:
    dataset: Any
    collate: Callable[[Any], Any]
    is_stream: bool
    is_batched: bool
    batch_size: Any  # this and drop_last are only for a stream, which has no sampler
    drop_last: bool
    samples: Iterator[Any] | None = None

    def read(self, indices: Any) -> Any:
        """Read and collate the batch at `indices`. For a stream, read the next batch."""
        try:
            if self.is_stream:
                return self.collate(self._next_samples())
            if self.is_batched:
                return self._batch_at(indices)
            return self.collate(by_position(self.dataset)[indices])
        except StopIteration as error:  # uncaught, this would end the epoch silently
            raise RuntimeError("The dataset or the collate_fn raised StopIteration.") from error

    def _next_samples(self) -> Any:
        if self.samples is None:
            source = self.dataset
            if self.is_batched:
                source = BatchSampler(source, self.batch_size, self.drop_last)
            self.samples = iter(source)
        for samples in self.samples:
            return samples
        raise Exhausted

    def _batch_at(self, indices: Any) -> Any:
        dataset = self.dataset
        while _reads_as(dataset, Subset):
            dataset, indices = dataset.dataset, [dataset.indices[i] for i in indices]
        dataset = by_position(dataset)
        if hasattr(dataset, "__getitems__"):
            return self.collate(dataset.__getitems__(indices))
        if self.collate is not default_collate:
            return self.collate([dataset[i] for i in indices])
        if _reads_as(dataset, TensorDataset):
            rows = np.asarray(indices)
            if rows.ndim == 1 and rows.dtype.kind == "i":  # gather all rows in one call
                return [_rows_of(tensor, rows) for tensor in dataset.tensors]
        return collated_as_read((dataset[i] for i in indices), len(indices))


def _rows_of(tensor: Tensor, rows: np.ndarray) -> Tensor:
    array = tensor._borrow()
    return (
        wrap_mutable(array[rows])
        if type(array) is np.ndarray
        else tensor.take(rows.tolist(), axis=0)
    )


def _reads_as(dataset: Any, kind: Any) -> bool:
    """Whether `dataset` is an instance of `kind` that does not override how samples are read."""
    is_same = isinstance(dataset, kind) and type(dataset).__getitem__ is kind.__getitem__
    return is_same and not hasattr(dataset, "__getitems__")
