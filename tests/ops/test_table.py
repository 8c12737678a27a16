"""Every row of the table of op cases, under every check."""

import numpy as np
import pytest
from op_cases import CASES
from support import derivatives
from support.derivatives import Problem, assert_same, in_single_precision, on

import xpgrad as xg
from xpgrad.core.boxes import Box
from xpgrad.core.op import OPS, Op


def expected_of(case, arrays):
    with np.errstate(all="ignore"):
        return np.asarray(case.reference(*(x.copy() for x in arrays)))


def has_derivative(case):
    arrays = case.arrays()
    is_inexact = [x.dtype.kind in "fc" for x in (expected_of(case, arrays), *arrays)]
    return not case.no_derivative and is_inexact[0] and any(is_inexact[1:])


def rows(wanted=lambda case: True):
    return pytest.mark.parametrize("case", list(filter(wanted, CASES)), ids=lambda case: case.name)


@rows()
def test_values(case, device):
    if case.name in ("floor_divide-edges", "remainder-edges") and device.adapter.name == "cupy":
        pytest.skip("CuPy builds both on floor(a / b), which differs from NumPy at the extremes")
    arrays = case.arrays()
    with np.errstate(all="ignore" if case.name.endswith("-edges") else None):
        assert_same(case.function(*on(device, arrays)), expected_of(case, arrays), device)
        if not case.no_float32:
            arrays = in_single_precision(arrays)
            assert_same(case.function(*on(device, arrays)), expected_of(case, arrays), device, 1e-5)


@rows(has_derivative)
def test_first_derivatives(case, device):
    expected = derivatives.check_first_order(case.function, case.reference, case.arrays(), device)
    single = Problem(case.function, case.reference, in_single_precision(case.arrays()), device)
    gradients = derivatives.grads_of(single.on_tape(single.tensors()))
    single.check(gradients, in_single_precision(expected), 1e-4)


@rows(has_derivative)
def test_second_derivatives(case, device):
    derivatives.check_second_order(case.function, case.reference, case.arrays(), device)


@rows(lambda case: not case.no_vmap)
def test_vmap(case, device):
    examples = [case.arrays(seed) for seed in range(3)]
    derivatives.check_batching(case.function, examples, device)
    if has_derivative(case):
        derivatives.check_batched_gradients(case.function, case.reference, examples, device)


def test_every_op_has_a_row(other_device, monkeypatch):
    """An op counts once a row has called it and, if it has a derivative, has differentiated it."""
    called, traced, dispatch = set(), set(), Op.__call__

    def recording(op, *args, **params):
        (traced if any(isinstance(arg, Box) for arg in args) else called).add(op.name)
        return dispatch(op, *args, **params)

    monkeypatch.setattr(Op, "__call__", recording)
    for case in CASES:
        if not case.name.endswith("-edges"):
            case.function(*on(other_device, case.arrays()))
        if has_derivative(case):
            problem = Problem(case.function, case.reference, case.arrays(), other_device)
            xg.jvp(problem.gradients, problem.tensors(), problem.tangents())
    traced.add("channel_moments")  # a statistic: batch norm hands it a constant
    # Special functions, collectives and quantized layers have tests in folders of their own.
    elsewhere = "special.", "distributed.", "quantized_", "dequantize"
    ops = {name: op for name, op in OPS.items() if not name.startswith(elsewhere)}
    assert set(ops) - called - traced == set()
    assert {name for name, op in ops.items() if op.differentiable} - traced == set()


def test_row_names_are_distinct():
    assert len({case.name for case in CASES}) == len(CASES)
