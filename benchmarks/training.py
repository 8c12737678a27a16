"""Whole training steps beside PyTorch eager, from the same weights and batches."""

import argparse
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import numpy as np
from models import TASKS
from turns import print_heading, print_row, race


def set_up(lib: ModuleType, name: str, scale: int) -> tuple[Any, list[Any]]:
    """The model with its seeded weights, and four batches."""
    task, rng = TASKS[name], np.random.default_rng(0)
    model = task.build(lib)
    state = model.state_dict()
    for key, parameter in model.named_parameters():
        spread = np.prod(parameter.shape[1:]) ** -0.5 / 2 if parameter.ndim > 1 else 0.05
        centre = float(parameter.ndim == 1 and key.endswith("weight"))
        state[key] = lib.asarray(rng.normal(centre, spread, parameter.shape).astype(np.float32))
    model.load_state_dict(state)
    return model, [task.draw_batch(rng, scale) for _ in range(4)]


def make_step(
    lib: ModuleType,
    name: str,
    scale: int,
    device: str = "cpu",
    half: str | None = None,
    compiler: Callable[[Any], Any] | None = None,
) -> Callable[[], float]:
    task, (model, draws) = TASKS[name], set_up(lib, name, scale)
    model.to(device)
    optimizer = getattr(lib.optim, task.optimizer)(model.parameters(), **task.options)
    batches = itertools.cycle([[lib.asarray(x, device=device) for x in draw] for draw in draws])
    precision = nullcontext() if half is None else lib.amp.autocast(device, getattr(lib, half))

    def train(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        with precision:
            loss = lib.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    step = compiler(train) if compiler else train
    return lambda: step(*next(batches)).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--scale", type=int, default=1, help="multiplies the batch size")
    args = parser.parse_args()
    print_heading()
    for name in args.models:
        ours, theirs = race(make_step, name, args.scale)
        np.testing.assert_allclose(ours.first_results, theirs.first_results, rtol=1e-3)
        print_row(name, TASKS[name].batch * args.scale, ours, theirs)


if __name__ == "__main__":
    main()
