"""Compares an op made of several products, through the tape, with NumPy's in float64."""

import ml_dtypes
import numpy as np
import pytest

import xpgrad as xg
from support.cuda_kernels import exact, kernel_for, normal, portable, upload
from xpgrad.tensors.tensor import wrap


def routes(*names):
    return pytest.mark.parametrize("route", names, indirect=True)


def assert_near(found, expected, dtype, roundings=1, added=None):
    """In half precision, each rounding on the way may cost half a unit of the largest element.

    What was rounded before a bias was `added` may exceed the result by that bias.
    """
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    share = {8: 1e-13, 4: 1e-5, 2: roundings * 0.51 * float(ml_dtypes.finfo(dtype).eps)}
    size = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    size += 0 if added is None or roundings == 1 else np.abs(exact(added)).max()
    np.testing.assert_allclose(
        exact(found.numpy()), expected, 0, share[found.dtype.itemsize] * size
    )


def _result_and_gradients(op, args, learned, layout, move, params):
    tensors = [x if x is None else xg.asarray(move(x)) for x in args]
    for i in learned:
        tensors[i].requires_grad_()
    out = wrap(op(*(x if x is None else x._share() for x in tensors), **params))
    out.backward(xg.asarray(move(layout(normal(out.shape, args[0].dtype, seed=99)))))
    return [out, *(tensors[i].grad for i in learned)]


def compare(op, *args, layout=np.asarray, constants=(), roundings=1, **params):
    """`layout` is applied to the cotangent. The arguments at `constants` get no derivative."""
    learned = [i for i, x in enumerate(args) if x is not None and i not in constants]
    with portable():
        expected = _result_and_gradients(op, args, learned, layout, exact, params)
    plain = xg.asarray(kernel_for(op)(*args, **params))
    found = _result_and_gradients(op, args, learned, layout, upload, params)
    bias = args[2] if len(args) == 3 else None
    for out in (plain, found[0]):
        assert_near(out, expected[0].numpy(), args[0].dtype, roundings, bias)
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        assert_near(ours, theirs.numpy(), args[0].dtype, roundings)
