"""Which library code is known to be pure. A step that calls any other stays eager.

Pure code reads and changes only its arguments, so the guards see all that it depends on.
"""

import functools
import types
from typing import Any

from xpgrad.core.user_code import HEAP_TYPE, package_of

# A leading underscore is ignored, so "operator" covers its C module `_operator` too.
PURE_PACKAGES = frozenset({
    "abc", "array", "bisect", "builtins", "cmath", "collections", "collections_abc", "contextlib",
    "contextvars", "copy", "copyreg", "dataclasses", "datetime", "enum", "fractions", "functools",
    "genericpath", "heapq", "itertools", "json", "math", "ntpath",
    "numbers", "operator", "pathlib", "posixpath", "re", "sre", "statistics", "string", "struct",
    "textwrap", "types", "typing", "weakref", "weakrefset",
    "array_api_compat", "array_api_extra", "array_api_strict", "cupy", "cupyx", "ml_dtypes",
    "numpy", "opt_einsum", "scipy", "uarray", "xpgrad",
})  # fmt: skip
# The parts of those packages that use a file, a terminal, a clock or the interpreter's own state.
IMPURE_MODULES = ("xpgrad.data", "xpgrad.formats", "xpgrad.onnx", "xpgrad.viz", "scipy.io")
IMPURE_NAMES = frozenset({
    "__import__", "__subclasses__", "breakpoint", "datetime64", "fromfile", "globals", "input",
    "now", "print", "today", "tofile", "utcnow",
})  # fmt: skip


@functools.cache
def is_pure_module(name: str) -> bool:
    is_excepted = any(f"{name}.".startswith(f"{module}.") for module in IMPURE_MODULES)
    return package_of(name).lstrip("_") in PURE_PACKAGES and not is_excepted


def module_of(function: Any) -> str:
    """The module of a callable that is written in C. A method's is that of the defining class."""
    module, owner = getattr(function, "__module__", None), getattr(function, "__self__", None)
    if module or owner is None:
        return str(module or type(function).__module__)
    bases = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    definers = (base for base in bases if function.__name__ in vars(base) and _is_compiled(base))
    return next(definers, type(owner)).__module__


def is_pure(function: Any) -> bool:
    """Whether a function that is written in C is known to be pure."""
    name = getattr(function, "__name__", "")
    return name == "fspath" or (name not in IMPURE_NAMES and is_pure_module(module_of(function)))


def has_unknown_c_code(kind: type) -> bool:
    """Whether the class inherits C code that may be impure. Its operators raise no call events."""
    return any(_is_compiled(base) and not is_pure_module(base.__module__) for base in kind.__mro__)


def _is_compiled(kind: type) -> bool:
    members = (types.MethodDescriptorType, types.WrapperDescriptorType, types.BuiltinFunctionType)
    return not kind.__flags__ & HEAP_TYPE or any(
        type(x) in members and getattr(x, "__objclass__", getattr(x, "__self__", None)) is kind
        for x in vars(kind).values()
    )
