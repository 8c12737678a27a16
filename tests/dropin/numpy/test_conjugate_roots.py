"""Coefficients from roots that happen to be conjugate pairs, against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import xpgrad as xg

AT = np.array([-0.5, 0.8, -0.5, -0.8, 0.0])  # a pair, and a root on the real axis
GAINS = np.array([2.0, 3.0])


def free(x):
    return np.array([x[0] + 1j * x[1], x[2] + 1j * x[3], 0.3 + 1j * x[4]])


def paired(x):
    return np.array([x[0] + 1j * x[1], x[0] - 1j * x[1], x[2] + 0j])


COEFFICIENTS = {
    "poly": lambda roots: np.poly(roots),
    "zeros": lambda roots: signal.zpk2tf(roots, [0.5], 2.0)[0],
    "poles": lambda roots: signal.zpk2tf([0.5], roots, 2.0)[1],
    "rows": lambda roots: signal.zpk2tf(np.stack([roots, 2 * roots]), [0.5], GAINS)[0][1],
}
# The references use NumPy. SciPy 1.17 takes roots for a pair even if their real parts differ.
REFERENCES = {
    "poly": np.poly,
    "zeros": lambda roots: 2 * np.poly(roots),
    "poles": np.poly,
    "rows": lambda roots: 3 * np.poly(2 * roots),
}


def forward_gradient(f):
    return lambda x: [xg.jvp(f, (x,), (d,))[1] for d in np.eye(len(x))]


def differences(f, step=1e-6):
    return np.array([(f(AT + d) - f(AT - d)) / (2 * step) for d in step * np.eye(len(AT))])


@pytest.mark.parametrize("transform", [xg.grad, forward_gradient, lambda f: xg.compile(xg.grad(f))])
@pytest.mark.parametrize("roots", [free, paired])
@pytest.mark.parametrize("name", COEFFICIENTS)
@pytest.mark.filterwarnings("ignore:xg.compile")
def test_a_frequency_response(name, roots, transform):
    def gain(coefficients):
        return lambda x: abs(np.polyval(coefficients(roots(x)), 0.7j))

    gradient = transform(gain(COEFFICIENTS[name]))
    for _ in range(4):
        assert_allclose(gradient(AT), differences(gain(REFERENCES[name])), atol=1e-7)


@pytest.mark.parametrize("name", COEFFICIENTS)
def test_the_imaginary_part_alone(name):
    def f(x):
        return np.imag(COEFFICIENTS[name](free(x))).sum()

    expected = differences(lambda x: np.imag(REFERENCES[name](free(x))).sum())
    assert_allclose(xg.grad(f)(AT), expected, atol=1e-7)
    reference = xg.grad(lambda x: np.imag(REFERENCES[name](free(x))).sum())
    assert_allclose(xg.hessian(f)(AT), differences(reference), atol=1e-6)


@pytest.mark.parametrize("name", ["poly", "zeros", "poles"])
def test_pairs_that_stay_together_give_real_coefficients(name):
    def f(x):
        return np.max(COEFFICIENTS[name](paired(x)) ** 2)

    assert_allclose(xg.grad(f)(AT), differences(f), atol=1e-6)


def test_a_designed_filter_stays_real():
    def f(x):
        return signal.butter(5, x[1] / 2)[1].max()

    assert_allclose(xg.grad(f)(AT), differences(f), atol=1e-6)
