"""Rows for the arithmetic, indexing, reductions and the first layers."""

import numpy as np
from support import references

import xpgrad as xg
from op_cases.table import (
    EDGES,
    complex_,
    edge,
    flags,
    inf,
    integers,
    named,
    nan,
    positive,
    real,
    row,
    same,
    with_zeros,
)
from xpgrad.nn import functional as F
from xpgrad.ops import activations, dense, elementary, optimizer_steps, pointwise, threefry
from xpgrad.tensors.tensor import apply, wrap

# Pointwise ops

ANYWHERE, ABOVE_ZERO, INSIDE_ONE = (-2, 2), (0.3, 3), (-0.8, 0.8)
UNARY = {
    "abs": ANYWHERE, "acos": INSIDE_ONE, "acosh": (1.3, 3), "asin": INSIDE_ONE, "asinh": ANYWHERE,
    "atan": ANYWHERE, "atanh": INSIDE_ONE, "conj": ANYWHERE, "cos": ANYWHERE, "cosh": ANYWHERE,
    "exp": ANYWHERE, "expm1": ANYWHERE, "imag": ANYWHERE, "log": ABOVE_ZERO, "log10": ABOVE_ZERO,
    "log1p": ABOVE_ZERO, "log2": ABOVE_ZERO, "negative": ANYWHERE, "positive": ANYWHERE,
    "real": ANYWHERE, "reciprocal": ABOVE_ZERO, "sign": ANYWHERE, "sin": ANYWHERE,
    "sinh": ANYWHERE, "sqrt": ABOVE_ZERO, "square": ANYWHERE, "tan": INSIDE_ONE, "tanh": ANYWHERE,
}  # fmt: skip
for name, (low, high) in UNARY.items():
    named(name, "", real(2, 2, low=low, high=high))
    named(name, "-complex", complex_(2))
for name in ("ceil", "floor", "round", "trunc", "isfinite", "isinf", "isnan", "signbit"):
    named(name, "", real(3))
for name in (*UNARY, "ceil", "floor", "round", "trunc", "isfinite", "isinf", "isnan", "signbit"):
    edge(name, getattr(xg, name), getattr(np, name), EDGES)

BINARY = (
    "add", "subtract", "multiply", "divide", "remainder", "floor_divide", "atan2", "copysign",
    "hypot", "logaddexp", "maximum", "minimum",
    "equal", "not_equal", "less", "less_equal", "greater", "greater_equal",
)  # fmt: skip
for name in BINARY:
    named(name, "", real(2, 1), real(3, low=-2, high=-0.5) if name == "copysign" else positive(3))
for name in (*BINARY, "pow"):
    edge(name, getattr(xg, name), getattr(np, name), EDGES[:, None], EDGES)
for name in ("add", "subtract", "multiply", "divide", "pow"):
    named(name, "-complex", complex_(2, 1), complex_(2))
named("pow", "", positive(2, 1), real(3))
named("pow", "-real-to-complex", positive(2), complex_(2))
named("pow", "-integer-exponent", positive(3), integers(3), no_float32="int64 widens float32")
named("multiply", "-real-by-complex", real(2), complex_(2))
named("multiply", "-0d", real(), real())
named("multiply", "-empty", real(), real(0, 2))
named("exp", "-0d", real())
named("tanh", "-empty", real(2, 0))
for name in ("add", "multiply", "floor_divide", "remainder", "divide", "maximum", "pow"):
    named(name, "-integers", integers(4), integers(4, low=1))
for name in ("logical_and", "logical_or", "logical_xor"):
    named(name, "", flags(2, 1), integers(4))
for name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    named(name, "", integers(4, dtype=np.int8), integers(4))
    named(name, "-bool", flags(4), flags(4))
for name in ("bitwise_left_shift", "bitwise_right_shift"):
    named(name, "", integers(4, low=-99, high=99), integers(4, low=0))
