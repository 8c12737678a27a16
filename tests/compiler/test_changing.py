"""Numbers and lengths that change from call to call become inputs of one program."""

import math
import random
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.compiler import dynamic, program
from xpgrad.compiler.frontend.variant import Variant
from xpgrad.compiler.symbolic_builtins import symbolic_builtins
from xpgrad.core.trees import tree_leaves
from xpgrad.nn import functional as F

pytestmark = pytest.mark.filterwarnings("error:xg.compile")


@pytest.fixture(autouse=True)
def without_c(monkeypatch, request):
    """The C compiler would take most of the time. Tests named "generated" use it."""
    if "generated" not in request.node.name:
        monkeypatch.setattr(program, "library", lambda: False)


def floats(*shape, device=None):
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return xg.asarray(values, device=device)


def same_as_eager(make, calls, variants=1):
    """Run two copies of a function, one compiled. Returns the explanation."""
    runs = []
    for wrap in (lambda f: f, xg.compile):
        xg.manual_seed(0)
        function = wrap(make())
        runs.append([[_copied(x) for x in tree_leaves(function(*args))] for args in calls])
    for wanted, found in zip(*runs, strict=True):
        for (kind, a), (other, b) in zip(wanted, found, strict=True):
            assert kind is other
            scale = np.abs(a[np.isfinite(a)]).max(initial=0)
            assert_allclose(b, a, rtol=0, atol=2e-4 * scale + 1e-6, strict=True)
    explained = function.explain()
    assert variants is None or 1 <= explained.variants <= variants, explained[:400]
    return explained


def _copied(x):
    return type(x), np.array(x.numpy() if isinstance(x, xg.Tensor) else x)


@pytest.mark.parametrize(
    ("function", "variants"),
    [
        (lambda x, i: x * (i / 7), 1),
        (lambda x, i: x * math.exp(-i / 10) * np.cos(i), 1),
        # In a module of its own: this one uses `int` as a value, and pytest may run other threads.
        (eval("lambda x, i: x * float(i) + int(i / 2)", {"__name__": "script"}), 1),
        (lambda x, i: x * min(1, i / 20), 2),
        (lambda x, i: x * [1, 2, 3][i % 3], 3),
        (lambda x, i: x * (2 if type(i) is int else 3) + isinstance(i, int) * i, 1),
        (lambda x, i: x[i] + x[-i] + x[i : i + 3], 2),
        (lambda x, i: x[i:].sum() + x[:i:2].sum(), 4),
        (lambda x, i: xg.asarray([i, 1]) + xg.full(2, i) + xg.arange(i, i + 2), 1),
        (lambda x, i: (F.leaky_relu(x, 1 / (i + 2)), F.dropout(x, 1 / (i + 2)), i + 1), 1),
    ],
)
def test_a_number_that_changes(function, variants):
    same_as_eager(lambda: function, [(floats(50), i) for i in range(40)], variants)


def test_an_error_of_arithmetic_that_the_function_catches():
    def scaled(x, n):
        try:
            return x * (1 / n)
        except ZeroDivisionError:
            return x * 7

    same_as_eager(lambda: scaled, [(floats(3), n) for n in [2, 3, 4, 5, 0, 1] * 4], 2)


def test_slots_are_set_without_the_classes_own_setattr():
    class Doubled:
        __slots__ = ("value",)

        def __setattr__(self, name, value):
            object.__setattr__(self, name, 2 * value)

    def make():
        last = Doubled()
        last.value = 1.0

        def step(x, t):
            old, last.value = last.value, t
            return x * old

        return step

    same_as_eager(make, [(floats(3), t / 2) for t in [1] * 5 + [*range(9)]], 3)


def test_a_size_that_is_returned():
    count = xg.compile(lambda x: (x * 2, x.size))
    for make in (np.ones, xg.ones):
        for n in range(2, 9):
            size = count(make((n, 3)))[1]
            assert size == 3 * n and (make is xg.ones or type(size) is int)


@pytest.mark.parametrize("values", [np.linspace(1, 2, 9), [0.5, 1.5, 2.5, 0.0, -0.0, math.nan, 2]])
def test_floats_keep_their_type_and_sign(values):
    calls = [(floats(3), x) for x in values]
    same_as_eager(lambda: lambda x, y: (xg.copysign(x, y), x * y), calls)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x * len(str(i)),
        lambda x, i: x * {20: 5}.get(i, 1),
        lambda x, i: x + sum(range(i)),
        lambda x, i: x + np.linspace(0, 1, i).sum(),
        lambda x, i: x * i.bit_length(),
        lambda x, i: x * (2 if type(i) is int else 3) * int.__add__(i, 1),
    ],
)
def test_a_number_that_python_needs_stays_eager_and_right(function):
    with pytest.warns(RuntimeWarning, match="argument 1 keeps changing, and"):
        same_as_eager(lambda: function, [(floats(3), i) for i in range(30)], None)


