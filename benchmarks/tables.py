"""A step on a large embedding table: beside PyTorch, and then sharded over one rank and two.

Run it with plain `python`: it starts MPICH's `mpiexec` on itself, on loopback. It needs Linux.
"""

import argparse
import json
import os
import re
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

import xpgrad as xg
from xpgrad import distributed
from xpgrad.distributed.backends import MpiLink

LAUNCH = ["-hosts", "127.0.0.1", "-iface", "lo", "-launcher", "fork", "-n"]
WIDTH, LOOKUPS, STEPS = 32, 4096, 200


def trainer(lib: ModuleType, table: Any) -> Callable[[Any], None]:
    optimizer = lib.optim.SparseAdam(table.parameters(), lr=0.01)

    def step(ids: Any) -> None:
        optimizer.zero_grad()
        ((table(ids) - 1) ** 2).sum().backward()
        optimizer.step()

    return step


def milliseconds(lib: ModuleType, step: Callable[[Any], None], rows: int, steps: int) -> float:
    """The median time of the later half of the steps, on uniformly drawn indices."""
    times = []
    for ids in np.random.default_rng(distributed.rank()).integers(rows, size=(steps, LOOKUPS)):
        start = time.perf_counter()
        step(lib.asarray(ids))
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[steps // 2 :])


def beside_pytorch(sizes: list[int]) -> None:
    import torch

    print("| Step, ms |", " | ".join(f"{rows:,} rows" for rows in sizes), "|")
    print("|---|" + "--:|" * len(sizes))
    for name, lib, wrap in (
        ("xpgrad", xg, None),
        ("xpgrad, compiled", xg, xg.compile),
        ("PyTorch", torch, None),
    ):
        times = []
        for rows in sizes:
            step = trainer(lib, lib.nn.Embedding(rows, WIDTH, sparse=True))
            times.append(milliseconds(lib, wrap(step) if wrap else step, rows, STEPS))
            del step
        print(f"| {name} |", " | ".join(f"{x:.2f}" for x in times), "|")


def peak_memory() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def as_a_rank(rows: int, folder: Path) -> None:
    distributed.init()
    xg.set_num_threads(1)
    sent, exchange = [0], MpiLink.all_to_all

    def counting(link: MpiLink, what: str, outgoing: list[np.ndarray], incoming: Any) -> Any:
        sent[0] += sum(x.nbytes for rank, x in enumerate(outgoing) if rank != distributed.rank())
        return exchange(link, what, outgoing, incoming)

    MpiLink.all_to_all = counting
    idle = peak_memory()
    step = trainer(xg, distributed.ShardedEmbedding(rows, WIDTH))
    figures = [milliseconds(xg, step, rows, STEPS), sent[0] / STEPS, peak_memory(), idle]
    largest = distributed.all_reduce(figures, "max").tolist()
    if distributed.rank() == 0:
        (folder / "figures").write_text(json.dumps(largest))


def on_ranks(ranks: int, rows: int) -> list[float]:
    """The step's milliseconds, the bytes that a rank sends in it, and its peak and idle MiB."""
    with tempfile.TemporaryDirectory() as folder:
        launcher = [Path(sys.executable).with_name("mpiexec"), *LAUNCH, str(ranks)]
        script = [sys.executable, __file__, f"--rows={rows}", f"--report-to={folder}"]
        one_core_no_gpu = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([*launcher, *script], check=True, env=os.environ | one_core_no_gpu)
        return json.loads(Path(folder, "figures").read_text())


def sharded(rows: int) -> None:
    one, two = on_ranks(1, rows), on_ranks(2, rows)
    print(f"\n| Ranks, {rows:,} rows | Step, ms | Sent by a rank, kB | Its peak MiB | Idle MiB |")
    print("|---|--:|--:|--:|--:|")
    for ranks, (step, sent, memory, idle) in enumerate((one, two), 1):
        print(f"| {ranks} | {step:.2f} | {sent / 1e3:.0f} | {memory:.0f} | {idle:.0f} |")
    print(f"\nA rank of two takes {two[2] / one[2]:.0%} of the memory of one.")
    # Of n ranks' rows, the part 1 - 1/n is on other ranks. That is a half for two.
    for ranks, sent in (("two", two[1]), ("many", 2 * two[1])):
        rate = 8 * sent / two[0] / 1e6
        print(f"On {ranks} ranks, sending takes as long as that step at {rate:.1f} Gb/s a rank.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--report-to", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.report_to:
        as_a_rank(options.rows, options.report_to)
    else:
        beside_pytorch([options.rows // 4, options.rows])
        sharded(options.rows)
