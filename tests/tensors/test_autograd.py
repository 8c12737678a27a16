"""`xg.autograd.grad`, against PyTorch's."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import xpgrad as xg
from xpgrad import nn

X, W = np.random.default_rng(0).normal(size=(2, 3, 3))


def physics_loss(lib, x, w):
    u = lib.tanh(x @ w).sum(1)
    (du,) = lib.autograd.grad(u, x, lib.ones_like(u), create_graph=True)
    (ddu,) = lib.autograd.grad(du[:, 0].sum(), x, create_graph=True)
    ((ddu[:, 0] + u) ** 2).sum().backward()
    return du, ddu


def inner_tensors(lib, x, w):
    column, hidden = x[:, :1], x * w
    return lib.autograd.grad((hidden * column[1:].sum()).sum() ** 2, [hidden, column, w])


def sequences(lib, x, w):
    y = x * w
    return lib.autograd.grad([y, y.sum(), x], (x, w, x), [w.detach(), None, x.detach()])


def unused(lib, x, w):
    found = lib.autograd.grad((x * x).sum(), [x, w], allow_unused=True)
    return *found, *lib.autograd.grad(x.sum(), w, materialize_grads=True)


def frees_only_what_it_visits(lib, x, w):
    hidden, other = lib.sin(x), lib.sin(w)
    first = lib.autograd.grad((hidden * other).sum(), [hidden, w])
    return *first, *lib.autograd.grad((hidden * other).sum(), x)


def retained(lib, x, w):
    y = lib.sin(x * w).sum()
    found = lib.autograd.grad(y, x, retain_graph=True)
    y.backward()
    return found


def double_backward_trick(lib, x, w):
    v = lib.ones_like(x).requires_grad_()
    (g,) = lib.autograd.grad(lib.sin(x), x, v, create_graph=True)
    return lib.autograd.grad(g, v, w)


def piecewise_linear(lib, x, w):
    (g,) = lib.autograd.grad(lib.nn.functional.relu(x).sum(), x, create_graph=True)
    return lib.autograd.grad(g.sum(), x)


def hooked(lib, x, w):
    hidden = x * w
    hidden.register_hook(lambda g: -g)
    return [lib.autograd.grad((hidden**2).sum(), y)[0] for y in (hidden, x)]


def complex_input(lib, x, w):
    z = x + 1j * w
    return lib.autograd.grad((z * z * z).real.sum(), z)


def factorization(lib, x, w):
    values, vectors = lib.linalg.eigh(x + x.T)
    (g,) = lib.autograd.grad((values**3 * vectors[0] ** 2).sum(), x, create_graph=True)
    return lib.autograd.grad((g * w).sum(), x)


@pytest.mark.parametrize(
    "program",
    [
        physics_loss, inner_tensors, sequences, unused, frees_only_what_it_visits, retained,
        double_backward_trick, piecewise_linear, hooked, complex_input, factorization,
    ],
)  # fmt: skip
def test_matches_pytorch(program):
    def run(lib):
        x, w = (lib.tensor(array, requires_grad=True) for array in (X, W))
        return [*program(lib, x, w), x.grad, w.grad]

    for ours, theirs in zip(run(xg), run(torch), strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_allclose(ours.numpy(), theirs.detach().resolve_conj().numpy(), atol=1e-10)


@pytest.mark.parametrize("part", ["step", "model"])
def test_under_compile(part):
    def train(wrap_step, wrap_model):
        xg.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        optimizer, forward = xg.optim.SGD(model.parameters(), lr=0.1), wrap_model(model)

        @wrap_step
        def step(x):
            x = xg.tensor(x, requires_grad=True)
            (du,) = xg.autograd.grad(forward(x).sum(), x, create_graph=True)
            (ddu,) = xg.autograd.grad(du[:, 0].sum(), x, create_graph=True)
            loss = ((ddu - du - 1) ** 2).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss

        return [step(xg.tensor(X * i)).item() for i in range(6)]

    plain = lambda f: f  # noqa: E731
    wrappers = (xg.compile, plain) if part == "step" else (plain, xg.compile)
    assert_allclose(train(*wrappers), train(plain, plain), 1e-5)  # a fallback would warn, and fail


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda u, x: xg.autograd.grad(u, x), xg.GradientError, "grad_outputs="),
        (lambda u, x: xg.autograd.grad(u.sum(), x[:1]), xg.GradientError, "allow_unused"),
        (lambda u, x: xg.autograd.grad(u.sum(), x.detach()), xg.GradientError, "requires grad"),
        (lambda u, x: xg.autograd.grad(u, x, [u, u]), ValueError, "2 grad_outputs"),
        (lambda u, x: xg.autograd.grad(u, x, x[:1]), xg.ShapeError, "shape"),
        (lambda u, x: xg.autograd.grad(u.sum(), []), TypeError, "inputs"),
        (lambda u, x: [xg.autograd.grad(u, x, x) for _ in "12"], xg.GradientError, "freed"),
        (lambda u, x: (u.backward(x), xg.autograd.grad(u, x, x)), xg.GradientError, "freed"),
        (lambda u, x: xg.autograd.grad(xg.sin, x), TypeError, "use xg.grad"),
        (lambda u, x: xg.grad(u, x, create_graph=True), TypeError, "xg.autograd.grad"),
        (lambda u, x: xg.grad(lambda x: u.sum())(x), xg.GradientError, "xg.autograd.grad"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    x = xg.tensor(X, requires_grad=True)
    with pytest.raises(error, match=message):
        call(x * x, x)


def test_a_partial_derivative_of_zero_is_no_error():
    x, other = xg.ones(2, requires_grad=True), xg.ones(2, requires_grad=True) * 2
    for zeros in (
        xg.grad(lambda x, u: u.sum())(x, xg.sin(x * x)),
        xg.grad(lambda _: (x * x).sum())(x),
        xg.grad(lambda _: other.sum())(x),
    ):
        assert zeros.tolist() == [0, 0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(3,), (4, 3), (2, 4, 3)])
def test_high_derivatives_of_linear_layers_and_tanh(shape, dtype):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=s).astype(dtype) for s in (shape, (5, 3), (5,), (1, 5))]

    def gradients(lib):
        x, w, b, v = leaves = [lib.tensor(a, requires_grad=True) for a in arrays]
        u = lib.nn.functional.linear(lib.tanh(lib.nn.functional.linear(x, w, b)), v)
        for _ in range(3):
            (u,) = lib.autograd.grad(lib.sin(u).sum(), x, create_graph=True)
        u.sum().backward()
        return [leaf.grad.numpy() for leaf in leaves]

    for ours, theirs in zip(gradients(xg), gradients(torch), strict=True):
        assert ours.dtype == theirs.dtype
        assert_allclose(ours, theirs, atol=1000 * np.finfo(dtype).eps * abs(theirs).max())
