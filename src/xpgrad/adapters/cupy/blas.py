"""Matrix products through cuBLAS, on our own handle and workspace, and on the current stream.

cuBLAS reads matrices column by column, so it sees a row-major matrix as its transpose. We ask it
for C^T = B^T A^T, which leaves C row-major. An operand that is already transposed gets a flag.
"""

import math
import threading
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from xpgrad.adapters.cupy import libraries
from xpgrad.adapters.cupy.graphs import is_capturing
from xpgrad.adapters.cupy.launch import bfloat16
from xpgrad.adapters.cupy.operands import empty, wide
from xpgrad.core.boxes import Array, Shape
from xpgrad.core.dtypes import DType, float16, float32, float64, uint8

WORKSPACE_BYTES = 32 << 20  # as cuBLAS's manual recommends for an H100
COPIED_IN_A_CALL = 2 << 20  # about the bytes that a GPU copies in the time of one cuBLAS call
PER_THREAD_STREAM = 2  # cudaStreamPerThread: this handle means another stream in each thread
TYPE_NAMES = {
    float32: "CUDA_R_32F",
    float64: "CUDA_R_64F",
    float16: "CUDA_R_16F",
    bfloat16: "CUDA_R_16BF",
}


class CublasHandles:
    """A GPU's cuBLAS handles and workspace. Threads share them, so each call holds the lock."""

    def __init__(self) -> None:
        bindings = libraries.nvmath().bindings
        self.cublas, self.lock = bindings.cublas, threading.Lock()
        self.handle, self.light_handle = self.cublas.create(), bindings.cublasLt.create()
        # Otherwise, the parts of a long half-precision sum may be added in half precision.
        mode = self.cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION
        self.cublas.set_math_mode(self.handle, mode)
        self._stream: tuple[int, int] | None = None
        self._workspace: Array = None

    def stream_and_workspace(self, like: Array) -> tuple[int, Array]:
        """The current stream, and a workspace that no other stream uses."""
        import cupy

        stream = cupy.cuda.get_current_stream()
        if is_capturing():  # a graph must find all its memory in its own pool
            return stream.ptr, empty(like, (WORKSPACE_BYTES,), uint8)
        key = stream.ptr, threading.get_ident() if stream.ptr == PER_THREAD_STREAM else 0
        if key != self._stream:
            self._stream, self._workspace = key, empty(like, (WORKSPACE_BYTES,), uint8)
        return stream.ptr, self._workspace


@cache
def session(gpu: int) -> CublasHandles:
    """The handles of a GPU, which must be the current device at the first call."""
    return CublasHandles()


@cache
def data_type(dtype: DType) -> int:
    return libraries.nvmath().CudaDataType[TYPE_NAMES[dtype]]


@cache
def compute_type(dtype: DType, tf32: bool) -> int:
    kinds = libraries.nvmath().bindings.cublas.ComputeType
    if dtype == float64:
        return kinds.COMPUTE_64F
    return kinds.COMPUTE_32F_FAST_TF32 if tf32 and dtype == float32 else kinds.COMPUTE_32F


@lru_cache(64)
def scalar(number: float, dtype: DType) -> tuple[int, np.ndarray]:
    """cuBLAS takes alpha and beta by host address. Return one, and the array that owns it."""
    array = np.array(number, wide(dtype))
    return array.ctypes.data, array


class Matrix(NamedTuple):
    """A matrix's memory layout, in cuBLAS's terms."""

    transposed: int  # 0 and 1 are CUBLAS_OP_N and CUBLAS_OP_T
    leading: int  # elements from one row to the next, or if transposed, from column to column


