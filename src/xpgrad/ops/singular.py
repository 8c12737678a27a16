"""The base class of ops with singular points, at which the chain rule can lose a term.

sqrt at 0 is one: cos(sqrt(x)) has the derivative -1/2 there, but the chain rule gives 0 * inf.
Such an op flags its graph node, and `autodiff.singular_points` finds what is missing.
"""

import weakref

from xpgrad.core.adapters import BOXED, OWNERS, owner_of
from xpgrad.core.boxes import Value, innermost, is_number
from xpgrad.core.capture_api import capturing
from xpgrad.core.op import Op, Parents


class Flagged(list[Value]):
    """The saved values of a node that may be at a singular point."""


FLAGGED = weakref.WeakValueDictionary[int, Flagged]()  # if empty, backward skips the search


def flagged(saved: list[Value]) -> Flagged:
    saved = Flagged(saved)
    FLAGGED[id(saved)] = saved
    return saved


class SingularOp(Op):
    is_kink = False  # whether the first derivative only jumps there, as that of abs does

    def may_be_singular(self, values: list[Value], traced: Parents) -> bool:
        """A quick test of the arguments and results. `traced` has None for constant arguments."""
        raise NotImplementedError


def may_contain(x: Value, point: float) -> bool:
    """Whether an element equals `point`. On a GPU or in a capture, it says yes without looking."""
    adapter = OWNERS.get(type(x))
    if adapter is None or adapter is BOXED:  # not a raw array, which is the rare case
        if is_number(x := innermost(x)):
            return bool(x == point)
        adapter = owner_of(x)
    contains = adapter.kernels.get("contains")
    return contains is None or capturing.get() is not None or contains(x, point)
