"""The table of substitutes, and what they share. SciPy is imported only by the user's code."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.core.trees import tree_leaves, tree_map
from xpgrad.dropin.lift.inlining import HOOKS
from xpgrad.dropin.numpy.linalg import somewhere
from xpgrad.dropin.numpy.operands import array_of, constant, from_host
from xpgrad.tensors.functions.elementwise import isfinite
from xpgrad.tensors.functions.linalg import in_common_dtype
from xpgrad.tensors.tensor import Tensor, as_tensor
from xpgrad.tensors.to_python import is_followed
from xpgrad.transforms.custom_vjp import custom_vjp

Function = Callable[..., Any]
Substitute = TypeVar("Substitute", bound=Function)

SUBSTITUTES: dict[str, dict[str, Function]] = {}  # by name, and then by public module or class


class Unsupported(Exception):
    """An option for which there is no derivative here. Constants can still go to SciPy."""


def replaces(module: str, *names: str) -> Callable[[Substitute], Substitute]:
    """Register a function with the signature of its namesake, or of these names, in `module`."""

    def register(function: Substitute) -> Substitute:
        for name in names or (function.__name__,):
            SUBSTITUTES.setdefault(name, {})[f"scipy.{module}"] = function
        return function

    return register


def original(module: str, name: str) -> Any:
    return getattr(sys.modules[f"scipy.{module}"], name)


def substitute_for(function: Any) -> Function | None:
    """The equivalent of one of SciPy's functions for arguments that hold tensors, or None."""
    name = str(getattr(function, "__name__", "")).removeprefix("function ")  # as f2py has it
    is_specialized = name.startswith("__pyx_fuse_")  # by Cython, for one dtype
    name = name.removeprefix("__pyx_fuse_").lstrip("0123456789")
    for home, substitute in SUBSTITUTES.get(name, {}).items():
        owner = getattr(function, "__self__", None)
        if home == f"scipy.{type(owner).__name__}":
            return functools.partial(substitute, owner)
        is_there = vars(sys.modules.get(home, sys)).get(name, ...) is function
        is_inner = is_specialized or "." in getattr(function, "__qualname__", "")
        if is_there or (is_inner and owner is None and function.__module__ == home):
            return functools.partial(_call, function, substitute, f"{home}.{name}")
    return None


def _call(function: Function, substitute: Function, name: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return substitute(*args, **kwargs)
    except Unsupported as option:
        if any(isinstance(x, Tensor) and is_followed(x) for x in tree_leaves((args, kwargs))):
            message = (
                f"{name} cannot be differentiated with {option}. Do without that, or give the "
                "call its derivative with xg.custom_vjp."
            )
            raise sticky(GradientError(message)) from None
    return from_host(function(*constant(args, name), **constant(kwargs, name)))


def store(target: Any, key: Any, value: Tensor) -> None:
    """`target[key] = value`, where the target may be a plain array of lifted code."""
    HOOKS["set_item"]((value, target, key))


def operands(call: str, check_finite: bool, *arrays: Any) -> list[Tensor]:
    """Tensors of one dtype for LAPACK. Like SciPy, this refuses what is not finite, if asked to."""
    tensors = [array_of(x) for x in arrays]
    tensors = [x.astype(np.float32) if x.dtype == np.float16 else x for x in tensors]
    if check_finite and any(somewhere(~isfinite(x)) for x in tensors):
        raise ValueError(f"{call}: array must not contain infs or NaNs")
    return in_common_dtype(call, *tensors)


def with_rule(function: Function, rule: Function, *arrays: Tensor) -> Tensor:
    """Call SciPy on the numbers. `rule(g, out, *arrays)` gives the cotangents.

    A rule calls substitutes in turn, and so has derivatives of its own.
    """

    def forward(*arguments: Any) -> Any:
        out = ruled(*arguments)
        return out, (out, *arguments)

    ruled = custom_vjp(function)
    ruled.defvjp(forward, lambda saved, g: rule(*tree_map(as_tensor, (g, *saved))))
    return ruled(*arrays)


def for_each_example(function: Function, *arrays: Tensor) -> Tensor:
    """A constant that SciPy finds from the numbers, such as a choice of pivots."""
    return with_rule(function, lambda g, out, *x: [None] * len(x), *(x.detach() for x in arrays))
