"""The table from SciPy's routines to differentiable versions. This package never imports SciPy."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.core.trees import tree_leaves, tree_map
from xpgrad.dropin.numpy.linalg import any_true
from xpgrad.dropin.numpy.operands import array_of, constant, from_host
from xpgrad.dropin.shadows import destination
from xpgrad.tensors.functions.elementwise import isfinite
from xpgrad.tensors.functions.linalg import in_common_dtype
from xpgrad.tensors.tensor import Tensor, as_tensor
from xpgrad.tensors.to_python import is_followed
from xpgrad.transforms.custom_vjp import custom_vjp

Function = Callable[..., Any]
Substitute = TypeVar("Substitute", bound=Function)

SUBSTITUTES: dict[str, dict[str, Function]] = {}  # by name, and then by public module or class


class Unsupported(Exception):
    """Raised for an option that has no derivative. With constants, SciPy runs the call."""


def replaces(module: str, *names: str) -> Callable[[Substitute], Substitute]:
    """Register a function in place of its namesake, or of these names, in a module of SciPy.

    For a Python method, `module` ends in the class: "interpolate.BivariateSpline". For a compiled
    method it is the class alone: "SuperLU". A name that this SciPy lacks is never looked up.
    """

    def register(function: Substitute) -> Substitute:
        for name in names or (function.__name__,):
            SUBSTITUTES.setdefault(name, {})[f"scipy.{module}"] = function
        return function

    return register


def scipy_version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["scipy"].__version__.split(".")[:2]))


def _no_rule(reason: str) -> Exception:
    version = sys.modules["scipy"].__version__
    message = (
        f"xpgrad has no rule for this call in SciPy {version}: {reason}. Upgrade SciPy and xpgrad, "
        "or give the call its derivative with xg.custom_vjp."
    )
    return sticky(GradientError(message))


def original(module: str, name: str) -> Any:
    """Look up SciPy's own function or class, and raise if this release does not have it."""
    if (found := getattr(sys.modules.get(f"scipy.{module}"), name, None)) is None:
        raise _no_rule(f"scipy.{module}.{name} is missing")
    return found


def _member(home: str, name: str) -> Any:
    """`name` in the module or class that is called `home`, if the user has imported that."""
    if home in sys.modules:
        return vars(sys.modules[home]).get(name)
    module, _, kind = home.rpartition(".")
    return getattr(vars(sys.modules.get(module, sys)).get(kind), name, None)


def substitute_for(function: Any) -> Function | None:
    """The equivalent of one of SciPy's functions for arguments that hold tensors, or None."""
    name = str(getattr(function, "__name__", "")).removeprefix("function ")  # f2py's prefix
    is_specialized = name.startswith("__pyx_fuse_")  # Cython's prefix for one dtype's version
    name = name.removeprefix("__pyx_fuse_").lstrip("0123456789")
    for home, substitute in SUBSTITUTES.get(name, {}).items():
        owner = getattr(function, "__self__", None)
        if home == f"scipy.{(owner if isinstance(owner, type) else type(owner)).__name__}":
            return functools.partial(substitute, owner)
        is_inner = is_specialized or "." in getattr(function, "__qualname__", "")
        is_inner = is_inner and owner is None and function.__module__ == home
        if is_inner or _member(home, name) is function:
            return functools.partial(_call, function, substitute, f"{home}.{name}")
    return None


def _accepts(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # compiled code need not have a signature
        pass
    return True


def _call(function: Function, substitute: Function, name: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return substitute(*args, **kwargs)
    except Unsupported as option:
        message = (
            f"{name} cannot be differentiated with {option}. Do without that, or give the call "
            "its derivative with xg.custom_vjp."
        )
        if has_derivative((args, kwargs)):
            raise sticky(GradientError(message)) from None
    except TypeError:
        if _accepts(substitute, args, kwargs) or not _accepts(function, args, kwargs):
            raise
        if has_derivative((args, kwargs)):
            raise _no_rule(f"{name} was given arguments that xpgrad does not know") from None
    return from_host(function(*constant(args, name), **constant(kwargs, name)))


def has_derivative(arguments: Any) -> bool:
    return any(isinstance(x, Tensor) and is_followed(x) for x in tree_leaves(arguments))


def store(target: Any, key: Any, value: Tensor) -> None:
    """`target[key] = value` as lifted code does it, so the target may be a plain array."""
    target, value = destination(target, value)
    target[key] = value


def operands(call: str, check_finite: bool, *arrays: ArrayLike) -> list[Tensor]:
    """Convert arguments to tensors of one LAPACK dtype. `check_finite` is as in SciPy."""
    tensors = [array_of(x) for x in arrays]
    tensors = [x.astype(np.float32) if x.dtype == np.float16 else x for x in tensors]
    if check_finite and any(any_true(~isfinite(x)) for x in tensors):
        raise ValueError(f"{call}: array must not contain infs or NaNs")
    return in_common_dtype(call, *tensors)


def with_rule(function: Function, rule: Function, *arrays: Tensor) -> Tensor:
    """Call `function` on NumPy arrays, with `rule(g, out, *arrays)` as its backward rule.

    The rule is made of differentiable functions, so higher derivatives work too.
    """

    def forward(*arguments: Any) -> Any:
        out = ruled(*arguments)
        return out, (out, *arguments)

    ruled = custom_vjp(function)
    ruled.defvjp(forward, lambda saved, g: rule(*tree_map(as_tensor, (g, *saved))))
    return ruled(*arrays)


def for_each_example(function: Function, *arrays: Tensor) -> Tensor:
    """Call `function` for a result without a derivative, such as pivots. It works under vmap."""
    return with_rule(function, lambda g, out, *x: [None] * len(x), *(x.detach() for x in arrays))