@pytest.mark.filterwarnings("ignore:xg.compile")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x * math.sqrt(8 - i),
        lambda x, i: x * (1 / (i - 11)),
        lambda x, i: xg.full(2, i * 30, xg.uint8),
        lambda x, i: xg.einsum("i,ij->j", x, xg.ones((7, 2))),
    ],
)
def test_an_error_that_the_step_catches_is_not_replayed_for_other_values(function):
    def step(x, i):
        try:
            return function(x, i)
        except (ValueError, ArithmeticError):
            return x.sum()

    same_as_eager(lambda: step, [(floats(i), i) for i in (12, 11, 7, 6, 7)], None)


SHARED_WITH_A_THREAD = """
from math import sqrt

class Checks:
    @staticmethod
    def is_float(x):
        return isinstance(x, float) and type.mro(bool)[0] is bool

def step(x, i):
    return x * int(i) * float(i) * sqrt(i), type(i)
"""


def test_other_threads_can_use_and_rebind_the_names_that_keep_symbols():
    names = {"__name__": "script", "replaced": threading.Event(), "waiting": threading.Event()}
    exec(SHARED_WITH_A_THREAD, names)
    top_level = (
        "waiting.set(); replaced.wait(); sqrt = None; ok = isinstance(1, int), Checks.is_float(1.0)"
    )
    other = threading.Thread(target=exec, args=(top_level, names))
    other.start()
    names["waiting"].wait()
    with symbolic_builtins():
        names["step"](1, 4)
        names["replaced"].set()
        other.join()
    assert (names["ok"], names["sqrt"]) == ((True, True), None)


STEP, SETTINGS = 0, {"betas": (0.5, 0.5), "rates": [1.0]}
SETTINGS["itself"] = SETTINGS


def test_numbers_in_globals_and_containers():
    @xg.compile
    def step(x):
        global STEP
        STEP += 1
        return x * STEP + SETTINGS["betas"][1] - SETTINGS["rates"][0]

    first = STEP
    for i in range(1, 12):
        SETTINGS["betas"], SETTINGS["rates"][0] = (0.5, i / 2), i / 4
        assert step(xg.ones(1)).item() == first + i + i / 4
        assert type(STEP) is int and first + i == STEP
    assert (step.explain().variants, step.explain().recordings) == (1, 3)


@pytest.mark.parametrize("key", [lambda i: i, lambda i: i // 3, lambda i: ("step", i % 4)])
def test_a_changing_number_as_a_key_stays_a_plain_number(key):
    plain, table = {}, {}

    def count(entries, x, i):
        entries[key(i)] = entries.get(key(i), 0) + i
        return x * entries[key(i)]

    compiled = xg.compile(count)
    warnings.filterwarnings("ignore", "xg.compile.*recording too often")
    for i in range(12):
        assert compiled(table, xg.ones(1), i) == count(plain, xg.ones(1), i)
        assert repr(table) == repr(plain)


def test_the_size_is_as_weak_as_any_int():
    assert (floats(3) / floats(3).size).dtype == xg.float32


def test_an_index_out_of_range_raises_as_in_eager_code():
    pick = xg.compile(lambda x, i: x[i] * 2)
    assert [pick(xg.arange(5), i).item() for i in range(5)] == [0, 2, 4, 6, 8]
    with pytest.raises(IndexError, match="Index 5 is out of range"):
        pick(xg.arange(5), 5)


@pytest.mark.parametrize("optimizer", [optim.SGD, optim.AdamW])
@pytest.mark.parametrize("schedule", ["by hand", "read back"])
def test_generated_annealing_with_a_counter_and_a_rate(optimizer, schedule):
    class Trainer:
        def __init__(self):
            self.model, self.count = nn.Linear(4, 4), 0
            self.optimizer = optimizer(self.model.parameters(), lr=0.1)
            self.scheduler = optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 50)

        def step(self, x):
            self.count += 1
            self.optimizer.param_groups[0]["lr"] = 0.1 / self.count
            return self.train(x), self.count

        def scheduled(self, x):
            loss = self.train(x)
            self.scheduler.step()
            self.count += 1
            return loss, self.scheduler.get_last_lr()

        def train(self, x):
            self.optimizer.zero_grad()
            loss = (self.model(x) ** 2).mean() + (self.count + 1) / 50 * self.model.weight.sum()
            loss.backward()
            self.optimizer.step()
            return loss, self.model.weight.detach()

    name = "step" if schedule == "by hand" else "scheduled"
    same_as_eager(lambda: getattr(Trainer(), name), [(floats(5, 4),)] * 20)


def test_generated_decoding_writes_its_cache_at_a_position(device):
    def make():
        keys, layer = xg.zeros((2, 40, 8), "float32", device=device), nn.Linear(8, 8).to(device)

        @xg.no_grad()
        def decode(x, start):
            stop = start + x.shape[1]
            keys[:, start:stop] = layer(x)
            return F.scaled_dot_product_attention(x, keys[:, :stop], keys[:, :stop])

        return decode

    same_as_eager(make, [(floats(2, 1, 8, device=device) + i, i) for i in range(30)] * 2, 2)


def test_a_cache_that_grows_in_an_attribute():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.keys = xg.zeros((2, 0, 3))

        def forward(self, x):
            self.keys = xg.concat([self.keys, x.swapaxes(0, 1)], axis=1)
            return self.keys.mean(1) / len(self.keys[0]), self.keys.shape

    same_as_eager(Cache, [(floats(1, 2, 3) + i,) for i in range(20)])


SIZES = [(3, 5), (4, 7), (6, 2), (5, 5), (2, 32), (8, 4), (4, 8), (3, 41), (9, 3)]


def training(model, reduce=lambda y: y):
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.5)

    def step(x):
        optimizer.zero_grad()
        loss = (reduce(model(x)) ** 3).mean()
        loss.backward()
        optimizer.step()
        return loss, [p.grad for p in model.parameters()]

    return step


