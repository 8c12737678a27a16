"""Fit an ODE to data, with error bars from the Hessian.

An epidemic follows the SIR model, and the share of people who are ill is measured every other day,
with noise. `solve_ivp` is called as in any SciPy program. xpgrad gives the gradient for the fit,
and then the Hessian, whose inverse is the covariance of the fitted parameters.
"""

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import minimize

import xpgrad as xg

NAMES = ("infection rate", "recovery rate", "share ill at first")
TRUTH = np.array([0.6, 0.2, 0.01])
DAYS, NOISE = np.arange(0.0, 31.0, 2.0), 0.005


def sir(t: float, y: np.ndarray, infection: float, recovery: float) -> list[float]:
    susceptible, ill = y
    new_cases = infection * susceptible * ill
    return [-new_cases, new_cases - recovery * ill]


def share_ill(parameters: np.ndarray) -> np.ndarray:
    infection, recovery, first = parameters
    options = {"t_eval": DAYS, "args": (infection, recovery), "rtol": 1e-6, "atol": 1e-9}
    return solve_ivp(sir, (0, DAYS[-1]), [1 - first, first], **options).y[1]


def negative_log_likelihood(logarithms: np.ndarray, observed: np.ndarray) -> float:
    return np.sum(((share_ill(np.exp(logarithms)) - observed) / NOISE) ** 2) / 2


def main() -> None:
    observed = share_ill(TRUTH) + np.random.default_rng(0).normal(0, NOISE, DAYS.shape)
    objective, guess = xg.value_and_grad(negative_log_likelihood), np.log([0.5, 0.25, 0.02])
    fit = minimize(objective, guess, args=(observed,), jac=True, method="L-BFGS-B", tol=1e-4)
    covariance = np.linalg.inv(xg.hessian(negative_log_likelihood)(fit.x, observed))
    best = np.exp(fit.x)
    errors = best * np.sqrt(np.diag(covariance))  # an error in a logarithm is a relative one
    for name, found, error, true in zip(NAMES, best, errors, TRUTH, strict=True):
        print(f"{name}: {found:.4f} +- {error:.4f} (truly {true})")


if __name__ == "__main__":
    main()
