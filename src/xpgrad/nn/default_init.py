"""Creating a layer's parameters, and filling them with PyTorch's default initial values."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from xpgrad.core import dtypes
from xpgrad.core.boxes import Shape
from xpgrad.core.default_dtype import layer_dtype
from xpgrad.core.devices import DeviceLike, as_device
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.shapes import new_shape
from xpgrad.nn import init
from xpgrad.nn.parameter import Parameter
from xpgrad.ops import creation
from xpgrad.tensors.functions.creation import full
from xpgrad.tensors.tensor import Tensor, wrap

Built = TypeVar("Built")


def constant(shape: Shape, fill: float, device: DeviceLike, dtype: DTypeLike) -> Tensor:
    return full(shape, fill, layer_dtype() if dtype is None else dtype, device=device)


def blank(shape: Shape, device: DeviceLike, dtype: DTypeLike) -> Parameter:
    if not init.is_skipping.get():
        return Parameter(constant(shape, 0, device, dtype))
    # The library's own `zeros` takes no memory until it is written. Our fast kernel writes it all.
    place, dtype = as_device(device), layer_dtype() if dtype is None else dtypes.as_dtype(dtype)
    spec = {"shape": new_shape(shape), "fill": 0, "dtype": dtype, "device": place}
    return Parameter(wrap(place.adapter.run_portable(creation.full, (), spec)))


def skip_init(module_cls: Callable[..., Built], *args: Any, **kwargs: Any) -> Built:
    """Build a model whose weights will be loaded: `module_cls(*args, **kwargs)`, but quicker.

    The parameters that `nn.init` would fill with random numbers stay zero. Buffers are unaffected.
    """
    token = init.is_skipping.set(True)
    try:
        return module_cls(*args, **kwargs)
    finally:
        init.is_skipping.reset(token)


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
