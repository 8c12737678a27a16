"""The rules for writes and views that random programs do not reach."""

import tracemalloc

import numpy as np
import pytest

import xpgrad as xg
from xpgrad.core.op import Op
from xpgrad.tensors.writes import frozen


def test_a_write_after_use_changes_neither_result_nor_gradient():
    x = xg.tensor([1.0, 2.0], requires_grad=True)
    y = xg.exp(x)
    loss = (y * y).sum()
    y[0] = 0
    y[1] = 0
    loss.backward()
    np.testing.assert_allclose(x.grad.numpy(), 2 * np.exp([2, 4]))


def test_elements_and_computed_scalars_act_as_numpys_scalars():
    x = xg.zeros(2)
    element, total, cell = x[0], x.sum(), xg.tensor(0.0)
    same_total, same_cell = total, cell
    element += 1
    total += 1
    cell += 1
    assert (x.tolist(), same_total.item(), same_cell.item()) == ([0, 0], 0, 1)
    view = x[1, ...]
    view += 1
    assert x.tolist() == [0, 1]


@pytest.mark.parametrize(
    "write",
    [lambda x: x.__iadd__(1), lambda x: x.fill(0), lambda x: x[1:].fill(0), lambda x: x.T.fill(0)],
)
def test_a_leaf_is_written_only_under_no_grad(write):
    x = xg.tensor([1.0, 2.0], requires_grad=True)
    with pytest.raises(xg.GradientError, match="no_grad"):
        write(x)
    assert x.tolist() == [1, 2]
    with xg.no_grad():
        write(x)
    assert x.tolist() != [1, 2]
    assert x.is_leaf and x.requires_grad


def test_a_view_from_no_grad_cannot_hide_a_write_from_the_tape():
    x = xg.tensor([1.0, 2.0], requires_grad=True)
    y = x * 1
    with xg.no_grad():
        view, data = y[:1], x.data[:1]
    with pytest.raises(xg.GradientError, match="taken under no_grad"):
        view *= 5
    data *= 5
    assert (y.tolist(), x.tolist()) == ([1, 2], [5, 2])


def test_a_computed_integer_indexes_as_numpys_scalars_do(device):
    def run(xp, x):
        x[xp.argmax(x[:, 0])][1] = 7  # a scalar gives a view
        x[xp.zeros_like(xp.argmax(x))][0] = 8  # a 0-d array gives a copy
        xp.take(x, xp.argmin(x), axis=0)[0] = 9
        return x.tolist()

    table = np.arange(4.0).reshape(2, 2)
    assert run(xg, xg.tensor(table, device=device)) == run(np, table) == [[0, 1], [2, 7]]


def test_an_unrecorded_write_inside_a_transform_raises_rather_than_lose_the_gradient():
    def overwritten(x):
        y = x * 2
        y.data[0] = 5
        return y.sum()

    x = xg.ones((2, 2), requires_grad=True)
    for transform in (xg.grad, xg.vmap):
        with pytest.raises(xg.GradientError, match=r"\.data"):
            transform(overwritten)(x)
    with xg.no_grad():
        assert xg.vmap(overwritten)(x).tolist() == [7, 7]


def test_a_transformed_function_cannot_change_the_callers_argument():
    def doubled(x):
        x *= 2
        x[0] = 0
        return x.sum()

    for x in (np.ones((2, 2)), xg.ones((2, 2)), xg.ones((2, 2), requires_grad=True)):
        assert xg.grad(doubled)(x).tolist() == [[0, 0], [2, 2]]
        assert xg.jvp(doubled, (x,), (x,))[1].item() == 4
        assert xg.vmap(doubled)(x).tolist() == [2, 2]
        assert x.tolist() == [[1, 1], [1, 1]]


def test_asarray_borrows_until_the_first_write():
    array = np.zeros(3)
    x = xg.asarray(array)
    assert xg.asarray(x) is x
    assert np.shares_memory(x.array, array)
    x[0] = 1
    assert (x.tolist(), array.tolist()) == ([1, 0, 0], [0, 0, 0])


@pytest.mark.parametrize(
    "function",
    [xg.tensor, xg.round, xg.positive, xg.real, xg.conj, xg.clip, xg.ravel, xg.floor, xg.diff],
)
def test_results_never_follow_later_changes_to_a_raw_array(function):
    array = np.arange(3)
    result = function(array)
    before = result.tolist()
    array[:] = 7
    assert result.tolist() == before


