"""Plain NumPy programs that need `xg.lift`. Each maps three floats to one, smoothly at START."""

import cmath
import collections
import contextlib
import copy
import dataclasses
import fractions
import functools
import itertools
import math
import numbers
import operator
import statistics
from math import exp
from typing import NamedTuple

import numpy as np
from numpy import array, zeros

START = np.array([0.7, -0.4, 1.3])
TABLE = np.arange(12.0).reshape(4, 3) / 7
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


# Plain arrays that are written to


@program
def buffer_by_elements(x):
    buffer = zeros(5, dtype=float)
    for i in range(1, 5):
        buffer[i] = math.sin(buffer[i - 1]) + x[i % 3]
    return buffer @ buffer


@program
def in_place_operators_keep_aliases(x):
    total = np.ones(3)
    alias, holder = total, {"total": total}
    total += x
    total *= x
    alias /= 2 + x
    assert total is alias
    return holder["total"].sum()


@program
def views_taken_before_the_write(x):
    grid = np.arange(24.0).reshape(4, 6)
    row, column, corner, flipped = grid[1], grid[:, 2], grid[2:, 3::2], grid.T[::-1]
    row[:3] = x
    column *= x[0]
    corner += x[1:]
    flipped[0, 1] = x[2] ** 2
    return np.sum(np.sin(grid)) + row @ row + column.sum() + flipped[1:3].prod() / 1e6


@program
def fortran_order(x):
    grid = np.ones((2, 3), order="F")
    line = grid.reshape(-1, order="F")
    grid[1] = x
    line[0] = x[1] ** 2
    return line @ np.arange(6) + (grid**2).sum()


@program
def windows_and_diagonals_of_a_buffer(x):
    buffer = np.ones(9)
    windows = np.lib.stride_tricks.sliding_window_view(buffer, 4)
    diagonal, wide = buffer.reshape(3, 3).diagonal(), np.broadcast_to(buffer, (2, 9))
    buffer[2:5] = x
    return np.sum(windows.prod(axis=1)) + diagonal @ x + np.sum(wide**2)


@program
def writes_while_iterating(x):
    line, grid = np.ones(3), np.ones((3, 2))
    for i, value in enumerate(line):
        line[i] = value * x[i]
        line[-1] += x[0]
    for row, value in zip(grid, x, strict=True):
        row[0] = value**2
    return sum(v * v for v in line) + max(line) + grid.sum() + sum(reversed(line))


@program
def functions_that_write(x):
    a, b, c, d = np.zeros(3), np.zeros(4), np.eye(3), np.zeros((2, 3))
    assert np.multiply(x, x, out=a) is a
    np.add.at(b, [0, 0, 2], x)
    np.fill_diagonal(c, x)
    np.copyto(d[0], x)
    np.exp(x, d[1])
    e, f = np.empty(2), np.zeros((2, 2))
    e.fill(x[0])
    f.flat[1] = x[1]
    return a.sum() + b @ b + np.sum(c @ c) + d.prod() + e @ e + f.sum()


@program
def masks_and_index_arrays(x):
    out = np.full(3, 2.0)
    positive = x > 0
    out[positive] = np.log(x[positive])
    out[np.argsort(x)[:1]] += x[0]
    return out @ TABLE[np.argmax(x)] + TABLE[:3][positive].sum() * x[0]


@program
def integer_arrays_truncate(x):
    cells = np.zeros(3, dtype=int)
    cells[:] = 2 * abs(x)
    return TABLE[cells] @ x @ x + int(x[2]) * x[0]


@program
def complex_buffer(x):
    z = np.zeros(3, complex)
    z.real = x
    z[1] = complex(x[0], x[2]) * cmath.exp(1j * x[1])
    return abs(z.sum()) + cmath.phase(z[1]) + cmath.sqrt(x[1]).imag


@program
def buffer_reset_to_constants(x):
    work, total = np.zeros(3), 0.0
    for scale in (1, 2):
        work[:] = 1.0
        total += float(work.sum())
        work *= scale * x
        total += np.dot(work, work)
    return total


