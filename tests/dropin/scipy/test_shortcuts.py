"""Derivatives at the special values where SciPy takes a shortcut."""

import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose
from scipy import interpolate, linalg, signal, spatial, special, stats
from scipy.spatial.transform import Rotation, RotationSpline
from scipy.stats._distr_params import distcont

import xpgrad as xg

X = np.array([0.3, 0.7, 2.0])
E = np.exp(-X)
A = np.array([[0.1, 0.5, -0.3], [0.2, 0.4, 0.7], [-0.6, 0.3, 0.2]])
TURN = Rotation.from_rotvec([0.1, 0.4, -0.2])


def from_the_right(f, t, step=2e-3):
    """The first two derivatives, from a polynomial through f at t and five points beyond it."""
    values = np.array([np.ravel(f(t + k * step)) for k in range(6)])
    _, first, second, *_ = np.linalg.solve(np.vander(np.arange(6.0), increasing=True), values)
    return first / step, 2 * second / step**2


def derivatives(f, t):
    f = xg.lift(f)
    found = xg.jacobian(f)(t), xg.jacobian(f, mode="forward")(t), xg.hessian(f)(t)
    return [np.ravel(each) for each in found]


@pytest.mark.parametrize(
    ("f", "first", "second"),
    [
        (lambda a: stats.skewnorm.logpdf(X, a), X * np.sqrt(2 / np.pi), -2 * X**2 / np.pi),
        (lambda a: stats.skewnorm.cdf(X, a), -np.exp(-X**2 / 2) / np.pi, 0),
        (lambda c: stats.genpareto.logpdf(X, c), X**2 / 2 - X, X**2 - 2 * X**3 / 3),
        (lambda c: stats.genextreme(c).logcdf(X), X**2 * E / 2, X**3 * E * (2 / 3 - X / 4)),
        (lambda s: stats.pearson3.logpdf(X, s), (X**3 - 3 * X) / 6, X**2 / 4 - X**4 / 8 - 1 / 24),
        (lambda p: stats.yeojohnson(X, p), np.log1p(X) ** 2 / 2, np.log1p(X) ** 3 / 3),
        (lambda p: stats.yeojohnson(-X, p + 2), np.log1p(X) ** 2 / 2, -np.log1p(X) ** 3 / 3),
        (lambda n: special.binom(n, 2), -0.5, 1),
        (lambda z: special.poch(z - 1, 3), -1, 0),
    ],
)  # fmt: skip
def test_closed_forms_at_zero(f, first, second):
    reverse, forward, hessian = derivatives(f, 0.0)
    assert_allclose([reverse, forward], [np.ravel(first)] * 2, rtol=1e-6, atol=1e-8)
    assert_allclose(hessian, second, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "f",
    [
        lambda t: stats.genextreme(t, loc=1 + t, scale=2 + t).logpdf(X),
        lambda t: stats.genextreme.logpdf(X, np.array([t, 0.5, -t])),
        lambda t: stats.vonmises.logpdf(X, t),
        lambda t: stats.boxcox_llf(t, X),
        lambda t: stats.pmean(X, t),
        lambda t: signal.StateSpace([[-1.0]], [[1.0]], [[1.0]], [[t]]).freqresp(X)[1].real,
        lambda t: stats.skewnorm.logpdf(0.0, t, loc=2 * t, scale=1 + t),
        lambda t: np.log(stats.skewnorm.pdf([0.1, 0.2, 9.0], t)),
        lambda t: stats.skewnorm.ppf(E, t) + 2 * stats.skewnorm.isf(E, t),
        lambda t: stats.tukeylambda.logpdf(X / 2, t),
        lambda t: stats.genextreme.rvs(t, size=2, random_state=np.random.default_rng(0)),
        lambda t: np.random.seed(0) or stats.genextreme(t).rvs(2),
        lambda t: signal.lsim(([[-1.0]], [[1.0]], [[1.0]], [[0.0]]), t * X, np.arange(3.0))[1],
        lambda t: spatial.geometric_slerp([1.0, 0], [np.cos(t), np.sin(t)], [0.3]),
        lambda t: interpolate.BarycentricInterpolator(X, E)(0.7 + t),
        lambda t: np.linalg.norm(X, 1 + t) + np.linalg.norm(X, 2 + t),
        lambda t: Rotation.from_rotvec(t * X).as_matrix(),
        lambda t: Rotation.from_matrix(TURN.as_matrix() + t * A).as_matrix(),
        lambda t: np.stack(linalg.polar(np.eye(3) + t * A)),
        lambda t: linalg.polar(np.eye(2, 3) + t * A[:2], side="left")[0],
    ],
)
@pytest.mark.filterwarnings("ignore:Badly conditioned filter")  # SciPy's own, for D = 0
def test_where_a_fit_starts(f):
    reverse, forward, hessian = derivatives(f, 0.0)
    first, second = from_the_right(f, 0.0)
    assert_allclose([reverse, forward], [first] * 2, rtol=1e-6, atol=1e-7)
    assert_allclose(hessian, second, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("n", [0.0, 1.0])
def test_a_power_of_a_rotation(n):
    generator = np.cross(np.eye(3), TURN.as_rotvec())  # TURN**t is expm(t * generator)
    first = generator @ linalg.expm(n * generator)
    expected = [first.ravel(), first.ravel(), (generator @ first).ravel()]
    assert_allclose(derivatives(lambda t: (TURN**t).as_matrix(), n), expected, 1e-6, 1e-7)


def test_the_value_stays_scipys_and_the_dtype_the_users():
    def f(a):
        return stats.skewnorm.logpdf(X, a).sum()

    value, gradient = xg.value_and_grad(xg.lift(f))(np.float32(0))
    assert_allclose(value, f(0.0), rtol=1e-15)
    assert gradient.dtype == np.float32
    assert_allclose(gradient, 3 * np.sqrt(2 / np.pi), rtol=1e-6)


@pytest.mark.parametrize(("order", "slope"), [(1, 1), (-1, -4)])
def test_a_transfer_function_does_not_lose_a_leading_zero(order, slope):
    def gain(a):
        return signal.TransferFunction(*([a, 1], [1, 2])[::order]).num[0]

    assert xg.grad(gain)(0.5) == slope
    assert np.isnan(xg.grad(gain)(0.0))
    assert xg.grad(lambda k: signal.TransferFunction([0, k], [1, 2]).num[0])(3.0) == 1


def test_a_scaled_rotation_beside_an_exact_one():
    def f(t):
        return Rotation.from_matrix([np.eye(3), 2 * TURN.as_matrix()] + t * A).as_quat().sum()

    assert_allclose(xg.grad(f)(0.0), from_the_right(f, 0.0)[0], rtol=1e-5)


@pytest.mark.skipif(scipy.__version__ < "1.17", reason="RotationSpline needs a Python Rotation")
def test_a_result_in_cythons_own_memory():
    def f(t):
        spline = RotationSpline([0, 1], Rotation.from_rotvec([0 * X, t * X]))
        return spline(0.3).as_rotvec()[0]

    assert_allclose(xg.grad(f)(0.0), 0.3 * X[0], rtol=1e-6)


def test_a_harmless_tie_keeps_the_exact_derivative():
    gradient = xg.grad(xg.lift(lambda s: stats.expon.logpdf([0.0, 3.0], scale=s).sum()))(2.0)
    assert_allclose(gradient, -1 + 3 / 4, rtol=1e-15)


def test_checking_uses_up_no_random_numbers():
    def f(loc, rng):
        return stats.genextreme.rvs(0 * loc, loc=loc, size=3, random_state=rng).sum()

    plain, traced = np.random.default_rng(0), np.random.default_rng(0)
    f(1.0, plain)
    assert_allclose(xg.grad(xg.lift(f))(1.0, traced), 3)
    assert plain.random() == traced.random()


def special_shapes():
    for name, shapes in dict(distcont).items():
        for i in range(len(shapes)):
            for value in (0.0, 1.0):
                at = [*map(float, shapes[:i]), value, *map(float, shapes[i + 1 :])]
                # SciPy's own values of these two take seconds.
                if name not in ("levy_stable", "studentized_range") and not np.isnan(
                    getattr(stats, name).support(*at)[0]
                ):
                    yield pytest.param(getattr(stats, name), at, i, id=f"{name}-{i}-{value}")


with np.errstate(all="ignore"):
    SPECIAL_SHAPES = list(special_shapes())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("distribution", "shapes", "i"), SPECIAL_SHAPES)
