"""Classify images with the published ResNet-18, or fine-tune it on folders of your own."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.nn import functional as F

WEIGHTS = "timm/resnet18.a1_in1k"
CLASS_NAMES = "microsoft/resnet-50"  # timm's files lack the names of ImageNet's classes
# How these weights want their images, from the config.json beside them.
SIDE, CROP_SHARE = 224, 0.95
MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Block(nn.Module):
    """Two convolutions that learn what to add to their input."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x: xg.Tensor) -> xg.Tensor:
        change = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(change + self.downsample(x))


class ResNet18(nn.Module):
    """The attributes have timm's names, so its weights load as they are."""

    def __init__(self, classes: int = 1000, width: int = 64) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.layer1 = self.stage(width, width, 1)
        self.layer2 = self.stage(width, 2 * width, 2)
        self.layer3 = self.stage(2 * width, 4 * width, 2)
        self.layer4 = self.stage(4 * width, 8 * width, 2)
        self.fc = nn.Linear(8 * width, classes)

    @staticmethod
    def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(Block(inputs, outputs, stride), Block(outputs, outputs, 1))

    def forward(self, x: xg.Tensor) -> xg.Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean(axis=(2, 3)))


def load_model(checkpoint: Path | None = None) -> tuple[ResNet18, list[str]]:
    """The published model, or one that `fine-tune` saved, with the names of its classes."""
    if checkpoint is None:
        state = xg.load(hf_hub_download(WEIGHTS, "model.safetensors"))
        config = json.loads(Path(hf_hub_download(CLASS_NAMES, "config.json")).read_bytes())
        names = [config["id2label"][str(i)] for i in range(1000)]
    else:
        saved = xg.load(checkpoint)
        if not isinstance(saved, dict) or set(saved) != {"model", "classes"}:
            raise ValueError(f"{checkpoint} was not saved by fine-tune")
        state, names = saved["model"], saved["classes"]
    model = ResNet18(len(names), width=len(state["conv1.weight"]))
    model.load_state_dict(state)
    return model.eval(), names


def read_image(path: Path) -> np.ndarray:
    """The middle of an image, upright and standardized, with shape (3, SIDE, SIDE)."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):  # which a plain conversion would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    side = min(image.size) * CROP_SHARE
    left, top = (image.width - side) / 2, (image.height - side) / 2
    middle = (left, top, left + side, top + side)
    image = image.convert("RGBA").convert("RGB")
    image = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, middle)
    return ((np.asarray(image, np.float32) / 255 - MEAN) / SPREAD).transpose(2, 0, 1)


@xg.no_grad
def classify(model: ResNet18, names: list[str], path: Path) -> list[tuple[str, float]]:
    """The five likeliest classes, with their chances."""
    chances = F.softmax(model(xg.tensor(read_image(path)[None], device=model.fc.bias.device)), 1)[0]
    return [(names[i], chances[i].item()) for i in (-chances).argsort()[:5].tolist()]


def labelled_images(folder: Path) -> tuple[list[str], list[tuple[Path, int]]]:
    """Each folder inside this one holds the images of one class."""
    suffixes = Image.registered_extensions()
    paths = [path for path in sorted(folder.glob("[!.]*/[!.]*")) if path.suffix.lower() in suffixes]
    names = sorted({path.parent.name for path in paths})
    if len(names) < 2:
        raise ValueError(f"{folder} needs two or more folders of images, one for each class")
    return names, [(path, names.index(path.parent.name)) for path in paths]


def fine_tune(
    model: ResNet18, samples: list[tuple[Path, int]], epochs: int, batch_size: int, rate: float
) -> None:
    """The new head learns ten times as fast as the rest, which is nearly right already."""
    body = [p for name, p in model.named_parameters() if not name.startswith("fc.")]
    groups = [{"params": body, "lr": rate / 10}, {"params": model.fc.parameters()}]
    optimizer, device = optim.AdamW(groups, lr=rate), model.fc.bias.device
    model.eval()  # batch norm keeps ImageNet's statistics, which a few images would only blur
    for epoch in range(1, epochs + 1):
        order, total, right = xg.random.permutation(len(samples)).tolist(), 0.0, 0
        for start in range(0, len(order), batch_size):
            paths, classes = zip(*(samples[i] for i in order[start:][:batch_size]), strict=True)
            labels = xg.tensor(classes, device=device)
            logits = model(xg.tensor(np.stack([read_image(path) for path in paths]), device=device))
            loss = F.cross_entropy(logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(paths)
            right += (logits.argmax(axis=1) == labels).sum().item()
        print(f"epoch {epoch}: loss {total / len(order):.4f}, accuracy {right / len(order):.1%}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--checkpoint", type=Path, help=f"from fine-tune, in place of {WEIGHTS}")
    shared.add_argument("--device", default="cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("classify", parents=[shared]).add_argument("images", type=Path, nargs="+")
    tune = commands.add_parser("fine-tune", parents=[shared])
    tune.add_argument("folder", type=Path, help="with a folder of images for each class")
    tune.add_argument("--output", type=Path, default=Path("resnet18-tuned.safetensors"))
    tune.add_argument("--epochs", type=positive, default=5)
    tune.add_argument("--batch-size", type=positive, default=16)
    tune.add_argument("--lr", type=float, default=1e-3)
    tune.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    xg.use(args.device)
    if args.command == "classify":
        model, names = load_model(args.checkpoint)
        for path in args.images:
            best = classify(model, names, path)
            print(path, *(f"{chance:7.1%}  {name}" for name, chance in best), sep="\n")
        return
    names, samples = labelled_images(args.folder)
    if not args.output.parent.is_dir():  # better said before the training than after it
        raise ValueError(f"the folder {args.output.parent} does not exist")
    xg.manual_seed(args.seed)
    model, _ = load_model(args.checkpoint)
    model.fc = nn.Linear(model.fc.in_features, len(names))
    fine_tune(model, samples, args.epochs, args.batch_size, args.lr)
    xg.save({"model": model.state_dict(), "classes": names}, args.output)
    print(f"saved {args.output}")


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")
    try:
        main()
    except (OSError, ValueError, xg.DeviceError) as error:
        sys.exit(f"error: {error}")
