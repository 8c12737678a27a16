"""Clipping gradients, and all parameters as one vector."""

import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, innermost
from xpgrad.core.errors import ShapeError
from xpgrad.nn.functional.operands import widened
from xpgrad.nn.parameter import Parameter
from xpgrad.ops.checks import anywhere
from xpgrad.ops.norms import vector_norm
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.functions.creation import zeros
from xpgrad.tensors.functions.manipulation import concat, stack
from xpgrad.tensors.sparse import SparseGradient, stored_values
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap

__all__ = [
    "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm",
    "parameters_to_vector", "vector_to_parameters",
]  # fmt: skip

Tensors = Tensor | Iterable[Tensor]


def _gradients(parameters: Tensors) -> list[Tensor]:
    """Each gradient once, even if its parameter is listed twice."""
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not listed and isinstance(parameters, Iterator):
        warnings.warn(
            "Nothing was clipped, as this iterator is empty. Has it been used before? "
            "Call model.parameters() anew each time.",
            stacklevel=3,
        )
    if strays := [p for p in listed if not isinstance(p, Tensor)]:
        raise TypeError(f"Clipping takes model.parameters(), not a {type(strays[0]).__name__}.")
    if listed and not any(
        isinstance(p, Parameter) or p.requires_grad or p.grad is not None for p in listed
    ):
        warnings.warn(
            "Nothing was clipped, as these tensors have no .grad. If they are gradients "
            "themselves, scale them by min(1, max_norm / get_total_norm(gradients)).",
            stacklevel=3,
        )
    return [p.grad for p in {id(p): p for p in listed}.values() if p.grad is not None]


def _norm(x: Tensor, order: float) -> Tensor:
    value = widened(x.detach()._share())[0]
    return wrap(vector_norm(value, tuple(range(value.ndim)), order)).reshape(())


def _whole_norm(x: Tensor | SparseGradient, order: float) -> Tensor:
    """The norm of a tensor or a gradient. For a shard, that of the whole table on all ranks."""
    values = stored_values(x)
    if not values.size:  # a rank with no rows must still join the others
        values = zeros((1,), x.dtype, device=x.device)
    if x._shard is None or x._shard.ranks == 1:
        return _norm(values, order)
    norms = x._shard.all_gather(_norm(values, order))
    return norms.sum() if order == 0 else _norm(norms, order)


def get_total_norm(
    tensors: Tensors,
    norm_type: Any = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all these tensors as one vector. Half precision is summed in float32."""
    order = float(norm_type)
    given = [tensors] if isinstance(tensors, Tensor | SparseGradient) else tensors
    terms = [x if isinstance(x, SparseGradient) else as_tensor(x) for x in given]
    with dtypes.ignore_fp_errors():
        norms = [_whole_norm(x, order) for x in terms if 0 not in x.shape or x._shard]
        if not norms:
            return zeros((), dtypes.float32)
        total = _norm(stack([norm.to(norms[0].device) for norm in norms]), order)
    if error_if_nonfinite and anywhere((~fn.isfinite(total))._share(), only_to_refuse=True):
        found = innermost(total._share())
        raise RuntimeError(f"The total norm is {found}, so nothing can be clipped to it.")
    return total


def _shrink(gradients: list[Tensor], max_norm: float, total_norm: Tensor) -> None:
    if not max_norm >= 0:
        raise ValueError(f"max_norm must not be negative, but is {max_norm}.")
    with dtypes.ignore_fp_errors():  # the factor stays a tensor, so a GPU need not synchronize
        factor = fn.minimum(float(max_norm) / (total_norm + 1e-6), 1)
        for gradient in map(stored_values, gradients):
            gradient.data[...] = gradient.detach() * factor.to(gradient.device)


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: ArrayLike, foreach: bool | None = None
) -> None:
    """Scale the gradients by max_norm / total_norm, if that is below 1."""
    _shrink(_gradients(parameters), max_norm, as_tensor(total_norm))


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: Any = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns the old norm."""
    gradients = _gradients(parameters)
    total = get_total_norm(gradients, norm_type, error_if_nonfinite)
    _shrink(gradients, max_norm, total)
    return total


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Limit each element of the gradients to [-clip_value, clip_value]."""
    if not clip_value >= 0:
        raise ValueError(f"clip_value must not be negative, but is {clip_value}.")
    for gradient in map(stored_values, _gradients(parameters)):
        gradient.data[...] = fn.clip(gradient.detach(), -float(clip_value), float(clip_value))


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """All the parameters, flattened and joined into one vector."""
    return concat(list(parameters), axis=None)


def vector_to_parameters(vec: ArrayLike, parameters: Iterable[Tensor]) -> None:
    """Copy the parts of a vector into the parameters, which keep their dtypes and devices."""
    vector, targets = as_tensor(vec).detach(), list(parameters)
    size, start = sum(math.prod(p.shape) for p in targets), 0
    if vector.shape != (size,):
        raise ShapeError(f"These parameters need a vector of shape ({size},), not {vector.shape}.")
    for parameter in targets:
        part = vector[start : start + parameter.size]
        parameter.data[...] = part.reshape(parameter.shape).to(parameter)
        start += parameter.size
