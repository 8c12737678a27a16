"""Train a small GPT to predict the next character of a UTF-8 text file, then let it write.

Under mpiexec, the ranks share out each batch, and learn what one process would.
"""

import argparse
import math
import sys
from pathlib import Path

import xpgrad as xg
from xpgrad import distributed, nn, optim
from xpgrad.nn import functional as F


class Block(nn.Module):
    """Attention gathers from earlier characters, and a small network works on what it gathered."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def attend(self, x: xg.Tensor) -> xg.Tensor:
        batch, length, _ = x.shape
        parts = self.query_key_value(x).reshape(batch, length, 3, self.heads, -1)
        # Each of the three has shape (batch, heads, length, width / heads).
        query, key, value = (parts[:, :, i].swapaxes(1, 2) for i in range(3))
        gathered = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.project(gathered.swapaxes(1, 2).reshape(x.shape))

    def forward(self, x: xg.Tensor) -> xg.Tensor:
        x = x + self.attend(self.norm(x))
        return x + self.feed_forward(x)


class GPT(nn.Module):
    """From tokens of shape (batch, length) to a logit for each character that could follow each."""

    def __init__(self, vocabulary: int, context: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.context = context
        self.token = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: xg.Tensor) -> xg.Tensor:
        x = self.token(tokens) + self.position(xg.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x)))


def train(model: GPT, tokens: xg.Tensor, steps: int, batch_size: int, peak_rate: float) -> None:
    rank, ranks = distributed.rank(), distributed.world_size()
    replica = distributed.DistributedDataParallel(model)
    optimizer = optim.AdamW(model.parameters())
    offsets = xg.arange(model.context + 1)
    for step in range(1, steps + 1):
        warm_up, cool_down = min(step / 20, 1), math.cos(math.pi / 2 * (step - 1) / steps)
        optimizer.param_groups[0]["lr"] = peak_rate * warm_up * cool_down

        starts = xg.random.integers(len(tokens) - model.context, size=(batch_size, 1))
        passages = tokens[starts[rank::ranks] + offsets]  # all ranks have drawn the same starts
        inputs, targets = passages[:, :-1], passages[:, 1:]  # each target is the next character
        loss = F.cross_entropy(replica(inputs).reshape(targets.size, -1), targets.reshape(-1))
        loss = loss * (len(passages) * ranks / batch_size)  # a larger share counts for more
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, steps) or step % 50 == 0:
            mean = distributed.all_reduce(loss.detach(), "mean")
            report(f"step {step}/{steps}: loss {mean.item():.3f}")


def report(line: str) -> None:
    if distributed.rank() == 0:
        print(line, flush=True)


@xg.no_grad()
def sample(model: GPT, prompt: list[int], length: int, temperature: float) -> list[int]:
    """The prompt, and `length` more tokens that are drawn one at a time."""
    tokens = list(prompt)
    for _ in range(length):
        logits = model(xg.tensor([tokens[-model.context :]]))[0, -1]
        tokens.append(xg.random.categorical(logits / temperature).item())
    return tokens


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")  # drops a byte-order mark; CRLF becomes "\n"
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8 text: {error.reason} at byte {error.start}")
    if len(text) < 2:
        sys.exit(f"error: {path} is {'too short' if text else 'empty'}: two characters are needed")
    return text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE", help="the text to learn from")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--prompt", help="how samples begin (default: as the file does)")
    parser.add_argument("--seed", type=int, default=0, help="fixes weights, batches and samples")
    positive = {
        "steps": (500, "training steps"),
        "batch-size": (16, "passages in a step, on all ranks together"),
        "lr": (3e-3, "the largest learning rate"),
        "context": (64, "characters that the model sees at once"),
        "width": (128, "features for each character"),
        "heads": (4, "attention heads"),
        "layers": (2, "transformer blocks"),
        "samples": (2, "samples to print"),
        "length": (300, "characters to draw for each sample"),
        "temperature": (0.8, "higher is more varied"),
    }
    for name, (default, meaning) in positive.items():
        described = f"{meaning} (default: {default})"
        parser.add_argument(f"--{name}", type=type(default), default=default, help=described)
    args = parser.parse_args()
    for name in positive:
        if not 0 < (value := getattr(args, name.replace("-", "_"))) < math.inf:
            parser.error(f"--{name} must be a positive number, not {value}")
    if args.width % args.heads:
        parser.error(f"--heads {args.heads} must divide --width {args.width}")
    if args.batch_size < distributed.world_size():
        parser.error(f"--batch-size {args.batch_size} leaves some ranks without a passage")
    return args


def main() -> None:
    distributed.init()
    args = parse_arguments()
    text = read_text(args.file)
    alphabet = sorted(set(text))
    token_of = {character: token for token, character in enumerate(alphabet)}
    prompt = args.prompt or text[0]
    if unknown := sorted(set(prompt) - set(alphabet)):
        sys.exit(f"error: the prompt has characters that {args.file} lacks: {unknown}")

    xg.use(args.device)  # every tensor and parameter from here on is made there
    xg.manual_seed(args.seed)
    context = min(args.context, len(text) - 1)
    model = GPT(len(alphabet), context, args.width, args.heads, args.layers)
    size = sum(parameter.size for parameter in model.parameters())
    report(f"{len(text):,} characters, {len(alphabet):,} distinct; {size:,} parameters")
    train(model, xg.tensor([token_of[c] for c in text]), args.steps, args.batch_size, args.lr)
    if distributed.rank() > 0:
        return

    for number in range(1, args.samples + 1):
        tokens = sample(model, [token_of[c] for c in prompt], args.length, args.temperature)
        print(f"\n--- sample {number} ---")
        print("".join(alphabet[token] for token in tokens))


if __name__ == "__main__":
    # Samples are UTF-8 like the file, also where output goes to a pipe with a narrower encoding.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        main()
    except xg.DeviceError as error:
        sys.exit(f"error: {error}")
