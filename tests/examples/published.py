"""The examples on their published weights. This downloads them: run `make pretrained-check`."""

import subprocess
import sys
from importlib.resources import files

import numpy as np
import onnxruntime
import pytest
import torch
from examples.pretrained import (
    ROOT,
    assert_close,
    compare_training,
    gpt2,
    greedy,
    references,
    resnet,
)
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

import xpgrad as xg

PHOTOS = [files("sklearn.datasets.images") / name for name in ("flower.jpg", "china.jpg")]
PROMPT = "The capital of France is"


def run(script, *arguments):
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def assert_exports(model, inputs, path):
    xg.onnx.export(model, (inputs[:1],), path, dynamic_batch=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {session.get_inputs()[0].name: inputs})
    with xg.no_grad():
        assert_close(model(xg.tensor(inputs)), torch.tensor(found))


@pytest.mark.parametrize("training", [False, True])
def test_resnet_equals_pytorch(training):
    ours = resnet.load_model()[0].train(training)
    path = hf_hub_download(resnet.WEIGHTS, "model.safetensors")
    theirs = references.loaded(references.ResNet18(), path).train(training)
    compare_training(ours, theirs, np.stack(list(map(resnet.read_image, PHOTOS))), np.array([3, 7]))


def test_resnet_exports(tmp_path):
    images = np.stack(list(map(resnet.read_image, PHOTOS)))
    assert_exports(resnet.load_model()[0], images, tmp_path / "resnet.onnx")


def test_resnet_recognises_the_summer_palace():
    assert "palace" in run("resnet.py", "classify", PHOTOS[1])


def test_resnet_learns_to_tell_two_photos_apart_from_their_corners(tmp_path):
    for photo in PHOTOS:
        (tmp_path / photo.stem).mkdir()
        with Image.open(photo) as image:
            for i, (x, y) in enumerate([(0, 0), (240, 0), (0, 127), (240, 127)]):
                image.crop((x, y, x + 400, y + 300)).save(tmp_path / photo.stem / f"{i}.png")
    tuned = tmp_path / "tuned.safetensors"
    run("resnet.py", "fine-tune", tmp_path, "--output", tuned, "--batch-size=4", "--epochs=3")
    lines = run("resnet.py", "classify", *PHOTOS, "--checkpoint", tuned).splitlines()
    assert [line.split()[1] for line in lines[1::3]] == ["flower", "china"]


def test_gpt2_equals_pytorch():
    config = gpt2.read_config(gpt2.WEIGHTS)
    theirs = references.loaded(
        references.GPT2(config), gpt2.file_of(gpt2.WEIGHTS, "model.safetensors")
    )
    tokenizer = Tokenizer.from_file(gpt2.file_of(gpt2.WEIGHTS, "tokenizer.json")).compile()
    tokens = tokenizer.encode(PROMPT).ids
    tokens += greedy(theirs, tokens, 16)
    written = run("gpt2.py", PROMPT, "--tokens=16", "--temperature=0")
    assert written == tokenizer.decode(tokens) + "\n"
    text = np.array([tokens])
    compare_training(gpt2.load_model(gpt2.WEIGHTS, config), theirs, text[:, :-1], text[:, 1:])


def test_gpt2_exports(tmp_path):
    model = gpt2.load_model(gpt2.WEIGHTS, gpt2.read_config(gpt2.WEIGHTS))
    assert_exports(model, np.arange(1000, 1024).reshape(3, 8), tmp_path / "gpt2.onnx")
