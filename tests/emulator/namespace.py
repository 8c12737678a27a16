"""The module `cupy`. It has only names that the installed CuPy has, with CuPy's signatures."""

import contextlib
import inspect
import sys
from types import ModuleType

import numpy as np

from emulator import raw, runtime
from emulator.arrays import compute, copied, ndarray, uploaded
from emulator.machine import machine

# The size of their result depends on the data, so the host has to wait for it.
WAITING = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount", "nanmin", "nanmax"}
RUNTIME = (
    "CUDARuntimeError getDevice getDeviceCount getDeviceProperties setDevice deviceSynchronize"
)
CUDA = """Device Event Graph MemoryPointer MemoryPool Stream alloc alloc_pinned_memory get_allocator
    get_current_stream using_allocator"""

NO_CUBLAS = NotImplementedError  # which CuPy raises for its own calls of cuBLAS in a capture

real = {}  # the installed CuPy's modules, by name


def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, *, blocking=False):
    if isinstance(obj, ndarray):
        host = np.array(obj._host, dtype, copy=copy or None, order=order or "K", ndmin=ndmin)
        if host is obj._host and obj.data.device_id == runtime.getDevice():
            return obj
        return copied(obj, host.dtype, host.shape, order or "K")
    else:
        is_nested = isinstance(obj, list | tuple) and any(isinstance(x, ndarray) for x in obj)
        with np.errstate(all="ignore"):
            host = np.array([x._host for x in obj] if is_nested else obj, dtype, ndmin=ndmin)
        if host.ndim:  # a single number becomes a fill
            machine.refuse_in_capture(
                RuntimeError("the current stream is capturing, so H2D transfers are disallowed")
            )
        if blocking:
            machine.wait("a blocking upload")
    return uploaded(host, order or "K")


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, copy, order, blocking=blocking)


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get(stream, order, out, blocking) if isinstance(a, ndarray) else np.asarray(a)


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, float if dtype is None else dtype, order=order)


def empty_like(prototype, dtype=None, order="K", subok=None, shape=None):
    host = np.empty_like(prototype._host, dtype, order, shape=shape)
    return ndarray(host.shape, host.dtype, strides=host.strides if host.size else None)


def take(a, indices, axis=None, out=None):
    return compute(np.take, (a, indices, axis, out), {"mode": "wrap"})


def matmul(a, b, out=None):
    machine.refuse_in_capture(NO_CUBLAS)
    if max(a.ndim, b.ndim) > 2 and "bfloat16" in (a.dtype.name, b.dtype.name):
        raise TypeError("CuPy has no batched product of bfloat16")
    product = compute(np.matmul, (a, b, out), {})
    return product.astype(a.dtype, copy=False) if a.dtype == b.dtype else product


def dot(a, b, out=None):
    machine.refuse_in_capture(NO_CUBLAS)
    if out is None:
        return compute(np.dot, (a, b), {}).astype(np.result_type(a.dtype, b.dtype), copy=False)
    if not out.flags.c_contiguous or out.dtype != np.result_type(a.dtype, b.dtype):
        raise ValueError("Output array must be C-contiguous, and of the result's dtype")
    out[...] = matmul(a, b)
    return out


ndarray.__matmul__ = matmul
OWN = (array, asarray, asnumpy, empty, empty_like, take, dot, matmul, ndarray, raw.RawModule)


def _computed(name, function, original):
    try:
        signature = inspect.signature(original)
    except (TypeError, ValueError):
        signature = None

    def call(*args, **options):
        if signature is not None:
            signature.bind(*args, **options)
        if isinstance(function, np.ufunc) and any(isinstance(x, list | tuple) for x in args):
            raise TypeError("Unsupported type <class 'list'>")
        if name in WAITING or (name == "where" and len(args) == 1):
            machine.wait(name)
        if name == "repeat" and any(isinstance(x, ndarray) for x in args[1:]):
            machine.wait(name)
        return compute(function, args, options)

    call.__name__ = name
    if isinstance(function, np.ufunc):
        call.at = lambda *args: compute(function.at, args, {})
    return call


def _module(name, contents=(), numpy=None):
    """A module with these contents and, computed by NumPy, the functions that both have."""
    module, original = ModuleType(name), real[name]
    module.__path__, module.__spec__ = [], original.__spec__
    for key in dir(original) if numpy else ():
        theirs, ours = getattr(original, key), vars(numpy).get(key)
        if key.startswith("_") or isinstance(theirs, ModuleType):
            continue
        if theirs is ours or not callable(theirs):  # dtypes and constants
            setattr(module, key, theirs)
        elif callable(ours) and not isinstance(ours, type):
            setattr(module, key, _computed(key, ours, theirs))
    for key, value in dict(contents).items():
        if not hasattr(original, key):
            raise AttributeError(f"The emulator has {name}.{key}, but CuPy does not.")
        setattr(module, key, value)
    sys.modules[name] = module
    if "." in name:
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)
    return module


def _from_runtime(names):
    return {name: getattr(runtime, name) for name in names.split()}


def install():
    """Put the emulator in the place of CuPy, which must be installed but needs no GPU."""
    if real:
        return
    import cupy.cuda.runtime

    for name in [name for name in sys.modules if name.partition(".")[0] == "cupy"]:
        real[name] = sys.modules.pop(name)
    sys.modules.pop("cupyx", None)  # a lazy module, which would load when PyTorch scans them all
    sys.modules["cupyx"] = extras = ModuleType("cupyx")
    extras.errstate = lambda *, linalg: contextlib.nullcontext()  # NumPy's solvers always raise
    own = {item.__name__: item for item in OWN}
    own |= {"get_default_memory_pool": runtime.MemoryPool, "__version__": cupy.__version__}
    _module("cupy", own, np)
    _module("cupy.linalg", numpy=np.linalg)
    _module("cupy.fft", numpy=np.fft)
    _module("cupy.cuda", _from_runtime(CUDA) | {"is_available": lambda: True})
    _module("cupy.cuda.runtime", _from_runtime(f"{RUNTIME} runtimeGetVersion driverGetVersion"))
    _module("cupy.cuda.device", _from_runtime("Device"))
    _module("cupy.cuda.memory", _from_runtime("OutOfMemoryError MemoryPointer alloc"))
    _module("cupy.cuda.pinned_memory", _from_runtime("is_memory_pinned"))

    from emulator import cublas, dnn, nccl
    from xpgrad.adapters.cupy import libraries

    sys.modules["cupy.cuda.nccl"] = sys.modules["cupy.cuda"].nccl = nccl
    libraries.nvmath, libraries.cudnn = lambda: cublas.package, lambda: dnn.package
