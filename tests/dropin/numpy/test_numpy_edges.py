"""NumPy's functions at ties, zeros and NaNs, on random shapes, and where they must refuse."""

import contextlib
import io
from collections import deque

import numpy as np
import pandas as pd
import pytest

import xpgrad as xg
from xpgrad.dropin.numpy import convolution

NAN, INF = np.nan, np.inf


def assert_close(ours, expected):
    assert (ours.shape, ours.dtype) == (np.shape(expected), np.asarray(expected).dtype)
    np.testing.assert_allclose(ours.numpy(), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (np.nanmax, [2, NAN, 2, 1], [0.5, 0, 0.5, 0]),
        (np.nanstd, [1, NAN, 3], [-0.5, 0, 0.5]),
        (np.nanprod, [0, NAN, 3], [3, 0, 0]),
        (np.nanmedian, [NAN, 1, 5, 2, 9], [0, 0, 0.5, 0.5, 0]),
        (np.median, [1, 2, INF], [0, 1, 0]),
        (np.std, [2, 2], [0, 0]),
        (lambda x: np.nansum(np.nanmean(x.reshape(2, 2), 1)), [NAN, NAN, 1, 2], [0, 0, 0.5, 0.5]),
        (lambda x: np.nansum(np.nanvar(x.reshape(2, 2), 1)), [NAN, NAN, 1, 2], [0, 0, -0.5, 0.5]),
        (lambda x: np.nansum(np.nanmin(x.reshape(2, 2), 1)), [NAN, NAN, 1, 2], [0, 0, 1, 0]),
        (lambda x: np.nan_to_num(np.log(x)), [-1, 2], [0, 0.5]),
        (lambda x: np.fmax(x, 1), [NAN, 1, 2], [0, 0.5, 1]),
        (lambda x: np.fmod(x, 2), [0, -3], [1, 1]),
        (lambda x: np.divide(1, x, out=np.zeros_like(x), where=x != 0), [0, 2], [0, -0.25]),
        (lambda x: np.sum(np.sqrt(x), where=x > 0), [-1, 4], [0, 0.25]),
        (lambda x: np.select([x > 0], [np.log(x)], x), [0, 2], [1, 0.5]),
        (lambda x: np.interp(x, [0, 1, 2], [0, 1, 4]), [-1, 0, 1, 2, 3], [0, 1, 3, 3, 0]),
        (lambda q: np.quantile([0.0, 1, 4], q), [0, 1], [2, 6]),
        (lambda x: np.vander(x, 3), [0], [1]),
        (lambda x: np.polyval([3, 2, 1], x), [0], [2]),
        (np.logaddexp.reduce, [-INF, 0, 0], [0, 0.5, 0.5]),
        (np.multiply.accumulate, [2, 0, 3], [1, 8, 0]),
        (np.sinc, [0], [0]),
        (lambda p: np.roots(p).real, [1, -2, 0], [-2, -1, 0]),
        (xg.lift(lambda c: np.polynomial.polynomial.polymul(c, [1, 2])), [1, 0], [3, 3]),
    ],
)
def test_gradients_at_awkward_points(function, x, slope):
    with np.errstate(all="ignore"):
        found = xg.grad(lambda x: np.sum(function(x)))(np.array(x, float))
    np.testing.assert_allclose(found, slope, atol=1e-14)


SPECIAL = np.array([0, -0.0, 1, -1, 2.5, -64, 1e-310, 1e308, INF, -INF, NAN])


@pytest.mark.parametrize(
    "name",
    [
        "cbrt", "exp2", "fabs", "frexp", "modf", "rint", "spacing", "divmod", "float_power", "fmax",
        "fmin", "fmod", "heaviside", "logaddexp2",
    ],
)  # fmt: skip
def test_ufuncs_at_special_values(name):
    ufunc = getattr(np, name)
    arrays = [SPECIAL, SPECIAL[:, None]][: ufunc.nin]
    with np.errstate(all="ignore"):
        ours, expected = ufunc(*map(xg.tensor, arrays)), ufunc(*arrays)
    np.testing.assert_allclose(np.array(ours), np.array(expected), rtol=1e-14)