@lru_cache(4096)
def layout(shape: Shape, strides: Shape, itemsize: int) -> Matrix | None:
    """The layout of the last two axes, or None if they have to be copied."""
    if any(s % itemsize or s < 0 for n, s in zip(shape, strides, strict=True) if n > 1):
        return None
    for transposed, (outer, inner) in enumerate([(-2, -1), (-1, -2)]):
        leading = strides[outer] // itemsize if shape[outer] > 1 else shape[inner]
        if leading >= shape[inner] and (shape[inner] == 1 or strides[inner] == itemsize):
            return Matrix(transposed, leading)
    return None


@lru_cache(4096)
def _batches(stack: Shape, *strides: Shape) -> list[tuple[int, Shape]]:
    """Merge batch axes where all operands allow it. Returns (length, strides), longest last."""
    axes: list[tuple[int, Shape]] = []
    for length, steps in zip(stack, zip(*strides, strict=False), strict=False):
        if length > 1:
            if axes and axes[-1][1] == tuple(length * step for step in steps):
                length *= axes.pop()[0]
            axes.append((length, steps))
    return sorted(axes) or [(1, (0,) * len(strides))]


def _calls(*arrays: Array) -> int:
    """The number of cuBLAS calls: each takes one batch axis, so the others need a loop."""
    *loops, _ = _batches(arrays[0].shape[:-2], *(x.strides for x in arrays))
    return math.prod(length for length, _ in loops)


def multipliable(x: Array) -> Array:
    """`x`, or a copy if cuBLAS cannot read its strides or would need too many calls for it."""
    if layout(x.shape, x.strides, x.itemsize) is None:
        return x.copy()
    if x.ndim <= 3 or (_calls(x) - 1) * COPIED_IN_A_CALL <= x.nbytes:
        return x
    return x.mT.copy().mT if x.strides[-2] == x.itemsize else x.copy()


def gemm(out: Array, a: Array, b: Array, alpha: float = 1.0, add: bool = False) -> None:
    """out = alpha a b, or out += alpha a b, for stacks of one shape that are not empty.

    `out` has row-major matrices, in the operands' dtype or, for half precision, in float32.
    """
    a, b = multipliable(a), multipliable(b)
    left, right, result = (layout(x.shape, x.strides, x.itemsize) for x in (a, b, out))
    assert left and right and result
    *loops, (count, steps) = _batches(out.shape[:-2], b.strides, a.strides, out.strides)
    starts = [(b.data.ptr, a.data.ptr, out.data.ptr)]
    for length, (dp, dq, dr) in loops:
        starts = [(p + i * dp, q + i * dq, r + i * dr) for p, q, r in starts for i in range(length)]

    sizes = out.shape[-1], out.shape[-2], a.shape[-1]
    suffix = "_64" if max(*sizes, count, left.leading, right.leading, result.leading) >> 31 else ""
    kind, out_kind = data_type(a.dtype), data_type(out.dtype)
    factor, kept = scalar(alpha, a.dtype), scalar(float(add), a.dtype)
    handles = session(out.data.device_id)
    cublas, handle = handles.cublas, handles.handle
    function = getattr(cublas, ("gemm_strided_batched_ex" if count > 1 else "gemm_ex") + suffix)
    method = compute_type(a.dtype, libraries.allow_tf32), cublas.GemmAlgo.DEFAULT
    # The batched function also takes a stride after each matrix, and finally the batch count.
    by_b, by_a, by_out = [(), (), ()] if count == 1 else (
        (steps[0] // b.itemsize,), (steps[1] // a.itemsize,), (steps[2] // out.itemsize, count)
    )  # fmt: skip
    with handles.lock:
        stream, workspace = handles.stream_and_workspace(out)
        cublas.set_stream(handle, stream)  # first, because this resets the workspace
        cublas.set_workspace(handle, workspace.data.ptr, WORKSPACE_BYTES)
        for at_b, at_a, at_out in starts:
            function(
                handle, right.transposed, left.transposed, *sizes, factor[0],
                at_b, kind, right.leading, *by_b,
                at_a, kind, left.leading, *by_a, kept[0],
                at_out, out_kind, result.leading, *by_out, *method,
            )  # fmt: skip
