"""The paths that only large arrays of float64 take."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad.adapters.numpy import copies, native

rng = np.random.default_rng(0)


@pytest.mark.parametrize("has_kernels", [False, True])
def test_copies_and_comparisons_see_every_bit(has_kernels, monkeypatch):
    monkeypatch.setattr(native, "_library", has_kernels and native.library())
    monkeypatch.setattr(copies, "HUGE_BYTES", 0)
    x = rng.normal(size=(401, 333))
    x[7, 7], x[-1, -1] = np.nan, 0.0
    for source in x, x.T, x[::2]:
        for is_internal in False, True:
            copy = copies.copied(source, is_internal=is_internal)
            np.testing.assert_array_equal(copy, source)
            assert copies.same_bits(copy, source) and not np.shares_memory(copy, x)
            assert is_internal or copy.flags.owndata
            copy[-1, -1] = -0.0
            assert not copies.same_bits(copy, source)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("table", [np.linspace(-1, 2, 31), np.geomspace(0.1, 2, 31)])
def test_searching_an_evenly_spaced_table(side, table):
    near = [np.nextafter(table, way) for way in (-9, 9)]
    needles = np.concatenate([rng.normal(size=40_000), table, *near, [np.nan, np.inf, -np.inf]])
    found = xg.searchsorted(xg.asarray(table), xg.asarray(needles), side=side)
    np.testing.assert_array_equal(found, np.searchsorted(table, needles, side))


def test_the_gradient_of_two_matrix_vector_products():
    a, x = rng.normal(size=(400, 350)), rng.normal(size=350)
    g = 2 * (a @ x) @ a
    gradient = xg.grad(lambda a: np.sum(((a @ x) @ a) ** 2))
    for f in gradient, *[xg.compile(gradient)] * 4:
        np.testing.assert_allclose(f(a), np.outer(a @ x, g) + np.outer(a @ g, x), atol=1e-7)
