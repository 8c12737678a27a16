"""Special methods that Python calls from C, and proxies, beside an array with traced values."""

import bisect
import contextlib
import functools
import heapq
import inspect
import io
import itertools
import json
import math
import operator
import pprint
import threading
import weakref

import cloudpickle
import numpy as np
import pytest

import xpgrad as xg


def recorder(name, result):
    """A class whose special method stores twice the first element of its array."""

    def method(self, *_, **__):
        self.stored = 2 * self.array[0]
        return result

    return type("Recorder", (), {name: method})


def remove_item(x):
    del x[0]


USES = [
    ("__len__", 1, len), ("__len__", 1, lambda k: not k), ("__len__", 1, lambda k: any([k])),
    ("__bool__", True, lambda k: k and 1), ("__repr__", "", repr), ("__repr__", "", pprint.pformat),
    ("__repr__", "", lambda k: f"{[k]}"), ("__str__", "", lambda k: print(k, file=io.StringIO())),
    ("__format__", "", lambda k: f"{k:3}"), ("__hash__", 1, hash), ("__hash__", 1, lambda k: {k}),
    ("__eq__", False, lambda k: 1 in [k]), ("__eq__", False, lambda k: k != 1),
    ("__lt__", False, lambda k: sorted([k, k])), ("__lt__", False, lambda k: bisect.bisect([k], k)),
    ("__lt__", False, lambda k: heapq.heapify([k, k])),
    ("__index__", 0, range), ("__int__", 0, int), ("__floor__", 0, math.floor),
    ("__delitem__", None, remove_item), ("__array__", np.ones(1), np.sin),
]  # fmt: skip
THROUGH_PROXIES = [
    ("__len__", 1, len), ("__add__", 1, lambda k: k + 1), ("__radd__", 1, lambda k: 1 + k),
    ("__neg__", 1, operator.neg), ("__call__", 1, lambda k: k()), ("__int__", 1, int),
    ("__getitem__", 1, lambda k: k[0]), ("__contains__", True, lambda k: 1 in k),
    ("__iter__", iter(()), list), ("__array__", np.ones(1), np.asarray),
]  # fmt: skip


@pytest.mark.parametrize(
    ("wrap", "name", "result", "use"),
    [(lambda x: x, *case) for case in USES] + [(weakref.proxy, *case) for case in THROUGH_PROXIES],
)
def test_what_a_special_method_stores_keeps_its_derivative(wrap, name, result, use):
    kind = recorder(name, result)
    code = vars(kind)[name].__code__

    def program(x):
        owner = kind()
        owner.array = np.zeros(1)
        owner.array[0] = x
        use(wrap(owner))
        return owner.stored + x

    assert xg.grad(program)(0.7) == 3
    assert vars(kind)[name].__code__ is code


@pytest.mark.parametrize(("name", "result", "use"), [USES[k] for k in (0, 1, 4, 9, 13)])
def test_an_object_from_outside_needs_no_earlier_use(name, result, use):
    owner = recorder(name, result)()
    owner.array = array = np.zeros(1)

    def program(x):
        array[0] = x
        use(owner)
        return owner.stored + x

    assert xg.grad(program)(0.7) == 3


class Candidate:
    def __init__(self, genes):
        self.genes = np.zeros(2)
        self.genes[:] = genes

    @functools.cached_property
    def cost(self):
        return np.sum(self.genes**2)

    def __lt__(self, other):
        return self.cost < other.cost


def test_sorting_fills_a_cache_with_derivatives():
    def program(x):
        return sorted(Candidate(k * x) for k in (3, 1, 2))[1].cost

    x, code = np.array([0.5, -1.0]), Candidate.__lt__.__code__
    np.testing.assert_allclose(xg.grad(program)(x), 8 * x)
    np.testing.assert_allclose(xg.hessian(program)(x), 8 * np.eye(2))
    with pytest.raises(KeyError):
        xg.grad(lambda x: program(x) + {}[0])(x)
    assert Candidate.__lt__.__code__ is code


class Doubled:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return 2 * self.array

    def mean(self, **_):
        return 7 * self.array[0]


def assigned(value):
    array = np.zeros(2)
    array[:] = value
    return array


@pytest.mark.parametrize(
    "read",
    [
        lambda a: np.ones(2) + Doubled(a),
        lambda a: a * Doubled(a),
        lambda a: assigned(Doubled(a)),
        lambda a: np.mean(Doubled(a)),
        lambda a: np.ones(2).dot(Doubled(a)),
        lambda a: np.digitize(0.1, bins=Doubled(a)) + a * np.size([[Doubled(a)]]),
        lambda a: np.testing.assert_allclose([Doubled(a)], [2 * a]) or a,
        lambda a: len(np.format_float_positional(a[0], 1)) * a,
        lambda a: weakref.proxy(a)[0],
        lambda a: 2 * weakref.proxy(a),
        lambda a: np.sin(weakref.proxy(a)),
        lambda a: max(weakref.proxy(a)),
    ],
)
def test_an_array_behind_another_object(read):
    def program(x):
        return np.sum(read(assigned(x)))

    value, slope = xg.value_and_grad(program)(0.72)
    np.testing.assert_allclose(value, program(0.72))
    np.testing.assert_allclose(slope, (program(0.72 + 1e-6) - program(0.72 - 1e-6)) / 2e-6)


class Vector(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values):
        self.array = assigned(values)

    def __array_ufunc__(self, ufunc, method, *inputs):
        return Vector(ufunc(*(x.array if type(x) is Vector else x for x in inputs)))


