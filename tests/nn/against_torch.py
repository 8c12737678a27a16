"""Run one computation on PyTorch and on xpgrad, and compare values and gradients."""

import numpy as np
import pytest
import torch

import xpgrad as xg

# Relative to the largest element. PyTorch always runs in float64, so its own rounding adds nothing.
TOLERANCE = {"float64": 1e-11, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}

precisions = pytest.mark.parametrize("dtype", ["float64", "float32"])


def over(cases):
    return pytest.mark.parametrize(
        ("name", "operands", "options"), cases, ids=[c[0] for c in cases]
    )


def normal(*shape, scale=1):
    return np.asarray(np.random.default_rng(shape).normal(0, scale, shape))


def labels(*shape):
    return np.random.default_rng(0).integers(5, size=shape)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def several(rng, count, low, high):
    return tuple(rng.integers(low, high + 1, count).tolist())


def two(rng, low, high):
    return several(rng, 2, low, high)


def assert_close(ours, theirs, dtype):
    theirs = theirs.detach().numpy()
    assert ours.shape == theirs.shape
    assert ours.dtype.name == (dtype if theirs.dtype.kind == "f" else theirs.dtype.name)
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
    actual = ours.numpy().astype(theirs.dtype)
    np.testing.assert_allclose(actual, theirs, rtol=0, atol=TOLERANCE[dtype] * scale)


def relaid(array, rng):
    """The same values in a layout of chance: dense, permuted, or strided and reversed."""
    choice = rng.integers(3) if array.ndim else 0
    if choice == 1:
        order = rng.permutation(array.ndim)
        return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))
    return np.repeat(array[..., ::-1], 2, -1)[..., ::-2] if choice else array


def both(array, dtype, rng, requires_grad=True):
    """Equal tensors for the two libraries. Integers and booleans keep their dtype."""
    if not isinstance(array, np.ndarray):
        return array, array
    if array.dtype.kind != "f":
        return xg.asarray(relaid(array, rng)), torch.tensor(array)
    array = array.astype(xg.result_type(dtype))
    ours = xg.asarray(relaid(array, rng)).requires_grad_(requires_grad)
    return ours, torch.tensor(array.astype(float), requires_grad=requires_grad)


def compare(name, *operands, dtype, second_order=False, **options):
    """Check `functional.name`. Arrays among the operands are differentiated; options are not."""
    rng = np.random.default_rng(0)
    pairs = [both(x, dtype, rng) for x in operands]
    settings = {key: both(x, dtype, rng, False) for key, x in options.items()}
    ours, theirs = (
        getattr(library.nn.functional, name)(
            *(pair[side] for pair in pairs), **{key: pair[side] for key, pair in settings.items()}
        )
        for side, library in enumerate([xg, torch])
    )
    if isinstance(theirs, tuple):
        assert_close(ours[1], theirs[1], dtype)
        ours, theirs = ours[0], theirs[0]
    leaves = [pair for pair in pairs if getattr(pair[1], "requires_grad", False)]
    compare_results(ours, theirs, leaves, dtype, second_order)


def compare_results(ours, theirs, leaves, dtype, second_order=False):
    assert_close(ours, theirs, dtype)
    rng = np.random.default_rng(1)
    seeds = both(np.asarray(rng.standard_normal(ours.shape)), dtype, rng, False)
    if second_order:  # through the square, so that even a linear layer has curvature
        (ours * ours).backward(seeds[0], create_graph=True)
        slopes = [leaf.grad for leaf, _ in leaves]
        for leaf, _ in leaves:
            leaf.grad = None
        sum((slope * slope).sum() for slope in slopes).backward()
        inputs = [leaf for _, leaf in leaves]
        slopes = torch.autograd.grad(theirs * theirs, inputs, seeds[1], create_graph=True)
        sum((slope * slope).sum() for slope in slopes).backward()
    else:
        ours.backward(seeds[0])
        theirs.backward(seeds[1])
    for our_leaf, their_leaf in leaves:
        assert_close(our_leaf.grad, their_leaf.grad, dtype)
        our_leaf.grad = their_leaf.grad = None
