"""The CPU kernels beside PyTorch's: float32 matrix products, layers, optimizers and more.

Layers run forward and backward. `kernels.py conv norm` runs only the rows with those words in their
names, and `--close` those where PyTorch comes closest. `--cpu-time` compares CPU time on one
thread, which is steady enough to tune by even on a busy machine.
"""

import argparse
import ctypes
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import matmul
from typing import Any

import numpy as np
import torch

import xpgrad as xg
from xpgrad.adapters.numpy.build import SOURCES, load_generated

SHAPES = [(32, 512, 128), (256, 1024, 1024), (1024, 256, 1024), (8192, 576, 64), (2048,) * 3]
IMAGES, TOKENS = (16, 64, 28, 28), (16, 128, 384)

# Each layer's maker, given a library's `nn`, and the shape of its input.
LAYERS: dict[str, tuple[Callable[[Any], Any], tuple[int, ...]]] = {
    "conv1d": (lambda nn: nn.Conv1d(64, 64, 5, padding=2), (16, 64, 500)),
    "conv2d": (lambda nn: nn.Conv2d(64, 64, 3, padding=1), IMAGES),
    "conv2d, float64": (lambda nn: nn.Conv2d(64, 64, 3, padding=1).double(), IMAGES),
    "conv3d": (lambda nn: nn.Conv3d(16, 32, 3, padding=1), (4, 16, 12, 16, 16)),
    "transposed conv": (lambda nn: nn.ConvTranspose2d(64, 32, 4, 2, 1), IMAGES),
    "conv, 4 groups": (lambda nn: nn.Conv2d(64, 64, 3, padding=1, groups=4), IMAGES),
    "conv, 8 groups": (lambda nn: nn.Conv2d(64, 64, 3, padding=1, groups=8), IMAGES),
    "conv, 16 groups": (lambda nn: nn.Conv2d(64, 64, 3, padding=1, groups=16), IMAGES),
    "depthwise conv 3x3": (lambda nn: nn.Conv2d(64, 64, 3, padding=1, groups=64), IMAGES),
    "depthwise conv 7x7": (lambda nn: nn.Conv2d(64, 64, 7, padding=3, groups=64), IMAGES),
    "depthwise conv, stride 2": (lambda nn: nn.Conv2d(64, 64, 3, 2, 1, groups=64), IMAGES),
    "depthwise conv, 2 each": (lambda nn: nn.Conv2d(64, 128, 3, padding=1, groups=64), IMAGES),
    "batch norm": (lambda nn: nn.BatchNorm2d(64), IMAGES),
    "batch norm, evaluation": (lambda nn: nn.BatchNorm2d(64).eval(), IMAGES),
    "group norm": (lambda nn: nn.GroupNorm(8, 64), IMAGES),
    "instance norm": (lambda nn: nn.InstanceNorm2d(64, affine=True), IMAGES),
    "layer norm": (lambda nn: nn.LayerNorm(384), TOKENS),
    "RMS norm": (lambda nn: nn.RMSNorm(384), TOKENS),
    "max pool 1d": (lambda nn: nn.MaxPool1d(2), (16, 64, 500)),
    "max pool 2d": (lambda nn: nn.MaxPool2d(3, 2, 1), IMAGES),
    "max pool 3d": (lambda nn: nn.MaxPool3d(2), (4, 16, 12, 32, 32)),
    "average pool": (lambda nn: nn.AvgPool2d(2), IMAGES),
    "adaptive pool to 1": (lambda nn: nn.AdaptiveAvgPool2d(1), IMAGES),
    "adaptive pool to 5": (lambda nn: nn.AdaptiveAvgPool2d(5), IMAGES),
    "adaptive max pool": (lambda nn: nn.AdaptiveMaxPool2d(1), IMAGES),
    "upsample, nearest": (lambda nn: nn.Upsample(scale_factor=2), IMAGES),
    "upsample, bilinear": (lambda nn: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGES),
    "reflection pad": (lambda nn: nn.ReflectionPad2d(1), IMAGES),
    "channel dropout": (lambda nn: nn.Dropout2d(), IMAGES),
    **{
        f"activation {name}": (lambda nn, name=name: getattr(nn, name)(), IMAGES)
        for name in ("LeakyReLU", "ReLU6", "ELU", "SiLU", "Mish", "Hardswish", "Softplus", "PReLU")
    },
    **{
        name: (lambda nn, name=name: getattr(nn, name)(), (2048, 256))
        for name in ("MSELoss", "L1Loss", "HuberLoss", "BCEWithLogitsLoss", "NLLLoss")
    },
    "CrossEntropyLoss, smoothed": (
        lambda nn: nn.CrossEntropyLoss(label_smoothing=0.1),
        (512, 1000),
    ),
}
OPTIMIZERS = "NAdam", "RAdam", "Adamax", "Adafactor", "Muon"
CLOSE = (
    "float64", "depthwise conv 3x3", "stride 2", "evaluation", "group norm", "pool 3d", "pool to 5",
    "adaptive max", "upsample", "reflection", "dropout", "PReLU", "L1", "Huber", "NLL", "interp",
    "embedding", *OPTIMIZERS,
)  # fmt: skip


