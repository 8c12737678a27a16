"""Matrices with repeated or zero values: the right derivative, or else an error."""

import numpy as np
import pytest
import torch
from support.derivatives import inner
from support.matrix_checks import check, check_slopes, complex_normal, definite, normal

import xpgrad as xg
from xpgrad import linalg as la

MODES = pytest.mark.parametrize("mode", ["reverse", "forward"])


def slope(mode, function, x):
    if mode == "reverse":
        return xg.grad(function)(x)
    return xg.jvp(function, (x,), (normal(*x.shape, seed=5),))[1]


def with_eigenvalues(*values):
    q = np.linalg.qr(normal(len(values), len(values))).Q
    return q * values @ q.T


def of_rank(rank, m, n, make=normal):
    return make(m, rank) @ make(rank, n, seed=1)


def both(function):
    """A function of a namespace, for tensors and as its own reference."""
    return lambda *x: function(xg, *x), lambda *x: function(np, *x)


def matrix_function(xp, a, f):
    w, v = xp.linalg.eigh(a)
    return v * f(w) @ v.T


@pytest.mark.parametrize("make", [normal, complex_normal])
@pytest.mark.parametrize("rank", [0, 1, 2, 3])
def test_det_has_three_derivatives_at_any_rank(rank, make):
    def expanded(a):
        return (a[0] * la.cross(a[1], a[2])).sum()

    def nested(f):
        return lambda a: xg.grad(lambda a: inner(make(3, 3, seed=3), f(a)))(a)

    ours, exact = la.det, expanded
    for _ in range(3):
        ours, exact = nested(ours), nested(exact)
        for a in (of_rank(rank, 3, 3, make), np.diag(make(3) * (np.arange(3) < rank))):
            np.testing.assert_allclose(ours(a), exact(a), atol=1e-6)


@MODES
def test_slogdet_of_a_singular_matrix(mode):
    stack = np.stack([np.ones((2, 2)), definite(2)])
    with pytest.raises(xg.GradientError, match="singular"):
        slope(mode, lambda a: la.slogdet(a).logabsdet.sum(), stack)
    assert np.isfinite(slope(mode, lambda a: la.slogdet(a).logabsdet[1], stack)).all()


@pytest.mark.parametrize("a", [np.eye(4), with_eigenvalues(1, 1, 2, 2), np.zeros((4, 4))])
def test_smooth_functions_of_repeated_values(a):
    check_slopes(*both(lambda xp, a: xp.exp(xp.linalg.eigh(a)[0]).sum()), a)
    check_slopes(*both(lambda xp, a: (xp.linalg.svd(a[:3])[1] ** 2).sum()), a)
    check_slopes(*both(lambda xp, a: xp.exp(xp.linalg.eigvals(a)).sum().real), a)


def test_unused_vectors_may_be_repeated():
    def leading(xp, a):
        w, v = xp.linalg.eigh(a)
        return w[-1] / w.sum() * v[:, -1] ** 2

    def truncated(xp, a):
        u, s, vh = xp.linalg.svd(a)
        return u[:, :2] * s[:2] @ vh[:2]

    check_slopes(*both(leading), with_eigenvalues(0, 0, 0, 2))
    check_slopes(*both(truncated), of_rank(2, 4, 6, complex_normal))


def test_subspaces_of_repeated_values():
    def projector(xp, a):
        v = xp.linalg.eigh(a)[1][:, :2]
        return v[0] @ v[1]

    def rotation(xp, a):
        u, _, vh = xp.linalg.svd(a)
        return (u @ vh)[0, 1]

    for function, a in ((projector, with_eigenvalues(1, 1, 2, 2)), (rotation, np.eye(3))):
        ours, reference = both(function)
        step = 1e-6 * normal(*a.shape)
        expected = (reference(a + step) - reference(a - step)) / 2
        np.testing.assert_allclose(inner(xg.grad(ours)(a), step), expected, rtol=1e-6)


