"""Products of vectors, matrices and tensors."""

from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.errors import ShapeError
from xpgrad.dropin.numpy.operands import array_of, check_cast, into_out
from xpgrad.dropin.numpy.registry import implements
from xpgrad.tensors.functions import products
from xpgrad.tensors.functions.manipulation import moveaxis, stack
from xpgrad.tensors.tensor import Tensor


@implements(np.dot)
def dot(a: ArrayLike, b: ArrayLike, out: Any = None) -> Any:
    a, b = array_of(a), array_of(b)
    if not a.ndim or not b.ndim:
        return into_out(a * b, out)
    return into_out(a @ b if b.ndim <= 2 else products.tensordot(a, b, ([-1], [-2])), out)


@implements(np.vdot)
def vdot(a: ArrayLike, b: ArrayLike, /) -> Tensor:
    return array_of(a).reshape(-1).conj() @ array_of(b).reshape(-1)


@implements(np.inner)
def inner(a: ArrayLike, b: ArrayLike, /) -> Tensor:
    a, b = array_of(a), array_of(b)
    return dot(a, b.mT if b.ndim > 1 and a.ndim else b)


@implements(np.outer)
def outer(a: ArrayLike, b: ArrayLike, out: Any = None) -> Any:
    return into_out(array_of(a).reshape(-1, 1) * array_of(b).reshape(-1), out)


@implements(np.tensordot)
def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> Tensor:
    return products.tensordot(array_of(a), array_of(b), axes)[...]  # never a scalar


@implements(np.kron)
def kron(a: ArrayLike, b: ArrayLike) -> Tensor:
    a, b = array_of(a), array_of(b)
    left, right = ((1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape for x in (a, b))
    spaced_a = a.reshape([n for length in left for n in (length, 1)])
    spaced_b = b.reshape([n for length in right for n in (1, length)])
    return +(spaced_a * spaced_b).reshape([m * n for m, n in zip(left, right, strict=True)])


@implements(np.cross)
def cross(
    a: ArrayLike, b: ArrayLike, axisa: int = -1, axisb: int = -1, axisc: int = -1,
    axis: int | None = None,
) -> Tensor:  # fmt: skip
    if axis is not None:
        axisa = axisb = axisc = axis
    u: list[Any] = list(moveaxis(array_of(a), axisa, 0))
    v: list[Any] = list(moveaxis(array_of(b), axisb, 0))
    if not {len(u), len(v)} <= {2, 3}:
        raise ShapeError(f"A cross product needs 2 or 3 components, not {len(u)} and {len(v)}.")
    z = u[0] * v[1] - u[1] * v[0]
    if len(u) == len(v) == 2:
        return z
    u, v = [*u, 0], [*v, 0]
    return stack([u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], z], axisc)


@implements(np.einsum)
def einsum(
    *operands: Any, out: Any = None, optimize: Any = False, dtype: DTypeLike = None,
    order: str = "K", casting: str = "safe",
) -> Any:  # fmt: skip
    arguments = list(operands)
    with_subscripts = bool(operands) and isinstance(operands[0], str)
    for i in range(1, len(operands)) if with_subscripts else range(0, len(operands) - 1, 2):
        arguments[i] = x = array_of(operands[i])
        if dtype is not None:
            check_cast(x.dtype, dtype, casting)
            arguments[i] = x.astype(dtype, copy=False)
    is_named = isinstance(optimize, str | list) and optimize
    result = products.einsum(*arguments, optimize=optimize if is_named else "auto")
    return result if out is None else into_out(result, out, casting)
