"""The updates of the adaptive optimizers."""

import numpy as np

import xpgrad as xg
from op_cases.core import RAW, _raw
from op_cases.table import positive, real, row
from xpgrad.ops import optimizer_steps, sparse
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors.tensor import wrap


def rmsprop(parameter, gradient, square, mean, velocity):
    square, mean = (square + gradient**2) / 2, (mean + gradient) / 2
    velocity = 0.9 * velocity + gradient / (np.sqrt(square - mean**2) + 0.01)
    return np.stack([parameter - 0.1 * velocity, square, mean, velocity])


def adamax(parameter, gradient, mean, peak):
    mean, peak = (mean + gradient) / 2, np.maximum(0.9 * peak, abs(gradient) + 0.01)
    return np.stack([parameter - 0.1 * mean / peak, mean, peak])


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
    (optimizer_steps.adamax_update, adamax, (0.5, 0.9, 0.01, 0.0), [real(5), positive(5)]),
    (optimizer_steps.adagrad_update, adagrad, (0.01, 0.0), [positive(5)]),
    (optimizer_steps.adadelta_update, adadelta, (0.5, 0.01, 0.0), [positive(5)] * 2),
]:
    row(op.name, _raw(op, 0.1, *settings), reference, real(5), real(5), *state, **RAW)


ROWS = [3, 1, 3, 0]


def on_rows(op, states, *settings, **params):
    def run(table, values, *state):
        rows = xg.tensor(ROWS, device=table.device)._share()
        rows, values, _ = sparse.RowGradient(rows, values._share(), len(table)).summed()
        table, *state = [duplicate(x._share()) for x in (table, *state)]
        news = op(table, values, rows, *state, *[None] * (states - len(state)), *settings, **params)
        return xg.stack([wrap(x) for x in news if x is not None])

    return run


def with_other_rows_kept(dense_step):
    def reference(table, values, *state):
        gradient = np.zeros_like(table)
        np.add.at(gradient, ROWS, values)
        is_used = np.isin(np.arange(len(table)), ROWS)[:, None]
        return np.where(is_used, dense_step(table, gradient, *state), [table, *state])

    return reference


def adam(parameter, gradient, mean, square):
    mean, square = (mean + gradient) / 2, (square + gradient**2) / 2
    return np.stack([parameter - 0.1 * mean / (np.sqrt(square) + 0.01), mean, square])


for name, step, reference, states in [
    (
        "sgd",
        on_rows(sparse.sparse_sgd_update, 1, 0.1, 0.0, 1.0, 0.0, nesterov=False),
        lambda p, g: [p - 0.1 * g],
        0,
    ),
    ("adam", on_rows(sparse.sparse_adam_update, 3, 0.1, 1.0, 0.5, 0.5, 0.01, 0.0, 1.0), adam, 2),
    ("adagrad", on_rows(sparse.sparse_adagrad_update, 1, 0.1, 0.01, 0.0), adagrad, 1),
]:
    operands = real(5, 3), real(4, 3), *[positive(5, 3)] * states
    row(f"sparse_{name}_update", step, with_other_rows_kept(reference), *operands, **RAW)
