"""Training steps in float32 and under bfloat16 autocast, beside PyTorch eager."""

import argparse
from collections.abc import Callable
from types import ModuleType

import numpy as np
from models import TASKS
from training import make_step
from turns import race_entrants

RUNNERS = {
    "`xg.compile`": ("xpgrad", True),
    "xpgrad eager": ("xpgrad", False),
    "PyTorch eager": ("torch", False),
}


def step_of(lib: ModuleType, name: str, half: str | None, compiles: bool) -> Callable[[], float]:
    return make_step(lib, name, 1, half=half, compiler=lib.compile if compiles else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["tiny", "mlp", "cnn", "gpt", "llama"]
    parser.add_argument("models", nargs="*", default=usual, help=", ".join(TASKS))
    print(f"| float32 → bfloat16, ms | {' | '.join(RUNNERS)} |\n|---|{'--:|' * len(RUNNERS)}")
    for name in parser.parse_args().models:
        results = race_entrants([
            (library, step_of, (name, half, compiles))
            for library, compiles in RUNNERS.values() for half in (None, "bfloat16")
        ])  # fmt: skip
        for result in results:
            np.testing.assert_allclose(result.first_results, results[-2].first_results, rtol=2e-2)
        times = [f"{result.seconds * 1e3:.3g}" for result in results]
        pairs = map(" → ".join, zip(times[::2], times[1::2], strict=True))
        print(f"| {name} | {' | '.join(pairs)} |", flush=True)


if __name__ == "__main__":
    main()
