"""Products of bfloat16 operands against NumPy in float64.

Every CPU runs the kernel here, with the portable form of the dot product if it has no other.
"""

import ml_dtypes
import numpy as np
import pytest
from support.compiled_cases import needs_c

import xpgrad as xg
from xpgrad.adapters.numpy import bfloat16_products, buffer_pool
from xpgrad.compiler.capture import capture
from xpgrad.compiler.program import build
from xpgrad.nn import functional as F

pytestmark = needs_c
BFLOAT16 = ml_dtypes.bfloat16
LAYOUTS = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    lambda x: np.pad(x, ((0, 0), (1, 2)), constant_values=np.nan)[:, 1:-2],
]


@pytest.fixture(autouse=True)
def on_every_cpu(monkeypatch):
    monkeypatch.setattr(bfloat16_products, "is_fast", lambda: True)
    monkeypatch.setattr(buffer_pool, "SMALLEST", 2**62)  # AddressSanitizer watches only malloc


def draw(rng, *shapes):
    return [rng.standard_normal(shape).astype(BFLOAT16) for shape in shapes]


def assert_rounded_once(found, exact):
    found = xg.asarray(found).detach().numpy()
    assert (found.dtype, found.shape) == (BFLOAT16, exact.shape)
    np.testing.assert_allclose(found.astype(float), exact, 1.01 * 2**-8, 2e-4)


def layer_and_gradients(x, w, b, g, needs=(True, True, True)):
    leaves = [
        xg.asarray(y).detach().requires_grad_(n) for y, n in zip((x, w, b), needs, strict=True)
    ]
    out = F.linear(*leaves)
    out.backward(xg.asarray(g))
    return [out.detach(), *(leaf.grad for leaf in leaves)]


def exact_layer(*arrays):
    x, w, b, g = (y.astype(float) for y in arrays)
    rows = g.reshape(-1, len(w))
    return [x @ w.T + b, g @ w, rows.T @ x.reshape(len(rows), -1), rows.sum(0)]


@pytest.mark.parametrize("seed", range(40))
def test_a_linear_layer_and_its_gradients_in_any_layout(seed):
    rng = np.random.default_rng(seed)
    rows, depth, columns = rng.choice([1, 2, 3, 7, 16, 33, 48, 64, 130, 530], 3)
    x, w, g, b = draw(rng, (rows, depth), (columns, depth), (rows, columns), (2 * columns,))
    x, w, g = (LAYOUTS[rng.integers(len(LAYOUTS))](y) for y in (x, w, g))
    found = bfloat16_products.affine(x, w, b[::2])
    gradients = bfloat16_products.affine_backward(g, x, w, (True, True, True))
    for ours, exact in zip([found, *gradients], exact_layer(x, w, b[::2], g), strict=True):
        assert_rounded_once(ours, exact)


@pytest.mark.parametrize("wanted", range(3))
def test_each_gradient_alone(wanted):
    arrays = draw(np.random.default_rng(0), (2, 9, 20), (70, 20), (70,), (2, 9, 70))
    found = layer_and_gradients(*arrays, needs=[i == wanted for i in range(3)])[1:]
    assert_rounded_once(found.pop(wanted), exact_layer(*arrays)[1 + wanted])
    assert found == [None, None]


@pytest.mark.parametrize("depth", [5, 64])
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_nan_and_infinity_reach_only_their_row_and_column(depth, special):
    a, b = np.ones((9, depth), BFLOAT16), np.ones((depth, 20), BFLOAT16)
    a[3, 0] = b[-1, 17] = special
    exact = np.full((9, 20), float(depth))
    exact[3] = exact[:, 17] = special
    assert_rounded_once(xg.asarray(a) @ xg.asarray(b), exact)


def test_a_long_sum_stays_accurate():
    a, b = np.full((1, 1 << 22), 1.1, BFLOAT16), np.full((1 << 22, 1), 0.9, BFLOAT16)
    assert_rounded_once(xg.asarray(a) @ xg.asarray(b), a.astype(float) @ b.astype(float))


def test_the_number_of_threads_changes_no_bit():
    arrays = draw(np.random.default_rng(0), (400, 600), (520, 600), (520,), (400, 520))
    before, found = xg.get_num_threads(), set()
    try:
        for threads in (1, 5):
            xg.set_num_threads(threads)
            found.add(b"".join(x.numpy().tobytes() for x in layer_and_gradients(*arrays)))
    finally:
        xg.set_num_threads(before)
    assert len(found) == 1


def test_a_compiled_program_runs_the_product_with_an_epilogue():
    def rectified(x, w, b, g):
        out, *gradients = layer_and_gradients(x.swapaxes(0, 1), w, b, g)
        return [F.relu(out), *gradients, x[0] @ w.T]

    rng, shapes = np.random.default_rng(0), [(50, 3, 33), (130, 33), (130,), (3, 50, 130)]
    program = build(capture(rectified, *draw(rng, *shapes)))
    x, w, b, g = draw(rng, *shapes)
    out, *gradients = exact_layer(x.swapaxes(0, 1), w, b, g)
    exact = [np.maximum(out, 0), *gradients, x[0].astype(float) @ w.astype(float).T]
    for ours, wanted in zip(program(x, w, b, g), exact, strict=True):
        assert_rounded_once(ours, wanted)
    assert not program.describe().adapter_steps
    assert "multiply_bfloat16 for affine, with the epilogue" in program.describe().source


def test_a_compiled_step_takes_batches_of_any_size():
    rng, step = np.random.default_rng(0), xg.compile(layer_and_gradients)
    for rows in (5, 5, 8, 8, 33, 33, 100, 2, 65):
        arrays = draw(rng, (rows, 24), (40, 24), (40,), (rows, 40))
        for ours, exact in zip(step(*map(xg.tensor, arrays)), exact_layer(*arrays), strict=True):
            assert_rounded_once(ours, exact)
    assert "multiply_bfloat16" in str(step.explain())
