"""The gradient of a Lotka-Volterra fit through SciPy's solvers, beside Diffrax if it is installed.

Each figure is the quickest of the later calls, in plain `solve_ivp` runs at the same tolerance.
"""

import importlib.util
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.integrate import odeint, solve_ivp

import xpgrad as xg

TIMES, START = np.linspace(0, 15, 60), [10.0, 5.0]
RATES = np.array([1.5, 1.0, 3.0, 1.0])


def slope(t: float, y: Any, rates: Any) -> list[Any]:
    prey, predators = y
    return [prey * (rates[0] - rates[1] * predators), predators * (rates[3] * prey - rates[2])]


SEEN = odeint(slope, START, TIMES, args=(1.05 * RATES,), tfirst=True)


def with_solve_ivp(rates: np.ndarray, rtol: float) -> float:
    found = solve_ivp(slope, (0, 15), START, t_eval=TIMES, args=(rates,), rtol=rtol, atol=rtol)
    return np.sum((found.y.T - SEEN) ** 2)


def with_odeint(rates: np.ndarray, rtol: float) -> float:
    found = odeint(slope, START, TIMES, args=(rates,), tfirst=True, rtol=rtol, atol=rtol)
    return np.sum((found - SEEN) ** 2)


def diffrax_gradient(rtol: float) -> Callable[[np.ndarray], Any]:
    jax, diffrax = map(importlib.import_module, ("jax", "diffrax"))
    jax.config.update("jax_enable_x64", True)
    term = diffrax.ODETerm(lambda *given: jax.numpy.stack(slope(*given)))
    options = {"saveat": diffrax.SaveAt(ts=TIMES), "y0": jax.numpy.array(START), "dt0": None}
    options["stepsize_controller"] = diffrax.PIDController(rtol, rtol)

    def loss(rates: Any) -> Any:
        found = diffrax.diffeqsolve(term, diffrax.Dopri5(), 0, 15, args=rates, **options)
        return ((found.ys - SEEN) ** 2).sum()

    return jax.jit(jax.grad(loss))


def seconds(function: Callable[[np.ndarray], Any]) -> float:
    return min(timeit.repeat(lambda: np.asarray(function(RATES)), number=1, repeat=15))


def main() -> None:
    for rtol in 1e-4, 1e-8:
        plain = seconds(partial(with_solve_ivp, rtol=rtol))
        gradients = {
            "xg.grad, solve_ivp": partial(xg.grad(with_solve_ivp), rtol=rtol),
            "xg.grad, odeint": partial(xg.grad(with_odeint), rtol=rtol),
        }
        if importlib.util.find_spec("diffrax"):
            gradients["Diffrax, ported"] = diffrax_gradient(rtol)
        print(f"rtol {rtol:g}: a plain solve_ivp takes {1e3 * plain:.1f} ms")
        for name, gradient in gradients.items():
            print(f"  {name:20}{seconds(gradient) / plain:6.2f} runs   {gradient(RATES)}")


if __name__ == "__main__":
    main()