def test_numpy_gives_a_read_only_snapshot():
    x = xg.zeros(2)
    x[0] = 1
    whole, part = x.numpy(), x[:1].numpy()
    x[0] = 2
    assert (whole.tolist(), part.tolist()) == ([1, 0], [1])
    with pytest.raises(ValueError, match="read-only"):
        whole[0] = 3


@pytest.mark.parametrize(
    "take",
    [
        frozen,
        lambda x: frozen(x)[0],
        lambda x: xg.broadcast_to(x, (3, 2, 2)),
        lambda x: x.imag,
        lambda x: xg.einsum("ii->i", x),
        lambda x: xg.einsum("ij->ji", x),
    ],
)
def test_a_write_that_could_not_reach_the_original_raises(take):
    with pytest.raises(ValueError, match="read-only"):
        take(xg.ones((2, 2)))[0] = 0


def test_read_only_views_follow_their_base():
    x = xg.zeros((2, 2), complex)
    views = x.imag[0], xg.einsum("ii->i", x).real, xg.broadcast_to(x[0, :1], (2,))
    for value in (1 + 2j, 3 + 4j):
        x[0, 0] = value
        assert [view[0].item() for view in views] == [value.imag, value.real, value]


@pytest.mark.parametrize(
    ("dtype", "key", "value", "error", "message"),
    [
        (float, 3, 0, IndexError, r"3 is out of range.*\(3,\)"),
        (float, [0, 3], 0, IndexError, "3"),
        (float, [0, -4], 0, IndexError, "-4"),
        (float, (0, 0), 0, IndexError, "too many"),
        (float, 1.0, 0, IndexError, "float64"),
        (float, "a", 0, IndexError, "'a'"),
        (float, [True, False], 0, IndexError, "mask"),
        (float, np.s_[:2], [1, 2, 3], xg.ShapeError, r"\(3,\).*\(2,\)"),
        (float, 0, 1j, TypeError, "complex"),
        (float, np.s_[:1], [1j], TypeError, "complex"),
        (float, 0, np.complex64(1j), TypeError, "complex"),
        (float, 0, None, TypeError, "None"),
        ("int8", 0, 300, OverflowError, "300"),
        ("int32", 0, 1e10, OverflowError, "int32"),
        (int, 0, np.nan, ValueError, "NaN"),
    ],
)
def test_a_bad_write_raises_and_changes_nothing(dtype, key, value, error, message, device):
    x = xg.zeros(3, dtype, device=device)
    x[0] = 1  # the next write may now reuse the memory
    with pytest.raises(error, match=message):
        x[key] = value
    assert x.tolist() == [1, 0, 0]


def test_in_place_operators_keep_shape_and_dtype():
    x, counts = xg.ones(2, "float32"), xg.ones(2, int)
    x += np.ones(2)
    assert (x.dtype, x.tolist()) == (xg.float32, [2, 2])
    with pytest.raises(xg.ShapeError, match=r"\(3, 2\)"):
        x += xg.ones((3, 2))
    with pytest.raises(TypeError, match=r"float64.*int64"):
        counts /= 2


def recurrence(x):
    """A loop over elements and rows, as NumPy code has them."""
    y = xg.zeros((len(x), 2))
    for i in range(1, len(x)):
        y[i, 0] = y[i - 1, 1] + x[i]
        y[i][1:] += 0.5 * y[i, :1]
        y[[i]] *= 1.0
    return y[-1].sum()


@pytest.mark.parametrize(
    "run",
    [
        recurrence,
        lambda x: recurrence(x.requires_grad_()).backward(),
        xg.grad(recurrence),
        lambda x: xg.jvp(recurrence, (x,), (x,)),
        lambda x: xg.vmap(xg.grad(recurrence))(x[None]),
        lambda x: xg.jvp(xg.grad(recurrence), (x,), (x,)),
        xg.grad(lambda x: xg.grad(recurrence)(x).sum() * recurrence(x)),
    ],
    ids=["plain", "tape", "grad", "jvp", "vmap-grad", "jvp-grad", "grad-grad"],
)
def test_an_element_loop_makes_no_large_array_at_each_step(run, monkeypatch):
    made, dispatch = [], Op.__call__

    def counting(op, *args, **params):
        out = dispatch(op, *args, **params)
        given = [x for x in args if isinstance(x, np.ndarray)]
        if isinstance(out, np.ndarray) and out.size >= 20:
            made.append(not any(np.may_share_memory(out, x) for x in given))
        return out

    monkeypatch.setattr(Op, "__call__", counting)
    counts = []
    for length in (20, 40):
        made.clear()
        run(xg.ones(length))
        counts.append(sum(made))
    assert 0 < counts[0] == counts[1]


