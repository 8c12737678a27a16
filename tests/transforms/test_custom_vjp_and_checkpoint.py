"""`custom_vjp` and `checkpoint`."""

import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import xpgrad as xg
from xpgrad import nn

rng = np.random.default_rng(0)
X, BATCH = rng.normal(size=3), rng.normal(size=(4, 3))
MATRIX = rng.normal(size=(3, 3))


@xg.custom_vjp
def solved(b):
    assert type(b) is np.ndarray
    return scipy.linalg.lapack.dgesv(MATRIX, b, overwrite_b=True)[2]


solved.defvjp(
    lambda b: (solved(b), None), lambda _, g: (scipy.linalg.lapack.dgesv(MATRIX.T, g)[2],)
)

# Its rule is not its true derivative, so that the tests can tell which was used.
odd = xg.custom_vjp(np.sin)
odd.defvjp(lambda x: (odd(x), x), lambda x, g: (g * x**2,))


def test_compiled_rules_serve_every_first_derivative_in_reverse():
    inverse, x = np.linalg.inv(MATRIX), X.copy()
    gradient = xg.grad(lambda b: solved(b).sum())
    assert_allclose(gradient(x), inverse.sum(0))
    assert_allclose(x, X)
    assert_allclose(xg.jacobian(solved)(X), inverse)
    assert_allclose(xg.vmap(solved)(BATCH), BATCH @ inverse.T)
    assert_allclose(xg.vmap(gradient)(BATCH), np.tile(inverse.sum(0), (4, 1)))
    assert_allclose(solved(xg.asarray(X)).numpy(), inverse @ X)
    assert xg.gradcheck(solved, X)


def test_the_rule_is_used_in_every_nesting():
    def total(x):
        return odd(x).sum()

    assert_allclose(xg.jvp(odd, (X,), (X,))[1], X**3)
    assert_allclose(xg.jacobian(odd, mode="forward")(X), np.diag(X**2))
    assert_allclose(xg.hessian(total)(X), np.diag(2 * X))
    assert_allclose(xg.grad(lambda x: xg.grad(total)(x).sum())(X), 2 * X)
    assert_allclose(xg.grad(lambda x: xg.vmap(total)(x).sum())(BATCH), BATCH**2)
    assert_allclose(xg.vmap(xg.grad(total))(BATCH), BATCH**2)
    x = xg.tensor(X, requires_grad=True)
    total(x).backward(create_graph=True)
    derivative, x.grad = x.grad, None
    derivative.sum().backward()
    assert_allclose(x.grad.numpy(), 2 * X)


def test_trees_constants_keywords_and_mixed_results():
    def scaled(name, p, factor=2.0):
        return {"y": factor * p["a"], "count": np.int64(len(name)), "z": p["a"][0].astype("f4")}

    def bwd(name, factor, g):
        assert (name, g["z"].dtype) == ("abc", np.float32)
        return {"a": factor * g["y"] + np.eye(3)[0] * g["z"], "b": None}, None

    f = xg.custom_vjp(scaled, nondiff_argnums=(0,))
    f.defvjp(lambda name, p, factor: (scaled(name, p, factor), factor), bwd)

    def loss(p):
        out = f("abc", p=p)
        assert (out["count"].dtype, out["z"].dtype) == (xg.int64, xg.float32)
        return out["y"].sum() * out["count"] + out["z"]

    found = xg.grad(loss)({"a": X, "b": 1.0})
    assert (found["a"].tolist(), found["b"]) == ([7, 6, 6], 0)


def test_complex_rules_follow_the_convention_of_vjp():
    square = xg.custom_vjp(lambda z: z * z)
    square.defvjp(lambda z: (z * z, z), lambda z, g: (g * 2 * z.conj(),))
    assert xg.gradcheck(square, X + 1j)
    assert_allclose(xg.jvp(square, (1 + 2j,), (1j,))[1], 2 * (1 + 2j) * 1j)


def test_a_reused_buffer_does_not_change_a_residual():
    buffer, square = np.zeros(()), xg.custom_vjp(np.square)

    def fwd(x):
        buffer[...] = x
        return x * x, buffer

    square.defvjp(fwd, lambda x, g: (2 * x * g,))
    assert xg.grad(lambda x: square(x) + square(2 * x))(3.0) == 30


@pytest.mark.parametrize(
    ("fwd", "bwd", "message"),
    [
        (lambda x: x, None, "pair"),
        (lambda x: (x, None), lambda _, g: g, "tuple"),
        (lambda x: (x, None), lambda _, g: (g[:1],), r"shape \(1,\) .* \(3,\)"),
    ],
)
def test_bad_rules_are_named(fwd, bwd, message):
    f = xg.custom_vjp(np.positive)
    with pytest.raises(xg.GradientError, match="defvjp"):
        xg.jacobian(f)(X)
    f.defvjp(fwd, bwd)
    with pytest.raises((TypeError, xg.ShapeError), match=message):
        xg.jacobian(f)(X)


