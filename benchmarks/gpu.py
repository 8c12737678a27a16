"""On a GPU, beside PyTorch: whole training steps, eager and compiled, and each memory-bound kernel.

TF32 is off on both sides. With `--device cpu --scale 1 --rows 512`, it only tries out its own code.
"""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from models import TASKS
from training import make_step
from turns import race

import xpgrad as xg

WIDTH, CALLS, REPEATS = 1024, 10, 5
TABLES = ("compiled", "eager", "kernels")
TARGETS = {False: 1.0, True: 1.2}  # eager and compiled


class Step:
    """A training step that knows how much device memory its library has taken from the driver."""

    def __init__(
        self, lib: ModuleType, name: str, scale: int, device: str, half: str | None, compiled: bool
    ) -> None:
        if lib is not xg:
            lib.backends.cudnn.allow_tf32 = False
        self.lib, self.device = lib, device
        self.step = make_step(lib, name, scale, device, half, lib.compile if compiled else None)

    def __call__(self) -> float:
        return self.step()  # it reads the loss, and so waits for the device

    def peak_mib(self) -> float:
        if self.device == "cpu":
            return float("nan")
        if self.lib is not xg:
            return self.lib.cuda.max_memory_reserved() / 2**20
        import cupy

        return cupy.get_default_memory_pool().total_bytes() / 2**20  # the pool never shrinks


def race_steps(models: list[str], scale: int, device: str, compiled: bool) -> None:
    title = "xg.compile beside torch.compile" if compiled else "Eager steps"
    print(f"\n{title}, for which the target is a speed-up of {TARGETS[compiled]}:\n")
    print(
        "| Model | Batch | Precision | xpgrad, ms | PyTorch, ms | Speed-up "
        "| xpgrad, MiB | PyTorch, MiB | Memory ratio |"
    )
    print("|---|--:|---|--:|--:|--:|--:|--:|--:|")
    for name in models:
        for half, tolerance in [(None, 1e-3), ("bfloat16", 3e-2)]:
            ours, theirs = race(Step, name, scale, device, half, compiled)
            np.testing.assert_allclose(ours.first_results, theirs.first_results, rtol=tolerance)
            print(
                f"| {name} | {TASKS[name].batch * scale} | {half or 'float32'} "
                f"| {ours.seconds * 1e3:.2f} | {theirs.seconds * 1e3:.2f} "
                f"| {theirs.seconds / ours.seconds:.2f} | {ours.peak_mib:.0f} "
                f"| {theirs.peak_mib:.0f} | {ours.peak_mib / theirs.peak_mib:.2f} |",
                flush=True,
            )


class Kernel(NamedTuple):
    """`call(F, x, w, labels)` gets a large x, a vector for its axis 1, and a label for each row.

    `forward` and `backward` count the arrays of x's size that the op has to read or write once.
    """

    call: Callable[..., Any]
    forward: float
    backward: float
    on_images: bool = False


KERNELS = {
    "add": Kernel(lambda F, x, w, labels: x + x, 2, 0),
    "relu": Kernel(lambda F, x, w, labels: F.relu(x), 2, 3),
    "gelu": Kernel(lambda F, x, w, labels: F.gelu(x), 2, 3),
    "dropout": Kernel(lambda F, x, w, labels: F.dropout(x, 0.1), 2, 2),
    "softmax": Kernel(lambda F, x, w, labels: F.softmax(x, -1), 2, 3),
    "cross_entropy": Kernel(lambda F, x, w, labels: F.cross_entropy(x, labels % WIDTH), 1, 2),
    "layer_norm": Kernel(lambda F, x, w, labels: F.layer_norm(x, (WIDTH,), w, w), 2, 3),
    "rms_norm": Kernel(lambda F, x, w, labels: F.rms_norm(x, (WIDTH,), w), 2, 3),
    "embedding": Kernel(lambda F, x, w, labels: F.embedding(labels, x), 2, 2),
    # The statistics need a pass of their own.
    "batch_norm": Kernel(lambda F, x, w, _: F.batch_norm(x, None, None, w, w, True), 3, 5, True),
    "max_pool2d": Kernel(lambda F, x, w, labels: F.max_pool2d(x, 2), 1.25, 1.25, True),
    "avg_pool2d": Kernel(lambda F, x, w, labels: F.avg_pool2d(x, 2), 1.25, 1.25, True),
}
ADAM_ARRAYS = 7  # it reads the parameter, its gradient and two moments, and writes three


