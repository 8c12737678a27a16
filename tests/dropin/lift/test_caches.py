"""Traced numbers as keys, in caches and in text: the plain function's answer, or an error."""

import collections
import dataclasses
import functools
import gc
import json
import logging
import math
import weakref

import numpy as np
import pytest

import xpgrad as xg

TIED = np.array([0.5, 0.5, 2.0])


@pytest.mark.parametrize(
    "count",
    [
        lambda x: x[0] in {0.5, 1},
        lambda x: float(x[2]) not in frozenset([2]),
        lambda x: (x[0], x[2]) in {(0.5, 2.0)},
        lambda x: len(set(x)),
        lambda x: len({v for v in x.tolist()}),  # noqa: C416
        lambda x: len(dict(zip(x, "abc", strict=True))),
        lambda x: collections.Counter(x)[0.5],
        lambda x: {0.5: 3.0}.get(float(x[0]), 1.0),
        lambda x: {0.5: 3.0, 2: 4.0}[x[2]],
        lambda x: x[0] in {0.5: 3.0},
        lambda x: hash(x[2]),
    ],
)
def test_keys_are_numpys(count):
    gradient = xg.grad(lambda x: count(x) * x[2])(TIED)
    assert gradient.tolist() == [0, 0, count(TIED)]


@pytest.mark.parametrize("convert", [np.asarray, xg.tensor])
@pytest.mark.parametrize("function", [lambda y: y * (y[0] in {1, 2}), lambda y: y * len(set(y))])
def test_under_vmap_a_number_has_no_hash(function, convert):
    with pytest.raises(xg.GradientError, match="each example"):
        xg.vmap(function)(convert([[1, 1], [3, 4]]))


def test_without_lifting_a_hash_raises():
    with pytest.raises(xg.GradientError, match="cannot be hashed"):
        xg.grad(lambda x: (x[0] in {0.5}) * x[1], lift=False)(TIED)


def test_an_array_has_no_hash():
    with pytest.raises(TypeError, match="unhashable"):
        xg.grad(lambda x: hash(x) * x[0])(TIED)


def by_in(cache, t):
    if t not in cache:
        cache[t] = math.sin(t)
    return cache[t]


def by_get(cache, t):
    if (found := cache.get((t, "sin"))) is None:
        found = cache[t, "sin"] = math.sin(t)
    return found


def by_try(cache, t):
    try:
        return cache[t]
    except KeyError:
        cache[t] = math.sin(t)
        return cache[t]


@dataclasses.dataclass(frozen=True)
class Point:
    t: float


def by_object(cache, t):
    return cache.setdefault(Point(t), math.sin(t))


def by_closure(cache, t):
    if t not in cache:
        sine = math.sin(t)
        cache[t] = lambda: sine
    return cache[t]()


class Sines(dict):
    def __missing__(self, t):
        self[t] = math.sin(t)
        return self[t]


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize(
    ("kind", "sine"),
    [
        *((dict, sine) for sine in (by_in, by_get, by_try, by_object)),
        *((collections.OrderedDict, sine) for sine in (by_in, by_get, by_object)),
        (dict, by_closure),
        (Sines, lambda cache, t: cache[t]),
        (lambda: functools.lru_cache(lambda t: math.sin(t)), lambda cache, t: cache(t)),
    ],
)
def test_a_cache_gives_each_value_its_own_derivative(kind, sine, is_warm):
    cache = kind()

    def program(x):
        return sum(
            w * sine(cache, t)
            for w, t in zip([1, 4, 2, 3, 5], [x[0], 0.5, *x[1:], x[0]], strict=True)
        )

    if is_warm:
        program(TIED)
    for _ in range(2):
        np.testing.assert_allclose(xg.grad(program)(TIED), [6, 2, 3] * np.cos(TIED))
        np.testing.assert_allclose(xg.jacobian(program, mode="forward")(TIED)[1], 2 * np.cos(0.5))


@pytest.mark.parametrize(
    "table",
    [
        lambda x: {t: t**2 for t in x},
        lambda x: {x[0]: x[0] ** 2, x[1]: x[1] ** 2},
        lambda x: dict(zip(x, x**2, strict=True)),
    ],
)
def test_equal_keys_keep_their_own_entries(table):
    assert xg.grad(lambda x: table(x)[x[0]] + 3 * table(x)[x[1]])(TIED).tolist() == [1, 3, 0]


def test_a_cache_that_is_not_filled_again_raises():
    cache = {0.5: math.sin(0.5)}
    with pytest.raises(xg.GradientError, match="cache"):
        xg.grad(lambda x: cache.get(x[0]) or x[1])(TIED)


def test_cache_clear_is_honoured():
    scale = [1.0]
    scaled = functools.cache(lambda t: scale[0] * t)

    def program(t):
        first, scale[0] = scaled(t), 10.0
        scaled.cache_clear()
        return first + scaled(t)

    assert xg.grad(program)(0.5) == 11


def test_a_recursive_lru_cache_still_saves_work():
    calls = []

    @functools.cache
    def chebyshev(n, t):
        calls.append(n)
        return t**n if n < 2 else 2 * t * chebyshev(n - 1, t) - chebyshev(n - 2, t)

    assert xg.grad(lambda t: chebyshev(12, t))(1.0) == 144
    assert len(calls) == 13


@pytest.mark.parametrize(
    "is_same",
    [
        lambda x, last: np.all(x == last),
        lambda x, last: not (x != last).any(),
        lambda x, last: np.allclose(x, last),
        lambda x, last: list(x) == list(last),
        lambda x, last: np.abs(x - last).max() < 1e-12,
    ],
)
def test_the_last_result_is_not_taken_for_a_constant(is_same):
    last = {"x": -TIED}

    def program(x):
        if not is_same(x, last["x"]):
            last.update(x=x.copy(), y=x @ x)
        return last["y"]

    np.testing.assert_allclose(xg.grad(program)(TIED), 2 * TIED)
    with pytest.raises(xg.GradientError, match="cache"):
        xg.grad(program)(TIED)


