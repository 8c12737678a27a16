"""`cupy.RawModule`: g++ compiles the CUDA source, and each launch is checked, then run."""

import ctypes
import fcntl
import hashlib
import math
import subprocess
import threading
import weakref
from functools import cache
from pathlib import Path

import numpy as np

from emulator.arrays import ndarray
from emulator.machine import KernelFault, machine
from emulator.runtime import getDevice

HERE = Path(__file__).parent
BUILT = HERE.parents[1] / ".pytest_cache" / "emulator"
KERNEL_FLAGS = (
    *("-O0", f"-I{HERE / 'include'}", "-include", "emulator.h", "-fno-gnu-unique"),
    *("-fvisibility-inlines-hidden", "-fsanitize=alignment,bounds,signed-integer-overflow"),
)
PYTHON_SCALARS = {bool: np.bool_, int: np.int64, float: np.float64}
MAX_ARGUMENT_BYTES, DEFAULT_SHARED = 32764, 48 << 10
_running = threading.Lock()


class Parameter(ctypes.Structure):
    _fields_ = (("type", ctypes.c_char_p), ("size", ctypes.c_int), ("is_pointer", ctypes.c_int))


class Entry(ctypes.Structure):
    _fields_ = (
        ("run", ctypes.c_void_p),
        ("parameters", ctypes.POINTER(Parameter)),
        ("count", ctypes.c_int),
    )


def _built(code, flags):
    headers = [path.read_text() for path in sorted((HERE / "include").iterdir())]
    path = BUILT / f"{hashlib.sha256(repr((code, flags, headers)).encode()).hexdigest()[:24]}.so"
    BUILT.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against other threads and processes
        if not path.exists():
            unlinked, draft = path.with_suffix(".o"), path.with_suffix(".draft")
            compiler = ["g++", "-std=c++17", "-fPIC", *flags, "-c", "-xc++", "-", "-o", unlinked]
            done = subprocess.run(compiler, input=code, text=True, capture_output=True)
            if done.returncode:
                raise KernelFault(done.stderr[:6000])
            subprocess.run(["g++", "-shared", unlinked, "-o", draft], check=True)
            unlinked.unlink()
            draft.replace(path)
    return str(path)


@cache
def _scheduler():
    library = ctypes.CDLL(
        _built((HERE / "scheduler.cpp").read_text(), ("-O2",)), ctypes.RTLD_GLOBAL
    )
    library.launch.restype = ctypes.c_char_p
    return library


@cache
def _compiled(code, names):
    """The library's path, and the entry of each kernel."""
    _scheduler()
    rows = "".join(f"entry_for<{name}>({name}),\n" for name in names)
    path = _built(f"{code}\nEntry entries[] = {{{rows}}};", KERNEL_FLAGS)
    entries = (Entry * len(names)).in_dll(ctypes.CDLL(path), "entries")
    return path, dict(zip(names, entries, strict=True))


def _with_siblings(name):
    """All instances of a template are compiled together, which is much quicker than one by one."""
    from xpgrad.adapters.cupy.launch import Kernel

    for kernel in Kernel.declared:
        if name in (names := tuple(kernel.instances())):
            return names
    return (name,)


class RawModule:
    def __init__(self, *, code, options=(), name_expressions=()):
        self.code, self.name_expressions = code, tuple(name_expressions)

    def get_function(self, name):
        if name not in self.name_expressions:
            raise KernelFault(f"{name} is not among the module's name expressions")
        path, entries = _compiled(self.code, _with_siblings(name))
        return RawKernel(name, path, entries[name])


class RawKernel:
    def __init__(self, name, path, entry):
        self.name, self._path, self._entry = name, path, entry
        self.max_dynamic_shared_size_bytes = DEFAULT_SHARED

    def __call__(self, grid, block, args, *, shared_mem=0):
        self._check_sizes(grid, block, shared_mem)
        parameters = self._entry.parameters[: self._entry.count]
        if len(args) != len(parameters):
            raise KernelFault(f"{self.name} takes {len(parameters)} arguments, not {len(args)}")
        values = [
            self._passed(i, *pair) for i, pair in enumerate(zip(args, parameters, strict=True))
        ]
        if sum(value.nbytes for value in values) > MAX_ARGUMENT_BYTES:
            raise KernelFault(f"The arguments of {self.name} exceed {MAX_ARGUMENT_BYTES} bytes")
        machine.launched(self.name)
        arrays = {i: arg for i, arg in enumerate(args) if isinstance(arg, ndarray)}
        memories = {i: weakref.ref(x.data.mem._root()) for i, x in arrays.items()}
        frozen = [value.copy() for value in values]
        machine.enqueue(
            lambda: self._run(grid, block, frozen, shared_mem, memories), *arrays.values()
        )

    def _run(self, grid, block, values, shared_mem, memories):
        addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        sizes = [(ctypes.c_uint * 3)(*(*size, 1, 1)[:3]) for size in (grid, block)]
        with _running:
            run = ctypes.c_void_p(self._entry.run)
            failure = _scheduler().launch(
                self._path.encode(), run, addresses, *sizes, shared_mem, machine.reverse
            )
        if failure:
            raise KernelFault(f"{self.name}: {failure.decode()}")
        for i, memory in memories.items():
            if not memory()._is_intact():
                raise KernelFault(f"{self.name} wrote beyond argument {i}")

    def _check_sizes(self, grid, block, shared):
        limits = [*zip(grid, (2**31 - 1, 65535, 65535)), *zip(block, (1024, 1024, 64))]  # noqa: B905
        if not (
            type(grid) is type(block) is tuple
            and all(1 <= size <= most for size, most in limits)
            and math.prod(block) <= 1024
            and shared <= self.max_dynamic_shared_size_bytes
        ):
            raise KernelFault(f"{self.name} cannot run as <<<{grid}, {block}, {shared}>>>")

    def _passed(self, position, arg, parameter):
        """The bytes that CuPy would pass, once they are known to be what the kernel expects."""
        wanted = parameter.type.decode() + "*" * parameter.is_pointer
        if arg is None or isinstance(arg, ndarray):
            if arg is not None and arg.data.device_id != getDevice():
                raise KernelFault(f"Argument {position} of {self.name} is on another GPU")
            given = "None" if arg is None else f"{arg.dtype.name}*"
            fits = parameter.is_pointer if arg is None else wanted in (given, "void*")
            value = np.array(0 if arg is None else arg.data.ptr, np.uint64)
        else:
            value = np.asarray(
                PYTHON_SCALARS[type(arg)](arg) if type(arg) in PYTHON_SCALARS else arg
            )
            given = "struct" if value.dtype.names else value.dtype.name
            fits = given == wanted and value.size == 1 and value.nbytes == parameter.size
        if not fits:
            raise KernelFault(f"Argument {position} of {self.name} is {given}, not {wanted}")
        return value
