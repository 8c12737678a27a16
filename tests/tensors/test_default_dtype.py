"""`xg.set_default_dtype`, and the warning that points to it."""

import pickle
import warnings

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn


@pytest.fixture(autouse=True)
def restored():
    yield
    xg.set_default_dtype(None)


@pytest.mark.parametrize("dtype", [xg.float32, xg.float64])
def test_new_tensors_and_layers_follow_it(dtype):
    xg.set_default_dtype(dtype)
    made = [
        xg.zeros(2), xg.ones(2, None), xg.empty(2), xg.eye(2), xg.full(2, 0.5), xg.tensor([]),
        xg.tensor([[1, 2], (3, 0.5)], requires_grad=True), xg.asarray(0.5), xg.arange(0, 1, 0.5),
        xg.linspace(0, 1, 3), xg.random.random(2), xg.random.normal(), xg.random.uniform(0, 1),
        nn.Parameter(1), nn.Linear(1, 1).weight, nn.BatchNorm1d(1).running_var, xg.tensor(1j).real,
    ]  # fmt: skip
    assert [x.dtype for x in made] == [dtype] * len(made)
    info = xg.__array_namespace_info__()
    assert xg.get_default_dtype() == info.default_dtypes()["real floating"] == dtype


def test_what_it_leaves_alone():
    xg.set_default_dtype("float32")
    kept = [xg.zeros(2, float), xg.tensor(np.ones(2)), xg.tensor([np.float64(1)])]
    assert {x.dtype for x in kept} == {xg.float64}
    assert {x.dtype for x in (xg.arange(2), xg.tensor([1]), xg.full(2, 1))} == {xg.int64}

    def numpy_code(x):
        filled = np.zeros(2)
        filled[0] = x
        return (filled * np.linspace(x, 1, 2) * np.array([0.1, x])).sum()

    assert xg.grad(numpy_code)(0.3) == pytest.approx(0.06, rel=1e-14)
    with pytest.raises(TypeError, match="float32 or float64"):
        xg.set_default_dtype(xg.int32)
    for function in (xg.zeros, xg.random.normal):
        assert pickle.loads(pickle.dumps(function)) is function


def test_a_compiled_function_follows_it():
    compiled, x = xg.compile(lambda x: x + xg.ones(2)), xg.zeros(2, xg.float32)
    for dtype in (None, xg.float32, None):
        xg.set_default_dtype(dtype)
        assert {compiled(x).dtype for _ in range(3)} == {xg.get_default_dtype()}
    assert compiled.explain().variants == 2


def test_mixed_parameters_warn_once():
    warnings.simplefilter("error")
    models = [nn.Sequential(nn.Linear(2, 2)) for _ in range(2)]
    for model in models:
        model[0].gain = nn.Parameter(xg.ones(2))
    with pytest.warns(UserWarning, match=r"0\.gain.*set_default_dtype") as caught:
        models[0].parameters(), models[0].parameters(), models[0][0].parameters()
    assert [warning.filename for warning in caught] == [__file__]
    assert {p.dtype for p in models[1].float().parameters()} == {xg.float32}
