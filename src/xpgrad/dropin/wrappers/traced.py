"""`TracedWrapper`, and the two runs of a call."""

import copy
import operator
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.core.trees import tree_leaves, tree_map
from xpgrad.core.user_code import package_of
from xpgrad.dropin.shadows import shadow_or_self
from xpgrad.dropin.unwrapping import concrete_value, is_traced
from xpgrad.dropin.wrappers.rules import Arguments, Function, on_labelled, on_masked, on_matrices
from xpgrad.tensors.functions.elementwise import where
from xpgrad.tensors.numpy_bridge import is_real_tensor
from xpgrad.tensors.tensor import Tensor, as_tensor

_PACKAGES = ("numpy", "astropy", "unyt", "quantities")  # their subclasses redefine arithmetic
_WRITING = ("at", "copyto", "fill", "place", "put", "putmask", "sort")
_ASSIGNABLE = ("attrs", "fill_value", "name")  # they change no element
_ATTRIBUTES: dict[str, Function] = {
    **dict.fromkeys(("A", "A1", "data", "values", "value"), lambda x: x),
    **{name: operator.attrgetter(name) for name in ("T", "real", "imag")},
    "H": lambda x: x.conj().T,
    "I": np.linalg.pinv,
}


def has_own_rules(x: object) -> bool:
    """Whether turning `x` into a tensor would lose a mask, labels or the meaning of `*`."""
    kind = type(x)
    if not issubclass(kind, np.ndarray):
        return kind is TracedWrapper or (kind.__name__ == "DataArray" and hasattr(x, "dims"))
    return kind not in (np.ndarray, np.memmap, np.recarray) and package_of(kind) in _PACKAGES


def applies(arguments: Iterable[Any]) -> bool:
    """Whether such an array meets a traced value among these arguments."""
    leaves = [y for x in arguments for y in (x if type(x) in (list, tuple) else (x,))]
    return any(map(has_own_rules, leaves)) and has_traced(leaves)


def has_traced(arguments: Iterable[Any]) -> bool:
    """Tensors of the user's own do not count: they keep the rules of tensors."""
    found = map(shadow_or_self, arguments)
    return any(type(x) is TracedWrapper or (is_traced(x) and not is_real_tensor(x)) for x in found)


class TracedWrapper:
    """An array of such a class whose elements are being differentiated. Masked elements are 0."""

    def __init__(self, tensor: Tensor, plain: Any) -> None:
        self._tensor, self._plain = tensor, _plain(plain)

    def as_tensor(self) -> Tensor:
        if np.ma.is_masked(self._plain):
            raise _unsupported("Dropping the mask", self._plain)
        return self._tensor

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return self.as_tensor().__array__(*args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return call(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Function, types: Any, args: Any, kwargs: Any) -> Any:
        return call(function, *args, **kwargs)

    def __len__(self) -> int:
        return len(self._plain)

    def __bool__(self) -> bool:
        return bool(self._plain)

    def __iter__(self) -> Iterator[Any]:
        return (call(operator.getitem, self, i) for i in range(len(self)))

    def __repr__(self) -> str:
        return repr(self._plain)

    def __copy__(self) -> Any:
        return call(copy.copy, self)

    def __getitem__(self, key: object) -> Any:
        is_coordinate = isinstance(key, str)
        return self._plain[key] if is_coordinate else call(operator.getitem, self, key)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        elif name in _ASSIGNABLE and not has_traced([value]):
            setattr(self._plain, name, value)
        else:
            raise _unsupported(f"Assigning to .{name}", self._plain)

    def __setitem__(self, key: object, value: object) -> None:
        raise _unsupported("Writing in place", self._plain)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self._plain, name)
        if callable(member):
            return partial(call, method_named(name), self)
        if name in _ATTRIBUTES and (name != "data" or not np.ma.is_masked(self._plain)):
            return _result(_ATTRIBUTES[name](self._tensor), member)
        if name in ("data", "flat", "loc", "variable", "mT"):
            raise _unsupported(f".{name}", self._plain)
        if type(member) is np.ndarray:  # a write to the mask would not reach the tensor
            member = member.view()
            member.flags.writeable = False
        return member

    def _update(self, function: Function, other: Any) -> "TracedWrapper":
        """`self += other` and the like, which other names for this array see too."""
        result = call(function, self, other)
        self._tensor[...], self._plain[...] = result._tensor, result._plain
        return self


