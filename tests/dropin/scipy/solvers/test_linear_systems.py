"""Iterative linear algebra, against dense linear algebra."""

import numpy as np
import pytest
from scipy import linalg, sparse
from scipy.sparse import linalg as iterative
from support.solver_checks import check

import xpgrad as xg

each = pytest.mark.parametrize
N = 6
RAMP = np.arange(N) / N
SPRINGS = sparse.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(N, N)).tocsr()
TWIST = sparse.eye_array(N, k=2).tocsr()


def matrix(p, twist=0.0):
    return SPRINGS + sparse.diags_array(p[0] * RAMP**2) + twist * p[0] * TWIST


def as_operator(a):
    return iterative.LinearOperator(a.shape, lambda x: a @ x, lambda x: a.T @ x, dtype=float)


FORMS = {"sparse": lambda a: a, "dense": lambda a: a.toarray(), "operator": as_operator}


@each("form", FORMS)
@each("name", ["cg", "minres", "gmres", "bicgstab"])
def test_square_systems(name, form):
    twist = 0.0 if name in ("cg", "minres") else 0.5
    solver = getattr(iterative, name)
    check(
        lambda p: solver(FORMS[form](matrix(p, twist)), p[1] + RAMP, rtol=1e-10)[0],
        [0.7, 0.4],
        lambda p: linalg.solve(matrix(p, twist).toarray(), p[1] + RAMP),
    )


@each("name", ["bicg", "cg", "cgs", "gcrotmk", "gmres", "lgmres", "qmr", "tfqmr", "lsqr", "lsmr"])
def test_a_load_of_zero(name):
    found = xg.jacobian(xg.lift(lambda b: getattr(iterative, name)(SPRINGS, b)[0]))(np.zeros(N))
    np.testing.assert_allclose(found, linalg.inv(SPRINGS.toarray()), rtol=1e-6)


def test_a_complex_system():
    def solved(solve):
        return lambda p: abs(solve(matrix(p).toarray() + 1j * p[1] * TWIST.toarray(), RAMP + 1j))

    check(
        solved(lambda a, b: iterative.gmres(a, b, rtol=1e-12)[0]), [0.7, 0.4], solved(linalg.solve)
    )


def test_an_operator_that_changes_after_its_solve():
    def solved(p):
        x = RAMP
        for k in p:
            a = iterative.LinearOperator((N, N), lambda v: k * v + np.roll(v, 1), dtype=float)  # noqa: B023
            x = iterative.gmres(a, x, rtol=1e-13)[0]
        return x

    check(solved, [2.0, 3.0])


@each("shape", [(N, 4), (4, N)])
@each("damp", [0.0, 0.3])
def test_least_squares(shape, damp):
    def parts(p):
        return matrix(p, 0.5)[: shape[0], : shape[1]], p[1] + RAMP[: shape[0]]

    def exact(p):
        a, b = parts(p)
        stacked = np.vstack([a.toarray(), damp * np.eye(shape[1])])
        return linalg.lstsq(stacked, np.r_[b, np.zeros(shape[1])])[0]

    check(lambda p: iterative.lsqr(*parts(p), damp, 1e-12, 1e-12)[0], [0.7, 0.4], exact)


@each("form", FORMS)
def test_eigsh(form):
    def summary(values, vectors):
        return np.r_[values, (vectors**2).T @ RAMP]

    mass = lambda p: sparse.diags_array(1 + p[1] * RAMP)  # noqa: E731
    check(
        lambda p: summary(*iterative.eigsh(FORMS[form](matrix(p)), 2, mass(p), which="SA")),
        [0.7, 0.4],
        lambda p: summary(
            *linalg.eigh(matrix(p).toarray(), mass(p).toarray(), subset_by_index=(0, 1))
        ),
    )


def test_a_repeated_eigenvalue_needs_all_its_copies():
    def lowest(k):
        a = lambda p: sparse.diags_array(np.r_[1 + p, 1, 2:12])  # noqa: E731
        return lambda p: iterative.eigsh(a(p), k, which="SA", ncv=12)[0].sum()

    assert xg.grad(lowest(2))(0.0) == pytest.approx(1)
    with pytest.raises(xg.GradientError, match="Increase k"):
        xg.grad(lowest(1))(0.0)


def test_svds():
    def summary(u, s, vh):
        return np.r_[np.sort(s), ((u * s) @ vh).ravel()]

    def exact(p):
        u, s, vh = linalg.svd(matrix(p, 0.5)[:, :5].toarray())
        return summary(u[:, :2], s[:2], vh[:2])

    check(lambda p: summary(*iterative.svds(matrix(p, 0.5)[:, :5], 2)), [0.7], exact)


@each("form", ["sparse", "dense"])
def test_expm_multiply(form):
    check(
        lambda p: iterative.expm_multiply(FORMS[form](-matrix(p, 0.5)), RAMP, 0, p[1], 2, True),
        [0.7, 0.4],
        lambda p: [RAMP, linalg.expm(-p[1] * matrix(p, 0.5).toarray()) @ RAMP],
    )


def test_a_solve_that_did_not_converge_raises():
    with pytest.raises(xg.GradientError, match="did not converge"):
        xg.grad(lambda b: iterative.cg(SPRINGS, b, maxiter=1)[0].sum())(RAMP)
