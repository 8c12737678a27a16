"""How generated C computes one element of an instruction.

Functions that C cannot vectorize, such as exp or sin, run on a block of elements at a time. They
call the adapter's own C function or the inner loop of NumPy's ufunc, so results equal eager ones.
"""

import ctypes
from functools import cache

import numpy as np

from xpgrad.compiler.expressions import FOR_ALL, FOR_INTEGERS, ScalarExpr, can_fuse, operand_dtypes
from xpgrad.compiler.passes.fusion import reduces
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType, bool_, float32, float64, int32, int64, is_bfloat16
from xpgrad.core.graph import Instruction, Var
from xpgrad.ops.pointwise import Pointwise

C_TYPES = {bool_: "uint8_t", float32: "float", float64: "double"} | {
    dtype: f"{dtype}_t" for dtype in dtypes.ALL if dtype.kind in "iu"
}

# `{f}` is the suffix of a C function's name: f for float, and nothing for double.
FOR_FLOATS = {
    "divide": "{0} / {1}", "reciprocal": "1 / {0}", "sqrt": "__builtin_sqrt{f}({0})",
    "abs": "__builtin_fabs{f}({0})", "copysign": "__builtin_copysign{f}({0}, {1})",
    "floor": "__builtin_floor{f}({0})", "ceil": "__builtin_ceil{f}({0})",
    "trunc": "__builtin_trunc{f}({0})", "round": "__builtin_rint{f}({0})",
    "isnan": "{0} != {0}", "isinf": "__builtin_fabs{f}({0}) == __builtin_inf{f}()",
    "isfinite": "__builtin_fabs{f}({0}) < __builtin_inf{f}()",
}  # fmt: skip
ADAPTER_BLOCKS = ("tanh", "sigmoid", "gelu", "gelu.backward", "silu", "silu.backward")  # in float32
EXACT = ("negative", "where", "relu", "maximum", "minimum", "sign")  # these need no rounding


def fits(instr: Instruction) -> bool:
    """Whether a generated loop can do this instruction. Its integer sums are signed."""
    is_unsigned_sum = instr.name == "sum" and instr.out.dtype.kind == "u"
    if halves := {x.dtype for x in (*instr.reads, *instr.results) if is_bfloat16(x.dtype)}:
        return not reduces(instr) and can_fuse(instr, {bool_, float32, *halves}, scalar_expr)
    return not is_unsigned_sum and can_fuse(instr, C_TYPES, scalar_expr)


def scalar_expr(instr: Instruction) -> ScalarExpr | None:
    op, name, out = instr.op, instr.name, instr.results[0].dtype
    if any(is_bfloat16(x.dtype) for x in (*instr.reads, *instr.results)):
        return _in_float32(instr)
    if name in ADAPTER_BLOCKS and out == float32:
        block = name.replace("gelu", "gelu_tanh") if instr.params.get("approximate") else name
        return ScalarExpr((float32,) * len(instr.args), block=block.replace(".", "_"))
    if not isinstance(op, Pointwise) or (op.kernel and name not in FOR_ALL and name != "round"):
        return None
    takes = operand_dtypes(instr)
    if not takes or takes[-1] not in C_TYPES:
        return None
    kind = takes[-1].kind
    if name == "convert" and kind == "f" and out.kind in "iu" and out not in (int32, int64):
        return None  # C and NumPy may differ on values that do not fit
    own = {"f": FOR_FLOATS, "b": {}}.get(kind, FOR_INTEGERS)
    if expression := own.get(name) or FOR_ALL.get(name):
        return ScalarExpr(takes, expression.replace("{f}", "f" if takes[-1] == float32 else ""))
    if op.kernel is not None or (name == "pow" and kind == "i"):  # a negative exponent must raise
        return None
    loop = inner_loop(getattr(np, name), *takes, out)
    return ScalarExpr(takes, ufunc=loop) if loop else None


def _in_float32(instr: Instruction) -> ScalarExpr | None:
    """A loop holds a bfloat16 value as a float. As in NumPy, each result is rounded."""
    takes = operand_dtypes(instr)
    numbers = [x for x in instr.args if type(x) is not Var]
    if not takes or instr.name not in FOR_ALL or any(x not in (0, 1, -1) for x in numbers):
        return None  # other numbers would need rounding first
    is_rounded = is_bfloat16(instr.results[0].dtype) and instr.name not in EXACT
    expression = f"rounded({FOR_ALL[instr.name]})" if is_rounded else FOR_ALL[instr.name]
    return ScalarExpr(tuple(float32 if is_bfloat16(x) else x for x in takes), expression)


class _Ufunc(ctypes.Structure):
    """The first fields of `PyUFuncObject`, whose layout NumPy's C API guarantees."""

    _fields_ = (
        ("header", ctypes.c_char * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        ("data", ctypes.POINTER(ctypes.c_void_p)),
        ("ntypes", ctypes.c_int),
    )


@cache
def inner_loop(ufunc: object, *signature: DType) -> tuple[int, int] | None:
    """The addresses of NumPy's loop for these operands and this result, and of its extra data."""
    *takes, out = (dtype.char for dtype in signature)
    spelled = f"{''.join(takes)}->{out}"
    if not isinstance(ufunc, np.ufunc) or spelled not in ufunc.types:
        return None
    fields, place = _Ufunc.from_address(id(ufunc)), ufunc.types.index(spelled)
    if fields.ntypes != ufunc.ntypes or not (fields.functions and fields.functions[place]):
        return None
    return fields.functions[place], (fields.data and fields.data[place]) or 0