def test_null_vectors_and_null_spaces():
    def null_space(xp, left, right):
        basis = xp.linalg.svd(left @ right)[2][2:]
        return basis.T @ basis

    check_slopes(*both(lambda xp, a: xp.linalg.svd(a)[2][-1] ** 2), of_rank(2, 6, 3))
    ours, reference = both(null_space)
    left, right = normal(3, 2), normal(2, 5)
    step = 1e-6 * normal(2, 5, seed=2)
    expected = (reference(left, right + step) - reference(left, right - step))[0, 1] / 2
    gradient = xg.grad(lambda right: ours(left, right)[0, 1])(right)
    np.testing.assert_allclose(inner(gradient, step), expected, rtol=1e-6)


def test_parameters_that_keep_eigenvalues_equal():
    """A ring has its levels in pairs, whatever the strength of its bonds."""
    ring = np.roll(np.eye(6), 1, 0) + np.roll(np.eye(6), -1, 0)
    thermal = both(lambda xp, p: matrix_function(xp, p[0] * ring + p[1] * np.eye(6), xp.exp))
    check_slopes(*thermal, np.array([0.7, 0.2]))
    rows = xg.jacobian(thermal[0], mode="reverse")(np.array([0.7, 0.2]))
    np.testing.assert_allclose(rows[..., 1], thermal[1](np.array([0.7, 0.2])), atol=1e-12)


def test_looking_for_such_parameters_calls_no_hook():
    scale, seen = xg.tensor(2.0, requires_grad=True), []
    a = scale * np.eye(3)
    a.register_hook(seen.append)
    scale.register_hook(seen.append)
    (
        matrix_function(xg, a, xg.exp) + matrix_function(xg, scale * np.eye(3), xg.exp)
    ).sum().backward()
    assert [x.shape for x in seen] == [(3, 3), ()]
    assert seen[1].item() == pytest.approx(6 * np.exp(2))


def rebuilt(xp, a, f=lambda s: s):
    u, s, vh = xp.linalg.svd(a, full_matrices=False)
    return (u * f(s) @ vh * normal(*a.shape)).sum().real


def sliced_log(xp, a):
    """Both cotangents are zero here, as log(1) = 0 and the vectors are the axes."""
    w, v = xp.linalg.eigh(a)
    return (v[0, :2] * v[1, :2] * xp.log(w[:2])).sum()


def by_eig(xp, a):
    w, v = xp.linalg.eig(a)
    return (v * xp.log(w) @ xp.linalg.inv(v))[0, 1].real


def hermitian_exp(xp, a):
    w, v = xp.linalg.eigh(a)
    return (v * xp.exp(w)[..., None, :] @ v.conj().mT * complex_normal(3, 3)).sum().real


@pytest.mark.parametrize(
    ("function", "a"),
    [
        (lambda xp, a: matrix_function(xp, a, xp.sqrt)[0, 1], with_eigenvalues(1, 1, 2)),
        (lambda xp, a: matrix_function(xp, a, xp.log)[0, 1], np.eye(3)),
        (lambda xp, a: matrix_function(xp, a, xp.sin)[0, 1], with_eigenvalues(0, 0, 2)),
        (sliced_log, np.diag([1.0, 1, 3])),
        (by_eig, np.diag([1.0, 1, 3])),
        (hermitian_exp, np.stack([np.eye(3) + 0j, complex_normal(3, 3)])),
        (rebuilt, np.eye(3)),
        (rebuilt, np.zeros((2, 2))),
        (rebuilt, of_rank(2, 4, 3)),
        (rebuilt, of_rank(2, 3, 4, complex_normal)),
        (lambda xp, a: rebuilt(xp, a, xp.sin), of_rank(1, 3, 3)),
    ],
)
def test_a_matrix_function_at_repeated_values(function, a):
    ours, reference = both(function)
    step = 1e-5 * (complex_normal if a.dtype.kind == "c" else normal)(*a.shape, seed=4)
    expected = (reference(a + step) - reference(a - step)) / 2
    for gradient in (xg.grad(ours)(a), xg.vmap(xg.grad(ours))(np.stack([a, a + step]))[0]):
        np.testing.assert_allclose(inner(gradient, step), expected, rtol=1e-5)
    with pytest.raises(xg.GradientError, match="repeated"):  # a tangent cannot know what follows
        xg.jvp(ours, (a,), (step,))
    with pytest.raises(xg.GradientError, match="repeated"):
        xg.grad(lambda a: inner(xg.grad(ours)(a), step))(a)


