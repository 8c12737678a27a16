"""`xg.compile` beside PyTorch eager, `torch.compile` and, for the perceptrons, `jax.jit`."""

import argparse
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from models import TASKS
from training import make_step, set_up
from turns import WARM_UP_CALLS, race_entrants

JAX_ACTIVATIONS = {"tiny": "tanh", "mlp": "relu"}
HEADINGS = (
    "Model", "`xg.compile`", "xpgrad eager", "PyTorch eager", "`torch.compile`", "`jax.jit`",
    "Speed-up", "MiB", "Least of the peers, MiB", "Warm-up, s",
)  # fmt: skip


def whole_step(xg: ModuleType, name: str, scale: int) -> Callable[[], float]:
    return make_step(xg, name, scale, compiler=xg.compile)


def model_and_update(torch: ModuleType, name: str, scale: int) -> Callable[[], float]:
    """Compiled apart, as PyTorch's manual advises."""
    task, (model, draws) = TASKS[name], set_up(torch, name, scale)
    optimizer = getattr(torch.optim, task.optimizer)(model.parameters(), **task.options)
    loss_of = torch.compile(lambda x, y: torch.nn.functional.cross_entropy(model(x), y))
    update = torch.compile(optimizer.step)
    batches = itertools.cycle([[*map(torch.asarray, draw)] for draw in draws])

    def step() -> float:
        optimizer.zero_grad()
        loss = loss_of(*next(batches))
        loss.backward()
        update()
        return loss.item()

    return step


def jitted(jax: ModuleType, name: str, scale: int) -> Callable[[], float]:
    import optax

    import xpgrad

    model, draws = set_up(xpgrad, name, scale)
    layers = jax.device_put([(m.weight.numpy().T, m.bias.numpy()) for m in list(model)[::2]])
    optimizer = optax.adam(TASKS[name].options["lr"])
    state, batches = (layers, optimizer.init(layers)), itertools.cycle(jax.device_put(draws))

    def loss_of(layers: Any, x: Any, y: Any) -> Any:
        for weight, bias in layers[:-1]:
            x = getattr(jax.nn, JAX_ACTIVATIONS[name])(x @ weight + bias)
        weight, bias = layers[-1]
        return optax.softmax_cross_entropy_with_integer_labels(x @ weight + bias, y).mean()

    @jax.jit(donate_argnums=0)
    def train(state: Any, x: Any, y: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(state[0], x, y)
        updates, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    def step() -> float:
        nonlocal state
        state, loss = train(state, *next(batches))
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["tiny", "mlp", "cnn", "gpt", "llama", "lstm"]
    parser.add_argument("models", nargs="*", default=usual, help=", ".join(TASKS))
    parser.add_argument("--scale", type=int, default=1, help="multiplies the batch size")
    args = parser.parse_args()
    print(f"| {' | '.join(HEADINGS)} |\n|---|{'--:|' * (len(HEADINGS) - 1)}")
    for name in args.models:
        entrants = [
            ("xpgrad", whole_step),
            ("xpgrad", make_step),
            ("torch", make_step),
            ("torch", model_and_update),
            *[("jax", jitted)] * (name in JAX_ACTIVATIONS),
        ]
        results = race_entrants([(*entrant, (name, args.scale)) for entrant in entrants])
        ours, _, *peers = results
        for other in results[1:]:
            np.testing.assert_allclose(ours.first_results, other.first_results, rtol=1e-3)
        times = [f"{result.seconds * 1e3:.3g}" for result in results] + [""] * (5 - len(results))
        print(
            f"| {name} | {' | '.join(times)} | {min(p.seconds for p in peers) / ours.seconds:.2f} "
            f"| {ours.peak_mib:.0f} | {min(p.peak_mib for p in peers):.0f} "
            f"| {ours.first_seconds - WARM_UP_CALLS * ours.seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
