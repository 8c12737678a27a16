"""Transforms lift by default, and code that mixes arrays with tensors keeps its meaning."""

import logging
import math
import pickle
import statistics
import sys

import numpy as np
import pandas as pd
import pytest

import xpgrad as xg
from xpgrad import nn

X = np.array([0.5, 2.0])


def legacy(x):
    buffer = np.zeros(1)
    buffer[0] = math.sin(x[0]) * x[1]
    return buffer[0]


SLOPES = np.array([math.cos(0.5) * 2, math.sin(0.5)])
HESSIAN = np.array([[-math.sin(0.5) * 2, math.cos(0.5)], [math.cos(0.5), 0]])
TRANSFORMS = {
    "grad": (lambda **o: xg.grad(legacy, **o)(X), SLOPES),
    "value_and_grad": (lambda **o: xg.value_and_grad(legacy, **o)(X)[1], SLOPES),
    "vjp": (lambda **o: xg.vjp(legacy, X, **o)[1](1.0)[0], SLOPES),
    "jvp": (lambda **o: xg.jvp(legacy, (X,), (X,), **o)[1], SLOPES @ X),
    "jacobian": (lambda **o: xg.jacobian(legacy, mode="forward", **o)(X), SLOPES),
    "hessian": (lambda **o: xg.hessian(legacy, **o)(X), HESSIAN),
    "hvp": (lambda **o: xg.hvp(legacy, **o)(X, X), HESSIAN @ X),
    "vmap": (lambda **o: xg.vmap(legacy, **o)(X[None]), [legacy(X)]),
    "gradcheck": (lambda **o: xg.gradcheck(legacy, X, **o), True),
    "checkpoint": (lambda **o: xg.grad(xg.checkpoint(legacy, **o))(X), SLOPES),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_transform_lifts_unless_told_not_to(name):
    run, expected = TRANSFORMS[name]
    np.testing.assert_allclose(run(), expected)
    with pytest.raises(xg.GradientError):
        run(lift=False)


def test_a_function_that_is_given_a_tensor_is_not_lifted():
    with pytest.raises(xg.GradientError, match=r"xg\.lift"):
        xg.grad(legacy)(xg.tensor(X))
    np.testing.assert_allclose(xg.grad(xg.lift(legacy))(xg.tensor(X)).numpy(), SLOPES)


def test_a_newer_python_differentiates_without_lifting(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 99, 0))
    np.testing.assert_allclose(xg.grad(lambda x: np.sum(x**2))(X), 2 * X)
    with pytest.raises(xg.GradientError):
        xg.grad(legacy)(X)


def answers(x):
    kinds = np.ndarray, np.floating, float
    names = "__len__", "__iter__", "detach"
    return [type(x), *(isinstance(x, k) for k in kinds), *(hasattr(x, n) for n in names)]


@pytest.mark.parametrize(
    "transform", [xg.grad, xg.hessian, lambda f: lambda x: xg.vmap(f)(x[None])]
)
def test_type_tests_see_arrays_and_tensors_as_the_plain_call_does(transform):
    model, scale, seen = nn.Linear(2, 2), xg.tensor(3.0), []

    def program(x):
        out = model(x)
        values = x, x[0], x * 2, np.sin(x), x.sum(), model.weight, scale, out, out[0], out.T
        values += x * scale, np.sin(out), out.sum(), np.asarray(xg.ones(2)), xg.ones(2) > 0
        seen.append([*map(answers, values)])
        return out.sum()

    program(X)
    transform(program)(X)
    assert seen[1] == seen[0]


def test_tensors_beside_arrays_keep_their_methods():
    weight = xg.tensor(3.0, requires_grad=True)

    def program(x):
        mask = (x > 1).to(xg.float64).detach()
        assert type(weight.item()) is float
        assert x.device == weight.device
        return (xg.sin(x) * mask).sum() * weight.item() + x.detach().numpy()[0] * x[0]

    gradient = xg.grad(program)(X)
    assert type(gradient) is np.ndarray
    np.testing.assert_allclose(gradient, [0.5, 3 * math.cos(2)])


