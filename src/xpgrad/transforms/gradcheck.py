"""`gradcheck`: compare a derivative with finite differences."""

from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.dtypes import complex128, float64, is_inexact
from xpgrad.core.errors import GradientError
from xpgrad.core.trees import Tree, tree_leaves, tree_map
from xpgrad.tensors.from_python import NotAnArrayError
from xpgrad.tensors.tape import no_grad
from xpgrad.tensors.tensor import Tensor, as_tensor
from xpgrad.transforms.common import Argnums, Function, choose, is_numbers, lifted_for
from xpgrad.transforms.grad import vjp


def gradcheck(
    function: Function,
    *args: Any,
    argnums: Argnums | None = None,
    has_aux: bool = False,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    lift: bool = True,
) -> bool:
    """True if reverse mode agrees with central differences in float64; else a `GradientError`.

    The arguments may come as one tuple. By default, all floating-point ones are checked. It costs
    two calls for each element of the inputs, and a backward pass for each of the result.

    >>> gradcheck(lambda x, y: x * y**2, [1.0, 2.0], 3.0)
    True
    """
    if len(args) == 1 and type(args[0]) is tuple:
        args = args[0]
    if argnums is None:
        argnums = [i for i, arg in enumerate(args) if _is_floating(arg)]
    of_chosen, primals = choose(lifted_for(function, lift, args), argnums, args, {})
    if not primals or not _is_floating(primals):
        raise TypeError("gradcheck needs floating-point arguments: write 1.0 for 1.")
    primals = tree_map(_in_double_precision, primals, is_leaf=is_numbers)

    def results(*inputs: Any) -> list[Tensor]:
        out = of_chosen(*inputs)
        return [as_tensor(y) for y in tree_leaves(out[0] if has_aux else out)]

    with no_grad():
        out, pull_back = vjp(results, *primals, lift=False)
        rows = [_numbers(pull_back(seeds)) for seeds, _ in _directions(out)]
        names = [name for _, name in _directions(out)]
        for column, (step, name) in enumerate(_directions(primals)):
            ahead, behind = (
                _numbers(results(*tree_map(lambda x, v, h=h: x + h * v, primals, step)))
                for h in (eps, -eps)
            )
            expected, found = (ahead - behind) / (2 * eps), np.array([r[column] for r in rows])
            for row in np.flatnonzero(~np.isclose(found, expected, rtol, atol)):
                raise GradientError(
                    f"The derivative of result {names[row]} by input {name} is {found[row]:.6g}, "
                    f"but finite differences give {expected[row]:.6g}."
                )
    return True


def _is_floating(tree: Tree) -> bool:
    try:
        kinds = tree_map(lambda x: is_inexact(as_tensor(x).dtype), tree, is_leaf=is_numbers)
    except NotAnArrayError:
        return False
    return set(tree_leaves(kinds)) == {True}


def _in_double_precision(leaf: ArrayLike) -> Tensor:
    x = as_tensor(leaf).detach()
    return x.astype(complex128 if x.dtype.kind == "c" else float64)


def _numbers(tree: Tree) -> np.ndarray:
    """All elements in one real vector, with each imaginary part after its real part."""
    arrays = [x.detach().numpy().ravel() for x in tree_leaves(tree)]
    wide = [x.astype(complex).view(float) if x.dtype.kind == "c" else x for x in arrays]
    return np.concatenate(wide, dtype=float)


def _directions(tree: Tree) -> Any:
    """A step of 1 along each entry of `_numbers(tree)`, as a tree, with the entry's name."""
    for position, leaf in enumerate(tree_leaves(tree)):
        for index in np.ndindex(leaf.shape):
            for unit in (1, 1j) if leaf.dtype.kind == "c" else (1,):
                step = tree_map(lambda x: as_tensor(np.zeros(x.shape, x.dtype)).to(x), tree)
                tree_leaves(step)[position][index] = unit
                yield step, f"{position}{list(index) or ''}{'.imag' if unit == 1j else ''}"
