"""An array that is given traced values holds its real numbers, and loses no derivative."""

import bisect
import collections.abc
import concurrent.futures
import contextvars
import ctypes
import dataclasses
import functools
import itertools
import math
import operator
import pickle
import struct
import sys
import types
import weakref

import numpy as np
import pandas as pd
import pytest

import xpgrad as xg

X = np.array([0.7, 1.3, 2.1])


def writes(x, array):
    array[0, 1] = x[0]
    yield
    array.T[::-2, 1] += x[1:]
    yield
    array[[1, 1], [0, 2]] = 5.0
    yield
    np.add.at(array, (0, [0, 0]), x[:2])
    yield
    array *= x
    yield
    array.reshape(-1, order="A")[3:] = x
    yield


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "transform",
    [xg.grad, xg.hessian, lambda f: lambda x: xg.vmap(f)(np.stack([-x, x]))],
)
def test_a_mapped_file_holds_the_plain_values_after_every_write(tmp_path, transform, order):
    def contents(run):
        mapped, seen = np.memmap(path := tmp_path / "numbers", float, "w+", 0, (2, 3), order), []
        mapped[:] = 1
        run(lambda x: (seen.extend(path.read_bytes() for _ in writes(x, mapped)), x[0])[1])(X)
        return seen

    assert contents(transform) == contents(lambda f: f)


def test_an_interrupt_at_any_moment_leaves_arrays_whole_and_usable():
    state = np.arange(4.0)

    def program(x):
        state[0] = x
        return np.sum(state * state)

    def interrupt(frame, event, _):
        if "dropin" in frame.f_code.co_filename and not next(countdown):
            raise KeyboardInterrupt

    gradient = xg.grad(program)
    gradient(1.0)
    for moment in itertools.count():
        countdown = itertools.count(moment, -1)
        sys.settrace(interrupt)
        try:
            gradient(5.0)
        except KeyboardInterrupt:
            pass
        else:
            break
        finally:
            sys.settrace(None)
        assert state[0] in (1, 5)
        assert state[1:].tolist() == [1, 2, 3]
        state[1] = 10
        assert xg.value_and_grad(program)(1.0) == (114, 2)
        state[1] = 1
    assert moment > 20


@dataclasses.dataclass
class Holder:
    array: np.ndarray

    def __enter__(self):
        return self.array[1]

    def __exit__(self, *error):
        pass

    def __iter__(self):
        return iter(self.array)

    def first(self, scale=1):
        return scale * self.array[0]


class Indexed:
    def __init__(self, array):
        self.array = array

    def __len__(self):
        return len(self.array)

    def __getitem__(self, i):
        return self.array[i]

    def __float__(self):
        return float(self.array[0])

    @property
    def head(self):
        return self.array[0]


class Doubled(Indexed):
    @property
    def head(self):
        return 2 * super().head

    def __invert__(self):
        return 1 / self[1]


class Listed(Indexed, collections.abc.Sequence):
    pass


class Named(Indexed, collections.abc.Mapping):
    def __iter__(self):
        return iter(range(len(self)))


class Row(list):
    def __iter__(self):
        return reversed(self)


class Vector(tuple):
    def __new__(cls, items):
        return super().__new__(cls, items)


class Queue(collections.deque):
    def __init__(self, items):
        super().__init__(items)


def extended(array):
    row = Row()
    row.extend(array)
    return row[0]


def entered(array):
    with Holder(array) as value:
        return value


def in_a_thread(array):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return sum(pool.map(operator.itemgetter(1), [array])) + pool.submit(np.sum, array).result()


