"""Programs that use SciPy, unchanged under lift: sparse matrices above all."""

import numpy as np
import pytest
from scipy import fft, interpolate, linalg, ndimage, signal, sparse, spatial, stats
from scipy.sparse.linalg import factorized, splu, spsolve
from scipy.spatial.distance import cdist, pdist, squareform
from scipy.spatial.transform import Rotation, Slerp
from support.matrix_checks import check, complex_normal, normal

import xpgrad as xg
from xpgrad.dropin.scipy.registry import scipy_version

N = 6
LAPLACIAN = sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(N, N), format="csr")
POINTS, DATA = normal(N, 2), normal(N)
KNOTS, AT = np.linspace(0.1, 1.5, N), np.array([-0.1, 0.5, 1.3])
START, PROGRAMS = 1 + 0.1 * normal(N), []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def gaussian_process(p):
    kernel = p[0] * np.exp(-cdist(POINTS / p[1:3], POINTS / p[1:3], "sqeuclidean"))
    factor = linalg.cho_factor(kernel + p[3] * np.eye(N))
    return DATA @ linalg.cho_solve(factor, DATA) + 2 * np.log(np.diag(factor[0])).sum()


@program
def markov_chain(p):
    rates = np.array([[-p[0], p[0]], [p[1], -p[1]]])
    return linalg.expm(rates)[0] @ linalg.null_space(rates.T)[:, 0] ** 2


@program
def particles(p):
    return (1 / (squareform(pdist(POINTS * p[:, None])) + np.eye(N))).sum()


@program
def smoothing(p):
    b, a = signal.butter(2, 0.3)
    filtered = signal.filtfilt(b * p[0], a, np.tile(p, 3))
    return fft.dct(ndimage.gaussian_filter1d(filtered, p[1]), norm="ortho")


@program
def implicit_steps(p):
    step, u = factorized((sparse.identity(N) - p[0] * LAPLACIAN / 4).tocsc()), DATA
    for _ in range(3):
        u = step(u + LAPLACIAN.dot(u) * p[1])
    return u


@program
def constant_factors(p):
    factors = splu(sparse.triu(LAPLACIAN).tocsc())
    return factors.solve(p) + factors.solve(p, "T") + p * LAPLACIAN


@program
def assembled(p):
    ends = np.arange(N)[:, None] + [0, 1]
    rows, columns = np.repeat(ends, 2, axis=1).ravel(), np.tile(ends, 2).ravel()
    entries = (p[:, None] * [1, -1, -1, 1]).ravel()
    stiffness = sparse.coo_matrix((entries, (rows, columns)), shape=(N + 1, N + 1)).tocsc()
    free, u = np.arange(1, N + 1), np.zeros(N + 1)
    u[free] = spsolve(stiffness[free, :][:, free], DATA)
    return u @ (stiffness * u)


@program
def boundary_rows(p):
    a = sparse.diags([-p[1:], 3 * p, -1.0], [-1, 0, 1], shape=(N, N)).tolil()
    a[0, :] = 0
    a[0, 0] = p[0]
    a[2, 3] += p[1]
    return spsolve(a.tocsr(), np.stack([DATA, p], axis=1))


@program
def products_and_blocks(p):
    a = sparse.csr_array(LAPLACIAN).T @ sparse.diags_array(p) @ sparse.triu(LAPLACIAN)
    grid = sparse.kron(sparse.eye_array(2), a) - sparse.block_array([[a, None], [a * a, a.T]])
    assert sparse.issparse(grid)
    return grid.diagonal(1)[:N] + a.sum(axis=0) + DATA @ a + (a + np.eye(N))[1]


@program
def conjugate_gradients(p):
    return sparse.linalg.cg(sparse.diags(p) - LAPLACIAN, DATA, rtol=1e-12)[0]


