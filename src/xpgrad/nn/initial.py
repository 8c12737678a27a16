"""The initial values of parameters, drawn as PyTorch draws them."""

import math
from collections.abc import Callable
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import Shape
from xpgrad.nn.module import Parameter
from xpgrad.tensors import sampling
from xpgrad.tensors.creation import full
from xpgrad.tensors.tensor import Tensor


def constant(shape: Shape, fill: float, device: Any, dtype: Any) -> Tensor:
    return full(shape, fill, dtypes.float32 if dtype is None else dtype, device=device)


def blank(shape: Shape, device: Any, dtype: Any) -> Parameter:
    return Parameter(constant(shape, 0, device, dtype))


def _fill(parameter: Tensor, draw: Callable[..., Tensor], *settings: float) -> None:
    """Fill with random numbers. A complex number takes one for each of its parts."""
    wide = parameter.dtype in (dtypes.float64, dtypes.complex128)
    dtype = dtypes.float64 if wide else dtypes.float32
    form = {"size": parameter.shape, "dtype": dtype, "device": parameter.device}
    values = draw(*settings, **form)
    if parameter.dtype.kind == "c":
        values = values + 1j * draw(*settings, **form)
    parameter.data[...] = values


def reset_affine(weight: Tensor, bias: Tensor | None) -> None:
    """Uniform within 1 / sqrt(the number of inputs that reach one output)."""
    fan_in = math.prod(weight.shape[1:])
    bound = fan_in**-0.5 if fan_in else 0.0
    for parameter in (weight, bias):
        if parameter is not None:
            _fill(parameter, sampling.uniform, -bound, bound)


def reset_normal(weight: Tensor) -> None:
    _fill(weight, sampling.normal, 0.0, math.sqrt(0.5) if weight.dtype.kind == "c" else 1.0)


def reset_identity(weight: Tensor | None, bias: Tensor | None) -> None:
    for parameter, fill in ((weight, 1), (bias, 0)):
        if parameter is not None:
            parameter.data[...] = fill
