"""`jacobian`, `hessian` and `hvp`. A Jacobian is one pass over a batch of all unit vectors."""

import functools
import math
from typing import Any

from xpgrad.autodiff.batching import BatchBox, BatchTrace
from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import dtype_of
from xpgrad.core.trees import Tree, tree_fill, tree_leaves, tree_map
from xpgrad.ops.creation import count_up
from xpgrad.ops.indexing import moveaxis, narrow, reshape
from xpgrad.ops.linear import broadcast_to
from xpgrad.ops.pointwise import add, cast, equal, multiply
from xpgrad.tensors.tensor import wrap
from xpgrad.transforms.common import (
    Argnums,
    Function,
    TransformCall,
    as_chosen,
    choose,
    is_numbers,
    lifted_for,
    push_forward,
    record,
)
from xpgrad.transforms.grad import grad, jvp

__all__ = ["hessian", "hvp", "jacobian"]


class _Basis:
    """The unit vectors for some values, as one batch: example i is 1 at element i, else 0.

    We do not call `vmap`, because each of its examples would draw different random numbers.
    """

    def __init__(self, values: list[Value]) -> None:
        self.shapes = [tuple(value.shape) for value in values]
        self.trace = BatchTrace(count := sum(map(math.prod, self.shapes)))
        self.directions, self.spans, start = [], [], 0
        for value, shape in zip(values, self.shapes, strict=True):
            size, device = math.prod(shape), device_of(value)
            examples = reshape(count_up(length=count, device=device), (count, 1))
            ones = equal(examples, add(count_up(length=size, device=device), start))
            batch = reshape(cast(ones, dtype_of(value)), (self.trace.size, *shape))
            self.directions.append(BatchBox(batch, self.trace))
            self.spans.append(slice(start, start + size))
            start += size

    def blocks(self, found: Value, in_front: bool) -> list[Value]:
        """Split a batched result into a Jacobian block per value, whose axes go first or last."""
        found_shape = tuple(found.shape)
        is_batched = self.trace.owns(found)
        batch = found.value if is_batched else broadcast_to(found, (self.trace.size, *found_shape))
        blocks = []
        for span, shape in zip(self.spans, self.shapes, strict=True):
            part = narrow(batch, 0, span)
            if in_front:
                blocks.append(reshape(part, shape + found_shape))
            else:
                blocks.append(reshape(moveaxis(part, 0, -1), found_shape + shape))
        return blocks


def _by_rows(
    call: TransformCall, function: Function, primals: Tree, has_aux: bool
) -> tuple[Any, ...]:
    out, aux, pull_back = record(call, function, primals, has_aux)
    basis = _Basis(tree_leaves(out))

    def rows(directions: list[Value]) -> list[Value]:
        return tree_leaves(pull_back(directions, True))

    found = rows(basis.directions)
    if any(dtype_of(y).kind == "c" for y in basis.directions):  # `found` covers only the real parts
        imaginary = [multiply(y, 1j if dtype_of(y).kind == "c" else 0) for y in basis.directions]
        found = [add(re, multiply(im, 1j)) for re, im in zip(found, rows(imaginary), strict=True)]
    columns = [basis.blocks(gradient, in_front=True) for gradient in found]
    return out, [[column[i] for column in columns] for i in range(len(basis.shapes))], aux


def _by_columns(
    call: TransformCall, function: Function, primals: Tree, has_aux: bool
) -> tuple[Any, ...]:
    values = tree_map(call.differentiable, primals, is_leaf=is_numbers)
    basis = _Basis(tree_leaves(values))
    tangents = tree_fill(values, map(wrap, basis.directions))
    out, out_tangents, aux = push_forward(call, function, primals, tangents, has_aux)
    return out, [basis.blocks(dy, in_front=False) for dy in tree_leaves(out_tangents)], aux


_MODES = {"reverse": _by_rows, "forward": _by_columns}


def jacobian(
    function: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    mode: str = "reverse",
    sparsity: object = None,
    lift: bool = True,
) -> Function:
    """The derivative of each element of the result by each of the input, which must be real.

    The result's axes come first. "reverse" mode costs less if there are fewer results than
    inputs, and "forward" otherwise. For trees, it gives a tree like the result's of trees like
    the input's.

    With `sparsity`, a matrix that marks the possible nonzeros or "detect", it gives a
    `scipy.sparse.csr_array` with a row for each element of the result.

    >>> jacobian(lambda x: x * x[0])([2.0, 3.0])
    array([[4., 0.],
           [3., 2.]])
    """
    if mode not in _MODES:
        raise ValueError(f'mode must be "reverse" or "forward", not {mode!r}.')
    if sparsity is not None:
        from xpgrad.transforms.sparse_jacobians import SparseJacobian  # which imports SciPy

        sparse = SparseJacobian(sparsity, mode)

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        lifted = lifted_for(function, lift, (args, kwargs))
        of_chosen, primals = choose(lifted, argnums, args, kwargs)
        call = TransformCall((primals, args, kwargs))
        inputs = tree_map(call.differentiable, primals, is_leaf=is_numbers)
        if any(dtype_of(x).kind == "c" for x in tree_leaves(inputs)):
            raise TypeError(
                "No single matrix is the derivative by a complex input. Pass its real and "
                "imaginary parts as two arguments, or use xg.vjp or xg.jvp."
            )
        if sparsity is not None:
            found, aux = sparse(call, of_chosen, primals, has_aux)
        else:
            out, blocks, aux = _MODES[mode](call, of_chosen, primals, has_aux)
            rows = (as_chosen(call.results(tree_fill(inputs, row)), argnums) for row in blocks)
            found = tree_fill(out, rows)
        return (found, call.aux(aux)) if has_aux else found

    return differentiated


def hessian(
    function: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    sparsity: object = None,
    lift: bool = True,
) -> Function:
    """The second derivatives: forward mode over reverse mode. `sparsity` is as in `jacobian`.

    >>> hessian(lambda x: x[0] ** 2 * x[1])([1.0, 3.0])
    array([[6., 2.],
           [2., 0.]])
    """
    gradient = jacobian(function, argnums, has_aux, lift=lift)
    return jacobian(gradient, argnums, has_aux, mode="forward", sparsity=sparsity, lift=lift)


def hvp(
    function: Function, argnums: Argnums = 0, has_aux: bool = False, *, lift: bool = True
) -> Function:
    """The Hessian times a vector, for the price of a few gradients.

    The new function takes the vector as its second argument, as SciPy's `hessp` does:
    `hvp(f)(x, vector, *rest)`. With several `argnums`, the vector is a tuple.

    >>> hvp(lambda x: x[0] ** 2 * x[1])([1.0, 3.0], [1.0, 0.0])
    array([6., 2.])
    """

    def product(first: Any, vector: Tree, /, *rest: Any, **kwargs: Any) -> Any:
        gradient = grad(function, argnums, has_aux, lift=lift)
        of_chosen, primals = choose(gradient, argnums, (first, *rest), kwargs)
        tangents = (vector,) if isinstance(argnums, int) else vector
        _, tangent, *aux = jvp(of_chosen, primals, tangents, has_aux, lift=lift)
        return (tangent, *aux) if has_aux else tangent

    return product
