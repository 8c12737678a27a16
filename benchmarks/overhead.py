"""The fixed costs, beside PyTorch's: small ops, start-up, and second derivatives."""

import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from turns import LIBRARIES, race, race_entrants

OPS = 1200


def small_ops(lib: ModuleType) -> Callable[[], float]:
    def run() -> float:
        start = x = lib.tensor(np.arange(8.0), requires_grad=True)
        for _ in range(OPS // 3):
            x = lib.cos(x) * 0.02 + x
        x.sum().backward()
        return start.grad.sum().item()

    return run


def pinn(lib: ModuleType, dtype: str, is_compiled: bool) -> Callable[[], float]:
    """A training step of a physics-informed network for Burgers' equation, on 1,024 points."""
    nn, rng = lib.nn, np.random.default_rng(0)
    hidden = [layer for n in (2, 64, 64, 64) for layer in (nn.Linear(n, 64), nn.Tanh())]
    model = nn.Sequential(*hidden, nn.Linear(64, 1)).to(getattr(lib, dtype))
    weights = {key: rng.normal(0, 0.2, tuple(p.shape)) for key, p in model.named_parameters()}
    model.load_state_dict({key: lib.asarray(w.astype(dtype)) for key, w in weights.items()})
    x, t = (lib.tensor(p.astype(dtype), requires_grad=True) for p in rng.random((2, 1024, 1)))
    optimizer = lib.optim.Adam(model.parameters())

    def derivative(u: Any, by: Any) -> Any:
        return lib.autograd.grad(u, by, lib.ones_like(u), create_graph=True)[0]

    def step() -> Any:
        optimizer.zero_grad()
        u = model(lib.concat([x, t], axis=1))
        u_x = derivative(u, x)
        loss = ((derivative(u, t) + u * u_x - 0.01 * derivative(u_x, x)) ** 2).mean()
        loss.backward()
        optimizer.step()
        return loss

    run = lib.compile(step) if is_compiled else step
    return lambda: run().item()


def print_second_derivatives() -> None:
    print("\n| PINN step, ms | PyTorch | xpgrad | Speed-up | `xg.compile` | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|")
    runs = [("torch", False), ("xpgrad", False), ("xpgrad", True)]
    for dtype in ("float32", "float64"):
        theirs, *ours = race_entrants([(name, pinn, (dtype, flag)) for name, flag in runs])
        for side in ours:
            np.testing.assert_allclose(side.first_results, theirs.first_results, rtol=1e-3)
        cells = (f"{x.seconds * 1e3:.1f} | {theirs.seconds / x.seconds:.2f}" for x in ours)
        print(f"| {dtype} | {theirs.seconds * 1e3:.1f} |", " | ".join(cells), "|")


def start_up(library: str) -> float:
    script = f"import {library} as lib; lib.tensor(2.0, requires_grad=True).sum().backward()"
    launch = partial(subprocess.run, [sys.executable, "-c", script], check=True)
    return statistics.median(timeit.repeat(launch, number=1, repeat=5))


def main() -> None:
    ours, theirs = race(small_ops)
    np.testing.assert_allclose(ours.first_results, theirs.first_results)
    print("| Cost | xpgrad | PyTorch |\n|---|--:|--:|")
    costs = (f"{side.seconds / OPS * 1e6:.1f} µs" for side in (ours, theirs))
    print("| One op on 8 numbers, forward and backward |", " | ".join(costs), "|")
    costs = (f"{start_up(library):.2f} s" for library in LIBRARIES)
    print("| From launch to the first gradient |", " | ".join(costs), "|")
    print_second_derivatives()


if __name__ == "__main__":
    main()
