"""Concatenation of many arrays, against NumPy."""

import numpy as np
import pytest
from support.cuda_kernels import FLOATS, kernel_for, normal, shifted

from xpgrad.ops.linear import concatenation


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype(bool), np.dtype(complex)], ids=str)
@pytest.mark.parametrize("count", [9, 170])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_pieces_of_any_length_and_layout(axis, count, dtype):
    rng = np.random.default_rng(count)
    lengths = tuple(rng.integers(4, size=count).tolist())
    layouts = [np.asarray, shifted, np.asfortranarray] if count == 9 else [np.asarray]
    arrays = [
        layouts[i % len(layouts)](normal((*(2, 3)[:axis], n, *(3, 8)[axis:]), dtype, seed=i))
        for i, n in enumerate(lengths)
    ]
    found = kernel_for(concatenation)(*arrays, axis=axis, lengths=lengths)
    np.testing.assert_array_equal(found.get(), np.concatenate(arrays, axis), strict=True)
