"""Fit the parameters of a simulation that was written with no thought of derivatives.

A rod is heated in the middle, and loses heat along its length. Three noisy thermometers are all
that we have. `simulate` is plain NumPy; `xg.value_and_grad` gives SciPy its gradient.
"""

import math

import numpy as np
from scipy.optimize import minimize

import xpgrad as xg

NAMES = ("diffusivity", "cooling", "power")
TRUTH = np.array([0.04, 0.8, 6.0])
CELLS, STEPS, DURATION = 21, 120, 1.0
THERMOMETERS = [4, 10, 13]


def simulate(parameters: np.ndarray) -> np.ndarray:
    """The thermometers' readings at each explicit step of the heat equation."""
    diffusivity, cooling, power = parameters
    dx, dt = 1 / (CELLS - 1), DURATION / STEPS
    heater = np.exp(-80 * (np.linspace(0, 1, CELLS) - 0.5) ** 2)
    u = np.zeros(CELLS)
    readings = np.empty((STEPS, len(THERMOMETERS)))
    for step in range(STEPS):
        u[1:-1] += dt * diffusivity * (u[2:] - 2 * u[1:-1] + u[:-2]) / dx**2
        u *= math.exp(-cooling * dt)
        if step < STEPS // 2:
            u += dt * power * heater
        u[0], u[-1] = u[1], u[-2]  # insulated ends
        readings[step] = u[THERMOMETERS]
    return readings


def misfit(logarithms: np.ndarray, observed: np.ndarray) -> float:
    return float(np.mean((simulate(np.exp(logarithms)) - observed) ** 2))


def main() -> None:
    observed = simulate(TRUTH)
    observed += np.random.default_rng(0).normal(0, 0.01, observed.shape)
    stable = [(None, math.log(0.14)), (None, None), (None, None)]  # diffusivity * dt / dx² < 1/2
    objective = xg.value_and_grad(misfit)
    fit = minimize(objective, np.log([0.01, 0.2, 2.0]), args=(observed,), jac=True, bounds=stable)
    print(f"{fit.nfev} simulations, misfit {fit.fun:.1e}")
    for name, found, true in zip(NAMES, np.exp(fit.x), TRUTH, strict=True):
        print(f"{name}: {found:.4g} (truly {true})")


if __name__ == "__main__":
    main()
