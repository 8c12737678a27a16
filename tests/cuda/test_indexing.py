"""Gather and scatter against NumPy's, and the error slot."""

import numpy as np
import pytest
from support.cuda_kernels import FLOATS, assert_close, exact, kernel_for, normal, shifted, upload

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.adapters.cupy import error_slot
from xpgrad.nn import functional as F
from xpgrad.ops import indexing, scatter

pytestmark = pytest.mark.usefixtures("order")

DTYPES = [*FLOATS, *map(np.dtype, ("int32", "int64", "complex64", "complex128"))]
CASES = [
    ((11,), [(300,)]),
    ((7, 3), [(2, 5)]),
    ((5, 1032), [(6,)]),
    ((4, 6, 8), [(3, 1), (5,)]),
    ((4, 2, 3), [()]),
]
every_case = pytest.mark.parametrize(("shape", "index_shapes"), CASES, ids=str)


def draw(shape, index_shapes, dtype):
    rng = np.random.default_rng(0)
    indices = tuple(rng.integers(-n, n, size) for n, size in zip(shape, index_shapes, strict=False))
    table = normal(shape, np.float64, scale=9).astype(dtype)
    update = normal(table[indices].shape, np.float64, seed=1, scale=9).astype(dtype)
    if dtype.kind == "c":
        table, update = table * (1 + 2j), update * (2 - 1j)
    return table, update, indices


@every_case
@pytest.mark.parametrize("dtype", [*DTYPES, np.dtype(bool), np.dtype("int8")], ids=str)
@pytest.mark.parametrize("layout", [np.asarray, shifted, np.flip])
def test_gather_and_assignment(shape, index_shapes, layout, dtype):
    table, update, indices = draw(shape, index_shapes, dtype)
    table = layout(table)
    found = kernel_for(scatter.gather)(table, *indices).get()
    np.testing.assert_array_equal(found, table[indices], strict=True)
    found = kernel_for(scatter.scatter)(table, update, *indices, add=False).get()
    table[indices] = update  # the last of repeated writes wins
    np.testing.assert_array_equal(found, table, strict=True)


@every_case
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scatter_add(shape, index_shapes, dtype):
    table, update, indices = draw(shape, index_shapes, dtype)
    found, expected = kernel_for(scatter.scatter)(table, update, *indices, add=True), exact(table)
    np.add.at(expected, indices, exact(update))
    if dtype in FLOATS:
        assert_close(found, expected, dtype)
    else:
        np.testing.assert_allclose(found.get(), expected, rtol=1e-5, strict=True)


def test_half_precision_is_summed_in_float32():
    table, index = np.zeros(2, FLOATS[3]), np.zeros(512, np.int64)
    assert kernel_for(scatter.scatter)(table, 1, index, add=True).get().tolist() == [512, 0]


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("source", [np.s_[1:], np.s_[:-1], np.s_[:0:-1], np.s_[1:2]])
def test_assigning_a_view_of_the_same_array(source, add):
    expected = np.arange(12.0).reshape(4, 3)
    x = upload(expected)
    kernel_for(scatter.assign)(x, x[source], key=(slice(1, None), ...), add=add)
    expected[1:] = add * expected[1:] + expected[source]
    np.testing.assert_array_equal(x.get(), expected)


def test_last_writes():
    found = kernel_for(indexing.last_writes)(np.array([[1, 0], [-2, 2]]), sizes=(3,))
    assert found.get().tolist() == [[False, True], [True, True]]


def test_a_bad_index_is_raised_once_by_the_next_read_and_writes_nothing():
    x = xg.zeros((3, 2), device="cuda")
    x[xg.asarray([1, 3, 2], device="cuda"), [0, 0, -1]] = 5
    with pytest.raises(IndexError, match="index 3 is out of bounds for size 3"):
        x.tolist()
    assert x.tolist() == [[0, 0], [5, 0], [0, 5]]
    with pytest.raises(IndexError, match="index -4 is out of bounds for size 3"):
        x[xg.asarray([-4], device="cuda")].numpy()


def test_indices_and_masks_on_the_host_are_checked_at_once_and_need_no_wait(emulated):
    x = xg.arange(3.0, device="cuda")
    with emulated.waits() as waits:
        with pytest.raises(IndexError, match="index 3 is out of bounds"):
            x[[0, 3]] = 7
        chosen = x[np.array([True, False, True])]
    assert waits == [] and chosen.tolist() == [0, 2]
    with pytest.raises(xg.DeviceError, match="two devices"):
        x[xg.asarray([1])]


@pytest.mark.parametrize("read", [bool, int, repr, xg.Tensor.item, lambda x: x.to("cpu")])
def test_every_kind_of_read_raises(read):
    loss = F.cross_entropy(xg.zeros((2, 3), device="cuda"), [0, 2**40])
    with pytest.raises(IndexError, match=f"The label {2**40} is out of range: .* from 0 to 2"):
        read(loss)


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "RMSprop", "Adagrad", "Adadelta"])
@pytest.mark.parametrize(
    ("tokens", "labels", "message"),
    [([0, 5], [0, 1], "embedding index 5"), ([0, 1], [-1, 1], "label -1")],
)
def test_optimizers_stand_still_until_the_error_is_read(kind, tokens, labels, message):
    model = nn.Embedding(5, 3).to("cuda")
    optimizer = getattr(optim, kind)(model.parameters(), lr=0.1, weight_decay=0.1)

    def step(tokens, labels):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens), labels).backward()
        optimizer.step()

    def arrays():
        state = optimizer.state[model.weight].values()
        return [x.tolist() for x in (model.weight, *state) if isinstance(x, xg.Tensor)]

    step([1, 2], [2, -100])
    before = arrays()
    step(tokens, labels)
    step([1, 2], [2, 0])
    with pytest.raises(IndexError, match=message):
        arrays()
    assert arrays() == before
    step([1, 2], [2, 0])
    assert arrays()[0] != before[0]


@pytest.mark.parametrize(("shape", "count"), [((3, 0), 2), ((3, 2), 0)])
def test_indexing_nothing_does_not_wait(shape, count, emulated):
    x, index = xg.ones(shape, device="cuda"), xg.zeros(count, dtype="int64", device="cuda")
    error_slot.slot(x.array)  # which is made with a wait
    with emulated.waits() as waits:
        slope = xg.grad(lambda x: x[index].sum())(x)
    assert waits == []
    np.testing.assert_array_equal(slope.numpy(), np.zeros(shape), strict=True)
