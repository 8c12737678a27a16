"""A norm is a cone, whose tip is at zero. Slope 0 serves there, but no curvature does.

Even for norm(x) ** 2, the chain rule would give a second derivative of 0. These two identities
turn that into an error, unless the vector stays zero, as the distance of a point from itself does.
"""

from collections.abc import Sequence
from typing import Any

from xpgrad.core.boxes import Value
from xpgrad.core.op import Op
from xpgrad.ops.checks import anywhere, refuse_where
from xpgrad.ops.creation import full_like
from xpgrad.ops.linalg.degenerate import doubt, noise_like
from xpgrad.ops.linear import batch_all
from xpgrad.ops.pointwise import equal, logical_and, not_equal, where
from xpgrad.ops.reductions import Axes, all_of

AT_THE_TIP = (
    "A norm has no second derivative where it is zero. For the square of a norm, write "
    "np.sum(x**2) or x @ x, which has."
)


class UnderNorm(Op):
    """`x`, on its way into a norm over `axes`."""

    def portable(self, xp: Any, /, x: Any, *, axes: Axes) -> Any:
        return x

    def save(self, values: list[Value], parents: Sequence[Any]) -> list[Value]:
        return values[:1]

    def vjp(self, g: Value, saved: list[Value], parents: Any, /, *, axes: Axes) -> list[Value]:
        return [norm_slope(g, saved[0], axes=axes)]

    def jvp(self, tangents: list[Value], values: list[Value], /, *, axes: Axes) -> Value:
        return norm_slope(tangents[0], values[0], axes=axes)

    def batch(self, values: list[Value], batched: list[bool], /, *, axes: Axes) -> Value:
        return self(*batch_all(values, batched), axes=tuple(axis + 1 for axis in axes))


class NormSlope(Op):
    """A first derivative itself. It names `x` so that a second one by `x` passes through here."""

    def portable(self, xp: Any, /, slope: Any, x: Any, *, axes: Axes) -> Any:
        return slope

    def save(self, values: list[Value], parents: Sequence[Any]) -> list[Value]:
        return [None, values[1]]

    def vjp(self, g: Value, saved: list[Value], parents: Any, /, *, axes: Axes) -> list[Value]:
        x = saved[1]
        if parents[1] is None or not anywhere(at_tip := all_of(equal(x, 0), axes=axes)):
            return [g, None]
        return [g, doubt(full_like(x, 0), where(at_tip, noise_like(x), 0), AT_THE_TIP)]

    def jvp(self, tangents: list[Value], values: list[Value], /, *, axes: Axes) -> Value:
        if tangents[1] is not None:
            at_tip = all_of(equal(values[1], 0), axes=axes)
            refuse_where(logical_and(at_tip, not_equal(tangents[1], 0)), AT_THE_TIP)
        return tangents[0]

    def batch(self, values: list[Value], batched: list[bool], /, *, axes: Axes) -> Value:
        return self(*batch_all(values, batched), axes=tuple(axis + 1 for axis in axes))


under_norm, norm_slope = UnderNorm("under_norm"), NormSlope("norm_slope")
