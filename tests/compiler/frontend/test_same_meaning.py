"""Compiled calls keep the plain function's types, aliasing, hooks and number of calls."""

import itertools
import math
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn
from xpgrad.compiler.frontend.guards.overlap import overlaps
from xpgrad.core.trees import tree_leaves

eager_is_fine = pytest.mark.filterwarnings("ignore:xg.compile runs")


def described(tree):
    leaves = tree_leaves(tree)
    return [
        (type(x), np.round(x.tolist(), 5).tolist() if hasattr(x, "tolist") else x) for x in leaves
    ]


def agree(scenario, wraps=(xg.compile,)):
    """`scenario(wrap)` yields trees, which are read at once."""
    runs = []
    for wrap in (lambda f: f, *wraps):
        xg.manual_seed(0)
        runs.append([described(x) for x in scenario(wrap)])
    for run in runs[1:]:
        for found, wanted in zip(run, runs[0], strict=True):
            assert found == wanted


@pytest.mark.parametrize("bypass", [False, True])
def test_hooks_and_retained_gradients_on_results(bypass, replays):
    def scenario(wrap):
        w = xg.tensor([1.0, 2.0], requires_grad=True)

        @wrap
        def forward(x):
            first = x * w
            hidden = xg.tanh(first)
            return hidden, (hidden * (first if bypass else hidden)).sum()

        for i in range(6):
            hidden, loss = forward(xg.full(2, i / 4))
            hidden.register_hook(lambda g: -g)
            hidden.retain_grad()
            yield xg.autograd.grad(loss, hidden, retain_graph=True)
            loss.backward()
            yield w.grad, hidden.grad

    agree(scenario)
    assert len(replays) >= 3


@pytest.mark.parametrize("array", [np.array, xg.tensor])
def test_results_share_memory_with_each_other_and_with_arguments(array, replays):
    def scenario(wrap):
        kept = {}

        @wrap
        def f(x):
            whole, early = x * 2, x[0]
            x += 1
            kept["column"] = whole.T[0]
            return whole, whole[1:], x.reshape(-1), early, x.copy()

        for i in range(8):
            x = array([[1.0, 2.0], [3.0, i]])
            results = f(x)
            for j, result in enumerate((*results, kept["column"], x)):
                result[..., 0] += 10**j
                yield results, kept, x

    agree(scenario)
    assert len(replays) >= 3


def test_retained_gradients_of_a_result_and_of_its_view(replays):
    def scenario(wrap):
        w = xg.ones(3).requires_grad_()

        @wrap
        def forward(x):
            hidden = w * x
            return hidden, (tail := hidden[1:]), (tail * tail).sum()

        for i in range(6):
            hidden, tail, loss = forward(np.array([1.0, 2.0, i]))
            hidden.retain_grad(), tail.retain_grad()
            loss.backward()
            yield hidden.grad, tail.grad, w.grad

    agree(scenario)
    assert replays


def test_a_gradient_that_depends_on_arrays_alone_is_a_tensor(replays):
    def scenario(wrap):
        w = xg.ones(2).requires_grad_()

        @wrap
        def step(x):
            w.grad = None
            (w * x).sum().backward()
            return w.grad[1:]

        for i in range(7):
            step(np.full(2, i + 1.0))[0] += 1
            yield w.grad

    agree(scenario)
    assert replays


@eager_is_fine
def test_a_read_only_argument_refuses_the_write():
    @xg.compile
    def incremented(x):
        try:
            x += 1
        except ValueError:
            return x * 5
        return x

    for call in range(9):
        x = np.ones(1)
        x.flags.writeable = call < 5
        assert incremented(x).item() == (2 if call < 5 else 5)


@eager_is_fine
@pytest.mark.parametrize("view", [np.diagonal, np.real, lambda x: np.broadcast_to(x, (3, 2, 2))])
def test_computed_views_of_an_argument(view):
    f = xg.compile(view)
    for _ in range(5):
        assert np.shares_memory(f(x := np.ones((2, 2), complex)), x)


def test_a_result_that_is_a_view_of_a_parameter(replays):
    def scenario(wrap):
        w = nn.Parameter([1.0, 2.0, 3.0])
        f = wrap(lambda: (w[1:], w.data, w[::2].detach()))
        for _ in range(5):
            tail, data, detached = f()
            detached[0] -= 2
            data[2] += 1
            (tail * tail).sum().backward()
            yield tail, w, w.grad

    agree(scenario)
    assert replays