named("logical_not", "", with_zeros(5))
named("bitwise_invert", "", integers(4))
named("where", "", flags(2, 3), real(3), real(2, 1))
named("clip", "", real(6), real(6, low=-1, high=0), real(low=0, high=1))
same("clip-numbers", lambda xp, x: xp.clip(x, -1, None) + xp.clip(x, None, 0.5), real(6))
same("numbers", lambda xp, x: (2 - x) / 3 + 2**x * x**2 - 1 / x + x**-0.5 + x**0, positive(3))
same("number-branches", lambda xp, x: xp.where(x > 0, x, 2) + xp.maximum(0.1, x), real(5))
same("astype-complex", lambda xp, x: x.astype(xp.result_type(x, 1j)) * 2j, real(3))
same("astype-integer", lambda xp, x: x * x.astype(xp.int8), real(4))
row("chain", lambda a, b: apply(pointwise.chain, a, b), np.multiply, with_zeros(4), real(4))
row(
    "tanh_backward",
    lambda g, y: apply(elementary.tanh_backward, g, y),
    lambda g, y: g * (1 - y**2),
    with_zeros(2, 4),
    real(4),
)
row(
    "tanh_double_backward",
    lambda *x: apply(elementary.tanh_double_backward, *x),
    lambda h, g, y: -2 * h * g * y,
    with_zeros(4),
    real(4),
    real(4),
)
row(
    "scale_gradient",
    lambda x: apply(pointwise.scale_gradient, apply(pointwise.scale_gradient, x, 4.0), 0.25),
    lambda x: x,
    real(3),
)
row("transfer", lambda x: x.to("cpu").to(x.device), lambda x: x, real(3))

# Reductions and running totals

for name in ("sum", "mean", "prod", "max", "min", "var", "std"):
    named(name, "", real(2, 3))
    same(
        f"{name}-axes",
        lambda xp, x, f=name: getattr(xp, f)(x, (0, -1), keepdims=True),
        real(2, 2, 2),
    )
for name in ("sum", "mean", "prod", "var", "cumsum", "cumprod"):
    named(name, "-complex", complex_(3))
for name in ("sum", "prod", "max", "mean", "cumsum", "cumprod", "any", "all", "argmax"):
    named(name, "-0d", real())
    named(name, "-bool", flags(4))
    named(name, "-int8", integers(4, dtype=np.int8))
for name in ("sum", "prod", "cumsum", "cumprod", "all"):
    same(f"{name}-empty", lambda xp, x, f=name: getattr(xp, f)(x, 1), real(2, 0))
for name in ("sum", "max", "min", "prod", "argmax", "argmin", "cumsum"):
    same_in = {xp: lambda x, xp=xp, f=name: getattr(xp, f)(x, 1) for xp in (xg, np)}
    edge(name, same_in[xg], same_in[np], np.array([[1, nan, 2], [inf, -inf, 0], [2, 2, -inf]]))
same("prod-zeros", lambda xp, x: xp.prod(x, 0), with_zeros(3, 4))
same("var-correction", lambda xp, x: xp.var(x, 1, ddof=1), real(2, 3))
same("cumsum", lambda xp, x: xp.cumsum(x, 0), real(3, 2))
same("cumprod-zeros", lambda xp, x: xp.cumprod(x, 0), with_zeros(5, 2))
same("cumulative_sum", lambda xp, x: xp.cumulative_sum(x, axis=0, include_initial=True), real(2, 2))
same("cumulative_prod", lambda xp, x: xp.cumulative_prod(x, include_initial=True), real(3))
same("count_nonzero", lambda xp, x: xp.count_nonzero(x, 1), with_zeros(2, 4))
same("diff", lambda xp, x: xp.diff(x, 2, 0), real(4, 2))
row("logsumexp", lambda x: xg.logsumexp(x, 0), lambda x: np.logaddexp.reduce(x, 0), real(3, 2))
edge(
    "logsumexp",
    lambda x: xg.logsumexp(x, 1),
    lambda x: np.logaddexp.reduce(x, 1),
    np.array([[1e3, 1e3], [-inf, -inf], [inf, 0], [-inf, 2], [nan, 0]]),
)

# Products

for left, right in [
    ((2, 3), (3, 2)), ((3,), (3,)), ((3,), (2, 3, 2)), ((2, 2, 3), (3,)), ((2, 2, 3), (3, 1)),
    ((2, 1, 1, 2), (3, 2, 2)), ((2, 0), (0, 3)), ((0, 2, 2), (2, 2)),
]:  # fmt: skip
    named("matmul", f"-{left}-{right}", real(*left), real(*right))