def test_a_nan_spreads_no_further_than_in_numpy():
    x = np.array([NAN, 1.0, 2.0])
    for call in [
        lambda x: np.convolve([1.0, 2, 3, 4], x),
        lambda x: np.correlate(x, x[::-1], "same"),
        lambda x: np.pad(x, (0, 1), "reflect", reflect_type="odd"),
        lambda x: np.maximum.accumulate(x[::-1]),
    ]:
        assert_close(call(xg.tensor(x)), call(x))


def test_ldexp_reaches_past_the_range_of_its_factor():
    x, exponent = np.array([1e-300, 1e300, 1.0, 0.0]), np.array([1500, -1500, -5000, 5000])
    np.testing.assert_array_equal(np.ldexp(xg.tensor(x), exponent), np.ldexp(x, exponent))


@pytest.mark.parametrize("seed", range(30))
def test_random_pads(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(rng.integers(1, 5, rng.integers(1, 4)))
    widths = rng.integers(0, 10, (x.ndim, 2))
    for mode, options in [
        ("reflect", {"reflect_type": "odd"}),
        ("symmetric", {"reflect_type": "odd"}),
        ("wrap", {}),
        ("median", {"stat_length": rng.integers(1, 6, (x.ndim, 2))}),
        ("linear_ramp", {"end_values": rng.standard_normal((x.ndim, 2))}),
    ]:
        ours = np.pad(xg.tensor(x), widths, mode, **options)
        assert_close(ours, np.pad(x, widths, mode, **options))


@pytest.mark.parametrize("most_elements", [0, 1000])
@pytest.mark.parametrize("function", [np.convolve, np.correlate])
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolutions_of_all_small_lengths(function, mode, most_elements, monkeypatch):
    monkeypatch.setattr(convolution, "MAX_WINDOW_ELEMENTS", most_elements)
    monkeypatch.setattr(convolution, "BLOCK", 3)
    rng = np.random.default_rng(0)
    for m, n in np.ndindex(5, 5):
        a, v = rng.standard_normal(m + 1), rng.standard_normal(n + 1) + 1j
        assert_close(function(xg.tensor(a), v, mode), function(a, v, mode))


def test_a_long_convolution_and_its_gradient(device):
    signal, taps, weights = (np.random.default_rng(n).standard_normal(n) for n in (700, 150, 849))
    on_device = [xg.tensor(x, device=device) for x in (signal, taps, weights)]
    out, pull_back = xg.vjp(np.convolve, *on_device[:2])
    assert_close(out, np.convolve(signal, taps))
    for gradient, other in zip(pull_back(on_device[2]), (taps, signal), strict=True):
        assert_close(gradient, np.correlate(weights, other))


@pytest.mark.parametrize("seed", range(20))
def test_random_unbuffered_updates(seed):
    rng = np.random.default_rng(seed)
    key = (rng.integers(-3, 3, 7), [slice(None), rng.integers(0, 4, 7), 1][seed % 3])
    for ufunc in (np.add, np.subtract, np.multiply, np.minimum, np.logaddexp):
        plain = rng.standard_normal((4, 3))
        ours, values = xg.tensor(plain), rng.standard_normal(plain.T[key].shape)
        ufunc.at(plain.T, key, values)
        ufunc.at(ours.T, key, values)
        assert_close(ours, plain)


@pytest.mark.parametrize("given", [list, tuple, deque, pd.Series, np.array])
def test_any_sequence_serves_beside_a_tensor(given):
    slope = xg.grad(lambda x: np.dot(given([1, 2]), x) + np.average(x, weights=given([1, 3])))
    np.testing.assert_allclose(slope(np.ones(2)), [1.25, 2.75])


WRITERS = [
    lambda plain, x: np.add(plain, x, out=plain),
    lambda plain, x: np.cumsum(x, out=plain),
    lambda plain, x: np.copyto(plain, x),
    lambda plain, x: np.put(plain, [0, 1], x),
    lambda plain, x: np.putmask(plain, [True, True], x),
    lambda plain, x: np.add.at(plain, [0, 1], x),
]


@pytest.mark.parametrize("write", WRITERS)
def test_a_plain_array_takes_a_constant_but_no_gradient(write):
    plain = np.zeros(2)
    with pytest.raises(xg.GradientError, match=r"xg\.lift"):
        write(plain, xg.tensor([0.0, 2.0], requires_grad=True))
    assert plain.tolist() == [0, 0]
    write(plain, xg.tensor([0.0, 2.0]))
    assert plain.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: np.inner(np.ma.array([1.0, 2], mask=[0, 1]), x), "MaskedArray"),
        (lambda x: np.poly1d(x - 1), "zeros"),
        (lambda x: np.polymul(x - 1, x), "np.polymul"),
        (lambda x: np.roots(x - 1), "np.roots"),
        (lambda x: np.polydiv(np.tile(x, 2), [1, 0, 1]), "np.polydiv"),
        (lambda x: np.savetxt(io.StringIO(), x), "np.savetxt"),
        (lambda x: np.frompyfunc(abs, 1, 1)(x), "custom_vjp"),
        (lambda x: x.astype(object), "only numbers"),
        (lambda x: x.tobytes(), "tobytes"),
        (lambda x: x.view(np.int64), "Viewing"),
    ],
)
@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_a_refusal_names_its_cause_and_cannot_be_swallowed(call, cause):
    def swallowing(x):
        with contextlib.suppress(Exception):
            call(x)
        return x.sum()

    with pytest.raises((TypeError, ValueError, xg.GradientError), match=cause):
        xg.grad(swallowing)(np.ones(2))


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_a_tensor_takes_no_matrix_and_no_masked_array():
    x, matrix = xg.tensor([1.0, 2.0], requires_grad=True), np.eye(2).view(np.matrix)
    for call in (lambda: matrix * x, lambda: x @ matrix, lambda: np.dot(matrix, x)):
        with pytest.raises((TypeError, xg.GradientError), match=r"np\.matrix|NumPy array"):
            call()
    with pytest.raises(TypeError, match="mask"):
        x * np.ma.array([1.0, 2], mask=[0, 1])