def seconds_of(call: Callable[[], Any], lib: ModuleType, device: str) -> float:
    wait = (lambda: None) if device == "cpu" else lib.cuda.synchronize
    call()  # which compiles
    times = []
    for _ in range(REPEATS):
        wait()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        wait()
        times.append((time.perf_counter() - start) / CALLS)
    return statistics.median(times)


def run_backward(out: Any, g: Any, x: Any, w: Any) -> None:
    x.grad = w.grad = None
    out.backward(g, retain_graph=True)


def rates_of(lib: ModuleType, numbers: np.ndarray, dtype: str, device: str) -> dict[str, float]:
    """For each kernel, the bytes that it has to move in a second."""
    seconds, rates = partial(seconds_of, lib=lib, device=device), {}
    data = lib.asarray(numbers, device=device).to(getattr(lib, dtype))
    size = numbers.size * data.dtype.itemsize
    labels = lib.arange(len(numbers), device=device) * 7 % len(numbers)
    for name, kernel in KERNELS.items():
        x = data.reshape((-1, 64, 32, 32)) if kernel.on_images else data
        x = x.detach().requires_grad_()
        w = lib.ones(x.shape[1], dtype=x.dtype, device=device, requires_grad=True)
        forward = partial(kernel.call, lib.nn.functional, x, w, labels)
        rates[name] = kernel.forward * size / seconds(forward)
        if kernel.backward:
            backward = partial(run_backward, forward(), forward().detach(), x, w)
            rates[f"{name}, backward"] = kernel.backward * size / seconds(backward)
    parameter = (data + 0).requires_grad_()
    parameter.grad = data
    rates["AdamW"] = ADAM_ARRAYS * size / seconds(lib.optim.AdamW([parameter], fused=True).step)
    return rates


def copy_rate(numbers: np.ndarray, device: str) -> float:
    """The bandwidth that can be reached: that of a plain copy, which reads and writes."""
    source = xg.asarray(numbers, device=device).array
    return (
        2 * source.nbytes / seconds_of(partial(source.copy().__setitem__, ..., source), xg, device)
    )


def race_kernels(libraries: list[ModuleType], rows: int, device: str) -> None:
    numbers = np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32)
    bandwidth, columns = copy_rate(numbers, device), {}
    print(
        f"\nShares of the bandwidth of a copy ({bandwidth / 1e9:.0f} GB/s), on {rows} x {WIDTH}:\n"
    )
    for dtype in ("float32", "bfloat16"):
        for lib in libraries:
            columns[f"{lib.__name__}, {dtype}"] = rates_of(lib, numbers, dtype, device)
    print(f"| Kernel | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in columns["xpgrad, float32"]:
        shares = (f"{rates[name] / bandwidth:.0%}" for rates in columns.values())
        print(f"| {name} | {' | '.join(shares)} |")


def find_pytorch(device: str) -> ModuleType | None:
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    return torch if torch and (device == "cpu" or torch.cuda.is_available()) else None


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mlp", "cnn", "gpt"], help=", ".join(TASKS))
    parser.add_argument("--scale", type=int, default=16, help="multiplies the batch size")
    parser.add_argument("--rows", type=int, default=1 << 16, help="of the kernels' input: 64 n")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--table", choices=TABLES, action="append", help="default: all")
    args = parser.parse_args(arguments)
    try:
        xg.zeros(1, device=args.device)
    except xg.DeviceError as error:
        parser.exit(1, f"No GPU is available, so nothing was measured. {error}\n")
    torch = find_pytorch(args.device)
    for table in args.table or TABLES:
        if table == "kernels":
            race_kernels([xg, torch] if torch else [xg], args.rows, args.device)
        elif torch:
            race_steps(args.models, args.scale, args.device, table == "compiled")
        else:
            print(f"PyTorch with CUDA is not installed, so the {table} steps are not compared.")


if __name__ == "__main__":
    main()
