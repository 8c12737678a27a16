"""Float32 matrix products, in GFLOP/s: the C kernel beside NumPy's BLAS and PyTorch."""

import time
import timeit
from functools import partial
from operator import matmul

import numpy as np
import torch

import xpgrad as xg

SHAPES = [(32, 512, 128), (256, 1024, 1024), (1024, 256, 1024), (8192, 576, 64), (2048,) * 3]


def rate(a: object, b: object, flops: int) -> float:
    time.sleep(0.3)  # until the last library's threads have stopped spinning
    calls = max(1, int(1e10 / flops))
    return flops * calls / min(timeit.repeat(partial(matmul, a, b), number=calls, repeat=5)) / 1e9


def main() -> None:
    rng = np.random.default_rng(0)
    print("| Rows, depth, columns | xpgrad | NumPy | PyTorch |\n|---|--:|--:|--:|")
    for rows, depth, columns in SHAPES:
        a, b = rng.random((rows, depth), np.float32), rng.random((depth, columns), np.float32)
        flops = 2 * rows * depth * columns
        rates = (rate(lib.asarray(a), lib.asarray(b), flops) for lib in (xg, np, torch))
        print(f"| {rows}, {depth}, {columns} |", " | ".join(f"{r:.0f}" for r in rates), "|")


if __name__ == "__main__":
    main()
