"""Small models for whole steps on a GPU, each with a batch and an optimizer."""

from xpgrad import nn, optim
from xpgrad.nn import functional as F

WORDS, LENGTH, WIDTH = 11, 6, 16


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.branch(x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        qkv = self.qkv(x).reshape(-1, LENGTH, 3, 2, WIDTH // 2)
        q, k, v = (qkv[:, :, i].swapaxes(1, 2) for i in range(3))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.project(mixed.swapaxes(1, 2).reshape(x.shape))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.position = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        feed = nn.Linear(WIDTH, 40), nn.GELU(), nn.Linear(40, WIDTH), nn.Dropout(0.1)
        self.body = nn.Sequential(
            Residual(nn.LayerNorm(WIDTH), Attention()),
            Residual(nn.LayerNorm(WIDTH), *feed),
            nn.RMSNorm(WIDTH, eps=1e-5),
            nn.Linear(WIDTH, WORDS, bias=False),
        )

    def forward(self, tokens):
        return self.body(self.token(tokens) + self.position.weight).reshape(-1, WORDS)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(5, 7, batch_first=True), nn.GRU(7, 3, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0][:, -1]


def cnn(rng):
    def conv(inputs, stride=1):
        return nn.Conv2d(inputs, 8, 3, stride, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()

    model = nn.Sequential(
        *(*conv(3), Residual(*conv(8)), nn.MaxPool2d(2), *conv(8, stride=2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    )
    batch = rng.standard_normal((4, 3, 10, 9)), rng.integers(5, size=4)
    return model, batch, lambda p: optim.SGD(p, 0.05, momentum=0.9)


def gpt(rng):
    batch = rng.integers(WORDS, size=(3, LENGTH)), rng.integers(WORDS, size=3 * LENGTH)
    return GPT(), batch, lambda p: optim.AdamW(p, 0.01, eps=1e-4)


def recurrent(rng):
    batch = rng.standard_normal((4, 3, 5)), rng.integers(3, size=4)
    return Reader(), batch, lambda p: optim.RMSprop(p, 0.01, eps=1e-3)