def test_a_counter_tensor_as_an_index_shares_no_memory_with_later_writes():
    def fill(x):
        rows, i = xg.zeros((3, 2)), xg.tensor(0)
        for _ in range(3):
            rows[i] = x
            i += 1
        return (rows * rows).sum()

    assert xg.grad(fill)(np.ones(2)).tolist() == [6, 6]
    rows, i = xg.zeros((3, 2)), xg.tensor(0)
    i += 1
    rows[0, 0] = 1
    kept = rows[i]
    rows[1, 0] = 5
    assert kept.tolist() == [0, 0]


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", ["integers", "transposed", "slice"])
def test_a_loop_keeps_few_copies_of_a_matrix_that_was_cast_or_written(case):
    matrix = xg.ones((300, 300), xg.int64 if case == "integers" else xg.float64)
    matrix[0, 0] = 0

    def iterate():
        y = xg.ones(300, requires_grad=True)
        for _ in range(100):
            part = {"integers": matrix, "transposed": matrix.T, "slice": matrix[:100]}[case]
            y = xg.tanh(y + (part @ y).sum())

    assert peak_bytes(iterate) < 4 * 300 * 300 * 8


def test_backward_through_an_indexed_write_allocates_only_for_its_indices(monkeypatch):
    def assemble(k):
        matrix = xg.zeros((200, 200))
        for e in range(30):
            matrix[np.ix_([e, e + 1], [e, e + 1])] += k[e]
        return matrix.sum()

    sizes, zeros = [], np.zeros
    monkeypatch.setattr(np, "zeros", lambda n, **kw: sizes.append(np.prod(n)) or zeros(n, **kw))
    assert xg.grad(assemble)(np.ones(30)).tolist() == [4] * 30
    assert 200 * 200 <= sum(sizes) < 3 * 200 * 200


def test_an_index_error_names_no_wrong_axis():
    x = xg.zeros((2, 3))
    for action in (lambda: x[:, [5]], lambda: x.__setitem__((slice(None), [0, 5]), 1)):
        with pytest.raises(IndexError, match="index 5 is out of bounds for size 3"):
            action()
    assert not x.any()


def test_writes_work_on_a_library_whose_arrays_are_immutable(other_device, monkeypatch):
    def refuse(*args):
        raise TypeError("immutable")

    def shifted(x):
        y = xg.zeros_like(x)
        y[1:] = x[:-1] ** 2
        y.reshape(2, 2).T[1] += x[2]
        return (y * y).sum()

    x = xg.tensor([1.0, 2.0, 3.0, 4.0], device=other_device)
    monkeypatch.setattr(type(x.array), "__setitem__", refuse)
    monkeypatch.setattr("xpgrad.ops.scatter.is_writeable_array", lambda x: False)
    value, gradient = xg.value_and_grad(shifted)(x)
    assert (value.item(), gradient.tolist()) == (4**2 + 4**2 + 12**2, [16, 32, 8 + 24 * 7, 0])


def writes_through_rows(x, i):
    x = x * 1
    row, column = x[i], x[:, i]
    row[1] = column[0] ** 2
    x[i] += 1
    x[i].reshape(-1)[0] *= 3
    x[0] = x[0] * 2
    return (x * row).sum() + column.sum()


def test_an_index_for_each_example_gives_a_view():
    batch, indices = np.random.default_rng(0).normal(size=(3, 3, 3)), np.array([2, 0, 1])
    values, gradients = xg.vmap(xg.value_and_grad(writes_through_rows))(batch, indices)
    for x, i, value, gradient in zip(batch, indices, values, gradients, strict=True):
        np.testing.assert_allclose(value, writes_through_rows(x, i))
        np.testing.assert_allclose(gradient, xg.grad(writes_through_rows)(x, i))


def test_a_computed_index_gives_a_view_under_compile():
    def pick(x):
        return writes_through_rows(x, x[0].argmax()), x[x[0].argmax()]

    compiled = xg.compile(pick)
    for x in np.random.default_rng(0).normal(size=(8, 3, 3)):
        for ours, expected in zip(compiled(xg.tensor(x)), pick(x), strict=True):
            np.testing.assert_allclose(ours.numpy(), expected)
