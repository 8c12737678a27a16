"""Rows for linear algebra and Fourier transforms."""

import numpy as np

import xpgrad as xg
from op_cases.table import complex_, real, row, same


def regular(make):
    """A well-conditioned matrix with distinct eigenvalues. Either triangle is positive definite."""

    def matrix(rng):
        a = make(rng) * 0.3
        return a + np.eye(*a.shape[-2:]) * (1.5 + np.arange(a.shape[-1]))

    return matrix


def joined(xp, *parts):
    return xp.concat([xp.reshape(part, (-1,)) for part in parts])


def outer_products(v):
    """For each column, what its sign or phase does not change."""
    return v[..., :, None, :] * v.conj()[..., None, :, :]


def eigh(xp, a):
    w, v = xp.linalg.eigh(a)
    return joined(xp, w, outer_products(v))


def eig(xp, a):
    w, v = xp.linalg.eig(a)
    order = xp.argsort(w.real)
    return joined(xp, w[order], (v * xp.sign(v.real[:1]))[:, order]) + 0j


def full_svd(xp, a):
    u, s, vh = xp.linalg.svd(a)
    return joined(xp, s, u[:, :1] @ vh[:1], u[:, 2:] @ u[:, 2:].conj().mT)


def thin_svd(xp, a):
    u, s, vh = xp.linalg.svd(a, full_matrices=False)
    return (u * s[..., None, :] ** 2) @ vh


def complete_qr(xp, a):
    q, r = xp.linalg.qr(a, mode="complete")
    return joined(xp, r, q[:, :1], q[:, 1:] @ q[:, 1:].conj().mT)


same("solve-stacks", lambda xp, a, b: xp.linalg.solve(a, b), regular(real(2, 2, 2)), real(2))
same(
    "solve-complex", lambda xp, a, b: xp.linalg.solve(a, b), regular(complex_(2, 2)), real(2, 2, 1)
)
row(
    "solve_triangular",
    lambda a, b: xg.linalg.solve_triangular(a, b, upper=False),
    lambda a, b: np.linalg.solve(np.tril(a), b),
    regular(real(2, 2)),
    real(2, 2),
)
same("inv", lambda xp, a: xp.linalg.inv(a), regular(complex_(2, 2)))
same("det", lambda xp, a: xp.linalg.det(a), complex_(2, 2))
same("slogdet", lambda xp, a: joined(xp, *xp.linalg.slogdet(a)), regular(complex_(2, 2)))
same("cholesky", lambda xp, a: xp.linalg.cholesky(a), regular(complex_(2, 2)))
same("qr-wide", lambda xp, a: joined(xp, *xp.linalg.qr(a)), regular(complex_(2, 3)))
same("qr-complete", complete_qr, regular(real(3, 1)))
same("eigh", eigh, regular(complex_(2, 2)))
same("eig", eig, regular(complex_(2, 2)))
same("svd-full", full_svd, regular(real(3, 2)))
same("svd-thin", thin_svd, regular(complex_(2, 3)))
same("svdvals", lambda xp, a: xp.linalg.svdvals(a), regular(real(2, 2)))
same("pinv", lambda xp, a: xp.linalg.pinv(a), regular(complex_(3, 2)))
same("lstsq", lambda xp, a, b: xp.linalg.lstsq(a, b)[0], regular(real(2, 1)), real(2))
same("vector_norm", lambda xp, a: xp.linalg.vector_norm(a, axis=0), real(2, 2))
same("p_norm", lambda xp, a: xp.linalg.vector_norm(a, axis=0, ord=3), real(2, 2))

same("fft", lambda xp, x: xp.fft.fft(x, n=3, axis=0), complex_(2, 1))
same("ifft", lambda xp, x: xp.fft.ifft(x, norm="ortho"), real(3))
same("rfft", lambda xp, x: xp.fft.rfft(x), real(4))
same("irfft", lambda xp, x: xp.fft.irfft(x, n=5, norm="forward"), complex_(3))
