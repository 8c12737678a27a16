"""Where NumPy's functions and ufuncs arrive when they are given a tensor."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.devices import block_device
from xpgrad.core.refusals import refusal
from xpgrad.dropin.operands import constant, first_tensor, for_plain_array, from_host, map_tensors
from xpgrad.dropin.registry import IMPLEMENTATIONS, REFUSALS, name_of
from xpgrad.tensors.exports import is_followed
from xpgrad.tensors.inputs import NotAnArrayError
from xpgrad.tensors.tensor import Tensor


def is_known(func: Any) -> bool:
    """Whether `func` is supported, or refused with a reason."""
    return func in IMPLEMENTATIONS or func in REFUSALS


def apply_function(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], like: Tensor | None = None
) -> Any:
    """Call one of NumPy's functions. New arrays go to the device of `like`, or of an argument."""
    if "like" in kwargs:
        kwargs = dict(kwargs)
        like = kwargs.pop("like")
    implementation = IMPLEMENTATIONS.get(func)
    if implementation is None and hasattr(func, "_implementation"):
        return func._implementation(*args, **kwargs)
    return _run(func, implementation, args, kwargs, like)


def apply_ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a ufunc, or a method of it such as "reduce". `out` may also follow the inputs."""
    from xpgrad.tensors.exports import _UFUNCS

    function = IMPLEMENTATIONS.get(ufunc) or _UFUNCS.get(ufunc)
    if "out" in kwargs and isinstance(kwargs["out"][0], np.ndarray):
        for_plain_array(kwargs["out"][0], inputs)
    if function is None or method != "__call__" or kwargs:
        return _run(getattr(ufunc, method), None, inputs, kwargs, None)
    return _run(ufunc, function, inputs, kwargs, None)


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
            return _on_constants(func, args, kwargs, REFUSALS.get(func, "it has no rule here"))
        try:
            return implementation(*args, **kwargs)
        except NotAnArrayError as error:  # as in np.where(tensor > 0, "up", "down")
            return _on_constants(func, args, kwargs, f"tensors hold only numbers. {error}")
    finally:
        block_device.reset(token)


def _on_constants(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
    """NumPy itself runs the call, unless that would lose a derivative."""

    def refuse_if_followed(x: Tensor) -> None:
        if is_followed(x):
            message = (
                f"{name_of(func)} cannot be differentiated: {reason.rstrip('.')}. Call .detach() "
                "on the tensor if it is a constant here, or give the derivative with xg.custom_vjp."
            )
            raise refusal(TypeError(message))

    map_tensors(refuse_if_followed, (args, *kwargs.values()))
    name = name_of(func)
    return from_host(func(*constant(args, name), **constant(kwargs, name)))