class Point:
    def __init__(self, values):
        self.array = assigned(values)

    def __add__(self, other):
        return Point(self.array + other.array)

    def __sub__(self, other):
        return Point(self.array - other.array * (type(other) is Point))

    def sqrt(self):
        return Point(self.array**0.5)

    def __eq__(self, other):
        return np.array_equal(self.array, other.array)

    def __hash__(self):
        return hash(tuple(self.array))

    def __repr__(self):
        return json.dumps(self.array.tolist())


def through_proxies(x):
    a, b = Point(x * x), Point(x)
    total = weakref.proxy(a)
    total += b
    return weakref.proxy(total) - weakref.proxy(b)


def in_an_object_array(x):
    objects = np.empty(1, object)
    objects[0] = Doubled(assigned(x))
    return objects[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.sum([Point(x), Point(x * x)]),
        lambda x: np.sqrt([Point(x)])[0],
        lambda x: [*itertools.accumulate([Point(x), Point(x * x)])][-1],
        lambda x: np.exp(Vector(x)) * 2,
        lambda x: weakref.proxy(Point)(x),
        lambda x: {(key := Point(x)): Point(x * x)}[key],
        lambda x: Point(x * len(repr(Point(x)).split())),
        through_proxies,
        in_an_object_array,
    ],
)
def test_objects_that_compiled_code_computes_with(make):
    def program(x):
        return make(x).array.sum()

    value, slope = xg.value_and_grad(program)(0.72)
    np.testing.assert_allclose(value, program(0.72))
    np.testing.assert_allclose(slope, (program(0.72 + 1e-6) - program(0.72 - 1e-6)) / 2e-6)


def test_a_conversion_that_would_lose_the_derivative_raises():
    class Wrapping(Doubled):
        def __array_wrap__(self, array, *_):
            return Wrapping(array)

    with pytest.raises(xg.GradientError, match=r"Doubled\.__array__"):
        xg.grad(lambda x: (np.ones(2) + Wrapping(assigned(x))).array.sum())(0.7)


def test_another_thread_and_a_pickled_copy_run_the_original():
    class Sized:
        def __init__(self):
            self.array = np.zeros(2)

        def __len__(self):
            return len(self.array.tobytes())

    def watch():
        ready.wait()
        seen.extend([len(owner), cloudpickle.dumps(Sized.__len__)])
        done.set()

    def program(x):
        owner.array[0] = x
        ready.set()
        done.wait(30)
        return owner.array.sum()

    owner, ready, done, seen = Sized(), threading.Event(), threading.Event(), []
    threading.Thread(target=watch, daemon=True).start()
    assert xg.grad(program)(0.7) == 1
    assert seen[0] == cloudpickle.loads(seen[1])(owner) == 16


def test_a_cache_whose_keys_expect_their_own_class():
    class Key:
        def __init__(self, value):
            self.value = value

        def __hash__(self):
            return hash(self.value)

        def __eq__(self, other):
            return self.value == other.value

    def program(x):
        if (key := Key(x)) not in cache:
            cache[key] = x**2
        return cache[key]

    cache = {}
    assert [xg.grad(program)(3.0) for _ in range(2)] == [6, 6]


def test_a_step_with_such_methods_still_compiles():
    def program(x):
        return np.sum([Point(x), Point(x * x)]).array.sum()

    compiled = xg.compile(xg.grad(program))
    for x in np.linspace(1, 2, 10).reshape(5, 2):
        np.testing.assert_allclose(compiled(x), 1 + 2 * x)
    assert compiled.explain().variants == 1


def test_a_method_keeps_its_signature():
    class Model:
        def hypot(self, t, /, scale=2, *more, shift=1, **options):
            return self.array[0] * t * scale + shift + sum([*more, *options.values(), offset])

    def program(x):
        model = Model()
        model.array = assigned(x)
        assert str(inspect.signature(Model.hypot)) == expected
        return np.hypot([model], 3)[0] + model.hypot(1, 3, 1, shift=2, extra=3)

    expected, offset = str(inspect.signature(Model.hypot)), 5
    assert xg.value_and_grad(program)(2.0) == (program(2.0), 9)


class Packed:
    """Compares through compiled code, directly or by way of a cached property."""

    def __init__(self, values, is_cached):
        self.array, self.is_cached = assigned(values), is_cached

    @functools.cached_property
    def cost(self):
        return np.frombuffer(self.array.tobytes())[0]

    def __lt__(self, other):
        if self.is_cached:
            return self.cost < other.cost
        return self.array.tobytes() < other.array.tobytes()


def test_a_comparison_may_use_compiled_code_unless_it_stores_the_result():
    def program(x, is_cached):
        return sum(k.array[0] for k in sorted([Packed(x, is_cached), Packed(3 * x, is_cached)]))

    assert xg.grad(program)(0.7, False) == 4
    with pytest.raises(xg.GradientError, match="tobytes"):
        xg.grad(program)(0.7, True)


def test_methods_run_as_often_as_in_the_plain_function():
    class Noise:
        def __array__(self, dtype=None, copy=None):
            calls.append("array")
            return np.ones(2)

    class Chain:
        def __init__(self, inner):
            self.inner = inner

        def __hash__(self):
            calls.append("hash")
            return hash((self.inner,))

    def program(x):
        array = assigned(x)
        np.zeros(2)[:] = Noise()
        with contextlib.suppress(TypeError):
            hash(Chain(Chain(Chain([]))))
        return np.sum(array * Noise())

    calls = []
    assert xg.grad(program)(0.7) == 2
    assert calls == ["array", "hash", "hash", "hash", "array"]


def test_printing_an_object_does_not_mark_its_numbers_as_text(capsys):
    class State(Doubled):
        def __repr__(self):
            return f"State({self.array[0]})"

    def program(x):
        print(state := State(assigned(x)))
        return state.array[0] * float("".join(["0.", "5"]))

    assert xg.grad(program)(0.5) == 0.5
    assert capsys.readouterr().out == "State(0.5)\n"
