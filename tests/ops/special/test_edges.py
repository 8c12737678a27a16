"""Special functions at awkward points, over wide ranges, and as SciPy's own ufuncs."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import xpgrad as xg
from xpgrad.core.devices import host
from xpgrad.dropin.numpy.special import implementation_for
from xpgrad.dropin.numpy.stats_ufuncs import FORMULAS

sp = xg.special
inf, nan = math.inf, math.nan
EULER = np.euler_gamma

LINE = np.array([
    0, 1, -1, 2, -2, 0.5, -0.5, 0.3, 0.999, 1e-3, 1e-10, 1e-100, -1e-5, -2.7, 5.5, 9.99, -13.2,
    25.3, 39, 41, 170.2, -150.5, 700, 10000.3, inf, -inf, nan,
])  # fmt: skip
PLANE = np.array([0, 1, -1, 2, -3, 0.5, -0.5, 0.97, 1e-3, -2.7, 7.3, 31.5, 1000])
SPACE = np.array([0, 1, -1, 3, 0.5, 0.03, 0.97, 7.3, 150.2])
GRIDS = {
    "cbrt digamma ellipe ellipk ellipkm1 entr erf erfc erfcinv erfcx erfinv exp1 expi expit exprel "
    "gamma gammaln gammasgn i0 i0e i1 j0 j1 k0 k1e lambertw log_expit log_ndtr loggamma logit ndtr "
    "ndtri ndtri_exp rgamma y0 y1 zeta": [LINE],
    "betaln binom boxcox boxcox1p gammainc gammaincc huber inv_boxcox iv jv kl_div kv poch "
    "pseudo_huber rel_entr stdtr xlog1py xlogy": [PLANE] * 2,
    "gammaincinv gammainccinv": [SPACE[3:], np.array([0, 1e-30, 1e-3, 0.4, 0.999, 1, 2])],
    "betainc betaincc": [SPACE] * 3,
}


@pytest.fixture
def without_scipy(monkeypatch):
    monkeypatch.delitem(host().adapter.kernels, "special")


@pytest.mark.parametrize(
    ("name", "axes"), [(name, axes) for names, axes in GRIDS.items() for name in names.split()]
)
def test_portable_kernels_over_a_wide_range(name, axes, without_scipy):
    arrays = np.meshgrid(*axes)
    expected = getattr(scipy.special, name)(*arrays)
    np.testing.assert_allclose(getattr(sp, name)(*arrays), expected, rtol=1e-10, atol=1e-290)


@pytest.mark.parametrize("branch", [0, -1, 1, 3])
def test_lambertw_finds_its_branch(branch):
    rng = np.random.default_rng(0)
    z = np.exp(rng.normal(0, 1.5, 4000) + 1j * rng.uniform(-np.pi, np.pi, 4000))
    z = np.concatenate([z, z.real])
    expected = scipy.special.lambertw(z, branch, tol=1e-14)
    np.testing.assert_allclose(sp.lambertw(z, branch), expected, rtol=1e-11)


@pytest.mark.parametrize(
    ("function", "point", "slopes"),
    [
        (sp.exprel, 0, [1 / 2, 1 / 3, 1 / 4]),
        (sp.sinc, 0, [0, -(math.pi**2) / 3, 0]),
        (sp.rgamma, 0, [1, 2 * EULER]),
        (sp.rgamma, -3, [-6]),
        (sp.ellipk, 0, [math.pi / 8, 9 * math.pi / 64]),
        (sp.ellipe, 0, [-math.pi / 8, -3 * math.pi / 64]),
        (sp.j1, 0, [1 / 2, 0, -3 / 8]),
        (sp.i0, 0, [0, 1 / 2, 0]),
        (sp.spence, 1, [-1, 1 / 2]),
        (sp.zeta, 0, [-math.log(math.tau) / 2]),
        (sp.zeta, -2, [-scipy.special.zeta(3) / math.tau**2]),
        (sp.erfcx, 1e9, [-1e-18 / math.sqrt(math.pi)]),
        (sp.dawsn, 1e9, [-0.5e-18]),
        (sp.log_ndtr, -1e8, [1e8, -1]),
        (sp.expit, 50, [math.exp(-50)]),
        (lambda x: sp.lambertw(x).real, 0, [1, -2, 9]),
        (lambda x: sp.boxcox(math.e, x), 0, [1 / 2, 1 / 3]),
        (lambda x: sp.boxcox(x, 1), 0, [1]),
        (lambda x: sp.inv_boxcox(1, x), 0, [-math.e / 2]),
        (lambda x: sp.xlogy(x, math.e), 0, [1, 0]),
        (lambda x: sp.xlogy(0, x), 0, [0]),
        (lambda x: sp.binom(x, 3), 1, [-1 / 6]),
        (lambda x: sp.poch(x, 3), 0, [2]),
        (lambda x: sp.poch(x, 2), 1e10, [2e10 + 1, 2]),
        (lambda x: sp.binom(3, x), 5, [1 / 20]),
        (lambda x: sp.betaln(x, 1), 1e12, [-1e-12, 1e-24]),
        (lambda x: sp.betaln(x, 1), 1001, [-1 / 1001]),
        (lambda x: sp.voigt_profile(0, x, 1), 0, [0, -2 / math.pi]),
        (lambda x: sp.gammainc(1, x), 0, [1, -1, 1]),
        (lambda x: sp.gammainc(x, 0), 2, [0, 0]),
        (lambda x: sp.gammainc(x, inf), 2, [0]),
        (lambda x: sp.betainc(2, 1, x), 0, [0, 2]),
        (lambda x: sp.betainc(x, 2, 1), 3, [0]),
        (lambda x: sp.stdtr(1, x), 0, [1 / math.pi, 0, -2 / math.pi]),
        (lambda x: sp.stdtr(inf, x), 0, [1 / math.sqrt(math.tau)]),
        (lambda t: xg.grad(sp.stdtr)(1.0, t), 0, [(math.log(2) - 0.5) / math.pi]),
        (lambda x: sp.logsumexp([0.0, 1.0], b=xg.stack([1, x])), 0, [math.e]),
    ],
)
def test_derivatives_where_the_usual_formula_fails(function, point, slopes):
    for expected in slopes:
        function = xg.grad(function)
        assert float(function(float(point))) == pytest.approx(
            expected, 1e-11, 0 if expected else 1e-14
        )


def test_derivatives_in_the_parameters_over_a_wide_range():
    rng = np.random.default_rng(0)
    a, b = np.exp(rng.uniform(-3, 8, (2, 200)))
    chance = scipy.special.expit(rng.uniform(-30, 8, 200))
    for name, rest in (
        ("gammainc", [scipy.special.gammaincinv(a, chance)]),
        ("betainc", [b, scipy.special.betaincinv(a, b, chance)]),
    ):
        h = 1e-5 * np.minimum(a, np.sqrt(a))
        ahead, behind = (getattr(scipy.special, name)(a + d, *rest) for d in (h, -h))
        slope = xg.grad(lambda a, name=name, rest=rest: getattr(sp, name)(a, *rest).sum())(a)
        np.testing.assert_allclose(slope, (ahead - behind) / (2 * h), rtol=1e-5, atol=1e-300)


def test_derivative_in_the_order_of_k_over_a_wide_range():
    rng = np.random.default_rng(0)
    v = rng.choice([-1, 1], 300) * np.exp(rng.uniform(-3, 3, 300))
    x = np.exp(rng.uniform(-15, 6, 300))
    for name in ("kv", "kve"):
        ahead, behind = (getattr(scipy.special, name)(v + h, x) for h in (1e-4, -1e-4))
        slope = xg.grad(lambda v, name=name: getattr(sp, name)(v, x).sum())(v)
        np.testing.assert_allclose(slope, (ahead - behind) / 2e-4, rtol=1e-5)


def test_large_arrays_take_the_nodes_in_groups():
    x = np.linspace(0.1, 9, 3000)
    slope = xg.grad(lambda a, x: sp.gammainc(a, x).sum())
    np.testing.assert_allclose(slope(x[::-1], x)[::500], slope(x[::-1][::500], x[::500]), 1e-12)


@pytest.mark.parametrize("name", ["gammainc", "jv", "expn", "stdtrit", "eval_legendre", "zeta"])
def test_empty_arrays(name, without_scipy):
    assert getattr(sp, name)(2, np.zeros((0, 3))).shape == (0, 3)


def test_logsumexp_and_multigammaln_take_scipys_arguments():
    a, b = np.random.default_rng(0).normal(size=(2, 3, 4))
    options = {"axis": 1, "b": b, "keepdims": True, "return_sign": True}
    found = xg.stack(sp.logsumexp(900 * a, **options))
    np.testing.assert_allclose(found, scipy.special.logsumexp(900 * a, **options))
    np.testing.assert_allclose(sp.multigammaln(a + 6, 4), scipy.special.multigammaln(a + 6, 4))
    assert xg.vmap(sp.multigammaln, (0, None))(a + 6, 4).shape == a.shape
    assert sp.polygamma(x=1, n=1).item() == pytest.approx(math.pi**2 / 6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: xg.grad(sp.jv)(1.0, 2.0), xg.GradientError, "jv has no derivative in its order"),
        (lambda: xg.jvp(lambda v: sp.iv(v, 2), (1.0,), (1.0,)), xg.GradientError, "custom_vjp"),
        (lambda: xg.grad(sp.polygamma)(1.0, 2.0), xg.GradientError, "its order"),
        (lambda: xg.grad(sp.eval_legendre)(2.0, 0.3), xg.GradientError, "its degree"),
        (lambda: sp.eval_legendre(1.5, 0.3), ValueError, "integer.*1.5"),
        (lambda: sp.gammaln(1j), TypeError, "real numbers"),
        (lambda: sp.beta(1), TypeError, r"beta\(a, b\)"),
        (lambda: sp.beta([1, 2], [1, 2, 3]), xg.ShapeError, "beta"),
        (lambda: sp.multigammaln(0.5, 3), ValueError, "exceed"),
    ],
)
def test_clear_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_what_needs_scipy_says_so(without_scipy):
    for call in (lambda: sp.airy(1.0), lambda: sp.erf(1j)):
        with pytest.raises(xg.DeviceError, match="Install SciPy"):
            call()


def test_only_scipys_own_ufuncs_are_matched():
    assert implementation_for(scipy.special._ufuncs.psi) is sp.digamma
    assert implementation_for(np.expm1) is None
    assert implementation_for(scipy.special.struve) is None


def test_scipys_ufuncs_take_tensors():
    def total(x):
        terms = scipy.special.erf(x), scipy.special.zeta(x + 1), scipy.special.lambertw(x).real
        return np.sum(sum(terms) * scipy.special.jv(np.arange(2), x) + scipy.special.sici(x)[1])

    x, step = np.array([0.7, 1.9]), 1e-6 * np.eye(2)
    expected = [(total(x + h) - total(x - h)) / 2e-6 for h in step]
    np.testing.assert_allclose(xg.grad(total)(x), expected, 1e-8)


K, N, P = np.array([0.0, 2, 7]), np.array([7.0, 9, 7]), np.array([0.2, 0.5, 0.9])
STATS_ARGUMENTS = {
    "_beta_pdf _beta_ppf _cauchy_isf _cauchy_ppf _ncx2_pdf": (P, N, K + 0.5),
    "_binom_cdf _binom_pmf _binom_sf _nbinom_cdf _nbinom_pmf _nbinom_sf": (K, N, P),
    "_nbinom_kurtosis_excess _nbinom_mean _nbinom_skewness _nbinom_variance": (N, P),
    "_skewnorm_cdf": (K, P, N, -P),
    "_skewnorm_isf _skewnorm_ppf": (P, K, N, -P),
    "tklmbda": (P, P),
    "_log1mexp": (-2 * P,),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_the_ufuncs_behind_scipy_stats(name):
    ufunc = getattr(scipy.special._ufuncs, name)
    *fixed, x = next(given for names, given in STATS_ARGUMENTS.items() if name in names.split())
    value, slope = xg.jvp(lambda x: ufunc(*fixed, x), (x,), (np.ones(3),))
    np.testing.assert_allclose(value, ufunc(*fixed, x), 1e-11)
    expected = (ufunc(*fixed, x + 1e-6) - ufunc(*fixed, x - 1e-6)) / 2e-6
    np.testing.assert_allclose(slope, expected, 1e-6, 1e-9)


def test_a_binomial_has_derivatives_at_its_ends():
    slope = xg.grad(lambda p, k: scipy.special._ufuncs._binom_pmf(k, 3, p))
    assert [slope(0.0, k) for k in range(4)] == pytest.approx([-3, 3, 0, 0])


def test_any_other_ufunc_is_refused_by_name():
    with pytest.raises(TypeError, match=r"struve.*custom_vjp"):
        xg.grad(lambda x: scipy.special.struve(1, x))(1.0)
    assert scipy.special.struve(1, xg.asarray(1.0)) == scipy.special.struve(1, 1.0)


def test_the_manual_lists_every_function():
    page = (Path(__file__).parents[3] / "docs" / "special.md").read_text("utf-8")
    rows = [line for line in page.splitlines() if line.startswith("|")]
    assert sorted(re.findall(r"`(\w+)`", "".join(rows))) == sp.__all__
