"""Every case of `numpy_cases` against NumPy: values, dtypes, views, derivatives and batching."""

import functools
import inspect
import warnings

import numpy as np
import pytest
from support.numpy_cases import CASES, compiled, inputs, leaves

import xpgrad as xg

STEP = 1e-6
SINGLE = {"f": np.float32, "c": np.complex64}


def run_numpy(case, arrays):
    with warnings.catch_warnings(action="ignore"):
        try:
            return leaves(compiled(case)[0](arrays))
        except AttributeError as error:
            if not inspect.ismodule(error.obj):
                raise
            pytest.skip(f"this NumPy has no {error.name}")


def run_ours(case, tensors):
    return leaves(compiled(case)[0](tensors))


@functools.cache
def _inputs(seed):
    return inputs(seed)


def arrays_for(case, seed=0):
    return {name: np.array(_inputs(seed)[name]) for name in compiled(case)[1]}


def on(device, arrays):
    return {name: xg.tensor(array, device=device) for name, array in arrays.items()}


def assert_same(results, expected, tolerance):
    assert len(results) == len(expected)
    for place, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        if not isinstance(ours, xg.Tensor | np.ndarray | np.inexact):
            assert ours == theirs, place
            continue
        ours, theirs = ours.numpy() if isinstance(ours, xg.Tensor) else ours, np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), place
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"result {place}")


def check_views(results, tensors, expected, arrays):
    """A result follows an input just where NumPy's does, and takes writes if NumPy's does."""
    for place, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        if isinstance(ours, xg.Tensor) and isinstance(theirs, np.ndarray) and theirs.size:
            if theirs.base is None and theirs.flags.writeable:
                assert ours.flags.writeable, place
            for name, array in arrays.items():
                is_view = np.may_share_memory(ours, tensors[name])
                assert is_view == np.shares_memory(theirs, array), (place, name)


@pytest.mark.parametrize("case", CASES)
def test_values(case, device):
    arrays = arrays_for(case)
    tensors = on(device, arrays)
    expected, results = run_numpy(case, arrays), run_ours(case, tensors)
    assert_same(results, expected, 1e-11)
    assert {x.device for x in results if isinstance(x, xg.Tensor)} <= {device}
    assert_same(list(tensors.values()), list(arrays.values()), 1e-11)
    check_views(results, tensors, expected, arrays)


@pytest.mark.parametrize("case", CASES)
def test_single_precision(case):
    arrays = arrays_for(case)
    arrays = {name: x.astype(SINGLE.get(x.dtype.kind, x.dtype)) for name, x in arrays.items()}
    tensors, expected = on("cpu", arrays), run_numpy(case, arrays)
    assert_same(run_ours(case, tensors), expected, 1e-3)


def has_slope(x):
    return hasattr(x, "shape") and not isinstance(x, type | np.dtype) and x.dtype.kind in "fc"


def noise(rng, like):
    real, imag = rng.standard_normal((2, *like.shape))
    return real + 1j * imag if like.dtype.kind == "c" else real


@pytest.mark.parametrize("case", CASES)
def test_derivatives(case):
    """Both modes against central differences of NumPy, in a random direction of all inputs."""
    arrays, rng = arrays_for(case), np.random.default_rng(1)
    start = {name: x for name, x in arrays.items() if has_slope(x)}
    direction = {name: noise(rng, x) for name, x in start.items()}

    def ours(tensors):
        return list(filter(has_slope, run_ours(case, on("cpu", arrays) | tensors)))

    def theirs(step):
        moved = {name: np.array(x + step * direction[name]) for name, x in start.items()}
        return list(filter(has_slope, run_numpy(case, arrays_for(case) | moved)))

    slopes = [(a - b) / (2 * STEP) for a, b in zip(theirs(STEP), theirs(-STEP), strict=True)]
    weights = [noise(rng, x) * np.isfinite(x) for x in slopes]  # a NaN result takes no part
    slopes = list(map(np.nan_to_num, slopes))
    tangents = xg.jvp(ours, (start,), (direction,))[1]
    assert_same([x * (w != 0) for x, w in zip(tangents, weights, strict=True)], slopes, 1e-6)
    (gradient,) = xg.vjp(ours, start)[1](weights)
    found = sum(np.vdot(gradient[name], direction[name]).real for name in start)
    expected = sum(np.vdot(w, slope).real for w, slope in zip(weights, slopes, strict=True))
    assert found == pytest.approx(expected, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("!")])
def test_batching(case):
    examples = [arrays_for(case, seed) for seed in (0, 1)]
    batch = {name: np.stack([example[name] for example in examples]) for name in examples[0]}
    looped = [run_numpy(case, example) for example in examples]
    kept = []

    def tensors_only(example):
        results = run_ours(case, example)
        kept.extend(i for i, x in enumerate(results) if isinstance(x, xg.Tensor))
        return [results[i] for i in kept]

    results = xg.vmap(tensors_only)(batch)
    assert_same(results, [np.stack([row[i] for row in looped]) for i in kept], 1e-11)
