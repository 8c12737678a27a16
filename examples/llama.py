"""Chat with SmolLM2, or with another model of the Llama family. An empty line ends the chat."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

import xpgrad as xg
from xpgrad import nn
from xpgrad.nn import functional as F

WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"

Config = dict[str, Any]


def head_size(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def rotary_angles(config: Config, context: int) -> np.ndarray:
    """For each position, the angle by which each pair of a head's features is rotated."""
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    size, kind = head_size(config), rope.get("rope_type", rope.get("type", "default"))
    speeds = rope.get("rope_theta", 10_000.0) ** -(np.arange(0, size, 2) / size)
    if kind == "llama3":  # for long texts, the slow rotations are slowed further
        turns = speeds * rope["original_max_position_embeddings"] / (2 * np.pi)
        limits = rope["low_freq_factor"], rope["high_freq_factor"]
        speeds *= np.interp(turns, limits, (1 / rope["factor"], 1))
    elif kind != "default":
        raise ValueError(f"rotary embeddings of the type {kind!r} are not supported")
    return np.outer(np.arange(context), speeds)


def rotate(x: xg.Tensor, cos: xg.Tensor, sin: xg.Tensor) -> xg.Tensor:
    a, b = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return xg.concat([a * cos - b * sin, a * sin + b * cos], axis=-1)


class Attention(nn.Module):
    """Several query heads share each head of keys and values, which a cache keeps."""

    def __init__(self, config: Config, context: int) -> None:
        super().__init__()
        width, heads = config["hidden_size"], config["num_attention_heads"]
        groups, self.size = config.get("num_key_value_heads", heads), head_size(config)
        self.q_proj = nn.Linear(width, heads * self.size, bias=False)
        self.k_proj = nn.Linear(width, groups * self.size, bias=False)
        self.v_proj = nn.Linear(width, groups * self.size, bias=False)
        self.o_proj = nn.Linear(heads * self.size, width, bias=False)
        self.keys = nn.Buffer(xg.zeros((groups, context, self.size), xg.float32), persistent=False)
        self.values = nn.Buffer(xg.zeros_like(self.keys), persistent=False)

    def forward(self, x: xg.Tensor, start: int, cos: xg.Tensor, sin: xg.Tensor) -> xg.Tensor:
        length = x.shape[0]
        stop = start + length
        query, key, value = (
            layer(x).reshape(length, -1, self.size).swapaxes(0, 1)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        self.keys[:, start:stop], self.values[:, start:stop] = rotate(key, cos, sin), value
        visible = None
        if length > 1:  # new tokens see all the old ones, and not each other's future
            places = xg.arange(stop, device=x.device)
            visible = places <= places[start:, None]
        keys, values = self.keys[None, :, :stop], self.values[None, :, :stop]
        gathered = F.scaled_dot_product_attention(
            rotate(query, cos, sin)[None], keys, values, visible, enable_gqa=True
        )
        return self.o_proj(gathered[0].swapaxes(0, 1).reshape(length, -1))


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, hidden, bias=False)
        self.up_proj = nn.Linear(width, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x: xg.Tensor) -> xg.Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: Config, context: int) -> None:
        super().__init__()
        width, eps = config["hidden_size"], config["rms_norm_eps"]
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.self_attn = Attention(config, context)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.mlp = FeedForward(width, config["intermediate_size"])

    def forward(self, x: xg.Tensor, start: int, cos: xg.Tensor, sin: xg.Tensor) -> xg.Tensor:
        x = x + self.self_attn(self.input_layernorm(x), start, cos, sin)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """From the tokens at positions `start` and on to the logits of the token that follows them."""

    def __init__(self, config: Config, context: int) -> None:
        super().__init__()
        width, angles = config["hidden_size"], rotary_angles(config, context)
        self.embed_tokens = nn.Embedding(config["vocab_size"], width)
        self.layers = nn.ModuleList(
            Block(config, context) for _ in range(config["num_hidden_layers"])
        )
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.lm_head = nn.Linear(width, config["vocab_size"], bias=False)
        if config.get("tie_word_embeddings"):
            self.lm_head.weight = self.embed_tokens.weight
        for name, table in ("cos", np.cos(angles)), ("sin", np.sin(angles)):
            table = xg.tensor(table, xg.float32, device=self.norm.weight.device)
            self.register_buffer(name, table, persistent=False)

    def forward(self, tokens: xg.Tensor, start: int) -> xg.Tensor:
        x, stop = self.embed_tokens(tokens), start + tokens.shape[0]
        for layer in self.layers:
            x = layer(x, start, self.cos[start:stop], self.sin[start:stop])
        return self.lm_head(self.norm(x[-1]))


