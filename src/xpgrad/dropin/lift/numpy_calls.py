"""Calls of NumPy's functions and of arrays' methods, wherever in their arguments a tensor is."""

import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from xpgrad.core.capture_api import capturing
from xpgrad.core.devices import host
from xpgrad.dropin import wrappers
from xpgrad.dropin.lift.array_likes import converting, defers_to_method, via_array_method
from xpgrad.dropin.lift.caches import check_equal
from xpgrad.dropin.lift.entry import lifted
from xpgrad.dropin.lift.inline_caches import NUMBERS
from xpgrad.dropin.lift.items import iterable
from xpgrad.dropin.lift.rewritten_functions import rewrite
from xpgrad.dropin.lift.text import checked
from xpgrad.dropin.lift.unread_items import JOINING, joined
from xpgrad.dropin.numpy.operands import array_of, map_tensors
from xpgrad.dropin.numpy.protocols import apply_function, apply_ufunc
from xpgrad.dropin.numpy.registry import IMPLEMENTATIONS
from xpgrad.dropin.shadows import (
    SHADOWS,
    find_tensors,
    shadow_or_self,
    with_shadows,
    writable,
)
from xpgrad.dropin.unwrapping import (
    as_number,
    as_real,
    concrete_value,
    is_captured,
    is_left_alone,
    is_traced,
    like_operands,
    untraced_to_numpy,
)
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.numpy_bridge import is_real_tensor
from xpgrad.tensors.pandas_checks import check_reduction, without_labels
from xpgrad.tensors.tensor import Tensor

_WRITING = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}
_WRITING_METHODS = frozenset({
    "fill", "put", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__",
})  # fmt: skip
_CALLING_BACK = {np.apply_along_axis, np.apply_over_axes, np.fromfunction, np.piecewise}
UNFILLED = (np.empty, np.empty_like)
_COMPARING = (np.allclose, np.array_equal, np.array_equiv)
_READING_METHODS = frozenset({
    "all", "any", "astype", "clip", "conj", "copy", "cumsum", "flatten", "max", "mean", "min",
    "prod", "ravel", "reshape", "squeeze", "std", "sum", "transpose", "var",
})  # fmt: skip
_NUMBERS, _SEQUENCES = NUMBERS.types, (list, tuple)

DISPATCHER = type(np.sum)  # the class of functions that support `__array_function__`
Arguments = tuple[list[Any], dict[str, Any], list[Tensor]]


def arguments(args: Any, kwargs: dict[str, Any]) -> Arguments:
    """The arguments with shadows in place of their arrays, and the tensors among them."""
    items, tensors = find_tensors([*args, *kwargs.values()])
    return items[: len(args)], dict(zip(kwargs, items[len(args) :], strict=True)), tensors


def _prepare_arguments(
    args: list[Any], kwargs: dict[str, Any], tensors: list[Tensor], written: Any
) -> None:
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


def _keeps_labels(function: Any) -> bool:
    """Whether the function makes a Series of a Series, where its result may be a constant."""
    return isinstance(function, np.ufunc) or function in (np.round, np.around, np.argsort)


def _as_returned(
    result: Any, given: Any, handed: Any, tensors: list[Tensor], keeps_labels: bool = True
) -> Any:
    """A function that returns its argument, as with out=, returns the caller's own array."""
    for original, passed in zip(given, handed, strict=True):
        if result is passed and isinstance(original, np.ndarray) and original.dtype.kind != "O":
            return original
    return like_operands(result, tensors, given if keeps_labels else ())


def _simple_tensors(args: tuple[Any, ...]) -> list[Tensor] | None:
    """The tensors among arguments that need no preparing, or None if one of them does."""
    tensors, has_arrays = [], False
    for x in args:
        kind = type(x)
        if kind is Tensor and (not x._is_weak_scalar or len(args) == 1):
            tensors.append(x)
        elif kind is np.ndarray and x.dtype.kind in "biufc":
            if SHADOWS and shadow_or_self(x) is not x:
                return None
            has_arrays = True
        elif kind not in _NUMBERS and not (
            kind in _SEQUENCES and _NUMBERS.issuperset(map(type, x))
        ):
            return None
    return None if has_arrays and tensors and tensors[0].device is not host() else tensors


def repeatable(empty: np.ndarray) -> np.ndarray:
    """Under `xg.compile` a new array becomes a constant, on which two recordings must agree."""
    if capturing.get() and empty.base is None and empty.dtype.kind in "biufc":
        empty.fill(0)
    return empty


def call(function: Any, /, *given: Any, **named: Any) -> Any:
    """Call a NumPy function, a ufunc or a method of one."""
    tensors = _simple_tensors((*given, *named.values()) if named else given)
    if tensors == [] and function not in _CALLING_BACK:
        result = function(*given, **named)
        return repeatable(result) if function in UNFILLED else result
    if tensors and "out" not in named and len(given) <= _inputs_of(function):
        if type(function) is np.ufunc and len(given) == function.nin:
            result = tensors[0].__array_ufunc__(function, "__call__", *given, **named)
        else:
            result = apply_function(function, given, named, tensors[0])
        return like_operands(result, tensors, given if _keeps_labels(function) else ())
    result = converting(_call, function, given, named)
    if result is True and function in _COMPARING and len(given) > 1:
        check_equal(*given[:2])
    return result


