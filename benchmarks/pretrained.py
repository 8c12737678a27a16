"""ResNet-18 inference and a distilgpt2 training step beside PyTorch eager, on published weights."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from turns import print_heading, print_row, race

sys.path.append(str(Path(__file__).parent.parent / "examples"))

RESNET, GPT, TOKENS = "timm/resnet18.a1_in1k", "distilbert/distilgpt2", 128
BATCHES = {"resnet18": [1, 16], "distilgpt2": [4]}


def resnet18(lib: ModuleType, batch: int) -> Callable[[], Any]:
    if lib.__name__ == "torch":
        import torch_references

        model = torch_references.loaded(
            torch_references.ResNet18(), hf_hub_download(RESNET, "model.safetensors")
        )
    else:
        import resnet

        model, _ = resnet.load_model()
    images = lib.asarray(np.random.default_rng(0).standard_normal((batch, 3, 224, 224), "float32"))

    def infer() -> np.ndarray:
        with getattr(lib, "inference_mode", lib.no_grad)():
            return np.array(model(images).numpy())

    return infer


def distilgpt2(lib: ModuleType, batch: int) -> Callable[[], Any]:
    """A step of AdamW. Dropout is off, so that the two libraries' losses can be compared."""
    config = json.loads(Path(hf_hub_download(GPT, "config.json")).read_bytes())
    if lib.__name__ == "torch":
        import torch_references

        model = torch_references.loaded(
            torch_references.GPT2(config), hf_hub_download(GPT, "model.safetensors")
        )
    else:
        import gpt2

        model = gpt2.load_model(GPT, config)
    optimizer = lib.optim.AdamW(model.parameters(), lr=1e-5)
    text = np.random.default_rng(0).integers(config["vocab_size"], size=(batch, TOKENS + 1))
    tokens, following = lib.asarray(text[:, :-1].copy()), lib.asarray(text[:, 1:].flatten())

    def step() -> float:
        optimizer.zero_grad()
        loss = lib.nn.functional.cross_entropy(model(tokens).reshape(batch * TOKENS, -1), following)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(BATCHES), help=", ".join(BATCHES))
    parser.add_argument("--batch", type=int, nargs="+", help="batch sizes, in place of the usual")
    args = parser.parse_args()
    print_heading()
    for name in args.models:
        for batch in args.batch or BATCHES[name]:
            ours, theirs = race({"resnet18": resnet18, "distilgpt2": distilgpt2}[name], batch)
            np.testing.assert_allclose(ours.first_results, theirs.first_results, 1e-3, 1e-3)
            print_row(name, batch, ours, theirs)


if __name__ == "__main__":
    main()
