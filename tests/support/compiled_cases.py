"""Many functions as one program, so that the C compiler runs once for all of them."""

import os

import numpy as np
import pytest
from op_cases import CASES

import xpgrad as xg
from support.programs import pick
from xpgrad.adapters.numpy.native import library
from xpgrad.compiler.capture import capture
from xpgrad.compiler.program import build
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.graph import Graph
from xpgrad.core.trees import tree_leaves
from xpgrad.nn import functional as F

EXHAUSTIVE = os.environ.get("XPGRAD_EXHAUSTIVE") == "1"  # as in `make compile-check`
needs_c = pytest.mark.skipif(not library(), reason="without C, nothing is generated")


def joined(graphs):
    whole = Graph(outputs=[tree_leaves(graph.outputs) for graph in graphs])
    for graph in graphs:
        whole.inputs += graph.inputs
        whole.constants |= graph.constants
        whole.steps += graph.steps
    return whole


def check_all(cases, tolerance=1):
    """A case is a name, a function, and a function from a seed to its arguments."""
    with ignore_fp_errors():
        program = build(joined([capture(function, *draw(0)) for _, function, draw in cases]))
        for seed in (1, 2):
            arguments = [draw(seed) for *_, draw in cases]
            found = program(*(x for arrays in arguments for x in arrays))
            for (name, function, draw), arrays, outputs in zip(
                cases, arguments, found, strict=True
            ):
                for given, fresh in zip(arrays, draw(seed), strict=True):
                    assert given.tobytes() == fresh.tobytes(), f"{name} changed an input"
                wanted = tree_leaves(function(*map(xg.tensor, arrays)))
                for a, b in zip(outputs, wanted, strict=True):
                    assert_close(a, xg.asarray(b).numpy(), name, tolerance)
    return program


def assert_close(found, wanted, name="", tolerance=1):
    """Within some roundings of the largest element. NaN and infinity must match exactly."""
    if wanted.dtype.kind not in "fc":
        return np.testing.assert_array_equal(found, wanted, name, strict=True)
    error = tolerance * 200 * np.finfo(wanted.dtype).eps
    scale = min(max(float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0)), 0.1), 1e3)
    np.testing.assert_allclose(found, wanted, error, error * scale, err_msg=name, strict=True)


def with_gradients(function):
    """The result, and the gradients of a weighted sum of it."""

    def both(*arrays):
        leaves = [x.detach().requires_grad_(x.dtype.kind == "f") for x in arrays]
        out = function(*leaves)
        if out.requires_grad and out.dtype.kind == "f":
            weights = np.cos(np.arange(out.size)).astype(out.dtype).reshape(out.shape)
            (out * xg.asarray(weights, device=out.device)).sum().backward()
        return [out.detach(), *(x.grad for x in leaves)]

    return both


def normal(*shapes, dtype="float32"):
    def draw(seed):
        rng = np.random.default_rng(seed)
        return [np.asarray(rng.standard_normal(shape), dtype) for shape in shapes]

    return draw


# What vmap can do does not depend on the data, but for the shape of lstsq's residuals.
FIXED = [c for c in CASES if (not c.no_vmap or c.name.endswith("-edges")) and c.name != "lstsq"]


def recordable(case):
    """With its gradients, unless those choose their steps by the values, as some of linalg's do."""
    if case.no_derivative:
        return case.function
    try:
        capture(with_gradients(case.function), *case.arrays(0))
    except xg.CaptureError:
        return case.function
    return with_gradients(case.function)


def random_formula(seed):
    """Elementwise steps, reductions, views and products over arrays that broadcast."""

    def formula(*arrays):
        rng, values = np.random.default_rng(seed), list(arrays)
        for _ in range(14):
            a, b = pick(rng, values[-4:]), pick(rng, values)
            axis = int(rng.integers(-a.ndim, 0))
            square = xg.broadcast_to(a, (*a.shape[:-2], side, side)) if a.ndim > 1 else None
            options = [
                lambda a=a, b=b: a + b,
                lambda a=a, b=b: xg.tanh(a * b),
                lambda a=a, b=b: a - b * 0.5,
                lambda a=a, b=b: a / (2 + b * b),
                lambda a=a: xg.sin(a),
                lambda a=a: -a * 1,
                lambda a=a, b=b: xg.where(arrays[0] > 0, a, b),
                lambda a=a: F.sigmoid(a) ** 2,
                lambda a=a, axis=axis: a.mean(axis, keepdims=True),
                lambda a=a: a[..., ::-1],
                lambda a=a, axis=axis: a.swapaxes(axis, -1) if axis > -3 else a,
                lambda a=a, m=square: a if m is None else xg.tanh(m @ m / side),
            ]
            values.append(pick(rng, options)())
        return values[-1] + values[-2] * values[7]

    side = (3, 17, 70)[seed % 3]
    shapes = (2, side, side), (side,), (side, 1), (side, side)
    dtype = ("float32", "float64")[seed % 2]
    return f"formula {seed}", with_gradients(formula), normal(*shapes, dtype=dtype)
