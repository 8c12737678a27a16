"""Programs on a GPU: generated kernels equal eager code, and a CUDA graph is never stale."""

import cupy
import numpy as np
import pytest
from emulator import cublas
from support.compiled_cases import (
    EXHAUSTIVE,
    FIXED,
    assert_close,
    normal,
    random_formula,
    recordable,
    with_gradients,
)
from support.cuda_fusion import CASES, draws, graph_of
from support.programs import random_program

import xpgrad as xg
from xpgrad.adapters.cupy import copies, epilogues
from xpgrad.compiler.capture import capture
from xpgrad.compiler.cuda.printer import cuda_source
from xpgrad.compiler.program import build
from xpgrad.core.devices import as_device
from xpgrad.core.dtypes import float64, uint64
from xpgrad.core.graph import Graph, Instruction, ScalarInput, Var
from xpgrad.core.trees import tree_leaves
from xpgrad.nn import functional as F
from xpgrad.ops.optimizer_steps import sgd_update
from xpgrad.ops.pointwise import multiply
from xpgrad.ops.threefry import random_bits


def assert_like_eager(found, function, *arrays):
    expected = function(*map(xg.asarray, arrays))
    for i, (x, y) in enumerate(zip(tree_leaves(found), tree_leaves(expected), strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = cupy.asnumpy(x), y.numpy()
        tolerance = {2: 1e-2, 4: 1e-5, 8: 1e-12}[x.itemsize] if x.dtype.kind in "fV" else 0
        if tolerance:
            x, y = x.astype(float), y.astype(float)
            np.testing.assert_allclose(x, y, tolerance, tolerance / 10, err_msg=f"result {i}")
        else:
            np.testing.assert_array_equal(x, y, f"result {i}")


def program_for(function, *arrays, donated=None):
    with np.errstate(all="ignore"):
        return build(capture(function, *arrays), donated)


@pytest.mark.parametrize("name", CASES)
def test_generated_kernels_equal_eager_code(name, order):
    function, arrays = CASES[name][0], list(map(cupy.asarray, CASES[name][1]))
    program = program_for(function, *arrays)
    for _ in range(2):
        assert_like_eager(program(*arrays), function, *arrays)
    description = program.describe()
    assert description.runs_on == "one CUDA graph"
    assert not description.adapter_steps
    assert ("// finish" in description.source) == name.startswith("long")


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :8].T, lambda x: x[::-1, ::-2], lambda x: x[:, 1:9], lambda x: x[:, 4:12]],
)
def test_operands_are_read_as_they_lie(view):
    function, (x, y) = CASES["rows"][0], map(cupy.asarray, draws((8, 16), (8, 8)))
    program = program_for(function, y, y)
    for first in (y, y, view(x), view(x), y):
        assert_like_eager(program(first, y), function, first, y)


def check_replays(function, draw):
    program = program_for(function, *map(cupy.asarray, draw(0)))
    for seed in (1, 2, 3):
        found = program(*map(cupy.asarray, draw(seed)))
        with np.errstate(all="ignore"):
            wanted = function(*(xg.asarray(x, device="cuda") for x in draw(seed)))
        for a, b in zip(tree_leaves(found), tree_leaves(wanted), strict=True):
            assert_close(cupy.asnumpy(a), xg.asarray(b).numpy())
    assert "capture failed" not in program.describe().runs_on


@pytest.mark.parametrize("case", FIXED[:: 1 if EXHAUSTIVE else 12], ids=lambda case: case.name)
def test_op_table(case):
    with np.errstate(all="ignore"):
        function = recordable(case)
    check_replays(function, case.arrays)


@pytest.mark.parametrize("seed", range(12 if EXHAUSTIVE else 3))
def test_random_formulas(seed):
    check_replays(*random_formula(3 * seed + seed % 2)[1:])  # the largest are too slow to emulate


@pytest.mark.parametrize("seed", range(40 if EXHAUSTIVE else 6))
def test_random_views_and_writes(seed):
    program, shapes = random_program(seed)

    def function(*arrays):
        with xg.use("cuda"):
            return program(xg, *arrays)

    check_replays(with_gradients(function), normal(*shapes, dtype="float64"))


