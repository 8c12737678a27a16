"""Decides which Python functions are rewritten, and keeps their rewritten code."""

import dis
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from xpgrad.core.user_code import is_installed, is_standard, package_of, user_line
from xpgrad.dropin.lift.inline_caches import cached, clear_caches
from xpgrad.dropin.lift.rewriting import Mark, Rewriter, has_hooks
from xpgrad.tensors.numpy_bridge import is_only_compiling, tensors_are_arrays

Function = Callable[..., Any]

HOOKS: dict[str, Function] = {}  # by the names under which the rewriter asks for them
HOT_CALLS = 300  # after this many calls, a function is rewritten again, with fast paths

# The only modules of the standard library that compute with their caller's numbers or functions,
# apart from the mappings and mixins of `collections`, which call the user's `__getitem__`.
_REWRITTEN_STANDARD = {"contextlib", "copy", "functools", "heapq", "random", "statistics"}
# These packages keep their numbers where no tensor can go, so rewriting would only cost time.
NEVER_REWRITTEN = {
    "IPython", "_pytest", "cupy", "h5py", "jax", "matplotlib", "numba", "pandas", "polars",
    "pytest", "sympy", "tensorflow", "threadpoolctl", "torch", "xarray", "xpgrad",
}  # fmt: skip
_CALLING_FORWARD = ("xpgrad.nn.containers", "xpgrad.nn.hooks")  # they call a user's `forward`

_by_original: dict[int, CodeType] = {}  # by id, as equal code may come from different files


def hook(function: Function) -> Function:
    HOOKS[function.__name__] = function
    return function


def should_rewrite(function: Any) -> bool:
    if type(function) is not FunctionType:
        return False
    package = package_of(function)
    if package == "xpgrad":
        is_on_the_way = function.__name__ in ("__call__", "_call_with_hooks", "forward")
        return is_on_the_way and function.__module__ in _CALLING_FORWARD
    if is_standard(function.__code__.co_filename):
        is_mapping = function.__qualname__.startswith(("ChainMap.", "UserDict."))
        is_mixin = function.__module__ == "collections.abc"
        return package in _REWRITTEN_STANDARD or is_mapping or is_mixin
    return package not in NEVER_REWRITTEN


def rewritten(code: CodeType) -> CodeType:
    """The newest version with hooks of this code, which may itself have been rewritten."""
    if id(code) not in _by_original and not has_hooks(code):
        _by_original[id(code)] = Rewriter(code, HOOKS, rewritten).rewrite()
        weakref.finalize(code, _by_original.pop, id(code), None).atexit = False
    code = _by_original.get(id(code), code)
    mark = code.co_consts[-1]
    return rewritten(mark.original) if mark.is_trampoline else mark.faster or code


@hook
def count_call(mark: Mark) -> None:
    mark.calls += 1
    if mark.calls >= HOT_CALLS and mark.faster is None:
        mark.faster = Rewriter(mark.original, HOOKS, rewritten).rewrite(is_hot=True)
        clear_caches()


def rewrite(function: Any) -> Function:
    """A copy of the function with hooks. It shares the function's globals, closure and defaults."""
    code = rewritten(function.__code__)
    return function if code is function.__code__ else with_code(function, code)


def with_code(function: FunctionType, code: CodeType) -> Function:
    copy = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__qualname__, copy.__kwdefaults__ = function.__qualname__, function.__kwdefaults__
    return copy


def was_rewritten_for_user(function: FunctionType) -> bool:
    """A quick test for a function of the user's that has been called before."""
    code = _by_original.get(id(function.__code__))
    return code is not None and code.co_consts[-1].is_users


def class_attribute(kind: type, name: str) -> Any:
    """The attribute as the class or a base holds it, unbound, or None."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


@cached
def special_method(kind: type, name: str) -> Function | None:
    """A class's rewritten `__add__` or the like. Python itself would call the original."""
    method = class_attribute(kind, name)
    return rewrite(method) if should_rewrite(method) else None


def lifted_frames() -> Iterator[FrameType]:
    """The running frames of rewritten code, innermost first."""
    stack = traceback.walk_stack(sys._getframe())
    return (f for f, _ in stack if has_hooks(f.f_code) and package_of(f) != "xpgrad")


def lifted_line() -> str:
    """The user's line for an error message, and the library's line if the call has entered one."""
    lifted = [(frame, frame.f_lineno) for frame in lifted_frames()]
    if not lifted:
        return ""
    inner = lifted[0][0].f_code.co_filename, lifted[0][1]
    own = user_line((f, n) for f, n in lifted if not is_installed(f.f_code.co_filename)) or inner
    return "{}, line {}".format(*own) + " (by way of {}, line {})".format(*inner) * (own != inner)


def is_in_try(frame: FrameType) -> bool:
    """Whether the frame is inside a try statement. A `with` block has a handler too."""
    count, number = frame.f_code.co_code[::2].count, dis.opmap
    if count(number["PUSH_EXC_INFO"]) == count(number["WITH_EXCEPT_START"]):
        return False
    handlers = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return any(entry.start <= frame.f_lasti < entry.end for entry in handlers)


def expects_python_errors() -> bool:
    """Whether a traced float should raise as Python's does, for `1 / x` at 0 or for `x.shape`.

    It should if the code may catch the error. If not, a transform gives the tensor's answer.
    """
    return tensors_are_arrays.get() or is_only_compiling() or any(map(is_in_try, lifted_frames()))
