"""The pretrained examples against their PyTorch references, offline, on small random weights."""

import json
import sys

import numpy as np
import pytest
import torch
from examples.pretrained import assert_close, compare_training, gpt2, greedy, references, resnet
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import xpgrad as xg

CONFIG = {
    "vocab_size": 26, "n_positions": 12, "n_embd": 12, "n_head": 3, "n_layer": 2,
    "layer_norm_epsilon": 1e-5, "attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1,
    "bos_token_id": 0, "eos_token_id": 99,
}  # fmt: skip


def shaken(reference):
    """With no vector left at 0 or 1, which would hide a mix-up."""
    torch.manual_seed(0)
    for x in reference.state_dict().values():
        if x.ndim == 1:
            x += 0.2 * torch.rand_like(x)
        elif x.ndim:
            x.normal_(0, x[0].numel() ** -0.5)
    return reference.eval()


@pytest.fixture
def small_gpt2(tmp_path):
    """A reference, saved in `tmp_path` as the hub has it."""
    reference = shaken(references.GPT2(CONFIG))
    stored_mask = {"transformer.h.0.attn.bias": torch.ones(1, 1, 12, 12).tril()}
    save_file(reference.state_dict() | stored_mask, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = Tokenizer(models.WordLevel({chr(ord("a") + i): i for i in range(26)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    (tmp_path / "tokenizer.json").write_text(tokenizer.to_str())
    return reference


@pytest.fixture
def small_resnet(tmp_path):
    reference = shaken(references.ResNet18(classes=6, width=4))
    state = {key: x.numpy() for key, x in reference.state_dict().items()}
    xg.save({"model": state, "classes": list("abcdef")}, tmp_path / "small.safetensors")
    return reference


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", ["example", *arguments])
        with xg.use("cpu"):  # so that the example's own choice ends with it
            example.main()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("training", [False, True])
def test_resnet_equals_its_twin(small_resnet, tmp_path, training):
    ours, _ = resnet.load_model(tmp_path / "small.safetensors")
    images = np.random.default_rng(0).standard_normal((4, 3, 70, 65), "float32")
    compare_training(ours.train(training), small_resnet.train(training), images, np.arange(4))


def test_resnet_fine_tunes_on_folders_of_images(small_resnet, tmp_path, run):
    for colour in "red", "blue":
        (tmp_path / "photos" / colour).mkdir(parents=True)
        Image.new("RGB", (30, 20), colour).save(tmp_path / "photos" / colour / "a.PNG")
        (tmp_path / "photos" / colour / "notes.txt").touch()
    options = "--checkpoint=small.safetensors", "--output=tuned", "--lr=0.02", "--epochs=8"
    assert "accuracy 100.0%\nsaved" in run(resnet, "fine-tune", "photos", *options)
    lines = run(resnet, "classify", "photos/red/a.PNG", "--checkpoint=tuned").splitlines()
    assert [line.split()[1] for line in lines[1:]] == ["red", "blue"]
    with pytest.raises(ValueError, match="two or more folders"):
        run(resnet, "fine-tune", "photos/red", *options)


@pytest.mark.parametrize(("mode", "grey"), [("L", 51), ("LA", (51, 255)), ("I;16", 51 * 257)])
def test_images_of_any_mode(tmp_path, mode, grey):
    Image.new(mode, (9, 300), grey).save(tmp_path / "image.png")
    image = resnet.read_image(tmp_path / "image.png")
    assert image.shape == (3, 224, 224)
    np.testing.assert_allclose(image.T * resnet.SPREAD + resnet.MEAN, 0.2, atol=1e-6)


def test_gpt2_equals_its_twin(small_gpt2, tmp_path):
    text = np.random.default_rng(0).integers(26, size=(3, 8))
    compare_training(gpt2.load_model(tmp_path, CONFIG), small_gpt2, text[:, :-1], text[:, 1:])


def test_the_cache_changes_no_logit(small_gpt2, tmp_path):
    model, cache = gpt2.load_model(tmp_path, CONFIG), {}
    text = np.random.default_rng(0).integers(26, size=(2, 12))
    pieces = [model(piece, cache) for piece in xg.split(xg.tensor(text), [4, 5, 6, 9], axis=1)]
    assert_close(xg.concat(pieces, axis=1), small_gpt2(torch.tensor(text)))


def test_gpt2_writes(small_gpt2, run):
    def write(*options):
        return run(gpt2, "c h q", "--model=.", "--tokens=9", *options).split()

    likeliest = [chr(ord("a") + token) for token in greedy(small_gpt2, [2, 7, 16], 9)]
    assert write("--temperature=0") == write("--top-k=1") == ["c", "h", "q", *likeliest]
    assert write("--temperature=5") == write("--temperature=5") != write("--temperature=0")
    with pytest.raises(ValueError, match="exceed the model's 12 positions"):
        write("--tokens=10")
