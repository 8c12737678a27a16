"""Data as users have it, and the errors for data and shapes that do not fit."""

import operator

import numpy as np
import pandas as pd
import pytest

import xpgrad as xg

TABLE = np.array([[1.0, 2.0], [3.0, 4.0]])


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "list": TABLE.tolist(),
    "rows": list(TABLE),
    "frame": pd.DataFrame(TABLE),
    "mixed frame": pd.DataFrame({"a": [1, 3], "b": pd.array([2.0, 4.0], "Float64")}),
    "fortran": np.asfortranarray(TABLE),
    "backwards": TABLE[::-1, ::-1].copy()[::-1, ::-1],
    "spaced": np.repeat(TABLE, 3, 1)[:, ::3],
    "read-only": np.broadcast_to(TABLE, (2, 2)),
    "big-endian": TABLE.astype(">f8"),
    "unaligned": unaligned(TABLE),
    "objects": TABLE.astype(object),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_is_an_array(form, other_device):
    data, x = FORMS[form], xg.ones((2, 2), requires_grad=True)
    for tensor in (xg.tensor(data), xg.asarray(data), xg.asarray(data, device=other_device)):
        assert (tensor.dtype, tensor.tolist()) == (xg.float64, TABLE.tolist())
        tensor[0] = 0
    (data * x + x * data + xg.matmul(data, x) * 0).sum().backward()
    assert x.grad.tolist() == (2 * TABLE).tolist()
    gradient = xg.grad(lambda y: xg.sum(xg.square(xg.asarray(y))))(data)
    assert np.asarray(gradient).tolist() == (2 * TABLE).tolist()


@pytest.mark.parametrize(
    "name",
    ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lt", "ge", "eq", "ne"],
)
@pytest.mark.parametrize("kind", [np.array, list, tuple, pd.Series])
def test_raw_data_works_on_either_side(name, kind):
    function, numbers = getattr(operator, name), [3.0, 2.0]
    x = xg.tensor([2.0, 2.0], requires_grad=True)
    if (name, kind) != ("matmul", pd.Series):  # Series.dot reads its operand as a plain array
        left = function(kind(numbers), x)
        assert type(left) is xg.Tensor
        assert left.tolist() == function(np.array(numbers), x.numpy()).tolist()
    assert function(x, kind(numbers)).tolist() == function(x.numpy(), np.array(numbers)).tolist()


def test_series_ranges_and_numpys_scalars_are_indices():
    x = xg.arange(5) * 10
    assert x[pd.Series([3, 1])].tolist() == x[range(3, 0, -2)].tolist() == [30, 10]
    assert x[pd.Series([True, False, False, False, True])].tolist() == [0, 40]
    assert x[np.uint8(2)].item() == x[xg.tensor(2)].item() == 20
    assert x[xg.tensor(3) :].tolist() == [30, 40]


def test_lists_of_tensors_stay_differentiable(device):
    x = xg.tensor([2.0, 3.0], device=device, requires_grad=True)
    matrix = xg.asarray([[x[0], 1], [np.float64(0), x[0] * x[1]]])
    matrix.sum().backward()
    assert (matrix.tolist(), x.grad.tolist()) == ([[2, 1], [0, 6]], [4, 2])


def test_a_new_leaf_is_cut_from_the_tensor_that_it_copies():
    x = xg.ones(2, requires_grad=True)
    y = xg.tensor(x * 2, requires_grad=True)
    y.sum().backward()
    assert (y.is_leaf, y.grad.tolist(), x.grad) == (True, [1, 1], None)


