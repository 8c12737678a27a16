"""Each formula that the stepper shows is evaluated, and must give the gradient that went out."""

from functools import partial

import numpy as np
import pytest
import scipy.special

import xpgrad as xg
from xpgrad.core.op import OPS
from xpgrad.nn import functional as F
from xpgrad.ops import activations, dense, losses, norms, relu_family
from xpgrad.ops.pointwise import Pointwise
from xpgrad.tensors.tensor import apply, wrap
from xpgrad.viz import rule_formulas
from xpgrad.viz.array_preview import Preview
from xpgrad.viz.stepper import _is_summed

NUMPY = vars(np) | {
    **{
        name: partial(getattr(np, name), keepdims=True)
        for name in ("sum", "mean", "var", "max", "min", "prod")
    },
    "inv": np.linalg.inv,
    "solve": np.linalg.solve,
    "sigmoid": scipy.special.expit,
    "erfc": scipy.special.erfc,
    "relu": lambda x: np.maximum(x, 0),
    "softmax": lambda x: scipy.special.softmax(x, -1),
    "causal": lambda x: np.where(np.tri(*x.shape[-2:], dtype=bool), x, -np.inf),
    "one_hot": lambda labels: 1.0 * (labels[:, None] == np.arange(4)),
    "binary_surprise": lambda p, y: -y * np.log(p) - (1 - y) * np.log(1 - p),
}
IN_WORDS = {"convolution", "transposed_convolution", "max_pool", "average_pool", "transfer"}


def leaf(*shape, low=-4.0, high=4.0):
    numbers = np.random.default_rng([*shape, int(10 * high)]).uniform(low, high, shape)
    return xg.tensor(numbers, dtype=xg.float32, requires_grad=True)


def check(function, op):
    """Compare the formulas of the last step of this op with what the engine computed."""
    with xg.viz.record():
        out = function()
        out.backward(np.cos(np.arange(out.size)).reshape(out.shape))
    found = [step for step in xg.viz.steps(out)._steps if step.node.op.name == op]
    if not found:
        assert OPS[op].formula is not None
        pytest.skip("with no fused kernel, the stepper walks through the op's formula")
    step, formulas = found[0], found[0].formulas

    def numbers(x):
        if isinstance(x, Preview) and not hasattr(x, "_array"):  # it was read at once
            return x.plane.reshape(x.shape)
        return x.numbers if isinstance(x, Preview) else x

    names = NUMPY | dict(zip(formulas.names, map(numbers, step.kept.values), strict=True))
    names |= {"g": numbers(step.gradient), "out": numbers(step.kept.out)}
    for line in formulas.where:
        if " = " in line:
            exec(line, names)
    if op not in ("concat", "stack"):
        np.testing.assert_allclose(eval(formulas.forward, names), names["out"], 1e-4, 1e-5)
    assert len(step.rules()) == sum(x is not None for x in step.passed) > 0
    for place, _, text, preview in step.rules():
        value = np.asarray(eval(text, names))
        assert _is_summed(op, place, preview, step.gradient, step.kept) == (
            value.size > preview.size
        )
        if op == "batch_norm" and value.ndim > len(preview.shape):
            value = np.moveaxis(value, 1, -1)
        value = value.sum(tuple(range(value.ndim - len(preview.shape))))
        value = value.sum(tuple(i for i, n in enumerate(preview.shape) if n == 1), keepdims=True)
        np.testing.assert_allclose(value, numbers(preview), 1e-4, 1e-5, err_msg=text)


BINARY = "add subtract multiply divide chain remainder nextafter pow copysign hypot maximum minimum"
BINARY += " logaddexp atan2 binary_surprise"
UNARY = (
    "negative square sqrt reciprocal abs exp expm1 log log1p log2 log10 sigmoid sin cos tan asin"
)
UNARY += " acos atan sinh cosh tanh asinh acosh atanh erfc relu"


@pytest.mark.parametrize("name", UNARY.split())
def test_unary(name):
    low, high = (1.2, 3) if name == "acosh" else (-2, 2) if name in ("relu", "abs") else (0.1, 0.9)
    assert isinstance(OPS[name], Pointwise)
    check(lambda: apply(OPS[name], leaf(2, 3, low=low, high=high)), name)


@pytest.mark.parametrize("name", BINARY.split())
def test_binary(name):
    a, b = leaf(2, 3, low=0.1, high=0.9), leaf(3, low=0.1, high=0.8)
    check(lambda: apply(OPS[name], a, b), name)
    for number in (2, -1, 0.25):
        check(lambda number=number: apply(OPS[name], a, number), name)
    if name != "nextafter" and name != "copysign":
        check(lambda: apply(OPS[name], 0.75, b), name)


def call(op, *args, **params):
    return op.name, lambda: wrap(op(*(x if x is None else x._share() for x in args), **params))


