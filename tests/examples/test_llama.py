"""The Llama example against the formula in PyTorch, on a tiny random model."""

import io
import json
import sys

import pytest
import torch
import torch.nn.functional as F
from examples.pretrained import assert_close, imported
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import xpgrad as xg

llama = imported("examples/llama.py")
CONFIG = {
    "vocab_size": 26, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "rope_theta": 100,
    "max_position_embeddings": 20, "tie_word_embeddings": True, "eos_token_id": [99],
}  # fmt: skip


@pytest.fixture
def weights(tmp_path):
    torch.manual_seed(0)
    shapes = {k: x.shape for k, x in llama.Llama(CONFIG, 1).state_dict().items() if "head" not in k}
    weights = {key: (0.3 * torch.randn(shape)).bfloat16() for key, shape in shapes.items()}
    save_file({f"model.{key}": x for key, x in weights.items()}, tmp_path / "model.safetensors")
    return {key: x.float() for key, x in weights.items()}


def reference(weights, tokens):
    """The logits at every position, with no cache, and the rotations as complex products."""

    def apply(name, x):
        weight = weights[f"{name}.weight"]
        return F.linear(x, weight) if weight.ndim == 2 else F.rms_norm(x, (32,), weight, 1e-5)

    def rotated(x):
        angles = torch.arange(len(tokens))[:, None] / 100 ** (torch.arange(4) / 4)
        z = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([z.real, z.imag], -1)

    x = weights["embed_tokens.weight"][tokens]
    for at in ("layers.0", "layers.1"):
        h = apply(f"{at}.input_layernorm", x)
        q, k, v = (
            apply(f"{at}.self_attn.{n}_proj", h).view(len(x), -1, 8).transpose(0, 1) for n in "qkv"
        )
        h = F.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + apply(f"{at}.self_attn.o_proj", h.transpose(0, 1).flatten(1))
        h = apply(f"{at}.post_attention_layernorm", x)
        h = F.silu(apply(f"{at}.mlp.gate_proj", h)) * apply(f"{at}.mlp.up_proj", h)
        x = x + apply(f"{at}.mlp.down_proj", h)
    return apply("embed_tokens", apply("norm", x))


def test_each_logit_of_a_chat_that_reuses_its_cache(weights, tmp_path):
    seen = []
    writer = llama.Writer(
        llama.load_model(tmp_path, CONFIG, 20, 32), lambda x: seen.append(x) or xg.tensor(len(seen))
    )
    for prompt in [3, 1, 4], [3, 1, 4, 1, 2, 9, 9, 8], [3, 1]:
        seen.clear()
        text = prompt + list(writer.generate(prompt, 8))
        assert_close(xg.stack(seen), reference(weights, text[:-1])[-8:])
    assert not writer.step.explain().eager_reason


def test_the_command_line(weights, tmp_path, monkeypatch, capsys):
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokenizer = Tokenizer(models.WordLevel({x: i for i, x in enumerate(letters)}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.content }} {{ eos_token }} {% endfor %}"
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": template, "eos_token": "z"})
    )
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    monkeypatch.setattr(
        sys, "argv", ["llama.py", f"--model={tmp_path}", "--tokens=1", "--temperature=0"]
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("c h\n" + "a " * 20))
    with pytest.raises(ValueError, match="larger --context"):
        llama.main()
    assert capsys.readouterr().out.split() == [letters[reference(weights, [2, 7, 25])[-1].argmax()]]
