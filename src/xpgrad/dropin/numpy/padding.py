"""np.pad in all modes. Axes are padded in turn, so a corner is padded from earlier padding."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.dropin.numpy.creation import linspace
from xpgrad.dropin.numpy.operands import array_of, concrete, first_tensor, into_out, on_device_of
from xpgrad.dropin.numpy.quantiles import median
from xpgrad.dropin.numpy.registry import implements
from xpgrad.tensors.functions import elementwise, statistics
from xpgrad.tensors.functions.creation import full
from xpgrad.tensors.functions.manipulation import concat, moveaxis
from xpgrad.tensors.tensor import Tensor

STATISTICS: dict[str, Callable[..., Tensor]] = {
    "maximum": statistics.max,
    "mean": statistics.mean,
    "median": median,
    "minimum": statistics.min,
}
KEYWORDS = {  # the keyword argument that each mode takes, and its default
    "constant": ("constant_values", 0),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(STATISTICS, ("stat_length", None)),
    **dict.fromkeys(("reflect", "symmetric"), ("reflect_type", "even")),
    **dict.fromkeys(("edge", "wrap", "empty"), ("", 0)),
}


def _pairs(given: Any, ndim: int) -> list[tuple[Any, Any]]:
    """Broadcast one value, one pair or a pair per axis to a (before, after) pair per axis."""
    values = np.asarray(given) if first_tensor([given]) is None else array_of(given)
    positions, values = np.arange(values.size).reshape(values.shape), values.reshape(-1)
    return [(values[i], values[j]) for i, j in np.broadcast_to(positions, (ndim, 2))]


@implements(np.pad)
def pad(array: ArrayLike, pad_width: ArrayLike, mode: Any = "constant", **kwargs: Any) -> Tensor:
    x, given = array_of(array), concrete(pad_width, "np.pad")
    if isinstance(given, dict):
        listed = [(0, 0)] * x.ndim
        for axis, width in given.items():
            listed[axis] = _pairs(width, 1)[0]
        given = listed
    if np.asarray(given).dtype.kind not in "iu" or np.min(given) < 0:
        raise ValueError(f"pad_width takes integers that are not negative, not {pad_width}.")
    widths = [(int(before), int(after)) for before, after in _pairs(given, x.ndim)]
    if callable(mode):
        return _pad_with_function(x, widths, mode, kwargs)
    if mode not in KEYWORDS:
        raise ValueError(f"There is no padding mode {mode!r}. The modes are {list(KEYWORDS)}.")
    keyword, default = KEYWORDS[mode]
    if set(kwargs) - {keyword}:
        raise ValueError(f"The padding mode {mode!r} does not take {set(kwargs) - {keyword}}.")
    options = _pairs(kwargs.get(keyword, default), x.ndim)
    for axis, (width, option) in enumerate(zip(widths, options, strict=True)):
        if any(width):
            x = moveaxis(_pad_first_axis(moveaxis(x, axis, 0), width, mode, option), 0, axis)
    return into_out(x)


def _pad_first_axis(x: Tensor, width: tuple[int, int], mode: Any, option: Any) -> Tensor:
    if not len(x) and mode not in ("constant", "empty"):
        raise ValueError(f"The padding mode {mode!r} cannot extend an empty axis.")
    if mode in ("edge", "wrap", "reflect", "symmetric"):
        positions = np.pad(np.arange(len(x)), width, mode)
        if option[0] != "odd" or (len(x) == 1 and mode == "reflect"):
            return x[positions]
        return _odd_reflection(x, x[positions], width, mode)
    before = _border(x, width[0], mode, option[0])
    return concat([before, x, _border(x[::-1], width[1], mode, option[1])[::-1]])


def _border(x: Tensor, width: int, mode: str, option: Any) -> Tensor:
    """The padding that goes before `x` along the first axis."""
    shape = (width, *x.shape[1:])
    if mode == "linear_ramp":
        end = option if isinstance(option, Tensor) else option.item()
        return linspace(end, x[0], width, endpoint=False, dtype=x.dtype)
    if mode in STATISTICS:
        if option is not None and option < 0:
            raise ValueError(f"stat_length cannot be negative, but is {option}.")
        option = STATISTICS[mode](x[:option], 0)
        option = elementwise.round(option) if x.dtype.kind in "iu" else option
    return full(shape, option if isinstance(option, Tensor) else option.item(), x.dtype)


def _odd_reflection(x: Tensor, even: Tensor, width: tuple[int, int], mode: str) -> Tensor:
    """Padding for reflect_type="odd": mirrored values, plus an offset that grows each period."""
    half = len(x) - (mode == "reflect")
    periods, phase = np.divmod(np.arange(-width[0], len(x) + width[1]), 2 * half)
    column = (-1, *[1] * (x.ndim - 1))
    turned = elementwise.where(
        on_device_of(phase >= len(x), x).reshape(column), 2 * x[-1] - even, even
    )
    steps = on_device_of(2 * periods, x).astype(x.dtype).reshape(column)
    return turned + steps * elementwise.where(steps == 0, 0, x[-1] - x[0])


def _pad_with_function(
    x: Tensor, widths: list[tuple[int, int]], function: Callable[..., Any], kwargs: dict[str, Any]
) -> Tensor:
    padded = pad(x, widths)
    for axis, width in enumerate(widths):
        lines = moveaxis(padded, axis, -1)
        for index in np.ndindex(lines.shape[:-1]):
            function(lines[(*index, ...)], width, axis, kwargs)
    return padded
