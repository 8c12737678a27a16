"""Turning a list of samples into a batch of tensors."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from xpgrad.adapters.numpy import buffer_pool
from xpgrad.core.dtypes import PYTHON_NUMBERS, is_numeric
from xpgrad.core.errors import ShapeError
from xpgrad.tensors.from_python import as_array, is_array
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.functions.manipulation import stack
from xpgrad.tensors.tensor import Tensor, wrap_mutable

LARGE = 1 << 12  # bytes; from this size, the cost of collating a sample is mostly copying


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack the samples' arrays and numbers into tensors, keeping their dicts and sequences.

    >>> default_collate([{"x": 0.5, "name": "a"}, {"x": 2, "name": "b"}])
    {'x': Tensor([0.5, 2. ]), 'name': ['a', 'b']}
    """
    if not len(batch):
        raise ValueError("A batch needs at least one sample.")
    return _collated(batch, "sample")


def collated_as_read(samples: Iterator[Any], count: int) -> Any:
    """Like `default_collate`, but copy large arrays into the batch while they are in the cache."""
    batch = list(itertools.islice(samples, 1))
    if not batch or type(batch[0]) not in (tuple, list, dict):
        return default_collate([*batch, *samples])
    kind, length = type(batch[0]), len(batch[0])
    stacks = {
        key: buffer_pool.empty((count, *array.shape), array.dtype)
        for key, item in (batch[0].items() if kind is dict else enumerate(batch[0]))
        if _is_large(array := _array_in(item))
    }
    if not stacks:
        return default_collate([*batch, *samples])
    for row, sample in enumerate(itertools.chain([batch.pop()], samples)):
        if type(sample) is not kind or len(sample) != length:
            return default_collate([*batch, sample, *samples])
        batch.append(sample := dict(sample) if kind is dict else list(sample))
        for key, rows in list(stacks.items()):
            array = _array_in(sample.get(key) if isinstance(sample, dict) else sample[key])
            if _is_large(array) and (array.shape, array.dtype) == (rows.shape[1:], rows.dtype):
                rows[row] = array
                sample[key] = rows[row]
            else:
                del stacks[key]
    for sample, key in itertools.product(batch, stacks):
        sample[key] = 0
    result = default_collate(batch)
    for key, rows in stacks.items():
        result[key] = wrap_mutable(rows)
    return result


def _array_in(item: Any) -> Any:
    return item._share() if type(item) is Tensor else item


def _is_large(array: Any) -> bool:
    is_plain = type(array) is np.ndarray and array.dtype.kind in "biufc" and array.dtype.isnative
    return is_plain and array.nbytes >= LARGE


def _collated(batch: Sequence[Any], place: str) -> Any:
    first = batch[0]
    if isinstance(first, str | bytes):
        return list(batch)
    if isinstance(first, Mapping):
        keys = [item.keys() if hasattr(item, "keys") else type(item) for item in batch]
        _require_alike(keys, place, "keys")
        parts = {
            key: _collated([item[key] for item in batch], f"{place}[{key!r}]") for key in first
        }
        return _like_mapping(first, parts)
    if isinstance(first, Sequence):
        lengths = [len(item) if hasattr(item, "__len__") else type(item) for item in batch]
        _require_alike(lengths, place, "lengths")
        columns = enumerate(zip(*batch, strict=True))
        return _like_sequence(first, [_collated(column, f"{place}[{i}]") for i, column in columns])
    return _stacked(batch, place)


def _require_alike(forms: list[Any], place: str, what: str) -> None:
    if forms.count(forms[0]) != len(forms):
        other = next(form for form in forms if form != forms[0])
        raise ShapeError(
            f"In one batch, {place} has the {what} {forms[0]} and {other}. Make them alike, or "
            "give the loader a collate_fn, such as one that calls nn.utils.rnn.pad_sequence."
        )


def _raw(item: Any, place: str) -> Any:
    """Convert an item to a NumPy array. A tensor stays one if it is traced or on another device."""
    if isinstance(item, Tensor):
        return value if isinstance(value := item._share(), np.ndarray | np.generic) else item
    if is_array(item) and not hasattr(item, "numpy") and not isinstance(item, np.ndarray):
        return asarray(item)
    try:
        return as_array(item.numpy() if hasattr(item, "numpy") else item)
    except TypeError as error:
        raise TypeError(
            f"Cannot put {place}, a {type(item).__name__}, in a batch. {error} "
            "Convert it in the dataset, or give the loader a collate_fn."
        ) from None


def _stacked(batch: Sequence[Any], place: str) -> Tensor:
    if all(kind in PYTHON_NUMBERS or issubclass(kind, np.number) for kind in set(map(type, batch))):
        return wrap_mutable(as_array(batch))
    items = [item if type(item) is np.ndarray else _raw(item, place) for item in batch]
    _require_alike([item.shape for item in items], place, "shapes")
    if any(isinstance(item, Tensor) for item in items):
        return stack(items)
    first = items[0]
    if not _is_large(first) or any(item.dtype != first.dtype for item in items):
        return wrap_mutable(_raw(np.array(items), place))
    return wrap_mutable(
        np.stack(items, out=buffer_pool.empty((len(items), *first.shape), first.dtype))
    )


def _like_mapping(model: Any, parts: dict[Any, Any]) -> Any:
    if type(model) is not dict:
        with contextlib.suppress(TypeError, AttributeError):  # not every mapping can be changed
            mapping = copy.copy(model) if isinstance(model, dict) else type(model)(parts)
            mapping.update(parts)
            return mapping
    return parts


def _like_sequence(model: Any, parts: list[Any]) -> Any:
    return type(model)(*parts) if hasattr(model, "_fields") else parts


def map_leaves(function: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, Mapping):
        return _like_mapping(data, {key: map_leaves(function, item) for key, item in data.items()})
    if isinstance(data, list | tuple):
        parts = [map_leaves(function, item) for item in data]
        return tuple(parts) if type(data) is tuple else _like_sequence(data, parts)
    return function(data)


def default_convert(data: Any) -> Any:
    """Convert a sample's NumPy arrays to tensors, as a loader does with batch_size=None."""

    def converted(item: Any) -> Any:
        is_numbers = isinstance(item, np.ndarray | np.generic) and is_numeric(item.dtype)
        return asarray(item, device="cpu", copy=True) if is_numbers else item

    return map_leaves(converted, data)
