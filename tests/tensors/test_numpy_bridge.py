"""Code that was written for NumPy's and pandas' values gets their answers, or an error."""

import contextlib
import functools
import numbers
import threading

import einops
import numpy as np
import pandas as pd
import pytest

import xpgrad as xg

X = np.array([0.5, 0.5, 2.0])
SERIES = pd.Series([1.0, 2.0, 4.0])
FRAME = pd.DataFrame(np.arange(6.0).reshape(2, 3))

with_and_without_lift = pytest.mark.parametrize("lift", [False, True])


@functools.singledispatch
def kind(x):
    return "other"


kind.register(np.ndarray, lambda x: "array")


def answers(x):
    kinds = np.ndarray, float, np.floating, numbers.Real, int, list
    return [[isinstance(x, k) for k in kinds], np.isscalar(x), kind(x)]


@pytest.mark.parametrize("given", [X, X.astype(np.float32)])
@pytest.mark.parametrize("transform", [xg.grad, xg.hessian])
def test_type_tests_answer_as_for_numpy_without_lift(given, transform):
    def program(x):
        assert [answers(x), answers(x[0])] == [answers(given), answers(given[0])]
        return x @ x

    transform(program, lift=False)(given)


def test_tensors_claim_no_other_type_if_the_caller_gave_tensors():
    def program(x):
        assert not isinstance(x, np.ndarray)
        return x @ x

    xg.grad(program)(xg.tensor(X))
    program(xg.tensor(X))


def test_libraries_that_ask_for_the_type():
    c = np.arange(6.0).reshape(2, 3)
    slopes = xg.grad(lambda x: np.polynomial.polynomial.polyval(x, c).sum())(X)
    np.testing.assert_allclose(slopes, [c[1].sum()] * 3)
    np.testing.assert_allclose(xg.grad(lambda x: einops.reduce(x * x, "a ->", "sum"))(X), 2 * X)


@with_and_without_lift
def test_a_result_that_is_remembered_for_an_equal_input_is_refused(lift):
    last = {"x": None}

    def program(x):
        if not np.array_equal(x, last["x"]):
            last.update(x=x.copy(), y=x @ x)
        return last["y"]

    program(X)
    with pytest.raises(xg.GradientError, match="cache"):
        xg.grad(program, lift=lift)(X)
    np.testing.assert_allclose(xg.grad(program, lift=lift)(X + 1), 2 * X + 2)
    with pytest.raises(xg.GradientError, match="cache"):
        xg.grad(program, lift=lift)(X + 1)


@with_and_without_lift
@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: (SERIES * x).std(), "ddof=1"),
        (lambda x: np.subtract(SERIES, x).var(), "ddof=1"),
        (lambda x: (FRAME * x).mean().sum(), "axis=0"),
        (lambda x: np.sum(SERIES.shift() * x), "missing"),
        (lambda x: np.sum((SERIES * x - SERIES[::-1]) ** 2), "align"),
    ],
)
def test_what_pandas_would_compute_otherwise_is_refused(lift, program, message):
    with pytest.raises(TypeError, match=message):
        xg.grad(program, lift=lift)(X)


@with_and_without_lift
def test_what_pandas_computes_alike_is_not(lift):
    def program(x):
        spread = (SERIES * x - SERIES).std(ddof=1) + np.std(SERIES * x) + (SERIES * x).mean()
        return spread + (FRAME * x).sum(axis=0).sum()

    np.testing.assert_allclose(xg.value_and_grad(program, lift=lift)(X)[0], program(X))


@pytest.mark.parametrize("convert", [float, lambda a: a.item()])
@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_swallowed_refusal_is_raised_again(convert, in_a_thread):
    def program(x):
        terms = [x[1]]

        def add():
            with contextlib.suppress(Exception):
                terms.append(convert(x[0]))

        thread = threading.Thread(target=add)
        (thread.start(), thread.join()) if in_a_thread else add()
        return sum(terms)

    with pytest.raises(xg.GradientError, match=r"xg\.lift"):
        xg.grad(program, lift=False)(X)


def test_a_write_to_an_element_of_a_plain_array_names_lift():
    with pytest.raises(xg.GradientError, match=r"xg\.lift"):
        xg.grad(lambda x: np.zeros(2).__setitem__(0, x[0]), lift=False)(X)