@pytest.mark.parametrize(
    "make",
    [
        lambda xp: xp.asarray([1, 2.5]),
        lambda xp: xp.asarray([2**63]),
        lambda xp: xp.asarray([2**70], dtype="float64"),
        lambda xp: xp.asarray([1.9, -1.9], dtype="int8"),
        lambda xp: xp.asarray([]),
        lambda xp: xp.full((2, 1), True),
        lambda xp: xp.full(2, [1, 2], "float32"),
        lambda xp: xp.zeros((), "bool"),
        lambda xp: xp.ones(2, complex),
        lambda xp: xp.arange(5, -2, -3),
        lambda xp: xp.arange(0, 1, 0.3),
        lambda xp: xp.arange(np.int64(3), dtype="float32"),
        lambda xp: xp.arange(xp.asarray(3)),
        lambda xp: xp.linspace(0, 1, 3, endpoint=False),
        lambda xp: xp.eye(2, 3, k=1),
    ],
)
def test_creation_matches_numpy(make, device):
    with xg.use(device):
        tensor, array = make(xg), make(np)
    assert (tensor.dtype, tensor.device, tensor.tolist()) == (array.dtype, device, array.tolist())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: xg.tensor([[1], [1, 2]]), xg.ShapeError, "differ in shape"),
        (lambda x: xg.tensor([1, None]), TypeError, "None"),
        (lambda x: xg.tensor([1, None], "float32"), TypeError, "None"),
        (lambda x: xg.tensor(["1"], "float32"), TypeError, "'1'"),
        (lambda x: xg.tensor([1j], "float32"), TypeError, "complex"),
        (lambda x: xg.tensor(pd.DataFrame({"a": [1], "b": ["two"]})), TypeError, "'two'"),
        (lambda x: xg.tensor(np.ma.array([1], mask=[True])), TypeError, "mask"),
        (lambda x: xg.tensor([300], "int8"), OverflowError, "300"),
        (lambda x: xg.tensor([1], "U3"), TypeError, "U3"),
        (lambda x: xg.zeros(2, object), TypeError, "object"),
        (lambda x: x.astype("datetime64[s]"), TypeError, "datetime64"),
        (lambda x: xg.asarray([1], copy=False), ValueError, "copy"),
        (lambda x: xg.zeros((2, -1)), xg.ShapeError, "negative"),
        (lambda x: xg.eye(-1), xg.ShapeError, "negative"),
        (lambda x: xg.tensor([2**70]), OverflowError, "64 bits"),
        (lambda x: xg.where(True, None, x), TypeError, "None"),
        (lambda x: xg.tensordot(x, x, -1), xg.ShapeError, "-1"),
        (lambda x: xg.arange(x[0, 0]), xg.GradientError, "detach"),
        (lambda x: xg.einsum("i"), TypeError, "arrays"),
        (lambda x: x + "a", TypeError, "str"),
        (lambda x: xg.add(x, None), TypeError, "None"),
        (lambda x: x + xg.ones(2), xg.ShapeError, r"add.*\(2, 3\) and \(2,\)"),
        (lambda x: xg.where(x > 0, x.T, 0), xg.ShapeError, r"where.*\(3, 2\)"),
        (lambda x: xg.vmap(xg.add)(x, x[:, :2]), xg.ShapeError, r"\(3,\) and \(2,\)"),
        (lambda x: x @ x, xg.ShapeError, r"\(2, 3\) and \(2, 3\)"),
        (lambda x: x @ 2, xg.ShapeError, r"\(2, 3\) and \(\)"),
        (lambda x: xg.matmul(x, 2), xg.ShapeError, r"\(2, 3\) and \(\)"),
        (lambda x: x.reshape(4, -1), xg.ShapeError, "6 elements"),
        (lambda x: x.sum(2), xg.ShapeError, "Axis 2"),
        (lambda x: x.sum((0, -2)), xg.ShapeError, "twice"),
        (lambda x: x[:0].max(), xg.ShapeError, "empty"),
        (lambda x: x.squeeze(0), xg.ShapeError, "not 1"),
        (lambda x: xg.concat([x, x.T]), xg.ShapeError, r"\(2, 3\), \(3, 2\)"),
        (lambda x: xg.stack([x, x.T]), xg.ShapeError, r"\(2, 3\), \(3, 2\)"),
        (lambda x: xg.einsum("ij,jk", x, x), xg.ShapeError, r"\(2, 3\)"),
        (lambda x: xg.einsum("ii", x[:1]), xg.ShapeError, "equal lengths"),
        (lambda x: xg.einsum("ij->k", x), xg.ShapeError, "ij->k"),
        (lambda x: xg.einsum("ij,jk", x), xg.ShapeError, "ij,jk"),
        (lambda x: xg.einsum("ij->ji", x[0]), xg.ShapeError, r"\(3,\)"),
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError, r"\(2,\) and \(3,\)"),
        (lambda x: x[[2]], IndexError, "2"),
        (lambda x: x[np.array([2**64 - 1], np.uint64)], IndexError, "out of bounds"),
        (lambda x: x.take(np.array([2**64 - 1], np.uint64)), IndexError, "out of bounds"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(xg.ones((2, 3), requires_grad=True))