named("matmul", "-complex", complex_(2, 2), complex_(2, 1))
named("matmul", "-real-by-complex", real(2, 2), complex_(2))
named("matmul", "-bool", flags(3, 2), flags(2, 3))
named("matmul", "-integers", integers(2, 2, dtype=np.int8), integers(2, 2, dtype=np.int16))
named("vecdot", "", complex_(2, 2), complex_(2))
same("tensordot", lambda xp, a, b: xp.tensordot(a, b, ([0, 2], [1, 0])), real(2, 1, 3), real(3, 2))
same("einsum", lambda xp, *a: xp.einsum("bij,jk,k->ib", *a), real(2, 2, 3), real(3, 2), real(2))
same("einsum-diagonal", lambda xp, x: xp.einsum("iji->ji", x), real(2, 3, 2))

# Shapes, joining, sorting and indexing

same("reshape", lambda xp, x: x.T.reshape(2, -1), real(2, 3))
same("reshape-empty", lambda xp, x: x.reshape(0, 5), real(2, 0))
same("moveaxis", lambda xp, x: xp.moveaxis(x, (0, 1), (2, 0)).swapaxes(0, 1), real(2, 1, 3))
same("ones", lambda xp, x: xp.expand_dims(x, (0, 3)).squeeze(2), real(2, 1))
same("flip", lambda xp, x: xp.flip(x, 1), real(2, 3))
same("broadcast_to", lambda xp, x: xp.broadcast_to(x, (2, 2, 3)), real(2, 1))
same("concat", lambda xp, *a: xp.concat(a, axis=-1), real(2, 1), real(2, 0), complex_(2, 2))
same("stack", lambda xp, *a: xp.stack(a, axis=1), real(2), real(2))
same("split", lambda xp, x: xp.split(x, [1, 3])[1] * xp.split(x, 2)[1] + xp.unstack(x)[0], real(4))
same("roll", lambda xp, x: xp.roll(x, (1, -4), (0, 1)) * xp.roll(x, 2), real(2, 3))
same("tile", lambda xp, x: xp.tile(x, (2, 1, 2)), real(2, 1))
same("repeat", lambda xp, x: xp.repeat(x, 2, 0).repeat([2, 0, 1], 1), real(1, 3))
same("meshgrid", lambda xp, a, b: xp.stack(xp.meshgrid(a, b)), real(2), real(3))
same("triangles", lambda xp, x: xp.tril(x, -1) + 2 * xp.triu(x, 1), real(3, 2))
same("linspace", lambda xp, a, b: xp.linspace(a, b, 4), real(2), real())
same("full_like", lambda xp, x, fill: xp.full_like(x, fill) * x, real(3), real())
same("sort", lambda xp, x: xp.sort(x, axis=0), real(3, 2))
same("argsort-ties", lambda xp, x: xp.argsort(x, stable=True), integers(2, 9))
same("argmin", lambda xp, x: xp.argmin(x, axis=0, keepdims=True), real(3, 2))
row("descending", lambda x: xg.sort(x, descending=True), lambda x: -np.sort(-x), real(4))
same(
    "searchsorted",
    lambda xp, a, b: xp.searchsorted(xp.sort(a), b, "right"),
    integers(5),
    real(2, 2),
)
named("searchsorted", "-bool", lambda rng: [False, True], flags(3))
same("take", lambda xp, x, i: xp.take(x, i, axis=1), real(2, 3), integers(2, 2))
same("take_along_axis", lambda xp, x, i: xp.take_along_axis(x, i, 0), real(3, 2), integers(4, 2))
same("slices", lambda xp, x: x[::-2, None, 1:, ...], real(3, 3))
same("element", lambda xp, x: x[1, -1], complex_(2, 2))
same("arrays-apart", lambda xp, x, i, j: x[i, :, j], real(3, 2, 3), integers(2, 1), integers(3))
same("empty-index", lambda xp, x, i: x[i], real(3), integers(0))
RAGGED = "each example would have a result of another shape"
same("mask", lambda xp, x, keep: x[keep], real(3, 2), flags(3, 2), no_vmap=RAGGED)
same("nonzero", lambda xp, x: xp.stack(xp.nonzero(x)), with_zeros(3, 2), no_vmap=RAGGED)


def writing(key):
    def written(xp, x, value, *indices):
        x = x.copy()
        x[key(*indices)] = value
        return x

    return written