@MODES
@pytest.mark.parametrize(
    ("function", "a"),
    [
        (lambda a: matrix_function(xg, a, xg.sqrt)[0, 1], np.diag([0.0, 0, 2])),
        (lambda a: matrix_function(xg, a, lambda w: (w - 1) * [1, 2, 3])[0, 1], np.eye(3)),
        (lambda a: la.eigh(a)[1][1, 0], with_eigenvalues(1, 1, 2)),
        (lambda a: la.eig(a)[1][0].real.sum(), np.eye(3)),
        (lambda a: la.eigvals(a).real.max(), np.eye(3, k=1)),
        (lambda a: la.eigvals(a).real.max(), np.array([[1.0, 1.0], [0.0, 1.0]])),
        (lambda p: np.roots(p).real.max(), np.poly([1.1, 1.1, 0.3])),
        (lambda a: la.qr(a)[0].sum(), of_rank(2, 4, 3)),
        (lambda a: sliced_log(xg, a) + sliced_log(xg, 2 * a - 1 * np.eye(3)), np.eye(3)),
    ],
)
def test_what_cannot_be_known_raises(function, a, mode):
    with pytest.raises(xg.GradientError, match=r"repeated|dependent"):
        slope(mode, function, a)


@pytest.mark.parametrize("values", [la.eigvalsh, la.eigvals])
def test_reverse_over_forward_at_repeated_eigenvalues(values):
    def squares(t):
        return (values(t * np.array([[0.0, 1], [1, 0]])) ** 2).sum().real

    assert xg.grad(lambda t: xg.jvp(squares, (t,), (1.0,))[1])(0.0) == pytest.approx(4)


def test_a_hessian_at_repeated_eigenvalues():
    a, gradient = with_eigenvalues(1, 1, 2), xg.grad(lambda a: (la.eigvalsh(a + a.T) ** 3).sum())
    exact = xg.hessian(lambda a: np.trace(np.linalg.matrix_power(a + a.T, 3)))(a)
    np.testing.assert_allclose(xg.jacobian(gradient, mode="reverse")(a), exact, atol=1e-9)
    with pytest.raises(xg.GradientError, match="repeated"):
        xg.jacobian(gradient, mode="forward")(a)


@pytest.mark.parametrize(
    ("function", "a"),
    [
        (lambda a: la.eigh(a)[1].real.sum(), complex_normal(3, 3)),
        (lambda a: la.svd(a)[0].real.sum(), complex_normal(3, 3)),
        (lambda a: la.svd(a)[0].sum(), normal(4, 2)),
        (lambda a: la.qr(a, mode="complete")[0].sum(), normal(4, 2)),
    ],
)
def test_a_loss_that_depends_on_a_free_choice_raises(function, a):
    with pytest.raises(xg.GradientError, match="makes freely"):
        xg.grad(function)(a)


@pytest.mark.parametrize("make", [normal, complex_normal])
@pytest.mark.parametrize("shape", [(5, 3), (3, 5)])
def test_pinv_and_lstsq_at_a_lower_rank(shape, make):
    left, right, b = make(shape[0], 2), make(2, shape[1]), make(shape[0])
    check(*both(lambda xp, x, y: xp.linalg.pinv(x @ y, rtol=1e-14)), left, right)
    solution = lambda x, y, b: np.linalg.lstsq(x @ y, b)[0]  # noqa: E731
    check(solution, solution, left, right, b)


def test_pinv_keeps_its_digits_when_ill_conditioned():
    a, b = with_eigenvalues(1, 1e-3, 1e-9), normal(3)
    ours, exact = (
        xg.grad(lambda a, f=f: (a[0] + 1e-9 * b) @ f(a) @ b)(a) for f in (la.pinv, la.inv)
    )
    np.testing.assert_allclose(ours, exact, rtol=1e-4)


