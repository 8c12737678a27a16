"""CUDA code for one element of a step. Half precision is computed in float, then rounded."""

import math

import numpy as np

from xpgrad.adapters.cupy import launch
from xpgrad.adapters.cupy.pointwise import ACTIVATIONS
from xpgrad.compiler.expressions import FOR_ALL, FOR_INTEGERS, ScalarExpr, can_fuse, operand_dtypes
from xpgrad.core import dtypes
from xpgrad.core.adapters import ExtraKernel
from xpgrad.core.dtypes import DType, bool_, float32, float64, int64, is_floating, is_half
from xpgrad.core.graph import Instruction, Var
from xpgrad.ops.pointwise import Pointwise

C_TYPES: dict[DType, str] = launch.C_TYPES | {
    np.dtype("int8"): "signed char",
    np.dtype("int16"): "short",
    np.dtype("int32"): "int",
    int64: "i64",
    np.dtype("uint32"): "u32",
    np.dtype("uint64"): "u64",
}
FUNCTIONS = """exp expm1 log log1p log2 log10 sqrt sin cos tan asin acos atan sinh cosh tanh asinh
    acosh atanh erfc floor ceil trunc"""
FOR_FLOATS = {
    **{name: f"{name}({{0}})" for name in FUNCTIONS.split()},
    **{name: f"{name}({{0}}, {{1}})" for name in ("atan2", "copysign", "hypot", "pow")},
    "divide": "{0} / {1}", "reciprocal": "1 / {0}", "abs": "fabs({0})", "round": "rint({0})",
    "isnan": "{0} != {0}", "isinf": "fabs({0}) == INF", "isfinite": "fabs({0}) < INF",
    "sigmoid": "logistic({0})",
}  # fmt: skip
WRAPPING = {  # signed overflow is undefined in C++, so integers compute as unsigned
    name: FOR_ALL[name.replace("chain", "multiply")].format("u64({0})", "u64({1})")
    for name in ("add", "subtract", "multiply", "negative", "square", "chain")
}
BY_KIND: dict[str, dict[str, str]] = {
    "b": {},
    "i": FOR_INTEGERS | WRAPPING | {"abs": "{0} < 0 ? -u64({0}) : {0}"},
    "u": FOR_INTEGERS | WRAPPING | {"abs": "{0}", "sign": "{0} > 0"},
}
AS_IN_THE_ADAPTER = {"relu_backward": "Relu::backward", "tanh_backward": "Tanh::backward"}
SETTINGS = {op.name: chosen for op, chosen in ACTIVATIONS.items()}


def computed(dtype: DType) -> DType:
    return float32 if is_half(dtype) else dtype


def converted(code: str, given: DType, wanted: DType) -> str:
    """The code of a cast. Registers hold half precision as float, so casting to it only rounds."""
    if given == wanted:
        return code
    operand = code if code.isidentifier() else f"({code})"
    if is_half(wanted):
        return f"rounded<{C_TYPES[wanted]}>({code})"
    return code if computed(given) == wanted else f"({C_TYPES[wanted]}){operand}"


def literal(number: float, dtype: DType) -> str:
    if dtype == bool_:
        return "true" if number else "false"
    if not is_floating(dtype):
        digits = str(int(number)) if abs(number) < 1 << 31 else f"{int(number) % 2**64}ull"
        return f"(({C_TYPES[dtype]}){digits})"
    with dtypes.ignore_fp_errors():
        value = np.asarray(float(number)).astype(dtype).astype(computed(dtype))[()]
    if math.isfinite(value):
        text = str(value) + ("" if dtype == float64 else "f")
    else:
        name = "NOT_A_NUMBER" if math.isnan(value) else "INF" if value > 0 else "-INF"
        text = f"double({name})" if dtype == float64 else name
    return f"({text})" if text.startswith("-") else text


def fits(step: Instruction) -> bool:
    """Whether a generated kernel can do this step."""
    return can_fuse(step, C_TYPES, scalar_expr)


def scalar_expr(step: Instruction) -> ScalarExpr | None:
    if not isinstance(step.op, Pointwise):
        return _activation(step)
    if step.op.kernel is not None and step.name not in FOR_ALL | FOR_FLOATS:
        return None
    takes = operand_dtypes(step)
    if not takes or takes[-1] not in C_TYPES:
        return None
    own = FOR_FLOATS if is_floating(takes[-1]) else BY_KIND[takes[-1].kind]
    expression = own.get(step.name) or FOR_ALL.get(step.name)
    return ScalarExpr(takes, expression) if expression else None


def _activation(step: Instruction) -> ScalarExpr | None:
    """An activation or its backward step, by the functions that eager kernels call too."""
    op, stage = step.op if isinstance(step.op, ExtraKernel) else (step.op, "value")
    dtype, name = step.results[0].dtype, op.name
    if not is_floating(dtype) or not all(type(x) is Var for x in step.args):
        return None
    takes, wide = tuple(x.dtype for x in step.args), computed(dtype)
    if step.name == "masked_scale" and takes == (dtype, bool_):
        return ScalarExpr(takes, f"{{1}} ? {{0}} * {literal(step.params['scale'], wide)} : 0")
    if step.name == "tanh_double_backward" and set(takes) == {dtype}:
        chain = FOR_ALL["chain"]
        return ScalarExpr(takes, chain.format(f"({chain})", "(-2 * {2})"))
    if set(takes) != {dtype} or name not in SETTINGS | AS_IN_THE_ADAPTER:
        return None
    function, settings = AS_IN_THE_ADAPTER.get(name), []
    if function is None:
        params = {key: value for key, value in step.params.items() if key != "needs"}
        struct, *settings = SETTINGS[name](**params)
        function = f"{struct}::{stage}"
    operands = [f"{{{i}}}" for i in range(len(takes))]
    operands += [literal(number, wide) for number in (*settings, 0, 0)[:2]]
    return ScalarExpr(takes, f"{function}<{C_TYPES[dtype]}>({', '.join(operands)})")
