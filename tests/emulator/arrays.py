"""`cupy.ndarray` on host memory. It is as strict as CuPy's, and reports each wait for the GPU."""

import functools
import math
import operator
import warnings
from types import SimpleNamespace

import numpy as np

from emulator.machine import KernelFault, machine
from emulator.runtime import MemoryPointer, alloc, getDevice


class ndarray:
    __module__ = "cupy"
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape, dtype = (shape,) if np.ndim(shape) == 0 else tuple(shape), np.dtype(dtype)
        if dtype.kind not in "biufc" and dtype.name != "bfloat16":
            raise ValueError(f"Unsupported dtype {dtype}")
        self.data = memptr or alloc(math.prod(shape) * dtype.itemsize)
        memory = self.data.mem
        self._host = np.ndarray(
            shape, dtype, memory._bytes, self.data.ptr - memory.ptr, strides, order
        )
        self.base = None

    def _view(self, host):
        view = object.__new__(ndarray)
        view._host, view.base = host, self if self.base is None else self.base
        offset = host.__array_interface__["data"][0] - self.data.mem.ptr
        view.data = MemoryPointer(self.data.mem, offset if host.size else 0)
        return view

    @property
    def device(self):
        return self.data.device

    @property
    def flags(self):
        flags = self._host.flags
        return SimpleNamespace(
            c_contiguous=flags.c_contiguous,
            f_contiguous=flags.f_contiguous,
            owndata=self.base is None,
        )

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return compute(getattr(ufunc, method), inputs, options)

    def __array_function__(self, function, types, args, options):
        import cupy

        module = cupy
        for name in (*function.__module__.split(".")[1:], function.__name__):
            module = getattr(module, name, None)
        return NotImplemented if module is None else module(*args, **options)

    def get(self, stream=None, order="C", out=None, blocking=True):
        if blocking:
            machine.wait("get")
        if out is None:
            return self._host.copy(order)
        out[...] = self._host
        return out

    def set(self, arr, stream=None):
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError("set needs a numpy.ndarray of the same dtype")
        if arr.shape != self.shape:
            raise ValueError(f"Shape mismatch: {self.shape} and {arr.shape}")
        if not (self._host.flags.c_contiguous or self._host.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        machine.refuse_in_capture(RuntimeError("H2D transfers are disallowed"))
        if stream is None:
            machine.wait("set")
        self._host[...] = arr

    def copy(self, order="C"):
        return copied(self, self.dtype, self.shape, order)

    __copy__ = copy

    def __deepcopy__(self, memo):
        with self.device:
            return self.copy()

    def __reduce__(self):
        return uploaded, (self.get(),)

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        if casting is not None or subok is not None:
            raise TypeError("casting and subok are not supported yet")
        with np.errstate(all="ignore"):
            host = _on_host(self).astype(dtype, order, copy=copy)
        return self if host is self._host else copied(self, host.dtype, host.shape, order)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        wrapped, is_basic = self._key(key)
        if is_basic:
            return self._view(self._host[wrapped])
        out = uploaded(_on_host(self)[wrapped])
        if machine.capture is not None:
            to = out._host
            machine.enqueue(lambda: np.copyto(to, self._host[self._key(key)[0]]), out, self)
        return out

    def __setitem__(self, key, value):
        used, (wrapped, is_basic) = [], self._key(key)
        host, value = _on_host((self, value), used)
        if is_basic and _is_overlapping_memcpy(host[wrapped], value):
            raise KernelFault("CuPy assigns these with memcpy, but they overlap")
        place = (lambda: wrapped) if is_basic else (lambda: self._key(key)[0])
        with np.errstate(all="ignore"):
            machine.enqueue(lambda: host.__setitem__(place(), value), *used)

    def _key(self, key):
        """NumPy's key for CuPy's, in which integer arrays wrap around and masks wait."""
        parts = [
            np.asarray(k._host if isinstance(k, ndarray) else k)
            if isinstance(k, ndarray | list | np.ndarray)
            else k
            for k in (key if isinstance(key, tuple) else (key,))
        ]
        if not any(part is Ellipsis for part in parts):
            parts.append(...)
        spans = [
            k.ndim if getattr(k, "dtype", None) == np.bool_ else int(k is not None and k is not ...)
            for k in parts
        ]
        axis, is_basic = 0, True
        for i, part in enumerate(parts):
            if isinstance(part, np.ndarray):
                is_basic = False
                if part.dtype == np.bool_:
                    machine.wait("a boolean index")
                elif part.dtype.kind in "iu" and axis < self.ndim and self.shape[axis]:
                    parts[i] = np.asarray(part.astype(np.int64) % self.shape[axis])
            axis += self.ndim - sum(spans) if part is Ellipsis else spans[i]
        return tuple(parts), is_basic


def _is_overlapping_memcpy(to, source):
    return (
        isinstance(source, np.ndarray)
        and to.flags.c_contiguous
        and (to.shape, to.strides) == (source.shape, source.strides)
        and 0 < abs(to.ctypes.data - source.ctypes.data) < to.nbytes
    )


def _filled(host, dtype, order, *sources):
    strides = np.empty_like(host, dtype, order).strides if order != "C" and host.size else None
    array = ndarray(host.shape, dtype, strides=strides)
    to = array._host
    with np.errstate(all="ignore"):
        machine.enqueue(lambda: np.copyto(to, host, "unsafe"), array, *sources)
    return array


def uploaded(host, order="C"):
    """A copy of a NumPy array on the current GPU."""
    host = np.asarray(host)
    return _filled(host, host.dtype, order)


def copied(x, dtype, shape, order):
    return _filled(x._host.reshape(shape), dtype, order, x)


def _on_host(value, seen=None, computes=True):
    if isinstance(value, ndarray):
        if computes and value.data.device_id != getDevice():
            raise ValueError(
                f"The device where the array resides ({value.data.device_id}) is different from "
                f"the current device ({getDevice()})."
            )
        if seen is not None:
            seen.append(value)
        return value._host
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if type(value) in (list, tuple):
        return type(value)(_on_host(item, seen, computes) for item in value)
    return value


def _on_gpu(result, operands):
    if isinstance(result, list | tuple):
        items = [_on_gpu(item, operands) for item in result]
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    for operand in operands:
        if result is operand._host:
            return operand
        if isinstance(result, np.ndarray) and np.may_share_memory(result, operand._host):
            return operand._view(result)
    for operand in operands:
        _on_host(operand)  # only a view can be taken from another GPU
    return uploaded(result)  # in C order, whatever the operands' layout


def compute(function, args, options):
    """NumPy's function, for arrays on a GPU. A GPU raises no floating-point warnings."""
    operands = []
    args = _on_host(tuple(args), operands, computes=False)
    options = {name: _on_host(value, operands, computes=False) for name, value in options.items()}
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        if machine.capture is not None:
            return _deferred(functools.partial(function, *args, **options), operands)
        return _on_gpu(function(*args, **options), operands)


def _deferred(call, operands):
    """In a capture, a trial gives the form of the result, and is then undone."""
    kept = [(x._host, x._host.copy()) for x in operands if x._host.flags.writeable]
    result = _on_gpu(call(), operands)
    for host, contents in kept:
        host[...] = contents
    is_many = isinstance(result, list | tuple)
    outs = [x for x in (result if is_many else [result]) if isinstance(x, ndarray)]
    fresh = [None if any(x.data.mem is y.data.mem for y in operands) else x._host for x in outs]

    def work():
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            found = call()
        for to, values in zip(fresh, found if is_many else [found], strict=False):
            if to is not None:
                to[...] = values

    machine.enqueue(work, *operands, *outs)
    return result


def _method(function):
    def method(self, *args, **options):
        return compute(function, (self, *args), options)

    return method


def _operator(name):
    def method(self, *others):
        if not all(
            isinstance(x, ndarray | np.ndarray | np.generic | int | float | complex) for x in others
        ):
            return NotImplemented
        return compute(getattr(np.ndarray, name), (self, *others), {})

    return method


def _read(function):
    def method(self, *args):
        return function(self.get(), *args)

    return method


FIELDS = "shape dtype strides ndim size itemsize nbytes"
VIEWS = "T mT real imag"
METHODS = """all any argmax argmin argsort clip conj cumsum diagonal dot fill flatten max mean min
    prod ravel reshape round squeeze std sum swapaxes transpose var view"""
ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
OPERATORS = "eq ne lt le gt ge neg pos abs invert"
READS = "__bool__ __int__ __float__ __complex__ __repr__ __format__ item tolist"

for _name in FIELDS.split():
    setattr(ndarray, _name, property(operator.attrgetter(f"_host.{_name}")))
for _name in VIEWS.split():
    setattr(ndarray, _name, property(_method(operator.attrgetter(_name))))
for _name in METHODS.split():
    setattr(ndarray, _name, _method(getattr(np.ndarray, _name)))
for _name in OPERATORS.split() + [p + name for name in ARITHMETIC.split() for p in ("", "r", "i")]:
    setattr(ndarray, f"__{_name}__", _operator(f"__{_name}__"))
for _name in READS.split():
    setattr(ndarray, _name, _read(getattr(np.ndarray, _name)))
