"""What one thread substitutes in a model for a while, no other thread sees."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import xpgrad as xg
from xpgrad import nn

X = xg.ones(1, dtype=xg.float32)


def weight(value):
    return xg.full((1, 1), value, dtype=xg.float32)


def unit_layer():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def meanwhile(model, action):
    """Run `action` in another thread during the model's next call. The list gets its result."""
    results = []

    def hook(*_):
        handle.remove()
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(action).result())

    handle = model.register_forward_hook(hook)
    return results


def test_other_threads_see_the_models_own_weights():
    model = unit_layer()
    own = model.weight
    seen = meanwhile(
        model, lambda: (model(X).item(), model.state_dict()["weight"].item(), model.weight is own)
    )
    assert nn.functional_call(model, {"weight": weight(5)}, X).item() == 5
    assert seen == [(1, 1, True)]
    assert "__getattribute__" not in vars(nn.Linear)


def test_another_threads_assignment_lasts():
    model = unit_layer()
    meanwhile(model, lambda: setattr(model, "weight", nn.Parameter(weight(3))))
    nn.functional_call(model, {"weight": weight(5)}, X)
    assert model.weight.item() == 3


def test_overlapping_calls_get_their_own_gradients():
    model, barrier = nn.Sequential(nn.Identity(), unit_layer()), threading.Barrier(3, timeout=60)
    model[0].register_forward_hook(lambda _, args, out: (barrier.wait(), out)[1])
    slope = xg.grad(lambda w: (nn.functional_call(model, {"1.weight": w}, X) ** 2).sum())
    with ThreadPoolExecutor(3) as pool:
        assert [g.item() for g in pool.map(slope, map(weight, (2, 3, 4)))] == [4, 6, 8]
    assert model[1].weight.item() == 1


def test_closures_nested_calls_and_copied_contexts_see_the_substitute():
    class Model(nn.Module):
        def __init__(self):
            self.a, self.b, self.calls = nn.Parameter(1.0), nn.Parameter(1.0), 0
            self.product = lambda: self.a * self.b

        def forward(self, is_outer):
            self.calls += 1
            vars(self)["note"] = is_outer
            if is_outer:
                return nn.functional_call(self, {"b": xg.tensor(3.0)}, False) + self.product()
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(contextvars.copy_context().run, self.product).result()

    model = Model()
    assert nn.functional_call(model, {"a": xg.tensor(2.0)}, True).item() == 8
    assert (model.product().item(), model.calls, model.note) == (1, 2, False)


def test_a_computed_weight_stays_in_the_call():
    model = nn.utils.weight_norm(unit_layer())
    assert nn.functional_call(model, {"weight_g": weight(5)}, X).item() == 5
    assert model.weight.item() == 1


@pytest.mark.filterwarnings("ignore:xg.compile runs")
def test_a_compiled_model_takes_substitutes():
    model = xg.compile(unit_layer())
    for value in range(2, 8):
        assert model(X).item() == 1
        assert nn.functional_call(model, {"weight": weight(value)}, X).item() == value


def test_a_compiled_function_may_substitute():
    model = unit_layer()
    call = xg.compile(lambda w: nn.functional_call(model, {"weight": w}, X) + model(X))
    assert [call(weight(value)).item() for value in range(6)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("tool", ["summary", "export"])
def test_tools_leave_other_threads_training(tool, tmp_path):
    model, x = nn.Sequential(unit_layer(), nn.Dropout()), xg.ones((2, 1), dtype=xg.float32)
    seen = meanwhile(model, lambda: (model[1].training, xg.random.random().item()))
    if tool == "summary":
        xg.viz.summary(model, x)
    else:
        pytest.importorskip("onnx")
        xg.onnx.export(model, (x,), tmp_path / "model.onnx")
    assert seen[0][0] and model[1].training
    assert xg.random.random().item() != seen[0][1]  # that thread's draw is not undone
