"""Which Python functions lift enters, and their rewritten twins."""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from xpgrad.core.user_code import is_installed, is_standard, package_of, user_line
from xpgrad.dropin.lift.rewriting import Rewriter, has_hooks

HOOKS: dict[str, Callable[[Any], Any]] = {}  # by the names under which the rewriter asks for them

# These pass the caller's numbers and functions on. The rest of the standard library does not.
_ENTERED_STANDARD = {"contextlib", "copy", "functools", "heapq", "random", "statistics"}
# These keep their numbers where no tensor can go, so entering them would only cost time.
_NEVER_ENTERED = {
    "IPython", "_pytest", "cupy", "h5py", "jax", "matplotlib", "numba", "pandas", "polars",
    "pytest", "sympy", "tensorflow", "threadpoolctl", "torch", "xarray", "xpgrad",
}  # fmt: skip
_ENTERED_OURS = ("xpgrad.nn.containers", "xpgrad.nn.hooks")  # they lead to a user's `forward`

_twins: dict[int, CodeType | None] = {}  # by id, as equal code may come from different files


def hook(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    HOOKS[function.__name__] = function
    return function


def should_rewrite(function: Any) -> bool:
    if type(function) is not FunctionType:
        return False
    package = package_of(function)
    if package == "xpgrad":
        is_on_the_way = function.__name__ in ("__call__", "_call_with_hooks", "forward")
        return is_on_the_way and function.__module__ in _ENTERED_OURS
    if is_standard(function.__code__.co_filename):
        return package in _ENTERED_STANDARD
    return package not in _NEVER_ENTERED


@functools.cache
def _rewriter() -> Rewriter:
    return Rewriter(HOOKS)


def rewritten(code: CodeType) -> CodeType:
    if id(code) not in _twins:
        _twins[id(code)] = None if has_hooks(code) else _rewriter().rewrite(code)
        weakref.finalize(code, _twins.pop, id(code), None).atexit = False
    return _twins[id(code)] or code


def rewrite(function: Any) -> Callable[..., Any]:
    """A twin with hooks, which shares the function's globals, closure and defaults."""
    twin = FunctionType(
        rewritten(function.__code__),
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    twin.__qualname__, twin.__kwdefaults__ = function.__qualname__, function.__kwdefaults__
    return twin


def class_attribute(kind: type, name: str) -> Any:
    """The attribute as the class or a base holds it, unbound, or None."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def rewritten_method(owner: Any, name: str) -> Callable[..., Any] | None:
    """The twin of a special method, which Python itself would call past the hooks."""
    method = class_attribute(type(owner), name)
    return rewrite(method).__get__(owner) if should_rewrite(method) else None


def lifted_line() -> str:
    """The user's line for an error message, and the library's line if the call has entered one."""
    stack = traceback.walk_stack(sys._getframe())
    lifted = [(f, n) for f, n in stack if has_hooks(f.f_code) and package_of(f) != "xpgrad"]
    if not lifted:
        return ""
    inner = lifted[0][0].f_code.co_filename, lifted[0][1]
    own = user_line((f, n) for f, n in lifted if not is_installed(f.f_code.co_filename)) or inner
    return "{}, line {}".format(*own) + " (by way of {}, line {})".format(*inner) * (own != inner)