@eager_is_fine
@pytest.mark.parametrize(
    "views",
    [
        lambda t: (t[:, 0], t[:, 1]),
        lambda t: (t[0], t[:, 0]),
        lambda t: (t.T, t[::-1]),
        lambda t: (t[:2, :2], t[1:, 1:]),
        lambda t: (t, t),
    ],
)
def test_strided_and_overlapping_arguments(views):
    def scenario(wrap):
        @wrap
        def f(a, b):
            flat = a.ravel()
            flat -= 1
            a *= 2
            b += a
            return flat, a.flags.c_contiguous, a.sum()

        for i in range(10):
            table = np.arange(9.0).reshape(3, 3) + i
            a, b = views(table)
            yield f(*((a.copy(), b.copy()) if i < 5 else (a, b))), table

    agree(scenario)


def test_windows_that_are_only_read_compile_although_they_overlap(replays):
    f, series = xg.compile(lambda a, b: b - a), np.arange(20.0) ** 2
    for i in range(6):
        assert f(series[i : i + 2], series[i + 1 : i + 3]).tolist() == [2 * i + 1, 2 * i + 3]
    assert len(replays) == 3


@eager_is_fine
def test_an_argument_that_overlaps_a_closed_over_array():
    def scenario(wrap):
        grid = np.zeros(4)

        @wrap
        def f(part):
            grid[1:] += 1
            part *= 2
            return part.sum() + grid.sum()

        return ((f(grid[:2]), grid) for _ in range(6))

    agree(scenario)


@eager_is_fine
def test_a_closed_over_buffer_that_is_refilled_with_equal_values():
    def scenario(wrap):
        buffer = np.zeros(2)

        @wrap
        def f(x):
            buffer[:] = x * 2

        return ((f(np.full(2, x)), buffer) for x in [1.0] * 6 + [2.0])

    agree(scenario)


def test_overlaps_agrees_with_numpy():
    rng = random.Random(0)
    for _ in range(100):
        table = np.zeros((6, 24))
        cuts = [
            np.s_[rng.randrange(6) :: rng.choice([-3, 5]), i : i + rng.choice([0, 1, 1, 1, 3])]
            for i in rng.sample(range(24), rng.choice([3, 14]))
        ]
        arrays = [np.ones(2), *(table[cut] for cut in cuts), table.view(np.int8)[0, :3]]
        pairs = itertools.combinations(range(len(arrays)), 2)
        wanted = {(i, j) for i, j in pairs if np.shares_memory(arrays[i], arrays[j])}
        found = set(overlaps(arrays))
        assert found <= wanted
        assert {*itertools.chain(*found)} == {*itertools.chain(*wanted)}


@eager_is_fine
def test_the_function_runs_once_for_each_call():
    calls = []
    f = xg.compile(lambda x: calls.append(None) or x * 2)
    for count in range(1, 20):
        f(np.ones(2))
        assert len(calls) == count


def test_a_write_to_an_array_that_is_not_differentiated_reaches_the_caller():
    def f(x, state):
        state += x
        return x @ state

    compiled, state = xg.compile(xg.grad(f)), np.zeros(2)
    for count in range(1, 7):
        assert compiled(np.ones(2), state).tolist() == [count + 1] * 2
        assert state.tolist() == [count] * 2
    assert compiled.explain().variants == 1


def test_vmap_works_on_a_copy_of_an_array_that_it_does_not_map():
    def f(x, shift):
        shift += 1
        return x + shift

    compiled, shift = xg.compile(xg.vmap(f, in_axes=(0, None))), np.zeros(1)
    for _ in range(5):
        assert described(compiled(np.ones(2), shift)) == [(np.ndarray, [[2], [2]])]
    assert shift == 0


def test_a_write_before_an_error_reaches_the_argument():
    @xg.compile
    def f(x):
        x += 1
        raise KeyError

    x = np.zeros(1)
    for count in range(1, 5):
        with pytest.raises(KeyError):
            f(x)
        assert x.item() == count


def test_stored_values_have_the_plain_types(replays):
    def scenario(wrap):
        model, state, last = nn.Linear(2, 2), SimpleNamespace(), None
        model.register_forward_hook(lambda _, x, y: setattr(state, "seen", (x[0], y.detach())))

        @wrap
        def f(batch):
            nonlocal last
            x = batch["x"]
            batch["y"], last = x * 2, float(x.sum())
            state.buffer = np.zeros(2)
            state.buffer[0] = x[1]
            state.rest = deque([x.max(), xg.asarray(x), model(x).detach(), xg.ones(2) * x])

        for x in [1.0] * 6 + [2.0]:
            f(batch := {"x": np.full(2, x)})
            yield batch, last, state.buffer, state.seen, list(state.rest)
            state.__dict__.clear()
            last = None

    agree(scenario)
    assert len(replays) >= 3


