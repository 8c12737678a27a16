"""Steps with hidden state or side effects give what the plain function gives."""

import abc
import contextvars
import cProfile
import ctypes
import dataclasses
import datetime
import enum
import functools
import io
import itertools
import json
import logging
import math
import operator
import os
import pstats
import queue
import random
import secrets
import sys
import threading
import time
import uuid
import warnings
import weakref
from collections import defaultdict, namedtuple

import numpy as np
import pytest
import scipy.special
import scipy.stats

import xpgrad as xg
from xpgrad import nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:xg.compile runs")


class Settings:
    def __init__(self):
        self.scale = 1


def in_attribute(read):
    """A source whose number is `settings.scale`. `read(settings)` gives the function to read it."""

    def make(tmp_path, monkeypatch):
        settings = Settings()
        return read(settings), lambda n: setattr(settings, "scale", n)

    return make


def in_file(read):
    def make(tmp_path, monkeypatch):
        (path := tmp_path / "scale").write_text("1")
        return functools.partial(read, path), lambda n: path.write_text(str(n))

    return make


def in_environment(read):
    def make(tmp_path, monkeypatch):
        monkeypatch.setenv("SCALE", "1")
        return read, lambda n: monkeypatch.setenv("SCALE", str(n))

    return make


def in_object(new, read, write):
    def make(tmp_path, monkeypatch):
        holder = new()
        write(holder, 1)
        return lambda: read(holder), lambda n: write(holder, n)

    return make


def cleared_cache(tmp_path, monkeypatch):
    path = tmp_path / "scale"
    load = functools.lru_cache(lambda: int(path.read_text()))

    def write(n):
        path.write_text(str(n))
        load.cache_clear()
        load()

    write(1)
    return load, write


def refill(box, n):
    while not box.empty():
        box.get()
    for _ in range(50):
        box.put(n)


def rewrite(file, n):
    file.seek(0)
    file.write(f"{n}\n" * 50)
    file.seek(0)


def set_scale(holder, n):
    holder.scale = n


def set_first(holder, n):
    holder[0] = n


def cache_of(maxsize):
    return in_object(
        lambda: functools.lru_cache(maxsize)(lambda: {}),
        lambda cache: cache()["scale"],
        lambda cache, n: cache().update(scale=n),
    )


SOURCES = {
    "attrgetter": in_attribute(lambda s: functools.partial(operator.attrgetter("scale"), s)),
    "getattr": in_attribute(lambda s: functools.partial(getattr, s, "scale")),
    "methodcaller": in_attribute(
        lambda s: functools.partial(operator.methodcaller("__getattribute__", "scale"), s)
    ),
    "format": in_attribute(lambda s: lambda: int("{0.scale}".format(s))),  # noqa: UP030, UP032
    "proxy": in_attribute(lambda s: functools.partial(lambda p: p.scale, weakref.proxy(s))),
    "eval": in_attribute(lambda s: lambda: eval("s.sca" + "le", {"s": s})),
    "read_text": in_file(lambda path: int(path.read_text())),
    "json": in_file(lambda path: json.loads(path.read_bytes())),
    "loadtxt": in_file(lambda path: float(np.loadtxt(path))),
    "fromfile": in_file(lambda path: np.fromfile(str(path), sep=" ")[0]),
    "environ": in_environment(lambda: int(os.environ["SCALE"])),
    "getenv": in_environment(lambda: int(os.getenv("SCALE"))),
    "expandvars": in_environment(lambda: int(os.path.expandvars("$SCALE"))),
    "bounded cache": cache_of(8),
    "unbounded cache": cache_of(None),
    "cleared cache": cleared_cache,
    "queue": in_object(queue.Queue, lambda box: box.get_nowait(), refill),
    "simple queue": in_object(queue.SimpleQueue, lambda box: box.get(), refill),
    "lines": in_object(io.StringIO, lambda file: int(next(file)), rewrite),
    "thread-local": in_object(threading.local, lambda local: local.scale, set_scale),
    "context": in_object(
        lambda: contextvars.ContextVar("scale"), lambda v: v.get(), lambda v, n: v.set(n)
    ),
    "bytearray": in_object(lambda: bytearray(1), lambda b: b[0], set_first),
    "memoryview": in_object(lambda: memoryview(bytearray(1)), lambda b: b[0], set_first),
    "ctypes": in_object(lambda: (ctypes.c_int * 1)(), lambda b: b[0], set_first),
    "event": in_object(
        threading.Event, lambda e: 3 if e.is_set() else 1, lambda e, n: n > 1 and e.set()
    ),
    "context default": in_object(
        lambda: contextvars.ContextVar("settings", default=Settings()),  # noqa: B039
        lambda v: v.get().scale,
        lambda v, n: set_scale(v.get(), n),
    ),
    "weak values": in_attribute(
        lambda s: functools.partial(lambda d: d[0].scale, weakref.WeakValueDictionary({0: s}))
    ),
    "record": in_object(
        lambda: np.zeros(1, [("scale", float)])[0], lambda r: r["scale"], set_first
    ),
    "metaclass": in_object(
        lambda: type("Meta", (type,), {})("Kind", (), {}),
        lambda kind: kind.scale,
        lambda kind, n: set_scale(type(kind), n),
    ),
    "attribute dict": in_object(
        type("Options", (dict,), {"__getattr__": lambda self, key: self[key]}),
        lambda options: options.scale,
        lambda options, n: options.update(scale=n),
    ),
    "log level": in_object(
        lambda: logging.getLogger("purity"), lambda log: log.level, lambda log, n: log.setLevel(n)
    ),
}
ARGUMENTS = {
    "tensor": (lambda f: f, lambda: xg.ones(1)),
    "array": (lambda f: f, lambda: np.ones(1)),
    "grad": (lambda f: xg.grad(xg.lift(lambda x: f(x).sum())), lambda: np.ones(1)),
}