@program
def swapping_buffers(x):
    old, new = np.linspace(0, 1, 6), np.zeros(6)
    for _ in range(4):
        new[1:-1] = old[1:-1] + 0.1 * x[0] * np.diff(old, 2) + x[1] * old[1:-1] ** 2
        new[0], new[-1] = x[2], new[-2]
        old, new = new, old
    return old.var()


@program
def truth_of_a_buffer(x):
    flag = np.ones(1)
    flag[0] = 0 * x[0]
    return x[1] if flag else x[2]


@program
def object_arrays(x):
    cells = np.empty(3, dtype=object)
    for i in range(3):
        cells[i] = x[i] ** 2
    return np.asarray(cells, dtype=float) @ x + cells.astype(float).sum()


# Conversions


@program
def conversions(x):
    y = np.asarray(x, dtype=float)
    rotation = array([[math.cos(y[0]), -math.sin(y[0])], [np.sin(y[0]), 1]])
    z = np.fromiter((v * v for v in y), float)
    return np.sum(rotation @ y[1:]) + np.float64(y[2]) * z.sum() + np.full(2, y[1]).prod()


@program
def asarray_aliases_and_array_copies(x):
    y = x * 1
    same, other = np.asarray(y), np.array(y)
    same[0] = y[1] * y[2]
    other[1] = 5
    return y @ other


@program
def lists_as_arrays(x):
    parts = [x[0] * x[1], x[2], 1.0]
    return np.sum(parts) + np.max(parts) + TABLE[1] @ parts + np.mean(TABLE[0] - parts)


@program
def methods_of_plain_arrays(x):
    return TABLE.dot(x).sum() + TABLE[1].clip(x[1], x[0]).sum() + np.ndarray.sum(x * x)


@program
def python_numbers(x):
    a, b, c = map(float, x)
    items = x.tolist()
    quotient, rest = divmod(c, 0.5)
    counted = (a > 0) + (c > 0)
    return a * b * counted + items[2] ** 2 + x[0].item() * round(c) + quotient * rest + pow(c, a)


@program
def math_module(x):
    a, b, c = x
    return (
        exp(a) * math.log(c, 3)
        + math.hypot(a, b, c)
        + math.atan2(a, b)
        + math.erf(b) * math.lgamma(c) * math.gamma(a)
        + math.fsum(v * v for v in x)
        + math.prod(x)
        + math.dist(x, [1, 2, 3])
        + math.floor(c) * math.copysign(a, b) * math.isfinite(a)
        + math.modf(c)[0] * math.frexp(c)[0]
        + math.remainder(c, a)
    )


@program
def python_errors_take_their_branch(x):
    try:
        first = math.sqrt(x[1])
    except ValueError:
        first = x[1] ** 2
    try:
        second = 1 / (float(x[0]) - float(x[0]))
    except ZeroDivisionError:
        second = x[0]
    return first * second + abs(float(x[1]) ** 0.5)


@program
def index_tricks_and_polynomials(x):
    line = np.r_[0, x, x[0] * x[1]]
    series = np.polynomial.Chebyshev(x)(0.3) + np.polynomial.legendre.legval(x[0], x)
    return line @ line + np.c_[x, x**2].prod() + series + np.poly1d(x)(0.5)


@program
def callbacks(x):
    ramp = np.vectorize(lambda t, k: math.exp(k * t) if t > 0.5 else 1.0 * k)
    rows = np.apply_along_axis(lambda row: float(row @ x) ** 2, 1, TABLE)
    grid = np.fromfunction(lambda i, j: i * x[0] + j * x[1] ** 2, (2, 2))
    pieces = np.piecewise(TABLE[1], [TABLE[1] < 0.5], [lambda t: t * x[2], lambda t: t * x[0]])
    return ramp(TABLE[1], x[1]).sum() + ramp(x, 2).sum() + rows.sum() + grid.sum() + pieces.sum()


@program
def seeded_noise(x):
    rng = np.random.default_rng(0)
    draws = rng.normal(x[0], x[2], size=4) * rng.uniform(x[1], 2, 4) + rng.exponential(x[2])
    legacy = np.random.RandomState(1).lognormal(x[:2], x[2])
    shuffled = x * 1
    rng.shuffle(shuffled)
    return draws @ draws + legacy.sum() + shuffled @ rng.permutation(x) + rng.choice(x) ** 2


