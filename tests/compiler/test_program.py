"""What a program promises: about memory, failures, numbers, threads, size and the cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.compiled_cases import assert_close, check_all, needs_c, normal, with_gradients
from support.derivatives import on

import xpgrad as xg
from xpgrad.adapters.numpy.build import load_generated
from xpgrad.compiler.capture import capture
from xpgrad.compiler.interpreter import Program
from xpgrad.compiler.passes.memory import Life, place
from xpgrad.compiler.passes.pipeline import optimize
from xpgrad.compiler.program import build
from xpgrad.core.devices import host
from xpgrad.core.dtypes import float64, uint64
from xpgrad.core.graph import Graph, Instruction, ScalarInput, Var
from xpgrad.nn import functional as F
from xpgrad.ops.optimizer_steps import sgd_update
from xpgrad.ops.threefry import random_bits
from xpgrad.tensors.tensor import wrap


@pytest.fixture(params=["best", "array calls"])
def make(request):
    if request.param == "best":
        return build
    return lambda graph, donated=(): Program(optimize(graph), dict(donated))


def names(graph):
    return [step.name for step in graph.steps]


def test_passes_drop_share_and_fold():
    def function(x):
        xg.cos(x)
        return xg.exp(xg.negative(-x) * 1) + xg.exp(x.detach()) ** 2 + xg.sin(xg.ones(3))

    assert names(optimize(capture(function, np.ones(3)))) == ["exp", "square", "add", "add"]


def test_algebra_keeps_nan_infinity_and_the_sign_of_zero(make):
    def function(x):
        return [x * 0, x - x, x + 0, x - -0.0, x / x, x * 0.0, x * -0.0, 0 - x, x * 1]

    x = np.array([np.nan, np.inf, -0.0, 0.0, 2.0])
    with np.errstate(all="ignore"):
        for found, wanted in zip(make(capture(function, x))(x), function(x), strict=True):
            assert repr(found) == repr(wanted)


def training(dtype="float32"):
    """Two steps of SGD, so that a label is checked after the first update."""

    def step(w, velocity, x, first, second):
        for labels in (first, second):
            g = xg.grad(lambda w, y=labels: F.cross_entropy(F.linear(x, w), y))(w)
            raw = (t._borrow() for t in (w, g, velocity))
            w, velocity = map(wrap, sgd_update(*raw, 0.1, 0.9, 1.0, 0.0, nesterov=False))
        return [w, velocity, g]

    arrays = [*normal((3, 4), (3, 4), (5, 4), dtype=dtype)(0), np.arange(5) % 3, np.arange(5) % 2]
    return capture(step, *(x.copy() for x in arrays)), arrays


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_only_donated_inputs_change_and_none_when_a_step_fails(make, dtype):
    graph, arrays = training(dtype)
    wanted = graph.run(*(x.copy() for x in arrays))
    for donated in ({}, {0: 0, 1: 1}):
        program, given = make(graph, donated), [x.copy() for x in arrays]
        with pytest.raises(IndexError, match="label 7 is out of range"):
            program(*given[:4], np.full(5, 7))
        assert all(map(np.array_equal, given, arrays))
        for found, expected in zip(program(*given), wanted, strict=True):
            assert_close(found, expected)
        assert all(map(np.array_equal, given[len(donated) :], arrays[len(donated) :]))


@needs_c
def test_donated_inputs_are_updated_in_place_unless_still_needed():
    def function(a, b, c):
        return [b + 0.5, a, c * 2]

    a, b, c = (np.full(100, float(i)) for i in (1, 2, 3))
    found = build(capture(function, a, b, c), {0: 0, 1: 1, 2: 2})(a, b, c)
    assert [x[0] for x in found] == [2.5, 1, 6]
    assert found[2] is c


def test_a_loop_sums_an_operand_that_its_result_replaces():
    def function(x):
        y = xg.sort(x)
        return xg.sort(y * 2), y.sum(), y.max()

    check_all([("replaced", function, normal((500,)))])


def test_outputs_have_memory_of_their_own(make):
    def function(x):
        y = x * 2
        return {"all": [y, y, y.T, y[0], x, x.detach(), xg.ones(2), xg.broadcast_to(y, (2, 2, 3))]}

    x = np.ones((2, 3))
    program = make(capture(function, x))
    arrays = [x, *program(x)["all"], *program(x + 1)["all"]]
    for i, a in enumerate(arrays):
        assert a.flags.writeable
        assert not any(np.shares_memory(a, b) for b in arrays[:i])
    assert [a.max() for a in arrays] == [1, 2, 2, 2, 2, 1, 1, 1, 2, 4, 4, 4, 4, 2, 2, 1, 4]


def test_inputs_of_any_layout_and_no_other_form(make):
    x = np.arange(24.0).reshape(4, 6)
    program = make(capture(lambda x, s: (x * s).sum(0), x, np.array(2.0)))
    unaligned = np.ndarray(x.shape, x.dtype, bytearray(b"." + x.tobytes()), 1)
    layouts = np.asfortranarray(x), x, x[::-1], np.broadcast_to(x[0], x.shape), unaligned
    for given in (*layouts, np.repeat(x, 2, 1)[:, ::2]):
        np.testing.assert_array_equal(program(given, np.float64(3)), (given * 3).sum(0))
    for wrong in ([x[:3], np.array(1.0)], [x.astype("int64"), np.array(1.0)], [x], [x, 1.0]):
        with pytest.raises(ValueError, match="graph takes"):
            program(*wrong)


def test_numbers_are_inputs(make):
    rate, seed = ScalarInput((), float64, host()), ScalarInput((), uint64, host())
    w = np.ones(3, "float32")
    x, new, words = Var.like(w), Var.like(w), Var.like(np.ones(4, "uint32"))
    steps = [
        Instruction(
            sgd_update, (x, x, None, rate, 0.0, 1.0, 0.0), {"nesterov": False}, (new, None)
        ),
        Instruction(random_bits, (seed, 5), {"blocks": 2, "device": host()}, words),
    ]
    program = make(Graph([x, rate, seed], {}, steps, [new, words]))
    for lr, key in [(0.25, 3), (2, 2**64 - 1)]:
        found = program(w, lr, key)
        np.testing.assert_array_equal(found[0], w - lr, strict=True)
        np.testing.assert_array_equal(found[1], random_bits(key, 5, blocks=2, device=host()))


def test_a_bad_index_raises_even_if_nothing_reads_the_result(make):
    x = np.arange(3.0)
    program = make(capture(lambda x, i: (x[i], x * 2)[1], x, np.array([0, -3])))
    np.testing.assert_array_equal(program(x, np.array([2, -1])), x * 2)
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        program(x, np.array([0, 3]))


def test_other_namespaces_replay_on_array_calls(other_device):
    (x,) = on(other_device, [np.arange(3.0)])
    program = build(capture(xg.grad(lambda x: (x**3).sum()), x.array))
    np.testing.assert_allclose(xg.asarray(program(x.array)).numpy(), [0, 3, 12])
    assert program.describe().runs_on == "array calls"


def test_a_graph_that_c_can_do_little_of_replays_on_array_calls():
    program = check_all([("complex", lambda x: xg.exp(x * 1j) * x, normal((3,)))])
    assert program.describe().runs_on == "array calls"


@needs_c
def test_an_op_with_no_generated_form_runs_inside_the_program():
    program = check_all(
        [
            (
                "solve",
                lambda a, b: xg.exp(xg.linalg.solve(a.T * 2, b[::-1]) / 99),
                normal((3, 3), (3,), dtype="float64"),
            )
        ]
    )
    described = program.describe()
    assert len(described.adapter_steps) == 1
    assert list(map(repr, described.groups)) == ["<multiply>", "<divide exp>"]
    with pytest.raises(np.linalg.LinAlgError):
        program(np.zeros((3, 3)), np.ones(3))


@needs_c
def test_loops_run_as_epilogues_and_filters_are_packed_once():
    def dense(x, w, deep):
        return F.gelu(F.linear(x, w)) + x[..., :1], xg.tanh(deep @ deep.T / 2048) * 2

    def images(x, w):
        y = xg.tanh(F.conv2d(x, w / 12, padding=1) + x)
        return F.relu(F.conv2d(y, w / 12, padding=1)), F.relu(F.conv2d(y, w / 12))

    def with_nan(seed):
        x, w = normal((4, 18, 21, 16), (16, 16, 3, 3))(seed)
        x[1, 2, 3, 4] = np.nan if seed == 2 else 0
        return [x.transpose(0, 3, 1, 2), w]

    cases = [
        ("dense", dense, normal((3, 301, 20), (300, 20), (130, 2048))),
        ("images", images, with_nan),
    ]
    source = check_all(cases, tolerance=4).describe().source
    assert source.count("with the epilogue") == 5, source.partition("// One")[2]
    assert source.count("map_copy for convolution") == 1


@needs_c
def test_a_long_loop_over_elements_needs_few_loops_and_no_copies():
    def march(x):
        y = xg.zeros(len(x))
        for i in range(1, len(x)):
            y[i] = xg.sin(y[i - 1]) * (1 / i) + x[i]
        return y

    described = check_all(
        [("march", with_gradients(march), normal((150,), dtype="float64"))]
    ).describe()
    assert described.source.count("LOOP(loop_") < 20
    assert names(described.graph).count("duplicate") < 5
    assert not described.adapter_steps


def test_threads_can_share_a_program():
    (x,) = normal((300, 300))(0)
    program = build(capture(lambda x: ((x + 1) @ x).sum(0), x))
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(program, [x * i for i in range(16)]))
    for i, result in enumerate(found):
        np.testing.assert_allclose(result, ((x * i + 1) @ (x * i)).sum(0), atol=0.01 * i * i)


@pytest.mark.parametrize("seed", range(5))
def test_buffers_that_live_together_never_overlap(seed):
    rng = np.random.default_rng(seed)
    starts = rng.integers(100, size=80)
    lives = {
        i: Life(int(rng.integers(2000)), t, t + rng.integers(20)) for i, t in enumerate(starts)
    }
    offsets, size = place(lives)
    most = 0
    for moment in range(120):
        alive = [
            (offsets[i], x.size) for i, x in lives.items() if x.size and x.first <= moment <= x.last
        ]
        end = 0
        for offset, length in sorted(alive):
            assert offset >= end
            end = offset + length
        assert end <= size
        most = max(most, sum(length for _, length in alive))
    assert size < 2 * most


SOURCE = '__attribute__((visibility("default"))) int f(void) { return 42; }'
LOAD = """
import pathlib, sys, platformdirs
from xpgrad.adapters.numpy.build import load_generated
platformdirs.user_cache_path = lambda name: pathlib.Path(sys.argv[1])
print(load_generated(sys.argv[2]).f())
"""


@needs_c
def test_the_cache_serves_several_processes_and_mends_itself(tmp_path, monkeypatch):
    def load(_):
        command = [sys.executable, "-c", LOAD, tmp_path, SOURCE]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(load, range(2))) == ["42\n"] * 2
    (entry,) = (tmp_path / "programs").iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:1000])
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
    assert load_generated(SOURCE).f() == 42
    assert entry.read_bytes() == whole
    os.utime(entry, (1, 1))
    assert load_generated(SOURCE).f() == 42
    assert entry.stat().st_mtime == 1


@needs_c
def test_a_compiler_that_has_gone_leaves_array_calls(monkeypatch):
    program = build(capture(lambda x: x * 2, np.ones(2)))
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(RuntimeWarning, match="runs on NumPy calls"):
        assert program(np.ones(2))[0] == 2
    assert program(np.zeros(2))[0] == 0
