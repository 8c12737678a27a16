"""Translations of the ops that make, index, join and reduce arrays."""

import math
from functools import reduce
from typing import Any

import numpy as np

from xpgrad.core.boxes import Shape
from xpgrad.core.dtypes import DType, bool_, float32, int32, int64, is_floating
from xpgrad.core.graph import Var
from xpgrad.formats.onnx.builder import Builder, VarOrNumber, translates
from xpgrad.ops.view_steps import Path, Permute, Reshape, Slice

END = 2**63 - 1  # as a slice's stop, with either sign, it means the end of the axis
REDUCTIONS = {"sum": "ReduceSum", "prod": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}


@translates("full")
def _full(b: Builder, *, shape: Shape, fill: VarOrNumber, dtype: DType, device: object) -> str:
    return b.Expand(fill, shape)


@translates("count_up")
def _count_up(b: Builder, *, length: Any, device: object) -> str:
    return b.Range(0, length, 1)


@translates("broadcast")
def _broadcast(b: Builder, x: Var, *, shape: Shape) -> str:
    return b.Expand(x, shape)


@translates("concat")
def _concat(b: Builder, *arrays: Var, axis: int, lengths: Shape) -> str:
    return b.Concat(*arrays, axis=axis)


def _view(b: Builder, x: str, path: Path) -> str:
    for view_step in path:
        if isinstance(view_step, Reshape):
            x = b.reshape(x, view_step.after)
        elif isinstance(view_step, Permute):
            x = b.Transpose(x, perm=view_step.axes) if len(view_step.axes) > 1 else x
        else:
            x = _slice(b, x, view_step)
    return x


def _slice(b: Builder, x: str, view_step: Slice) -> str:
    spans, dropped = [], []
    for axis, item in enumerate(view_step.key[:-1]):
        if not isinstance(item, slice):
            dropped.append((axis, item))
        elif item != slice(None):
            step = item.step or 1
            stop = item.stop if item.stop is not None else END if step > 0 else -END
            spans.append((0 if item.start is None else item.start, stop, axis, step))
    if spans:
        x = b.Slice(x, *zip(*spans, strict=True))
    for axis, index in reversed(dropped):
        x = b.Gather(x, b.cast(index, int64), axis=axis)
    return x


def _gather(b: Builder, x: str, indices: tuple[Var, ...]) -> str:
    """`x[indices]`, for integer arrays that index the leading axes."""
    names = [b.cast(index, int64) for index in indices]
    if len(names) < 2:
        return b.Gather(x, names[0], axis=0) if names else x
    # Broadcast the indices by adding zeros. After Expand, empty ones crash ONNX Runtime's GatherND.
    zero = b.Mul(reduce(b.Add, names), b.cast(0, int64))
    columns = [b.Unsqueeze(b.Add(name, zero), [-1]) for name in names]
    return b.GatherND(x, b.Concat(*columns, axis=-1))


@translates("read")
def _read(b: Builder, x: Var, *indices: Var, path: Path, copy: bool = False) -> str:
    return _gather(b, _view(b, b.input(x), path), indices)


@translates("write")
def _write(
    b: Builder, x: Var, update: VarOrNumber, *indices: Var, path: Path, add: bool, reuse: bool
) -> str:
    """A write becomes a scatter. Indexing an array of flat positions gives each update's target."""
    everywhere = b.Range(np.array(0, int64), b.Size(x), np.array(1, int64))
    places = _gather(b, _view(b, b.reshape(everywhere, x.shape), path), indices)
    updates = b.Expand(b.cast(update, x.dtype), b.Shape(places))
    lines = (b.Reshape(part, [-1]) for part in (x, places, updates))
    return b.reshape(b.ScatterElements(*lines, reduction="add" if add else "none"), x.shape)


def _numeric(dtype: DType) -> DType:
    """ONNX Runtime's reductions take neither booleans nor short or unsigned integers."""
    return int64 if dtype.kind in "biu" and dtype != int32 else dtype


@translates(*REDUCTIONS)
def _reduce(b: Builder, x: Var, *, axes: tuple[int, ...]) -> str:
    return reduced(b, REDUCTIONS[b.instr.name], x, axes) if axes else b.cast(x, b.out.dtype)


def reduced(b: Builder, operator: str, x: Var, axes: tuple[int, ...]) -> str:
    result = b.out.dtype
    out = b.node(operator, b.cast(x, _numeric(result)), axes)
    if operator in ("ReduceMax", "ReduceMin") and is_floating(result):  # these may skip a NaN
        out = b.Where(_some(b, b.IsNaN(x), axes), math.nan, out)
    return b.converted(out, _numeric(result), result)


@translates("any")
def _any(b: Builder, x: Var, *, axes: tuple[int, ...]) -> str:
    return _some(b, b.cast(x, bool_), axes)


@translates("all")
def _all(b: Builder, x: Var, *, axes: tuple[int, ...]) -> str:
    return b.Not(_some(b, b.Not(b.cast(x, bool_)), axes))


def _some(b: Builder, flags: str, axes: tuple[int, ...]) -> str:
    """`any`, as a count of true flags, since ONNX Runtime's sum also works on empty arrays."""
    count = b.ReduceSum(b.converted(flags, bool_, float32), axes, noop_with_empty_axes=1)
    return b.converted(count, float32, bool_)


@translates("cumsum")
def _cumsum(b: Builder, x: Var) -> str:
    dtype = _numeric(b.out.dtype)
    return b.converted(b.CumSum(b.cast(x, dtype), np.array(-1, int64)), dtype, b.out.dtype)


@translates("argmax", "argmin")
def _arg_extreme(b: Builder, x: Var) -> str:
    operator = "ArgMax" if b.instr.name == "argmax" else "ArgMin"
    place = b.node(operator, b.cast(x, _numeric(x.dtype)), axis=x.ndim - 1)
    if not is_floating(x.dtype):
        return place
    is_nan = b.IsNaN(x)  # as in NumPy, the first NaN wins
    first_nan = b.ArgMax(b.converted(is_nan, bool_, float32), axis=x.ndim - 1)
    return b.Where(_some(b, is_nan, (x.ndim - 1,)), first_nan, place)


@translates("argsort")
def _argsort(b: Builder, x: Var) -> str:
    return b.node("TopK", b.cast(x, _numeric(x.dtype)), x.shape[-1:], largest=0, outputs=2)[1]


@translates("searchsorted")
def _searchsorted(b: Builder, table: Var, needles: Var, *, side: str) -> str:
    """Count the entries that come before each needle."""
    dtype = _numeric(np.result_type(table.dtype, needles.dtype))
    operator = "Less" if side == "left" else "LessOrEqual"
    before = b.node(operator, b.cast(table, dtype), b.Unsqueeze(b.cast(needles, dtype), [-1]))
    return b.ReduceSum(b.converted(before, bool_, int64), [needles.ndim], keepdims=0)


@translates("matmul")
def _matmul(b: Builder, left: Var, right: Var) -> str:
    dtype = _numeric(b.out.dtype)
    return b.converted(b.MatMul(b.cast(left, dtype), b.cast(right, dtype)), dtype, b.out.dtype)
