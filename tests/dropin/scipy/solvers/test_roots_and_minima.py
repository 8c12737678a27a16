"""Root finders, minimizers and fits, against closed forms and finite differences."""

import math

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.optimize import elementwise
from support.solver_checks import check

import xpgrad as xg

each = pytest.mark.parametrize


def cubic(x, p):
    return x**3 - p[0] * p[1]


ROOTS = {
    "brentq": lambda p: optimize.brentq(cubic, 0, 3 + p[0], args=(p,)),
    "bisect": lambda p: optimize.bisect(cubic, 0, 5, (p,), full_output=True)[1].root,
    "toms748": lambda p: optimize.toms748(lambda x: cubic(x, p), 0, 5),
    "newton at its root": lambda p: optimize.newton(cubic, 2.0, args=(p,)),
    "newton on an array": lambda p: optimize.newton(cubic, np.linspace(1, 3, 40), args=(p,)).mean(),
    "complex newton": lambda p: abs(optimize.newton(cubic, -1 + 1.5j, args=(p,))),
    "halley": lambda p: (
        optimize.root_scalar(
            lambda x: (cubic(x, p), 3 * x**2, 6 * x), x0=1.0, fprime=True, fprime2=True
        ).root
    ),
    "fsolve": lambda p: optimize.fsolve(cubic, 1, args=p, full_output=True)[0][0],
    "lm": lambda p: optimize.root(cubic, [1.0], (p,), method="lm").x[0],
    "krylov": lambda p: optimize.root(cubic, [1.5], (p,), method="krylov").x[0],
    "df-sane": lambda p: optimize.root(cubic, [1.5], (p,), method="df-sane").x[0],
    "broyden1": lambda p: optimize.broyden1(lambda x: cubic(x, p), [1.5])[0],
    "fixed_point": lambda p: optimize.fixed_point(lambda x: math.sqrt(p[0] * p[1] / x), 2.0),
    "find_root": lambda p: elementwise.find_root(lambda x, a: x**3 - a, (0, 5), args=(p.prod(),)).x,
}


@each("name", ROOTS)
def test_root_finders(name):
    check(ROOTS[name], [2.0, 4.0], lambda p: np.cbrt(p.prod()))


def well(x, p):
    return np.sum(x**4 / 4 - p[0] * p[1] * x)


def minimize(method, **options):
    return lambda p: optimize.minimize(well, [1.0], (p,), method, **options).x[0]


MINIMA = {
    **{m: minimize(m) for m in ("Nelder-Mead", "Powell", "CG", "TNC", "SLSQP", "trust-constr")},
    "Newton-CG": minimize("Newton-CG", jac=lambda x, p: x**3 - p.prod()),
    "with its gradient": lambda p: optimize.minimize(
        lambda x: (well(x, p), x**3 - p.prod()), [2.0], jac=True
    ).x[0],
    "brent": lambda p: optimize.minimize_scalar(well, args=(p,)).x,
    "bounded": lambda p: optimize.minimize_scalar(well, bounds=(0, 3), args=(p,)).x,
    "fmin": lambda p: optimize.fmin(well, 1.0, (p,), disp=False)[0],
    "fminbound": lambda p: optimize.fminbound(well, 0, 3, (p,)),
    "evolution": lambda p: optimize.differential_evolution(well, [(0, 3)], (p,), seed=0).x[0],
    "least_squares": lambda p: optimize.least_squares(cubic, 1.0, kwargs={"p": p}).x[0],
    "leastsq": lambda p: optimize.leastsq(cubic, 1.0, (p,))[0][0],
}


@pytest.mark.filterwarnings("ignore:delta_grad")
@each("name", MINIMA)
def test_minimizers(name):
    check(MINIMA[name], [2.0, 4.0], lambda p: np.cbrt(p.prod()))


def test_the_value_at_a_minimum():
    lowest = lambda p: optimize.minimize(well, [1.0], (p,)).fun  # noqa: E731
    check(lowest, [2.0, 4.0], lambda p: -0.75 * p.prod() ** (4 / 3))


