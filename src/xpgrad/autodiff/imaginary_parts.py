"""Whether a complex value that happens to be real may be narrowed to a real dtype."""

from contextlib import suppress
from functools import reduce

from xpgrad.autodiff.backward import pull_back
from xpgrad.autodiff.forward import ForwardBox
from xpgrad.autodiff.reverse import ReverseBox
from xpgrad.autodiff.trial_passes import constant
from xpgrad.core.boxes import Box, Value
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import reraise_sticky
from xpgrad.ops.checks import anywhere, noise_like
from xpgrad.ops.elementary import absolute, imag, maximum
from xpgrad.ops.indexing import reshape
from xpgrad.ops.linalg.base import epsilon
from xpgrad.ops.pointwise import greater, multiply
from xpgrad.ops.reductions import largest


def imaginary_part_has_derivative(z: Value) -> bool:
    """Whether any running transform, or the tape, gives Im z a derivative above rounding error.

    In reverse mode, that takes two backward passes from z to the leaves.
    """
    while isinstance(z, Box):
        of_imaginary, of_whole = _derivatives(z)
        if of_imaginary and of_whole:
            tolerance = multiply(_peak(of_whole), epsilon(z) ** 0.5)
            if anywhere(greater(_peak(of_imaginary), tolerance)):
                return True
        z = z.value
    return False


def _derivatives(z: Box) -> tuple[list[Value], list[Value]]:
    """The tangents of Im z and of z, or what random cotangents of the two bring to each leaf."""
    if isinstance(z, ForwardBox):
        return [imag(z.tangent)], [z.tangent]
    if isinstance(z, ReverseBox):
        noise = noise_like(constant(z))
        with suppress(GradientError), reraise_sticky():  # the real pass raises, if it needs z
            of_imaginary, of_whole = (
                pull_back([(z.node, cotangent)], retain=True, probing=True)
                for cotangent in (multiply(imag(noise), 1j), noise)
            )
            return [*of_imaginary.values()], [*of_whole.values()]
    return [], []


def _peak(arrays: list[Value]) -> Value:
    sizes = [absolute(constant(x)) for x in arrays if 0 not in x.shape]
    return reduce(maximum, [reshape(largest(x, axes=tuple(range(x.ndim))), ()) for x in sizes], 0)
