"""Ways to fill a tensor with initial values. Each writes in place, off the tape, and returns it."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, Shape
from xpgrad.core.errors import ShapeError
from xpgrad.nn.parameter import Parameter
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.functions import random
from xpgrad.tensors.functions.creation import arange, eye, zeros
from xpgrad.tensors.functions.manipulation import concat
from xpgrad.tensors.generator import Generator, drawing_from
from xpgrad.tensors.shards import Shard
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = [
    "calculate_gain", "constant_", "dirac_", "eye_", "kaiming_normal_", "kaiming_uniform_",
    "normal_", "ones_", "orthogonal_", "sparse_", "trunc_normal_", "uniform_", "xavier_normal_",
    "xavier_uniform_", "zeros_",
]  # fmt: skip

is_skipping = ContextVar("is_skipping", default=False)  # set by `nn.utils.skip_init`

_PIECE = 2**18  # elements per draw; even, since the generator makes its numbers in pairs
_LINEAR = ["linear", "sigmoid", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in "123")]
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def _shape(tensor: Tensor, least: int = 0, most: float = math.inf) -> Shape:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"nn.init fills a tensor in place, but got {type(tensor).__name__}.")
    if not least <= tensor.ndim <= most:
        count = f"{least} or more" if most == math.inf else f"{least} to {most}"
        raise ShapeError(f"This initialisation needs {count} dimensions, not {tensor.shape}.")
    return tensor.shape if tensor._shard is None else (tensor._shard.length, *tensor.shape[1:])


def constant_(tensor: Tensor, val: ArrayLike) -> Tensor:
    """Fill the tensor with `val`, in place."""
    _shape(tensor)
    tensor.data[...] = val
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    """Fill the tensor with 0, in place."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill the tensor with 1, in place."""
    return constant_(tensor, 1)


def _fill_random(
    tensor: Tensor, generator: Generator | None, draw: Callable[..., Tensor]
) -> Tensor:
    """Fill with `draw(size=, dtype=, device=)`. A complex number takes a draw for each part."""
    shape = _shape(tensor)
    if not dtypes.is_inexact(tensor.dtype):
        raise TypeError(f"Random initial values need a floating-point tensor, not {tensor.dtype}.")
    if is_skipping.get() and isinstance(tensor, Parameter):
        return tensor
    wide = tensor.dtype in (dtypes.float64, dtypes.complex128)
    dtype = dtypes.float64 if wide else dtypes.float32
    if tensor._shard is not None and tensor._shard.ranks > 1:
        draw = partial(_own_rows, draw, tensor._shard)
    with drawing_from(generator):
        values = draw(size=shape, dtype=dtype, device=tensor.device)
        if tensor.dtype.kind == "c":
            values = values + 1j * draw(size=shape, dtype=dtype, device=tensor.device)
    return constant_(tensor, values)


