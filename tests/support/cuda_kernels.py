"""Compares a CUDA kernel and its derivative with the portable op, run by NumPy in float64."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

import xpgrad as xg
from xpgrad.core.devices import as_device, host
from xpgrad.core.dtypes import is_floating
from xpgrad.tensors.tensor import wrap

FLOATS = [np.dtype(name) for name in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)]
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def normal(shape, dtype, seed=0, scale=1.0):
    return np.random.default_rng([seed, *shape]).normal(0, scale, shape).astype(dtype)


def upload(x):
    """A NumPy array on the GPU, with the same strides and the same offset into its memory."""
    import cupy

    if not isinstance(x, np.ndarray):
        return x
    whole = x if x.base is None else x.base
    if not x.size or not isinstance(whole, np.ndarray):
        return cupy.asarray(x)
    memory = cupy.asarray(whole.ravel("K")).data
    offset = x.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    return cupy.ndarray(x.shape, x.dtype, cupy.cuda.MemoryPointer(memory.mem, offset), x.strides)


def shifted(x):
    """The same values, one element off the alignment that packs need."""
    out = np.empty(x.size + 1, x.dtype)[1:].reshape(x.shape)
    out[...] = x
    return out


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def exact(x):
    return x.astype(np.float64) if isinstance(x, np.ndarray) and is_floating(x.dtype) else x


@contextlib.contextmanager
def portable():
    adapter = host().adapter
    kernels, adapter.kernels = adapter.kernels, {}
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        adapter.kernels = kernels


def assert_close(found, expected, dtype):
    """Within the rounding of the result, and a little of the arithmetic that led to it."""
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
    arithmetic = 1e-13 if dtype == np.float64 else 4e-6
    rounding = float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(exact(found.get()), expected, rounding, arithmetic * size)


def kernel_for(key):
    kernel = as_device("cuda").adapter.kernels[key]

    def run(*args, **params):
        out = kernel(*map(upload, args), **params)
        assert out is not NotImplemented, f"{key} declined"
        return out

    return run


def check(op, *args, layout=np.asarray, constants=(), **params):
    """`layout` is applied to the cotangent. The arguments at `constants` get no derivative."""
    floats = [i for i, x in enumerate(args) if isinstance(x, np.ndarray) and is_floating(x.dtype)]
    dtype, learned = args[floats[0]].dtype, [i for i in floats if i not in constants]

    def formula(*values):
        given = dict(zip(learned, values, strict=True))
        operands = (given[i]._share() if i in given else exact(x) for i, x in enumerate(args))
        return wrap(op(*operands, **params))

    out = kernel_for(op)(*args, **params)
    with portable():
        if not hasattr(op, "backward"):
            return assert_close(out, np.asarray(op(*map(exact, args), **params)), dtype)
        expected, pull_back = xg.vjp(formula, *(exact(args[i]) for i in learned))
        g = layout(normal(expected.shape, dtype, seed=99))
        slopes = pull_back(exact(g))
    assert_close(out, np.asarray(expected), dtype)
    needs = tuple(i in learned for i in range(len(args)))
    kept = kernel_for(op.forward)(*args, **params)[1:] if hasattr(op, "forward") else ()
    found = kernel_for(op.backward)(g, *args, *kept, needs=needs, **params)
    for i, slope in zip(learned, slopes, strict=True):
        assert_close(found[i], np.asarray(slope), args[i].dtype)