@functools.cache
def _inputs_of(function: Any) -> int:
    """How many leading arguments a function only reads, or -1 if it needs the general path."""
    if type(function) is np.ufunc:
        return function.nin
    if type(function) is not DISPATCHER or function in {*_WRITING, *_CALLING_BACK, *_COMPARING}:
        return -1
    return min(_out_position(function), default=sys.maxsize)


def _call(function: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if function in JOINING and given and "dtype" not in named and len(given) == 1:
        given = (joined(given[0]),)
    if function is np.fromiter and given and isinstance(given[0], Iterable):  # it may yield tensors
        count = named.get("count", given[2] if len(given) > 2 else -1)
        items = itertools.islice(iterable(given[0]), count if count >= 0 else None)
        given = (list(items), *given[1:])
    if wrappers.applies((*given, *named.values())):
        return wrappers.call(function, *given, **named)
    if given and type(function) is DISPATCHER and defers_to_method(function, given[0]):
        return rewrite(inspect.unwrap(function))(*given, **named)
    args, kwargs, tensors = arguments([*map(via_array_method, given)], named)
    if function in _CALLING_BACK:  # the callback may bring tensors in
        return like_operands(apply_function(function, tuple(map(_callback, args)), kwargs), tensors)
    if not tensors:
        return checked(function(*given, **named), given)
    if function in (np.array, np.asarray) and _wants_objects(*args, **kwargs):
        return _object_array(args[0])
    ufunc = getattr(function, "__self__", function)
    is_conversion = not isinstance(ufunc, np.ufunc | DISPATCHER)  # such as np.asarray
    if is_conversion and all(
        is_left_alone(x) and (is_captured(x) or not is_traced(x)) for x in tensors
    ):
        return function(*given, **named)
    if isinstance(ufunc, np.ufunc):
        method = "__call__" if ufunc is function else function.__name__
        written = {"at": [0], "__call__": range(ufunc.nin, ufunc.nargs)}.get(method, ())
        _prepare_arguments(args, kwargs, tensors, written)
        result = apply_ufunc(ufunc, method, tuple(_cast_numbers(args)), dict(kwargs))
    else:
        _prepare_arguments(
            args, kwargs, tensors, [0] if function in _WRITING else _out_position(function)
        )
        result = apply_function(function, tuple(args), dict(kwargs))
    if is_conversion and any(map(is_real_tensor, tensors)) and isinstance(result, Tensor):
        result, tensors = result[...] if result._is_mutable else result.copy(), []
        result._is_real = False
    elif (is_conversion or function is np.where) and isinstance(result, Tensor):
        result = without_labels(result)
    given, handed = (*given, *named.values()), (*args, *kwargs.values())
    return _as_returned(result, given, handed, tensors, _keeps_labels(function))


def _wants_objects(data: Any = None, dtype: Any = None, *rest: Any, **options: Any) -> bool:
    return data is not None and dtype is not None and np.dtype(dtype) == object and not options


def _object_array(data: Any) -> np.ndarray:
    """`np.array(data, dtype=object)`. NumPy finds the shape, also of rows that differ in length."""
    objects = np.array(map_tensors(concrete_value, data), dtype=object)
    for place in np.ndindex(objects.shape):
        objects[place] = functools.reduce(operator.getitem, place, data)
    return objects


def _cast_numbers(args: list[Any]) -> list[Any]:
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
    name, tensors = method.__name__, _simple_tensors((owner, *given, *named.values()))
    if tensors == []:
        return method(*given, **named)
    if isinstance(owner, Tensor):
        check_reduction(owner, name, given, named)
        only_reads = name in _READING_METHODS and "out" not in named
        if only_reads and tensors and is_traced(owner) and np.ndarray not in map(type, given):
            return like_operands(method(*given, **named), tensors, [owner])
        if not hasattr(np.ndarray, name) or is_left_alone(owner):  # such as detach
            return as_real(method(*with_shadows(given), **with_shadows(named)), [owner])
    return converting(_call_method, owner, method, given, named)


def _call_method(owner: Any, method: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    name = method.__name__
    if wrappers.applies((owner, *given)):
        return wrappers.call(wrappers.method_named(name), owner, *given, **named)
    args, kwargs, tensors = arguments((owner, *given), named)
    if not tensors or (owner.dtype.kind == "O" and name in ("tolist", "copy", "ravel", "reshape")):
        return checked(method(*given, **named), [owner])
    is_written = name in _WRITING_METHODS
    _prepare_arguments(
        args, kwargs, tensors, [0] if is_written else _out_position(getattr(np, name, None))
    )
    x, *rest = args
    if is_written and isinstance(x, np.ndarray):
        return method(*map_tensors(concrete_value, rest), **map_tensors(concrete_value, kwargs))
    x = x if isinstance(x, Tensor) else array_of(x)
    if name == "tolist":
        return _as_lists(x)
    if name == "item":
        return as_number(x if not rest else x[(*rest,)] if len(rest) > 1 else x.ravel()[rest[0]])
    if name == "__deepcopy__" and type(x) is Tensor and is_traced(x):
        return x.copy("K")
    result = getattr(x, name)(*rest, **kwargs)
    if x is owner and not is_traced(x) and x._is_real is None:
        return result  # the code made this tensor with xpgrad's functions
    return _as_returned(
        result, (owner, *given, *named.values()), (*args, *kwargs.values()), tensors
    )


def _as_lists(x: Tensor) -> Any:
    if not is_traced(x):
        return x.tolist()
    return [_as_lists(row) for row in x] if x.ndim else as_number(x)