def test_no_distribution_is_silently_wrong(distribution, shapes, i):
    rng = np.random.default_rng(len(distribution.name))
    quantiles = rng.uniform(0.2, 0.8, 2)
    points = distribution.ppf(quantiles, *shapes)
    methods = [("logpdf", points), ("cdf", points), ("ppf", quantiles)]
    # SciPy's generic cdf is a slow integral of the density, which the tests of `quad` cover.
    for method, x in methods[: 1 if type(distribution)._cdf is stats.rv_continuous._cdf else 3]:

        def f(t, method=method, x=x):
            return getattr(distribution, method)(x, *shapes[:i], shapes[i] + t, *shapes[i + 1 :])

        try:
            got = xg.jacobian(xg.lift(f))(0.0)
        except (xg.GradientError, TypeError) as error:
            assert (
                "rule" in str(error) or "custom_vjp" in str(error) or "differentiat" in str(error)
            )
            continue
        sides = [from_the_right(f, 0.0, step)[0] for step in (2e-3, -2e-3, 2e-4)]
        sides = [side for side in (*sides, np.mean(sides[:2], 0)) if np.isfinite(side).all()]
        assert not sides or any(np.allclose(got, s, rtol=1e-3, atol=1e-5) for s in sides), method


def test_a_second_derivative_on_the_tape_is_checked_too():
    # At x = 2 the first derivative by the shape is 0, as the shortcut has it. The second is not.
    shape = xg.tensor(0.0, requires_grad=True)
    xg.grad(xg.lift(lambda c: stats.genpareto.logpdf(2.0, c)))(shape).backward()
    assert_allclose(shape.grad.item(), -4 / 3, rtol=1e-4)


@pytest.mark.parametrize("transform", [xg.grad, lambda f: xg.jacobian(f, mode="forward")])
def test_a_percentile_at_a_data_point_gets_the_mean_slope(transform):
    slope = transform(lambda p: stats.scoreatpercentile([1.0, 2, 3, 7, 9], p))(50.0)
    assert_allclose(slope, (1 + 4) / 2 / 25, rtol=1e-5)


@pytest.mark.parametrize("name", ["Polynomial", "Chebyshev", "Laguerre", "HermiteE"])
@pytest.mark.parametrize("m", [0, 1, 2])
def test_the_integral_of_a_lone_zero_coefficient(name, m):
    def value(c):
        return getattr(np.polynomial, name)(c).integ(m, k=[0.5] * m, lbnd=0.25)(2.0)

    for start in 0.0, 3.0:
        found, (slope,) = xg.value_and_grad(value)(np.array([start]))
        assert_allclose([found, slope], [value([start]), value([2.0]) - value([1.0])])