def seconds(call: Callable[[], Any], clock: Callable[[], float]) -> float:
    time.sleep(0.2 * (clock is time.perf_counter))  # until the other's threads stop spinning
    calls = max(1, int(0.02 / min(timeit.repeat(call, timer=clock, number=1, repeat=2))))
    return min(timeit.repeat(call, timer=clock, number=calls, repeat=7)) / calls


def step(library: Any, name: str, channels_last: bool) -> Callable[[], None]:
    """One pass forward and backward. The gradient that comes back is laid out as the input is."""
    (make, shape), rng = LAYERS[name], np.random.default_rng(0)

    def data(shape: tuple[int, ...]) -> Any:
        values = np.asarray(rng.standard_normal(shape), "f8" if "float64" in name else "f4")
        if channels_last:
            values = np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1)
        return library.asarray(values)

    layer, inputs = make(library.nn), [data(shape).requires_grad_()]
    if "NLL" in name or "CrossEntropy" in name:
        inputs.append(library.asarray(rng.integers(shape[1], size=shape[0])))
    elif "Loss" in name:
        inputs.append(library.asarray(rng.random(shape, np.float32)))
    gradient = data(tuple(layer(*inputs).shape))

    def run() -> None:
        inputs[0].grad = None
        layer.zero_grad()
        layer(*inputs).backward(gradient)

    return run


def optimizer_step(name: str, library: Any) -> Callable[[], None]:
    weights = [library.nn.Linear(*sides).weight for sides in ((256, 1024), (1024, 256), (256, 256))]
    for weight in weights:
        weight.grad = library.asarray(np.random.default_rng(0).random(weight.shape, np.float32))
    return getattr(library.optim, name)(weights).step


def interpolation(library: Any) -> Callable[[], None]:
    """PyTorch has no `interp`, so it runs the usual few lines that stand in for one."""
    rng = np.random.default_rng(0)
    arrays = rng.random(100_000), np.sort(rng.random(1000)), rng.random(1000)
    x, knots, heights = map(library.asarray, arrays)
    x.requires_grad_(), heights.requires_grad_()

    def by_hand(x: Any, knots: Any, heights: Any) -> Any:
        x = x.clamp(knots[0], knots[-1])
        i = (torch.searchsorted(knots, x, right=True) - 1).clamp(max=len(knots) - 2)
        return heights[i] + (heights.diff() / knots.diff())[i] * (x - knots[i])

    def run() -> None:
        x.grad = heights.grad = None
        (np.interp if library is xg else by_hand)(x, knots, heights).sum().backward()

    return run