def _define(name: str, method: Function) -> None:
    setattr(TracedWrapper, f"__{name}__", lambda self, *args: method(self, *args))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    _function = getattr(operator, _name)
    _define(_name, lambda a, b, f=_function: call(f, a, b))
    _define(f"r{_name}", lambda b, a, f=_function: call(f, a, b))
    _define(f"i{_name}", lambda a, b, f=_function: a._update(f, b))
for _name in ("neg", "pos", "abs", "lt", "le", "eq", "ne", "gt", "ge"):
    _define(_name, lambda *args, name=_name: call(getattr(operator, name), *args))


def method_named(name: str) -> Function:
    def method(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, name)(*args, **kwargs)

    method.__name__ = name
    return method


def operate(name: str, in_place: bool, a: Any, b: Any) -> Any:
    """The operator with this name, or NotImplemented for `array += b`, which ignores b's labels."""
    function = getattr(operator, f"__{name}__")
    if not in_place or not np.ndim(_plain(a)):
        return call(function, a, b)
    if type(a) is TracedWrapper:
        return a._update(function, b)
    if has_own_rules(a) or np.ma.is_masked(_plain(b)):
        raise _unsupported("Writing in place", a if has_own_rules(a) else _plain(b))
    return NotImplemented


def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call NumPy's function, an operator or a method, on any mixture of arrays."""
    args, kwargs = tree_map(shadow_or_self, (args, kwargs))
    leaves, name = tree_leaves((args, kwargs)), function.__name__
    plain = Arguments(*tree_map(_plain, (args, kwargs)))
    special = next((_plain(x) for x in leaves if has_own_rules(x)), np.ma.zeros(0))
    if kwargs.get("out") is not None or name in _WRITING:
        raise _unsupported("Writing in place", special)
    expected = function(*plain.args, **plain.kwargs)
    if package_of(type(expected)) == "xarray" and not has_own_rules(expected):
        raise _unsupported(name, special)  # such as `weighted`, whose result holds plain numbers
    if not any(np.asarray(x).dtype.kind in "fc" for x in tree_leaves(expected)):
        # This result comes from the plain numbers alone, and a write to `.values` skips those.
        wrapped = (x for x in leaves if type(x) is TracedWrapper)
        if not all(_agree(concrete_value(x._tensor), x._plain) for x in wrapped):
            raise _unsupported("Writing in place", special)
        return expected
    rule = on_labelled if hasattr(special, "dims") else on_matrices
    rule = on_masked if isinstance(special, np.ma.MaskedArray) else rule
    with ignore_fp_errors():
        numbers = rule(function, Arguments(*tree_map(numbers_of, (args, kwargs))), plain, expected)
        if not isinstance(numbers, Tensor) or not _agree(concrete_value(numbers), expected):
            raise _unsupported(name, special)
    return _result(numbers, expected)


def _agree(got: Any, expected: Any) -> bool:
    if isinstance(expected, tuple | list) or np.size(got) != np.size(expected):
        return False
    kept = ~np.ma.getmaskarray(expected).ravel() if np.ma.is_masked(expected) else ...
    got, want = np.ravel(got)[kept], np.asarray(expected).ravel()[kept]
    scale = np.max(abs(want), where=np.isfinite(want), initial=0)
    return np.allclose(got, want, rtol=1e-4, atol=1e-5 * scale + 1e-12, equal_nan=True)


def _plain(x: Any) -> Any:
    """What the program would hold here if it were not being differentiated."""
    return x._plain if type(x) is TracedWrapper else concrete_value(x)


def numbers_of(x: Any) -> Any:
    if type(x) is TracedWrapper:
        return x._tensor
    if not has_own_rules(x):
        return x
    numbers = np.asarray(x.filled(0) if isinstance(x, np.ma.MaskedArray) else x)
    return as_tensor(numbers) if numbers.dtype.kind in "fc" else numbers


def _result(numbers: Tensor, expected: Any) -> Any:
    if expected is np.ma.masked:
        return expected
    if numbers.shape != np.shape(expected):
        numbers = numbers.reshape(np.shape(expected))
    if np.ma.is_masked(expected):
        numbers = where(expected.mask, 0, numbers)
    is_number = hasattr(expected, "dims") and not expected.dims
    return (
        TracedWrapper(numbers, expected) if has_own_rules(expected) and not is_number else numbers
    )


def _unsupported(action: str, array: Any) -> Exception:
    remedy = ".filled() or .compressed()" if hasattr(array, "mask") else "np.asarray"
    message = (
        f"{action} cannot be differentiated for a {type(array).__name__}. Make it an ordinary "
        f"array first, with {remedy}."
    )
    return sticky(GradientError(message))