@pytest.mark.parametrize(
    "read",
    [
        lambda a: a[bisect.bisect(a, 1.0)],
        lambda a: max(a) + max(Holder(a)),
        lambda a: next(itertools.permutations(a))[1],
        lambda a: sum(itertools.chain.from_iterable([a, a])),
        lambda a: operator.methodcaller("sum")(a),
        lambda a: dataclasses.asdict(Holder(a))["array"][0],
        lambda a: functools.cache(lambda: a[0])(),
        lambda a: dict(enumerate(a))[1] + dict([a[:2]]).popitem()[1],
        lambda a: operator.methodcaller("dot", a)(X),
        lambda a: operator.methodcaller("first", scale=2)(Holder(a)),
        lambda a: max({*a}) + min(set().union(a)),
        lambda a: max(dict.fromkeys(a)) + min(collections.Counter(a)),
        lambda a: collections.namedtuple("Point", "x y z")._make(a).y + collections.UserList(a)[0],
        lambda a: Row(a)[0] + Vector(a)[1] + Queue(a)[2],
        lambda a: next(enumerate(iterable=a))[1] + collections.deque(iterable=a)[1],
        lambda a: next(itertools.starmap(operator.mul, [a[:2]])),
        lambda a: sum(Indexed(a)) + max(Listed(a)) + next(reversed(Listed(a))),
        lambda a: Named(a).get(0) + sum(Named(a).values()) + dict(Named(a))[1],
        lambda a: {**Named(a)}[1] + Doubled(a).head,
        lambda a: ~Doubled(a),
        extended,
        entered,
        in_a_thread,
    ],
)
def test_python_s_own_compiled_code_keeps_the_derivative(read):
    def program(x):
        array = np.zeros(3)
        array[:] = x * x
        return read(array)

    slopes = [(program(X + e) - program(X - e)) / 2e-6 for e in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(xg.grad(program)(X), slopes, atol=1e-6)


@pytest.mark.parametrize(
    ("wrap", "read"),
    [
        (memoryview, lambda m: m[0]),
        (memoryview, sum),
        (memoryview, lambda m: m.tolist()[0]),
        (memoryview, lambda m: struct.unpack("3d", m)[0]),
        (memoryview, lambda m: max(m)),
        (np.ctypeslib.as_ctypes, lambda c: c[0]),
        (lambda a: a.ctypes.data_as(ctypes.POINTER(ctypes.c_double)), lambda p: p[0]),
        (lambda a: a.ctypes.data_as(ctypes.POINTER(ctypes.c_double)), lambda p: p.contents.value),
        (lambda a: pd.Series(a, copy=False), lambda s: s.sum()),
        (lambda a: pd.Series(a, copy=False), lambda s: (2 * s).iloc[0]),
        (lambda a: pd.Series(a, copy=False), np.sum),
        (lambda a: types.SimpleNamespace(a=a), lambda n: pickle.loads(pickle.dumps(n)).a[0]),
    ],
)
def test_other_ways_to_the_memory_raise(wrap, read):
    def program(x):
        array = np.zeros(3)
        wrapper = wrap(array)
        array[:] = x
        return read(wrapper) * x[1]

    with pytest.raises(xg.GradientError, match="can read a plain array"):
        xg.grad(program)(X)


def test_a_caller_that_is_not_lifted_may_not_reach_the_array():
    work = np.ones(3)
    fill = xg.lift(lambda x: np.copyto(work, x) or work.sum())
    assert xg.grad(lambda x: 2 * fill(x), lift=False)(X).tolist() == [2, 2, 2]
    with pytest.raises(xg.GradientError, match="caller can read"):
        xg.grad(lambda x: fill(x) * work[0], lift=False)(X)


def test_a_write_by_address_is_noticed():
    work = np.ones(3)
    address = work.ctypes.data

    def program(x):
        work[:] = x
        ctypes.memset(address, 0, 8)
        return work.sum()

    with pytest.raises(xg.GradientError, match="also written to"):
        xg.grad(program)(X)


def test_a_second_array_of_the_same_memory_raises(tmp_path):
    memory = bytearray(24)
    np.zeros(3).tofile(path := tmp_path / "numbers")
    for make in (lambda: np.frombuffer(memory), lambda: np.memmap(path, float)):

        def program(x, make=make):
            make()[:] = x
            return make()[0] * x[1]

        with pytest.raises(xg.GradientError, match="two separate arrays"):
            xg.grad(program)(X)


def test_a_derivative_that_is_lost_in_a_thread_fails_the_transform():
    def program(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            term = pool.submit(lambda: ctypes.c_double(x[0]).value)
        return x[1] if term.exception() else x[1] + term.result()

    with pytest.raises(xg.GradientError, match="c_double"):
        xg.grad(program)(X)


def test_a_custom_rule_may_not_read_the_array_through_its_closure():
    work = np.ones(3)
    scaled = xg.custom_vjp(lambda t: t * work[0])
    scaled.defvjp(lambda t: (scaled(t), None), lambda _, g: (g * work[0],))
    with pytest.raises(xg.GradientError, match="can read a plain array"):
        xg.grad(lambda x: np.copyto(work, x) or scaled(x[1]))(X)


def test_containers_that_hold_each_other_are_visited_once():
    def program(x):
        array, root = np.zeros(1), {}
        array[0] = x
        root["children"] = [{"parent": root}, {"parent": root}]
        return xg.lift(lambda: (array, root))()[0][0]

    assert xg.grad(program)(0.7) == 1


@pytest.mark.parametrize("convert", [np.sum, np.float64, math.sin, complex, reversed])
def test_compiled_code_may_not_reach_the_array_through_a_special_method(convert):
    def program(x):
        array = np.zeros(3)
        array[:] = x
        return convert(Indexed(array))

    with pytest.raises(xg.GradientError, match="special method of Indexed"):
        xg.grad(program)(X)


class Doubler:
    """Reads `array` wherever C code calls it back."""

    def __init__(self):
        self.array = np.zeros(1)

    def twice(self, *_):
        return 2 * self.array[0]

    __getitem__, value = twice, property(twice)

    def read(self, *_):
        return self.array[0]

    def stream(self):
        while True:
            yield self.twice() + 0 * self.array[0]


class Intercepting(Doubler):
    def __getattribute__(self, name):
        return 2 * self.array[0] if name == "value" else object.__getattribute__(self, name)


@pytest.mark.parametrize(
    "read",
    [
        lambda d: collections.defaultdict(d.twice)["key"],
        lambda d: collections.ChainMap({}, collections.defaultdict(d.twice))["key"],
        lambda d: collections.ChainMap(d)["key"],
        lambda d: types.MappingProxyType(d)["key"],
        lambda d: next(itertools.groupby([0], d.twice))[0],
        lambda d: contextvars.copy_context().run(d.twice),
        lambda d: weakref.proxy(d).value,
        lambda d: d.value,
    ],
)
@pytest.mark.parametrize("kind", [Doubler, Intercepting])
def test_python_that_c_code_calls_back_sees_the_derivative(read, kind):
    def program(x):
        doubler = kind()
        doubler.array[0] = x
        return read(doubler) + x

    assert xg.grad(program)(0.7) == 3


@pytest.mark.parametrize(
    "make", [Doubler.stream, lambda d: map(d.read, range(9)), lambda d: iter(d.read, None)]
)
def test_an_iterator_from_outside_may_not_read_the_array(make):
    def in_a_loop(x):
        for step, value in enumerate(items):
            doubler.array[0] = x
            if step:
                return value + x

    def by_next(x):
        doubler.array[0] = x
        return next(items) + x

    for program in in_a_loop, by_next:
        items = make(doubler := Doubler())
        with pytest.raises(xg.GradientError, match="iterator from outside"):
            xg.grad(program)(0.7)


def test_other_iterators_from_outside_work_beside_the_array():
    def source():
        return 10 * (yield 2.0)

    def relay():
        yield (yield from outside)

    def program(x):
        total[0] = x
        for weight in weights:
            total[0] *= weight
        return total[0] * next(inner := relay()) * inner.send(0.5)

    total, outside, weights = np.zeros(1), source(), (float(w) for w in (2, 3))
    assert xg.grad(program)(0.7) == 60
