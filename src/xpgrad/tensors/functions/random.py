"""Random numbers from one counter-based stream, which is the same on every adapter."""

import math
import operator
from collections.abc import Mapping
from typing import Any

from xpgrad.autodiff.batching import BatchBox, BatchTrace
from xpgrad.autodiff.modes import running
from xpgrad.core import dtypes
from xpgrad.core.adapters import Device
from xpgrad.core.boxes import ArrayLike, Shape, ShapeLike
from xpgrad.core.capture_api import capturing
from xpgrad.core.devices import DeviceLike, as_device
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_axis, broadcast_shapes, broadcasts_to, new_shape
from xpgrad.ops.checks import anywhere
from xpgrad.ops.indexing import narrow, reshape
from xpgrad.ops.threefry import box_muller, random_bits, random_normal
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.functions.creation import arange, asarray, zeros_like
from xpgrad.tensors.functions.manipulation import broadcast_to, moveaxis
from xpgrad.tensors.functions.selection import searchsorted, take, take_along_axis
from xpgrad.tensors.functions.top_k import topk
from xpgrad.tensors.generator import Generator, current_generator, default_generator, drawing_from
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap


def manual_seed(seed: int) -> Generator:
    """Restart the stream behind `xg.random`, dropout, the initial weights and shuffling."""
    return default_generator.manual_seed(seed)


def initial_seed() -> int:
    """The seed of the random stream."""
    return default_generator.initial_seed()


def get_rng_state() -> dict[str, int]:
    """The position of the random stream, on every device, in a form that `xg.save` takes."""
    return default_generator.get_state()


def set_rng_state(new_state: Mapping[str, int]) -> None:
    """Put the random stream back where `get_rng_state` found it."""
    default_generator.set_state(new_state)


def words(shape: Shape, device: Device) -> Tensor:
    """Random uint32 words. Under vmap, each example gets different ones."""
    batches = [trace for trace in running.get() if isinstance(trace, BatchTrace)]
    shape = (*(trace.size for trace in batches), *shape)
    count = math.prod(shape)
    blocks = (count + 1) // 2
    generator, capture = current_generator.get(), capturing.get()
    place = generator._advance(blocks) if capture is None else capture.draw(generator, blocks)
    bits = random_bits(*place, blocks=blocks, device=device)
    value = reshape(narrow(bits, 0, slice(count)), shape)
    for trace in batches:
        value = BatchBox(value, trace)
    return wrap(value)


