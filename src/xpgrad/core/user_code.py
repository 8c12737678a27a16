"""Tells the user's code from library code, and finds the user's line for messages."""

import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType, FunctionType
from typing import NamedTuple

LIBRARIES = frozenset({
    "xpgrad", "numpy", "scipy", "cupy", "cupyx", "pandas", "torch", "jax", "mpi4py", "matplotlib",
    "array_api_compat", "array_api_extra", "array_api_strict", "opt_einsum", "ml_dtypes",
    "pytest", "_pytest", "tqdm", "IPython",
})  # fmt: skip

_STANDARD_FOLDERS = (os.path.dirname(traceback.__file__) + os.sep, "<frozen")
OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
HEAP_TYPE = 1 << 9  # CPython's flag for a class that was made at run time


def package_of(thing: object) -> str:
    """The top-level package of a module name, frame, function or class, or "" if it has none."""
    if type(thing) is FunctionType:
        code, thing = thing.__code__, thing.__globals__.get("__name__") or thing.__module__
    elif type(thing) is FrameType:
        code, thing = thing.f_code, thing.f_globals.get("__name__")
    else:
        code, thing = None, thing if type(thing) is str else getattr(thing, "__module__", None)
    if code is not None and code.co_filename.startswith("<doctest"):
        return "__main__"  # a doctest runs in its module's globals, but it is a user's code
    return thing.partition(".")[0] if isinstance(thing, str) else ""


def is_installed(filename: str) -> bool:
    """Whether the file belongs to a package that pip or the system has installed."""
    return "site-packages" in filename or "dist-packages" in filename


def is_standard(filename: str) -> bool:
    """Whether the file belongs to Python's standard library."""
    return filename.startswith(_STANDARD_FOLDERS) and not is_installed(filename)


def is_library(thing: object) -> bool:
    """Whether `package_of(thing)` is in the standard library or in `LIBRARIES`."""
    package = package_of(thing)
    if package in sys.stdlib_module_names:  # unless a user's file has taken the name
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or is_standard(file)
    return package in LIBRARIES


def is_library_class(kind: type) -> bool:
    """`is_library` for a class. One from `exec` or `make_dataclass` is the user's, although its
    `__module__` names a standard module."""
    if kind.__module__ in ("builtins", "types") and kind.__flags__ & HEAP_TYPE:
        return False
    return is_library(kind.__module__)


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


UNKNOWN_LINE = SourceLine("<library code>", 0)


def user_line(frames: Iterable[tuple[FrameType, int]] | None = None) -> SourceLine | None:
    """The innermost line outside library code: on the call stack, or among `frames`."""
    if frames is None:  # a capture asks for every op, so skip xpgrad's own frames quickly
        start = sys._getframe()
        while start.f_back and start.f_code.co_filename.startswith(OUR_FOLDER):
            start = start.f_back
        frames = traceback.walk_stack(start)
    for frame, number in frames:
        if not is_library(frame):
            return SourceLine(frame.f_code.co_filename, number)
    return None
