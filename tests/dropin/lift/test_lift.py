import ctypes
import gc
import logging
import math
import re
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from support.lifted_programs import PROGRAMS, START, TABLE

import xpgrad as xg
from xpgrad.dropin.lift import rewritten_functions
from xpgrad.dropin.shadows import SHADOWS


def slopes(function, x, h=1e-6):
    return np.array([function(x + e) - function(x - e) for e in h * np.eye(len(x))]) / (2 * h)


def assert_gradient(function, x=START, rtol=1e-6):
    value, gradient = xg.value_and_grad(function)(x)
    np.testing.assert_allclose(value, function(x.copy()), rtol=1e-12)
    np.testing.assert_allclose(gradient, slopes(function, x), rtol=rtol, atol=1e-7)


@pytest.fixture(autouse=True)
def no_shadow_is_left():
    yield
    assert not SHADOWS


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_has_the_gradient_of_the_plain_function(name):
    assert_gradient(PROGRAMS[name])


@pytest.mark.parametrize("name", PROGRAMS)
def test_fast_paths_change_nothing(name, monkeypatch):
    monkeypatch.setattr(rewritten_functions, "HOT_CALLS", 1)
    xg.grad(PROGRAMS[name])(START)
    assert_gradient(PROGRAMS[name])


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_plain_arrays_a_lifted_program_is_unchanged(name):
    lifted, plain = xg.lift(PROGRAMS[name])(START.copy()), PROGRAMS[name](START.copy())
    assert (type(lifted), lifted) == (type(plain), plain)


@pytest.mark.parametrize("name", PROGRAMS)
def test_forward_mode_and_the_tape_agree_with_grad(name):
    lifted, direction = xg.lift(PROGRAMS[name]), np.array([1.0, -2.0, 0.5])
    gradient = xg.grad(lifted)(START)
    np.testing.assert_allclose(xg.jvp(lifted, (START,), (direction,))[1], gradient @ direction)
    leaf = xg.tensor(START, requires_grad=True)
    lifted(leaf).backward()
    np.testing.assert_allclose(leaf.grad.numpy(), gradient, atol=1e-12)


WITHOUT_BRANCHES = [
    "buffer_by_elements",
    "views_taken_before_the_write",
    "conversions",
    "lists_as_arrays",
    "classes",
]


@pytest.mark.parametrize("name", WITHOUT_BRANCHES)
def test_second_derivatives_and_vmap(name):
    lifted = xg.lift(PROGRAMS[name])
    np.testing.assert_allclose(xg.hessian(lifted)(START), slopes(xg.grad(lifted), START), atol=1e-6)
    batch = np.stack([START, 1.1 * START])
    np.testing.assert_allclose(xg.vmap(xg.grad(lifted))(batch), [*map(xg.grad(lifted), batch)])
    np.testing.assert_allclose(xg.vmap(lifted)(batch), [*map(PROGRAMS[name], batch)])


@pytest.mark.parametrize("name", [*WITHOUT_BRANCHES, "masks_and_index_arrays", "swapping_buffers"])
def test_plain_arrays_follow_the_input_to_its_device(name, other_device):
    gradient = xg.grad(xg.lift(PROGRAMS[name]))(xg.asarray(START, device=other_device))
    assert gradient.device == other_device
    np.testing.assert_allclose(gradient.numpy(), slopes(PROGRAMS[name], START), atol=1e-6)


