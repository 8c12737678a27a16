"""Print a fused group as C source: a loop over rows and columns.

Sizes, strides and numbers arrive at run time, so one loop serves every layer and batch size that
has the same instructions. `replay.c` loops over the outer axes and splits them among threads.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from xpgrad.compiler.cpu.expressions import C_TYPES
from xpgrad.compiler.expressions import ScalarExpr
from xpgrad.core.dtypes import DType, bool_, float32, is_bfloat16

PRELUDE = """\
#include <stdint.h>
typedef int64_t idx;
typedef void (*Block)(float *out, const float *const *operands, idx n);
typedef void (*Ufunc)(void **arrays, const idx *n, const idx *strides, void *data);
#define BLOCK 256
#define EXPORTED __attribute__((visibility("default")))
#define LOOP(name) EXPORTED void name( \\
    char *const *at, const idx *down, const idx *across, idx rows, idx columns)
#define EACH(j) _Pragma("omp simd") for (idx j = 0; j < n; j++)
#define sum(a, b) ((a) + (b))
#define max(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define min(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))
/* A bfloat16 is the upper half of a float. `rounded` gives the nearest, as bfloat16.c does. */
typedef union { float value; uint32_t bits; } Float;
#define widened(half) ((Float){.bits = (uint32_t)(half) << 16}.value)
#define upper_half(x) ((Float){x}.bits >> 16)
static inline float rounded(float x) {
    const uint32_t bits = (Float){x}.bits, nearest = bits + 0x7fff + (bits >> 16 & 1);
    return (Float){.bits = (x != x ? bits | 0x400000 : nearest) & 0xffff0000}.value;
}
/* Halving a block is as accurate as NumPy's pairwise sum, and runs on vectors. */
#define REDUCE(name, how, T) static __attribute__((noinline, unused)) T name(T *x, idx length) { \\
    for (; length > 16; length -= length / 2) { \\
        const idx n = length / 2; \\
        EACH(j) x[j] = how(x[j], x[length - n + j]); \\
    } \\
    T all = x[0]; \\
    for (idx j = 1; j < length; j++) all = how(all, x[j]); \\
    return all; }
"""


class LoopOperand(NamedTuple):
    """An array's dtype, and its stride along a row: "dense", "same" (stride 0) or "strided"."""

    dtype: DType
    access: str


class LoopLine(NamedTuple):
    """One computed value of the loop. Values are numbered: the inputs first, then the lines."""

    takes: tuple[DType, ...]
    args: tuple[int, ...]
    dtype: DType
    expression: str  # or "Block" or "Ufunc", whose addresses follow the arrays in `at`

    @classmethod
    def of(cls, expr: ScalarExpr, args: Iterable[int], dtype: DType) -> "LoopLine":
        how = expr.expression or ("Block" if expr.block else "Ufunc")
        return cls(expr.takes, tuple(args), _computed_as(dtype), how)


class LoopStore(NamedTuple):
    """Where a value is stored. With `how` ("sum", "max", "min"), it is reduced into the target."""

    value: int
    into: LoopOperand
    how: str = ""


def print_loop(
    inputs: Sequence[LoopOperand], lines: Sequence[LoopLine], stores: Sequence[LoopStore],
    size: str, prefetched: Sequence[int] = (),
) -> str:  # fmt: skip
    """The body of a C function. `size` is "single", "small" or "large"; only "large" uses SIMD.

    `prefetched` numbers the arrays, inputs first, whose later rows the loop prefetches.
    """
    arrays = [*inputs, *(store.into for store in stores)]
    text = _Stages(inputs, len(arrays))
    for line in lines:
        text.compute(line)
    # A result may share an input's memory, so stores come last, starting with copies of inputs.
    for place, store in sorted(enumerate(stores, len(inputs)), key=lambda pair: pair[1].value):
        text.store(place, store)
    text.end_stage()
    body = [_pointer(i, x, i < len(inputs)) for i, x in enumerate(arrays)]
    if ahead := ", ".join(f"__builtin_prefetch(a{i} + j + 512)" for i in prefetched):
        body.append(f"for (idx j = 0; j < n; j += 16) {ahead};")
    body += text.lines()
    if size == "small":  # no SIMD pragma, which halves the C compiler's time
        body = [x.replace("EACH(j)", "for (idx j = 0; j < n; j++)") for x in body]
    if size == "single":
        opening = ["{", "    enum { row = 0, first = 0, n = 1 };"]
        body = [x.replace("EACH(j) {", "{ enum { j = 0 };").replace("[BLOCK]", "[1]") for x in body]
    else:
        opening = [
            "for (idx row = 0; row < rows; row++)",
            "for (idx first = 0; first < columns; first += BLOCK) {",
            "    const idx n = min(BLOCK, columns - first);",
        ]
    return "".join(f"    {x}\n" for x in (*opening, *(f"    {x}" for x in body), "}"))


