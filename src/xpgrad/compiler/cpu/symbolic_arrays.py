"""The arrays that a kernel's Python wrapper is traced with, where lengths are symbols.

An ndarray cannot have such a shape. This class has the part of ndarray that describes memory and
takes views. It has no contents, so a wrapper that computes with NumPy raises a TypeError.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from xpgrad.compiler.cpu.calls import CCall
from xpgrad.compiler.cpu.loops import copying
from xpgrad.compiler.cpu.views import StridedView, allocated
from xpgrad.core.boxes import Shape
from xpgrad.core.shapes import as_axes, as_shape, fill_in


class SymbolicArray:
    __class__ = np.ndarray  # type: ignore[assignment]
    __array_ufunc__ = None

    def __init__(self, view: StridedView, calls: list[CCall]) -> None:
        self.view, self.calls = view, calls  # a copy is appended to `calls`
        self.shape, self.strides, self.dtype = view.shape, view.strides, view.dtype
        self.ndim, self.size, self.itemsize = len(view.shape), view.size, view.dtype.itemsize

    def _with(self, view: StridedView) -> SymbolicArray:
        return SymbolicArray(view, self.calls)

    @property
    def flags(self) -> SimpleNamespace:
        return SimpleNamespace(c_contiguous=self.view.is_dense)

    @property
    def T(self) -> SymbolicArray:
        return self.transpose(*reversed(range(self.ndim)))

    def transpose(self, *axes: Any) -> SymbolicArray:
        order = as_axes(axes[0] if len(axes) == 1 else axes, self.ndim)
        return self._with(self.view.permuted(order))

    def reshape(self, *shape: Any) -> SymbolicArray:
        shape = fill_in(as_shape(shape[0] if len(shape) == 1 else shape), self.shape)
        view = self.view.reshaped(shape)
        return self._with(view) if view else self.astype(self.dtype, "C").reshape(shape)

    def strided(self, shape: Shape, offset: int, strides: Shape) -> SymbolicArray:
        """What `np.ndarray` makes with this array as its buffer."""
        start = self.view.offset + offset
        return self._with(self.view._replace(offset=start, shape=shape, strides=strides))

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> SymbolicArray:
        if not copy and dtype == self.dtype and (order == "K" or self.view.is_dense):
            return self
        out = allocated(self.shape, np.dtype(dtype))
        self.calls += copying(out, self.view)
        return self._with(out)

    def __getitem__(self, key: Any) -> SymbolicArray:
        if key is None:
            return self.reshape(1, *self.shape)
        items = key if type(key) is tuple else (key,)
        if dots := [i for i, item in enumerate(items) if item is ...]:
            whole = [slice(None)] * (self.ndim - len(items) + 1)
            items = (*items[: dots[0]], *whole, *items[dots[0] + 1 :])
        if not all(isinstance(item, int | slice) for item in items):
            raise TypeError("Only integers and slices can index a symbolic array.")
        return self._with(self.view.sliced((*items, ...)))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[SymbolicArray]:
        return map(self.__getitem__, range(self.shape[0]))

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("A symbolic array has no contents.")

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
    ) -> Any:
        if function is np.broadcast_to:
            return self._with(self.view.broadcast(tuple(args[1])))
        return NotImplemented
