"""Creating a layer's parameters, and filling them with PyTorch's default initial values."""

import math

from xpgrad.core import dtypes
from xpgrad.core.boxes import Shape
from xpgrad.core.devices import DeviceLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.nn import init
from xpgrad.nn.parameter import Parameter
from xpgrad.tensors.functions.creation import full
from xpgrad.tensors.tensor import Tensor


def constant(shape: Shape, fill: float, device: DeviceLike, dtype: DTypeLike) -> Tensor:
    return full(shape, fill, dtypes.float32 if dtype is None else dtype, device=device)


def blank(shape: Shape, device: DeviceLike, dtype: DTypeLike) -> Parameter:
    return Parameter(constant(shape, 0, device, dtype))


def reset_affine(weight: Tensor, bias: Tensor | None, fan_in: int | None = None) -> None:
    """Uniform within 1 / sqrt(the number of inputs that reach one output)."""
    fan_in = math.prod(weight.shape[1:]) if fan_in is None else fan_in
    bound = fan_in**-0.5 if fan_in else 0.0
    for parameter in (weight, bias):
        if parameter is not None:
            init.uniform_(parameter, -bound, bound)


def reset_identity(weight: Tensor | None, bias: Tensor | None) -> None:
    for parameter, fill in ((weight, 1), (bias, 0)):
        if parameter is not None:
            init.constant_(parameter, fill)
