"""The GPT on one rank and on two, each on one core, beside PyTorch's wrapper on gloo.

Run it with plain `python`: it starts MPICH's `mpiexec` on itself, on loopback. It needs Linux.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from models import TASKS

LAUNCH = ["-hosts", "127.0.0.1", "-iface", "lo", "-launcher", "fork", "-n", "2"]
ONE_CORE = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
SETUPS = {
    "xpgrad": ("xpgrad", "eager"),
    "xpgrad, sharded": ("xpgrad", "sharded"),
    "xpgrad, compiled": ("xpgrad", "compiled"),
    "PyTorch, gloo": ("torch", "eager"),
}
# Assumed, not measured: the seconds for one message, and each rank's bytes a second.
NETWORKS = {"100 Gb/s, 2 µs": (2e-6, 12.5e9), "10 Gb/s, 30 µs": (30e-6, 1.25e9)}
WARM_UP_STEPS, TURN_STEPS, MIB = 4, 4, 2**20

Step = Callable[[], float]


def make_step(lib: ModuleType, name: str, mode: str, part: slice, wraps: bool) -> tuple[Step, Any]:
    """A step on this part of two batches, and its optimizer."""
    task, rng = TASKS[name], np.random.default_rng(0)
    lib.manual_seed(0)
    model = task.build(lib)
    if wraps and lib.__name__ == "torch":
        model = lib.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif wraps:
        model = lib.distributed.DistributedDataParallel(model)
    kind = getattr(lib.optim, task.optimizer)
    if wraps and mode == "sharded":
        optimizer = lib.distributed.ShardedOptimizer(kind, model.parameters(), **task.options)
    else:
        optimizer = kind(model.parameters(), **task.options)
    x, y = task.draw_batch(rng, 2)
    x, y = lib.asarray(x[part]), lib.asarray(y.reshape(len(x), -1)[part].ravel())

    def step(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        loss = lib.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    run = lib.compile(step) if mode == "compiled" else step
    return lambda: run(x, y).item(), optimizer


def seconds_of(call: Callable[[], Any], barrier: Callable[[], Any], count: int) -> float:
    barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def state_mib(optimizer: Any) -> float:
    arrays = [x for state in optimizer.state.values() for x in state.values()]
    return sum(x.nbytes for x in arrays if getattr(x, "ndim", 0)) / MIB


def measure(setup: str, folder: Path, name: str, turns: int) -> None:
    """On each rank. The cases take turns, so that a drift in speed touches all alike."""
    (library, mode), rank, batch = SETUPS[setup], int(os.environ["PMI_RANK"]), TASKS[name].batch
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    lib = __import__(library)
    if library == "torch":
        lib.distributed.init_process_group("gloo", (folder / "store").as_uri(), None, 2, rank)
    else:
        lib.distributed.init()
    barrier = lib.distributed.barrier
    cases = {
        "alone": make_step(lib, name, mode, slice(batch), False),
        "split": make_step(lib, name, mode, slice(rank, batch, 2), True),
        "doubled": make_step(lib, name, mode, slice(rank, None, 2), True),
    }
    steps = {case: step for case, (step, _) in cases.items()}
    losses = {case: [step() for _ in range(WARM_UP_STEPS)] for case, step in steps.items()}
    if rank:
        steps["alone"] = lambda: 0.0
    times = [[seconds_of(s, barrier, TURN_STEPS) for s in steps.values()] for _ in range(turns)]
    found = dict(zip(steps, map(statistics.median, zip(*times, strict=True)), strict=True))
    found |= {"losses": losses, "state": [state_mib(cases[x][1]) for x in ("alone", "split")]}
    if setup == "xpgrad":
        found |= measure_messages(lib, cases["split"][1].param_groups[0]["params"])
    (folder / f"{rank}.json").write_text(json.dumps(found))
    barrier()
    if library == "torch":
        lib.distributed.destroy_process_group()


def measure_messages(xg: Any, parameters: list[Any]) -> dict[str, float]:
    from xpgrad.distributed.buckets import in_buckets

    def seconds(x: Any) -> float:
        call, barrier = lambda: xg.distributed.all_reduce(x), xg.distributed.barrier
        return statistics.median(seconds_of(call, barrier, 20) for _ in range(9))

    size = sum(p.nbytes for p in parameters)
    buckets = len(in_buckets((("", p) for p in reversed(parameters)), None))
    latency, bucket = (seconds(xg.ones(n, dtype=xg.float32)) for n in (1, size // buckets // 4))
    bandwidth = size / buckets / (bucket - latency)
    return {"bytes": size, "buckets": buckets, "latency": latency, "bandwidth": bandwidth}


def launch(setup: str, args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("mpiexec"), *LAUNCH, sys.executable, __file__]
        command += [args.model, f"--turns={args.turns}", "--as-rank", setup, folder]
        subprocess.run(command, env=os.environ | ONE_CORE | {"MPIEXEC_TIMEOUT": "600"}, check=True)
        first, second = (json.loads(Path(folder, f"{rank}.json").read_text()) for rank in (0, 1))
    if args.model != "cnn":  # whose batch norm sees only a rank's own half
        halves = np.mean([x["losses"]["split"] for x in (first, second)], axis=0)
        np.testing.assert_allclose(halves, first["losses"]["alone"], rtol=1e-3)
    return first | {"state": list(map(max, first["state"], second["state"]))}


def project(found: dict[str, Any]) -> None:
    """The cost model of docs/scaling.md, which gives no credit for overlap."""
    size, buckets, latency, bandwidth = map(found.get, ("bytes", "buckets", "latency", "bandwidth"))

    def exchange(ranks: int, message: float = 0, rate: float = math.inf) -> float:
        waiting = buckets * math.log2(ranks) * (latency + 3 * message)
        return waiting + 2 * (1 - 1 / ranks) * size * (1 / bandwidth + 1 / rate)

    compute = found["doubled"] - exchange(2)
    print(
        f"\nMeasured: C = {compute * 1e3:.1f} ms, S = {size / 1e6:.1f} MB, B = {buckets}, "
        f"L = {latency * 1e6:.0f} µs, W = {bandwidth / 1e9:.2f} GB/s.\n"
    )
    print("| Ranks | " + " | ".join(f"Projected speed-up on {x}" for x in NETWORKS) + " |")
    print("|--:" * (1 + len(NETWORKS)) + "|")
    for ranks in (8, 32, 128, 512, 1024):
        shares = [found["alone"] / (compute + exchange(ranks, *x)) for x in NETWORKS.values()]
        print(f"| {ranks:,} | " + " | ".join(f"{ranks * x:.1f} ({x:.0%})" for x in shares) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="gpt", choices=TASKS)
    parser.add_argument("--turns", type=int, default=7, help="of which the median counts")
    parser.add_argument("--only", nargs="+", default=SETUPS, choices=SETUPS, metavar="SETUP")
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        return measure(args.as_rank[0], Path(args.as_rank[1]), args.model, args.turns)
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("error: the benchmark needs two cores")
    batch, results = TASKS[args.model].batch, {}
    print(
        f"| | 1 rank of {batch}, ms | 2 ranks of {batch // 2}, ms | Speed-up "
        f"| 2 ranks of {batch}, ms | Speed-up | Optimizer state of a rank, MiB |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
    for setup in args.only:
        found = results[setup] = launch(setup, args)
        alone, split, doubled = (1e3 * found[case] for case in ("alone", "split", "doubled"))
        print(
            f"| {setup} | {alone:.1f} | {split:.1f} | {alone / split:.2f} | {doubled:.1f} "
            f"| {2 * alone / doubled:.2f} | {found['state'][0]:.1f} → {found['state'][1]:.1f} |",
            flush=True,
        )
    if "xpgrad" in results:
        project(results["xpgrad"])


if __name__ == "__main__":
    main()
