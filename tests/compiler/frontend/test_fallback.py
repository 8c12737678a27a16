"""What `xg.compile` refuses, what it leaves eager, and how it says so."""

import functools
import itertools
import pickle
import queue
import threading

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.compiler.frontend import compiled


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: np.asarray(x),
        lambda x: print(x),
        lambda x: float(x[0]),
        lambda x: np.from_dlpack(x),
    ],
)
def test_reading_a_value_stays_eager_and_names_the_line(function):
    f = xg.compile(function)
    with pytest.warns(RuntimeWarning, match=f"py:{function.__code__.co_firstlineno}") as caught:
        for x in map(xg.tensor, [[1.0, 2.0]] * 4 + [[-3.0, 1.0]]):
            assert repr(f(x)) == repr(function(x))
    assert len(caught) == 1


def counting():
    count = 0

    def f(x):
        nonlocal count
        count += 1
        return x * len(f"{count}")

    return f


def appending():
    losses = []
    return lambda x: losses.append(x * 2) or sum(losses)


def drawing():
    rng = np.random.default_rng(0)
    return lambda x: x * rng.integers(2)


def iterating():
    numbers = itertools.count()
    return lambda x: x * (next(numbers) // 5)


def filling():
    array = np.zeros(3)
    return lambda x: x * np.add(array, 1, out=array)


def queueing():
    box = queue.SimpleQueue()
    return lambda x: box.put(x * 2) or x + box.qsize() // 5


def hiding():
    box = queue.SimpleQueue()
    box.put(xg.ones(3))
    return lambda x: box.put(hidden := box.get()) or x * hidden


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (counting, "count keeps changing"),
        (appending, "length of losses keeps changing"),
        (drawing, "draws from rng"),
        (iterating, "iterator numbers"),
        (filling, "array keeps changing"),
        (queueing, "calls SimpleQueue.put"),
        (hiding, "calls SimpleQueue.get"),
    ],
)
def test_a_step_that_cannot_be_replayed_stays_eager_and_says_why(make, cause):
    plain, f, x = make(), xg.compile(make()), xg.ones(3)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        found = [f(x).tolist() for _ in range(20)]
    assert found == [plain(x).tolist() for _ in range(20)]
    assert [warning.filename for warning in caught] == [__file__]
    assert cause in f.explain().eager_reason


def test_backward_into_a_graph_from_outside_stays_eager():
    w, f = xg.ones(3).requires_grad_(), xg.compile(lambda y: (y * y).sum().backward())
    with pytest.warns(RuntimeWarning, match="graph from outside"):
        for i in range(5):
            f(w * i)
    assert w.grad.tolist() == [60, 60, 60]


def test_a_caught_error_is_not_taken_for_granted():
    @xg.compile
    def inverse(a):
        try:
            return xg.linalg.inv(a)
        except np.linalg.LinAlgError:
            return a * 0

    with pytest.warns(RuntimeWarning, match="catches a LinAlgError"):
        assert [inverse(xg.tensor([[x]])).item() for x in (0.0, 0.0, 0.0, 2.0)] == [0, 0, 0, 0.5]


@pytest.mark.parametrize(
    "check", [np.linalg.cholesky, np.linalg.inv, lambda a: np.linalg.solve(a, np.ones(1))]
)
def test_a_bad_matrix_raises_even_if_nothing_reads_the_result(check):
    f = xg.compile(lambda a: (check(a), a + 1)[1])
    assert [f(np.full((1, 1), x)).item() for x in (4.0, 3.0, 2.0, 1.0)] == [5, 4, 3, 2]
    assert f.explain().variants == 1
    with pytest.raises(np.linalg.LinAlgError):
        f(np.zeros((1, 1)))


def test_a_plateau_is_counted_on_each_call():
    scheduler = optim.lr_scheduler.ReduceLROnPlateau(optim.SGD([nn.Parameter(1.0)], 1), patience=4)
    step = xg.compile(lambda x: scheduler.step(0.5) or x)
    for _ in range(6):
        step(xg.ones(1))
    assert scheduler.get_last_lr() == [0.1]


def test_an_error_half_way_leaves_plain_tensors():
    layer = nn.Linear(2, 1)

    def fail(x):
        layer(x).sum().backward()
        raise KeyError

    with pytest.raises(KeyError):
        xg.compile(fail)(xg.ones(2))
    assert type(layer.weight.grad.array) is np.ndarray
    assert layer.weight.grad.tolist() == [[1, 1]]


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(compiled, "MAX_VARIANTS", 2)
    f = xg.compile(lambda x, n: (x, n))
    for n in (1, 1.0, True, 2, 1):
        assert all(f(xg.ones(1), n)[1] is n for _ in range(3))
    assert (f.explain().variants, f.explain().cause) == (2, "argument 1 changed")


def test_cached_tensors_are_state():
    @functools.cache
    def ramp(n):
        return xg.arange(float(n))

    f, x = xg.compile(lambda x: x + ramp(len(x))), xg.ones(2)
    assert [f(x).tolist() for _ in range(4)] == [[1, 2]] * 4
    ramp(2).fill(5)
    assert f(x).tolist() == [6, 6]
    assert f.explain().variants == 1


@pytest.mark.filterwarnings("ignore:xg.compile runs")
def test_threads_share_a_model():
    model = nn.Linear(2, 2).requires_grad_(False)
    fast, errors = xg.compile(model), []

    def work(f):
        for i in range(30):
            x = np.full(2, i, "float32")
            wanted = model.weight.numpy() @ x + model.bias.numpy()
            errors.append(np.abs(f(xg.asarray(x)).numpy() - wanted).max())

    threads = [threading.Thread(target=work, args=(f,)) for f in (fast, fast, model)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(errors) == 90
    assert max(errors) < 1e-4


def test_a_compiled_model_is_the_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    fast = xg.compile(model)
    assert fast.eval() is fast
    assert not model[1].training
    assert fast[0] is model[0]
    assert list(nn.ModuleDict({"m": fast}).state_dict()) == ["m.0.weight", "m.0.bias"]
    copied = pickle.loads(pickle.dumps(fast))
    assert copied(xg.ones(2)).tolist() == model(xg.ones(2)).tolist()
    assert copied.explain().recordings == 1