def test_channels_last_stays_so():
    x, bias = map(cupy.asarray, draws((2, 3, 5, 8), (8, 1, 1)))
    x = x.transpose(0, 3, 1, 2)
    assert program_for(lambda x, bias: xg.exp(x + bias), x, bias)(x, bias).strides == x.strides


def test_results_are_never_overwritten_and_inputs_may_move():
    def function(x, y):
        return x * y, x, x.T, x * y

    arrays = list(map(cupy.asarray, draws(*[(3, 4)] * 7)))
    program = program_for(function, *arrays[:2])
    pairs = [(arrays[i], arrays[0 if i < 5 else 1]) for i in (0, 0, 1, 2, 3, 4, 5, 6, 6)]
    kept = [program(*pair) for pair in pairs]
    for found, pair in zip(kept, pairs, strict=True):
        assert_like_eager(found, function, *pair)
    addresses = [x.data.ptr for x in (*arrays, *tree_leaves(kept))]
    assert len(set(addresses)) == len(addresses)


def test_a_replay_is_a_graph_and_a_copy_of_its_results(emulated):
    x, w = map(cupy.asarray, draws((4, 8), (8, 8)))
    program = program_for(xg.grad(lambda w, x: xg.tanh(x @ w).sum()), w, x)
    program(w, x), program(w, x)
    with emulated.waits() as waits, emulated.launches() as launches:
        program(w, x)
    assert (launches, waits) == (["graph", "copy_many"], [])


def test_many_copies_of_any_size_and_layout(order):
    rng = np.random.default_rng(0)
    shapes = [(0, 3), (1, 1), (130, 257), *[(3, n) for n in range(copies.MAX_COPIES)]]
    sources = [cupy.asarray(rng.integers(99, size=shape, dtype=np.int8)) for shape in shapes]
    sources += [sources[2].T, sources[2][1:]]
    targets = [cupy.zeros(x.shape, x.dtype) for x in sources]
    copies.copy_all(zip(targets, sources, strict=True))
    for to, source in zip(targets, sources, strict=True):
        np.testing.assert_array_equal(to.get(), source.get())


def test_an_input_that_stops_changing_loses_its_buffer(emulated, monkeypatch):
    monkeypatch.setattr("xpgrad.compiler.cuda.program.STABLE_CALLS", 2)
    states = [cupy.zeros(3) for _ in range(3)]
    program = program_for(lambda x: x + 1, states[0], donated={0: 0})
    for x in (*states, *[states[2]] * 4):
        with emulated.launches() as launches:
            assert program(x) is x
    assert launches == ["graph"]
    assert [x.get()[0] for x in states] == [1, 1, 5]


def test_donated_inputs_may_swap():
    x, y = cupy.zeros(3), cupy.ones(3)
    program = program_for(lambda x, y: [y[::-1], x + 5], x, y, donated={0: 0, 1: 1})
    state = [x, y]
    for _ in range(4):
        state = program(*state)
    assert state[0] is x and state[1] is y
    assert (x.get().tolist(), y.get().tolist()) == ([10] * 3, [11] * 3)


def test_numbers_are_read_at_each_launch():
    gpu, w = as_device("cuda"), cupy.ones(5, np.float32)
    rate, seed, offset = (
        ScalarInput((), float64, gpu),
        *(ScalarInput((), uint64, gpu) for _ in "ab"),
    )
    old, slope, new = (Var.like(w) for _ in range(3))
    words = Var((4,), np.dtype("uint32"), gpu)
    steps = [
        Instruction(multiply, (old, rate), {}, slope),
        Instruction(random_bits, (seed, offset), {"blocks": 2, "device": gpu}, words),
        Instruction(
            sgd_update, (old, slope, None, rate, 0.0, 1.0, 0.0), {"nesterov": False}, (new, None)
        ),
    ]
    program, expected = build(Graph([old, rate, seed, offset], {}, steps, [new, words]), {0: 0}), 1
    for numbers in [(0.5, 1, 0), (0.25, 1, 2), (0.75, 2**64 - 1, 2**40), (0.0, 3, 3)]:
        found, bits = program(w, *numbers)
        expected *= 1 - numbers[0] ** 2
        assert found is w and w.get().tolist() == [expected] * 5
        on_host = random_bits(*numbers[1:], blocks=2, device=as_device("cpu"))
        np.testing.assert_array_equal(bits.get(), on_host)
    assert program.describe().runs_on == "one CUDA graph"


