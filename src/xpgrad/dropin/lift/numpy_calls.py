"""Calls of NumPy's functions and of arrays' methods, wherever in their arguments a tensor is."""

import functools
import inspect
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from xpgrad.core.devices import host
from xpgrad.dropin.lift.access import iterable
from xpgrad.dropin.lift.entry import lifted
from xpgrad.dropin.lift.inlining import rewritten_method
from xpgrad.dropin.numpy.operands import array_of, map_tensors
from xpgrad.dropin.numpy.protocols import apply_function, apply_ufunc
from xpgrad.dropin.numpy.registry import IMPLEMENTATIONS
from xpgrad.dropin.shadows import find_tensors, shadow_or_self, writable
from xpgrad.dropin.unwrapping import (
    ATOMS,
    as_number,
    concrete_value,
    is_traced,
    untraced_to_numpy,
)
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.pandas_checks import check_reduction
from xpgrad.tensors.tensor import Tensor

_WRITING = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}
_WRITING_METHODS = (
    "fill",
    "put",
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
)
_CALLING_BACK = {np.apply_along_axis, np.apply_over_axes, np.fromfunction, np.piecewise}

Arguments = tuple[list[Any], dict[str, Any], list[Tensor]]


def arguments(args: Any, kwargs: dict[str, Any]) -> Arguments:
    """The arguments with shadows in place of their arrays, and the tensors among them."""
    items, tensors = find_tensors([*args, *kwargs.values()])
    return items[: len(args)], dict(zip(kwargs, items[len(args) :], strict=True)), tensors


def _prepared(args: list[Any], kwargs: dict[str, Any], tensors: list[Tensor], written: Any) -> None:
    """Give shadows to the arrays that are written to, and move the rest to the tensors' device."""
    traced, device = next(filter(is_traced, tensors), None), tensors[0].device

    def prepare(x: Any, is_written: bool) -> Any:
        if type(x) in (list, tuple) and (is_written or device != host()):
            return type(x)(prepare(part, is_written) for part in x)
        if not isinstance(x, np.ndarray) or x.dtype.kind not in "biufc":
            return x
        if is_written:
            return writable(x, traced) if traced is not None and x.dtype.kind in "fc" else x
        return x if device == host() else asarray(x, device=device)

    args[:] = [prepare(x, position in written) for position, x in enumerate(args)]
    kwargs.update({name: prepare(x, name == "out") for name, x in kwargs.items()})


@functools.cache
def _out_position(function: Any) -> list[int]:
    """The position of the `out` parameter, for calls that pass it without its name."""
    if function not in IMPLEMENTATIONS or isinstance(function, np.ufunc):
        return []
    parameters = inspect.signature(IMPLEMENTATIONS[function]).parameters.values()
    return [i for i, p in enumerate(parameters) if p.name == "out" and p.kind != p.KEYWORD_ONLY]


def _finished(result: Any, given: Any, handed: Any, tensors: list[Tensor]) -> Any:
    """A function that returns its argument, as with out=, returns the caller's own array."""
    for original, passed in zip(given, handed, strict=True):
        if result is passed and isinstance(original, np.ndarray) and original.dtype.kind != "O":
            return original
    return untraced_to_numpy(result, tensors)


def call(function: Any, /, *given: Any, **named: Any) -> Any:
    """Call a NumPy function, a ufunc or a method of one."""
    if function is np.fromiter and given and isinstance(given[0], Iterable):  # it may yield tensors
        count = named.get("count", given[2] if len(given) > 2 else -1)
        given = (
            list(itertools.islice(iterable(given[0]), count if count >= 0 else None)),
            *given[1:],
        )
    args, kwargs, tensors = arguments([*map(_as_array, given)], named)
    if function in _CALLING_BACK:  # the callback may bring tensors in
        return untraced_to_numpy(
            apply_function(function, tuple(map(_callback, args)), kwargs), tensors
        )
    if not tensors:
        return function(*given, **named)
    if function in (np.array, np.asarray) and _wants_objects(*args, **kwargs):
        return _objects(args[0])
    ufunc = getattr(function, "__self__", function)
    if isinstance(ufunc, np.ufunc):
        method = "__call__" if ufunc is function else function.__name__
        written = {"at": [0], "__call__": range(ufunc.nin, ufunc.nargs)}.get(method, ())
        _prepared(args, kwargs, tensors, written)
        result = apply_ufunc(ufunc, method, tuple(_weakened(args)), dict(kwargs))
    else:
        _prepared(args, kwargs, tensors, [0] if function in _WRITING else _out_position(function))
        result = apply_function(function, tuple(args), dict(kwargs))
    return _finished(result, (*given, *named.values()), (*args, *kwargs.values()), tensors)