def _own_rows(draw: Callable[..., Tensor], shard: Shard, size: Shape, **spec: Any) -> Tensor:
    """Draw a sharded table piece by piece, and keep this rank's rows, so no two ranks' agree."""
    step = 2 * (_PIECE // max(size[1], 1) + 1)  # even, like `_PIECE`
    own = zeros((shard.stop - shard.start, size[1]), **spec)
    for first in range(0, shard.length, step):
        rows = draw(size=(min(step, shard.length - first), size[1]), **spec)
        kept = rows[max(shard.start - first, 0) : max(shard.stop - first, 0)]
        own[max(first - shard.start, 0) :][: len(kept)] = kept
    return own


def _in_pieces(draw: Callable[..., Tensor], *settings: Any, size: Shape, **spec: Any) -> Tensor:
    """Draw a large tensor in pieces. The numbers are the same, and the temporaries stay small."""
    count = math.prod(size)
    if count <= _PIECE or any(getattr(setting, "ndim", 0) for setting in settings):
        return draw(*settings, size=size, **spec)
    lengths = (min(_PIECE, count - start) for start in range(0, count, _PIECE))
    return concat([draw(*settings, size=length, **spec) for length in lengths]).reshape(size)


def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fill the tensor with uniform draws between `a` and `b`, in place."""
    return _fill_random(tensor, generator, partial(_in_pieces, random.uniform, a, b))


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fill the tensor with normal draws, in place."""
    _shape(tensor)
    std = std * math.sqrt(0.5) if tensor.dtype.kind == "c" else std
    return _fill_random(tensor, generator, partial(_in_pieces, random.normal, mean, std))


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal draws within [a, b]. The bounds are values, not multiples of `std`."""
    if not (std > 0 and a <= b):
        raise ValueError(f"trunc_normal_ needs std > 0 and a <= b, but got {std}, {a} and {b}.")

    def draw(size: Shape, **spec: Any) -> Tensor:
        kept = [zeros(0, **spec)]
        while (count := math.prod(size) - sum(map(len, kept))) > 0:
            kept.append(_normal_within((a - mean) / std, (b - mean) / std, count, spec))
        return fn.clip(mean + std * concat(kept), a, b).reshape(size)

    return _fill_random(tensor, generator, draw)


def _normal_within(low: float, high: float, tries: int, spec: dict[str, Any]) -> Tensor:
    """The standard normal numbers that one round of rejection sampling accepts."""
    if math.erf(high / math.sqrt(2)) - math.erf(low / math.sqrt(2)) > 0.5:
        z = random.normal(size=tries, **spec)
        return z[(low <= z) & (z <= high)]
    mode = min(max(0.0, low), high)
    reach = 80 / (math.sqrt(mode**2 + 80) + abs(mode))  # further out, the density is below e^-40
    step = random.uniform(max(low - mode, -reach), min(high - mode, reach), tries, **spec)
    return mode + step[random.random(tries, **spec) < fn.exp(-step * (mode + step / 2))]


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor for initial weights that keeps the variance constant through this activation."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"No gain is known for {nonlinearity!r}: use one of {[*_GAINS]}.")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """The inputs per output, and the outputs per input. Ported code calls it by PyTorch's name."""
    outputs, inputs, *taps = _shape(tensor, 2)
    return inputs * math.prod(taps), outputs * math.prod(taps)


def _xavier_deviation(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Uniform, with the variance 2 gain^2 / (fan_in + fan_out)."""
    bound = math.sqrt(3) * _xavier_deviation(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal, with the variance 2 gain^2 / (fan_in + fan_out)."""
    return normal_(tensor, 0.0, _xavier_deviation(tensor, gain), generator)


def _kaiming_deviation(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f'mode must be "fan_in" or "fan_out", not {mode!r}.')
    fan = _calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]
    return calculate_gain(nonlinearity, slope) / math.sqrt(max(fan, 1))


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform, with the variance gain^2 / fan. `a` is the slope of a leaky ReLU."""
    bound = math.sqrt(3) * _kaiming_deviation(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal, with the variance gain^2 / fan. `a` is the slope of a leaky ReLU."""
    return normal_(tensor, 0.0, _kaiming_deviation(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Orthonormal rows, or columns if those are fewer. The axes after the first count as one."""
    rows, *rest = _shape(tensor, 2)
    columns = math.prod(rest)
    if tensor.dtype.kind == "c":
        raise TypeError(f"orthogonal_ fills real tensors, not {tensor.dtype}.")

    def draw(size: Shape, **spec: Any) -> Tensor:
        tall = random.normal(size=(max(rows, columns), min(rows, columns)), **spec)
        q, r = map(as_tensor, tall.device.adapter.xp.linalg.qr(tall.array))
        diagonal = arange(len(r), device=r.device)
        q = q * fn.sign(r[diagonal, diagonal])  # makes all orthogonal matrices equally likely
        return gain * (q if rows >= columns else q.T).reshape(size)

    return _fill_random(tensor, generator, draw)


def sparse_(
    tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None
) -> Tensor:
    """Normal numbers, with the fraction `sparsity` of each column set to zero."""
    rows, _ = _shape(tensor, 2, 2)

    def draw(**spec: Any) -> Tensor:
        is_zero = random.random(**spec).argsort(0) < math.ceil(sparsity * rows)
        return fn.where(is_zero, 0, random.normal(0.0, std, **spec))

    return _fill_random(tensor, generator, draw)


def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix."""
    rows, columns = _shape(tensor, 2, 2)
    return constant_(tensor, eye(rows, columns, dtype=tensor.dtype, device=tensor.device))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Identity filters: the convolution copies input channel i to output channel i."""
    outputs, inputs, *taps = _shape(tensor, 3, 5)
    if groups < 1 or outputs % groups:
        raise ValueError(f"groups={groups} must divide the {outputs} output channels.")
    zeros_(tensor)
    for output in range(outputs):
        if (channel := output % (outputs // groups)) < inputs:
            tensor.data[(output, channel, *(n // 2 for n in taps))] = 1
    return tensor