def test_a_gradient_that_is_another_parameter_is_read_before_its_update():
    a, b = cupy.ones(5), cupy.full(5, 3.0)
    old, new = ([Var.like(a), Var.like(b)] for _ in range(2))
    steps = [
        Instruction(
            sgd_update,
            (old[i], old[1 - i], None, 1.0, 0, 1, 0),
            {"nesterov": False},
            (new[i], None),
        )
        for i in range(2)
    ]
    build(Graph(old, {}, steps, new), {0: 0, 1: 1})(a, b)
    assert (a.get()[0], b.get()[0]) == (-2, 2)


@pytest.mark.parametrize(
    ("route", "function", "cause"),
    [
        ("cupy", lambda x: x @ x + 1, "the capture failed"),
        ("cublas", lambda x: xg.linalg.inv(x) * 2, "inv may wait"),
        ("cublas", lambda x: xg.sort(x * 2), "sort may wait"),
        ("cublas", lambda x: ((x * 2).to("cpu") + 1).to("cuda"), "uses another device"),
    ],
    indirect=["route"],
)
def test_what_cannot_be_captured_is_launched_plainly(route, function, cause):
    arrays = list(map(cupy.asarray, draws(*[(3, 3)] * 3)))
    program = program_for(function, arrays[0])
    for x in arrays:
        assert_like_eager(program(x), function, x)
    assert cause in program.describe().runs_on


def test_uploads_come_before_the_graph():
    def function(x):
        return xg.exp((x + 1).to("cuda")), x * 2

    arrays = draws(*[(3,)] * 4)
    program = program_for(function, arrays[0])
    for x in arrays:
        assert_like_eager(program(x), function, x)
    assert program.describe().runs_on == "one CUDA graph"


def test_another_gpu_and_other_streams(emulated):
    with cupy.cuda.Device(1):
        x = cupy.ones(3)
    program = program_for(lambda x: x * 2, x)
    for _ in range(3):
        with cupy.cuda.Device(1), cupy.cuda.Stream():
            assert program(x).get().tolist() == [2] * 3
        assert program(x).device.id == 1


@pytest.mark.parametrize("route", ["cublas"], indirect=True)
def test_the_tf32_switch_reaches_a_captured_product(route, emulated):
    x = cupy.full((4, 4), 1 + 2**-15, np.float32)
    program = program_for(lambda x: x @ x, x)
    try:
        for allowed in (False, False, True, True, False):
            xg.cuda.set_tf32(allowed)
            assert (program(x).get()[0, 0] == 4) == allowed
    finally:
        xg.cuda.set_tf32(False)


@pytest.mark.parametrize("route", ["cublas"], indirect=True)
@pytest.mark.parametrize("relu", [np.maximum, np.fmax])
def test_an_epilogue_keeps_nan(route, relu, monkeypatch):
    def function(x, w, b):
        return F.gelu(F.linear(F.relu(F.linear(x, w, b)), w, b), approximate="tanh")

    monkeypatch.setattr(cublas.Light, "relu", relu)
    epilogues._plan.cache_clear()
    arrays = list(map(cupy.asarray, draws((4, 8), (8, 8), (8,))))
    arrays[0][1, 2] = np.nan
    program = program_for(function, *arrays)
    for _ in range(2):
        assert_like_eager(program(*arrays), function, *arrays)
    assert [step.name for step in program.describe().graph.steps] == ["activated_affine"] * 2
    epilogues._plan.cache_clear()


def test_the_source_needs_no_gpu():
    function, arrays = CASES["rows"][0], list(map(cupy.asarray, CASES["rows"][1]))
    program = program_for(function, *arrays)
    program(*arrays)
    assert cuda_source(graph_of("rows")) == program.describe().source
