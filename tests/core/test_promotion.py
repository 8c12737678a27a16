"""NumPy's promotion holds on every namespace, though the standard promotes less."""

import itertools
import operator

import numpy as np
import pytest
from support.derivatives import assert_same

import xpgrad as xg

DTYPES = [
    "bool", "int8", "uint8", "int32", "int64", "uint64", "float32", "float64", "complex64",
    "complex128",
]  # fmt: skip
NUMBERS = [True, 2, 2.5, 1 + 2j, np.float32(2), np.float64(2), np.int16(2)]
OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "and_", "lshift", "eq", "lt"]
FUNCTIONS = {name: lambda xp, a, b, f=name: getattr(operator, f)(a, b) for name in OPERATORS} | {
    "pow": lambda xp, a, b: xp.pow(a, b),
    "maximum": lambda xp, a, b: xp.maximum(a, b),
    "hypot": lambda xp, a, b: xp.hypot(a, b),
    "where": lambda xp, a, b: xp.where([True, False, True], a, b),
}
NEEDS_ORDER = ("lt", "maximum")  # NumPy orders complex numbers, and the standard does not


def compare(function, operands, device):
    ours = [xg.tensor(x, device=device) if type(x) is np.ndarray else x for x in operands]
    try:
        expected = np.asarray(function(np, *operands))
    except TypeError:
        with pytest.raises(TypeError):
            function(xg, *ours)
        return
    tolerance = 1e-3 if expected.dtype == np.float16 else 1e-6
    if expected.dtype == np.float16 and not hasattr(device.adapter.xp, "float16"):
        expected = expected.astype(np.float32)
    assert_same(function(xg, *ours), expected, device, tolerance)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_pairs_of_operands(name, device):
    arrays = [np.array([1, 2, 3]).astype(dtype) for dtype in DTYPES]
    for a, b in itertools.product(arrays + NUMBERS, repeat=2):
        has_array = np.ndarray in (type(a), type(b))
        if has_array and not (name in NEEDS_ORDER and np.iscomplexobj(a + b)):
            compare(FUNCTIONS[name], (a, b), device)


@pytest.mark.parametrize("first", DTYPES)
def test_products_and_joins(first, device):
    for second in DTYPES:
        operands = np.array([1, 0, 3]).astype(first), np.array([2, 2, 1]).astype(second)
        compare(lambda xp, a, b: a @ b, operands, device)
        compare(lambda xp, a, b: xp.concat([a, b]), operands, device)
        compare(lambda xp, a, b: xp.einsum("i,j->j", a, b), operands, device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_single_operands(dtype, device):
    names = ["abs", "exp", "sqrt", "square", "negative", "isnan", "sum", "prod", "mean", "var"]
    for name in [*names, "cumsum", "any", "floor", "sign"]:
        array = np.array([1, 0, 3]).astype(dtype)
        compare(lambda xp, x, name=name: getattr(xp, name)(x), [array], device)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_integers_compare_exactly_whatever_their_dtypes(name, device):
    small, huge = np.array([0, 200], np.uint8), np.array([2**63 + 1, 2**53 + 1, 0], np.uint64)
    signed = np.array([-1, 2**53, 0])
    for operands in [(small, -1), (1000, small), (huge, signed), (signed, huge), (signed, 2**70)]:
        compare(lambda xp, a, b: getattr(operator, name)(a, b), operands, device)


def test_a_python_integer_that_does_not_fit_is_refused(device):
    with pytest.raises(OverflowError):
        xg.zeros(2, "int8", device=device) + 1000


def test_clip_takes_bounds_beyond_an_integer_dtype(device):
    pixels = np.array([0, 9, 255], np.uint8)
    compare(lambda xp, x: xp.clip(x, -5, 1000), [pixels], device)


def test_a_gradient_has_its_inputs_dtype(device):
    x = xg.tensor([1.0, 2.0], "float32", device=device, requires_grad=True)
    abs(x * xg.tensor([3.0, 4j], device=device)).sum().backward()
    assert_same(x.grad, np.float32([3, 4]), device, 1e-6)


@pytest.mark.parametrize("name", ["divide", "multiply", "pow", "hypot", "atan2", "logaddexp"])
def test_a_narrow_operand_does_not_cost_a_wide_gradient_its_digits(name, device):
    x, narrow = xg.tensor([1.3], device=device), xg.tensor([3.0], "float32", device=device)
    for order in (1, -1):
        gradient = xg.grad(lambda x, y, order=order: getattr(xg, name)(*(x, y)[::order]).sum())
        assert_same(gradient(x, narrow), gradient(x, narrow.astype(float)).numpy(), device, 1e-15)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_keeps_its_dtype_and_sums_accurately(dtype):
    x = xg.ones(4096, dtype, requires_grad=True)
    loss = (x * 2.0 / 2 + 1).mean()
    loss.backward()
    assert (loss.dtype, x.grad.dtype, loss.item()) == (x.dtype, x.dtype, 2)
    assert x.grad[0].item() == 2**-12
    assert x.cumsum()[-1].item() == 4096
    columns = xg.ones((4096, 2), dtype).array
    assert xg.sum(columns, 0).tolist() == [4096, 4096]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_gradients_of_repeated_reads_do_not_stall(dtype):
    table = xg.zeros((2, 3), dtype, requires_grad=True)
    table[np.zeros(4096, int)].sum().backward()
    assert table.grad.tolist() == [[4096] * 3, [0] * 3]
