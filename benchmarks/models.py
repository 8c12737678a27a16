"""The models of the training benchmark, built alike from `torch` or from `xpgrad`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Task:
    build: Callable[[ModuleType], Any]
    optimizer: str
    options: dict[str, float]
    batch: int
    example: tuple[int, ...]
    classes: int
    is_text: bool = False

    def draw_batch(self, rng: np.random.Generator, scale: int) -> tuple[np.ndarray, np.ndarray]:
        shape = (self.batch * scale, *self.example)
        if self.is_text:
            tokens = rng.integers(self.classes, size=shape)
            return tokens, np.roll(tokens, -1).ravel()
        return rng.standard_normal(shape, np.float32), rng.integers(self.classes, size=shape[0])


def perceptron(activation: str, *widths: int) -> Callable[[ModuleType], Any]:
    def build(lib: ModuleType) -> Any:
        layers = []
        for inputs, outputs in pairwise(widths):
            layers += [lib.nn.Linear(inputs, outputs), getattr(lib.nn, activation)()]
        return lib.nn.Sequential(*layers[:-1])

    return build


def residual_network(lib: ModuleType) -> Any:
    nn = lib.nn

    def unit(inputs: int, outputs: int, stride: int = 1) -> list[Any]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    class Skip(nn.Module):
        def __init__(self, width: int) -> None:
            super().__init__()
            self.body = nn.Sequential(*unit(width, width), *unit(width, width)[:-1])

        def forward(self, x: Any) -> Any:
            return nn.functional.relu(self.body(x) + x)

    stages = [*unit(3, 32), Skip(32), *unit(32, 64, 2), Skip(64), *unit(64, 128), nn.MaxPool2d(2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)]
    return nn.Sequential(*stages, Skip(128), *head)


def plain_convnet(lib: ModuleType) -> Any:
    """Odd widths, 5 x 5 filters, biases and a flattened head."""
    nn, layers = lib.nn, []
    for inputs, outputs in [(1, 20), (20, 50)]:
        layers += [nn.Conv2d(inputs, outputs, 5), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10))


def transformer(
    words: int, length: int, width: int, heads: int, depth: int
) -> Callable[[ModuleType], Any]:
    def build(lib: ModuleType) -> Any:
        nn = lib.nn

        class Layer(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.split = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
                self.join = nn.Linear(width, width)
                self.feed = nn.Sequential(
                    nn.LayerNorm(width), *perceptron("GELU", width, 4 * width, width)(lib)
                )

            def forward(self, x: Any) -> Any:
                parts = self.split(x).reshape((len(x), length, 3 * heads, -1)).swapaxes(1, 2)
                q, k, v = (parts[:, i * heads : (i + 1) * heads] for i in range(3))
                seen = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
                x = x + self.join(seen.swapaxes(1, 2).reshape(x.shape))
                return x + self.feed(x)

        class Transformer(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
                head = [nn.LayerNorm(width), nn.Linear(width, words, bias=False)]
                self.layers = nn.Sequential(*(Layer() for _ in range(depth)), *head)

            def forward(self, tokens: Any) -> Any:
                return self.layers(self.words(tokens) + self.places.weight).reshape((-1, words))

        return Transformer()

    return build


def llama(
    words: int, length: int, width: int, heads: int, groups: int, inner: int, depth: int
) -> Callable[[ModuleType], Any]:
    """RMS norm, rotary positions, grouped queries and SwiGLU, all written out by hand."""
    half = width // heads // 2
    angles = np.tile(np.outer(np.arange(length), 1e4 ** (-np.arange(half) / half)), 2)

    def build(lib: ModuleType) -> Any:
        nn, F = lib.nn, lib.nn.functional
        repeat = lib.repeat_interleave if lib.__name__ == "torch" else lib.repeat
        linear = partial(nn.Linear, bias=False)

        class Norm(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.weight = nn.Parameter(lib.ones(width, dtype=lib.float32))

            def forward(self, x: Any) -> Any:
                return x * lib.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * self.weight

        class Layer(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.first, self.second = Norm(), Norm()
                self.q, self.k, self.v = (
                    linear(width, 2 * half * n) for n in (heads, groups, groups)
                )
                self.gate, self.up = linear(width, inner), linear(width, inner)
                self.join, self.down = linear(width, width), linear(inner, width)
                self.register_buffer("cos", lib.asarray(np.cos(angles), dtype=lib.float32))
                self.register_buffer("sin", lib.asarray(np.sin(angles), dtype=lib.float32))

            def rotate(self, x: Any) -> Any:
                turned = lib.concat([-x[..., half:], x[..., :half]], axis=-1)
                return x * self.cos + turned * self.sin

            def forward(self, x: Any) -> Any:
                h, shape = self.first(x), (len(x), length, -1, 2 * half)
                q, k, v = (f(h).reshape(shape).swapaxes(1, 2) for f in (self.q, self.k, self.v))
                k, v = (repeat(y, heads // groups, 1) for y in (self.rotate(k), v))
                seen = F.scaled_dot_product_attention(self.rotate(q), k, v, is_causal=True)
                x = x + self.join(seen.swapaxes(1, 2).reshape(x.shape))
                h = self.second(x)
                return x + self.down(F.silu(self.gate(h)) * self.up(h))

        body = [nn.Embedding(words, width), *(Layer() for _ in range(depth)), Norm()]
        return nn.Sequential(*body, linear(width, words), nn.Flatten(0, 1))

    return build


def reader(kind: str, inputs: int, units: int, **options: Any) -> Callable[[ModuleType], Any]:
    """A recurrent layer that classifies a sequence by its last output."""

    def build(lib: ModuleType) -> Any:
        class Reader(lib.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.layers = getattr(lib.nn, kind)(inputs, units, batch_first=True, **options)
                self.head = lib.nn.Linear(units * (1 + self.layers.bidirectional), 10)

            def forward(self, x: Any) -> Any:
                return self.head(self.layers(x)[0][:, -1])

        return Reader()

    return build


BOTH_WAYS = {"num_layers": 2, "bidirectional": True}
MOMENTUM = {"lr": 0.01, "momentum": 0.9}
TASKS = {
    "tiny": Task(perceptron("Tanh", 64, 64, 64, 10), "Adam", {"lr": 1e-3}, 32, (64,), 10),
    "mlp": Task(perceptron("ReLU", 784, 1024, 1024, 10), "Adam", {"lr": 1e-4}, 256, (784,), 10),
    "cnn": Task(residual_network, "SGD", MOMENTUM, 32, (3, 32, 32), 10),
    "lenet": Task(plain_convnet, "SGD", MOMENTUM, 64, (1, 28, 28), 10),
    "gpt": Task(transformer(512, 128, 256, 4, 4), "AdamW", {"lr": 3e-4}, 8, (128,), 512, True),
    "llama": Task(llama(512, 128, 256, 8, 2, 704, 4), "AdamW", {"lr": 3e-4}, 8, (128,), 512, True),
    "long": Task(transformer(65, 1000, 120, 3, 2), "AdamW", {"lr": 3e-4}, 2, (1000,), 65, True),
    "lstm": Task(reader("LSTM", 64, 128), "Adam", {"lr": 1e-3}, 32, (64, 64), 10),
    "bilstm": Task(reader("LSTM", 100, 300, **BOTH_WAYS), "Adam", {"lr": 1e-4}, 20, (35, 100), 10),
    "gru": Task(reader("GRU", 40, 200), "RMSprop", {"lr": 1e-4}, 16, (100, 40), 10),
}