@pytest.mark.parametrize("seed", range(60))
def test_any_view_of_a_buffer_is_written_and_read_as_in_numpy(seed):
    def random_view(array, rng):
        for _ in range(3):
            steps = rng.choice([1, 1, 2, -1, -2], array.ndim)
            starts = [
                rng.integers(n // 2 + 1) if s > 0 else None
                for n, s in zip(array.shape, steps, strict=True)
            ]
            array = array[tuple(map(slice, starts, [None] * array.ndim, steps))]
            array = array.transpose(rng.permutation(array.ndim))
            if array.ndim > 1 and array.size and rng.random() < 0.3:
                array = array[-1]
        return array

    def program(x):
        rng = np.random.default_rng(seed)
        root = rng.random(130)
        whole = (
            root[rng.integers(10) :][:120].reshape(4, 5, 6) if seed % 2 else root.reshape(10, 13)
        )
        views = [random_view(whole, rng) for _ in x]
        for view, value in zip(views, x, strict=True):
            view *= value * rng.random(view.shape)
        return np.sum(root * rng.random(130)) + sum(np.sum(view**2) for view in views)

    assert_gradient(program)


def test_float32_stays_float32_beside_a_python_float():
    def program(x):
        assert (x * float(x[0])).dtype == np.add(x, math.sin(x[0])).dtype == np.float32
        return x.sum()

    assert xg.grad(xg.lift(program))(START.astype(np.float32)).dtype == np.float32


def test_a_python_float_as_input_is_one_inside():
    assert xg.grad(xg.lift(lambda x: x * x if type(x) is float else 0 * x))(3.0) == 6


# Arrays that outlive the call


def test_an_array_from_before_the_call_takes_part_and_keeps_its_values():
    work = np.zeros((2, 3))
    row = work[1]

    def program(x):
        work[1] = x**2
        return row.sum()

    np.testing.assert_allclose(xg.grad(xg.lift(program))(START), 2 * START)
    np.testing.assert_array_equal(work, [np.zeros(3), START**2])
    assert work.flags.writeable
    xg.vmap(xg.lift(program))(TABLE)
    np.testing.assert_array_equal(row, TABLE[-1] ** 2)


def test_an_array_carries_its_gradient_from_one_lifted_call_to_the_next():
    state = np.ones(3)
    step, read = xg.lift(lambda x: state.__imul__(x)), xg.lift(lambda: state.sum())

    def program(x):
        step(x), step(x)
        return read()

    np.testing.assert_allclose(xg.grad(program)(START), 2 * START)


def test_a_file_that_is_mapped_gets_its_values(tmp_path):
    def program(x):
        mapped = np.memmap(tmp_path / "numbers", float, "w+", shape=3)
        mapped[:] = 2 * x
        return mapped.sum()

    np.testing.assert_array_equal(xg.grad(xg.lift(program))(START), [2, 2, 2])
    gc.collect()
    np.testing.assert_array_equal(np.fromfile(tmp_path / "numbers"), 2 * START)


def test_an_exception_leaves_arrays_usable():
    work = np.zeros(3)

    def program(x):
        work[:2] = x[:2]
        raise KeyError("on purpose")

    with pytest.raises(KeyError, match="on purpose"):
        xg.grad(xg.lift(program))(START)
    work[2] = 1
    np.testing.assert_array_equal(work, [*START[:2], 1])


def test_cached_constants_are_plain():
    cache = {}

    def program(x):
        cache.update(ones=np.ones_like(x), signs=np.sign(x), mask=x > 0, order=x.argsort())
        return (cache["ones"] * cache["signs"] * x).sum()

    np.testing.assert_array_equal(xg.grad(xg.lift(program))(START), [1, -1, 1])
    assert {type(item) for item in cache.values()} == {np.ndarray}


def test_results_in_containers_are_handed_back_traced():
    def program(x):
        out = np.zeros(3)
        out[:] = x**2
        return {"pair": (out, [out[1:]])}

    gradient = xg.grad(lambda x: xg.lift(program)(x)["pair"][1][0].sum())(START)
    np.testing.assert_allclose(gradient, 2 * START * [0, 1, 1])


def test_a_transform_inside_lifted_code():
    def energy(y):
        out = np.zeros(1)
        out[0] = math.sin(y[0]) * y[1]
        return out

    assert_gradient(lambda x: float(xg.grad(xg.lift(energy))(x) @ x))
    inner = xg.lift(lambda x: xg.grad(energy)(x)[0])
    np.testing.assert_allclose(xg.grad(inner)(START)[1], math.cos(START[0]))


def test_a_modules_forward_is_followed():
    class Legacy(xg.nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = xg.nn.Parameter(xg.tensor(0.5))

        def forward(self, t):
            return np.array([math.exp(self.rate * t)])

    model = Legacy()
    xg.lift(xg.nn.Sequential(model))(2.0).sum().backward()
    assert model.rate.grad.item() == pytest.approx(2 * math.e)


# Refusals


def test_on_the_tape_an_array_may_not_outlive_the_call():
    work = np.zeros(3)
    with pytest.raises(xg.GradientError, match="outlives the lifted call"):
        xg.lift(work.__iadd__)(xg.tensor(START, requires_grad=True))
    np.testing.assert_array_equal(work, START)


def hand_to_c(x):
    return ctypes.c_double(x[0]).value


def hand_over_memory(x):
    return x.ctypes.data * x[0]


def hand_over_buffer(x):
    return np.frombuffer(x)[0]


def swallow(x):
    try:
        return ctypes.c_double(x[0]).value
    except Exception:
        return 0 * x[0]


@pytest.mark.parametrize("program", [hand_to_c, hand_over_memory, hand_over_buffer, swallow])
def test_compiled_code_is_refused_with_the_users_line(program):
    line = program.__code__.co_firstlineno + 1 + (program is swallow)
    place = re.escape(f"{__file__}, line {line}")
    with pytest.raises((xg.GradientError, TypeError), match=place) as caught:
        xg.grad(xg.lift(program))(START)
    assert "custom_vjp" in str(caught.value)
    assert "xg.lift" not in str(caught.value)


def test_custom_vjp_takes_the_place_of_compiled_code():
    double = xg.custom_vjp(lambda x: 2 * np.frombuffer(x.tobytes()))
    double.defvjp(lambda x: (double(x), None), lambda _, g: (2 * g,))

    def program(x):
        buffer = np.zeros(3)
        buffer += x**2
        return double(buffer).sum()

    assert_gradient(program)


def test_arrays_that_cannot_have_a_shadow_are_refused():
    def into(array):
        def program(x):
            array[0] = x[0]
            return array.sum()

        return xg.grad(xg.lift(program))(START)

    with pytest.raises(xg.GradientError, match="cannot be kept in a MaskedArray"):
        into(np.ma.zeros(3))
    with pytest.raises(xg.GradientError, match="cannot be kept in a part of an array"):
        into(np.zeros(3, [("a", float), ("b", int)])["a"])
    with pytest.raises(ValueError, match="read-only"):
        into(np.broadcast_to(1.0, 3))


def test_lift_takes_only_functions():
    with pytest.raises(TypeError, match="takes a function, not a float"):
        xg.lift(1.0)


# The world around


def test_printing_and_logging_show_numbers(capsys, caplog):
    def program(x):
        buffer = np.zeros(2)
        buffer[0] = x[0]
        print(buffer, x[1], "%.2f" % x[2], f"{x[0]:.1f}")  # noqa: UP031
        logging.getLogger().warning("%.1f", x[0])
        return x[0]

    xg.grad(xg.lift(program))(START)
    assert capsys.readouterr().out == "[0.7 0. ] -0.4 1.30 0.7\n"
    assert caplog.messages == ["0.7"]


def test_other_threads_and_the_original_are_left_alone():
    leaf, code = xg.tensor(START, requires_grad=True), hand_to_c.__code__
    started, ended, messages = threading.Event(), threading.Event(), []

    def bystander():
        started.wait()
        try:
            float(leaf[0])
        except xg.GradientError as error:
            messages.append(str(error))
        ended.set()

    def program(x):
        started.set()
        ended.wait()
        return float(x[0])

    threading.Thread(target=bystander).start()
    xg.grad(program)(START)
    assert "xg.lift" in messages[0]
    assert hand_to_c.__code__ is code


def test_a_loop_over_a_large_buffer_does_not_copy_it_at_each_step():
    def program(x):
        history = np.zeros(200_000).reshape(-1, 4)
        for t in range(1, 100):
            history[t] = np.sin(history[t - 1]) * history[t - 1] + x[t % 3]
        return history[99].sum()

    gradient = xg.grad(xg.lift(program))
    peaks = []
    for _ in range(3):  # op by op, compiling the loop, and as native code
        tracemalloc.start()
        try:
            gradient(START)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert max(peaks[0], peaks[2]) < 8 * 200_000 * 8


def test_a_transform_that_was_made_before_the_lifted_call_is_followed():
    def energy(x):
        return math.sin(x[0]) * x[1]

    expected = slopes(energy, START)
    np.testing.assert_allclose(xg.lift(xg.grad(energy))(START), expected, atol=1e-8)
    np.testing.assert_allclose(xg.grad(xg.lift(xg.checkpoint(energy)))(START), expected, atol=1e-8)


def test_pandas_beside_traced_values():
    def through_a_frame(x):
        buffer = np.zeros(2)
        buffer[0] = x[0]
        return pd.DataFrame({"a": buffer}).a.sum() + x[1]

    assert_gradient(lambda x: (pd.DataFrame(TABLE) @ x**2).sum())
    with pytest.raises(xg.GradientError, match="custom_vjp"):
        xg.grad(xg.lift(through_a_frame))(START)
