"""The fixed costs, beside PyTorch's: small ops forward and backward, and start-up."""

import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import partial
from types import ModuleType

import numpy as np
from turns import LIBRARIES, race

OPS = 1200


def small_ops(lib: ModuleType) -> Callable[[], float]:
    def run() -> float:
        start = x = lib.tensor(np.arange(8.0), requires_grad=True)
        for _ in range(OPS // 3):
            x = lib.cos(x) * 0.02 + x
        x.sum().backward()
        return start.grad.sum().item()

    return run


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


if __name__ == "__main__":
    main()
