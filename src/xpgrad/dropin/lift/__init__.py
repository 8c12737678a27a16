"""Lifting runs plain NumPy code on tensors, also where NumPy's protocols cannot see them.

The function runs as a copy whose bytecode calls hooks (`rewriting`), and so does what it calls
(`callees`). An array stays an array until a traced value is written to it (`dropin/shadows.py`).
Modules and original functions stay unchanged, except that `trampolines` swaps the code of some
methods while a shadow exists. Start at `entry`, then `rewriting`.
"""

import functools
import sys

from xpgrad.dropin.lift import builtin_calls, library_calls, math_calls, nditer  # noqa: F401
from xpgrad.dropin.lift.entry import lifted
from xpgrad.dropin.lift.rewritten_functions import Function
from xpgrad.tensors.registry import NEWEST_LIFTED_PYTHON as NEWEST_PYTHON


def lift(function: Function) -> Function:
    """The same function, able to take tensors wherever it takes arrays and floats.

    A transform that is given no tensor does this by itself.

    >>> import math, numpy as np, xpgrad as xg
    >>> def legacy(x):
    ...     buffer = np.zeros(2)
    ...     buffer[0] = math.exp(x[0])
    ...     return float(buffer.sum())
    >>> x = xg.tensor([0.0], requires_grad=True)
    >>> lift(legacy)(x).backward()
    >>> x.grad
    Tensor([1.])
    """
    if not callable(function):
        raise TypeError(f"xg.lift takes a function, not a {type(function).__name__}.")
    if sys.version_info[:2] > NEWEST_PYTHON:
        raise RuntimeError(
            f"This release of xg.lift reads the bytecode of Python 3.11 to 3.{NEWEST_PYTHON[1]}, "
            f"and this is {sys.version.split()[0]}. Upgrade xpgrad."
        )
    return functools.update_wrapper(lifted(function, all_tensors=True), function, updated=())