@pytest.mark.filterwarnings("ignore:delta_grad")
@each("method", ["L-BFGS-B", "Nelder-Mead", "SLSQP", "trust-constr"])
def test_an_active_bound_that_moves_and_an_idle_one_close_by(method):
    def best(p):
        distance = lambda x: (x[0] - 2 * p[0]) ** 2 + (x[1] - x[0] * p[1]) ** 2  # noqa: E731
        bounds = [(None, p[0] ** 2), (0, 0.5003)]
        return optimize.minimize(distance, [0.5, 0.2], method=method, bounds=bounds, tol=1e-9).x

    check(best, [1.0, 0.5], lambda p: p[0] ** 2 * np.array([1, p[1]]))


@each("kind", ["eq", "ineq", "object"])
def test_a_linear_cost_on_a_circle(kind):
    def best(p):
        given = {"type": kind, "fun": lambda x, r: r**2 - x @ x, "args": (p[2],)}
        if kind == "object":
            given = optimize.NonlinearConstraint(lambda x: x @ x, -np.inf, p[2] ** 2)
        return optimize.minimize(lambda x: -p[:2] @ x, [0.5, 0.5], constraints=given, tol=1e-10).x

    check(best, [1.0, 2.0, 1.5], lambda p: p[2] * p[:2] / np.hypot(*p[:2]))


def test_a_corner_with_a_redundant_bound():
    def lowest(p):
        budget = {"type": "eq", "fun": lambda w: w.sum() - 1}
        cost = lambda w: w @ w - p @ w  # noqa: E731
        return optimize.minimize(cost, [0.3] * 3, bounds=[(0, 1)] * 3, constraints=budget).fun

    check(lowest, [9.0, 1.0, 2.0], lambda p: 1 - p[0])


def test_linear_programs_and_bounded_least_squares():
    a = np.array([[1.0, 2.0], [3.0, 1.0], [1.0, 1.0]])
    check(lambda p: optimize.linprog([-1, -p[0]], a * p[1], [4, 6 * p[0], 9]).x, [1.1, 0.9])
    check(lambda p: optimize.nnls(a * p[1], [-p[0], 6, 1])[0], [1.1, 0.9])
    check(lambda p: optimize.lsq_linear(a, [-p[0], 6, 1], (-p[1], 9), "bvls").x, [1.1, 0.9])


TIMES = np.linspace(0, 2, 6)
SEEN = 2 * np.exp(-TIMES) + 0.1 * np.cos(9 * TIMES)
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


@each("sigma", [None, 1 + TIMES, np.eye(6) + 0.3])
def test_curve_fit_and_its_covariance(sigma):
    def fitted(p):
        model = lambda t, a, k: a * np.exp(-k * t)  # noqa: E731
        slopes = lambda t, a, k: np.exp(-k * t)[:, None] * np.c_[t**0, -a * t]  # noqa: E731
        best, covariance = optimize.curve_fit(
            model, TIMES * p[0], SEEN + p[1] * TIMES, [2, 1], sigma, jac=slopes, **TIGHT
        )
        return np.r_[best, 100 * covariance.ravel()]

    check(fitted, [1.1, 0.05], rtol=1e-3, second=False)


@each("loss", ["soft_l1", "huber", "cauchy"])
def test_robust_least_squares(loss):
    def best(p):
        slopes = lambda x: np.ones((6, 1))  # noqa: E731
        residuals = lambda x: x - SEEN ** p[0]  # noqa: E731
        return optimize.least_squares(residuals, 1, slopes, loss=loss, f_scale=p[1], **TIGHT).x

    check(best, [1.1, 0.4], rtol=1e-3, second=False)


