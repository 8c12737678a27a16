"""At x = 0 we take a p-norm's gradient to be 0. For p != 2, nothing gives a second derivative.

The chain rule would silently give 0. These two identity ops raise instead, unless x stays zero, as
a point's distance from itself does.
"""

from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.op import Op, Parents
from xpgrad.ops.checks import anywhere, noise_like, refuse_where
from xpgrad.ops.creation import full_like
from xpgrad.ops.linalg.degenerate import uncertain
from xpgrad.ops.linear import batch_all
from xpgrad.ops.pointwise import equal, logical_and, not_equal, where
from xpgrad.ops.reductions import Axes, all_of

AT_ZERO = "A p-norm has no second derivative where it is zero. Only the square of a 2-norm has."


class UnderNorm(Op):
    """Identity on the input of a norm over `axes`. Its rules apply `NormGradient`."""

    def portable(self, xp: Namespace, /, x: Array, *, axes: Axes) -> Array:
        return x

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return values[:1]

    def vjp(self, g: Value, saved: list[Value], parents: object, /, *, axes: Axes) -> list[Value]:
        return [norm_gradient(g, saved[0], axes=axes)]

    def jvp(self, tangents: list[Value], values: list[Value], /, *, axes: Axes) -> Value:
        return norm_gradient(tangents[0], values[0], axes=axes)

    def batch(self, values: list[Value], batched: list[bool], /, *, axes: Axes) -> Value:
        return self(*batch_all(values, batched), axes=tuple(axis + 1 for axis in axes))


class NormGradient(Op):
    """Identity on a norm's gradient. It also takes `x`, so that differentiating again calls these
    rules, which raise at x = 0."""

    def portable(self, xp: Namespace, /, gradient: Array, x: Array, *, axes: Axes) -> Array:
        return gradient

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return [None, values[1]]

    def vjp(self, g: Value, saved: list[Value], parents: Parents, /, *, axes: Axes) -> list[Value]:
        x = saved[1]
        if parents[1] is None or not anywhere(at_zero := all_of(equal(x, 0), axes=axes)):
            return [g, None]
        return [g, uncertain(full_like(x, 0), where(at_zero, noise_like(x), 0), AT_ZERO)]

    def jvp(self, tangents: list[Value], values: list[Value], /, *, axes: Axes) -> Value:
        if tangents[1] is not None:
            at_zero = all_of(equal(values[1], 0), axes=axes)
            refuse_where(logical_and(at_zero, not_equal(tangents[1], 0)), AT_ZERO)
        return tangents[0]

    def batch(self, values: list[Value], batched: list[bool], /, *, axes: Axes) -> Value:
        return self(*batch_all(values, batched), axes=tuple(axis + 1 for axis in axes))


under_norm, norm_gradient = UnderNorm("under_norm"), NormGradient("norm_gradient")