@pytest.mark.parametrize("given", ARGUMENTS)
@pytest.mark.parametrize("source", SOURCES)
def test_hidden_state_is_followed(source, given, tmp_path, monkeypatch):
    (read, write), (transform, argument) = SOURCES[source](tmp_path, monkeypatch), ARGUMENTS[given]
    f = xg.compile(transform(lambda x: x * read()))
    assert [f(argument()).item() for _ in range(6)] == [1] * 6
    write(3)
    assert [f(argument()).item() for _ in range(4)] == [3] * 4


@pytest.mark.parametrize("given", ARGUMENTS)
@pytest.mark.parametrize(
    "unpredictable",
    [
        lambda: np.random.default_rng().random(),
        lambda: np.random.RandomState().rand(),
        lambda: np.random.rand(),
        lambda: scipy.stats.uniform.rvs(),
        lambda: random.random(),
        lambda: random.Random().random(),
        lambda: secrets.randbelow(5),
        lambda: uuid.uuid4().int,
        lambda: time.time(),
        lambda: datetime.datetime.now().year,
        lambda: np.datetime64("now").astype(int),
        functools.partial(time.monotonic),
        lambda: next(iter(time.time, None)),
        lambda: defaultdict(time.time)[0],
        lambda: next(itertools.starmap(time.time, [()])),
    ],
)
def test_a_draw_or_a_clock_is_never_frozen(unpredictable, given):
    """The factor is always 1, so comparing two recordings would not find it out."""
    transform, argument = ARGUMENTS[given]
    f = xg.compile(transform(lambda x: x * (1 if unpredictable() > -1 else 2)))
    with pytest.warns(RuntimeWarning, match="eagerly") as caught:
        assert [f(argument()).item() for _ in range(15)] == [1] * 15
    assert (len(caught), f.explain().variants) == (1, 0)


@pytest.mark.parametrize("given", ARGUMENTS)
@pytest.mark.parametrize("way", ["print", "map", "stdout", "logging", "warn"])
def test_no_line_of_output_is_dropped(way, given, capsys, caplog, recwarn):
    warnings.simplefilter("always", UserWarning)
    say = {
        "print": lambda: print("ping"),
        "map": lambda: list(map(print, ["ping"])),
        "stdout": lambda: sys.stdout.write("ping"),
        "logging": lambda: logging.getLogger("step").error("ping"),
        "warn": lambda: warnings.warn("ping", stacklevel=1),
    }[way]
    transform, argument = ARGUMENTS[given]
    f = xg.compile(transform(lambda x: (say(), x * 2)[1]))
    for _ in range(8):
        f(argument())
    warned = sum(x.category is UserWarning for x in recwarn)
    assert capsys.readouterr().out.count("ping") + len(caplog.records) + warned == 8