def test_numpy_itself_runs_what_holds_no_gradient():
    x, text = xg.tensor([1.0, -2.0], requires_grad=True), io.StringIO()
    assert np.where(x > 0, "up", "down").tolist() == ["up", "down"]
    assert x.detach().astype(str).tolist() == ["1.0", "-2.0"]
    np.savetxt(text, x.detach(), "%d")
    assert text.getvalue() == "1\n-2\n"
    assert {0: "first"}[np.argmax(x)] == "first"
    assert x[0] not in {1.0}  # or a cache would answer with a value that has no gradient


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda x: np.add(x, 1, colour=2), TypeError, "colour"),
        (lambda x: x.sum(colour=2), TypeError, "colour"),
        (lambda x: np.add(x, 1, out=xg.zeros(2)), ValueError, r"\(2,\)"),
        (lambda x: np.add(x, 1, out=xg.zeros(3, int)), TypeError, "same_kind"),
        (lambda x: np.subtract.reduce(x[None], (0, 1)), ValueError, "reorderable"),
        (lambda x: np.max(x, where=x > 0), ValueError, "initial"),
        (lambda x: np.pad(x, 1, "edge", constant_values=1), ValueError, "constant_values"),
        (lambda x: np.quantile(x, 50), ValueError, "between 0 and 1"),
        (lambda x: np.average(x, weights=[1, -1, 0]), ZeroDivisionError, "zero"),
        (lambda x: np.split(x, 2), ValueError, "equal parts"),
        (lambda x: np.take(x, 3), IndexError, "3"),
        (lambda x: np.diagonal(np.outer(x, x)).fill(0), ValueError, "read-only"),
        (lambda x: (x.setflags(write=False), x.fill(0)), ValueError, "read-only"),
    ],
)
def test_bad_arguments(call, error, cause):
    with pytest.raises(error, match=cause):
        call(xg.ones(3))


def test_a_wrapper_type_gets_its_turn():
    class Wrapper:
        def __array_function__(self, func, types, args, kwargs):
            return func.__name__

    assert np.concatenate([xg.ones(2), Wrapper()]) == "concatenate"


@pytest.mark.parametrize(
    "call",
    [
        lambda a: np.pad(a, 0),
        lambda a: np.roll(a, 0),
        lambda a: np.round(a, 3),
        lambda a: a.conj(),
        lambda a: np.linalg.matrix_power(a, 1),
    ],
)
def test_a_write_to_the_result_of_an_idle_call_reaches_what_it_does_in_numpy(call):
    array, tensor = np.ones((2, 2)), xg.ones((2, 2)) * 1
    call(array)[0], call(tensor)[0] = 5, 5
    np.testing.assert_array_equal(tensor.numpy(), array)