# The rows that are not a layer's pass. Given a library, each returns the call to time.
OTHERS: dict[str, Callable[[Any], Callable[[], Any]]] = {
    "np.interp": interpolation,
    "initialising an embedding": lambda library: partial(library.nn.Embedding, 20_000, 256),
    **{f"{name} step": partial(optimizer_step, name) for name in OPTIMIZERS},
}


def makers(name: str) -> list[Callable[[Any], Callable[[], Any]]]:
    """A row's maker of calls, and for images a second one with the channels last."""
    if name in OTHERS:
        return [OTHERS[name]]
    layouts = (False, True) if len(LAYERS[name][1]) > 3 else (False,)
    return [partial(step, name=name, channels_last=last) for last in layouts]


MULTIPLY_ADDS = """
#include "%s"
#pragma GCC optimize "fp-contract=fast"
#pragma STDC FP_CONTRACT ON
KERNEL multiply_adds(int rounds, float *out) { /* returns the operations in a round */
    vec sums[12], factor = splat(out[0]);
    UNROLL for (int i = 0; i < 12; i++) sums[i] = splat(i);
    for (int round = 0; round < rounds; round++)
        UNROLL for (int i = 0; i < 12; i++) sums[i] = sums[i] * factor + factor;
    UNROLL for (int i = 0; i < 12; i++) out[1] += sum_of_lanes(sums[i]);
    return 2 * 12 * LANES;
}
"""


def peak_rate(clock: Callable[[], float]) -> float:
    """The GFLOP/s of fused multiply-adds (FMA) that touch no memory, on the kernels' threads."""
    code = load_generated(MULTIPLY_ADDS % (SOURCES / "simd.h").as_posix())
    threads, out = xg.get_num_threads(), (ctypes.c_float * 2)(0.5)
    rounds = 50_000_000  # so many that waking the threads does not count
    with ThreadPoolExecutor(threads) as pool:
        work = code.multiply_adds, [rounds] * threads, [out] * threads
        taken = seconds(lambda: list(pool.map(*work)), clock)
    return 1e-9 * threads * rounds * code.multiply_adds(0, out) / taken


def products(clock: Callable[[], float]) -> None:
    rng = np.random.default_rng(0)
    peak = peak_rate(clock)
    share = f"xpgrad, of the FMA peak of {peak:.0f}"
    print(f"| GFLOP/s at rows, depth, columns | xpgrad | NumPy | PyTorch | {share} |")
    print("|---|--:|--:|--:|--:|")
    for rows, depth, columns in SHAPES:
        a, b = rng.random((rows, depth), np.float32), rng.random((depth, columns), np.float32)
        calls = (partial(matmul, lib.asarray(a), lib.asarray(b)) for lib in (xg, np, torch))
        rates = [2e-9 * rows * depth * columns / seconds(call, clock) for call in calls]
        cells = [*(f"{rate:.0f}" for rate in rates), f"{rates[0] / peak:.0%}"]
        print(f"| {rows}, {depth}, {columns} |", " | ".join(cells), "|")
    print()


def layers(names: list[str], clock: Callable[[], float]) -> None:
    print(
        "| Layer | xpgrad, ms | PyTorch, ms | Speed-up | With channels last |\n|---|" + "--:|" * 4
    )
    for name in names:
        times = [[seconds(make(lib), clock) for lib in (xg, torch)] for make in makers(name)]
        cells = [f"{1e3 * t:.2f}" for t in times[0]] + [f"{b / a:.2f}" for a, b in times] + [""]
        print(f"| {name} |", " | ".join(cells[:4]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--close", action="store_true")
    options = parser.parse_args()
    words = CLOSE if options.close else options.words
    clock = time.process_time if options.cpu_time else time.perf_counter
    if options.cpu_time:
        xg.set_num_threads(1)
        torch.set_num_threads(1)
    if not words:
        products(clock)
    layers([name for name in LAYERS | OTHERS if any(word in name for word in words or [""])], clock)


if __name__ == "__main__":
    main()