def test_an_unmapped_table_is_an_array():
    def program(i, table):
        assert type(table) is type(table * 2) is type(table[1:]) is np.ndarray
        return table[i] * math.sqrt(table[1])

    assert xg.vmap(program, (0, None))(np.arange(2), X**2).tolist() == [0.5, 8]


def test_a_python_float_raises_its_errors_only_for_code_that_catches_them():
    def careful(x):
        try:
            return x.shape[0] * x
        except AttributeError:
            return 5 * x

    assert xg.grad(careful)(1.0) == 5
    assert xg.grad(lambda x: (x * x).sum())(3.0) == 6
    with np.errstate(all="ignore"):
        assert xg.grad(lambda x: 1 / x)(0.0) == -np.inf


def test_a_numpy_scalar_takes_no_item():
    def program(x):
        total = x.sum()
        try:
            total[...] = 0
        except TypeError:
            return total
        return 0 * total

    assert xg.grad(program)(X).tolist() == [1, 1]


class Particle:
    def __init__(self, position):
        self.position = position

    def step(self, rate=0.5):
        return math.tanh(self.position * rate)

    def get(self, key):
        return float(self.position) + key


def test_call_sites_follow_changes_of_callee_class_and_operand():
    class Local(Particle):
        pass

    def program(x):
        total, table = 0.0, {0: 1.0}
        Local.step = Particle.step
        for i in range(12):
            value = x[0] if i % 3 == 2 else i / 7
            item = Local(value)
            if i == 4:
                item.step = lambda: 7.0
            if i == 7:
                Local.step = lambda self: math.exp(self.position)
            total += item.step() + (math.sin, abs, math.cos)[i // 4](value)
            total += (item if i % 2 else table).get(0 if i else False) * min(value, 0.9, 2)
        return total

    slope = (program(X + 1e-6) - program(X - 1e-6)) / 2e-6
    value, gradient = xg.value_and_grad(program)(X)
    np.testing.assert_allclose([value, gradient[0]], [program(X), slope], 1e-7)


def test_an_untraced_loop_calls_no_hooks():
    def program(x, steps):
        particle, items, table = Particle(1.0), [], {}
        for i in range(steps):
            particle.position = particle.step() + math.sin(i) + X[0] * np.exp(0.5)
            items.append(table.get(i, 0))
            table[i] = items[-1] + len(items) if i not in table else 0
        return x

    def hook_calls(steps):
        files = []
        sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code))
        xg.grad(program)(1.0, steps)
        sys.setprofile(None)
        return sum("xpgrad" in code.co_filename and code.co_name != "step" for code in files)

    hook_calls(1000)
    assert hook_calls(200) <= hook_calls(100) + 4  # the header checks ever more rarely for heat


def test_code_that_looks_at_its_callers_frame_finds_the_users(caplog):
    def program(x):
        limit = 1  # noqa: F841
        logging.getLogger().warning("here")
        return x * len(pd.DataFrame({"a": [1, 2, 3]}).query("a > @limit"))

    assert xg.grad(program)(1.0) == 2
    assert caplog.records[0].funcName == "program"


def test_a_comparison_of_floats_has_numpys_methods():
    assert xg.grad(lambda x: x * (x > 0).astype(float) + x * (x > 0).all())(1.0) == 2


def test_numba_gets_the_bytecode_that_the_user_wrote():
    numba = {"__name__": "numba.decorators"}  # like Numba's, this decorator reads the constants
    exec("def njit(function): return function.__code__.co_consts", numba)

    def program(x):
        @numba["njit"]
        def constants(n):
            return abs(n) + 2.5

        return (lambda: x)() * len(constants) * constants[-1]

    assert xg.grad(program)(1.0) == program(1.0)


def test_a_function_can_be_pickled():
    def program(x):
        return x * pickle.loads(pickle.dumps(statistics.mean))([1, 3])

    assert xg.grad(program)(1.0) == 2


def test_ctrl_c_leaves_no_mode_switched_on():
    def interrupted(x):
        xg.no_grad().__enter__()  # as if Ctrl-C came before the block's `try`
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        xg.grad(interrupted)(1.0)
    assert (xg.tensor(1.0, requires_grad=True) * 2).requires_grad
