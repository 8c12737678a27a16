"""`custom_root`: differentiate the solution of f(x) = 0 by the implicit function theorem.

Let x be the root and J the Jacobian of f there, both as constants. The step x - J⁻¹ f(x) leaves
the value of x as it is, but gives it the first derivative of the root by whatever f depends on.
Each further step makes one more order of derivative right.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.autodiff.forward import ForwardBox
from xpgrad.autodiff.modes import running
from xpgrad.autodiff.reverse import TAPE, ReverseBox
from xpgrad.core.boxes import Box
from xpgrad.core.dtypes import ignore_fp_errors, is_inexact
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.core.trees import Tree, tree_fill, tree_leaves, tree_map
from xpgrad.core.user_code import user_line
from xpgrad.ops.checks import anywhere
from xpgrad.tensors.functions import linalg
from xpgrad.tensors.functions.creation import asarray, zeros_like
from xpgrad.tensors.functions.elementwise import isfinite
from xpgrad.tensors.functions.manipulation import concat
from xpgrad.tensors.tape import no_grad, strip_finished_traces
from xpgrad.tensors.tensor import Tensor, as_tensor
from xpgrad.transforms.common import Function, is_numbers
from xpgrad.transforms.grad import jvp, vjp
from xpgrad.transforms.jacobians import jacobian

VectorMap = Callable[[Tensor], Tensor]
Inverter = Callable[[VectorMap, Tensor], VectorMap]  # from f and x to the map r -> J⁻¹ r

TOLERANCE = 1e-2  # how far an answer may be from the root, relative to 1 + |root|
ORDERS_ON_THE_TAPE = 7  # the tape cannot know how often backward() will be differentiated again
NOT_CONVERGED = "the solver did not converge"
NOT_SIMPLE = "it is not a simple root or an isolated minimum, but a singular point or a jump"


def custom_root(
    f: Function,
    initial_guess: Tree,
    solve: Function,
    tangent_solve: Function | None = None,
    has_aux: bool = False,
) -> Tree:
    """The root `solve(f, initial_guess)`, with the derivatives that f(root) = 0 implies.

    `solve` is not differentiated, so it may be any loop or compiled solver. `f` gets its parameters
    by closure. `tangent_solve(g, y)` solves g(x) = y for a linear g; by default, a dense solve
    does. With `has_aux`, `solve` returns (root, aux) and so does this function; aux is a constant.

    >>> import xpgrad as xg
    >>> def bisect(f, x):
    ...     for k in range(50):
    ...         x = x - xg.sign(f(x)) / 2**k
    ...     return x
    >>> print(f"{xg.grad(lambda a: custom_root(lambda x: x**3 - a, 1.0, bisect))(8.0):.4f}")
    0.0833
    """
    # Whatever f caches on its first call must keep its derivative, so that call is not paused.
    with contextlib.suppress(ArithmeticError, TypeError, ValueError), ignore_fp_errors():
        f(tree_map(lambda x: x.copy() if hasattr(x, "copy") else x, initial_guess))
    with no_grad():
        found = solve(f, initial_guess)
    root, aux = found if has_aux else (found, None)
    if running.get() or count_orders(_ravel(f(_unravel(root, _ravel(root)._constant())))):
        root = implicit_root(f, root, tangent_solve)
    return (root, aux) if has_aux else root


def implicit_root(
    f: Function, root: Tree, tangent_solve: Function | None = None, tolerance: float = TOLERANCE
) -> Tree:
    """A root that has been found already, with its derivatives."""
    start = _ravel(root)._constant()

    def of_vectors(function: Function) -> VectorMap:
        return lambda x: _ravel(function(_unravel(root, x)))

    def invert(residual: VectorMap, x: Tensor) -> VectorMap:
        if tangent_solve is None:
            return _invert_jacobian(residual, x)
        solve = of_vectors(functools.partial(tangent_solve, linear))
        return _away_from_zero(solve, x)

    def linear(v: Tree) -> Tree:
        return _unravel(root, jvp(of_vectors(f), (start,), (_ravel(v),))[1])

    return _unravel(root, implicit_vector(of_vectors(f), start, tolerance, invert))


def implicit_vector(
    f: VectorMap, root: Tensor, tolerance: float = TOLERANCE, invert: Inverter | None = None
) -> Tensor:
    """`implicit_root` for a real vector. Raises unless the root is simple."""
    with no_grad(), ignore_fp_errors():
        refined, inverse = _refine(f, root, tolerance, invert or _invert_jacobian)
    return root + perturbation(newton_steps(f, refined, inverse))


def newton_steps(f: VectorMap, x: Tensor, inverse: VectorMap, **options: int) -> Tensor:
    """Give the root x its derivatives, by one step of length zero for each order."""
    residual = f(x.copy())
    for order in range(count_orders(residual, **options)):
        x = x - inverse(perturbation(f(x.copy()) if order else residual))
    return x


def perturbation(x: Tensor) -> Tensor:
    """Zeros that have the derivatives of x."""
    return x - x._constant()


def count_orders(x: Tensor, on_the_tape: int = ORDERS_ON_THE_TAPE) -> int:
    """The highest order of derivative that can be asked of x."""
    orders, value = 0, strip_finished_traces(x._borrow())
    while isinstance(value, Box):
        if isinstance(value, ForwardBox | ReverseBox):
            orders += on_the_tape if value.trace is TAPE else 1
        value = value.value
    return orders


def no_derivative(reason: str) -> GradientError:
    message = f"At {user_line()}: the solver's answer has no derivative, because {reason}."
    return sticky(GradientError(message))


def _refine(
    f: VectorMap, x: Tensor, tolerance: float, invert: Inverter
) -> tuple[Tensor, VectorMap]:
    """Improve the solver's answer by Newton's method, which also shows if the root is simple.

    Near a simple root the Jacobian hardly changes, and the steps shrink fast. Near a multiple root
    each step changes the Jacobian by half or more, and at a jump the steps do not shrink.
    """
    eps = float(np.finfo(x.dtype).eps)
    if (residual := f(x.copy())._constant()).shape != x.shape:
        raise no_derivative(f"there are {residual.size} equations for {x.size} unknowns")
    step = (inverse := invert(f, x))(residual)._constant()
    _require(abs(step) <= tolerance * (1 + abs(x)), f"{NOT_CONVERGED}, or {NOT_SIMPLE}")
    for _ in range(8):
        if not anywhere((step != 0)._share()):
            break
        x, length = x - step, _norm(step)
        inverse = invert(f, x)
        _require(_norm(inverse(residual) - step) <= length / 5, NOT_SIMPLE)
        step = inverse(residual := f(x.copy())._constant())._constant()
        rounding_noise = eps ** (1 / 3) * _norm(x) + 1000 * eps
        _require((_norm(step) <= length / 2) | (_norm(step) <= rounding_noise), NOT_SIMPLE)
        if not anywhere((_norm(step) > math.sqrt(eps) * _norm(x) + eps)._share()):
            break
    return x, inverse


def _norm(x: Tensor) -> Tensor:
    return abs(x).max()


def _require(condition: Tensor, reason: str) -> None:
    if anywhere((~condition)._share(), only_to_refuse=True):
        raise no_derivative(reason)


def _random_like(x: Tensor) -> Tensor:
    numbers = np.random.default_rng(0).uniform(1, 2, x.shape)
    return asarray(numbers, dtype=x.dtype, device=x.device)


def _invert_jacobian(f: VectorMap, x: Tensor) -> VectorMap:
    if x.size > 32:  # many independent equations have a diagonal Jacobian, so build no matrix
        pull_back, probe = vjp(f, x)[1], _random_like(x)
        diagonal, check = (pull_back(g)[0]._constant() for g in (zeros_like(x) + 1, probe))
        if not anywhere((~(abs(check - diagonal * probe) < 1e-12 * abs(check)))._share()):
            return lambda residual: residual / diagonal
    matrix = as_tensor(jacobian(f)(x))._constant()
    _require(isfinite(matrix), NOT_SIMPLE)
    try:
        inverse = linalg.inv(matrix)
    except np.linalg.LinAlgError:
        raise no_derivative(NOT_SIMPLE) from None
    # This condition number (Bauer's) does not depend on the units of the equations or unknowns.
    condition = (abs(inverse) * abs(matrix).T).sum()
    _require(condition < 0.01 / np.finfo(x.dtype).eps, NOT_SIMPLE)
    return lambda residual: inverse @ residual


def _away_from_zero(solve: VectorMap, like: Tensor) -> VectorMap:
    """The same linear map. A hand-written iteration would return at once on a residual of zero."""
    offset = _random_like(like)

    def shifted(residual: Tensor) -> Tensor:
        if anywhere((residual != 0)._share()):
            return solve(residual)
        return solve(residual + offset) - solve(offset)

    return shifted


def _ravel(tree: Tree) -> Tensor:
    """All the numbers of a tree in one real vector."""
    parts = []
    for leaf in map(as_tensor, tree_leaves(tree)):
        leaf = leaf if is_inexact(leaf.dtype) else leaf.astype(np.float64)
        parts += [leaf.real, leaf.imag] if leaf.dtype.kind == "c" else [leaf]
    return concat([part.reshape(-1) for part in parts])


def _unravel(like: Tree, vector: Tensor) -> Tree:
    """The inverse of `_ravel`. A Python number in `like` comes back acting as one."""
    start, leaves = 0, list[Any]()
    outline = tree_map(lambda x: np.array(x) if is_numbers(x) else x, like, is_leaf=is_numbers)
    for leaf in tree_leaves(outline):
        size, is_complex = (example := as_tensor(leaf)).size, example.dtype.kind == "c"
        part = vector[start : (start := start + size)]
        if is_complex:
            part = part + 1j * vector[start : (start := start + size)]
        leaves.append(+part.reshape(example.shape))
        leaves[-1]._is_weak_scalar = type(leaf) in (float, complex)
    return tree_fill(outline, leaves)
