"""Masked arrays, `np.matrix`, xarray and other arrays with rules of their own, as operands.

Each call runs twice. The array's library runs it on plain numbers, which gives the result's class,
shape, mask and labels. Then it runs on tensors, which gives the derivative, and the numbers of the
two runs must agree. Start at `traced.py`.
"""

from xpgrad.dropin.wrappers.traced import (
    TracedWrapper,
    applies,
    call,
    has_traced,
    method_named,
    numbers_of,
    operate,
)

__all__ = [
    "TracedWrapper",
    "applies",
    "call",
    "has_traced",
    "method_named",
    "numbers_of",
    "operate",
]
