"""Complex numbers in native loops, against plain NumPy and op-by-op gradients."""

import cmath

import numpy as np
from support.loop_programs import check, op_by_op

import xpgrad as xg

X = np.array([0.3, 0.7, 0.2])


def test_numbers():
    def f(x):
        z, c, plain = 0.1 + 0.2j, x[0] - 1j * x[1], 1j
        for t in range(6):
            z = z**2 / (2 - c) + cmath.exp(1j * x[2] * t) * np.conj(c) - np.sqrt(z + 3j) / 5
            z = z / 2 if abs(z) > 1 else np.log(2 + z) * z.imag + cmath.phase(z) + 2**z / 9
            plain *= 0.5 + 1j
        return (z * plain).real + abs(z) * (type(plain) is complex and isinstance(z, complex))

    check(f, iterations=6)


def test_arrays_and_views_of_their_parts():
    def f(x):
        psi, log = np.exp(1j * x[0] * np.arange(20.0)), np.zeros((4, 20), complex)
        fixed, gate, part = np.ones(3, complex), np.array([[1, 1j], [1j, 1]]) * x[2], x
        for t in range(4):
            psi = psi * np.exp(-1j * x[1] * np.abs(psi) ** 2) + 0.1 * np.roll(psi, 1)
            psi[:2] = gate.T.conj() @ psi[2:4]
            psi.imag[1:] += 0.1 * psi.real[:-1]
            psi /= np.linalg.norm(psi) + np.var(psi) + np.mean(psi) * np.vdot(psi, log[0])
            log[t] = np.where(psi.real > 0, psi, x[2])
            fixed[t % 3] *= 2j
            part = psi[::2].imag
        psi *= 1 + 1j
        return np.sum(np.abs(log + psi) ** 3) + part.sum() + (fixed @ psi[:3]).imag

    check(f, iterations=4)


def test_fourier_transforms():
    def f(x):
        u = np.sin(x[0] * np.arange(100.0)).reshape(5, 20)
        for _ in range(3):
            half = np.fft.rfft(u, axis=0, norm="ortho") * np.exp(1j * x[1])
            u = np.fft.ifft2(np.fft.irfft(half, 5, axis=0) * (x[2] + 1j)).real
            u = u + np.fft.irfft(u[:, :11] * 1j)
        return np.sum(np.cos(u) * np.arange(20))

    check(f, iterations=3)
    np.testing.assert_allclose(xg.jvp(f, (X,), (X,))[1], op_by_op(xg.grad(f), X) @ X)


def test_both_parts_add_to_the_derivative_of_a_real_divisor():
    """The vectorizer of GCC 12 would count one of the two terms twice."""

    def f(x):
        v = np.exp(1j * np.arange(5)) * x[0] + x[1]
        for _ in range(3):
            v = v / np.linalg.norm(v)
        return np.sum(abs(v + 1))

    check(f, iterations=3)


def test_tiny_quotients_infinite_parts_and_negative_zeros():
    infinite = np.array([complex(1, np.inf)])

    def f(x):
        for _ in range(2):
            quotient = (x[0] + 1j) * 1e-200 / ((x[1] + 1j) * 1e-150)
            below, array, number = np.conj(0j - x[0]), infinite + x[1], infinite[0] + x[2]
            roots = (
                (1 + 0j - 9 * x) / -2,
                -1j * x * -1j,
                (x + 0j) * -1,
                np.conj(-x + 0j) / (2 + 0j * x),
            )
        value = 1e50 * quotient.real + x[0] * np.angle(below) + array.real[0] * number.real
        return value + sum(k * np.sqrt(z).imag @ x for k, z in enumerate(roots, start=1))

    check(f, iterations=2)


def test_compile_replays_a_loop_that_gives_complex_arrays():
    def f(x):
        u = x[0] * np.exp(1j * np.arange(6.0)).reshape(2, 3)
        for _ in range(3):
            u[:] = np.fft.fft(u) * x[1] + 1j
        return np.sum(abs(u) * x)

    compiled = xg.compile(xg.grad(f))
    for x in np.random.default_rng(0).random((5, 3)):
        np.testing.assert_allclose(compiled(x), op_by_op(xg.grad(f), x))
    assert "native_loop" in str(compiled.explain().graph) and not compiled.explain().eager_reason
