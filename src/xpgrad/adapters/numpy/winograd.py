"""Large 3 x 3 convolutions by Winograd's method, which needs a quarter of the multiplications."""

from typing import Any

from numpy import ndarray

from xpgrad.adapters.numpy.buffers import empty
from xpgrad.adapters.numpy.elementwise import dense
from xpgrad.adapters.numpy.layouts import channels_first, channels_last
from xpgrad.adapters.numpy.native import call
from xpgrad.adapters.numpy.rows import optional
from xpgrad.core.boxes import Shape
from xpgrad.ops.windows import Window

FEWEST_TILES = 48  # with fewer, transforming the filters costs more than the method saves
CHANNEL_UNIT = 16  # whole vectors on every CPU


def suits(result: Shape, inputs: int, window: Window, groups: int) -> bool:
    """`result` has its channels last. Its tiles of 4 x 4 pixels must be at least half full."""
    if (window.size, window.stride, window.dilation, groups) != ((3, 3), (1, 1), (1, 1), 1):
        return False
    images, height, width, outputs = result
    tiles = -(-height // 4) * -(-width // 4)
    is_whole = inputs % CHANNEL_UNIT == outputs % CHANNEL_UNIT == 0
    return is_whole and images * tiles >= FEWEST_TILES and height * width >= 8 * tiles


def convolve(
    out: ndarray, x: ndarray, filters: ndarray, bias: Any, window: Window, transposed: bool = False
) -> ndarray:
    """`filters` is (3, 3, inputs, outputs). The transpose is a convolution by their reflection."""
    (top, _), (left, _) = window.padding
    if transposed:
        filters, top, left = filters[::-1, ::-1], 2 - top, 2 - left
    room = empty((36, filters[0, 0].size + CHANNEL_UNIT))
    call("winograd", out, room, dense(channels_last(x)), filters, optional(bias), top, left)
    return channels_first(out)


def filter_gradient(out: ndarray, g: ndarray, x: ndarray, window: Window) -> None:
    (top, _), (left, _) = window.padding
    call("winograd_gradient", out, g, dense(channels_last(x)), top, left)