def test_a_distribution_fitted_to_traced_data():
    data = np.random.default_rng(0).weibull(2, 12)

    def exact(p):
        x = data + p[0]
        score = lambda c: 1 / c + np.log(x).mean() - x**c @ np.log(x) / np.sum(x**c)  # noqa: E731
        return optimize.brentq(score, 0.1, 20, xtol=1e-15)

    check(lambda p: stats.weibull_min.fit(data + p[0], floc=0)[0], [0.3], exact)


@pytest.mark.filterwarnings("ignore")
@each(
    "program",
    [
        lambda a: optimize.brentq(lambda x: x - a + np.sign(x - a), -5, 5),
        lambda a: optimize.brentq(lambda x: (x - a) ** 3, -5, 6, maxiter=500),
        lambda a: optimize.brentq(lambda x: 1.0 if x > a else -1.0, -5, 5),
        lambda a: optimize.minimize_scalar(lambda x: x if x > a else 9 - x, bounds=(0, 5)).x,
        lambda a: optimize.fsolve(lambda x: x**2 + a, 1.0)[0],
        lambda a: optimize.minimize(lambda x: (x[0] - a) ** 4, [2.0]).x[0],
        lambda a: optimize.minimize(lambda x: (x[0] + x[1] - a) ** 2, [2.0, 1.0]).x[0],
        lambda a: optimize.minimize(lambda x: -((x[0] - a) ** 2), [0.3], jac=lambda x: x - a).x[0],
        lambda a: optimize.minimize_scalar(lambda x: abs(x - a)).x,
        lambda a: optimize.minimize(lambda x: (x[0] - a) ** 2, [0.1], bounds=[(0, 0.3)]).x[0],
        lambda a: optimize.minimize(well, [9.0], ([a, a],), options={"maxiter": 1}).x[0],
        lambda a: optimize.minimize(well, [1.0], ([a, a],)).hess_inv[0, 0],
    ],
)
def test_an_answer_without_a_derivative_raises(program):
    with pytest.raises(xg.GradientError, match="no derivative"):
        xg.grad(program)(0.3)
    with pytest.raises(xg.GradientError, match="no derivative"):
        xg.jvp(program, (0.3,), (1.0,))


def test_a_root_has_derivatives_of_every_order():
    derivative = logarithm = xg.lift(lambda a: optimize.brentq(lambda t: math.exp(t) - a, -5, 5))
    leaf = xg.tensor(2.0, requires_grad=True)
    on_tape = logarithm(leaf)
    for exact in (1 / 2, -1 / 4, 2 / 8, -6 / 16):
        derivative = xg.grad(derivative)
        assert derivative(2.0) == pytest.approx(exact)
        on_tape.backward(create_graph=True)
        on_tape, leaf.grad = leaf.grad, None
        assert on_tape.item() == pytest.approx(exact)


@each("container", [list, np.array, lambda items: np.add(items, 0, out=np.zeros(2))])
@each(
    "solve",
    [
        lambda args: optimize.newton(lambda x, a, b: a * x - b, 1.0, args=args),
        lambda args: optimize.least_squares(lambda x, a, b: a * x - b, [1.0], args=args).x[0],
        lambda args: optimize.brentq(lambda x, both: both[0] * x - both[1], 0, 9, args=args),
    ],
)
def test_args_that_are_no_tuple_are_passed_as_scipy_does(solve, container):
    assert xg.grad(lambda p: solve(container([p, 2.0])))(0.5) == pytest.approx(-8)


def test_a_linear_fit_by_its_data():
    t = np.array([1.0, 2.0, 4.0])
    slope = xg.grad(lambda y: optimize.least_squares(lambda p: p * t - y, 1.0).x[0])
    np.testing.assert_allclose(slope(np.array([1.0, 3.0, 2.0])), t / (t @ t))


@pytest.mark.filterwarnings("ignore:xg.compile runs")
def test_the_call_that_compile_records_has_the_derivative_too():
    slope = xg.compile(xg.grad(lambda p: optimize.brentq(lambda x: x**3 - p[0], 0, 5)))
    for _ in range(3):
        np.testing.assert_allclose(slope(np.array([8.0])), [1 / 12])
