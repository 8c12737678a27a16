"""Batches of random size and length: MiniLM requests, and training a small transformer.

The sides get the same batches, each in a process of its own, and take turns. The times include
recording and compiling, and the C compiler unless an earlier run has left its code in the cache.
"""

import argparse
import importlib
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import numpy as np

MINILM, TURNS = "sentence-transformers/all-MiniLM-L6-v2", 10
WIDTH, HEADS, LAYERS, WORDS, LONGEST = 384, 12, 6, 30522, 128

Call = Callable[[np.random.Generator], float]  # draws a batch, and returns a number to compare

_call: Call


def compiled(lib: ModuleType, function: Any) -> Any:
    return lib.compile(function, **({"dynamic": True} if lib.__name__ == "torch" else {}))


def minilm(lib: ModuleType, compiles: bool) -> Call:
    """Sentence embeddings for 1 to 8 padded texts of up to 128 tokens, with published weights."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    F = lib.nn.functional
    arrays = load_file(hf_hub_download(MINILM, "model.safetensors"))
    weights = {name: lib.asarray(x) for name, x in arrays.items()}

    def dense(x: Any, name: str) -> Any:
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        return F.layer_norm(x, (WIDTH,), weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-12)

    def embed(tokens: Any, mask: Any) -> Any:
        batch, length = tokens.shape
        x = F.embedding(tokens, weights["embeddings.word_embeddings.weight"])
        x = x + weights["embeddings.position_embeddings.weight"][:length]
        x = norm(x + weights["embeddings.token_type_embeddings.weight"][0], "embeddings.LayerNorm")
        for layer in (f"encoder.layer.{i}" for i in range(LAYERS)):
            q, k, v = (
                dense(x, f"{layer}.attention.self.{name}")
                .reshape(batch, length, HEADS, -1)
                .swapaxes(1, 2)
                for name in ("query", "key", "value")
            )
            mixed = F.scaled_dot_product_attention(q, k, v, mask[:, None, None, :])
            mixed = dense(mixed.swapaxes(1, 2).reshape(x.shape), f"{layer}.attention.output.dense")
            x = norm(x + mixed, f"{layer}.attention.output.LayerNorm")
            wide = F.gelu(dense(x, f"{layer}.intermediate.dense"))
            x = norm(x + dense(wide, f"{layer}.output.dense"), f"{layer}.output.LayerNorm")
        return F.normalize((x * mask[:, :, None]).sum(1))

    run = compiled(lib, embed) if compiles else embed

    def request(rng: np.random.Generator) -> float:
        batch, length = rng.integers(1, 9), rng.integers(4, LONGEST + 1)
        tokens = rng.integers(WORDS, size=(batch, length))
        mask = np.arange(length) < rng.integers(length // 2, length + 1, (batch, 1))
        with getattr(lib, "inference_mode", lib.no_grad)():
            return float(run(lib.asarray(tokens), lib.asarray(mask)).numpy()[0, 0])

    return request


def transformer(lib: ModuleType, compiles: bool) -> Call:
    """A step of AdamW for a causal model of 2 layers, on 8 texts of 8 to 128 tokens."""
    nn, F, words, width = lib.nn, lib.nn.functional, 256, 128
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True)
    model = nn.ModuleList([
        nn.Embedding(words, width), nn.Embedding(LONGEST, width),
        nn.TransformerEncoder(layer, 2), nn.Linear(width, words),
    ])  # fmt: skip
    start = np.random.default_rng(0)
    state = sorted(model.state_dict().items())
    model.load_state_dict({
        name: lib.asarray(0.1 * start.standard_normal(x.shape, np.float32)) for name, x in state
    })  # fmt: skip
    optimizer = lib.optim.AdamW(model.parameters())

    def loss_of(tokens: Any, following: Any) -> Any:
        length = tokens.shape[1]
        x = model[0](tokens) + model[1](lib.arange(length))
        x = model[2](x, nn.Transformer.generate_square_subsequent_mask(length), is_causal=True)
        return F.cross_entropy(model[3](x).reshape(-1, words), following.reshape(-1))

    # PyTorch compiles the loss with its backward, and the optimizer's step apart from that.
    is_apart = compiles and lib.__name__ == "torch"
    forward = compiled(lib, loss_of) if is_apart else loss_of
    update = compiled(lib, optimizer.step) if is_apart else None

    def step(tokens: Any, following: Any) -> Any:
        optimizer.zero_grad()
        loss = forward(tokens, following)
        loss.backward()
        optimizer.step() if update is None else update()
        return loss

    run = compiled(lib, step) if compiles and not is_apart else step

    def train(rng: np.random.Generator) -> float:
        text = rng.integers(words, size=(8, rng.integers(8, LONGEST + 1) + 1))
        return run(lib.asarray(text[:, :-1].copy()), lib.asarray(text[:, 1:].copy())).item()

    return train


TASKS = {
    "minilm": (minilm, [("xpgrad", True), ("xpgrad", False), ("torch", False)]),
    "training": (transformer, [("xpgrad", True), ("xpgrad", False), ("torch", True)]),
}


def _prepare(task: str, library: str, compiles: bool) -> None:
    global _call
    _call = TASKS[task][0](importlib.import_module(library), compiles)


def _take_turn(seeds: range) -> list[tuple[float, float, float]]:
    """For each call: its result, its seconds, and its seconds of CPU."""
    time.sleep(0.15)  # until the other side's threads have stopped spinning
    calls = []
    for seed in seeds:
        rng, wall, cpu = np.random.default_rng(seed), time.perf_counter(), time.process_time()
        calls.append((_call(rng), time.perf_counter() - wall, time.process_time() - cpu))
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--calls", type=int, default=500)
    args, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    print("| Task | Side | Total, s | CPU, s | Second half, s | Median, ms | Slowest, ms |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for task in args.tasks:
        sides: dict[Any, list[Any]] = {side: [] for side in TASKS[task][1]}
        with ExitStack() as stack:
            pools = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in sides}
            for side, pool in pools.items():
                pool.submit(_prepare, task, *side).result()
            for turn in range(TURNS):
                seeds = range(turn * args.calls // TURNS, (turn + 1) * args.calls // TURNS)
                for side, pool in pools.items():
                    sides[side] += pool.submit(_take_turn, seeds).result()
        for (library, compiles), calls in sides.items():
            results, wall, cpu = zip(*calls, strict=True)
            wanted = [call[0] for call in sides["xpgrad", False]]
            np.testing.assert_allclose(results[:50], wanted[:50], rtol=2e-3, atol=1e-4)
            print(
                f"| {task} | {library}, {'compiled' if compiles else 'eager'} | {sum(wall):.2f} "
                f"| {sum(cpu):.2f} | {sum(wall[len(wall) // 2 :]):.2f} "
                f"| {statistics.median(wall) * 1e3:.1f} | {max(wall) * 1e3:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
