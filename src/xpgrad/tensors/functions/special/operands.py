"""Wrappers that make ops and formulas convert their operands as SciPy's ufuncs do."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import ArrayLike, is_number
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.op import Op
from xpgrad.ops.pointwise import cast
from xpgrad.ops.special import base
from xpgrad.tensors.tensor import Tensor, apply, convert, values_of, wrap

Function = Callable[..., Tensor]


def primitive(op: Op, arguments: str = "x") -> Function:
    """The public function of an op."""
    name, count = op.name.removeprefix("special."), len(arguments.split(","))

    def function(*operands: ArrayLike) -> Tensor:
        if len(operands) != count:
            raise TypeError(f"Call {name}({arguments}): {len(operands)} arguments were given.")
        return apply(op, *operands)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"SciPy's `{name}({arguments})`, for each element."
    return function


def no_derivative_in(result: Tensor, x: Tensor, function: str, argument: str) -> Tensor:
    """Return `result`, which treated `x` as a constant, so that differentiating by `x` raises."""
    return result + (apply(base.fixed, x, function=function, argument=argument) - x.detach())


def formula(body: Callable[..., Any]) -> Function:
    """Call `body` with floating-point tensors of one dtype. As in SciPy, NaN does not warn."""

    @functools.wraps(body)
    def function(*operands: ArrayLike, **keywords: Any) -> Tensor:
        if keywords:
            operands = inspect.signature(body).bind(*operands, **keywords).args
        values = values_of(*operands)
        dtype = base.working_dtype(*values)
        device = device_of(next(v for v in values if not is_number(v)))
        with ignore_fp_errors():
            arrays = [convert(v, device, dtype) if is_number(v) else v for v in values]
            return body(*(wrap(cast(array, dtype)) for array in arrays))

    return function
