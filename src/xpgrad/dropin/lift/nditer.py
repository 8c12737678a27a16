"""`np.nditer` for tensors. NumPy iterates over flat indices, and each index becomes a view."""

from typing import Any

import numpy as np

from xpgrad.dropin.lift import numpy_calls
from xpgrad.dropin.lift.callees import substitutes
from xpgrad.dropin.lift.items import get_item, set_item
from xpgrad.dropin.lift.opaque_calls import call_compiled

_FLAGS = {"c_index", "f_index", "multi_index", "refs_ok", "zerosize_ok"}


@substitutes(np.nditer)
def _nditer(op: Any, flags: Any = None, op_flags: Any = None, *rest: Any, **options: Any) -> Any:
    operands = list(op) if isinstance(op, list | tuple) else [op]
    is_simple = not rest and options.keys() <= {"order"} and _FLAGS.issuperset(flags or ())
    if not is_simple or any(x is None for x in operands):
        return call_compiled(np.nditer, op, flags, op_flags, *rest, **options)
    return _Iterator([numpy_calls.call(np.asarray, x) for x in operands], flags, options)


def _positions(array: Any) -> np.ndarray:
    """Each element's flat index, with the array's memory order, which nditer follows."""
    backwards = tuple(axis for axis, stride in enumerate(array.strides) if stride < 0)
    axes = np.argsort([-abs(stride) for stride in array.strides], stable=True)
    positions = np.empty([array.shape[axis] for axis in axes], int).transpose(np.argsort(axes))
    positions = np.flip(positions, backwards) if backwards else positions
    positions[...] = np.arange(array.size).reshape(array.shape)
    return positions


class _Iterator:
    def __init__(self, operands: list[Any], flags: Any, options: dict[str, Any]) -> None:
        self.operands = tuple(operands)
        self.indices = np.nditer([_positions(x) for x in operands], flags, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.indices, name)

    def __getitem__(self, which: int) -> Any:
        array = self.operands[which]
        place = np.unravel_index(self.indices[which], array.shape)
        return get_item(array, (*map(int, place), ...))

    def __setitem__(self, which: int, value: Any) -> None:
        set_item(value, self[which], ...)

    @property
    def value(self) -> Any:
        views = tuple(self[which] for which in range(len(self.operands)))
        return views if len(views) > 1 else views[0]

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        next(self.indices)
        return self.value

    def __enter__(self) -> "_Iterator":
        return self

    def __exit__(self, *error: Any) -> None:
        self.indices.close()
