"""Train a small convolutional network on the handwritten digits that ship with scikit-learn."""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.nn import functional as F

BATCH_SIZE = 64
LEARNING_RATE = 3e-3


def load_data() -> list[xg.Tensor]:
    """Training images, test images, training labels and test labels. A fifth is held out."""
    digits = load_digits()
    images = digits.images[:, None].astype(np.float32) / 16  # (1797, 1, 8, 8), from 0 to 1
    parts = train_test_split(
        images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    return [xg.tensor(part) for part in parts]


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False),  # batch norm has a bias of its own
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),  # from 8 x 8 pixels to 4 x 4
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(model: nn.Module, images: xg.Tensor, labels: xg.Tensor, epochs: int) -> None:
    optimizer = optim.AdamW(model.parameters())
    model.train()
    progress = trange(epochs, desc="training", unit="epoch")
    for epoch in progress:
        # Large steps at first, and small ones at the end to settle in.
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * math.cos(math.pi / 2 * epoch / epochs)
        order = xg.random.permutation(len(images), device=images.device)
        total = 0.0
        for start in range(0, len(images), BATCH_SIZE):
            batch = order[start : start + BATCH_SIZE]
            loss = F.cross_entropy(model(images[batch]), labels[batch], label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        progress.set_postfix(loss=f"{total / len(images):.3f}")


@xg.no_grad()
def accuracy(model: nn.Module, images: xg.Tensor, labels: xg.Tensor) -> float:
    model.eval()  # dropout stops, and batch norm uses what it saw in training
    return (model(images).argmax(axis=1) == labels).mean().item()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--epochs", type=int, default=15, help="passes over the training images")
    parser.add_argument("--seed", type=int, default=0, help="fixes the weights and the batches")
    parser.add_argument("--checkpoint", type=Path, help="keep the trained weights in this file")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {args.epochs}")
    if args.checkpoint and (args.checkpoint.is_dir() or not args.checkpoint.parent.is_dir()):
        parser.error(f"--checkpoint must be a file in an existing directory, not {args.checkpoint}")
    return args


def main() -> None:
    args = parse_arguments()
    xg.manual_seed(args.seed)
    model = make_model().to(device=args.device)
    train_images, test_images, train_labels, test_labels = (
        part.to(device=args.device) for part in load_data()
    )
    print(f"{len(train_images)} training and {len(test_images)} test images, on {args.device}")
    train(model, train_images, train_labels, args.epochs)

    # Testing a fresh model shows that the checkpoint holds all that was learned.
    restored = make_model().to(device=args.device)
    with tempfile.TemporaryDirectory() as scratch:
        path = args.checkpoint or Path(scratch, "digits.safetensors")
        xg.save(model.state_dict(), path)
        restored.load_state_dict(xg.load(path))
    print(f"saved and reloaded {args.checkpoint or 'a temporary checkpoint'}")
    print(f"test accuracy: {accuracy(restored, test_images, test_labels):.1%}")


if __name__ == "__main__":
    try:
        main()
    except (xg.DeviceError, OSError) as error:
        sys.exit(f"error: {error}")
