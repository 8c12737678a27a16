"""Programs against eager code: the op table, every dtype, large arrays and random programs."""

import itertools
from functools import partial

import numpy as np
import pytest
from op_cases.table import EDGES
from support.compiled_cases import (
    EXHAUSTIVE,
    FIXED,
    check_all,
    needs_c,
    normal,
    random_formula,
    recordable,
    with_gradients,
)
from support.programs import random_program

import xpgrad as xg
from xpgrad.compiler.capture import capture
from xpgrad.compiler.cpu import expressions
from xpgrad.compiler.program import build
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.op import OPS
from xpgrad.nn import functional as F
from xpgrad.tensors.tensor import apply

pytestmark = needs_c


def parts(count):
    return range(count if EXHAUSTIVE else 1)


@pytest.mark.parametrize("part", parts(12))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_op_table(dtype, part):
    def draw(case, seed):
        with ignore_fp_errors():
            return [x.astype(dtype) if x.dtype == float else x for x in case.arrays(seed)]

    cases = [
        (c.name, recordable(c), partial(draw, c))
        for c in FIXED[part ^ (dtype == "float64") :: 12]
        if not (dtype == "float32" and c.no_float32)
    ]
    check_all(cases)


def awkward(dtype, seed):
    if dtype[0] == "f":
        values = EDGES.astype(dtype)
    elif dtype == "bool":
        values = np.arange(12) % 3 == 0
    else:
        limits = np.iinfo(dtype)
        values = np.array([limits.min, limits.max, *np.arange(-3, 7).astype(dtype)], dtype)
    return np.roll(values, seed)


PAIRS = [
    ("float32", "float32"), ("int64", "int8"), ("float64", "float64"), ("bool", "bool"),
    ("uint8", "uint8"), ("float32", "int32"), ("uint32", 3), ("float32", 2.5), ("bool", 1),
    ("uint64", "int64"), ("int16", -0.0), ("uint16", "uint16"), ("float64", True),
]  # fmt: skip


@pytest.mark.parametrize("first, second", PAIRS if EXHAUSTIVE else PAIRS[:1])
def test_every_expression_on_awkward_values(first, second):
    def draw(seed):
        other = [awkward(second, 0)] if isinstance(second, str) else []
        return [awkward(first, seed)[:, None], *other]

    def everything(x, y=second):
        names = {*expressions.FOR_ALL, *expressions.FOR_FLOATS, *expressions.FOR_INTEGERS}
        names |= {"exp", "pow", "remainder", "floor_divide", "bitwise_left_shift", "signbit"}
        found = [xg.where(x, x, y), *(x.astype(to) for to in ("bool", "float32", "float64"))]
        for name in sorted(names - {"where", "convert"} - ({"pow"} if first[0] != "f" else set())):
            count = getattr(getattr(np, name, None), "nin", 2 if name == "chain" else 1)
            try:
                found.append(apply(OPS[name], *(x, y)[:count]))
            except TypeError:  # NumPy has no such function for these dtypes
                continue
        return found

    check_all([(f"{first}, {second}", everything, draw)])


@pytest.mark.parametrize("dtype", ["float32", "float64"][: 1 + EXHAUSTIVE])
def test_reductions_over_every_choice_of_axes_in_several_parts(dtype):
    def reductions(x, axes):
        x = x.transpose(2, 0, 1) if len(axes) % 2 else x
        holed = xg.where(x > 3.9, np.nan, x)
        counts = (x > 0).sum(axes), (x > 3).any(axes), (x > -3).all(axes)
        return [(x * x).sum(axes), holed.max(axes), holed.min(axes), *counts]

    choices = [a for n in (1, 2, 3) for a in itertools.combinations(range(3), n)]
    shapes = [(40, 3, 700), (2, 20011, 3)][: 1 + EXHAUSTIVE]
    check_all([
        (f"{shape} {axes}", partial(reductions, axes=axes), normal(shape, dtype=dtype))
        for shape in shapes for axes in choices
    ])  # fmt: skip


@pytest.mark.parametrize("offset", [0, np.inf])
def test_an_epilogue_follows_winograd_through_groups_planes_and_its_fallback(offset):
    def layer(x, w):
        x = xg.where(x > 3.5, x + offset, x)
        return xg.tanh(F.conv3d(x, w / 20, padding=1, groups=2) + 1)

    program = check_all([("conv3d", layer, normal((2, 32, 3, 11, 12), (64, 16, 3, 3, 3)))])
    assert not program.describe().adapter_steps
    assert "with the epilogue" in program.describe().source


def test_a_loop_prefetches_large_arrays_with_short_rows():
    def scaled(x, scale):
        return (x * scale).sum(axis=0), x * scale

    program = check_all([("scaled", scaled, normal((5000, 40), (40,)))])
    assert "__builtin_prefetch" in program.describe().source


