"""`lift`: run plain NumPy code on tensors, also where NumPy's protocols cannot see them.

The function runs as a twin whose bytecode has hooks (`rewriting`), and so does what it calls
(`callees`). Arrays stay arrays until a traced value is written to them (`shadows`), and tensors
answer as the values that they stand for (`standins`). No module, and no original, is changed.
"""

import sys
from collections.abc import Callable
from typing import Any

from xpgrad.dropin.lift import builtin_calls, library_calls, math_calls, nditer  # noqa: F401
from xpgrad.dropin.lift.entry import lifted

NEWEST_PYTHON = (3, 15)


def lift(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, able to take tensors wherever it takes arrays and floats.

    >>> import math, numpy as np, xpgrad as xg
    >>> def legacy(x):
    ...     buffer = np.zeros(2)
    ...     buffer[0] = math.exp(x[0])
    ...     return float(buffer.sum())
    >>> xg.grad(lift(legacy))(np.zeros(1))
    array([1.])
    """
    if not callable(function):
        raise TypeError(f"xg.lift takes a function, not a {type(function).__name__}.")
    if sys.version_info[:2] > NEWEST_PYTHON:
        raise RuntimeError(
            f"This release of xg.lift reads the bytecode of Python 3.11 to 3.{NEWEST_PYTHON[1]}, "
            f"and this is {sys.version.split()[0]}. Upgrade xpgrad."
        )
    return lifted(function)
