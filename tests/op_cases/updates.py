"""The updates of the adaptive optimizers."""

import numpy as np

from op_cases.core import RAW, _raw
from op_cases.table import positive, real, row
from xpgrad.ops import optimizer_steps


def rmsprop(parameter, gradient, square, mean, velocity):
    square, mean = (square + gradient**2) / 2, (mean + gradient) / 2
    velocity = 0.9 * velocity + gradient / (np.sqrt(square - mean**2) + 0.01)
    return np.stack([parameter - 0.1 * velocity, square, mean, velocity])


def adagrad(parameter, gradient, total):
    total = total + gradient**2
    return np.stack([parameter - 0.1 * gradient / (np.sqrt(total) + 0.01), total])


def adadelta(parameter, gradient, square, moved):
    square = (square + gradient**2) / 2
    step = gradient * np.sqrt((moved + 0.01) / (square + 0.01))
    return np.stack([parameter - 0.1 * step, square, (moved + step**2) / 2])


for op, reference, settings, state in [
    (
        optimizer_steps.rmsprop_update,
        rmsprop,
        (0.5, 0.01, 0.0, 0.9),
        [real(5, low=5, high=6), *[real(5)] * 2],
    ),
    (optimizer_steps.adagrad_update, adagrad, (0.01, 0.0), [positive(5)]),
    (optimizer_steps.adadelta_update, adadelta, (0.5, 0.01, 0.0), [positive(5)] * 2),
]:
    row(op.name, _raw(op, 0.1, *settings), reference, real(5), real(5), *state, **RAW)
