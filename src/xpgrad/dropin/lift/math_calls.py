"""Substitutes for `math` and `cmath`."""

import cmath
import functools
import math
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from xpgrad.dropin.lift.callees import substitutes
from xpgrad.dropin.lift.hidden_reads import check_converted
from xpgrad.dropin.lift.items import iterable
from xpgrad.dropin.lift.operators import OPERATORS
from xpgrad.dropin.numpy.operands import map_tensors
from xpgrad.dropin.shadows import find_tensors
from xpgrad.dropin.unwrapping import (
    ATOMS,
    as_number,
    concrete_value,
    has_numbers,
    is_captured_nonfinite,
)
from xpgrad.tensors.tensor import Tensor, as_tensor

_AS_IN_NUMPY = (
    "acos acosh asin asinh atan atan2 atanh cbrt copysign cos cosh degrees exp exp2 expm1 fabs "
    "fmod log10 log1p log2 nextafter pow radians sin sinh sqrt tan tanh"
)
_TAKING_SEQUENCES = ("dist", "fsum", "sumprod")
_PIECEWISE_CONSTANT = ("ceil", "floor", "isclose", "isfinite", "isinf", "isnan", "trunc", "ulp")


def _special(name: str, x: Tensor) -> Tensor:
    from xpgrad.tensors.functions.special import primitives

    return getattr(primitives, name)(x)


_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{name: functools.partial(_special, name) for name in ("erf", "erfc", "gamma")},
    "lgamma": functools.partial(_special, "gammaln"),
    "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    "hypot": lambda *sides: np.linalg.norm(as_tensor(sides)),
    "dist": lambda p, q: np.linalg.norm(as_tensor(p) - q),
    "sumprod": lambda p, q: (as_tensor(p) * q).sum(),
    "fsum": lambda items: as_tensor(items).sum(),
    "fma": lambda x, y, z: x * y + z,
    "ldexp": lambda x, i: x * 2.0**i,
    "remainder": lambda x, y: x - np.rint(x / y) * y,
    "modf": lambda x: (x - np.trunc(x), np.trunc(x)),
    "frexp": lambda x: (x * 2.0 ** -(e := math.frexp(concrete_value(x))[1]), e),
    "phase": np.angle,
    "polar": lambda z: (abs(z), np.angle(z)),
    "rect": lambda r, phi: r * np.exp(1j * phi),
}

_NEVER_RAISING = {"atan", "atan2", "copysign", "erf", "erfc", "fabs", "hypot", "tanh"}


def _prepared(name: str, argument: Any) -> Any:
    if name in _TAKING_SEQUENCES:
        return argument if isinstance(argument, Tensor) else list(iterable(argument))
    if name in _PIECEWISE_CONSTANT:
        return argument
    return check_converted(argument, "__float__", "__complex__")


def _substitute(module: ModuleType, name: str) -> None:
    original, dtype = getattr(module, name), complex if module is cmath else float

    def widened(x: Any) -> Any:
        if not isinstance(x, Tensor) or name in _TAKING_SEQUENCES or name == "rect":
            return x
        return x if x.dtype == dtype and not x.ndim else as_number(x, dtype)

    @substitutes(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and ATOMS.issuperset(map(type, args)):
            return original(*args)
        args, tensors = find_tensors(tuple(_prepared(name, x) for x in args))
        if not tensors and not kwargs:
            return original(*args)
        if name in ("ceil", "floor", "trunc"):  # as ops, so that a solver sees where they jump
            args = (getattr(np, name)(*args),)
        if name in _PIECEWISE_CONSTANT or all(map(has_numbers, tensors)):
            # math's own function raises the domain errors.
            exact = original(
                *map_tensors(concrete_value, args), **map_tensors(concrete_value, kwargs)
            )
            if name in _PIECEWISE_CONSTANT:
                return exact
        result = _FORMULAS[name](*map(widened, args), **kwargs)
        if name not in _NEVER_RAISING and is_captured_nonfinite(result):
            original(*map_tensors(concrete_value, args), **map_tensors(concrete_value, kwargs))
        if isinstance(result, tuple):
            return tuple(as_number(x) if isinstance(x, Tensor) else x for x in result)
        return as_number(result)


for _module in (math, cmath):
    for _name in (*_FORMULAS, *_PIECEWISE_CONSTANT):
        if hasattr(_module, _name):
            _substitute(_module, _name)


@substitutes(math.prod)
def _prod(items: Any, /, *, start: Any = 1) -> Any:
    return functools.reduce(OPERATORS[operator.mul], iterable(items), start)
