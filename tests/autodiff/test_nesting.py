"""Transforms nest in any order. Each is checked against exact arithmetic on a polynomial."""

import itertools

import numpy as np
import pytest

import xpgrad as xg

# Every wrapper turns a function of one number into another. A reference does the same to the
# coefficients of a polynomial, so the expected value is exact.
X = np.polynomial.Polynomial([0, 1])


def by_grad(f):
    return lambda x: xg.grad(lambda y: x * f(y))(x)  # `x` is a constant for the inner trace


def by_jvp(f):
    return lambda x: xg.jvp(lambda y: f(y) + x * y, (x,), (x,))[1]


def by_vjp(f):
    def wrapped(x):
        out, pull_back = xg.vjp(f, x)
        return out + pull_back(x)[0]

    return wrapped


def by_vmap(f):
    return lambda x: xg.vmap(lambda y: x * f(y))(xg.stack([x, 0.5 * x])).sum()


TWINS = {
    by_grad: lambda p: X * p.deriv(),
    by_jvp: lambda p: (p.deriv() + X) * X,
    by_vjp: lambda p: p + X * p.deriv(),
    by_vmap: lambda p: X * (p + p(0.5 * X)),
}


def with_writes(x):
    """x^5 + 2 x^3 + x^2, by way of a buffer, a view and a product."""
    buffer = xg.zeros(3)
    tail = buffer[1:]
    buffer[[0, 1, 1]] = x
    tail += x * x
    buffer[1] = buffer[2] * x
    buffer[0] *= x
    return buffer[1] * buffer[2] + buffer @ [1.0, 2.0, 0.0]


def nestings(depth):
    orders = list(itertools.product(TWINS, repeat=depth))
    return pytest.mark.parametrize("order", orders, ids=lambda o: "-".join(f.__name__ for f in o))


def nested(order):
    function, polynomial = with_writes, X**5 + 2 * X**3 + X**2
    for wrapper in order:
        function, polynomial = wrapper(function), TWINS[wrapper](polynomial)
    return function, polynomial


@nestings(4)
def test_four_transforms(order):
    function, polynomial = nested(order)
    assert function(xg.tensor(0.7)).item() == pytest.approx(polynomial(0.7), rel=1e-12)


@nestings(2)
def test_two_transforms_and_twice_the_tape(order, device):
    function, polynomial = nested(order)
    x = xg.tensor(0.7, device=device, requires_grad=True)
    function(x).backward(create_graph=True)
    derivative, x.grad = x.grad, None
    derivative.backward()
    assert derivative.item() == pytest.approx(polynomial.deriv()(0.7), rel=1e-12)
    assert x.grad.item() == pytest.approx(polynomial.deriv(2)(0.7), rel=1e-12)
