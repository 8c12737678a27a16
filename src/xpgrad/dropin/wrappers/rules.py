"""How a call on each class of array is done on tensors. A rule gives None if it knows no way."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpgrad.core.trees import tree_leaves
from xpgrad.dropin.numpy.protocols import apply_function
from xpgrad.dropin.numpy.registry import IMPLEMENTATIONS
from xpgrad.tensors.functions.elementwise import isnan, where
from xpgrad.tensors.tensor import Tensor, as_tensor

Function = Callable[..., Any]


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


# Each reduction, with what it needs beside `where=` to skip elements.
_REDUCTIONS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("sum", "mean", "prod", "std", "var")},
    **{name: {"initial": np.inf} for name in ("min", "amin")},
    **{name: {"initial": -np.inf} for name in ("max", "amax")},
}
# These give the right unmasked elements if the masked ones are 0.
_SAME_WITH_ZEROS = {
    "asanyarray", "astype", "clip", "concatenate", "copy", "cumsum", "diff", "expand_dims",
    "flatten", "getitem", "hstack", "nansum", "ravel", "reshape", "squeeze", "stack",
    "swapaxes", "transpose", "vstack",
}  # fmt: skip
# These methods of xarray only pick or rearrange elements.
_SELECTIONS = {
    "assign_coords", "broadcast_like", "copy", "drop_vars", "expand_dims", "getitem", "isel",
    "rename", "roll", "sel", "squeeze", "stack", "transpose",
}  # fmt: skip


def _elementwise(function: Function) -> Function | None:
    """The operator or the ufunc that `function` is, or that `np.ma`'s function wraps."""
    name = function.__name__
    if getattr(operator, name, None) is function:
        return None if name in ("getitem", "matmul") else function
    ufunc = function if isinstance(function, np.ufunc) else getattr(np, name, None)
    return ufunc if isinstance(ufunc, np.ufunc) and ufunc.signature is None else None


def _on_tensors(function: Function, numbers: Arguments) -> Any:
    if function in IMPLEMENTATIONS:  # NumPy does not hand all of these over, such as np.asarray
        return apply_function(function, *numbers)
    return function(*numbers.args, **numbers.kwargs)


def on_matrices(function: Function, numbers: Arguments, plain: Arguments, expected: Any) -> Any:
    """Also for any other subclass of ndarray, as far as its numbers turn out to agree."""
    if any(isinstance(x, np.matrix) for x in plain.args):
        if function is operator.mul and all(map(np.ndim, plain.args)):
            return operator.matmul(*(np.atleast_2d(as_tensor(x)) for x in numbers.args))
        if function is operator.pow:
            return np.linalg.matrix_power(*numbers.args)
    return _on_tensors(function, numbers)


def on_masked(function: Function, numbers: Arguments, plain: Arguments, expected: Any) -> Any:
    name, (x, *rest), kwargs = function.__name__, numbers.args, numbers.kwargs
    if elementwise := _elementwise(function):
        # The result is also masked where NumPy found a value outside the function's domain.
        mask = np.ma.getmaskarray(expected)
        return elementwise(
            *(where(mask, 1, y) if isinstance(y, Tensor) else y for y in (x, *rest)), **kwargs
        )
    if name.startswith("masked_") or name == "MaskedArray" or function is np.ma.array:
        return rest[0] if name == "masked_where" else x
    mask = np.ma.getmaskarray(plain.args[0]) if isinstance(x, Tensor) else np.array(False)
    if name in _REDUCTIONS:
        return getattr(np, name)(x, *rest, **kwargs, **_REDUCTIONS[name], where=~mask)
    if name == "filled":
        fills = [*rest, *kwargs.values(), np.ma.asarray(plain.args[0]).fill_value]
        return where(mask, next(fill for fill in fills if fill is not None), x)
    if name == "average" and not rest and kwargs.keys() <= {"weights"}:
        weights = kwargs.get("weights")
        return np.average(x, weights=where(mask, 0, 1.0 if weights is None else weights))
    if name == "compressed":
        return x[~mask]
    is_ma = str(getattr(function, "__module__", "")).startswith("numpy.ma")
    is_aware = name in _SAME_WITH_ZEROS or (name in ("dot", "where") and is_ma)
    if not is_aware and any(map(np.ma.is_masked, tree_leaves(plain))):
        return None
    if is_ma and not hasattr(np, name):
        return None
    return _on_tensors(getattr(np, name) if is_ma else function, numbers)


def on_labelled(function: Function, numbers: Arguments, plain: Arguments, expected: Any) -> Any:
    """xarray matches axes by name and elements by label, and its reductions skip NaN."""
    name, x, first = function.__name__, numbers.args[0], plain.args[0]
    if not hasattr(expected, "dims"):  # the function knows nothing of labels
        return x if name in ("item", "to_numpy") else _on_tensors(function, numbers)
    if elementwise := _elementwise(function):
        pairs = zip(numbers.args, plain.args, strict=True)
        return elementwise(*(_aligned(y, each, expected) for y, each in pairs), **numbers.kwargs)
    if name in _SELECTIONS:
        return np.ravel(x)[np.asarray(function(_positions(first), *plain.args[1:], **plain.kwargs))]
    if name in _REDUCTIONS:
        axes = tuple(i for i, dim in enumerate(first.dims) if dim not in expected.dims)
        options = {"ddof": plain.kwargs["ddof"]} if "ddof" in plain.kwargs else {}
        kept = ~isnan(x) | (plain.kwargs.get("skipna") is False)
        return getattr(np, name)(x, axes, **options, **_REDUCTIONS[name], where=kept)
    return None


def _positions(labelled: Any) -> Any:
    """The same labels, with each element's position in place of its value."""
    return labelled.copy(data=np.arange(labelled.size).reshape(labelled.shape))


def _aligned(numbers: Any, labelled: Any, result: Any) -> Any:
    """An operand's elements, in the places where they went into `result`."""
    if not hasattr(labelled, "dims"):
        return numbers
    positions = _positions(labelled).reindex_like(result).broadcast_like(result)
    return np.ravel(numbers)[np.asarray(positions.transpose(*result.dims), int)]