def load_model(folder: Path, config: Config, context: int, bits: int) -> Llama:
    for key, value in {"model_type": "llama", "hidden_act": "silu"}.items():
        if config.get(key, value) != value:
            raise ValueError(f"the model has {key}={config[key]!r}, where Llama has {value!r}")
    model = nn.utils.skip_init(Llama, config, context)
    state = {key.removeprefix("model."): x for key, x in xg.load(folder, mmap=True).items()}
    if config.get("tie_word_embeddings"):
        state["lm_head.weight"] = state["embed_tokens.weight"]
    model.load_state_dict(state)
    del state  # unmaps the file
    return (model if bits == 32 else xg.quantization.quantize(model, bits=bits)).eval()


class Writer:
    """Continues texts. What a text shares with the one before is still in the model's cache."""

    def __init__(self, model: Llama, sample: Callable[[xg.Tensor], xg.Tensor]) -> None:
        self.model, self.step, self.sample = model, xg.compile(model), sample
        self.cached: list[int] = []

    @xg.no_grad
    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        if (room := len(self.model.cos) - len(prompt)) <= 0:
            raise ValueError(f"the chat has {len(prompt)} tokens, and needs a larger --context")
        pairs = zip(self.cached, prompt[:-1], strict=False)
        self.cached = [old for old, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        new = prompt[len(self.cached) :]
        for _ in range(min(count, room)):
            run = self.step if len(new) == 1 else self.model  # a prompt is too rare to compile
            logits = run(xg.tensor(new), len(self.cached))
            self.cached += new
            new = [self.sample(logits).item()]
            yield new[0]


def chat_format(folder: Path) -> Callable[[list[dict[str, str]]], str]:
    """The model's own way to write messages as one text. Its template runs in Jinja's sandbox."""
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    file = folder / "chat_template.jinja"
    source = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
    if not source:
        raise ValueError(
            "the model has no chat template: choose one that is tuned for instructions"
        )
    template = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(
        source
    )
    special = {
        key: x["content"] if isinstance(x, dict) else x
        for key, x in settings.items()
        if key.endswith("_token")
    }
    return lambda messages: template.render(special, messages=messages, add_generation_prompt=True)


def print_reply(tokens: Iterator[int], decode: Callable[[list[int]], str], ends: set[int]) -> str:
    reply, shown = [], ""
    for token in tokens:
        if token in ends:
            break
        reply.append(token)
        text = decode(reply).rstrip("\ufffd")  # a character may span several tokens
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print()
    return shown


def questions() -> Iterator[str]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline().strip()):
            return
        yield line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", help="by default, they are read line by line")
    parser.add_argument("--model", default=WEIGHTS, help="a name on the hub, or a folder")
    parser.add_argument("--bits", type=int, choices=(32, 16, 8, 4), default=8, help="of a weight")
    parser.add_argument("--context", type=int, default=2048, help="the most tokens in the chat")
    parser.add_argument("--tokens", type=int, default=256, help="the most tokens in a reply")
    parser.add_argument("--temperature", type=float, default=0.3, help="0 takes the likeliest")
    parser.add_argument("--top-k", type=int, default=40, help="how many tokens to draw among")
    parser.add_argument("--top-p", type=float, default=0.9, help="the share of those to keep")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    xg.use(args.device)
    xg.manual_seed(args.seed)
    folder = Path(args.model)
    if not folder.is_dir():
        wanted = ["config.json", "tokenizer*.json", "chat_template.jinja", "model*.safetensors*"]
        folder = Path(snapshot_download(args.model, allow_patterns=wanted))
    config, as_text = json.loads((folder / "config.json").read_bytes()), chat_format(folder)
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    model = load_model(
        folder, config, min(args.context, config["max_position_embeddings"]), args.bits
    )
    options = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p}
    writer = Writer(model, lambda logits: xg.random.categorical(logits, **options))
    messages, ends = [], set(np.ravel(config["eos_token_id"]).tolist())
    for question in args.questions or questions():
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.encode(as_text(messages), add_special_tokens=False).ids
        reply = print_reply(writer.generate(prompt, args.tokens), tokenizer.decode, ends)
        messages.append({"role": "assistant", "content": reply})


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")
    try:
        main()
    except (OSError, ValueError, xg.DeviceError) as error:
        sys.exit(f"error: {error}")
