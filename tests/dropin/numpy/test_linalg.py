"""np.linalg and np.fft on tensors, against the same calls on arrays."""

import numpy as np
import pytest
from numpy import fft
from numpy import linalg as la
from support.matrix_checks import assert_same_results, check, complex_normal, definite, normal

import xpgrad as xg
from xpgrad.dropin.numpy.registry import IMPLEMENTATIONS

A, Z, P, H = normal(3, 3), complex_normal(3, 3), definite(3), definite(3, complex_normal)
V, TALL, STACK = normal(3), normal(5, 3), normal(2, 3, 3)
CASES = []


def case(function, *arrays, **options):
    name = function.__name__
    CASES.append(pytest.param(name, lambda *x: function(*x, **options), arrays, id=name))


for function in (la.inv, la.det, la.slogdet, la.qr, la.svd, la.svdvals, la.pinv, la.eigh, la.eig):
    case(function, STACK)
for function in (la.eigvals, la.eigvalsh, la.cond, la.norm, la.matrix_norm, la.vector_norm):
    case(function, Z)
case(la.solve, STACK, V)
case(la.solve, Z, normal(4, 3, 2))
case(la.solve, normal(2, 1, 3, 3), normal(3, 3, 3))
case(la.cholesky, H, upper=True)
case(la.eigh, normal(5, 5), UPLO="U")
case(la.eigvalsh, Z, UPLO="u")
case(la.eig, P)
case(la.qr, complex_normal(4, 3))
case(la.qr, TALL.T, mode="r")
case(la.svd, TALL.T, full_matrices=False)
case(la.svd, A, hermitian=True)
case(la.svd, Z, compute_uv=False, hermitian=True)
case(la.pinv, complex_normal(3, 5), rcond=0.6)
case(la.pinv, STACK, rtol=np.array([0.5, 0.0]))
case(la.pinv, Z, hermitian=True)
case(la.lstsq, TALL, normal(5))
case(la.lstsq, complex_normal(5, 3), normal(5, 2))
case(la.lstsq, TALL.T, V)
case(la.lstsq, TALL, normal(5), rcond=0.6)
case(la.matrix_power, STACK, n=-3)
case(la.matrix_power, Z, n=6)
case(la.cond, STACK, p=1)
case(la.tensorsolve, normal(2, 6, 3), normal(6), axes=(0, 2))
case(la.tensorinv, normal(4, 2, 2), ind=1)
case(lambda *x: la.multi_dot(x), normal(5), TALL, A, normal(3, 2))
case(la.cross, normal(3, 1), Z, axis=0)
case(la.outer, V, normal(2))
case(la.trace, normal(2, 3, 4), offset=1)
case(la.diagonal, TALL, offset=-3)
case(la.vecdot, Z, V)
case(la.tensordot, STACK, A)
case(la.matmul, A, V)
case(lambda x: la.solve([[x[0], 1.0], [x[1], x[2]]], b=x[:2]), V)
for order in (None, 1, 3, -1.5, np.inf, -np.inf):
    case(la.norm, Z, ord=order, axis=0, keepdims=True)
for order in ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf):
    case(la.norm, normal(3, 2, 4), ord=order, axis=(2, 0), keepdims=order != 1)

for norm, n in ((None, 5), ("ortho", 4), ("forward", 7), ("backward", 1)):
    for function in (fft.fft, fft.ifft, fft.irfft, fft.hfft):
        case(function, Z, n=n, norm=norm)
    for function in (fft.rfft, fft.ihfft):
        case(function, TALL, n=n, axis=0, norm=norm)
for function in (fft.fft2, fft.ifft2, fft.rfft2, fft.irfft2, fft.fftshift, fft.ifftshift):
    case(function, STACK)
for function in (fft.fftn, fft.ifftn, fft.rfftn, fft.irfftn):
    case(function, STACK, s=(4, -1, 3), axes=(2, 1, 0))


@pytest.mark.parametrize(("name", "function", "arrays"), CASES)
def test_values_and_slopes(name, function, arrays):
    check(function, function, *arrays, routine=name)


def test_every_function_that_takes_an_array_is_there():
    functions = [getattr(module, name) for module in (la, fft) for name in module.__all__]
    missing = {f.__name__ for f in functions if f not in IMPLEMENTATIONS}
    assert missing == {"LinAlgError", "fftfreq", "rfftfreq"}


ANY_DTYPE = (
    la.inv, la.det, la.slogdet, la.cholesky, la.qr, la.svd, la.eigh, la.eigvals, la.pinv, la.norm,
    la.matrix_rank, fft.fft2, lambda a: la.lstsq(a, a), lambda a: la.solve(a, np.ones(len(a), "f")),
    lambda a: la.matrix_power(a, 0), lambda a: la.norm(a, 0, axis=1),
)  # fmt: skip


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.complex64])
def test_dtypes(dtype):
    a = np.array([[4, 1], [1, 3]], dtype)
    for function in ANY_DTYPE:
        assert_same_results(function(xg.asarray(a)), function(a), 1e-5)


def test_empty_matrices():
    a = np.zeros((0, 0))
    for function in set(ANY_DTYPE) - {fft.fft2, la.matrix_rank}:  # older NumPy has no rank here
        assert_same_results(function(xg.asarray(a)), function(a))
    assert la.matrix_rank(xg.asarray(a)) == 0
    for function in (la.det, la.inv, la.pinv, la.cholesky, lambda a: la.svd(a)[0], la.eigvalsh):
        assert xg.grad(lambda a, f=function: f(a).sum())(a).shape == (0, 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: la.inv(x[:2]),
        lambda x: la.det(x[0]),
        lambda x: la.solve(0 * x, x),
        lambda x: la.cholesky(-x),
        lambda x: la.lstsq(x, x[:2]),
        lambda x: la.eig(x * np.nan),
        lambda x: la.multi_dot([x, x[0], x]),
    ],
)
def test_linalg_errors(call):
    for a in (P, xg.tensor(P, requires_grad=True)):
        with pytest.raises(la.LinAlgError):
            call(a)


def test_results_are_fresh_and_out_is_filled():
    x, out = xg.tensor(A), xg.zeros((3, 3), complex)
    for result in (la.matrix_power(x, 2), fft.fftn(x, axes=()), fft.fftshift(x, ()), *la.svd(x)):
        result[...] = 0
    assert fft.fft(x, out=out) is out
    np.testing.assert_allclose(out.numpy(), fft.fft(A))