@program
def statistics_module(x):
    return statistics.fmean(x) * statistics.stdev(x.tolist()) + statistics.mean(v * v for v in x)


# Types


@functools.singledispatch
def weight(value):
    return 1


weight.register(float, lambda value: 2)
weight.register(np.ndarray, lambda value: 3)


@program
def type_tests(x):
    number = float(x[0])
    answers = [
        isinstance(x, np.ndarray),
        type(x) is np.ndarray,
        isinstance(x[0], float | int),
        isinstance(x[0], (numbers.Real, str)),
        isinstance(x[0], np.floating),
        isinstance(number, np.floating),
        isinstance(x[0], np.ndarray),
        isinstance(x[0], collections.abc.Iterable),
        type(number) is float,
        np.isscalar(x[0]),
        np.isscalar(x),
        np.iterable(x[0]),
        hasattr(x[0], "__len__"),
        hasattr(number, "shape"),
        getattr(x, "detach", None) is None,
        weight(x) == 3,
        weight(x[0]) == 2,
    ]
    match x[1]:
        case float(value):
            matched = value
        case _:
            matched = 0
    return sum(2**i * bool(answer) for i, answer in enumerate(answers)) * x[0] * matched / 1e4


# Python's ways of calling


@dataclasses.dataclass(frozen=True)
class Vector:
    u: float
    v: float

    def __post_init__(self):
        object.__setattr__(self, "v", float(self.v))

    def __add__(self, other):
        return Vector(float(self.u + other.u), self.v + other.v)

    def __radd__(self, other):
        return self

    def __rmul__(self, scale):
        return Vector(float(scale) * self.u, scale * self.v)

    def __abs__(self):
        return math.hypot(self.u, self.v)

    def __getitem__(self, i):
        return float((self.u, self.v)[i])

    def __iter__(self):
        yield from (math.sin(self.u), math.sin(self.v))

    def __call__(self, t):
        return math.exp(t * self.u)

    @property
    def angle(self):
        return math.atan2(self.v, self.u)

    @functools.cached_property
    def area(self):
        return float(self.u * self.v)

    @classmethod
    def polar(cls, r, angle):
        return cls(r * math.cos(angle), r * math.sin(angle))


@program
def classes(x):
    p = sum([Vector(x[0], x[1]), x[2] * Vector.polar(x[2], x[0])])
    u, v = p
    return abs(p) + p[0] * p.angle + p.area + p(0.1) + u * v


class Body:
    def __init__(self, mass):
        self.state = np.zeros(2)
        self.mass = mass

    @property
    def mass(self):
        return self._mass

    @mass.setter
    def mass(self, value):
        self._mass = float(value)

    def push(self, force):
        self.state += np.array([force, 1]) / self.mass


class Damped(Body):
    def push(self, force):
        super().push(math.tanh(force))
        self.state[0] *= 0.9


@program
def inheritance_and_copies(x):
    body = Damped(x[2])
    body.push(x[0])
    twin = copy.deepcopy(body)
    twin.push(x[1])
    return body.state @ copy.copy(twin.state)


class Pair(NamedTuple):
    first: float
    second: float


class Steps:
    def __init__(self, value):
        self.value, self.left = value, 3

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.value, self.left = math.cos(self.value), self.left - 1
        return self.value


@functools.lru_cache
def remembered(value, power=2):
    return math.pow(value, power)


def scaled(scale, value):
    return scale * float(value)


def halving(value):
    while True:
        value = math.sqrt(value)
        yield value


@contextlib.contextmanager
def squared(value):
    yield float(value) ** 2


def make_adder():
    return scaled


@program
def higher_order_functions(x):
    pair = Pair(*x[:2])
    with squared(x[1]) as square:
        total = square + functools.reduce(scaled, x) + functools.partial(scaled, x[0])(x[1])
    total += sum(itertools.islice(halving(x[2]), 3)) + sum(Steps(x[0])) + next(Steps(x[1]))
    total += sorted(x, key=float)[0] * max(x, key=math.cos) + operator.mul(*pair)
    total += sum(itertools.accumulate(x, scaled)) + sum(itertools.starmap(scaled, [pair]))
    return total + remembered(x[2], power=3) + make_adder()(**{"scale": x[0], "value": x[2]})


