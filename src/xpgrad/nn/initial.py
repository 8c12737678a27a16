"""The initial values of parameters, drawn as PyTorch draws them."""

import math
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


def _precision(parameter: Tensor) -> dict[str, Any]:
    wide = parameter.dtype == dtypes.float64
    return {"dtype": dtypes.float64 if wide else dtypes.float32, "device": parameter.device}


def reset_affine(weight: Tensor, bias: Tensor | None) -> None:
    """Uniform within 1 / sqrt(the number of inputs that reach one output)."""
    fan_in = math.prod(weight.shape[1:])
    bound = fan_in**-0.5 if fan_in else 0.0
    for parameter in (weight, bias):
        if parameter is not None:
            draw = sampling.uniform(-bound, bound, parameter.shape, **_precision(parameter))
            parameter.data[...] = draw


def reset_normal(weight: Tensor) -> None:
    weight.data[...] = sampling.normal(size=weight.shape, **_precision(weight))


def reset_identity(weight: Tensor | None, bias: Tensor | None) -> None:
    for parameter, fill in ((weight, 1), (bias, 0)):
        if parameter is not None:
            parameter.data[...] = fill
