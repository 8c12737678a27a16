"""Traced numbers in text. They print as NumPy's do, and reading them back in raises."""

import io
import os
import re
from typing import Any

import numpy as np

from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.dropin.lift.dict_lookups import call_state
from xpgrad.dropin.lift.rewritten_functions import hook, lifted_line
from xpgrad.dropin.shadows import find_tensors, shadow_or_self
from xpgrad.dropin.unwrapping import ATOMS, concrete_value, has_numbers, is_captured
from xpgrad.tensors.numpy_bridge import is_real_tensor
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.to_python import is_followed

MAX_NOTED = 1000  # elements of one array; NumPy abbreviates longer ones

_DECIMAL = re.compile(r"(?:\d+\.\d*|\.\d+|\d+(?=[eE][-+]?\d))(?:[eE][-+]?\d+)?")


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
            state = call_state()
            state.formatted = noted = set() if not state.formatted else state.formatted
            noted |= set(map(_digits, np.ravel(concrete_value(tensor))[:MAX_NOTED]))
    return for_display(x)


def _digits(number: Any) -> str:
    """Five digits, by which a traced number is recognised if it is parsed back from text."""
    return f"{abs(number.real):.5g}"


def check_parsed(numbers: Any) -> None:
    """Raise if numbers that were read from text are traced ones that were written as text."""
    if (noted := call_state().formatted) and not noted.isdisjoint(map(_digits, _floats(numbers))):
        message = (
            f"At {lifted_line()}: a number that is being differentiated was turned into text and "
            "read back, which loses its derivative. Pass on the number, or format "
            "xg.stop_gradient(value) if a constant is what you want."
        )
        raise sticky(GradientError(message))


def check_source(text: str) -> None:
    """`check_parsed` for the numbers in Python source."""
    if call_state().formatted:
        check_parsed([float(number) for number in _DECIMAL.findall(text)])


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
        check_parsed(result)
    return result
