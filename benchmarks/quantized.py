"""int8 ResNet-18 and MiniLM beside ONNX Runtime's int8, and the bandwidth of linear layers.

ONNX Runtime quantizes the exported float32 model with its own tools: ResNet-18 statically, on the
same batches, and MiniLM dynamically. Errors are relative to float32's result.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from turns import race_entrants

import xpgrad as xg
from xpgrad import nn
from xpgrad.nn import functional as F

sys.path.append(str(Path(__file__).parent.parent / "examples"))

MINILM, WIDTH, HEADS, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 384, 12, 128
BATCHES = {"resnet18": [1, 16], "minilm": [1, 8]}


def dense_and_norm(inputs: int) -> nn.ModuleDict:
    return nn.ModuleDict(
        {"dense": nn.Linear(inputs, WIDTH), "LayerNorm": nn.LayerNorm(WIDTH, 1e-12)}
    )


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        heads = {name: nn.Linear(WIDTH, WIDTH) for name in ("query", "key", "value")}
        self.attention = nn.ModuleDict(
            {"self": nn.ModuleDict(heads), "output": dense_and_norm(WIDTH)}
        )
        self.intermediate = nn.ModuleDict({"dense": nn.Linear(WIDTH, 4 * WIDTH)})
        self.output = dense_and_norm(4 * WIDTH)

    def forward(self, x: xg.Tensor) -> xg.Tensor:
        split, after = (*x.shape[:2], HEADS, -1), self.attention["output"]
        q, k, v = (f(x).reshape(split).swapaxes(1, 2) for f in self.attention["self"].values())
        mixed = F.scaled_dot_product_attention(q, k, v).swapaxes(1, 2).reshape(x.shape)
        x = after.LayerNorm(x + after.dense(mixed))
        return self.output.LayerNorm(x + self.output.dense(F.gelu(self.intermediate.dense(x))))


class MiniLM(nn.Module):
    """BERT's encoder, under the published names. A text's embedding is the mean over its tokens."""

    def __init__(self) -> None:
        sizes = {"word": 30522, "position": 512, "token_type": 2}
        tables = {f"{name}_embeddings": nn.Embedding(n, WIDTH) for name, n in sizes.items()}
        self.embeddings = nn.ModuleDict(tables | {"LayerNorm": nn.LayerNorm(WIDTH, 1e-12)})
        self.encoder = nn.ModuleDict({"layer": nn.Sequential(*(EncoderLayer() for _ in range(6)))})

    def forward(self, tokens: xg.Tensor) -> xg.Tensor:
        parts, places = self.embeddings, xg.arange(tokens.shape[1])
        x = parts.word_embeddings(tokens) + parts.position_embeddings(places)
        x = parts.LayerNorm(x + parts.token_type_embeddings(places[:1]))
        return self.encoder.layer(x).mean(1)


def crops(count: int, seed: int) -> np.ndarray:
    """Random crops of the two photographs that come with scikit-learn."""
    import resnet
    from sklearn.datasets import load_sample_images

    photos, rng = load_sample_images().images, np.random.default_rng(seed)
    corners = zip(*(rng.integers(n, size=count) for n in (2, 200, 400)), strict=True)
    images = np.float32([photos[i][y : y + 224, x : x + 224] for i, y, x in corners]) / 255
    return ((images - resnet.MEAN) / resnet.SPREAD).transpose(0, 3, 1, 2).copy()


def workload(name: str, batch: int) -> tuple[nn.Module, np.ndarray, list[np.ndarray] | None]:
    """The float32 model, its input, and batches for calibration."""
    if name == "resnet18":
        import resnet

        return resnet.load_model()[0], crops(batch, 0), np.split(crops(16, 1), 16 // batch)
    from pydoc_data.topics import topics

    words = Path(hf_hub_download(MINILM, "vocab.txt")).read_text("utf-8").splitlines()
    numbers = {word: i for i, word in enumerate(words)}
    text = [numbers[word] for word in topics["types"].lower().split() if word in numbers]
    model, state = MiniLM().eval(), xg.load(hf_hub_download(MINILM, "model.safetensors"))
    model.load_state_dict({key: state[key] for key in model.state_dict()})
    return model, np.reshape(text[: batch * TOKENS], (batch, TOKENS)), None


def ours(_: ModuleType, name: str, batch: int, bits: int) -> Callable[[], np.ndarray]:
    model, x, calibration = workload(name, batch)
    if bits < 32:
        model = xg.quantization.quantize(model, bits, calibration=calibration)
    compiled, tensor = xg.compile(model.requires_grad_(False)), xg.tensor(x)
    return lambda: compiled(tensor).numpy()


def theirs(runtime: ModuleType, name: str, batch: int) -> Callable[[], np.ndarray]:
    from onnxruntime import quantization as tools

    model, x, calibration = workload(name, batch)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = xg.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        exported, fused, small = (
            f"{folder}/{stem}.onnx" for stem in ("exported", "fused", "small")
        )
        xg.onnx.export(model, (x,), exported, input_names=["x"])
        tools.quant_pre_process(exported, fused, skip_symbolic_shape=True)
        if calibration is None:
            tools.quantize_dynamic(fused, small, per_channel=True)
        else:
            feeds = ({"x": images} for images in calibration)
            reader: Any = argparse.Namespace(get_next=lambda: next(feeds, None))
            unsigned = tools.QuantType.QUInt8  # which runs fastest on x86
            tools.quantize_static(fused, small, reader, per_channel=True, activation_type=unsigned)
        session = runtime.InferenceSession(small, options)
    return lambda: session.run(None, {"x": x})[0]


def streaming(_: ModuleType, bits: int | None) -> Callable[[], int]:
    """One row through 512 MB of float32 layers. With no `bits`, NumPy reads as much in one product.

    The call returns the bytes that it has read.
    """
    x = np.ones(1024, np.float32)
    if bits is None:
        matrix = np.ones((128 * 1024, 1024), np.float32)
        return lambda: len(matrix @ x) * x.nbytes
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(128))).requires_grad_(False)
    model = model if bits == 32 else xg.quantization.quantize(model, bits)
    size = sum(weight.array.nbytes for weight in model.state_dict().values())
    compiled, row = xg.compile(model), xg.tensor(x)
    return lambda: size if compiled(row).size else 0


def print_bandwidth() -> None:
    widths = [None, 32, 16, 8, 4]
    results = race_entrants([("xpgrad", streaming, (bits,)) for bits in widths])
    rates = [x.first_results[-1] / x.seconds for x in results]
    print("| Bits | ms | GB/s | Share of NumPy's bandwidth |\n|--:|--:|--:|--:|")
    for bits, x, rate in [*zip(widths, results, rates, strict=True)][1:]:
        print(f"| {bits} | {x.seconds * 1e3:.1f} | {rate / 1e9:.1f} | {rate / rates[0]:.0%} |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(BATCHES), help=", ".join(BATCHES))
    names = parser.parse_args().models
    print_bandwidth()
    print(
        "| Model | Batch | float32, ms | int8, ms | ONNX Runtime, ms | Ratio | Error | Its error |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in names:
        for batch in BATCHES[name]:
            entrants: list[Any] = [("xpgrad", ours, (name, batch, bits)) for bits in (32, 8)]
            wide, *small = race_entrants([*entrants, ("onnxruntime", theirs, (name, batch))])
            exact = wide.first_results[-1]
            errors = [np.linalg.norm(x.first_results[-1] - exact) for x in small]
            cells = [f"{x.seconds * 1e3:.2f}" for x in (wide, *small)]
            cells += [f"{small[1].seconds / small[0].seconds:.2f}"]
            cells += [f"{error / np.linalg.norm(exact):.3f}" for error in errors]
            print(f"| {name} | {batch} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
