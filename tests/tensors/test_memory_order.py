"""Memory order against NumPy: flags, `order=`, and whether a write reaches the base."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xpgrad as xg

STEPS = [
    lambda x: x.T,
    lambda x: x.swapaxes(0, -1),
    lambda x: np.moveaxis(x, 0, -1),
    lambda x: x[::-1],
    lambda x: x[..., ::2],
    lambda x: x[None],
    lambda x: x * 2,
    lambda x: 1 - x,
    lambda x: -x,
    lambda x: +x,
    lambda x: (xg.checkpoint(np.negative) if type(x) is xg.Tensor else np.negative)(x),
    lambda x: x + x[..., :1],
    lambda x: x * np.ones(x.shape),
    lambda x: np.ones(x.shape, order="F") * x,
    lambda x: np.sin(x),
    lambda x: np.add(x, 1, order="F"),
    lambda x: np.where(x > 0, x, 0),
    lambda x: np.clip(x, 0, 9),
    lambda x: x.copy(),
    lambda x: x.copy("A"),
    lambda x: np.copy(x),
    lambda x: copy.deepcopy(x),
    lambda x: x.astype("float32"),
    lambda x: np.zeros_like(x) + x,
    lambda x: x.sum(0, keepdims=True),
    lambda x: x.cumsum(0),
    lambda x: np.sort(x),
    lambda x: np.roll(x, 1, 0),
    lambda x: np.concatenate([x, x], -1),
    lambda x: x[..., [0, 0]],
    lambda x: x[[0, 0]],
    lambda x: np.take(x, [0, 0], -1),
    lambda x: np.pad(x, 1),
    lambda x: np.fft.fft(x, axis=0).real * 1,
    lambda x: np.einsum("i...,i...->...i", x, x),
    lambda x: x.reshape(x.shape[::-1], order="F"),
    lambda x: x.reshape(x.shape[::-1], order="A"),
]


def random_case(seed):
    rng = np.random.default_rng(seed)
    array = rng.normal(size=(4, 3, 6)[: rng.integers(2, 4)])
    array = [array, np.asfortranarray(array), array[::2], array[..., 0]][rng.integers(4)]
    steps = [STEPS[i] for i in rng.integers(len(STEPS), size=rng.integers(4))]

    def observe(x):
        for step in steps:
            x = step(x)
        lines = [x.ravel(order) * 1 for order in "KAF"]
        facts = np.array([x.flags.c_contiguous, x.flags.f_contiguous], float)
        x.ravel()[0] = 7
        x.reshape(-1)[-1] = 8
        return np.concatenate([facts, *lines, x.flatten()])

    return observe, array


RUNS = {
    "eager": lambda f, x: f(xg.asarray(x)).numpy(),
    "vjp": lambda f, x: xg.vjp(f, x)[0],
    "jvp of a tensor": lambda f, x: xg.jvp(f, (xg.asarray(x),), (x,))[0].numpy(),
}


@pytest.mark.parametrize("run", RUNS)
def test_random_programs_see_numpys_order(run):
    for seed in range(400):
        observe, array = random_case(seed)
        assert_allclose(
            RUNS[run](observe, array), observe(random_case(seed)[1]), 1e-5, 1e-5, err_msg=str(seed)
        )


def test_an_example_under_vmap_is_a_strided_slice():
    def cleared(column):
        column.ravel()[0] = 0  # a copy, unless the example is a row
        return column.sum()

    assert xg.vmap(cleared, in_axes=1)(np.ones((3, 2))).tolist() == [3, 3]
    assert xg.vmap(cleared)(np.ones((3, 2))).tolist() == [1, 1, 1]


def test_a_compiled_function_keeps_and_guards_the_order():
    @xg.compile
    def doubled(x):
        y = x * 2
        y.ravel()[0] = 0
        return y

    for order in "FFFFCCCCF":
        y = doubled(xg.tensor(np.ones((2, 3), order=order)))
        assert (y.flags[order], y.sum().item()) == (True, {"F": 12, "C": 10}[order])


def test_numpy_gets_an_array_in_the_tensors_order():
    x = xg.ones((2, 3)).T
    assert np.asarray(x.copy()).flags.c_contiguous and np.asarray(x * 2).flags.f_contiguous
