"""Masked arrays, matrices and labelled arrays as operands, against their own libraries."""

import copy

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import optimize, sparse

import xpgrad as xg

P = np.array([0.7, 1.9, 1.2])
SEEN = np.ma.masked_invalid([[1.0, np.nan, 3.0], [0.5, 2.5, np.nan]])
SUMS = sparse.csr_matrix(np.arange(1.0, 10).reshape(3, 3)).sum(axis=1)
SQUARE = sparse.csr_matrix(np.arange(9.0).reshape(3, 3) ** 2).todense()
A = xr.DataArray([1.0, 2.0, 4.0], {"x": [10, 20, 30]})
B = xr.DataArray([3.0, np.nan, 5.0], {"y": [1, 2, 3]})
SHIFTED = xr.DataArray([1.0, 7.0], {"x": [30, 20]})


def updated(p):
    residual = alias = SEEN * p
    residual -= p[0]
    return (alias**2).sum()


PROGRAMS = [
    lambda p: np.sum((p - SEEN) ** 2),
    lambda p: ((SEEN - p) ** 2).mean(axis=0).max(),
    lambda p: np.ma.sum(np.ma.log(p - SEEN)) + np.ma.std(SEEN / p),
    lambda p: np.sqrt(np.subtract(SEEN, p[0])).compressed() @ np.arange(3.0),
    lambda p: np.abs(SEEN * p).filled(2.0).prod() + (SEEN * p)[0, 2],
    lambda p: np.ma.masked_where(p > 1.5, p * p).mean() + np.ma.array(p, mask=[1, 0, 0]).sum(),
    lambda p: np.diff(np.cumsum(SEEN * p, axis=0).T, axis=1).sum(),
    lambda p: np.nansum(SEEN * p) + np.ma.where(p > 1, SEEN * p, p**2).sum(),
    lambda p: np.average(SEEN * p) + np.ma.average(SEEN[0], weights=p),
    updated,
    lambda p: np.sum(np.asarray(p[:, None] / SUMS) ** 2),
    lambda p: ((p * SQUARE) * SUMS)[0, 0] + (SQUARE * p[0]).T[1].sum(),
    lambda p: (np.multiply(SQUARE, p) ** 2).sum(axis=0).A1[1] + SQUARE.dot(p).max(),
    lambda p: np.linalg.norm((SQUARE + p[0]).I @ p),
    lambda p: np.sum(p[0] * A * B),
    lambda p: float(((p * A - B) ** 2).mean("y").sel(x=20)),
    lambda p: (np.exp(A * p) * SHIFTED).values @ np.array([1.0, 3.0]),
    lambda p: ((B * p[1]) * (A * p)).transpose("x", "y").std(ddof=1).item(),
    lambda p: np.dot(np.sin(p * A), p),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("f", PROGRAMS)
def test_values_and_derivatives_are_the_librarys(f):
    differences = [(float(f(P + e)) - float(f(P - e))) / 2e-6 for e in 1e-6 * np.eye(3)]
    value, gradient = xg.value_and_grad(f)(P)
    assert_allclose(value, float(f(P)))
    assert_allclose([gradient, xg.jacobian(f, mode="forward")(P)], [differences] * 2, 1e-6, 1e-7)
    along = (xg.grad(f)(P + 1e-6) - xg.grad(f)(P - 1e-6)) / 2e-6
    assert_allclose(xg.hessian(f)(P).sum(1), along, 1e-5, 1e-5)


def test_a_solver_takes_labelled_residuals():
    slope = xg.grad(lambda y: optimize.least_squares(lambda k: k * A - y, 1.0).x[0])
    assert_allclose(slope(P), A.values / 21)


def test_labelled_inputs_keep_their_dimensions():
    other = B.fillna(0)
    by_a, by_b = xg.grad(lambda a, b: (a * b).sum(), (0, 1))(A, other)
    assert_allclose([by_a, by_b], [[8] * 3, [7] * 3])
    assert_allclose(xg.jacobian(lambda p: p * A)(2.0), A)
    assert_allclose(xg.hessian(lambda a: xg.sum(a * a * other))(A), 16 * np.eye(3))


@pytest.mark.parametrize(
    "f",
    [
        lambda p: np.median(SEEN * p),
        lambda p: np.asarray(SEEN * p)[0, 0],
        lambda p: np.add(p, 1, out=SEEN.copy()).sum(),
        lambda p: (p * A).cumprod().sum(),
        lambda p: float((p * A).weighted(A).mean()),
        lambda p: float((p * A).rolling(x=2).mean().sum()),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_rest_is_refused(f):
    with pytest.raises(xg.GradientError, match="ordinary array"):
        xg.grad(f)(P)


def test_integer_labels_are_not_taken_for_positions():
    frame, shuffled = pd.DataFrame([[1.0, 2.0], [3.0, 4.0]]), pd.Series([1.0, 2, 3], [2, 0, 1])
    for f, x in (
        (lambda d: (d[0] ** 2).sum(), frame),
        (lambda p: (p * frame)[[1]].sum(axis=None), 2.0),
        (lambda p: sum(sum(label) for label in p * frame), 2.0),
        (lambda p: (p * shuffled)[0], 2.0),
        (lambda p: p * (0 in p * shuffled), 2.0),
        (lambda p: (frame[::-1] @ p)[0], np.ones(2)),
        (lambda p: (p * frame[::-1]).sum(axis=1)[0], 2.0),
        (lambda p: (p * frame[[1, 0]]).mean(axis=0)[0], 2.0),
    ):
        with pytest.raises(xg.GradientError, match="label"):
            xg.grad(f)(x)
    assert xg.grad(lambda p: (p * pd.Series([1.0, 2.0]))[1])(2.0) == 2
    assert xg.grad(lambda p: np.where(shuffled > 0, p * shuffled, 0)[0])(2.0) == 1
    assert xg.grad(lambda p: (p * frame.to_numpy())[1].sum())(2.0) == 7
    assert_allclose(xg.grad(lambda d: np.asarray(d)[0].sum())(frame), [[1, 1], [0, 0]])
    assert_allclose(xg.grad(lambda d: d[:1].sum(axis=None))(frame), [[1, 1], [0, 0]])


def test_arrays_that_only_have_a_pandas_operands_shape_are_indexed_by_position():
    shuffled = pd.Series([1.0, 2, 4], [2, 0, 1])

    def program(p):
        scaled, work = p[0] * shuffled, np.zeros(3)
        work[:] = scaled
        return scaled.sum() + p[1] + (p**2)[2] + work[1] + (p * p).var() + (0.0 in p)

    by_variance = 4 * P * (P**2 - (P**2).mean()) / 3
    assert_allclose(xg.grad(program)(P), by_variance + np.array([9, 1, 2 * P[2]]))
    with pytest.raises(xg.GradientError, match="label"):
        xg.grad(lambda p: (p**2)[0] + (2 * np.sin(p + shuffled) * p)[0])(P)


SHUFFLED = pd.Series([1.0, 2.5, 0.4], [2, 0, 1])


def added_in_place(p):
    total = np.zeros(3)
    total += p * SHUFFLED
    return total


def overwritten(p):
    series = p * SHUFFLED
    series[...] = p * p
    return series


@pytest.mark.parametrize("read", [lambda x: x.std(), lambda x: x[0]], ids=["std", "label"])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: (p > SHUFFLED) * p,
        lambda p: (p > SHUFFLED).astype(float),
        lambda p: ~np.greater(p, SHUFFLED) * 1.0,
        lambda p: (p * SHUFFLED).round(),
        lambda p: np.round(p * SHUFFLED),
        lambda p: np.sign(p - SHUFFLED),
        lambda p: np.clip(p, SHUFFLED, 9),
        added_in_place,
        overwritten,
    ],
)
def test_labels_that_come_by_a_mask_a_bound_or_a_write_are_checked(make, read):
    assert isinstance(make(P), pd.Series)
    with pytest.raises(xg.GradientError, match="pandas"):
        xg.grad(lambda p: read(make(p)) * sum(p))(P)


def test_a_mask_with_labels_still_selects():
    def program(p):
        mask, order = p > SHUFFLED, np.argsort(np.asarray(p * SHUFFLED))
        return (
            p[mask].sum() * SHUFFLED[mask].sum()
            + p[order[0]] * sum(mask)
            + np.ones_like(mask).std()
        )

    assert_allclose(xg.grad(program)(P), [0, 0, 0.4 + 1])


def test_a_copy_is_independent():
    def f(p):
        matrix = SQUARE * p
        other = copy.copy(matrix)
        other += matrix
        return matrix.sum() + 10 * other.sum()

    assert xg.grad(f)(0.0) == 21 * SQUARE.sum()


def test_an_update_of_a_view_reaches_its_base():
    def f(p):
        matrix = SQUARE * p
        row = matrix[0]
        row += 100
        return matrix[0, 1] * (matrix > 100).sum()

    assert xg.grad(f)(0.5) == 2


def test_a_fill_value_can_be_set_and_a_coordinate_read():
    def f(p):
        masked = SEEN * p
        masked.fill_value = 2.0
        return (masked.filled() * p).sum() + p * (A * p)["x"].sum().item()

    assert xg.grad(f)(1.0) == 2 * 7 + 2 * 2 + 60


@pytest.mark.parametrize(
    ("array", "change"),
    [
        (SEEN, lambda x: setattr(x, "mask", True)),
        (SEEN, lambda x: x.mask.fill(True)),
        (SQUARE, lambda x: setattr(x, "shape", (1, 9))),
        (A, lambda x: setattr(x, "values", x.values * 2)),
        (A, lambda x: x.values.fill(9.0)),
    ],
)
def test_no_change_to_an_array_is_ignored(array, change):
    def f(p):
        change(scaled := array * p)
        return p * int((scaled > 3).sum())

    with pytest.raises((xg.GradientError, ValueError), match=r"ordinary array|read-only"):
        xg.grad(f)(1.0)
