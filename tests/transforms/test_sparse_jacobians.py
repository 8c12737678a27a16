"""Sparse Jacobians and Hessians, against closed forms and the dense transforms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import xpgrad as xg
from xpgrad.transforms.coloring import Coloring, detect, split_dense_rows

each_mode = pytest.mark.parametrize("mode", ["reverse", "forward"])


def bratu(u):
    out = np.exp(u) - 2 * u
    out[1:] += u[:-1]
    out[:-1] += u[1:]
    return out


def tridiagonal(n):
    return sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(n, n))


@each_mode
@pytest.mark.parametrize("kind", ["sparse", "dense", "list", "detect"])
def test_a_tridiagonal_jacobian(mode, kind):
    u, ones = np.linspace(0, 1, 30), tridiagonal(30)
    given = {"sparse": ones, "dense": ones.toarray(), "list": ones.toarray().tolist()}
    got = xg.jacobian(bratu, mode=mode, sparsity=given.get(kind, kind))(u)
    assert isinstance(got, sparse.csr_array) and got.nnz == 88
    assert_allclose(got.toarray(), ones.toarray() + np.diag(np.exp(u) - 3))


@each_mode
@pytest.mark.parametrize("seed", range(12))
def test_random_patterns_with_dense_rows_and_columns(mode, seed):
    rng = np.random.default_rng(seed)
    m, n = rng.integers(0 if seed < 2 else 1, 2 if seed < 4 else 150, size=2)
    mask = rng.random((m, n)) < 0.02
    mask[: seed % 3], mask[:, : seed % 2] = True, True
    a, x = mask * rng.normal(size=(m, n)), rng.normal(size=n)
    for sparsity in (mask, "detect"):
        got = xg.jacobian(lambda x: a @ np.sin(x), mode=mode, sparsity=sparsity)(x)
        assert_allclose(got.toarray(), a * np.cos(x), atol=1e-14)


def test_an_arrowhead_takes_few_products():
    n = 3000
    a = sparse.lil_array(tridiagonal(n))
    a[0], a[:, 0] = 1, 1
    a, counts = a.tocsr(), []

    def times(vectors):
        counts.append(vectors.shape[0])
        return (vectors @ a.T).toarray()

    found = detect(times, a.shape)
    assert (found != (a != 0)).nnz == 0 and sum(counts) < n / 20
    thin, dense = split_dense_rows(found)
    assert Coloring(thin).vectors.shape[0] + Coloring(dense.T).vectors.shape[0] <= 5


def test_a_detected_pattern_grows_with_the_points():
    def f(x):
        return x * np.roll(x, 1) if x[0] < 2 else x[::-1] ** 2

    detecting = xg.jacobian(f, sparsity="detect")
    for x in (np.zeros(20), np.ones(20), np.full(20, 3.0), np.ones(5)):
        assert_allclose(detecting(x).toarray(), xg.jacobian(f)(x))


def test_a_hessian_with_arguments_and_aux():
    def energy(scale, x):
        return scale * np.sum(np.diff(x, axis=0) ** 4) + x[0, 0] * np.sum(x), "aux"

    x = np.random.default_rng(0).normal(size=(20, 2))
    got, aux = xg.hessian(energy, 1, has_aux=True, sparsity="detect")(2.0, x)
    dense, _ = xg.hessian(energy, 1, has_aux=True)(2.0, x)
    assert aux == "aux"
    assert_allclose(got.toarray(), dense.reshape(40, 40), atol=1e-12)


@each_mode
def test_complex_results_and_float32(mode):
    x = np.linspace(0, 1, 9, dtype=np.float32)
    got = xg.jacobian(lambda x: np.exp(1j * x), mode=mode, sparsity="detect")(x)
    assert got.dtype == np.complex64
    assert_allclose(got.toarray(), np.diag(1j * np.exp(1j * x)), rtol=1e-6)


@each_mode
def test_what_does_not_fit_is_refused(mode):
    def sparse_jacobian(f, sparsity):
        return xg.jacobian(f, mode=mode, sparsity=sparsity)

    with pytest.raises(ValueError, match="leaves out"):
        sparse_jacobian(bratu, np.eye(6))(np.ones(6))
    with pytest.raises(xg.ShapeError, match=r"\(6, 6\)"):
        sparse_jacobian(bratu, np.eye(5))(np.ones(6))
    with pytest.raises(TypeError, match="return one array"):
        sparse_jacobian(lambda x: (x, x), "detect")(np.ones(6))
    with pytest.raises(TypeError, match="by one array"):
        sparse_jacobian(lambda p: p["x"], "detect")({"x": np.ones(6)})
    with pytest.raises(xg.GradientError, match="cannot carry a derivative"):
        xg.grad(lambda x: sparse_jacobian(bratu, "detect")(x).sum())(np.ones(6))
