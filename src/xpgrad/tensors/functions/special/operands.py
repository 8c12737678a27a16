"""Giving ops and formulas the manners of SciPy's ufuncs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import is_number
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.op import Op
from xpgrad.ops.pointwise import cast
from xpgrad.ops.special import base
from xpgrad.tensors.tensor import Tensor, apply, convert, values_of, wrap

Function = Callable[..., Tensor]


def primitive(op: Op, arguments: str = "x") -> Function:
    """The public function of an op."""
    name, count = op.name.removeprefix("special."), len(arguments.split(","))

    def function(*operands: Any) -> Tensor:
        if len(operands) != count:
            raise TypeError(f"Call {name}({arguments}): {len(operands)} arguments were given.")
        return apply(op, *operands)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"SciPy's `{name}({arguments})`, for each element."
    return function


def refusing(result: Tensor, x: Tensor, function: str, argument: str) -> Tensor:
    """`result`, which took `x` for a constant. A derivative in `x` is refused, not taken as 0."""
    return result + (apply(base.fixed, x, function=function, argument=argument) - x.detach())


def formula(body: Callable[..., Any]) -> Function:
    """Hand `body` floating-point tensors of one dtype. As in SciPy, NaN comes without a warning."""

    @functools.wraps(body)
    def function(*operands: Any, **keywords: Any) -> Tensor:
        if keywords:
            operands = inspect.signature(body).bind(*operands, **keywords).args
        values = values_of(*operands)
        dtype, device = (
            base.working_dtype(*values),
            device_of(next(v for v in values if not is_number(v))),
        )
        with ignore_fp_errors():
            return body(
                *(
                    wrap(cast(convert(v, device, dtype) if is_number(v) else v, dtype))
                    for v in values
                )
            )

    return function
