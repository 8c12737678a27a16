"""The collectives on tensors. Each returns its result, and leaves its argument as it was."""

import dis
import operator
import sys
import warnings
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, Value, innermost
from xpgrad.core.devices import host
from xpgrad.core.errors import ShapeError
from xpgrad.distributed import ops
from xpgrad.distributed.process_group import world
from xpgrad.ops.indexing import identity, moveaxis, narrow, reshape
from xpgrad.ops.linear import concat, pad
from xpgrad.ops.pointwise import cast, divide
from xpgrad.tensors.functions import statistics
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap

SUMS = ("sum", "mean")
OTHER_REDUCTIONS = {"max": statistics.max, "min": statistics.min, "prod": statistics.prod}


def barrier() -> None:
    """Wait until all ranks have come here."""
    if world().size > 1:
        ops.barrier(what="barrier()", device=host())


def all_reduce(x: ArrayLike, op: str = "sum") -> Tensor:
    """The elementwise "sum", "mean", "max", "min" or "prod" over the ranks.

    >>> all_reduce([1.0, 2.0], "mean")
    Tensor([1., 2.])
    """
    value = _operand(x, "all_reduce")
    _check_reduction(op, (*SUMS, *OTHER_REDUCTIONS))
    if op in SUMS:
        return _summed(ops.all_reduce if world().size > 1 else identity, value, op)
    return OTHER_REDUCTIONS[op](wrap(_stacked(value, f'all_reduce "{op}"')), axis=0)


def broadcast(x: ArrayLike, src: int = 0) -> Tensor:
    """Rank `src`'s tensor. The others pass one of the same shape and dtype."""
    value = _operand(x, "broadcast")
    if not 0 <= operator.index(src) < world().size:
        raise ValueError(f"src must be a rank from 0 to {world().size - 1}, not {src}.")
    return wrap(ops.broadcast(value, root=int(src)) if world().size > 1 else identity(value))


def all_gather(x: ArrayLike, axis: int = 0) -> Tensor:
    """All ranks' tensors, joined along `axis`, in which their lengths may differ.

    Single numbers are joined into a vector.
    """
    value = _operand(x, "all_gather")
    value = _axis_first(value if value.ndim else reshape(value, (1,)), axis, "all_gather")
    lengths = _lengths(value.shape[0])
    if (longest := max(lengths)) == min(lengths):
        whole = reshape(_stacked(value, "all_gather"), (sum(lengths), *value.shape[1:]))
    else:
        value = pad(value, [(0, longest - value.shape[0])] + [(0, 0)] * (value.ndim - 1), 0)
        parts = _stacked(value, f"all_gather with lengths {lengths}")
        rows = reshape(parts, (len(lengths) * longest, *value.shape[1:]))
        spans = [slice(i * longest, i * longest + length) for i, length in enumerate(lengths)]
        whole = concat([narrow(rows, 0, span) for span in spans], 0)
    return wrap(moveaxis(whole, 0, axis))


def reduce_scatter(x: ArrayLike, op: str = "sum", axis: int = 0) -> Tensor:
    """The "sum" or "mean" over the ranks, cut into equal parts along `axis`: this rank's part."""
    value, size = _axis_first(_operand(x, "reduce_scatter"), axis, "reduce_scatter"), world().size
    _check_reduction(op, SUMS)
    length, *rest = value.shape
    if length % size:
        raise ShapeError(f"reduce_scatter cannot cut a length of {length} into {size} equal parts.")
    if size > 1:
        value = reshape(value, (size, length // size, *rest))
    part = _summed(ops.reduce_scatter if size > 1 else identity, value, op)
    return wrap(moveaxis(part._share(), 0, axis))


def all_to_all(x: ArrayLike, lengths: Sequence[int] | None = None, axis: int = 0) -> Tensor:
    """Cut `x` along `axis`, send part r to rank r, and join the parts that arrive, in rank order.

    The parts have these `lengths`, which may differ between ranks. By default they are equal.
    """
    value, size = _axis_first(_operand(x, "all_to_all"), axis, "all_to_all"), world().size
    length = operator.index(value.shape[0])
    sent = tuple(map(operator.index, [length // size] * size if lengths is None else lengths))
    if len(sent) != size or min(sent) < 0 or sum(sent) != length:
        parts = "equal parts" if lengths is None else f"parts of lengths {sent}"
        raise ShapeError(f"all_to_all cannot cut a length of {length} into {size} {parts}.")
    if size == 1:
        return wrap(moveaxis(identity(value), 0, axis))
    table = innermost(ops.all_gather(np.array(sent), purpose="all_to_all, for lengths")).tolist()
    received = tuple([row[world().rank] for row in table])
    purpose = f"all_to_all with lengths {table}"  # so that a compiled step notices a change
    value = ops.all_to_all(value, sent=sent, received=received, purpose=purpose)
    return wrap(moveaxis(value, 0, axis))


def _summed(add_up: Any, value: Value, op: str) -> Tensor:
    """Sum or average, to the dtype of `xg.sum` or `xg.mean`. 16-bit input is summed in float32."""
    dtype = wide = dtypes.dtype_of(value)
    if dtypes.is_half(dtype):
        wide = dtypes.float32
    elif dtype.kind in "biu":
        whole = dtypes.uint64 if dtype.kind == "u" else dtypes.int64
        dtype = wide = dtypes.float64 if op == "mean" else whole
    summed = add_up(cast(value, wide))
    return wrap(cast(divide(summed, world().size) if op == "mean" else summed, dtype))


def _stacked(value: Value, purpose: str) -> Value:
    if world().size == 1:
        return reshape(value, (1, *value.shape))
    return ops.all_gather(value, purpose=purpose)


def _lengths(length: int) -> list[int]:
    """Each rank's length. A compiled step fixes these, and raises if only some ranks change."""
    if world().size == 1:
        return [length]
    return innermost(ops.all_gather(np.array(length), purpose="all_gather, for lengths")).tolist()


def _axis_first(value: Value, axis: int, call: str) -> Value:
    if not -value.ndim <= operator.index(axis) < value.ndim:
        raise ShapeError(f"{call} got axis {axis} for a tensor of shape {tuple(value.shape)}.")
    return moveaxis(value, axis, 0)


def _check_reduction(op: Any, known: tuple[str, ...]) -> None:
    if not isinstance(op, str) or op not in known:
        raise ValueError(f"op must be one of {', '.join(map(repr, known))}, not {op!r}.")


def _operand(x: ArrayLike, call: str) -> Value:
    caller = sys._getframe(2)
    if _is_dropped(caller.f_code, caller.f_lasti):  # PyTorch's collectives work in place
        message = f"{call} does not work in place, and its result is unused: write x = {call}(x)."
        warnings.warn(message, stacklevel=3)
    return as_tensor(x)._share()


@lru_cache(256)
def _is_dropped(code: CodeType, offset: int) -> bool:
    """Whether the result of the call at this bytecode offset is discarded."""
    following = next((step for step in dis.get_instructions(code) if step.offset > offset), None)
    return following is not None and following.opname == "POP_TOP"