def _wants_objects(data: Any = None, dtype: Any = None, *rest: Any, **options: Any) -> bool:
    return data is not None and dtype is not None and np.dtype(dtype) == object and not options


def _objects(data: Any) -> np.ndarray:
    """`np.array(data, dtype=object)`. NumPy finds the shape, also of rows that differ in length."""
    objects = np.array(map_tensors(concrete_value, data), dtype=object)
    for place in np.ndindex(objects.shape):
        objects[place] = functools.reduce(operator.getitem, place, data)
    return objects


def _as_array(x: Any) -> Any:
    """The tensor that an object's own `__array__` gives, if it gives one. Otherwise the object."""
    if type(x) in ATOMS or isinstance(x, Tensor | np.ndarray):
        return x
    if type(x) in (list, tuple):
        return x if not x or not hasattr(x[0], "__array__") else type(x)(map(_as_array, x))
    overrides = hasattr(x, "__array_ufunc__") or hasattr(x, "__array_function__")
    if overrides or (method := rewritten_method(x, "__array__")) is None:
        return x
    array = shadow_or_self(method())
    return array if isinstance(array, Tensor) else x


def _weakened(args: list[Any]) -> list[Any]:
    """Cast tensors that represent Python numbers, so that they do not widen the result's dtype."""
    if not any(isinstance(x, Tensor) and x._is_weak_scalar for x in args):
        return args
    dtypes = [
        x.dtype for x in args if hasattr(x, "dtype") and not getattr(x, "_is_weak_scalar", False)
    ]
    return [
        x.astype(np.result_type(*dtypes, x.dtype.type().item()))
        if dtypes and getattr(x, "_is_weak_scalar", False)
        else x
        for x in args
    ]


def _callback(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(map(_callback, item))
    if not callable(item):
        return item
    return lambda *args, **kwargs: lifted(item)(*map(untraced_to_numpy, args), **kwargs)


def call_method(owner: Any, method: Any, /, *given: Any, **named: Any) -> Any:
    """Call a method of an ndarray, of a NumPy scalar or of a tensor."""
    name = method.__name__
    args, kwargs, tensors = arguments((owner, *given), named)
    if not tensors or (owner.dtype.kind == "O" and name in ("tolist", "copy", "ravel", "reshape")):
        return method(*given, **named)
    if isinstance(owner, Tensor) and not hasattr(np.ndarray, name):  # such as detach
        return method(*args[1:], **kwargs)
    is_written = name in _WRITING_METHODS
    _prepared(args, kwargs, tensors, [0] if is_written else _out_position(getattr(np, name, None)))
    x, *rest = args
    if is_written and isinstance(x, np.ndarray):
        return method(*map_tensors(concrete_value, rest), **map_tensors(concrete_value, kwargs))
    x = x if isinstance(x, Tensor) else array_of(x)
    check_reduction(x, name, given, named)
    if name == "tolist":
        return _as_lists(x)
    if name == "item":
        return as_number(x if not rest else x[(*rest,)] if len(rest) > 1 else x.ravel()[rest[0]])
    if name == "__deepcopy__" and type(x) is Tensor and is_traced(x):
        return x.copy()
    result = getattr(x, name)(*rest, **kwargs)
    if x is owner and not is_traced(x):  # a tensor that the code made for itself
        return result
    return _finished(result, (owner, *given, *named.values()), (*args, *kwargs.values()), tensors)


def _as_lists(x: Tensor) -> Any:
    if not is_traced(x):
        return x.tolist()
    return [_as_lists(row) for row in x] if x.ndim else as_number(x)
