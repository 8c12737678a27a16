"""Products through cuBLASLt, which can add a bias and an activation (an "epilogue")."""

import weakref
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from xpgrad.adapters.cupy import blas, libraries
from xpgrad.adapters.cupy.blas import WORKSPACE_BYTES, Matrix
from xpgrad.adapters.cupy.operands import dense, empty, wide
from xpgrad.core.boxes import Array
from xpgrad.core.dtypes import DType

ALIGNMENT = 16  # a plan serves all operands whose addresses are multiples of this


def _set(setter: Callable[..., None], target: int, attribute: int, value: np.generic) -> None:
    array = np.array(value)
    setter(target, attribute, array.ctypes.data, array.nbytes)


class Plan:
    """The descriptors of one kind of product, and the algorithm that cuBLASLt picks for it."""

    def __init__(
        self, gpu: int, dtype: DType, sizes: tuple[int, int, int],
        layouts: tuple[Matrix, Matrix, Matrix], epilogue: str, tf32: bool,
    ) -> None:  # fmt: skip
        self.lt = lt = libraries.nvmath().bindings.cublasLt
        self.session = blas.session(gpu)
        types = blas.compute_type(dtype, tf32), blas.data_type(wide(dtype))
        self.operation = self._own(lt.matmul_desc_create(*types), lt.matmul_desc_destroy)
        self.describe("TRANSA", np.int32(layouts[0].transposed))
        self.describe("TRANSB", np.int32(layouts[1].transposed))
        self.describe("EPILOGUE", np.uint32(lt.Epilogue[epilogue]))
        self.describe("BIAS_POINTER", np.uintp(ALIGNMENT))  # the search reads only its alignment
        (m, n, k), kind, self.matrices = sizes, blas.data_type(dtype), []
        for shape, (transposed, leading) in zip([(m, k), (k, n), (m, n)], layouts, strict=True):
            stored = lt.matrix_layout_create(kind, *(shape[::-1] if transposed else shape), leading)
            self.matrices.append(self._own(stored, lt.matrix_layout_destroy))
        self.algorithm = self._search()
        self.keeps_nan: bool | None = None if "RELU" in epilogue else True

    def _own(self, descriptor: int, destroy: Callable[[int], None]) -> int:
        weakref.finalize(self, destroy, descriptor).atexit = False
        return descriptor

    def describe(self, name: str, value: np.generic) -> None:
        attribute = self.lt.MatmulDescAttribute[name]
        _set(self.lt.matmul_desc_set_attribute, self.operation, attribute, value)

    def _search(self) -> np.ndarray | None:
        """cuBLASLt's best candidate, a struct that begins with the algorithm, or None."""
        lt = self.lt
        preference = self._own(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        preferences: dict[str, np.generic] = {
            "MAX_WORKSPACE_BYTES": np.uint64(WORKSPACE_BYTES),
            "REDUCTION_SCHEME_MASK": np.uint32(lt.ReductionScheme.COMPUTE_TYPE),
            **{f"MIN_ALIGNMENT_{matrix}_BYTES": np.uint32(ALIGNMENT) for matrix in "ABCD"},
        }
        for name, value in preferences.items():
            attribute = lt.MatmulPreferenceAttribute[name]
            _set(lt.matmul_preference_set_attribute, preference, attribute, value)
        best, found = np.zeros(1, lt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
        try:
            lt.matmul_algo_get_heuristic(
                self.session.light_handle, self.operation, *self.matrices, self.matrices[2],
                preference, 1, best.ctypes.data, found.ctypes.data,
            )  # fmt: skip
        except lt.cuBLASLtError as error:
            if error.status != self.session.cublas.Status.NOT_SUPPORTED:
                raise
        return best if found[0] and not best["state"][0] else None


_plan = lru_cache(512)(Plan)


def gemm(out: Array, a: Array, b: Array, bias: Array, activation: str | None = None) -> bool:
    """out = activation(a b + bias) for matrices, if cuBLASLt can. Its "gelu" is the tanh form."""
    if 1 in b.shape:  # PyTorch also avoids cuBLASLt for these shapes
        return False
    bias = dense(bias)
    layouts = tuple([blas.layout(x.shape, x.strides, x.itemsize) for x in (b, a, out)])
    at_bias = 0 if bias is None else bias.data.ptr
    if None in layouts or (a.data.ptr | b.data.ptr | out.data.ptr | at_bias) % ALIGNMENT:
        return False
    stages = [activation and activation.upper(), None if bias is None else "BIAS"]
    sizes, epilogue = (b.shape[1], *a.shape), "_".join(filter(None, stages))
    plan = _plan(out.data.device_id, a.dtype, sizes, layouts, epilogue, libraries.allow_tf32)
    if plan.algorithm is None:
        return False
    if plan.keeps_nan is None:
        plan.keeps_nan = _keeps_nan(plan, out, a, b, bias)
    if plan.keeps_nan:
        _multiply(plan, out, a, b, bias)
    return plan.keeps_nan


def _keeps_nan(plan: Plan, out: Array, a: Array, b: Array, bias: Array) -> bool:
    """Test whether the plan's ReLU keeps NaN, which cuBLASLt does not promise. It waits."""
    if bias is None:
        return False
    poison = empty(bias)
    poison.fill(np.nan)
    _multiply(plan, out, a, b, poison)
    return bool((out != out).all())


def _multiply(plan: Plan, out: Array, a: Array, b: Array, bias: Array) -> None:
    at_bias = 0 if bias is None else bias.data.ptr
    one, zero, handles = blas.scalar(1.0, a.dtype), blas.scalar(0.0, a.dtype), plan.session
    of_b, of_a, of_out = plan.matrices
    assert plan.algorithm is not None
    with handles.lock:
        stream, workspace = handles.stream_and_workspace(out)
        plan.describe("BIAS_POINTER", np.uintp(at_bias))
        plan.lt.matmul(
            handles.light_handle, plan.operation, one[0], b.data.ptr, of_b, a.data.ptr, of_a,
            zero[0], out.data.ptr, of_out, out.data.ptr, of_out,
            plan.algorithm.ctypes.data, workspace.data.ptr, WORKSPACE_BYTES, stream,
        )  # fmt: skip
