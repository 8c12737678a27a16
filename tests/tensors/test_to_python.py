"""Values on their way out: refusals that protect gradients, text, copies and pickles."""

import copy
import math
import pickle

import numpy as np
import pytest

import xpgrad as xg


def _store_in_plain_array(x):
    try:
        np.zeros(1)[0] = x
    except ValueError as error:  # NumPy keeps ours as the cause
        raise error.__cause__ from None


ESCAPES = [float, complex, math.exp, np.asarray, lambda x: np.array([x]), _store_in_plain_array]
READS = [lambda x: x.item(), lambda x: x.tolist(), lambda x: x.numpy(), lambda x: x.array]
TRANSFORMS = [
    lambda f: xg.grad(f, lift=False)(1.0),
    lambda f: xg.jvp(f, (1.0,), (1.0,), lift=False),
    lambda f: xg.vmap(f, lift=False)(np.ones(2)),
]


@pytest.mark.parametrize("escape", ESCAPES)
def test_a_number_leaves_the_tape_only_when_no_gradient_is_lost(escape):
    y = xg.tensor(0.0, requires_grad=True) * 2
    with pytest.raises(xg.GradientError, match="detach"):
        escape(y)
    expected = escape(np.float64(0))
    assert escape(y.detach()) == expected
    with xg.no_grad():
        assert escape(y) == expected
    y.backward()
    assert escape(y) == escape(y[...]) == expected


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("escape", ESCAPES + READS)
def test_no_number_leaves_a_transform(escape, transform):
    with pytest.raises(xg.GradientError, match=r"xg\.(grad|jvp|vmap)"):
        transform(escape)


@pytest.mark.parametrize("read", READS)
def test_explicit_reads_take_a_value_off_the_tape(read):
    assert read(xg.tensor(2.0, requires_grad=True) * 2) == 4


def test_branching_and_printing_work_under_grad_and_not_under_vmap():
    seen = []

    def branching(x):
        seen.extend([f"{x:.2f}", repr(x), int(x)])
        return x * x if x > 0 else -x

    assert (xg.grad(branching)(1.5), seen) == (3, ["1.50", "1.5", 1])
    with pytest.raises(xg.GradientError, match=r"xg\.where"):
        xg.vmap(lambda x: x if x > 0 else -x)(np.ones(2))


def test_a_plain_array_refuses_a_tensors_result():
    total = np.zeros(2)
    with pytest.raises(xg.GradientError, match=r"array = array \+ tensor"):
        total += xg.ones(2, requires_grad=True)
    assert not total.any()


def test_one_element_is_needed_for_a_number():
    for read in (float, int, bool, xg.Tensor.item):
        with pytest.raises(xg.ShapeError, match=r"\(2,\)"):
            read(xg.ones(2))
    assert [10, 11][xg.tensor(1)] == 11
    with pytest.raises(TypeError, match="float64"):
        range(xg.tensor(1.0))


def test_repr_shows_what_is_not_the_default(other_device):
    x = xg.tensor([1, 2], "float32", requires_grad=True)
    assert repr(x) == "Tensor([1., 2.], dtype=float32, requires_grad=True)"
    assert repr(xg.zeros((0, 2))) == "Tensor([], shape=(0, 2))"
    assert repr(xg.tensor([1], device=other_device)) == f"Tensor([1], device={str(other_device)!r})"


@pytest.mark.parametrize("protocol", [None, 2, 5])
def test_copies_and_pickles_are_independent_leaves(protocol, device):
    x = xg.tensor([1, 2], "float32", device=device, requires_grad=True)
    x.register_hook(lambda g: 2 * g)
    x.sum().backward()
    tree = [x, x, x[::-1], xg.tensor(3, device=device)]
    copied = copy.deepcopy(tree) if protocol is None else pickle.loads(pickle.dumps(tree, protocol))
    clone, again, view, count = copied
    assert (clone is again, clone.dtype, clone.device) == (True, xg.float32, device)
    clone.sum().backward()
    clone.data[0] = 5
    count += 1
    assert (clone.tolist(), clone.grad.tolist(), view.tolist()) == ([5, 2], [3, 3], [2, 1])
    assert (x.tolist(), x.grad.tolist(), copied[3].item(), tree[3].item()) == ([1, 2], [2, 2], 4, 3)


@pytest.mark.parametrize(
    ("habit", "advice"),
    [
        (lambda x: x.view(-1), "reshape"),
        (lambda x: x.permute(1, 0), "transpose"),
        (lambda x: x.size(0), "shape"),
        (lambda x: x.float(), "astype"),
        (lambda x: xg.Tensor([1.0]), r"xg\.tensor"),
        (lambda x: x[None].transpose(0, 1), "swapaxes"),
    ],
)
def test_pytorchs_spellings_point_to_ours(habit, advice):
    with pytest.raises((AttributeError, TypeError, xg.ShapeError), match=advice):
        habit(xg.ones((2, 2)))