def _computed_as(dtype: DType) -> DType:
    return float32 if is_bfloat16(dtype) else dtype


def _pointer(place: int, x: LoopOperand, is_input: bool) -> str:
    kind = "uint16_t" if is_bfloat16(x.dtype) else C_TYPES[x.dtype]
    start = f"({kind} *)(at[{place}] + row * down[{place}])"
    if x.access == "same":
        return f"const {kind} a{place} = *{start};" if is_input else f"{kind} *a{place} = {start};"
    if x.access == "dense":
        return f"{kind} *a{place} = {start} + first;"
    stride = f"const idx s{place} = across[{place}] / {x.dtype.itemsize};"
    return f"{stride} {kind} *a{place} = {start} + first * s{place};"


def _element(place: int, x: LoopOperand) -> str:
    return f"a{place}" + {"same": "", "dense": "[j]", "strided": f"[j * s{place}]"}[x.access]


class _Stages:
    """Splits the body into stages: inner loops, each ending at a call of a block function.

    A value that a later stage needs is kept in an array on the stack.
    """

    def __init__(self, inputs: Sequence[LoopOperand], next_address: int) -> None:
        self.inputs, self.next_address = inputs, next_address
        self.dtypes = [_computed_as(x.dtype) for x in inputs]
        self.blocks: list[str] = []
        self.code: list[Any] = []
        self.stage: list[str] = []
        self.after_stage: list[str] = []
        self.home: dict[int, list[str]] = {}  # the stage that computes a value
        self.waiting: set[int] = set()

    def value(self, number: int, dtype: DType) -> str:
        own = self.dtypes[number]
        if number < len(self.inputs):
            spelled = _element(number, self.inputs[number])
            spelled = f"widened({spelled})" if is_bfloat16(self.inputs[number].dtype) else spelled
        elif self.home.get(number) is self.stage:
            spelled = f"v{number}"
        else:
            if number not in self.waiting:
                self.waiting.add(number)
                self.home[number].append(f"{self.block(own, f'b{number}')}[j] = v{number};")
            spelled = f"b{number}[j]"
        if (dtype == bool_ and not spelled.startswith("v")) or own != dtype == bool_:
            return f"({spelled} != 0)"
        return spelled if own == dtype else f"({C_TYPES[dtype]}){spelled}"

    def block(self, dtype: DType, name: str = "") -> str:
        name = name or f"t{len(self.blocks)}"
        self.blocks.append(f"_Alignas(64) {C_TYPES[dtype]} {name}[BLOCK];")
        return name

    def as_block(self, number: int, dtype: DType) -> str:
        if self.dtypes[number] == dtype:
            if number in self.waiting:
                return f"b{number}"
            if number < len(self.inputs) and self.inputs[number] == (dtype, "dense"):
                return f"a{number}"
        self.stage.append(f"{(name := self.block(dtype))}[j] = {self.value(number, dtype)};")
        return name

    def compute(self, line: LoopLine) -> None:
        number = len(self.dtypes)
        self.dtypes.append(line.dtype)
        if line.expression not in ("Block", "Ufunc"):
            kind = "_Bool" if line.dtype == bool_ else C_TYPES[line.dtype]
            expression = line.expression.format(*map(self.value, line.args, line.takes))
            self.stage.append(f"const {kind} v{number} = {expression};")
            self.home[number] = self.stage
            return
        operands, strides = [], []
        for arg, dtype in zip(line.args, line.takes, strict=True):
            is_number = arg < len(self.inputs) and self.inputs[arg] == (dtype, "same")
            is_number &= line.expression == "Ufunc" and len(line.args) > 1  # pow has shortcuts
            operands.append(f"(void *)&a{arg}" if is_number else self.as_block(arg, dtype))
            strides.append(str(0 if is_number else dtype.itemsize))
        out = self.block(line.dtype, f"b{number}")
        function = f"(({line.expression})at[{self.next_address}])"
        if line.expression == "Block":
            arguments = f"{out}, (const float *[]){{{', '.join((operands * 3)[:3])}}}, n"
        else:
            arguments = (
                f"(void *[]){{{', '.join(operands)}, {out}}}, (idx[]){{n}}, "
                f"(idx[]){{{', '.join(strides)}, {line.dtype.itemsize}}}, "
                f"at[{self.next_address + 1}]"
            )
        self.next_address += 2
        self.after_stage.append(f"{function}({arguments});")
        self.waiting.add(number)
        self.end_stage()

    def store(self, place: int, store: LoopStore) -> None:
        dtype, own = store.into.dtype, self.dtypes[store.value]
        if is_bfloat16(dtype):  # the value has been rounded
            target = f"*a{place}" if store.into.access == "same" else _element(place, store.into)
            self.stage.append(f"{target} = upper_half({self.value(store.value, float32)});")
        elif store.into.access != "same":
            target, value = _element(place, store.into), self.value(store.value, dtype)
            self.stage.append(
                f"{target} = {f'{store.how}({target}, {value})' if store.how else value};"
            )
        elif not store.how:
            self.stage.append(f"*a{place} = {self.value(store.value, dtype)};")
        else:
            dtype = own if own.kind == "f" else dtype
            terms, reducer = self.block(dtype), f"{store.how}_of_{C_TYPES[dtype]}"
            self.stage.append(f"{terms}[j] = {self.value(store.value, dtype)};")
            self.after_stage.append(f"const {C_TYPES[dtype]} r{place} = {reducer}({terms}, n);")
            self.after_stage.append(f"*a{place} = {store.how}(*a{place}, r{place});")

    def end_stage(self) -> None:
        self.code += [self.stage, *self.after_stage]
        self.stage, self.after_stage = [], []

    def lines(self) -> list[str]:
        found = list(self.blocks)
        for part in filter(None, self.code):
            is_stage = isinstance(part, list)
            found += ["EACH(j) {", *(f"    {x}" for x in part), "}"] if is_stage else [part]
        return found


