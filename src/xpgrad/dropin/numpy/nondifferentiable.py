"""Functions that return no floats, and so have no derivative to lose."""

import math
from functools import partial
from typing import Any

import numpy as np

from xpgrad.autodiff.backward import is_view
from xpgrad.autodiff.reverse import TAPE, ReverseBox
from xpgrad.core.boxes import ArrayLike
from xpgrad.core.devices import default_device
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.dropin.numpy.elementwise import isclose
from xpgrad.dropin.numpy.operands import array_of, concrete, from_host, map_tensors
from xpgrad.dropin.numpy.registry import implements, name_of
from xpgrad.ops.pointwise import note_comparison
from xpgrad.tensors.functions.selection import searchsorted
from xpgrad.tensors.layout import places_in_cell
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.to_python import is_followed


def _on_values(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = (concrete(given, name_of(function)) for given in (args, kwargs))
    return from_host(function(*args, **kwargs), default_device())


def _on_shapes(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a function that reads only shapes and dtypes, and so also works under vmap."""

    if function in (np.ndim, np.shape) and args and isinstance(args[0], Tensor):
        return getattr(args[0], function.__name__)

    def blank(x: Tensor) -> np.ndarray:
        return np.broadcast_to(np.zeros((), x.dtype), x.shape)

    return function(*map_tensors(blank, args), **map_tensors(blank, kwargs))


ON_VALUES: tuple[Any, ...] = (
    np.argpartition, np.argwhere, np.array2string, np.array_equiv, np.array_repr,
    np.array_str, np.flatnonzero, np.ix_, np.lexsort, np.min_scalar_type, np.packbits,
    np.ravel_multi_index, np.unpackbits, np.unravel_index,
)  # fmt: skip
ON_SHAPES: tuple[Any, ...] = (
    np.can_cast, np.common_type, np.diag_indices_from, np.einsum_path, np.iscomplexobj,
    np.isrealobj, np.ndim, np.result_type, np.shape, np.size, np.tril_indices_from,
    np.triu_indices_from,
)  # fmt: skip

for _function in ON_VALUES:
    implements(_function)(partial(_on_values, _function))
for _function in ON_SHAPES:
    implements(_function)(partial(_on_shapes, _function))


@implements(np.digitize)
def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Tensor:
    found = _on_values(np.digitize, x, bins, right)
    searchsorted(np.sort(array_of(bins)), array_of(x))  # this op shows a solver where it jumps
    return found


@implements(np.array_equal)
def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> bool:
    is_equal = _on_values(np.array_equal, a1, a2, equal_nan)
    followed = [x for x in (a1, a2) if isinstance(x, Tensor) and is_followed(x)]
    if is_equal and followed:
        note_comparison(array_of(a1)._share(), array_of(a2)._share())
    if is_equal and len(followed) == 1 and is_input(followed[0]):
        message = (
            "np.array_equal found the input equal to a constant, as a cache does. What the code "
            "then returns for this one point has no gradient. Clear the cache or turn it off, or "
            "compare xg.stop_gradient(x) if this is no cache."
        )
        raise sticky(GradientError(message))
    return is_equal


def is_input(x: Tensor, parts: int = 1) -> bool:
    """Whether this is a whole input of `grad`, or one of so many equal parts of it."""
    value = x._borrow()
    if type(value) is not ReverseBox or value.trace is TAPE:
        return False
    node: Any = value.node
    while is_view(node):
        node = node.parents[0]
    return node.op is None and 0 < parts * x.size == math.prod(node.shape)


@implements(np.allclose)
def allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(isclose(*args, **kwargs).all())


@implements(np.may_share_memory)
def may_share_memory(a: ArrayLike, b: ArrayLike, /, max_work: int | None = None) -> bool:
    """Whether a write to one argument may change the other. Tensors never alias plain arrays."""
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a._cell is b._cell


@implements(np.shares_memory)
def shares_memory(a: ArrayLike, b: ArrayLike, /, max_work: int | None = None) -> bool:
    return may_share_memory(a, b) and bool(np.isin(places_in_cell(a), places_in_cell(b)).any())
