"""The wrapper that `lift` returns: what happens as a lifted call starts and ends."""

import sys
from typing import Any

import numpy as np

from xpgrad.autodiff.modes import running
from xpgrad.core.sticky_errors import adviser, reraise_sticky, sticky
from xpgrad.dropin.lift.caches import is_remembered, remembered_result
from xpgrad.dropin.lift.dict_lookups import CallState
from xpgrad.dropin.lift.hidden_reads import check_callers
from xpgrad.dropin.lift.inline_caches import clear_caches
from xpgrad.dropin.lift.rewritten_functions import HOOKS, Function, lifted_line
from xpgrad.dropin.shadows import PLAIN_OPERANDS, SHADOWS, drop_abandoned, release, with_shadows
from xpgrad.dropin.unwrapping import is_traced
from xpgrad.tensors.numpy_bridge import lifted_call, tensors_are_arrays
from xpgrad.tensors.tensor import Tensor


def _advice() -> str:
    return (
        f"At {lifted_line() or 'the lifted call'}, the value goes into compiled code, or into "
        "other code that cannot be lifted. Give that call its derivative with xg.custom_vjp, "
        "or pass it xg.stop_gradient(value) if a constant is what you want."
    )


def lifted(function: Function, all_tensors: bool = False) -> Function:
    """The function with hooks. With `all_tensors`, it takes real tensors for arrays too."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if all_tensors and not tensors_are_arrays.get():
            token = tensors_are_arrays.set(True)
            try:
                return call(*args, **kwargs)
            finally:
                tensors_are_arrays.reset(token)
        if lifted_call.get() is None:
            return _call_outermost(function, args, kwargs)
        return with_shadows(HOOKS["callee"](function)(*args, **kwargs))

    call.__dict__.update(is_lifted=True, __wrapped__=function)
    return call


def _call_outermost(function: Function, args: Any, kwargs: Any) -> Any:
    if SHADOWS:
        drop_abandoned()
    state, failed = CallState(), True
    state.roots = function, args, kwargs
    tokens: tuple[Any, ...] = lifted_call.set(state), adviser.set(_advice)
    try:
        if running.get():  # the transform raises the errors that the function has swallowed
            result = HOOKS["callee"](function)(*args, **kwargs)
        else:
            with reraise_sticky():
                result = HOOKS["callee"](function)(*args, **kwargs)
        result, failed = with_shadows(result) if SHADOWS else result, False
    finally:
        for token in tokens:
            token.var.reset(token)
        clear_caches()
        try:
            if SHADOWS or np.ndarray not in PLAIN_OPERANDS:
                release(state, failed)
        finally:
            if state.has_traced_keys:
                state.end(failed)
    if SHADOWS:
        check_callers(sys._getframe(1), function)
    is_stale = is_remembered(result) or (state.found_input_equal and not is_traced(result))
    if (
        is_stale
        and isinstance(result, Tensor | float | np.ndarray)
        and running.get()
        and any(map(is_traced, args))
    ):
        raise sticky(remembered_result())
    return result
