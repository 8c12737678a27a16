"""Continue a text with the published distilgpt2, or with another model of the GPT-2 family."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import xpgrad as xg
from xpgrad import nn
from xpgrad.nn import functional as F

WEIGHTS = "distilbert/distilgpt2"

Config = dict[str, Any]
Cache = dict[nn.Module, tuple[xg.Tensor, xg.Tensor]]  # each attention's keys and values so far


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads, self.dropout = config["n_head"], config["attn_pdrop"]
        self.c_attn = nn.Linear(config["n_embd"], 3 * config["n_embd"])
        self.c_proj = nn.Linear(config["n_embd"], config["n_embd"])

    def forward(self, x: xg.Tensor, cache: Cache | None) -> xg.Tensor:
        batch, length, _ = x.shape
        # Each of the three has shape (batch, heads, length, width / heads).
        parts = self.c_attn(x).reshape(batch, length, 3, self.heads, -1)
        query, key, value = parts.transpose(2, 0, 3, 1, 4)
        visible = None
        if (
            cache and self in cache
        ):  # the new tokens see all the old ones, and not each other's future
            key, value = (
                xg.concat(pair, 2) for pair in zip(cache[self], (key, value), strict=True)
            )
            places = xg.arange(key.shape[2], device=x.device)
            visible = places <= places[-length:, None]
        if cache is not None:
            cache[self] = key, value
        dropout = self.dropout if self.training else 0.0
        gathered = F.scaled_dot_product_attention(
            query, key, value, visible, dropout, is_causal=visible is None
        )
        return self.c_proj(gathered.swapaxes(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config["n_embd"]
        self.ln_1 = nn.LayerNorm(width, config["layer_norm_epsilon"])
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(width, config["layer_norm_epsilon"])
        self.mlp = nn.Sequential({
            "c_fc": nn.Linear(width, 4 * width),
            "act": nn.GELU("tanh"),
            "c_proj": nn.Linear(4 * width, width),
        })  # fmt: skip
        self.dropout = nn.Dropout(config["resid_pdrop"])

    def forward(self, x: xg.Tensor, cache: Cache | None) -> xg.Tensor:
        x = x + self.dropout(self.attn(self.ln_1(x), cache))
        return x + self.dropout(self.mlp(self.ln_2(x)))


class GPT2(nn.Module):
    """From tokens of shape (batch, length) to a logit for each token that could follow each.

    Given a `cache`, which starts as an empty dict, it goes on from the tokens of earlier calls.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.wte = nn.Embedding(config["vocab_size"], config["n_embd"])
        self.wpe = nn.Embedding(config["n_positions"], config["n_embd"])
        self.dropout = nn.Dropout(config["embd_pdrop"])
        self.h = nn.ModuleList(Block(config) for _ in range(config["n_layer"]))
        self.ln_f = nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])

    def forward(self, tokens: xg.Tensor, cache: Cache | None = None, last: int = 0) -> xg.Tensor:
        """With `last`, only that many positions at the end get logits."""
        start = cache[self.h[0].attn][0].shape[2] if cache else 0
        places = xg.arange(start, start + tokens.shape[1], device=tokens.device)
        x = self.dropout(self.wte(tokens) + self.wpe(places))
        for block in self.h:
            x = block(x, cache)
        return F.linear(self.ln_f(x[:, -last:]), self.wte.weight)  # tied to the embedding


def file_of(source: str, name: str) -> Path:
    """A file of a model, from a folder or from the Hugging Face hub."""
    return Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))


def read_config(source: str) -> Config:
    config = json.loads(file_of(source, "config.json").read_bytes())
    fixed = {
        "model_type": "gpt2",
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    }
    for key, value in fixed.items():
        if config.get(key, value) != value:
            raise ValueError(f"{source} has {key}={config[key]!r}, where GPT-2 has {value!r}")
    return config


def load_model(source: str, config: Config) -> GPT2:
    model, state = nn.utils.skip_init(GPT2, config), {}
    for key, weight in xg.load(file_of(source, "model.safetensors")).items():
        if not key.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight")):  # not learned
            # GPT-2 stores its linear layers as (inputs, outputs).
            state[key.removeprefix("transformer.")] = weight.T if ".c_" in key else weight
    model.load_state_dict(state)
    return model.eval()


@xg.no_grad
def generate(
    model: GPT2, prompt: list[int], count: int, temperature: float, top_k: int
) -> Iterator[int]:
    """The next tokens. Thanks to the cache, each costs the work of one position."""
    cache: Cache = {}
    tokens = xg.tensor([prompt], device=model.wte.weight.device)
    for _ in range(count):
        logits = model(tokens, cache, last=1)[0, 0]
        token = xg.random.categorical(logits, temperature=temperature, top_k=top_k)
        yield token.item()
        tokens = token.reshape(1, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default=WEIGHTS, help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens to add")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument("--top-k", type=int, default=40, help="how many tokens to draw among")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if args.tokens < 0 or not args.temperature >= 0 or args.top_k < 1:
        parser.error("--tokens and --temperature must be 0 or more, and --top-k 1 or more")

    xg.use(args.device)
    config = read_config(args.model)
    tokenizer = Tokenizer.from_file(file_of(args.model, "tokenizer.json")).compile()
    prompt = tokenizer.encode(args.prompt).ids or [config["bos_token_id"]]
    if len(prompt) + args.tokens > config["n_positions"]:
        raise ValueError(
            f"the prompt's {len(prompt)} tokens and --tokens={args.tokens} exceed the model's "
            f"{config['n_positions']} positions"
        )
    model, tokens = load_model(args.model, config), list(prompt)
    xg.manual_seed(args.seed)
    for token in generate(model, prompt, args.tokens, args.temperature, args.top_k):
        if token == config["eos_token_id"]:
            break
        tokens.append(token)
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")
    try:
        main()
    except (OSError, ValueError, xg.DeviceError) as error:
        sys.exit(f"error: {error}")
