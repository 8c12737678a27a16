"""Each substitute for a SciPy routine, against that routine."""

import importlib
import inspect
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
from scipy import fft, fftpack, linalg, ndimage, signal, sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import distance
from support.matrix_checks import assert_same_results, check, complex_normal, definite, normal

import xpgrad as xg
from xpgrad.dropin.scipy import sparse_product, substitute_for
from xpgrad.dropin.scipy.registry import SUBSTITUTES, scipy_version

CASES = []


def case(function, *arrays, call=lambda f, *x, **options: f(*x, **options), **options):
    def through(f):
        return lambda *x: call(f, *x, **options)

    ours, name = substitute_for(function), function.__name__
    CASES.append(pytest.param(name, through(ours), through(function), arrays, id=name))


A, Z, P, H = normal(3, 3), complex_normal(3, 3), definite(3), definite(3, complex_normal)
V, B, TALL = normal(3), normal(3, 2), normal(5, 3)
SIGNAL, IMAGE, KERNEL = normal(9), normal(5, 6), normal(2, 3)

for structure in (None, "pos", "her", "sym", "tridiagonal", "diagonal", "upper triangular"):
    case(linalg.solve, H, V, assume_a=structure)
case(linalg.solve, P, B, assume_a="pos", lower=True)
case(linalg.solve, A, B, transposed=True)
if scipy_version() >= (1, 16):
    case(linalg.solve, normal(2, 3, 3), V)
case(linalg.solve_triangular, H, B, lower=True, trans="C")
case(linalg.solve_triangular, A, V, unit_diagonal=True, trans=1)
case(linalg.cholesky, H)
case(linalg.cho_factor, P, lower=True)
for lower in (True, False):
    case(linalg.cho_solve, H, V, call=lambda f, a, b, lower=lower: f((a, lower), b))
    case(
        linalg.solveh_banded,
        complex_normal(3, 5) + 9 * np.eye(3)[[0 if lower else 2]].T,
        normal(5),
        lower=lower,
    )
for trans in range(3):
    case(linalg.lu_solve, H, B, call=lambda f, a, b, t=trans: f((a, np.array([2, 2, 2])), b, t))
case(linalg.lu_factor, Z)
case(linalg.lu, TALL)
case(linalg.lu, normal(2, 2, 4), permute_l=True)
case(linalg.lu, A, p_indices=True)
case(linalg.inv, A)
if scipy_version() >= (1, 17):
    case(linalg.inv, P, assume_a="pos")
case(linalg.det, Z)
case(linalg.norm, A, ord=2)
case(linalg.lstsq, TALL, normal(5), call=lambda f, a, b: f(a, b)[:2])
case(linalg.pinv, TALL, atol=1.5)
case(linalg.pinvh, H, lower=False)
case(linalg.qr, normal(4, 3))
case(linalg.qr, TALL, mode="economic", pivoting=True)
case(linalg.qr, TALL, mode="r")
case(linalg.svd, TALL, full_matrices=False)
case(linalg.svd, A, lapack_driver="gesvd")
case(linalg.svdvals, Z)
case(linalg.polar, TALL, side="left")
case(linalg.eigh, definite(4), lower=False)
case(linalg.eigh, A, P, subset_by_index=(0, 1))
case(linalg.eigvalsh, Z, H, subset_by_value=(0, np.inf))
case(linalg.eigh_tridiagonal, normal(4), V, select="i", select_range=(1, 2))
case(linalg.eigvalsh_tridiagonal, normal(4), V)
case(linalg.eig, A)
case(linalg.eig, P, P.T + A / 9, call=lambda f, a, b: f(a + np.diag([0, 3, 9]), b)[0])
case(linalg.eigvals, Z, H)
case(linalg.eigvals, Z, call=lambda f, a: f(a, None, False, False))
case(linalg.solve_banded, complex_normal(4, 6), normal(6, 2), call=lambda f, *x: f((1, 2), *x))
case(linalg.solve_toeplitz, normal(3), B, call=lambda f, c, b: f((c, 2 * c), b))
case(linalg.block_diag, B, V, A)
case(linalg.toeplitz, complex_normal(3))
case(linalg.hankel, V)
case(linalg.circulant, V)
for function in (linalg.expm, linalg.logm, linalg.sqrtm):
    case(function, H)
    case(function, 2 * np.eye(3))
case(linalg.expm, normal(2, 2, 2))
case(linalg.solve_sylvester, H, definite(2), B)
case(linalg.solve_continuous_lyapunov, H, Z)
case(linalg.solve_discrete_lyapunov, Z / 4, H)
for function in (linalg.solve_continuous_are, linalg.solve_discrete_are):
    case(function, A / 2, B, P, definite(2), call=lambda f, a, b, q, r: f(a, b, q + q.T, r + r.T))