def test_layers_need_no_python():
    def images(x, w, scale):
        y = F.batch_norm(F.conv2d(x, w, padding=1), None, None, scale, scale, training=True)
        y = F.avg_pool2d(F.gelu(y) + y, 2)
        return F.conv_transpose2d(F.max_pool2d(xg.tanh(y), 2), w, stride=2)

    def sequence(x, w, b):
        q, k, v = (
            F.linear(F.layer_norm(x, (16,)), w, b).reshape(3, 20, 3, 2, 8)[:, :, i]
            for i in range(3)
        )
        mixed = F.scaled_dot_product_attention(
            *(a.swapaxes(1, 2) for a in (q, k, v)), is_causal=True
        )
        return F.log_softmax(F.silu(mixed.swapaxes(1, 2).reshape(x.shape)) + x, -1)

    def narrow(x, depthwise, w):
        y = F.group_norm(F.conv2d(x, depthwise, groups=4), 2)
        return F.interpolate(F.conv2d(y, w, stride=2), scale_factor=2, mode="bilinear")

    layers = xg.nn.GRU(4, 8), xg.nn.RNN(8, 8), xg.nn.LSTM(8, 8, bidirectional=True)

    def recurrent(x):
        for layer in layers:
            x = layer(x)[0]
        return x

    program = check_all(
        [
            ("narrow", with_gradients(narrow), normal((2, 4, 9, 9), (4, 1, 3, 3), (3, 4, 1, 1))),
            ("recurrent", with_gradients(recurrent), normal((5, 3, 4))),
            ("images", with_gradients(images), normal((4, 5, 24, 20), (16, 5, 3, 3), (16,))),
            ("sequence", with_gradients(sequence), normal((3, 20, 16), (48, 16), (48,))),
        ],
        tolerance=4,
    )
    assert not program.describe().adapter_steps


def test_moments_survive_a_large_mean():
    x = normal((50, 3, 40))(0)[0] + np.float32([[1e4], [0], [-3e3]])
    x[:, 1] = 1e6 + 0.1
    found = build(capture(lambda x: apply(OPS["channel_moments"], x), x))(x)
    exact = x.astype(float)
    np.testing.assert_allclose(found, [exact.mean((0, 2)), exact.var((0, 2))], rtol=1e-6)


@pytest.mark.parametrize("part", parts(12))
def test_random_formulas(part):
    check_all([random_formula(seed) for seed in range(2 * part, 2 * part + 2)], tolerance=4)


@pytest.mark.parametrize("part", parts(12))
def test_random_views_and_writes(part):
    def case(seed):
        program, shapes = random_program(seed)
        draw = normal(*shapes, dtype=("float32", "float64")[seed % 2])
        return f"program {seed}", with_gradients(partial(program, xg)), draw

    check_all([case(seed) for seed in range(6 * part, 6 * part + 6)])


def test_bfloat16_rounds_as_in_numpy_and_stays_in_c():
    def arithmetic(x, y):
        a, b = x.astype("bfloat16"), y.astype("bfloat16")
        found = [a, a + b, a * b - a, F.relu(-a), xg.maximum(a, b), xg.where(a < b, a, b), a + y]
        return [z.astype("float32") for z in found]

    edges = np.array([0, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -np.inf, np.nan, 1e-40], "f4")
    values = np.concatenate([edges, *normal(200)(0)])
    x, y = (np.ascontiguousarray(z) for z in np.meshgrid(values, values))
    with ignore_fp_errors():
        a, b = x.astype(xg.bfloat16), y.astype(xg.bfloat16)
        smaller = np.where(a < b, a, b)
        wanted = [a, a + b, a * b - a, np.maximum(-a, 0), np.maximum(a, b), smaller, a + y]
        program = build(capture(arithmetic, x, y))
        eager = [z.numpy() for z in arithmetic(xg.tensor(x), xg.tensor(y))]
    for results in (program(x, y), eager):
        for found, right in zip(results, wanted, strict=True):
            np.testing.assert_array_equal(found, right.astype("float32"))
    assert "the adapter" not in program.describe().source


def test_bfloat16_functions_and_numbers_stay_in_c():
    def functions(x):
        a = x.astype("bfloat16")
        found = [a * 0.3001, 7 / a, xg.where(a > 0.3001, a, -np.inf), xg.sqrt(abs(a)), xg.sin(a)]
        for f in (xg.tanh, F.sigmoid):
            found += with_gradients(lambda x, f=f: f(x.astype("bfloat16")).astype("float32"))(x)
        return [z.astype("float32") for z in found]

    x = np.concatenate([np.array([0, 0.3, -np.inf, np.nan], "f4"), *normal(500)(0)])
    with ignore_fp_errors():
        program = build(capture(functions, x))
        found, eager = program(x), [z.numpy() for z in functions(xg.tensor(x))]
    np.testing.assert_array_equal(found[:4], eager[:4])
    np.testing.assert_allclose(found[4:], eager[4:], atol=2**-7)  # libraries round sin differently
    assert not program.describe().adapter_steps


def test_bfloat16_keeps_its_own_spacing_and_casts():
    def special(x):
        a = x.astype("bfloat16")
        return xg.nextafter(a, 2 * a) + 0 * x, a.astype("int32"), (a**0.5).astype("float32")

    x = np.array([1, -np.inf, np.nan], "f4")
    with ignore_fp_errors():
        found, eager = build(capture(special, x))(x), special(xg.tensor(x))
    assert found[0][0] == 1 + 2**-7
    np.testing.assert_array_equal(found, [z.numpy() for z in eager])


def test_a_special_function_of_bfloat16():
    check_all([("erf", lambda x: xg.special.erf(x.astype("bfloat16")) * 2 + x, normal(50))])


def test_a_loop_over_a_weights_gradient_sees_all_of_the_bias_gradient():
    def layer(x, w, b):
        _, _, dw, db = with_gradients(F.linear)(x, w, b)
        return dw * db[:, None]

    check_all([("linear", layer, normal((2100, 70), (260, 70), (260,)))])
