"""Compare a function on tensors with the same one on arrays: values, and slopes in both modes."""

import numpy as np

import xpgrad as xg
from support.derivatives import along, inner, noise_like


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def complex_normal(*shape, seed=0):
    return normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 100)


def definite(n, make=normal):
    """Positive definite in either triangle, though the two differ."""
    return 0.3 * make(n, n) + np.diag(2.0 + np.arange(n))


def parts(result):
    return [x for x in result if x is not None] if isinstance(result, tuple) else [result]


def assert_same_results(found, expected, tolerance=1e-10):
    assert getattr(found, "_fields", None) == getattr(expected, "_fields", None)
    for ours, theirs in zip(parts(found), parts(expected), strict=True):
        ours = ours.numpy() if isinstance(ours, xg.Tensor) else np.asarray(ours)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)


def check_slopes(function, reference, *arrays, tolerance=1e-6):
    """In a random direction, against central differences of the reference."""
    rng = np.random.default_rng(1)
    weights = [noise_like(y, rng) for y in parts(reference(*arrays))]
    directions = [noise_like(x, rng) for x in arrays]

    def loss(result):
        pairs = zip(weights, parts(result), strict=True)
        return sum(inner(w, y) for w, y in pairs if np.dtype(getattr(y, "dtype", int)).kind in "fc")

    expected = along(lambda *x: loss(reference(*x)), arrays, directions)
    gradients = xg.grad(lambda *x: loss(function(*x)), range(len(arrays)))(*arrays)
    _, forward = xg.jvp(lambda *x: loss(function(*x)), arrays, directions)
    reverse = sum(map(inner, gradients, directions))
    np.testing.assert_allclose([reverse, forward], [expected] * 2, tolerance, tolerance)


def _outer_products(u, v):
    return u[..., :, None, :] * v[..., None, :, :]


def _of_eigh(result):
    w, v = result
    return w, _outer_products(v, v)


def _of_svd(result):
    if not isinstance(result, tuple):
        return result
    u, s, vh = result
    return s, _outer_products(u, u), _outer_products(u, vh.mT)


def _of_eig(result):
    w, *vectors = parts(result)
    order = np.argsort(w.real + w.imag / 7)
    vectors = [np.take_along_axis(v, order[..., None, :], -1) for v in vectors]
    return np.take_along_axis(w, order, -1), *(_outer_products(v, v) for v in vectors)


# A routine's results without LAPACK's choice of signs and order, which a tiny step can change.
INVARIANTS = {
    "eigh": _of_eigh, "eigh_tridiagonal": _of_eigh, "svd": _of_svd, "eig": _of_eig,
    "eigvals": _of_eig,
}  # fmt: skip


def check(function, reference, *arrays, routine=None):
    """The values must be the reference's, signs included. `routine` names one of `INVARIANTS`."""
    assert_same_results(function(*map(xg.asarray, arrays)), reference(*arrays))
    invariant = INVARIANTS.get(routine, lambda result: result)
    check_slopes(lambda *x: invariant(function(*x)), lambda *x: invariant(reference(*x)), *arrays)