@pytest.mark.parametrize("beside_a_tensor", [False, True])
def test_type_tests_beside_a_model(beside_a_tensor, replays):
    def tests(x):
        is_tensor = isinstance(x, xg.Tensor), hasattr(x, "backward")
        return isinstance(x, np.ndarray), type(x) is np.ndarray, np.isscalar(x), *is_tensor

    def scenario(wrap):
        model, other = nn.Linear(2, 1), xg.ones(2) if beside_a_tensor else 1

        @wrap
        def f(x, other):
            with xg.no_grad():
                values = [
                    x,
                    x.reshape(1, 2) / 2,
                    x[0],
                    model(x),
                    model(x) * x,
                    xg.sin(x),
                    x * other,
                ]
            return values, [tests(value) for value in values]

        return (f(np.full(2, i + 0.5), other) for i in range(5))

    agree(scenario)
    assert len(replays) == 2


def test_item_of_a_tensor_is_a_constant_beside_arrays():
    def scenario(wrap):
        w = xg.tensor([1.0, 2.0], requires_grad=True)

        @wrap
        def f(x):
            loss = (w * x).sum()
            (loss * loss.item()).backward()

        return ((f(np.full(2, i + 1.0)), w.grad) for i in range(5))

    with pytest.warns(RuntimeWarning, match="reads a value"):
        agree(scenario)


@eager_is_fine
@pytest.mark.parametrize("lift", [True, False])
@pytest.mark.parametrize(
    "function",
    [
        lambda y: y * (10 if y[0] in {1, 2} else 1),
        lambda y: y * len(set(y)),
        lambda y: y * {1: 5}.get(y[0], 0),
        lambda y: y * (y[0] in [0, 1]),
        lambda y: y[y > 1],
        lambda y: np.unique(y),
        lambda y: np.arange(5.0)[y],
        lambda y: np.zeros(y[0]),
        lambda y: len(bytes(memoryview(y)).strip(b"\0")),
        lambda y: sorted(y),
        lambda y: (float(y[0]) > 0) + (float(y[1]) > 0),
        lambda y: y[0].item() ** 50 % 7,
        lambda y: (xg.sin(y / 2), np.sin(y), y.sum()),
    ],
)
def test_code_that_looks_at_the_data(function, lift):
    data = [[1, 1]] * 5 + [[3, 0], [2, 2]]
    wrap = lambda f: xg.compile(f, lift=lift)  # noqa: E731
    agree(lambda wrap: map(wrap(function), map(np.array, data)), [wrap])


@eager_is_fine
def test_arrays_are_formatted_as_arrays():
    agree(lambda wrap: map(wrap(lambda y: f"{y} {y[0]!r}"), np.eye(4)))


@eager_is_fine
@pytest.mark.parametrize("function", [math.log, lambda x: 1 / float(x)])
def test_python_errors_are_not_replaced_by_nan(function, replays):
    def safely(x):
        try:
            return function(x[0])
        except (ValueError, ZeroDivisionError):
            return "undefined"

    agree(lambda wrap: map(wrap(safely), np.array([[1.0], [2], [3], [4], [0], [0], [0], [5]])))
    assert replays


def test_equal_constants_do_not_make_recordings_differ():
    def plate(x):
        fields = [np.zeros((20, 20)) for _ in range(3)]
        for u in fields * 2:
            old = u.copy()
            mid, up = old[1:-1, 1:-1], old[2:, 1:-1]
            u[1:-1, 1:-1] = mid + x[0] * (up - 2 * mid) + x[1] * (up - mid)
            u[-1] = 1
        return sum(np.sum(u**2) for u in fields)

    for _ in range(5):
        f = xg.compile(xg.grad(xg.lift(plate)))
        for _ in range(3):
            f(np.array([0.1, 1.0]))
        assert (f.explain().variants, f.explain().recordings) == (1, 2)