same("write-slice", writing(lambda: np.s_[::-2, 1:]), real(3, 3), real(2))
same("write-element", writing(lambda: (1, 0)), complex_(2, 2), real())
same("write-0d", writing(lambda: ...), real(), real())
same("write-repeated", writing(lambda i: i), real(3, 2), real(5, 2), integers(5))
same("write-inner", writing(lambda i: np.s_[:, i]), real(2, 3), real(4), integers(4))
same("write-mask", writing(lambda keep: keep), real(2, 3), real(), flags(2, 3))
same("write-nothing", writing(lambda i: i), real(3), real(0), integers(0))

# Layers

row("relu", F.relu, lambda x: np.maximum(x, 0), real(6))
row("sigmoid", F.sigmoid, lambda x: 1 / (1 + np.exp(-x)), real(4))
row("erfc", lambda x: apply(activations.erfc, x), references.erfc, real(4))
row("gelu", F.gelu, references.gelu, real(5, low=-4, high=4))
row("gelu-0d", F.gelu, references.gelu, real())
row("gelu-tanh", lambda x: F.gelu(x, "tanh"), references.tanh_gelu, real(5, low=-4, high=4))
edge("relu", F.relu, lambda x: np.maximum(x, 0), EDGES)
edge("sigmoid", F.sigmoid, lambda x: 1 / (1 + np.exp(-x)), EDGES)
edge("erfc", lambda x: apply(activations.erfc, x), references.erfc, EDGES)
edge("gelu", F.gelu, references.gelu, EDGES)
row(
    "masked_scale",
    lambda x, keep: apply(activations.masked_scale, x, keep, scale=2.0),
    lambda x, keep: 2 * x * keep,
    real(5),
    flags(5),
)
for name in ("softmax", "log_softmax"):
    ours, theirs = getattr(F, name), getattr(references, name)
    row(name, lambda x, f=ours: f(x, -1), theirs, real(2, 3))
    row(f"{name}-first", lambda x, f=ours: f(x, 0), lambda x, f=theirs: f(x, 0), real(3, 2))
    row(f"{name}-no-rows", lambda x, f=ours: f(x, -1), theirs, real(0, 3))
    edge(
        name,
        lambda x, f=ours: f(x, -1),
        theirs,
        np.array([[1e3, 0, -1e3], [-inf, 1, 2], [nan, 0, 1]]),
    )
row(
    "class_loss",
    lambda x, labels: F.cross_entropy(x, labels, ignore_index=3, reduction="none"),
    lambda x, labels: references.class_loss(x, labels, ignored=3),
    real(5, 3),
    integers(5, low=0, high=4),
)
row("embedding", F.embedding, lambda i, table: table[i], integers(2, 3, low=0), real(3, 2))
row("linear", F.linear, lambda x, w, b: x @ w.T + b, real(2, 2, 3), real(2, 3), real(2))
row("linear-vector", F.linear, lambda x, w: x @ w.T, real(3), real(2, 3))
row("linear-no-rows", F.linear, lambda x, w, b: x @ w.T + b, real(0, 3), real(2, 3), real(2))
row("conv2d", F.conv2d, references.conv2d, real(2, 2, 3, 3), real(2, 2, 2, 2), real(2))
row("conv2d-no-images", F.conv2d, references.conv2d, real(0, 1, 2, 2), real(2, 1, 2, 1))
SPREAD = {"stride": 2, "padding": 1, "dilation": 2, "groups": 2}
row(
    "conv2d-spread",
    lambda x, w: F.conv2d(x, w, **SPREAD),
    lambda x, w: references.conv2d(x, w, **SPREAD),
    real(1, 2, 4, 5),
    real(4, 1, 2, 1),
)
row(
    "max_pool",
    lambda x: F.max_pool2d(x, 2),
    lambda x: references.max_pool2d(x, 2, 2),
    real(1, 2, 4, 5),
)
row(
    "max_pool-overlapping",
    lambda x: F.max_pool2d(x, 2, 1, 1),
    lambda x: references.max_pool2d(x, 2, 1, 1),
    real(2, 1, 2, 3),
)
edge(
    "max_pool",
    lambda x: F.max_pool2d(x, 2),
    lambda x: references.max_pool2d(x, 2, 2),
    np.array([[[[1, nan, -inf, -inf, inf, 0], [2, 3, -inf, -inf, -inf, 1]]]]),
)
row(
    "layer_norm",
    lambda x, w, b: F.layer_norm(x, 3, w, b),
    lambda x, w, b: references.normalize(x, -1) * w + b,
    real(2, 3),
    real(3),
    real(3),
)
row("layer_norm-bare", lambda x: F.layer_norm(x, 4), lambda x: references.normalize(x, -1), real(4))
row(
    "batch_norm-training",
    lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    lambda x, w, b: references.normalize(x, (0, 2, 3)) * w[:, None, None] + b[:, None, None],
    real(2, 2, 1, 2),
    real(2),
    real(2),
)
row(
    "batch_norm-running",
    F.batch_norm,
    lambda x, mean, variance, w: (x - mean) / np.sqrt(variance + 1e-5) * w,
    real(3, 2),
    real(2),
    positive(2),
    real(2),
)
attend = F.scaled_dot_product_attention
row("attention", attend, references.attention, real(2, 2, 2), real(3, 2), real(2, 3, 1))
row("attention-added", attend, references.attention, real(2, 2), real(3, 2), real(3, 2), real(3))
row(
    "attention-masked",
    attend,
    references.attention,
    real(5, 2),
    real(2, 2),
    real(2, 1),
    flags(5, 2),
)
row(
    "attention-causal",
    lambda *qkv: attend(*qkv, is_causal=True),
    lambda *qkv: references.attention(*qkv, causal=True),
    *[real(1, 2, 3, 2)] * 3,
)