def reserved_words(count: int) -> tuple[int, int] | None:
    """The seed and offset that `words` would use, for an op that draws them itself.

    Returns None under vmap or a capture, which must see the draw as an op of its own.
    """
    if capturing.get() or any(isinstance(trace, BatchTrace) for trace in running.get()):
        return None
    return current_generator.get()._advance((count + 1) // 2)


def _long_words(shape: Shape, device: Device) -> Tensor:
    halves = words((*shape, 2), device).astype(dtypes.uint64)
    return (halves[..., 0] << 32) | halves[..., 1]


def _device_for(device: DeviceLike, *parameters: ArrayLike) -> Device:
    """The device that was asked for, else that of the parameters, else the default one."""
    arrays = (x for x in parameters if isinstance(x, Tensor) or is_array(x))
    if device is None and (anchor := next(arrays, None)) is not None:
        return asarray(anchor).device
    return as_device(device)


def _shape(size: ShapeLike, *parameters: Tensor) -> Shape:
    needed = broadcast_shapes(*(x.shape for x in parameters))
    if size is not None and not broadcasts_to(needed, new_shape(size)):
        raise ShapeError(f"Parameters of shape {needed} do not broadcast to size={size}.")
    return needed if size is None else new_shape(size)


def _floating(dtype: DTypeLike) -> dtypes.DType:
    dtype = dtypes.float64 if dtype is None else dtypes.as_dtype(dtype)
    if dtype not in (dtypes.float32, dtypes.float64):
        raise TypeError(f"Random numbers come as float32 or float64, not as {dtype}.")
    return dtype


def _real(parameter: ArrayLike, dtype: dtypes.DType, device: Device) -> Tensor:
    parameter = as_tensor(parameter, device)
    if parameter.dtype.kind == "c":
        raise TypeError(f"A distribution needs real parameters, not {parameter.dtype}.")
    return parameter.astype(dtype)


def random(size: ShapeLike = None, dtype: DTypeLike = None, *, device: DeviceLike = None) -> Tensor:
    """Uniform numbers in [0, 1), float64 by default."""
    shape, dtype, place = _shape(size), _floating(dtype), as_device(device)
    if dtype == dtypes.float32:
        return (words(shape, place) >> 8).astype(dtype) * 2.0**-24
    return (_long_words(shape, place) >> 11).astype(dtype) * 2.0**-53


def uniform(
    low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: ShapeLike = None, *, dtype: DTypeLike = None,
    device: Any = None,
) -> Tensor:  # fmt: skip
    """Uniform numbers between `low` and `high`, which can be differentiated."""
    dtype, place = _floating(dtype), _device_for(device, low, high)
    low, high = (_real(x, dtype, place) for x in (low, high))
    _require(
        (low <= high) & fn.isfinite(high - low), (low, high), "low to high must be a finite range"
    )
    return low + (high - low) * random(_shape(size, low, high), dtype, device=place)


def normal(
    loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: ShapeLike = None, *,
    dtype: DTypeLike = None, device: Any = None,
) -> Tensor:  # fmt: skip
    """Normal numbers, by the Box-Muller transform. `loc` and `scale` can be differentiated."""
    dtype, place = _floating(dtype), _device_for(device, loc, scale)
    loc, scale = (_real(x, dtype, place) for x in (loc, scale))
    _require(scale >= 0, scale, "scale must not be negative")
    shape, settings = _shape(size, loc, scale), (loc._share(), scale._share())
    if dtype == dtypes.float32 and (start := reserved_words(2 * math.prod(shape))):
        return wrap(random_normal(*settings, seed=start[0], offset=start[1], shape=shape))
    return wrap(box_muller(random((*shape, 2), dtype, device=place)._share(), *settings))


def _everywhere(condition: Tensor) -> bool:
    """Whether all elements are true, and under vmap in every example."""
    return not anywhere((~condition)._share(), only_to_refuse=True)


def _require(condition: Tensor, values: Any, rule: str) -> None:
    if not _everywhere(condition):
        raise ValueError(f"{rule}, but got {values!r}.")


def integers(
    low: ArrayLike, high: ArrayLike = None, size: ShapeLike = None, dtype: DTypeLike = None,
    endpoint: bool = False, *, device: DeviceLike = None,
) -> Tensor:  # fmt: skip
    """Integers from `low` up to `high`, which is included only with `endpoint`."""
    dtype = dtypes.int64 if dtype is None else dtypes.as_dtype(dtype)
    if dtype.kind not in "biu":
        raise TypeError(f"integers needs an integer dtype, not {dtype}.")
    low, high = (0, low) if high is None else (low, high)
    place = _device_for(device, low, high)
    high = high if isinstance(high, int) else as_tensor(high, place)
    if not endpoint and isinstance(high, Tensor):  # before `high - 1` can wrap around
        _require(as_tensor(low, place) < high, (low, high), "low must be below high")
    bounds = [as_tensor(x, place) for x in (low, high if endpoint else high - 1)]
    if any(bound.dtype.kind not in "biu" for bound in bounds):
        raise TypeError(f"integers needs integer bounds, not {low} and {high}.")
    first, last = (bound.astype(dtype) for bound in bounds)
    _require(
        (first == bounds[0]) & (last == bounds[1]), (low, high), f"The bounds must fit {dtype}"
    )
    _require(first <= last, (low, high), "low must be below high")
    shape, first = _shape(size, first, last), first.astype(dtypes.uint64)
    with dtypes.ignore_fp_errors():  # the arithmetic wraps around on purpose
        widest = last.astype(dtypes.uint64) - first
        return (first + _up_to(widest, shape, place)).astype(dtype)


def _up_to(widest: Tensor, shape: Shape, device: Device) -> Tensor:
    """Uniform uint64 from 0 to `widest`. Rejection sampling avoids the bias of `bits % count`."""
    count = fn.maximum(widest + 1, 1)
    result: Any = None
    for _ in range(64):  # each round accepts over half of the draws, and nearly always all
        bits = _long_words(shape, device)
        draw = fn.where(widest + 1 == 0, bits, bits % count)
        fair = bits - draw <= ~widest
        if result is None:
            result, accepted = draw, fair
        else:
            result, accepted = fn.where(accepted, result, draw), accepted | fair
        if _everywhere(accepted):
            break
    return result


def permutation(x: ArrayLike, axis: int = 0, *, device: DeviceLike = None) -> Tensor:
    """`x` shuffled along an axis. An integer n stands for `arange(n)`."""
    x = _population(x, _device_for(device, x))
    return take(x, _long_words((x.shape[as_axis(axis, x.ndim)],), x.device).argsort(), axis)


def _population(a: ArrayLike, device: Device) -> Tensor:
    a = as_tensor(a, device)
    return a if a.ndim else arange(operator.index(a), device=device)


def choice(
    a: ArrayLike, size: ShapeLike = None, replace: bool = True, p: ArrayLike = None, axis: int = 0,
    shuffle: bool = True, *, device: DeviceLike = None,
) -> Tensor:  # fmt: skip
    """Draw slices of `a` along an axis, with probabilities `p`. An integer n means `arange(n)`.

    The draws always come in random order, which `shuffle=False` allows too.
    """
    a = _population(a, _device_for(device, a, p))
    shape, place, length = _shape(size), a.device, a.shape[as_axis(axis, a.ndim)]
    count = math.prod(shape)
    if count > length and (length == 0 or not replace):
        raise ValueError(f"Cannot draw {count} from {length} with replace={replace}.")
    if p is not None:
        p = _probabilities(as_tensor(p, place).detach(), length, 0 if replace else count)
    if not replace:  # the Gumbel top-k trick: add noise to log p, and take the largest
        with dtypes.ignore_fp_errors():
            keys = _gumbel((length,), place) + (0 if p is None else fn.log(p))
        chosen = (-keys).argsort()[:count].reshape(shape)
    elif p is None:
        chosen = integers(max(length, 1), size=shape, device=place)
    else:
        totals = p.cumsum()
        chosen = searchsorted(totals / totals[-1], random(shape, device=place), "right")
    return take(a, chosen, axis)


def _probabilities(p: Tensor, length: int, distinct: int) -> Tensor:
    if p.shape != (length,):
        raise ShapeError(f"p needs a chance for each of {length} choices, but has shape {p.shape}.")
    tolerance = 1e-7 if p.dtype.itemsize > 4 else 1e-3
    p = p.astype(dtypes.float64)
    _require(p >= 0, p, "Chances must not be negative")
    _require(abs(p.sum() - 1) <= tolerance, p.sum(), "The chances must sum to 1")
    _require(
        (p > 0).sum() >= distinct, p, f"{distinct} distinct draws need as many chances above 0"
    )
    return p


def _gumbel(shape: Shape, device: Device) -> Tensor:
    inside = ((_long_words(shape, device) >> 12).astype(dtypes.float64) + 0.5) * 2.0**-52
    return -fn.log(-fn.log(inside))


def categorical(
    logits: ArrayLike, axis: int = -1, size: ShapeLike = None, *, temperature: float = 1.0,
    top_k: int | None = None, top_p: float = 1.0,
) -> Tensor:  # fmt: skip
    """Class numbers, drawn with the probabilities softmax(logits / temperature) along an axis.

    `top_k` keeps the k likeliest classes. Of those, `top_p` keeps the likeliest until their share
    reaches p, and any that tie with the last. Temperature 0 takes the likeliest class.
    The result has the shape of the other axes, or `size`, to which that must broadcast.
    """
    if not (0 <= temperature < math.inf and 0 < top_p <= 1 and (top_k is None or top_k >= 1)):
        raise ValueError(
            "Sampling needs a finite temperature >= 0, top_k >= 1 or None, and 0 < top_p <= 1, "
            f"but got {temperature}, {top_k} and {top_p}."
        )
    logits, classes = moveaxis(logits, axis, -1).detach(), None
    peak = logits.max(-1)
    _require(fn.isfinite(peak), peak, "The largest logit of each row must be finite")
    shape = _shape(size, peak)
    if temperature == 0:
        return +broadcast_to(logits.argmax(-1), shape)
    if top_k is not None and top_k < logits.shape[-1]:
        logits, classes = topk(logits, top_k)
    with dtypes.ignore_fp_errors():  # at a tiny temperature, the unlikely classes reach -inf
        scores = (logits.astype(dtypes.float64) - peak[..., None]) / temperature
    if top_p < 1:
        drawn = _from_nucleus(fn.exp(scores), top_p, shape)
    else:
        drawn = (scores + _gumbel((*shape, scores.shape[-1]), scores.device)).argmax(-1)
    return drawn if classes is None else +_at(classes, drawn)[..., 0]


def multinomial(
    input: ArrayLike, num_samples: int, replacement: bool = False, *,
    generator: Generator | None = None,
) -> Tensor:  # fmt: skip
    """As in PyTorch, draw class numbers in proportion to the weights on the last axis."""
    weights = as_tensor(input).detach().astype(dtypes.float64)
    if not weights.ndim or num_samples < 1:
        raise ValueError(f"Cannot draw {num_samples} from weights of shape {weights.shape}.")
    _require((weights >= 0) & fn.isfinite(weights), input, "Weights must be finite and at least 0")
    needed = 1 if replacement else num_samples
    _require((weights > 0).sum(-1) >= needed, input, f"Each row needs {needed} weights above 0")
    with drawing_from(generator), dtypes.ignore_fp_errors():
        if not replacement:  # the Gumbel top-k trick, as in `choice`
            return topk(fn.log(weights) + _gumbel(weights.shape, weights.device), num_samples)[1]
        totals = weights.cumsum(-1)
        points = random((*weights.shape[:-1], num_samples), device=weights.device)
    # Bisect each row of `totals` for the first one above each point.
    totals, length = totals / totals[..., -1:], operator.index(weights.shape[-1])
    found = zeros_like(points, dtypes.int64)
    for bit in reversed(range((length - 1).bit_length())):
        further = fn.minimum(found + 2**bit, length)
        found = fn.where(take_along_axis(totals, further - 1) <= points, further, found)
    return found


def _at(rows: Tensor, positions: Tensor) -> Tensor:
    """One element of each row, with the last axis kept. The rows broadcast to the positions."""
    rows = broadcast_to(rows, (*positions.shape, rows.shape[-1]))
    return take_along_axis(rows, positions[..., None])


def _from_nucleus(weights: Tensor, top_p: float, shape: Shape) -> Tensor:
    """Top-p sampling by rejection, which needs no sort.

    A draw is accepted if the likelier classes have less than `top_p` of the weight. Otherwise no
    class that is as unlikely can be accepted, so the next round draws among the likelier ones.
    """
    limit = top_p * weights.sum(-1)
    result: Tensor | None = None
    while True:
        totals = weights.cumsum(-1)
        point = random((*shape, 1), device=weights.device) * totals[..., -1:]
        drawn = (totals > point).argmax(-1)
        weights = fn.where(weights > _at(weights, drawn), weights, 0.0)
        is_inside = weights.sum(-1) < limit
        if result is None:
            result, accepted = drawn, is_inside
        else:
            result, accepted = fn.where(accepted, result, drawn), accepted | is_inside
        if _everywhere(accepted):
            return result