def test_guards_grow_linearly_with_the_arrays_written():
    def guards(count):
        @xg.compile
        def decay(arrays):
            for array in arrays:
                array *= 0.5

        table = np.ones((2, count))
        for _ in range(4):
            decay(list(table.T))
        assert (table == 1 / 16).all()
        return decay.explain().guards

    assert guards(40) < 4 * guards(10)


@eager_is_fine
def test_a_growing_list_is_seldom_recorded():
    losses = []
    f = xg.compile(lambda x: losses.append(x.sum()))
    for _ in range(1000):
        f(xg.ones(1))
    assert len(losses) == 1000
    assert f.explain().recordings <= 13


STATEMENTS = [
    "{a} = {b} * 0.5 + {c}",
    "{a} = {b}[::-1]",
    "{a} = {b}.reshape(2, 2).T.ravel()",
    "{a} = {b}.reshape(2, 2).reshape(-1)",
    "{a} = {b}.copy()",
    "{a} += {b}",
    "{a}[1:] = {b}[:-1] * 0.5",
    "{a}[0] = {b}.sum() % 3",
    "{a} = {b} * get_gain(settings)",
    "{a} = {b} + cached()['shift']",
    "{a} = {b} * (2 if isinstance({c}, np.ndarray) else 3)",
    "state['kept'] = {a}[:2]",
    "state['total'] = {a}.sum()",
]
IMPURE_STATEMENTS = [
    "{a} = {b} * len(set({c}))",
    "{a} = {b} + ({c}[0] in {{1.0, 2.0}})",
    "{a} = {b} if {c}[1] > 2 else {c}",
    "{a} = {b} + next(ticks) // 7",
    "log.write('.')",
    "closed[:2] = np.asarray({a})[2:]",
]
PREAMBLE = """
import functools, io, itertools, operator, types
import numpy as np
settings, get_gain = types.SimpleNamespace(gain=2.0), operator.attrgetter("gain")
cached = functools.lru_cache(lambda: {"shift": 1.0})
state, ticks, log, closed = {}, itertools.count(), io.StringIO(), np.zeros(4)
def program(x, y):
    z = x + y
"""


@eager_is_fine
@pytest.mark.parametrize("seed", range(40))
def test_random_programs_with_hidden_state_sets_and_aliasing(seed, replays):
    rng = random.Random(seed)
    chosen = rng.choices(STATEMENTS, k=6) + rng.sample(IMPURE_STATEMENTS, seed % 2)
    rng.shuffle(chosen)
    lines = [line.format(**{name: rng.choice("xyz") for name in "abc"}) for line in chosen]
    source = PREAMBLE + "".join(f"    {line}\n" for line in [*lines, "return x, y, z"])
    array, lifted = (xg.tensor, []) if seed % 4 == 2 else (np.array, [xg.lift])
    cuts = rng.choice([np.s_[:4, 4:8], np.s_[:4, 2:6], np.s_[:8:2, 1:8:2]])

    def scenario(wrap):
        exec(source, names := {"__name__": "program"})
        f, data = wrap(names["program"]), np.random.default_rng(seed)
        for call in range(12):
            if call == 8:
                names["settings"].gain = names["cached"]()["shift"] = 3.0
            table = array(data.integers(4, size=8) * 1.0)
            results = f(*(table[cut] for cut in (cuts if call > 5 else np.s_[:4, 4:8])))
            for i, result in enumerate(results):
                result[i] += 100
            yield results, table, names["state"], names["closed"], names["log"].tell()
            names["state"].clear()

    agree(scenario, [xg.compile, *lifted])
    assert replays or seed % 2


@pytest.mark.filterwarnings("ignore:xg.compile runs")
@pytest.mark.parametrize(
    "ask", [lambda x: x.base is None, lambda x: x.flags.owndata, lambda x: x.flags.writeable]
)
def test_the_flags_of_an_argument(ask):
    def scenario(wrap):
        f = wrap(lambda x: (x * (1 if ask(x) else 3), np.cov(x), np.tensordot(x, x, 1)))
        for x in [np.ones(2)] * 5 + [np.ones(4)[:2], np.frombuffer(np.ones(2).tobytes())] * 3:
            yield f(x)

    agree(scenario)


@pytest.mark.parametrize("read", [lambda x: len(str(x)), lambda x: len(f"{x}")])
def test_a_namespace_that_is_read_as_a_whole(read):
    def scenario(wrap):
        settings = SimpleNamespace()
        f = wrap(lambda x: x * read(settings))
        for value in [1] * 5 + [100]:
            settings.a = value
            yield f(xg.ones(1))

    agree(scenario)