def test_a_part_that_a_plain_call_has_cached_raises():
    class Model:
        last = None

        def __call__(self, x):
            if self.last is None or (x != self.last).any():
                self.last, self.square = x.copy(), x @ x
            return self.square + x[0]

    model = Model()
    model(TIED)
    with pytest.raises(xg.GradientError, match="cache"):
        xg.grad(model)(TIED)


def test_comparing_the_input_is_still_a_branch():
    log = {}

    def program(x):
        log["called"] = True
        return 2 * x if x == 0.5 else x

    assert xg.grad(program)(0.5) == 2
    assert xg.grad(lambda x: np.where(x == TIED, x, 0).sum())(TIED).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "through_text",
    [
        lambda t: float(str(t)),
        lambda t: float(f"{t:.12e}"),
        lambda t: float("%r" % float(t)),  # noqa: UP031
        lambda t: np.array("{} 1".format(t).split(), float)[0],  # noqa: UP032
        lambda t: eval(f"2 * {t}"),
        lambda t: json.loads(f'{{"t": [{t}]}}')["t"][0],
    ],
)
def test_a_number_that_passes_through_text_raises(through_text):
    with pytest.raises(xg.GradientError, match="text"):
        xg.grad(lambda x: through_text(x[0] / 7) * x[1])(TIED)


def test_a_number_that_passes_through_a_file_raises(tmp_path):
    def program(x):
        (path := tmp_path / "input").write_text(f"{x[0] / 7} 1")
        return np.loadtxt(path)[0] * x[1]

    with pytest.raises(xg.GradientError, match="text"):
        xg.grad(program)(TIED)


def test_text_and_other_parsed_numbers_are_harmless():
    def program(x):
        assert (repr(x), f"{x[0]}", str(x)) == (repr(TIED), "0.5", str(TIED))
        return float("1.25") * x[0]

    assert xg.grad(program)(TIED).tolist() == [1.25, 0, 0]


def test_an_lru_cache_tells_a_traced_argument_from_none():
    @functools.cache
    def either(a, b):
        return 2 * a if b is None else 5 * b

    assert xg.grad(lambda x: either(x, None) + either(None, x))(0.7) == 7


def test_a_call_that_fails_as_it_ends_frees_its_keys():
    kept, tables = np.zeros(1), []

    class Table(dict):
        pass

    @xg.lift
    def program(x):
        table = Table()
        table[float(x[0])] = kept[0] = x[0]
        tables.append(weakref.ref(table))

    with pytest.raises(xg.GradientError, match="outlives"):
        program(xg.tensor([0.7], requires_grad=True))
    gc.collect()
    assert tables[0]() is None


def test_a_log_line_does_not_stop_an_equal_constant_from_being_parsed(tmp_path):
    (path := tmp_path / "settings").write_text('{"start": 0.5}')

    def program(x):
        print(f"at {x[0]}", str(x))
        logging.getLogger("fit").debug("at %s", f"{x[0]:.8f}")
        return json.loads(path.read_text())["start"] * x[0]

    assert xg.grad(program)(TIED).tolist() == [0.5, 0, 0]
    assert xg.grad(lambda x: len(f"{x}") * float("0.5") * x)(0.5) == 1.5


def test_text_that_is_kept_or_printed_to_a_file_is_still_traced(tmp_path):
    def kept(x):
        text = f"{x}"
        print(text, f"{x}")
        return float(text) * x

    def printed(x):
        with (tmp_path / "input").open("w") as file:
            print(x, file=file)
        return np.loadtxt(tmp_path / "input") * x

    for program in kept, printed:
        with pytest.raises(xg.GradientError, match="text"):
            xg.grad(program)(0.5)


@pytest.mark.parametrize("as_key", [str, lambda t: f"{t:.12f}", lambda t: ("cube", repr(t))])
def test_a_cache_that_is_keyed_by_text_keeps_derivatives(as_key):
    cache = {}

    def cube(t):
        if (key := as_key(t)) not in cache:
            cache[key] = t**3
        return cache[key]

    def program(x):
        return cube(x[0]) + 2 * cube(x[1])

    program(np.ones(2))
    for _ in range(2):
        assert xg.grad(program)(np.ones(2)).tolist() == [3, 6]


def test_code_that_fills_its_own_arrays_is_not_taken_for_a_cache():
    lower = np.zeros(3)

    def program(x):
        weights = np.ones(3)
        weights[x == lower] = 2
        return weights @ x if np.allclose(x, lower) else x.sum()

    assert xg.grad(program)(np.zeros(3)).tolist() == [2, 2, 2]


@pytest.mark.parametrize("as_key", [float, str])
def test_grouping_by_equal_keys_is_not_taken_for_a_cache(as_key):
    def program(x):
        groups, totals = {}, collections.defaultdict(float)
        for t in x:
            groups.setdefault(as_key(t), []).append(t)
            totals[as_key(t)] += t
        return sum(map(np.prod, groups.values())) + sum(t * t for t in totals.values())

    assert xg.grad(program)(np.array([2.0, 2.0, 3.0])).tolist() == [10, 10, 7]


def test_a_table_with_text_keys_is_not_taken_for_a_cache():
    table = {"0.5": 2.5}
    assert xg.grad(lambda x: table.get(f"{x:.1f}") * x)(0.5) == 2.5
