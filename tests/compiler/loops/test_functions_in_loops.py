"""The NumPy and SciPy functions that native loops express through simpler ones."""

import os
import threading

import numpy as np
import pytest
from support.loop_programs import check, native_iterations, reasons

import xpgrad as xg

EXHAUSTIVE = os.environ.get("XPGRAD_EXHAUSTIVE") == "1"
MODES = [("edge", "same"), ("constant", "full"), ("wrap", "valid")]


def weighted(*arrays):
    return sum(np.sum(np.sin(a.flatten() + np.arange(a.size))) for a in arrays)


def test_a_filter_with_a_cholesky_factor():
    def f(x):
        m, total = np.outer(x, x[::-1]) + 2 * np.eye(3), 0.0
        for t in range(3):
            lower, (sign, size) = np.linalg.cholesky(m), np.linalg.slogdet(-m)
            m = np.einsum("ij,kj->ik", lower, lower) + 0.1 * np.eye(3, dtype=np.float32)
            total += (
                np.diag(lower[1:]) @ x[1:]
                + sign * size
                + np.einsum("ii->", m)
                + np.einsum("i,ij,j->", x, lower, x)
            )
            total += (y := pow(x[0], t)) * (t in (0, 2)) + y * np.allclose(x, x + 1e-4 * t)
        return total

    check(f, iterations=3)


def test_scipy_special_functions_and_reductions_of_ufuncs():
    special = pytest.importorskip("scipy.special")

    def f(x):
        alpha, moves = np.zeros(3), np.outer(x, x[::-1])
        moves[0, 1] = -np.inf
        for _ in range(3):
            alpha = special.logsumexp(alpha[:, None] + moves, axis=0) * special.expit(x)
            alpha += np.logaddexp.reduce(moves) * special.softmax(alpha) + np.add.reduce(x)
        return alpha @ x

    check(f, iterations=3)


def test_interpolation_between_on_and_beyond_the_knots():
    def f(x):
        total = 0.0
        for t in range(7):
            knots = np.linspace(0, 4, 5) * (x[0] / 0.25)
            total += np.interp(t - x[0] * 4, knots, np.append(x, [1, t]))
            total += np.interp(np.linspace(x[1], t, 3, endpoint=False), [0, 1, 3], x) @ x
            total += np.deg2rad(x[2]) * np.round(t / 2)
        return total

    check(f, (0.25, 0.7, 0.2), iterations=7)


@pytest.mark.parametrize("knots", [[3.0, 2.0, 0.0], [1.0, 0.0, 3.0], [0.0, 3.0, 2.0]])
def test_interpolation_with_knots_out_of_order(knots):
    def f(x):
        total = 0.0
        for t in range(-1, 5):
            total += (t + 2) * np.interp(t + x[0], knots, x)
        return total

    check(f)


@pytest.mark.parametrize(
    ("values", "iterations"),
    [(lambda m, x: np.cos(x), 4), (lambda m, x: m[1], 4), (lambda m, x: x[:2], 0)],
)
def test_filling_a_diagonal_from_an_array(values, iterations):
    def f(x):
        m = np.outer(x, x + 1)
        for _ in range(4):
            np.fill_diagonal(m, values(m, x))
            m = np.sin(m @ m + 1)
        return m.sum()

    check(f, iterations=iterations)


@pytest.mark.parametrize("view", [np.diag, lambda m: m.diagonal()[1:], lambda m: np.diag(m).T])
def test_a_diagonal_is_read_only(view):
    def f(x, last):
        m = np.outer(x, x)
        for t in range(5):
            np.fill_diagonal(m, x[0] * t)
            if t == last:
                view(m)[0] = 1
            m = np.sin(m @ m)
        return m.sum()

    check(lambda x: f(x, 9), iterations=5)
    with pytest.raises(ValueError, match="read-only"):
        xg.grad(f)(np.ones(3), 3)


@pytest.mark.parametrize(("ends", "part"), MODES if EXHAUSTIVE else MODES[:1])
def test_padding_and_convolution(ends, part):
    def f(x):
        total = 0.0
        for t in range(2):
            wide = np.pad(x[:2], 3 * t, mode=ends)
            grid = np.pad(np.outer(x, x[1:]), t + 1, ends)
            total += weighted(grid, np.convolve(wide, x, part), np.convolve(x, wide, part))
        return total

    check(f, iterations=2)


def test_newtons_method_that_raises_after_its_loop():
    def root(a, tries):
        x = 1.0
        for _ in range(tries):
            x -= (step := (x * x - a) / (2 * x))
            if abs(step) < 1e-14:
                return x
        raise RuntimeError("no convergence")

    def f(x, tries=20):
        total, (first, later) = 0.0, (lambda a: a if a > 0 else 1, lambda a: lambda t: a + 100 * t)
        for t in range(4):
            total += root(later(first(x[0]))(t), tries)
        return total

    check(f, iterations=4)
    with pytest.raises(RuntimeError, match="no convergence"):
        xg.grad(f)(np.ones(1), 5)


def test_a_long_list_of_tuples():
    def f(x):
        events, total = [(k % 3, 0.1 * k, x[0] * k) for k in range(40)], 0.0
        for which, time, size in events:
            total = 0.9 * total + np.sin(x[which] * time + size) * events[-2][1]
        return total

    check(f)
    assert native_iterations() >= 40


def test_a_matrix_that_stops_being_positive_definite_raises():
    def f(x):
        total = 0.0
        for t in range(5):
            total += np.linalg.cholesky(np.diag(x) - 0.1 * t * np.eye(3)).sum()
        return total

    with pytest.raises(np.linalg.LinAlgError):
        xg.grad(f)(np.array([0.35, 0.7, 0.25]))


def test_softmax_of_masked_scores_and_the_logarithm_of_a_tiny_determinant():
    special = pytest.importorskip("scipy.special")

    def f(x):
        total = 0.0
        for scale in 1.0, 1e-106:
            total += special.softmax(x - 1e30) @ x + np.linalg.slogdet(np.diag(x * scale)).logabsdet
        return total

    check(f, iterations=1)


def test_random_draws_are_those_of_python(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)  # as in a notebook

    def f(x):
        first, second, s = np.random.default_rng(1), np.random.RandomState(2), np.ones(40)
        for _ in range(200):
            s = 0.9 * s + x[0] * first.standard_normal(40) + first.normal(x[1], x[2])
            if second.rand() < 0.3:
                s += second.uniform(x[0], [1, 2]).sum()
        return s @ s + first.random() + second.randn()

    check(f)
    assert native_iterations() == 199  # Python runs the one that finds the first buffer used up


def test_two_kinds_of_draws_from_one_generator_are_left_to_python():
    def f(x):
        rng, total = np.random.default_rng(1), 0.0
        for _ in range(5):
            total += x[0] * rng.normal() + x[1] * rng.random()
        return total

    check(f, iterations=0)
    assert "it draws from two kinds of distribution" in reasons()