@program
def compressed_rows(p):
    a = sparse.csr_array((p, [0, 1, 1, 1, 2, 0], [0, 2, 4, 6]), shape=(3, 3))
    a = sparse.csc_array(a + sparse.csr_array(np.outer(p[:3], p[3:]) * 1j))
    return splu(a).solve(complex_normal(3), "T") + a.multiply(p[:3]).toarray()[2]


@program
def filled_in_a_loop(p):
    a = sparse.lil_matrix((3, 3))
    a[2, -1] = 4
    for i in range(2):
        a[i, i] += p[i]
        a[i + 1, i] = p[i] * 0.5
    a[0, 1:] = p[3:5]
    return spsolve(a.tocsc(), DATA[:3]) + a[1:, :] @ DATA[:3] @ p[:2] + a.toarray()[0]


@program
def written_through_data(p):
    a, row = LAPLACIAN.copy(), np.zeros(N)
    a.data *= p[0]
    a[0, 0], row[2] = p[1], p[2]
    b = (a + a).tolil()
    b[1, :] = row
    return spsolve(a, DATA) + b @ p


@program
def piecewise_cubics(p):
    spline = interpolate.CubicSpline(KNOTS + p / 9, np.stack([p * DATA, DATA]), axis=1)
    monotone = interpolate.PchipInterpolator(KNOTS, p * DATA, extrapolate=False)
    areas = spline.integrate(p[0], 0.2), spline.antiderivative(2)(AT)
    return spline(AT * p[1], 1), np.nan_to_num(monotone(AT)), *areas


@program
def b_splines(p):
    natural = interpolate.make_interp_spline(KNOTS + p / 9, p * DATA, bc_type="natural")
    cubic = interpolate.interp1d(KNOTS, DATA * p, "cubic")
    return natural(AT * p[0]), natural(AT, 2), natural.derivative()(AT), cubic(p)


@program
def fitpack(p):
    tck, spline = (
        interpolate.splrep(KNOTS, p * DATA, k=2),
        interpolate.UnivariateSpline(KNOTS, DATA),
    )
    surface = interpolate.RectBivariateSpline(KNOTS, KNOTS, normal(N, N))
    at = AT * p[0]
    return (
        *(interpolate.splev(at, tck, order, edge) for order in (0, 1) for edge in (0, 1, 3)),
        spline(at) + interpolate.InterpolatedUnivariateSpline(KNOTS, p)(at),
        surface(at, p[:3], grid=False) + surface(at, p[0]),
    )


@program
def fitpack_curves_and_surfaces(p):
    curve, _ = interpolate.splprep(POINTS.T, s=0)
    surface = interpolate.RectBivariateSpline(KNOTS, KNOTS, normal(N, N))
    tck, at = (*surface.tck, *surface.degrees), np.array([0.3, 0.5, 1.1]) * p[0]
    spline = interpolate.UnivariateSpline(KNOTS, p * DATA, s=0, ext="const")
    return (
        *interpolate.splev(p[:2] / 2, curve),
        interpolate.splev(p[0], interpolate.splrep(KNOTS, p, full_output=1)[0]),
        interpolate.splev(at, interpolate.make_interp_spline(KNOTS, DATA)),
        spline(AT) + spline.derivative()(at) + spline.get_coeffs()[:3],
        surface(at, at, dx=1, dy=2) + surface.ev(at, p[1], dy=1),
        interpolate.bisplev(at, at, tck, 1) + interpolate.bisplev(p[0], at, tck),
        interpolate.bisplev(p[0], p[1], tck),
    )


@program
def grids(p):
    plane = interpolate.RegularGridInterpolator((KNOTS, KNOTS * p[0]), np.outer(p, DATA))
    fields = interpolate.interpn((KNOTS,), POINTS, AT * p[1], bounds_error=False, fill_value=3)
    return plane(p.reshape(3, 2)), plane((p, 0.5)), fields


@program
def densities(p):
    kde = stats.gaussian_kde((POINTS * p[:, None]).T)
    return kde(POINTS.T), kde.logpdf(p[:2]), stats.gaussian_kde(DATA)(p)


