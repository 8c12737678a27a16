"""A large parameter is drawn in pieces."""

import tracemalloc

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["uniform", "normal"])
def test_pieces_give_the_numbers_of_one_draw(name, dtype):
    xg.manual_seed(0)
    filled = getattr(nn.init, f"{name}_")(xg.empty((601, 499), dtype), 1, 3)
    xg.manual_seed(0)
    drawn = getattr(xg.random, name)(1, 3, filled.shape, dtype=dtype)
    np.testing.assert_array_equal(filled.numpy(), drawn.numpy())


def test_temporaries_stay_small():
    weight = xg.empty(2**22)
    tracemalloc.start()
    try:
        nn.init.normal_(weight)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2.5 * 8 * weight.size
