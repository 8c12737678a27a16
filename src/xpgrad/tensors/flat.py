"""`x.flat`: NumPy's flat iterator, for tensors."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike, Shape
from xpgrad.core.dtypes import DTypeLike
from xpgrad.tensors.memory_order import is_contiguous
from xpgrad.tensors.registry import functions
from xpgrad.tensors.tensor import Tensor, as_tensor


def cycled(x: Tensor, shape: Shape) -> Tensor:
    """The elements of `x`, repeated until they fill this shape."""
    positions = functions.arange(math.prod(shape), device=x.device) % x.size
    return +x.reshape(-1)[positions].reshape(shape)


class Flat:
    """`x.flat`: the elements in C order, to iterate over, read and write."""

    def __init__(self, base: Tensor) -> None:
        self.base, self.index = base, 0

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Tensor]:
        return self

    def __next__(self) -> Tensor:
        if self.index == len(self):
            raise StopIteration
        self.index += 1
        return self[self.index - 1]

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.copy(), dtype)

    def copy(self) -> Tensor:
        return self.base.flatten()

    def _element(self, position: Any) -> tuple[Any, ...]:
        return np.unravel_index(range(len(self))[position], self.base.shape)

    def __getitem__(self, key: Any) -> Tensor:
        if isinstance(key, int | np.integer):
            return self.base[self._element(key)]
        return +self.base.reshape(-1)[key]

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        """As in NumPy, too few values repeat and too many are cut short."""
        if isinstance(key, int | np.integer):
            self.base[self._element(key)] = value
            return
        line, values = self.base.ravel(), as_tensor(value, self.base.device)
        if values.size:
            line[key] = values.reshape(()) if values.size == 1 else cycled(values, line[key].shape)
            if not is_contiguous(self.base, "C"):  # so `line` is a copy
                self.base[...] = line.reshape(self.base.shape)
