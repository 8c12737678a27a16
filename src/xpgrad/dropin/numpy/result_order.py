"""Gives a result NumPy's memory order, for functions whose implementation would give another."""

import functools
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike, Shape
from xpgrad.core.symbols import hint
from xpgrad.core.trees import tree_map
from xpgrad.tensors.memory_order import axis_order, lay_out, like_copy
from xpgrad.tensors.tensor import Tensor

# By function name. The result is laid out like a copy of the first array, in this order.
ORDERS = {
    **dict.fromkeys(("pad", "insert", "delete"), "A"),
    **dict.fromkeys((
        "reduceat", "percentile", "quantile", "select", "logspace", "take", "compress", "dot",
        "inner",
    ), "C"),
    **dict.fromkeys((
        "accumulate", "cumsum", "cumprod", "nancumsum", "nancumprod", "cumulative_sum",
        "cumulative_prod", "gradient", "nan_to_num", "sort", "partition", "fft", "ifft", "rfft",
        "irfft", "fft2", "ifft2", "rfft2", "irfft2", "fftn", "ifftn", "rfftn", "irfftn",
    ), "K"),
}  # fmt: skip


def in_numpys_order(func: Any, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    order = ORDERS.get(getattr(func, "__name__", ""))
    if (order is None and func is not np.einsum) or kwargs.get("out") is not None:
        return result
    arrays = [x for x in args if isinstance(x, Tensor | np.ndarray)]

    def laid_out(y: ArrayLike) -> Any:
        if not isinstance(y, Tensor) or y.ndim < 2 or not arrays or any(y is x for x in arrays):
            return y
        if order is not None:
            return like_copy(y if y._view is None else y.copy(), arrays[0], order)
        if y._view is not None or kwargs or len(args) != len(arrays) + 1:
            return y
        operands = [(tuple(min(hint(n), 2) for n in x.shape), tuple(axis_order(x))) for x in arrays]
        return lay_out(y, _einsum_order(args[0], tuple(operands)))

    return tree_map(laid_out, result)


@functools.lru_cache(maxsize=256)
def _einsum_order(subscripts: str, operands: tuple[tuple[Shape, Shape], ...]) -> list[int]:
    """Ask NumPy, with tiny arrays whose axes lie in the same order as the operands'."""
    tiny = [
        np.zeros([shape[i] for i in axes]).transpose(np.argsort(axes)) for shape, axes in operands
    ]
    return axis_order(np.einsum(subscripts, *tiny))
