"""Max and average pooling."""

import numpy as np
import pytest
from support.cuda_kernels import channels_last, check, every_float, kernel_for, normal, shifted

from xpgrad.ops import conv_pool
from xpgrad.ops.conv_pool import Window

pytestmark = pytest.mark.usefixtures("order")

CASES = [
    ((2, 8, 6, 7), Window((2, 2), (2, 2), ((0, 0), (0, 0)), (1, 1))),
    ((2, 16, 7, 5), Window((3, 3), (2, 1), ((1, 1), (1, 2)), (1, 1))),
    ((1, 3, 9, 11), Window((2, 3), (3, 2), ((1, 0), (0, 1)), (2, 3))),
    ((3, 8, 13), Window((4,), (3,), ((2, 2),), (1,))),
    ((2, 2, 4, 5, 3), Window((2, 3, 3), (1, 2, 1), ((1, 1), (0, 0), (0, 0)), (1, 1, 1))),
]
both = pytest.mark.parametrize("op", [conv_pool.max_pool, conv_pool.average_pool], ids=repr)


@both
@every_float
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize(("shape", "window"), CASES)
def test_pooling(op, shape, window, layout, dtype):
    x = normal(shape, np.float32, scale=2).round().astype(dtype)  # with many ties
    check(op, layout(x), window=window)


@both
@pytest.mark.parametrize("layout", [shifted, np.flip, lambda x: channels_last(x)[..., ::-1]])
def test_pooling_of_views(op, layout):
    shape, window = CASES[1]
    check(op, layout(normal(shape, np.float32)), window=window, layout=layout)


def test_max_pool_of_nan_and_infinities():
    shape, window = CASES[1]
    x = normal(shape, np.float32)
    x[0, 0], x[0, 1, 2, 2:4], x[0, 2, 3] = -np.inf, np.nan, np.inf
    check(conv_pool.max_pool, x, window=window)


@both
def test_channels_stay_last(op):
    shape, window = CASES[0]
    assert kernel_for(op)(channels_last(normal(shape, np.float32)), window=window).strides[1] == 4
