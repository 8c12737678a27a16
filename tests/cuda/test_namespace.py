"""The functions that CuPy lacks in bfloat16 give the values of float64, rounded."""

import numpy as np
import pytest
from support.cuda_kernels import assert_close, normal

import xpgrad as xg
from xpgrad.adapters.cupy.launch import bfloat16

FUNCTIONS = {
    "where": lambda xp, x: xp.where(x > 0, x[0, 0], x.T[::-1]),
    "clip": lambda xp, x: xp.clip(x, -1, 0.5),
    "round": lambda xp, x: xp.round(x),
    "cumprod": lambda xp, x: xp.cumulative_prod(x, axis=0),
    "sort": lambda xp, x: xp.sort(x, axis=0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_in_bfloat16(name):
    x = normal((5, 5), bfloat16, scale=3)
    found = FUNCTIONS[name](xg, xg.asarray(x, device="cuda"))
    assert_close(found.array, FUNCTIONS[name](np, x.astype(np.float64)), bfloat16)
