"""Dispatch of NumPy's calls on tensors, from `__array_function__` and `__array_ufunc__`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xpgrad.core.devices import block_device
from xpgrad.core.sticky_errors import advice, sticky
from xpgrad.dropin.numpy import (  # noqa: F401 (each module registers its functions)
    calculus,
    convolution,
    creation,
    elementwise,
    fft,
    joining,
    linalg,
    methods,
    nondifferentiable,
    padding,
    polynomials,
    products,
    quantiles,
    reductions,
    selection,
    shapes,
    sorting,
    special,
    statistics,
    writes,
)
from xpgrad.dropin.numpy.operands import constant, first_tensor, from_host, map_tensors
from xpgrad.dropin.numpy.registry import IMPLEMENTATIONS, name_of
from xpgrad.dropin.numpy.result_order import in_numpys_order
from xpgrad.dropin.numpy.ufunc_methods import METHODS
from xpgrad.dropin.numpy.unsupported import reason_against
from xpgrad.tensors.from_python import NotAnArrayError
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.to_python import is_followed

NO_RULE = "xpgrad has no rule for it"
NO_VALUE = np._NoValue


def is_known(func: Any) -> bool:
    """Whether `func` has an implementation, or a recorded reason for having none."""
    return func in IMPLEMENTATIONS or reason_against(func) is not None


def apply_function(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], like: Tensor | None = None
) -> Any:
    """Call one of NumPy's functions. New arrays go to the device of `like`, or of an argument."""
    if isinstance(func, np.ufunc):
        return apply_ufunc(func, "__call__", args, kwargs)
    if kwargs:
        like = kwargs.get("like", like)
        kwargs = {k: v for k, v in kwargs.items() if k != "like" and v is not NO_VALUE}
        if kwargs.get("order") in ("c", "f", "a", "k"):
            kwargs["order"] = kwargs["order"].upper()
    return _run(func, IMPLEMENTATIONS.get(func), args, kwargs, like)


def apply_method(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method of ndarray. Most share the implementation of the function of that name."""
    method = getattr(np.ndarray, name)
    return apply_function(method if method in IMPLEMENTATIONS else getattr(np, name), args, kwargs)


def apply_ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a ufunc, or a ufunc method such as "reduce". `out` may be given by position."""
    function = IMPLEMENTATIONS.get(ufunc) or special.implementation_for(ufunc)
    implementation = function and partial(METHODS[method], ufunc, function)
    kwargs = {name: value for name, value in kwargs.items() if value is not NO_VALUE}
    return _run(getattr(ufunc, method), implementation, inputs, kwargs, None)


def _run(
    func: Any,
    implementation: Callable[..., Any] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    like: Any,
) -> Any:
    if not isinstance(like, Tensor):
        like = first_tensor((*args, *kwargs.values()))
    token = block_device.set(block_device.get() if like is None else like.device)
    try:
        if implementation is None:
            return _on_constants(func, args, kwargs, reason_against(func) or NO_RULE)
        try:
            return in_numpys_order(func, implementation(*args, **kwargs), args, kwargs)
        except NotAnArrayError as error:  # as in np.where(tensor > 0, "up", "down")
            return _on_constants(func, args, kwargs, f"tensors hold only numbers. {error}")
    finally:
        block_device.reset(token)


def _on_constants(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
    """Let NumPy run a call that has no implementation. Raise if a derivative would be lost."""

    def refuse_if_followed(x: Tensor) -> None:
        if is_followed(x):
            remedy = advice(
                "Call .detach() on the tensor if it is a constant here, or give the derivative "
                "with xg.custom_vjp."
            )
            message = f"{name_of(func)} cannot be differentiated: {reason.rstrip('.')}. {remedy}"
            raise sticky(TypeError(message))

    map_tensors(refuse_if_followed, (args, *kwargs.values()))
    name = name_of(func)
    return from_host(func(*constant(args, name), **constant(kwargs, name)))
