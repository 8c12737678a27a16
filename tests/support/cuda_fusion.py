"""Functions whose fused groups cover the CUDA printer, with the arrays to call them on."""

import numpy as np

import xpgrad as xg
from xpgrad.compiler.capture import capture
from xpgrad.core.dtypes import as_dtype
from xpgrad.nn import functional as F

EDGES = [0, -0.0, 1, -1, 0.5, -2.5, 3, 40, np.inf, -np.inf, np.nan, 0.1]
UNARY = """exp expm1 log log1p log2 log10 sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh
    atanh floor ceil trunc round abs sign negative square reciprocal isnan isinf isfinite"""
BINARY = """add subtract multiply divide maximum minimum atan2 copysign hypot pow equal not_equal
    less less_equal greater greater_equal logical_and logical_or logical_xor"""
ACTIVATIONS = "relu sigmoid gelu leaky_relu hardtanh hardsigmoid hardswish elu softplus silu mish"


def unary(x, y):
    return [getattr(xg, name)(x) for name in UNARY.split()]


def binary(x, y):
    literals = [x * -2.5 - 1e-3, xg.where(x > y, -np.inf, np.nan), 1e30 * y, xg.astype(x, bool)]
    return [getattr(xg, name)(x, y) for name in BINARY.split()] + literals


def activations(x, y):
    functions = [getattr(F, name) for name in ACTIVATIONS.split()]
    functions += [xg.tanh, lambda x: F.gelu(x, approximate="tanh")]
    return [(out, back(y)) for out, back in (xg.vjp(f, x) for f in functions)]


def integers(x, y):
    whole = [x * y + 100, -x, abs(x), ~x ^ y, (x & 3) | y, xg.maximum(x, 7), x * x - y, xg.sign(x)]
    return [*whole, x / 4, x < y, xg.sum(x, axis=0), xg.any(x > 5, axis=0), xg.all(x < y, axis=0)]


def reduced(axis):
    def function(x, y):
        z = x * y
        return z + 1, xg.sum(z, axis=axis), xg.max(z, axis=axis), xg.min(x, axis=axis)

    return function


def edges(dtype):
    return [np.array(x, as_dtype(dtype)) for x in np.meshgrid(EDGES, EDGES)]


def draws(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [(rng.integers(-8, 9, shape) / 4).astype(as_dtype(dtype)) for shape in shapes]


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.meshgrid(*[np.array([limits.min, 0, 1, 6, limits.max], dtype)] * 2)


CASES = {
    **{
        f"{function.__name__}-{dtype}": (function, edges(dtype))
        for function in (unary, binary, activations)
        for dtype in ("float32", "float64", "bfloat16")
    },
    "binary-float16": (binary, edges("float16")),
    **{f"integers-{dtype}": (integers, extremes(dtype)) for dtype in ("int8", "uint16", "int64")},
    "rows": (reduced(1), draws((37, 24), (24,))),
    "columns": (reduced(0), draws((37, 24), (37, 1))),
    "odd-middle": (reduced(1), draws((3, 7, 5), (7, 1))),
    "channels": (reduced((0, 2, 3)), draws((9, 3, 4, 6), (3, 1, 1), dtype="float16")),
    "long-row": (reduced(None), draws((130, 131), ())),
    "long-columns": (reduced(0), draws((2100, 8), (8,), dtype="float64")),
    "one-term": (reduced(1), draws((5, 1), (1,))),
    "nan": (reduced(1), edges("float32")),
}


def graph_of(name):
    function, arrays = CASES[name]
    with np.errstate(all="ignore"):
        return capture(function, *arrays)
