"""Access to the C kernels, and the size of their thread pool."""

import ctypes
import math
import operator
import os
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

MAX_THREADS = 1024
MAX_DIMS = 12
METH_FASTCALL = 0x80  # CPython passes the arguments as a C array
FLOAT32 = np.dtype(np.float32)
ABSENT = np.empty(0, FLOAT32)  # passed to a kernel for an optional array that is not given

# Set while xg.compile traces a kernel wrapper: C calls and allocations are recorded, not run.
recorder: ContextVar[Any] = ContextVar("recorder", default=None)

_library: Any = None  # None before the first use, and False if the kernels are unavailable
_threads: int | None = None
_loading = threading.Lock()


def library() -> Any:
    """The loaded C kernels, or False if they are switched off or cannot be built."""
    global _library
    if _library is None:
        with _loading:
            if _library is None:
                _library = os.environ.get("XPGRAD_NATIVE") != "0" and _load()
    return _library


def _load() -> Any:
    from xpgrad.adapters.numpy.build import BuildError, load_library

    try:
        if sys.implementation.name != "cpython":
            raise BuildError("they need CPython")
        loaded, probe = load_library(), np.empty((2, 3), FLOAT32)
        if loaded.check_layout(probe, probe.ctypes.data):
            raise BuildError(f"they do not know the arrays of NumPy {np.__version__}")
    except (BuildError, OSError) as error:
        warnings.warn(
            f"xpgrad runs on NumPy alone, which is slower, because its C kernels are not "
            f"available ({error}). `pip install ziglang`, which is xpgrad's extra `cc`, brings a "
            "C compiler. Set XPGRAD_NATIVE=0 to hide this warning.",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    loaded.set_threads(get_num_threads())
    return loaded


def accepts(*arrays: Any) -> bool:
    """Whether the C kernels can take these arguments: non-empty float32 arrays, or None."""
    for array in arrays:
        if array is not None and not (
            array.__class__ is np.ndarray
            and (array.dtype is FLOAT32 or array.dtype == FLOAT32)
            and array.size
            and array.ndim <= MAX_DIMS
        ):
            return False
    return bool(_library or library())


def are_dense(dtype: np.dtype[Any], arrays: Sequence[Any]) -> bool:
    """A quick test for the usual case: non-empty arrays of one shape and this dtype, in C order.

    Those after the first may be None.
    """
    return (_library or library()) and builtin("are_dense")(np.ndarray, None, dtype, *arrays)


def call(name: str, *args: Any) -> None:
    if (tracer := recorder.get()) is not None:
        tracer.call(name, args)
    elif getattr(_library, name)(*args):
        raise MemoryError(f"The kernel {name} could not get its working memory.")


@cache
def builtin(name: str) -> Callable[..., Any]:
    """A `BUILTIN` of the C sources as a function, which costs far less to call than a kernel."""
    return bound_builtin(name, None)


def bound_builtin(name: str, owner: object) -> Callable[..., Any]:
    """A `BUILTIN` whose C code gets `owner` as `self`."""
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return signature(("PyCFunction_NewEx", ctypes.pythonapi))(_definition(name), owner, None)


@cache
def _definition(name: str) -> Any:
    """CPython's `PyMethodDef`: a name, a function, flags and no docstring."""
    function = ctypes.cast(library()[name], ctypes.c_void_p).value
    fields: list[Any] = [name.encode(), function, METH_FASTCALL, None]
    definition = (ctypes.c_char_p * 4)(*fields)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # functions read it until the very end
    return definition


def get_num_threads() -> int:
    """The number of threads that the CPU kernels use: by default, the cores of this process."""
    return _usable_cores() if _threads is None else _threads


def set_num_threads(count: int) -> None:
    """Set the number of threads that the CPU kernels use. NumPy's BLAS keeps its own."""
    global _threads
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"The number of threads must be from 1 to {MAX_THREADS}, not {count}.")
    _threads = operator.index(count)
    if _library:
        _library.set_threads(_threads)


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    try:  # a container may see all cores, yet get the time of only a few
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        pass
    return min(cores, MAX_THREADS)


def _after_fork() -> None:
    global _loading
    _loading = threading.Lock()  # a thread of the parent may have held the lock


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
