"""Traced numbers in text. They print as NumPy's do, and reading them back in raises."""

import functools
import io
import os
import sys
from types import CodeType
from typing import Any

import numpy as np

from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.dropin.lift.dict_lookups import call_state, decimals_in, digits
from xpgrad.dropin.lift.rewritten_functions import hook, lifted_frames, lifted_line
from xpgrad.dropin.shadows import find_tensors, shadow_or_self
from xpgrad.dropin.unwrapping import ATOMS, concrete_value, has_numbers, is_captured
from xpgrad.tensors.numpy_bridge import derivative_key, is_real_tensor, lifted_call
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.to_python import is_followed

MAX_NOTED = 1000  # elements of one array; NumPy abbreviates longer ones


def for_display(x: Any) -> Any:
    """What to print or plot for a value."""
    x = shadow_or_self(x)
    if type(x) in (list, tuple) and not ATOMS.issuperset(map(type, x)):
        return type(x)(map(for_display, x))
    is_readable = isinstance(x, Tensor) and (has_numbers(x) or is_captured(x))
    if is_readable and (is_followed(x) or not is_real_tensor(x)):
        return concrete_value(x)
    return x


@hook
def for_text(x: Any) -> Any:
    """`for_display`, for text that the code keeps. The numbers with derivatives are noted."""
    if type(x) in ATOMS:
        return x
    for tensor in find_tensors(x)[1]:
        if is_followed(tensor) and (has_numbers(tensor) or is_captured(tensor)):
            _note(tensor)
    return for_display(x)


def _note(tensor: Tensor) -> None:
    state, derivative = call_state(), derivative_key(tensor._borrow())
    frame = next(lifted_frames(), None) or sys._getframe()
    place = frame.f_code, frame.f_lasti
    for number in map(digits, np.ravel(concrete_value(tensor))[:MAX_NOTED]):
        places = state.formatted.setdefault(number, {})
        places.pop(place, None)  # the newest goes last
        places[place] = derivative
        state.just_formatted.append((number, place))
    if state is lifted_call.get():
        state.watch_dicts()  # the text may become the key of a cache


def forget_shown(since: int) -> None:
    """Forget the numbers that a `print` or logging call formatted in its arguments, and those from
    the position `since` on, which methods such as `__repr__` formatted during the call."""
    state, frame = call_state(), next(lifted_frames(), None)
    while state.just_formatted and frame is not None:
        number, place = state.just_formatted.pop()
        is_argument = place[0] is frame.f_code and _is_inside(*place, frame.f_lasti)
        if is_argument or len(state.just_formatted) >= since:
            state.formatted[number].pop(place, None)


@functools.lru_cache
def _is_inside(code: CodeType, inner: int, outer: int) -> bool:
    """Whether the source of the instruction at one offset is part of that at another."""
    positions = list(code.co_positions())
    a, b = positions[inner // 2], positions[outer // 2]  # first and last line, then the columns
    return None not in a + b and a != b and b[::2] <= a[::2] and a[1::2] <= b[1::2]


def check_parsed(numbers: Any) -> None:
    """Raise if numbers that were read from text are traced ones that were written as text."""
    if any(map(call_state().formatted.get, map(digits, _floats(numbers)))):
        message = (
            f"At {lifted_line()}: a number that is being differentiated was turned into text and "
            "read back, which loses its derivative. Pass on the number, or format "
            "xg.stop_gradient(value) if a constant is what you want."
        )
        raise sticky(GradientError(message))


def check_source(text: str) -> None:
    """`check_parsed` for the numbers in Python source."""
    if call_state().formatted:
        check_parsed(decimals_in(text))


def _floats(item: Any) -> list[Any]:
    if isinstance(item, list | tuple | dict):
        return [
            x for part in (item.values() if isinstance(item, dict) else item) for x in _floats(part)
        ]
    if isinstance(item, np.ndarray):
        return list(item.flat[:MAX_NOTED]) if item.dtype.kind in "fc" else []
    if type(item).__name__ in ("Decimal", "Fraction"):
        return [float(item)]
    return [item] if isinstance(item, float | complex | np.inexact) else []


def is_text(x: Any) -> bool:
    """Whether `x` is text or a file, or a sequence that starts with text."""
    if isinstance(x, list | tuple):
        return bool(x) and is_text(x[0])
    is_words = isinstance(x, np.ndarray) and x.dtype.kind in "SU"
    return is_words or isinstance(x, str | bytes | os.PathLike | io.IOBase)


def checked(result: Any, args: Any) -> Any:
    """The result of a call that may have parsed its first argument."""
    if args and call_state().formatted and is_text(args[0]):
        frame = next(lifted_frames(), None)
        is_literal = frame is not None and id(args[0]) in map(id, frame.f_code.co_consts)
        if not is_literal or os.path.exists(str(args[0])):  # a literal may name a file
            check_parsed(result)
    return result
