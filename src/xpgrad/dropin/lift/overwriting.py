"""SciPy's `overwrite_a` and its like: the argument gets what SciPy would have left in it."""

import inspect
from typing import Any

import numpy as np

from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import explain_nan, sticky
from xpgrad.core.trees import tree_leaves
from xpgrad.core.user_code import package_of
from xpgrad.dropin.lift.rewritten_functions import lifted_frames
from xpgrad.dropin.numpy.operands import map_tensors
from xpgrad.dropin.scipy.registry import store, with_rule
from xpgrad.dropin.shadows import host_numbers
from xpgrad.dropin.unwrapping import is_traced
from xpgrad.tensors.memory_order import arranged, strides_of
from xpgrad.tensors.tensor import Tensor, as_tensor


def overwrite_arguments(function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Whether SciPy overwrites depends on dtypes and memory order, so it is tried on copies."""
    if not any(x is True for x in args) and not any("overwrite" in name for name in kwargs):
        return
    if package_of(next(lifted_frames(), "")) == "scipy":  # SciPy never reads such arrays again
        return
    try:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
    except ValueError:  # compiled code need not have a signature
        return
    if not any(flag for name, flag in given.items() if name.startswith("overwrite_")):
        return
    names = [name for name, x in given.items() if isinstance(x, Tensor | np.ndarray)]
    arrays = [as_tensor(given[name]) for name in names]
    if any(host_numbers(x._borrow()) is None for x in arrays):
        return

    def run(*numbers: np.ndarray) -> list[np.ndarray]:
        copies = [_copy_like(x, given[name]) for x, name in zip(numbers, names, strict=True)]
        function(**map_tensors(_numbers, given) | dict(zip(names, copies, strict=True)))
        return copies

    writes = []
    for i, left in enumerate(run(*map(_numbers, arrays))):
        if not np.array_equal(left, _numbers(arrays[i]), equal_nan=True):
            same = next((y for y in tree_leaves(result) if _holds(y, left)), None)
            if same is None:
                same = with_rule(lambda *x, i=i: run(*x)[i], _no_derivative, *arrays)
            writes.append((given[names[i]], same))
    for target, value in writes:
        store(target, ..., value)


def _numbers(x: Tensor) -> np.ndarray:
    return np.array(host_numbers(x._borrow()))


def _copy_like(numbers: np.ndarray, like: Any) -> np.ndarray:
    """A copy with the memory order of `like`, which is contiguous only if `like` is."""
    flags = like.flags
    if not flags.c_contiguous and not flags.f_contiguous:
        return np.stack([numbers, numbers], -1)[..., 0]
    return arranged(np.array(numbers), strides_of(like))


def _holds(y: Any, numbers: np.ndarray) -> bool:
    is_alike = isinstance(y, Tensor) and y.shape == numbers.shape and y.dtype == numbers.dtype
    return is_alike and np.allclose(_numbers(y), numbers, 1e-5, 1e-6 * abs(numbers).max())


def _no_derivative(g: Tensor, out: Tensor, *arrays: Tensor) -> list[Tensor]:
    error = GradientError(
        "SciPy has overwritten an argument with intermediate values, which have no derivative, "
        "and the result depends on them. Leave out the overwrite_ option."
    )
    if not is_traced(g):
        raise sticky(error)
    explain_nan(error)  # forward mode gets here even if nothing reads the argument again
    return [(g.sum().real * np.nan) * np.ones(x.shape) for x in arrays]