def _dropped_attention(q, k, v):
    """Under a softmax of equal scores, the identity as values shows which weights are kept."""
    equal, identity = xg.asarray(np.zeros((3, 1))), xg.asarray(np.eye(3))
    kept = 3 * _seeded_attention(equal, equal, identity).numpy()
    return (references.attention(q, k, np.eye(3, dtype=q.dtype)) * kept.astype(q.dtype)) @ v


def _seeded_attention(q, k, v):
    values = (x._share() for x in (q, k, v))
    options = {"scale": 2**-0.5, "causal": False, "dropout": dense.DropoutSpec(0.4, 7, 3)}
    return wrap(dense.dropped_attention(*values, None, **options))


row("attention-dropped", _seeded_attention, _dropped_attention, *[real(3, 2)] * 3)

# Ops on raw arrays, which no trace ever sees

RAW = dict.fromkeys(("no_derivative", "no_vmap"), "the op takes raw arrays only")


def _raw(op, *settings, **params):
    """The results of an update, stacked. A kernel may overwrite its state, so it gets copies."""

    def run(*tensors):
        arrays = [x.device.adapter.xp.asarray(x.array, copy=True) for x in tensors]
        return xg.stack(op(*arrays, *settings, **params))

    return run


def _nesterov(parameter, gradient, velocity):
    gradient = gradient + 0.01 * parameter
    velocity = 0.9 * velocity + gradient
    return np.stack([parameter - 0.1 * (gradient + 0.9 * velocity), velocity])


def _amsgrad(parameter, gradient, mean, square, peak):
    gradient = gradient + 0.01 * parameter
    mean, square = 0.9 * mean + 0.1 * gradient, 0.75 * square + 0.25 * gradient**2
    peak = np.maximum(peak, square)
    step = 0.1 * mean / (np.sqrt(peak) / 0.5 + 1e-3)
    return np.stack([0.98 * parameter - step, mean, square, peak])


sgd_step = _raw(optimizer_steps.sgd_update, 0.1, 0.9, 1.0, 0.01, nesterov=True)
adam_step = _raw(optimizer_steps.adam_update, 0.1, 0.5, 0.9, 0.75, 1e-3, 0.01, 0.98)
row("sgd_update", sgd_step, _nesterov, *[real(5)] * 3, **RAW)
row("adam_update", adam_step, _amsgrad, *[real(5)] * 3, *[positive(5)] * 2, **RAW)


def _normal(loc):
    return xg.asarray(
        apply(threefry.random_normal, loc, 2, seed=0, offset=0, shape=(1,)), loc.dtype
    )


_U, _V = np.float32([[0x6B200159 >> 8], [0x99BA4EFE >> 8]]) / 2**24
_DRAW = 2 * np.sqrt(-2 * np.log1p(-_U)) * np.cos(2 * np.pi * _V)
row("random_normal", _normal, lambda loc: loc + _DRAW, real())
row(
    "random_bits",
    lambda x: xg.asarray(threefry.random_bits(0, 0, blocks=1, device=x.device)),
    lambda x: np.array([0x6B200159, 0x99BA4EFE], np.uint32),  # Random123's answer for zeros
    real(),
    **RAW,
)