def test_generated_transformer_training_has_no_step_in_python():
    make = lambda: training(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True))  # noqa: E731
    explained = same_as_eager(make, [(floats(*size, 8),) for size in SIZES])
    assert explained.recordings == 3 and not explained.description.adapter_steps


@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.LayerNorm(6, bias=False),
        lambda: nn.RMSNorm(6, elementwise_affine=False),
        lambda: nn.GroupNorm(2, 6, affine=False),
    ],
)
def test_generated_norms_that_lack_a_parameter(norm):
    make = lambda: training(nn.Sequential(nn.Linear(8, 6), norm()), xg.tanh)  # noqa: E731
    same_as_eager(make, [(floats(rows, 8),) for rows in range(3, 20)])


def test_generated_lstm_whose_input_is_as_wide_as_its_gates():
    make = lambda: training(nn.LSTM(8, 2, batch_first=True), lambda y: y[0])  # noqa: E731
    same_as_eager(make, [(floats(*size, 8),) for size in SIZES])


def test_generated_convolutions_of_any_batch_and_width():
    def make():
        layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.MaxPool2d(2)
        return training(nn.Sequential(*layers))

    same_as_eager(make, [(floats(b, 2, 4, n + 4),) for b, n in SIZES], 2)


def test_a_compiled_model_with_backward_outside():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))
    compiled = xg.compile(model)
    for size in SIZES + [(3, 3)] * 20:
        x = floats(*size, 8)
        found, wanted = (
            xg.autograd.grad((f(x)[:, 1:] ** 3).sum(), model[0].weight)[0]
            for f in (compiled, model)
        )
        assert_allclose(found.numpy(), wanted.numpy(), atol=1e-3)
    assert compiled.explain().variants == 1


def test_numpy_code_of_any_length():
    def function(x, weight):
        x[0] += 1
        return np.concatenate([x, np.zeros(x.shape)]) * np.arange(len(x.T)) * math.exp(weight)

    compiled = xg.compile(function)
    for i, size in enumerate(SIZES):
        a, b = np.ones(size), np.ones(size)
        assert_allclose(compiled(a, i / 9), function(b, i / 9), strict=True)
        assert (a == b).all()
    assert compiled.explain().variants == 1


