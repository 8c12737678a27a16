"""Train a small recommender on made-up clicks, with its tables divided among the ranks.

    python examples/recommender.py
    mpiexec -n 2 python examples/recommender.py --checkpoint run.safetensors

Each user and item has a hidden taste, and a user tends to click on items whose taste is close.
Any number of ranks gives the same model, and a checkpoint resumes on any other number.
"""

import argparse
from pathlib import Path

import numpy as np

import xpgrad as xg
from xpgrad import distributed, nn, optim
from xpgrad.nn import functional as F


class Recommender(nn.Module):
    def __init__(self, users: int, items: int, width: int) -> None:
        self.users = distributed.ShardedEmbedding(users, width)
        self.items = distributed.ShardedEmbedding(items, width)
        self.head = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 1))
        for table in (self.users, self.items):
            table.weight.data *= 0.1

    def forward(self, users: np.ndarray, items: np.ndarray) -> xg.Tensor:
        """The log-odds of a click, for each pair of a user and an item."""
        match = self.users(users) * self.items(items)
        return match.sum(axis=1) + self.head(match)[:, 0]


def clicks(step: int, options: argparse.Namespace) -> list[np.ndarray]:
    """This rank's part of a step's batch: users, items, and whether each user clicked."""
    rng = np.random.default_rng(step)
    users, items = (rng.integers(n, size=options.batch) for n in (options.users, options.items))
    clicked = rng.logistic(size=options.batch) < 6 * np.cos(users - 2.0 * items)
    columns = users, items, clicked.astype(np.float32)
    return [x[distributed.rank() :: distributed.world_size()] for x in columns]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    sizes = {"users": 5000, "items": 1000, "width": 8, "batch": 2048, "steps": 200}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--checkpoint", type=Path, help="resume from this file, and save to it")
    options = parser.parse_args()

    distributed.init()
    xg.manual_seed(0)
    net = Recommender(options.users, options.items, options.width)
    model = distributed.DistributedDataParallel(net)
    sparse = optim.SparseAdam([net.users.weight, net.items.weight], lr=0.03)
    dense = optim.Adam(net.head.parameters())
    parts, done = {"model": model, "sparse": sparse, "dense": dense}, 0
    if options.checkpoint and options.checkpoint.exists():
        saved = xg.load(options.checkpoint)
        done = saved.pop("step")
        for name, part in parts.items():
            part.load_state_dict(saved.pop(name))

    for step in range(done + 1, options.steps + 1):
        users, items, clicked = clicks(step, options)
        model.zero_grad()
        total = F.binary_cross_entropy_with_logits(model(users, items), clicked, reduction="sum")
        # The ranks' batches may differ in size. The mean of these losses is the whole batch's.
        loss = total * distributed.world_size() / options.batch
        loss.backward()
        sparse.step()
        dense.step()
        if step % 50 == 0 or step == options.steps:
            mean = distributed.all_reduce(loss.detach(), "mean")
            if distributed.rank() == 0:
                print(f"step {step}: loss {mean:.4f}")
            if options.checkpoint:
                states = {name: part.state_dict() for name, part in parts.items()}
                distributed.save(states | {"step": step}, options.checkpoint)


if __name__ == "__main__":
    main()