def test_lstsq_leaves_a_small_residual_when_ill_conditioned():
    a = np.vander(np.linspace(0, 1, 40), 14)
    b = a @ normal(14)
    assert abs(a @ la.lstsq(a, b)[0].numpy() - b).max() < 1e-12


@pytest.mark.parametrize("order", [2, 1, 3, 0.5, np.inf])
def test_a_norm_has_a_zero_gradient_at_zero(order):
    for zeros in (np.zeros(3), np.zeros(3, complex)):
        assert not xg.grad(lambda x: la.vector_norm(x, ord=order))(zeros).any()


@MODES
def test_a_p_norm_has_no_hessian_at_zero_unless_it_stays_there(mode):
    with pytest.raises(xg.GradientError, match="no second derivative"):
        xg.jacobian(xg.grad(lambda x: la.vector_norm(x, ord=3) ** 2), mode=mode)(np.zeros(2))
    squares = xg.grad(
        lambda x: (la.vector_norm((x[:, None] - x)[..., None], axis=2, ord=3) ** 2).sum()
    )
    np.testing.assert_allclose(xg.jacobian(squares, mode=mode)(normal(2)), [[4, -4], [-4, 4]])


def test_roots_of_any_size_and_simple_ones_beside_a_double():
    for roots in ([1e3, 2e3, 3e3, 4e3, 5e3, 6e3], [1.1, 1.1, 3.0]):
        p = np.poly(roots)
        exact = -(roots[-1] ** np.arange(len(p))[::-1]) / np.polyval(np.polyder(p), roots[-1])
        np.testing.assert_allclose(xg.grad(lambda p: np.roots(p).real.max())(p), exact, 1e-6)


def test_the_hessian_of_det_in_mixed_units():
    d = np.array([1e8, 1, 1e-8, 2])
    hessian = xg.hessian(lambda d: la.det(d * np.eye(4)))(d)
    np.testing.assert_allclose(hessian, (1 - np.eye(4)) * 2 / np.outer(d, d), 1e-12, 1e-15)


def test_the_curvature_of_a_simple_eigenvalue_beside_repeated_ones():
    lowest = xg.grad(lambda p: la.eigvalsh(np.diag([0.0, 1, 1]) + p)[0])
    assert xg.grad(lowest)(0.0) == pytest.approx(-4)


@pytest.mark.parametrize("upper", [True, False])
def test_a_large_triangular_system_ignores_its_other_half(upper, device):
    a, b = normal(150, 150) / 20 + np.eye(150), normal(150, 2)
    half = np.triu(a) if upper else np.tril(a)
    given = xg.tensor(np.where(half == 0, np.nan, a), device=device)
    x = la.solve_triangular(given, xg.tensor(b, device=device), upper=upper)
    np.testing.assert_allclose(half @ x.numpy(), b, atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_complex_gradients_are_pytorchs(seed):
    a = complex_normal(2, 4, 4, seed=seed)
    for function in (
        lambda la, a: la.solve(a, a.mT),
        lambda la, a: la.det(a),
        lambda la, a: la.slogdet(a)[0],
        lambda la, a: la.cholesky(a @ a.conj().mT),
        lambda la, a: la.qr(a[..., :3])[0],
        lambda la, a: abs(la.eigh(a + a.conj().mT)[1]),
        lambda la, a: abs(la.svd(a[..., :3], full_matrices=False)[0]),
        lambda la, a: la.pinv(a[..., :3]),
    ):
        theirs = torch.tensor(a, requires_grad=True)
        abs(function(torch.linalg, theirs) + 1).sum().backward()
        ours = xg.grad(lambda a, f=function: abs(f(la, a) + 1).sum())(a)
        np.testing.assert_allclose(ours, theirs.grad.resolve_conj(), rtol=1e-8, atol=1e-10)


def test_a_failed_factorization_raises_on_any_device(device):
    with pytest.raises(la.LinAlgError):
        la.cholesky(xg.tensor(-np.eye(2), device=device))
