"""The recurrent layers, against their equations written out in NumPy."""

from functools import partial

import numpy as np
from scipy.special import expit

from op_cases.table import real, row
from xpgrad.ops import recurrent
from xpgrad.tensors.tensor import apply


def lstm_cell(from_input, from_hidden, c):
    i, f, g, o = np.split(from_input + from_hidden, 4, -1)
    c = expit(f) * c + expit(i) * np.tanh(g)
    return np.stack([expit(o) * np.tanh(c), c])


def gru_cell(from_input, from_hidden, h):
    r, z, _ = np.split(expit(from_input + from_hidden), 3, -1)
    n = np.tanh(np.split(from_input, 3, -1)[2] + r * np.split(from_hidden, 3, -1)[2])
    return (1 - z) * n + z * h


def unrolled(cell, x, h, w_ih, w_hh, b_ih, b_hh):
    return np.stack([h := cell(step @ w_ih.T + b_ih, h @ w_hh.T + b_hh, h) for step in x])


def lstm(x, h, c, w_ih, w_hh, b_ih, b_hh):
    outputs = []
    for step in x:
        h, c = lstm_cell(step @ w_ih.T + b_ih, h @ w_hh.T + b_hh, c)
        outputs.append(h)
    return np.stack([*outputs, c])


def operands(gates, states=1):
    rows = 2 * gates
    return [real(2, 1, 1), *[real(1, 2)] * states, real(rows, 1), real(rows, 2), *[real(rows)] * 2]


row("lstm_cell", partial(apply, recurrent.lstm_cell), lstm_cell, real(2, 4), real(2, 4), real(2, 1))
row("gru_cell", partial(apply, recurrent.gru_cell), gru_cell, real(2, 3), real(2, 3), real(2, 1))
row("lstm", partial(apply, recurrent.lstm), lstm, *operands(4, states=2))
row("gru", partial(apply, recurrent.gru), partial(unrolled, gru_cell), *operands(3))
row(
    "rnn",
    partial(apply, recurrent.rnn, rectify=False),
    partial(unrolled, lambda a, b, h: np.tanh(a + b)),
    *operands(1),
)
