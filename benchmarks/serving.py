"""`xg.serve` on loopback: MiniLM with and without batching, and memory over many small requests.

Needs Linux, for the processes' memory. Each client sends one text, and waits for its answer.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import numpy as np

import xpgrad as xg
from xpgrad import nn

CLIENTS = 16


def model_and_input(name: str, tokens: int, bits: int) -> tuple[nn.Module, np.ndarray]:
    if name == "small":
        xg.manual_seed(0)
        model = nn.Sequential(nn.Embedding(tokens, 8), nn.GELU(), nn.Linear(8, 2))
        return model, np.arange(tokens)[None]
    from quantized import workload

    model, text, _ = workload("minilm", 1)
    return model if bits == 32 else xg.quantization.quantize(model, bits), text[:, :tokens]


@contextmanager
def serving(name: str, max_batch_size: int) -> Iterator[tuple[str, int]]:
    """The model's URL, and the server's process id."""
    command = [sys.executable, *sys.argv, "--serve", name, str(max_batch_size)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving"))
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr]).start()
            yield line.split()[1], server.pid
        finally:
            server.terminate()
            server.wait()


def send(
    url: str, name: str, x: np.ndarray, expected: np.ndarray, count: int
) -> tuple[float, float]:
    """The requests a second, and the median latency in milliseconds."""
    entry = {
        "name": name,
        "datatype": "INT64",
        "shape": x.shape,
        "data": x.tolist(),
    }
    body = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    latencies = []

    async def client() -> None:
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            for _ in range(count // CLIENTS):
                start = time.perf_counter()
                async with session.post(f"{url}/infer", data=body) as response:
                    answer = await response.read()
                latencies.append(time.perf_counter() - start)
        result = np.frombuffer(answer[-expected.nbytes :], np.float32)
        assert np.linalg.norm(result - expected.ravel()) < 0.02 * np.linalg.norm(expected)

    async def clients() -> None:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    start = time.perf_counter()
    asyncio.run(clients())
    return len(latencies) / (time.perf_counter() - start), 1000 * statistics.median(latencies)


def with_worker(pid: int) -> list[int]:
    return [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]


def resident_mib(pid: int) -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=12, help="in each text, as in a search query")
    parser.add_argument("--bits", type=int, choices=(32, 16, 8, 4), default=32)
    parser.add_argument("--requests", type=int, default=1600, help="to MiniLM")
    parser.add_argument("--small-requests", type=int, default=50_000)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        model, x = model_and_input(args.serve[0], args.tokens, args.bits)
        return xg.serve(model, (x,), port=0, max_batch_size=int(args.serve[1]))

    model, x = model_and_input("minilm", args.tokens, args.bits)
    expected, rates = model(x).numpy(), []
    for max_batch_size in (1, CLIENTS):
        with serving("minilm", max_batch_size) as (url, _):
            send(url, "tokens", x, expected, 10 * CLIENTS)
            rate, latency = send(url, "tokens", x, expected, args.requests)
        rates.append(rate)
        print(
            f"MiniLM, max_batch_size={max_batch_size:2}: {rate:6.0f} requests/s, {latency:.1f} ms"
        )
    print(
        f"Batching gives {rates[1] / rates[0]:.2f}x, with {x.shape[1]} tokens in {args.bits} bits"
    )

    model, x = model_and_input("small", args.tokens, 32)
    with serving("small", CLIENTS) as (url, pid):
        for done in range(1, 6):
            rate, _ = send(url, "input", x, model(x).numpy(), args.small_requests // 5)
            server, worker = map(resident_mib, with_worker(pid))
            print(
                f"{done * args.small_requests // 5:6} small requests, {rate:5.0f} a second: "
                f"server {server:.1f} MiB, worker {worker:.1f} MiB"
            )


if __name__ == "__main__":
    main()