def test_views_of_one_tensor_as_arguments():
    data = floats(12, 60)
    for cut in (lambda n: data[: n // 5 + 2], lambda n: data[:, :n], lambda n: floats(n, 3).T):
        calls = [(cut(n),) for n in range(4, 50, 3)]
        same_as_eager(lambda: lambda x: x.reshape(-1, 1) * 2, calls, 2)


def test_lengths_that_keep_coming_get_a_bounded_number_of_programs(device, monkeypatch):
    built, build = [], program.build
    monkeypatch.setattr(dynamic, "MAX_FIXED", 4)
    monkeypatch.setattr(program, "build", lambda *args: built.append(args) or build(*args))
    calls = [(floats(n, 3, device=device),) for n in range(2, 12)] * 4
    same_as_eager(lambda: lambda x: xg.tanh(x[1:] - x[0]).sum(0) / len(x), calls, 2)
    assert 4 <= len(built) <= 6


def test_cuda_graphs_for_different_lengths_share_their_kernels(device):
    if xg.zeros(1, device=device).device.adapter.name != "cupy":
        pytest.skip("Only CuPy has CUDA graphs.")
    function, sources = xg.compile(lambda x: xg.tanh(x * 2).sum(0)), set()
    for n in (3, 9, 11, 13, 15):
        for x in [floats(n, 8, device=device)] * 5:
            assert_allclose(function(x).numpy(), np.tanh(x.numpy() * 2).sum(0), atol=1e-5)
        described = function.explain().description
        assert described.runs_on == "one CUDA graph"
        sources.update([described.source.partition("\n")[2]] * (n > 3))
    assert len(sources) == 1


def test_the_second_recording_loses_no_write_of_another_thread(monkeypatch):
    shared = types.SimpleNamespace(weight=0.5, served=0, log=[], calls=0)
    record, done = Variant.record, threading.Event()

    def serve():
        shared.served += 1
        shared.log.append(xg.ones(1) * shared.weight)

    def disturbed(variant, *args):
        if variant.is_symbolic:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(serve).result()
        return record(variant, *args)

    @xg.compile
    def step(x):
        shared.calls += 1
        return x * shared.weight

    monkeypatch.setattr(Variant, "record", disturbed)
    threading.Thread(target=done.wait, daemon=True).start()
    try:
        for shared.weight in (0.5, 1.5):
            assert step(xg.ones(1)).item() == shared.weight
    finally:
        done.set()
    assert (shared.served, shared.calls, shared.log[0].item()) == (1, 2, 1.5)
    assert type(shared.weight) is float


def test_recording_leaves_no_symbol_and_no_replaced_builtin():
    log = []
    step = xg.compile(lambda x, i: (log.clear(), log.append(math.sqrt(len(x) + i)))[1])
    for i in range(2, 8):
        step(xg.ones(i), i)
        assert log == [math.sqrt(2 * i)] and type(log[0]) is float
    assert "len" not in globals() and math.sqrt.__module__ == "math" and step.explain().variants


def written(x, i):
    x = x.copy()
    x[i:, :1] += 1
    x[::2] = x[:1] * 2
    return x


STEPS = (
    lambda x, y, i, w: x * w + 1,
    lambda x, y, i, w: xg.tanh(x) * y.sum() / (1 + y.size),
    lambda x, y, i, w: x.T,
    lambda x, y, i, w: x[1:],
    lambda x, y, i, w: x[:i],
    lambda x, y, i, w: x[:, ::-2],
    lambda x, y, i, w: x[-i:, i // 2 :],
    lambda x, y, i, w: written(x, i),
    lambda x, y, i, w: x @ x.T / 4,
    lambda x, y, i, w: x.reshape(x.shape[1], len(x)),
    lambda x, y, i, w: xg.concat([x.reshape(x.size, 1), y.reshape(y.size, 1)]),
    lambda x, y, i, w: xg.concat([x, x * w], axis=1),
    lambda x, y, i, w: x.sum(0, keepdims=True) + x,
    lambda x, y, i, w: x.sum(1)[:, None] * y.sum(0),
    lambda x, y, i, w: F.softmax(x, -1),
    lambda x, y, i, w: x.cumsum(0),
    lambda x, y, i, w: xg.where(xg.arange(x.shape[1], device=x.device) < i, x, w),
    lambda x, y, i, w: xg.tril(x, k=i - 2),
    lambda x, y, i, w: x[xg.arange(len(x), device=x.device)[::-1]],
    lambda x, y, i, w: x if len(x) > len(y) else y,
    lambda x, y, i, w: x + y if x.shape == y.shape else x - i,
    lambda x, y, i, w: F.scaled_dot_product_attention(x, x, x, is_causal=True),
)


def check_random_program(seed, count, device=None):
    rng = random.Random(seed)
    steps = [(rng.choice(STEPS), rng.random(), rng.random()) for _ in range(5)]

    def forward(x, y, i, w):
        values = [x, y]
        for step, *picks in steps:
            a, b = (values[int(pick**0.5 * len(values))] for pick in picks)
            values.append(step(a, b, i, w))
        return sum((value**2).sum() for value in values[2:]), values[-1]

    def number():
        return rng.choice([0, 1, *range(2, 12), *range(2, 12)])

    calls = [
        (floats(n := number(), number(), device=device), floats(number(), n, device=device),
         number(), rng.random())
        for _ in range(count)
    ]  # fmt: skip
    function = xg.value_and_grad(forward, has_aux=True) if seed % 2 else forward
    return same_as_eager(lambda: function, calls, None)


@pytest.mark.parametrize("seed", range(10))
def test_random_programs_at_random_lengths(seed):
    assert check_random_program(seed, 30).variants


@pytest.mark.parametrize("seed", [10, 11])
def test_generated_random_programs_at_random_lengths(seed, device):
    assert check_random_program(seed, 16, device).variants