def test_a_traced_value_cannot_go_round_the_rules():
    def closes_over(x):
        f = xg.custom_vjp(lambda y: x * y)
        f.defvjp(lambda y: (x * y, None), lambda _, g: (g,))
        return f(x)

    with pytest.raises(xg.GradientError, match="not among its arguments"):
        xg.grad(closes_over)(1.0)
    f = xg.custom_vjp(np.multiply, nondiff_argnums=(0,))
    f.defvjp(None, None)
    with pytest.raises(xg.GradientError, match="nondiff_argnums"):
        xg.grad(lambda x: f(x, x))(1.0)


def block(x, scale):
    y = xg.zeros(3)
    for i in range(3):
        y[i] = xg.sin(x[i] * scale) + y[i - 1]
    return {"y": xg.where(y > 0, y * y, x), "sum": y.sum().astype(xg.float32), "label": "kept"}


def through(wrapper):
    def f(x):
        out = wrapper(lambda y: block(y, x[0]))(x * 2)
        return (wrapper(block)(out["y"], scale=out["sum"])["y"] * x).sum()

    return f


@pytest.mark.parametrize(
    ("transform", "x"),
    [
        (xg.grad, X),
        (xg.hessian, X),
        (lambda f: xg.jacobian(xg.grad(f)), X),
        (lambda f: xg.jacobian(f, mode="forward"), X),
        (lambda f: xg.vmap(xg.grad(f)), BATCH),
        (lambda f: xg.grad(lambda x: xg.vmap(f)(x).sum()), BATCH),
        (lambda f: xg.grad(xg.checkpoint(f)), X),
    ],
)
def test_checkpoint_changes_no_derivative(transform, x):
    assert_allclose(transform(through(xg.checkpoint))(x), transform(through(lambda f: f))(x), 1e-5)


def test_checkpoint_of_a_model_draws_and_counts_once():
    results = []
    for wrapper in (xg.checkpoint, lambda f: f):
        xg.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Dropout(), nn.Tanh())
        loss = (wrapper(model)(xg.random.normal(size=(3, 1, 2, 2))) ** 2).sum()
        model[1].weight.data *= 2
        loss.backward()
        results.append([*model.state_dict().values(), *(p.grad for p in model.parameters())])
    for found, expected in zip(*results, strict=True):
        assert_allclose(found.numpy(), expected.numpy(), atol=1e-6)


def test_what_escapes_a_checkpoint_keeps_its_gradient():
    def f(x):
        penalties = []
        y = xg.checkpoint(lambda x: (penalties.append(x**3), x * x)[1])(x)
        return y + penalties[0]

    assert xg.grad(f)(2.0) == 4 + 12


@pytest.mark.parametrize("kind", [np.asarray, xg.asarray])
def test_checkpoint_keeps_only_inputs(kind):
    scale = xg.tensor(1.0, requires_grad=True)

    def deep(x):
        for _ in range(40):
            x = xg.sin(x * scale)
        return x

    x = kind(np.ones(5_000))
    tracemalloc.start()
    y = xg.checkpoint(deep)(x)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 5 * 8 * 5_000
    y.sum().backward()
    assert_allclose(scale.grad.item(), 5_000 * xg.jvp(sines, (1.0,), (1.0,))[1])


def sines(scale):
    x = 1.0
    for _ in range(40):
        x = xg.sin(x * scale)
    return x


def both_ways(x):
    return xg.sin(x), (x * x).astype(xg.float32)


pair = xg.custom_vjp(lambda x: (x * x, np.int64(2**60 + 1), 3 * x))
pair.defvjp(lambda x: (pair(x), x), lambda x, g: (2 * x * g[0] + 3 * g[2],))
SEVERAL = {
    "checkpoint": xg.checkpoint(both_ways),
    "custom_vjp": lambda x: pair(x)[::2],
    "eigh": lambda x: [part**2 for part in xg.linalg.eigh(x * MATRIX)],
}


def test_an_integer_result_is_exact_beside_floats():
    assert pair(xg.tensor(X, requires_grad=True))[1].item() == 2**60 + 1


@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
@pytest.mark.parametrize("name", SEVERAL)
def test_any_of_several_results_may_go_unused(name, used):
    def loss(x):
        results = SEVERAL[name](x)
        return sum((results[i] ** 2 * X).sum() for i in used)

    x = xg.tensor(X, requires_grad=True)
    with xg.viz.record(), xg.detect_anomaly(), xg.profile():
        shown = loss(x)
    assert xg.viz.steps(shown)._repr_html_() and xg.viz.graph(shown)._repr_html_()
    loss(x).backward(create_graph=True)
    first, x.grad = x.grad, None
    (first * X).sum().backward()
    assert_allclose(first.numpy(), xg.jacobian(loss, mode="forward")(X), 1e-4)
    steps = [xg.grad(loss)(X * (1 + h)) for h in (1e-3, -1e-3)]
    assert_allclose(x.grad.numpy(), (steps[0] - steps[1]) / 2e-3, 1e-2, 1e-6)