ARGUMENTS = {  # how a kernel's argument of each kind is declared, and found in the table
    "a": ("void *", "(void *)w[{}]"),
    "i": ("int", "(int)w[{}]"),
    "n": ("idx", "w[{}]"),
    "d": ("double", "*(double *)w[{}]"),
    "u": ("uint64_t", "*(uint64_t *)w[{}]"),
}


def print_program(loops: Sequence[str], signatures: Iterable[str]) -> str:
    """The whole C file: the loops, and one caller function for each kernel signature."""
    parts = [PRELUDE]
    for how in ("sum", "max", "min"):
        for kind in ("float", "double", "int64_t"):
            if any(f"{how}_of_{kind}" in loop for loop in loops):
                parts.append(f"REDUCE({how}_of_{kind}, {how}, {kind})\n")
    parts += [f"LOOP(loop_{number}) {{\n{body}}}\n" for number, body in enumerate(loops)]
    for signature in sorted(signatures):
        declared = ", ".join(ARGUMENTS[kind][0] for kind in signature)
        given = ", ".join(ARGUMENTS[kind][1].format(i) for i, kind in enumerate(signature, 1))
        parts.append(
            f"EXPORTED int call_{signature}(const idx *w) {{\n"
            f"    return ((int (*)({declared}))w[0])(\n        {given});\n}}\n"
        )
    return "\n".join(parts)
