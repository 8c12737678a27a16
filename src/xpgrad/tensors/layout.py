"""NumPy's attributes that describe an array's memory: `strides`, `base` and `flags`."""

import numpy as np

from xpgrad.core.boxes import ShapeLike
from xpgrad.core.shapes import as_shape, fill_in
from xpgrad.ops.view_steps import Reshape
from xpgrad.tensors.memory_order import is_contiguous, layout_of
from xpgrad.tensors.registry import functions
from xpgrad.tensors.tensor import Tensor, wrap_mutable
from xpgrad.tensors.views import ReadOnlyStep, View, c_layout

LOCK = ReadOnlyStep("setflags(write=False)", lambda value: value, layout=lambda layout: layout)


def strides(x: Tensor) -> tuple[int, ...]:
    return tuple(stride * x.itemsize for _, stride in layout_of(x) or c_layout(x.shape))


def base(x: Tensor) -> Tensor | None:
    if x._view is None:
        return None
    whole = wrap_mutable(None)
    whole._cell = x._cell
    return whole


def places_in_cell(x: Tensor) -> np.ndarray:
    """The flat index in the cell of each element of `x`. A computed view gives its parent's."""
    shape = x._cell.value.shape
    places = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    for view in () if x._view is None else x._view.lineage():
        if isinstance(view.step, ReadOnlyStep):
            break
        places = places if view.step is None else view.step.take(np, places)
    return places


def _become_view(x: Tensor, step: Reshape | ReadOnlyStep) -> None:
    if x.requires_grad and x.is_leaf:
        raise ValueError("A leaf that requires grad keeps its shape and its flags.")
    view = x._make_view(step)
    x._view, x._strides, x._is_mutable = View(x._view, step), view._strides, True


def set_shape(x: Tensor, shape: ShapeLike) -> None:
    shape = fill_in(as_shape(shape), x.shape)
    functions.reshape(x, shape, copy=False)  # raises if no view has that shape
    _become_view(x, Reshape(x.shape, shape))


class Flags:
    """`x.flags`. Of its entries, only `writeable` can be set."""

    __slots__ = ("_tensor",)
    aligned, writebackifcopy = True, False

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    c_contiguous = contiguous = property(lambda self: is_contiguous(self._tensor, "C"))
    f_contiguous = fortran = property(lambda self: is_contiguous(self._tensor, "F"))
    fnc = property(lambda self: self.f_contiguous and not self.c_contiguous)
    forc = property(lambda self: self.f_contiguous or self.c_contiguous)
    owndata = property(lambda self: self._tensor._view is None)

    @property
    def writeable(self) -> bool:
        return self._tensor._view is None or self._tensor._view.is_writeable()

    @writeable.setter
    def writeable(self, flag: bool) -> None:
        x = self._tensor
        if self.writeable and not flag:
            _become_view(x, LOCK)
        elif flag and x._view is not None and x._view.step is LOCK:
            x._view = x._view.parent
        elif flag and not self.writeable:
            raise ValueError("This view cannot be made writeable. Write to a .copy() of it.")

    def __getitem__(self, key: str) -> bool:
        return getattr(self, _SHORT_NAMES.get(key, key.lower()))

    def __setitem__(self, key: str, flag: bool) -> None:
        setattr(self, _SHORT_NAMES.get(key, key.lower()), flag)


_SHORT_NAMES = {"C": "contiguous", "F": "fortran", "W": "writeable", "O": "owndata", "A": "aligned"}