X, MASK = leaf(3, 4), xg.tensor(np.arange(12).reshape(3, 4) % 3 > 0)
Q, K, V = leaf(2, 2, 3, 4, high=1), leaf(2, 2, 4, 4, high=1), leaf(2, 2, 4, 4, high=2)
MOMENTS = xg.tensor(np.arange(1, 9).reshape(2, 4), dtype=xg.float32)
WRITTEN = [
    ("matmul", lambda: X @ leaf(4, 2)),
    ("matmul", lambda: leaf(2, 1, 3, 4) @ leaf(2, 4, 2)),
    ("matmul", lambda: X @ leaf(2, 4, 2)),
    ("matmul", lambda: X @ leaf(4)),
    ("matmul", lambda: leaf(3) @ X),
    ("matmul", lambda: leaf(4) @ leaf(4, high=1)),
    ("matmul", lambda: leaf(2, 3, 4) @ leaf(4, 2)),
    ("mean", lambda: X.mean(axis=1, keepdims=True)),
    ("inv", lambda: xg.linalg.inv(leaf(3, 3))),
    ("solve", lambda: xg.linalg.solve(leaf(3, 3), leaf(2, 3, 4))),
    ("where", lambda: xg.where(MASK, X, leaf(4))),
    ("sum", lambda: X.sum(axis=1, keepdims=True)),
    ("sum", lambda: X.sum(keepdims=True)),
    ("broadcast", lambda: xg.broadcast_to(X, (2, 3, 4))),
    ("convert", lambda: X.astype(xg.float64)),
    ("cumsum", lambda: xg.cumulative_sum(X, axis=1)),
    ("cumprod", lambda: xg.cumulative_prod(X, axis=1)),
    ("max", lambda: X.max(axis=0, keepdims=True)),
    ("min", lambda: X.min(axis=1, keepdims=True)),
    ("prod", lambda: X.prod(axis=1, keepdims=True)),
    ("concat", lambda: xg.concat([X, leaf(3, 2)], axis=1)),
    ("stack", lambda: xg.stack([X, leaf(3, 4, high=1)], axis=-1)),
    ("read", lambda: X.T),
    ("read", lambda: X.reshape(2, 6)),
    ("class_loss", lambda: F.cross_entropy(X, xg.tensor([1, -100, 3]))),
    ("gelu", lambda: F.gelu(X)),
    ("gelu", lambda: F.gelu(X, approximate="tanh")),
    call(activations.softmax, X),
    call(activations.log_softmax, X),
    call(activations.masked_scale, X, MASK, scale=1.25),
    call(losses.squared_distance, X, leaf(3, 4, high=1)),
    call(losses.logistic_loss, X, leaf(3, 4, low=0, high=1)),
    call(losses.huber, X, delta=1.5),
    call(relu_family.leaky_relu, X, slope=0.1),
    call(relu_family.hardtanh, X, low=-1.0, high=2.0),
    call(relu_family.elu, X, alpha=0.5),
    call(relu_family.softplus, X, threshold=2.0),
    *(
        call(op, X)
        for op in (
            relu_family.hardsigmoid,
            relu_family.hardswish,
            relu_family.silu,
            relu_family.mish,
        )
    ),
    call(dense.affine, X, leaf(2, 4), leaf(2)),
    call(dense.affine, leaf(4), leaf(2, 4), leaf(2)),
    call(dense.affine, leaf(2, 3, 4), leaf(2, 4), None),
    call(norms.layer_norm, X, leaf(4), leaf(4, high=1), eps=0.1),
    call(norms.layer_norm, X, None, None, eps=0.1),
    call(norms.rms_norm, X, leaf(4), eps=0.1),
    call(norms.batch_norm, leaf(2, 4, 3, 3), MOMENTS, leaf(4), leaf(4), eps=0.1, from_batch=False),
    ("batch_norm", lambda: xg.nn.BatchNorm2d(4)(leaf(2, 4, 3, 3))),
    ("batch_norm", lambda: xg.nn.BatchNorm1d(4)(X)),
    call(dense.attention, Q, K, V, None, scale=0.5, causal=True),
    ("attention", lambda: F.scaled_dot_product_attention(Q, K, V, attn_mask=MASK)),
    ("attention", lambda: F.scaled_dot_product_attention(Q, K, V, attn_mask=X.detach())),
]


@pytest.mark.parametrize(("op", "function"), WRITTEN, ids=[op for op, _ in WRITTEN])
def test_written(op, function):
    check(function, op)


def test_every_written_rule_is_checked():
    rules = {
        name.removeprefix("approximate ") for name in (*rule_formulas.RULES, *rule_formulas.BUILT)
    }
    assert rules - {op for op, _ in WRITTEN} == IN_WORDS | {"write"}


def test_indexing_and_writes_are_spelled_as_code():
    x = xg.tensor([1.0, 2.0, 3.0], requires_grad=True)
    with xg.viz.record():
        y = x * 2
        y[1:] = x[[0, 0]]
        loss = xg.sum(y * xg.tensor([1.0, 10.0, 100.0]))
    text = repr(xg.viz.steps(loss))
    assert "grad a = g, with zeros at [1:3]: [1, 0, 0]" in text
    assert "grad b = g[1:3]: [10, 100]" in text
    assert "grad a = zeros, with g added at [i]: [110, 0, 0]" in text