case(fft.fft, IMAGE, n=4, axis=0, norm="ortho", workers=1)
case(fft.irfft2, Z, s=(4, 5))
case(fft.hfftn, Z, norm="forward")
case(fft.ihfft2, IMAGE)
case(fft.fftshift, IMAGE, axes=0)
for kind in (1, 2, 3, 4):
    case(fft.dct, V, type=kind, norm="ortho")
    case(fft.idct, B, type=kind, axis=0, n=4)
    case(fft.dst, V, type=kind, norm="forward", orthogonalize=True)
    case(fft.idstn, Z, type=kind, norm="ortho")
case(fftpack.idct, V)
case(fftpack.ifft2, Z)

for metric in (
    "euclidean", "sqeuclidean", "cityblock", "cheb", "canberra", "braycurtis", "cosine",
    "correlation",
):  # fmt: skip
    case(distance.cdist, TALL, A, metric=metric, w=[1.0, 2.0, 0.5])
for metric in ("euclidean", "seuclidean", "mahalanobis"):
    case(distance.pdist, TALL, metric=metric)
case(distance.pdist, TALL, metric="minkowski", p=3)
case(distance.cdist, TALL, call=lambda f, x: f(x, x))
case(distance.squareform, normal(6))
case(distance.squareform, A, checks=False)

for mode in ("full", "same", "valid"):
    case(signal.convolve, normal(4), SIGNAL, mode=mode)
    case(signal.correlate, IMAGE, complex_normal(2, 3), mode=mode)
    case(signal.correlate, normal(4), normal(8), mode=mode, method="direct")
    case(signal.fftconvolve, IMAGE, normal(1, 4), mode=mode, axes=1)
    case(signal.convolve2d, IMAGE, KERNEL, mode=mode, boundary="symm")
    case(signal.correlate2d, IMAGE, KERNEL, mode=mode, fillvalue=2)
case(signal.correlate2d, KERNEL, IMAGE, mode="valid")
case(signal.convolve2d, B, normal(4, 5), mode="same", boundary="wrap")
case(signal.convolve, normal(300), complex_normal(280))
case(signal.lfilter, V, np.array([2.0, 0.5j]), IMAGE, axis=0)
case(signal.lfilter, V, normal(1), SIGNAL)
case(signal.lfilter, normal(2), V + 2, IMAGE, normal(5, 2), call=lambda f, *x: f(*x[:3], zi=x[3]))
case(
    signal.sosfilt,
    SIGNAL,
    normal(2, 2),
    call=lambda f, x, z: f(signal.butter(4, 0.3, output="sos"), x, zi=z),
)

for mode in ("reflect", "mirror", "nearest", "wrap", "constant"):
    case(ndimage.convolve, IMAGE, KERNEL, mode=mode, cval=1.5, origin=(0, 1))
    case(ndimage.gaussian_filter1d, V, sigma=1.1, mode=mode)
case(ndimage.correlate, normal(3, 2, 4), complex_normal(2, 3), axes=(0, 2), origin=-1)
case(ndimage.convolve1d, IMAGE, normal(4), axis=0)
case(ndimage.gaussian_filter, IMAGE, np.array([0.7, 0.5]), order=(3, 1), mode=("wrap", "mirror"))
case(ndimage.gaussian_filter, IMAGE, np.array(0.5), call=lambda f, x, s: f(x, s[()]))
case(ndimage.gaussian_laplace, IMAGE, sigma=0.5)
case(ndimage.uniform_filter, IMAGE, size=(2, 3))
for function in (ndimage.laplace, ndimage.sobel, ndimage.prewitt):
    case(function, IMAGE, mode="constant", cval=1.0)
for order, mode in ((1, "nearest"), (1, "constant"), (3, "constant"), (3, "mirror")):
    case(ndimage.map_coordinates, IMAGE, 2 + 2 * normal(2, 3, 4), order=order, mode=mode, cval=2)

MATRIX = sparse.csr_array(np.triu(P))
case(spsolve, complex_normal(3, 2), call=lambda f, b: f(MATRIX, b))
case(spsolve, normal(3, 1), call=lambda f, b: f(MATRIX * 1j, b))


@pytest.mark.parametrize(("name", "ours", "scipys", "arrays"), CASES)
def test_values_and_slopes(name, ours, scipys, arrays):
    check(ours, scipys, *arrays, routine=name)


