"""The two pretrained examples and their PyTorch references, and the comparisons between them."""

import importlib.util
from pathlib import Path

import numpy as np
import torch

import xpgrad as xg

ROOT = Path(__file__).parents[2]


def imported(script):
    spec = importlib.util.spec_from_file_location(Path(script).stem, ROOT / script)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


gpt2, resnet = imported("examples/gpt2.py"), imported("examples/resnet.py")
references = imported("benchmarks/torch_references.py")


def assert_close(ours, theirs, tolerance=1e-4):
    theirs = theirs.detach().numpy()
    np.testing.assert_allclose(ours.numpy(), theirs, rtol=0, atol=tolerance * abs(theirs).max())


def compare_training(ours, theirs, inputs, labels):
    """The logits, and after one step of SGD the change in them and the running statistics."""
    results = []
    for lib, model in (xg, ours), (torch, theirs):
        before = model(lib.tensor(inputs))
        loss = lib.nn.functional.cross_entropy(
            before.reshape(labels.size, -1), lib.tensor(labels.ravel())
        )
        loss.backward()
        lib.optim.SGD(model.parameters(), lr=1e-3).step()
        with lib.no_grad():
            results.append((before, model(lib.tensor(inputs)) - before, *model.buffers()))
    assert_close(results[0][0], results[1][0])
    for pair in zip(*results, strict=True):
        assert_close(*pair, tolerance=1e-2)


@torch.no_grad()
def greedy(reference, prompt, count):
    """The likeliest tokens, each from a pass over the whole text."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(reference(torch.tensor([tokens]))[0, -1].argmax().item())
    return tokens[len(prompt) :]