@program
def likelihood_at_the_identity(p):
    change = (p - START)[:4].reshape(2, 2)
    normal = stats.multivariate_normal(p[4:], np.eye(2) + change + change.T)
    return normal.logpdf(POINTS), normal.entropy()


@program
def rotations(p):
    turn = Rotation.from_rotvec(p[:3]) * Rotation.from_euler("zyx", p.reshape(2, 3)).inv()
    single = Rotation.from_matrix(Rotation.from_quat(p[:4]).as_matrix())
    return turn.apply(AT), turn.as_rotvec(), turn[0].as_mrp(), single.as_euler("xyz")


@program
def rotations_beside_constant_ones(p):
    fixed = Rotation.from_rotvec(normal(4, 3))
    turn = fixed * Rotation.from_mrp(p[:3] / 3) * Rotation.from_euler("X", 50 * p[3], degrees=True)
    assert isinstance(turn, Rotation) and len(turn) == 4
    return (
        *(turn.as_euler(axes, degrees=True) for axes in ("zxz", "YXZ", "XYX", "yzx")),
        fixed.apply(p[3:], inverse=True),
        turn.as_quat(canonical=True, scalar_first=True) * turn.magnitude()[:, None],
        Rotation.from_matrix(fixed.as_matrix() + np.outer(p[:3], p[3:]) / 9).as_quat(),
        (turn**0.25).as_matrix(),
    )


@program
def no_rotation(p):
    turn = Rotation.from_rotvec((p - START)[:3])
    return turn.apply(AT), turn.as_rotvec(), turn.as_euler("xyz")


def rigid_transforms(p):
    pose = spatial.transform.RigidTransform.from_components(p[3:], Rotation.from_rotvec(p[:3]))
    return pose.inv().apply(AT)


def mean_rotation(p):
    return Rotation.from_rotvec(p.reshape(2, 3)).mean().as_rotvec()


def slerp(p):
    return Slerp(range(4), Rotation.from_rotvec(normal(4, 3)))(p).as_rotvec()


def joined_rotations(p):
    return Rotation.concatenate([Rotation.identity(), Rotation.from_rotvec(p[:3])]).as_quat()


@pytest.mark.parametrize("function", [rigid_transforms, mean_rotation, slerp, joined_rotations])
def test_what_needs_the_rotations_of_scipy_1_17_is_refused_before(function):
    if scipy_version() >= (1, 17):
        check(xg.lift(function), function, START)
    elif function is not rigid_transforms or scipy_version() == (1, 16):
        with pytest.raises((xg.GradientError, TypeError), match=r"SciPy 1\.17|custom_vjp"):
            xg.grad(xg.lift(lambda p: function(p).sum()))(START)


@pytest.mark.parametrize("function", PROGRAMS)
def test_values_and_slopes(function):
    check(xg.lift(function), function, START)


@pytest.mark.parametrize("function", [implicit_steps, assembled])
def test_second_order_and_vmap(function):
    gradient, both = xg.grad(xg.lift(lambda p: function(p).sum())), 1 + 0.1 * normal(2, N)
    check(gradient, gradient, both[0])
    np.testing.assert_allclose(xg.vmap(gradient)(both), [gradient(p) for p in both])


def scaled_in_place(p):
    a = LAPLACIAN.copy()
    a *= p[0]
    return a


@pytest.mark.parametrize(
    "function",
    [
        lambda p: sparse.diags(p).todense(),
        lambda p: sparse.diags(p).data,
        lambda p: interpolate.splrep(KNOTS, p, s=0.1)[1],
        lambda p: interpolate.UnivariateSpline(KNOTS, p)(AT),
        lambda p: interpolate.InterpolatedUnivariateSpline(KNOTS + p / 9, DATA)(AT),
        scaled_in_place,
    ],
)
def test_what_has_no_rule_is_refused(function):
    total, p = lambda p: function(p).sum(), 1 + 0.1 * normal(N)
    with pytest.raises(xg.GradientError):
        xg.grad(xg.lift(total))(p)