def test_signatures_are_scipys():
    for name, by_module in SUBSTITUTES.items():
        for module, ours in by_module.items():
            if module.count(".") == 1 and module[6].isupper():  # a compiled class
                continue
            if "._" in module:  # private routines often have no signature to read
                continue
            theirs = getattr(pkgutil.resolve_name(module), name)
            assert substitute_for(theirs) is not None, name
            parameters = inspect.signature(ours).parameters.values()
            named = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
            first = sum(x.kind is x.POSITIONAL_ONLY for x in parameters)
            assert named == list(inspect.signature(theirs).parameters)[first:][: len(named)], name


def test_a_private_name_that_is_gone_leaves_a_routine_without_a_rule(monkeypatch):
    importlib.import_module("scipy.stats")
    monkeypatch.delitem(sys.modules, "scipy.stats._multivariate")
    likelihood = xg.lift(lambda a: SUBSTITUTES["_PSD"]["scipy.stats._multivariate"](a).log_pdet)
    with pytest.raises(xg.GradientError, match=r"no rule .* SciPy 1\..*_PSD is missing"):
        xg.grad(likelihood)(P)


def test_an_argument_that_scipy_has_gained_has_no_rule(monkeypatch):
    def det(a, *, novel=False):
        return np.linalg.det(a)

    monkeypatch.setattr(linalg, "det", det)
    with pytest.raises(xg.GradientError, match=r"linalg\.det was given arguments"):
        xg.grad(lambda a: substitute_for(det)(a, novel=True))(A)
    assert substitute_for(det)(xg.asarray(A), novel=True) == det(A)
    with pytest.raises(TypeError, match="misspelt"):
        substitute_for(det)(xg.asarray(A), misspelt=True)


def test_namesakes_are_left_alone():
    assert substitute_for(sparse.linalg.inv) is None
    assert substitute_for(np.linalg.solve) is None


def test_scipy_is_not_imported():
    code = "import sys, xpgrad.dropin.scipy; sys.exit('scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: substitute_for(linalg.expm)(a),
        lambda a: substitute_for(linalg.sqrtm)(a),
        lambda a: substitute_for(linalg.solve_banded)((1, 1), a[::-1], a[0]),
        lambda a: substitute_for(linalg.lu_solve)(substitute_for(linalg.lu_factor)(a), V),
        lambda a: substitute_for(linalg.eigh)(a)[1] ** 2,  # LAPACK chooses the signs
        lambda a: substitute_for(signal.lfilter)(a[1], a[0], a[2]),
        lambda a: substitute_for(spsolve)(MATRIX, sparse_product(a, MATRIX)),
    ],
)
def test_second_order_and_vmap(function):
    gradient = xg.grad(lambda a: xg.sin(function(a)).sum())
    check(gradient, gradient, P)
    both = np.stack([P, P.T])
    np.testing.assert_allclose(xg.vmap(gradient)(both), [gradient(a) for a in both], atol=1e-10)


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array, sparse.dia_array])
def test_sparse_products(kind):
    matrix = kind(np.triu(TALL))
    check(lambda x: sparse_product(matrix, x), lambda x: matrix @ x, complex_normal(3, 2))
    check(lambda x: sparse_product(x, matrix), lambda x: x @ matrix, normal(5))


def test_a_sparse_matrix_may_change_before_backward():
    matrix, x = MATRIX.copy(), xg.tensor(V, requires_grad=True)
    total = sparse_product(matrix, x).sum()
    matrix.data[:] = 0
    total.backward()
    np.testing.assert_allclose(x.grad.numpy(), MATRIX.sum(0))


def test_an_unsupported_option_raises_unless_all_is_constant():
    hamming = substitute_for(distance.pdist)
    with pytest.raises(xg.GradientError, match=r"pdist cannot be differentiated with .*hamming"):
        xg.grad(lambda x: hamming(x, "hamming").sum())(A)
    assert_same_results(hamming(xg.asarray(A), "hamming"), distance.pdist(A, "hamming"))


def test_eigenvectors_that_are_not_taken_may_be_repeated():
    def ground_state(eigh, a):
        w, v = eigh(a)
        return w[0] * (V @ v[:, 0]) ** 2

    ours, a = substitute_for(linalg.eigh), np.diag([-1.0, 1, 1])
    check(lambda a: ground_state(ours, a), lambda a: ground_state(linalg.eigh, a), a)


def test_errors_are_scipys():
    with pytest.raises(linalg.LinAlgError):
        substitute_for(linalg.solve)(xg.asarray(-P), V, assume_a="pos")
    with pytest.raises(ValueError, match="infs or NaNs"):
        substitute_for(linalg.cholesky)(xg.asarray(P) * np.nan)
    with pytest.raises(xg.GradientError, match="zero or negative"):
        xg.grad(lambda a: substitute_for(linalg.logm)(a).real.sum())(-np.eye(2))
