"""One element of a step, in C.

What C cannot vectorize, such as exp or sin, is done for a block of elements at a time: by the
adapter's own function, or by the inner loop of NumPy's ufunc, which gives eager code's very bits.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from xpgrad.compiler.expressions import FOR_ALL, FOR_INTEGERS, REDUCTIONS
from xpgrad.compiler.passes.fusion import reduces
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType, bool_, float32, float64, int32, int64
from xpgrad.core.graph import Instruction, ScalarInput, Var
from xpgrad.ops.pointwise import Logical, Pointwise

C_TYPES = {bool_: "uint8_t", float32: "float", float64: "double"} | {
    dtype: f"{dtype}_t" for dtype in dtypes.ALL if dtype.kind in "iu"
}

# `f` stands for the ending of a function's name: f for float, and nothing for double.
FOR_FLOATS = {
    "divide": "{0} / {1}", "reciprocal": "1 / {0}", "sqrt": "__builtin_sqrt{f}({0})",
    "abs": "__builtin_fabs{f}({0})", "copysign": "__builtin_copysign{f}({0}, {1})",
    "floor": "__builtin_floor{f}({0})", "ceil": "__builtin_ceil{f}({0})",
    "trunc": "__builtin_trunc{f}({0})", "round": "__builtin_rint{f}({0})",
    "isnan": "{0} != {0}", "isinf": "__builtin_fabs{f}({0}) == __builtin_inf{f}()",
    "isfinite": "__builtin_fabs{f}({0}) < __builtin_inf{f}()",
}  # fmt: skip
ADAPTER_BLOCKS = ("tanh", "sigmoid", "gelu", "gelu.backward")  # in float32


class Form(NamedTuple):
    """The dtypes in which a step takes its operands, and one of three ways to its result."""

    takes: tuple[DType, ...]
    expression: str = ""
    block: str = ""
    ufunc: tuple[int, int] | None = None


def fits(step: Instruction) -> bool:
    """Whether a generated loop can do this step."""
    if len(step.results) != 1 or any(x.dtype not in C_TYPES or not x.size for x in step.reads):
        return False
    if reduces(step):
        kind, out = step.args[0].dtype.kind, step.results[0].dtype
        is_exact = {"sum": kind == "f" or out == int64, "any": kind == "b", "all": kind == "b"}
        return step.name in REDUCTIONS and is_exact.get(step.name, kind == "f")
    form = form_of(step)
    return form is not None and all(map(_can_take, step.args, form.takes))


def _can_take(x: Any, dtype: DType) -> bool:
    if isinstance(x, ScalarInput):
        return x.dtype == float64 and dtype.kind == "f"
    return isinstance(x, Var) or dtype.kind not in "iu" or dtypes.holds(dtype, x)


def form_of(step: Instruction) -> Form | None:
    if not isinstance(step.op, Pointwise) and step.name not in ADAPTER_BLOCKS:
        return None
    kinds = [
        float if isinstance(x, ScalarInput) else x.dtype if isinstance(x, Var) else type(x)
        for x in step.args
    ]
    return _form(
        step.op,
        step.name,
        step.results[0].dtype,
        bool(step.params.get("approximate")),
        *map(_named, kinds),
    )


def _named(kind: Any) -> str:
    """As dtypes equal Python's types, these would be confused in a key."""
    return kind.__name__ if isinstance(kind, type) else kind.str


@cache
def _form(op: Any, name: str, out: DType, approximate: bool, *kinds: str) -> Form | None:
    numbers = {"bool": False, "int": 0, "float": 0.0, "complex": 0j}
    samples = [numbers[kind] if kind in numbers else np.empty(0, kind) for kind in kinds]
    if out not in C_TYPES or "complex" in kinds:
        return None
    if name in ADAPTER_BLOCKS and out == float32:
        block = name.replace("gelu", "gelu_tanh") if approximate else name
        return Form((float32,) * len(kinds), block=block.replace(".", "_"))
    if name == "where":
        takes: Any = bool_, out, out
    elif name in ("convert", "round"):
        takes = (np.dtype(kinds[0]),)
        if takes[0].kind == "f" and out.kind in "iu" and out not in (int32, int64):
            return None  # C and NumPy need not agree on what does not fit
    elif isinstance(op, Logical):
        takes = (bool_,) * len(kinds)
    elif isinstance(op, Pointwise) and (op.kernel is None or name in FOR_ALL):
        try:
            *takes, result = dtypes.loop_dtypes(op.promotes_like, samples)
        except TypeError:  # only the adapter's kernel takes these dtypes
            return None
        if result != out or len(set(takes)) > 1 or takes[0] not in C_TYPES:
            return None
    else:
        return None
    takes, kind = tuple(takes), takes[-1].kind
    table = FOR_ALL | {"f": FOR_FLOATS, "b": {}}.get(kind, FOR_INTEGERS)
    if name in table:
        return Form(takes, table[name].replace("{f}", "f" if takes[-1] == float32 else ""))
    if op.kernel is not None or (name == "pow" and kind == "i"):  # which raises if negative
        return None
    loop = inner_loop(getattr(np, name), *takes, out)
    return Form(takes, ufunc=loop) if loop else None


class _Ufunc(ctypes.Structure):
    """The first fields of a ufunc, which NumPy's C API fixes."""

    _fields_ = (
        ("header", ctypes.c_char * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        ("data", ctypes.POINTER(ctypes.c_void_p)),
        ("ntypes", ctypes.c_int),
    )


def inner_loop(ufunc: Any, *signature: DType) -> tuple[int, int] | None:
    """The addresses of NumPy's loop for these operands and this result, and of its extra data."""
    *takes, out = (dtype.char for dtype in signature)
    spelled = f"{''.join(takes)}->{out}"
    if not isinstance(ufunc, np.ufunc) or spelled not in ufunc.types:
        return None
    fields, place = _Ufunc.from_address(id(ufunc)), ufunc.types.index(spelled)
    if fields.ntypes != ufunc.ntypes or not (fields.functions and fields.functions[place]):
        return None
    return fields.functions[place], (fields.data and fields.data[place]) or 0