def test_the_warning_gives_the_line():
    def step(x):
        time.sleep(0)
        return x

    f = xg.compile(step)
    with pytest.warns(RuntimeWarning, match=f"sleep at .*py:{step.__code__.co_firstlineno + 1}"):
        f(xg.ones(1)), f(xg.ones(1))


def test_impure_code_gets_real_arrays(tmp_path):
    box = queue.SimpleQueue()
    f = xg.compile(lambda x: (box.put(x * 2), np.save(tmp_path / "x", x)))
    for i in range(5):
        f(np.full(2, i))
        assert type(box.get()) is np.ndarray
        assert np.load(tmp_path / "x.npy").tolist() == [i, i]


def test_a_context_variable_that_the_step_sets():
    phase = contextvars.ContextVar("phase")
    f = xg.compile(lambda x: (phase.set("inside"), x)[1])
    for _ in range(5):
        phase.set("outside")
        f(xg.ones(1))
        assert phase.get() == "inside"


@pytest.mark.parametrize("array", [np.array, xg.tensor])
def test_errstate_outside_and_inside(array):
    def careful(x):
        with np.errstate(invalid="raise"):
            return np.sqrt(x)

    outside, inside = xg.compile(lambda x: np.sqrt(x)), xg.compile(careful)
    for _ in range(5):
        outside(array([1.0])), inside(array([1.0]))
    assert outside.explain().variants == 1
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        outside(array([-1.0]))
    with pytest.raises(FloatingPointError):
        inside(array([-1.0]))


class Mode(enum.Enum):
    SOFT = 2

    @property
    def gain(self):
        return self.value * 2


@dataclasses.dataclass
class Config:
    width: int = 4
    verbose: bool = False


Output = namedtuple("Output", "loss rate")


@pytest.mark.parametrize("array", [np.asarray, xg.tensor])
@pytest.mark.filterwarnings("error")
def test_an_ordinary_step_compiles_with_output_that_is_switched_off(array):
    model, config, log = nn.Linear(4, 1), Config(), logging.getLogger("step")
    optimizer = optim.Adam(model.parameters())
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda i: 0.9**i)
    table = functools.cache(lambda n: np.linspace(0, 1, n))

    def step(x):
        from math import tau

        optimizer.zero_grad()
        with np.errstate(divide="ignore"):
            noise = np.random.default_rng(0).normal(size=4) * scipy.special.erf(tau)
        gain = functools.reduce(operator.mul, sorted([2, math.sqrt(2)])) * Mode.SOFT.gain
        loss = (model(x * table(dataclasses.replace(config).width) + noise) * gain).sum()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if config.verbose:
            print(time.time(), datetime.datetime.now(), loss.item(), file=sys.stderr)
            log.info("stepped")
        return Output(loss, f"{gain:.1f}")

    f = xg.compile(step)
    for _ in range(6):
        f(array(np.ones((2, 4))))
    assert f.explain().variants == 1


def test_profilers_and_debuggers_go_on():
    def step(x):
        return x * 2

    def later():
        pass

    with cProfile.Profile() as profile:
        f = xg.compile(step)
        [f(xg.ones(1)) for _ in range(3)]
        later()
    assert "later" in pstats.Stats(profile).get_stats_profile().func_profiles
    assert f.explain().variants == 1

    for get, install in ((sys.getprofile, sys.setprofile), (sys.gettrace, sys.settrace)):
        seen, before, f = [], get(), xg.compile(step)
        install(lambda frame, event, _, seen=seen: seen.append((frame.f_code.co_name, event)))
        try:
            [f(xg.ones(1)) for _ in range(3)]
            later()
        finally:
            install(before)
        assert (seen.count(("step", "call")), seen.count(("later", "call"))) == (2, 1)
        assert f.explain().variants == 1


def test_a_class_that_is_registered_later_is_noticed():
    class Setting:
        pass

    kind, setting = abc.ABCMeta("Doubling", (), {}), Setting()
    step = xg.compile(lambda x: 2 * x if isinstance(setting, kind) else +x)
    assert [step(xg.ones(1)).item() for _ in range(4)] == [1] * 4
    assert not step.explain().eager_reason
    kind.register(Setting)
    assert step(xg.ones(1)).item() == 2
