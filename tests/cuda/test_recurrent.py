"""The LSTM and the GRU."""

import numpy as np
import pytest
from support.cuda_kernels import check, every_float, normal

from xpgrad.ops import recurrent

pytestmark = pytest.mark.usefixtures("order")


@every_float
@pytest.mark.parametrize(("op", "gates"), [(recurrent.lstm_cell, 4), (recurrent.gru_cell, 3)])
@pytest.mark.parametrize(("batch", "units"), [(1, 1), (7, 45)])
def test_cells(op, gates, batch, units, dtype):
    x, h = (normal((batch, gates * units), dtype, seed) for seed in (1, 2))
    check(op, np.flip(x), h, normal((batch, units), dtype), layout=np.asfortranarray)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("op", "gates"), [(recurrent.lstm, 4), (recurrent.gru, 3)])
@pytest.mark.parametrize(
    ("steps", "batch", "has_bias"), [(1, 1, True), (4, 3, True), (3, 2, False)]
)
def test_sequences(op, gates, steps, batch, has_bias, dtype):
    x = normal((batch, steps, 6), dtype).swapaxes(0, 1)
    state = [normal((batch, 5), dtype, seed) for seed in range(gates - 2)]
    weights = [normal((gates * 5, n), dtype, scale=0.5) for n in (6, 5)]
    biases = [normal((gates * 5,), dtype, seed) if has_bias else None for seed in (1, 2)]
    check(op, x, *state, *weights, *biases, layout=np.flip)