@program
def nested_scopes(x):
    def tagged(function):
        function.scale = 2
        return function

    @tagged
    class Local:
        @staticmethod
        def of(value):
            return math.exp(value)

    @tagged
    @tagged
    def inner():
        return [x for x in x.tolist()]  # noqa: C416

    return Local.scale * Local.of(x[0]) + inner.scale * math.prod(inner())


@program
def text_as_code(x):
    scope = {"math": math}
    exec("def cube(v):\n    return math.pow(v, 3)", scope)
    return scope["cube"](x[0]) + eval("np.array([x[1], 2.0]).prod() * float(x[2])")


def descend(value, depth):
    return float(value) if not depth else descend(value, depth - 1)


@program
def deep_recursion(x):
    return descend(x[0], 700) * x[1]


# Objects that stand for arrays, and other ways to their elements


class Doubled:
    def __get__(self, owner, kind):
        return 2 * np.array(owner.kept)

    def __set__(self, owner, value):
        owner.kept = [float(item) for item in value]


class Wrapped:
    doubled = Doubled()

    def __init__(self, items):
        self.doubled = self.items = items

    def __array__(self, dtype=None, copy=None):
        return np.array(self.items, dtype)

    def __getattr__(self, name):
        if name != "growth":
            raise AttributeError(name)
        return exp(self.first)

    @property
    def first(self):
        return float(self.items[0])


@dataclasses.dataclass
class Checked:
    rate: float

    def __post_init__(self):
        self.rate = float(self.rate)


@program
def array_likes_and_descriptors(x):
    buffer = np.ones(3)
    buffer[1] = x[1]
    wrapped = Wrapped([x[0], x[2]])
    total = np.nansum(Wrapped(buffer)) + np.sum(np.array([wrapped, wrapped]) ** 2)
    total += wrapped.doubled[1] * wrapped.growth + hasattr(wrapped, "other")
    return total + dataclasses.replace(Checked(1), rate=operator.itemgetter(1)(buffer)).rate


@program
def nditer(x):
    out, running = np.zeros((3, 4)), 0.0
    with np.nditer([TABLE.T, out], op_flags=[["readonly"], ["writeonly"]]) as pairs:
        for a, b in pairs:
            running = math.sin(running + a * x[0])
            b[...] = running
    walk = np.nditer(out[::-1].T, flags=["multi_index"])
    while not walk.finished:
        running = running / 2 + walk[0] * x[walk.multi_index[1]]
        walk.iternext()
    return running + sum(float(item) ** 2 for item in np.nditer(x))


@program
def arrays_of_objects(x):
    rows = np.array([x[:2], x], dtype=object)
    return np.array([x[0], 2.0], dtype=object).prod() + rows[1] @ rows[1] + len(rows[0])


@program
def fractions_and_machine_limits(x):
    harmonic = statistics.harmonic_mean([x[0], x[2]])
    return fractions.Fraction(1, 3) * x[1] + np.finfo(x[0]).bits + harmonic


@program
def where_gives_an_array(x):
    chosen = alias = np.where(x[0] > 0, x[1], x[2])
    chosen += x[0]
    return alias * x[2]


@program
def correlated_draws(x):
    cov = [[2.0, x[1]], [x[1], x[2]]]
    new, old = np.random.default_rng(0), np.random.RandomState(0)
    draws = [new.multivariate_normal([0, 0], cov, 2, method=m) for m in ("svd", "eigh")]
    draws.append(old.multivariate_normal([0, 0], cov, 2))
    lengths = np.sum(np.square(draws), -1)  # which LAPACK's choice of signs does not change
    shifted = [new.multivariate_normal(x[:2], [[2, 1], [1, 3]], method=m) for m in ("svd", "eigh")]
    skewed = new.multivariate_normal(x[:2], cov, method="cholesky")
    return np.sin(lengths).sum() + np.prod(shifted) + skewed.prod()


@program
def out_without_its_name(x):
    sums, product = np.empty(3), np.empty(4)
    np.cumsum(x, 0, None, sums)
    TABLE.dot(sums**2, product)
    return product @ product
