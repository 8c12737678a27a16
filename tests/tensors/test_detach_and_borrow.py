"""Writes through `.detach()`, and arrays that change after `xg.asarray` has borrowed them."""

import numpy as np
import pytest
import torch

import xpgrad as xg
from xpgrad import nn


def assign(w):
    w.detach()[...] = 0


def update_a_view(w):
    row = w.detach().T[1]
    row *= 3
    row[0] += 1


def through_a_temporary(w):
    w[1].detach().detach()[1:].detach()[0] = 7


def by_mask(w):
    constant = w.detach()
    constant[constant > 2] = 2


def gradient(w):
    (w * w).sum().backward()
    w.grad.detach()[0] /= 2
    w.data -= w.grad


def straight_through(w):
    y = w * 2
    y.detach()[0] = 1
    (y * y).sum().backward()
    w.data -= w.grad


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "habit", [assign, update_a_view, through_a_temporary, by_mask, gradient, straight_through]
)
def test_a_write_through_detach_acts_as_in_pytorch(habit, compiled):
    ours, theirs = (
        lib.tensor(np.arange(4.0).reshape(2, 2), requires_grad=True) for lib in (xg, torch)
    )
    run = xg.compile(habit) if compiled else habit
    for _ in range(4):
        ours.grad = theirs.grad = None
        run(ours), habit(theirs)
        assert ours.tolist() == theirs.tolist()
    assert ours.is_leaf and ours.requires_grad


def test_under_a_transform_the_write_changes_the_value_and_not_the_derivative():
    def f(x):
        y = x * 2
        y.detach()[0] = 1
        return (y * y).sum()

    x = np.array([3.0, 4.0])
    assert xg.grad(f)(x).tolist() == [4, 32]
    assert xg.vmap(xg.grad(f))(x[None]).tolist() == [[4, 32]]
    assert xg.jvp(f, (x,), (x,)) == (65, 140)


def test_a_write_that_cannot_reach_the_original_raises():
    layer = nn.Linear(1, 1)
    stale = layer.bias.detach()
    layer.bias.data += 1
    with pytest.raises(xg.GradientError, match="changed since"):
        stale *= 2
    for snapshot in (layer.state_dict()["bias"].detach(), layer.bias.detach().numpy()):
        with pytest.raises(ValueError, match="read-only"):
            snapshot[...] = 0


def test_copies_and_new_leaves_keep_their_writes():
    w = xg.ones(2, requires_grad=True)
    for own in (
        w.detach().copy(),
        xg.stop_gradient(w),
        w.detach().requires_grad_(),
        (w * 1).detach(),
    ):
        own.data[0] = 5
        assert (own.tolist(), w.tolist()) == ([5, 1], [1, 1])


def compiled_product(w, x):
    product = xg.compile(lambda w, x: xg.sin(w * 0) + w * x * x)
    return [product(w, x) for _ in range(4)][-1]


@pytest.mark.parametrize(
    "forward",
    [
        lambda w, x: w * x * x,
        lambda w, x: w * x[::-1].reshape(1, 2),
        lambda w, x: w @ x,
        lambda w, x: w * x.requires_grad_() ** 2,
        lambda w, x: nn.functional.linear(x, w[None]),
        lambda w, x: xg.checkpoint(lambda w: w * x)(w),
        lambda w, x: xg.vmap(xg.multiply)(w, x),
        compiled_product,
    ],
)
def test_refilling_a_borrowed_array_changes_no_gradient(forward):
    batch, w = np.ones(4)[:2], xg.ones(2, requires_grad=True)
    loss = forward(w, xg.asarray(batch)).sum()
    batch[:] = 7
    loss.backward()
    assert w.grad.tolist() == [1, 1]


def test_refilling_borrowed_indices_or_primals_changes_no_gradient():
    labels, batch, w = np.array([0]), np.ones(1), xg.ones(2, requires_grad=True)
    loss = w[xg.asarray(labels)].sum()
    _, pull_back = xg.vjp(xg.square, xg.asarray(batch))
    labels[:], batch[:] = 1, 7
    loss.backward()
    assert (w.grad.tolist(), pull_back(np.ones(1))[0].tolist()) == ([1, 0], [2])


def test_a_borrowed_tensor_follows_the_array_and_its_copies_do_not():
    batch, stored = np.ones(2), xg.zeros(2)
    x = xg.asarray(batch)
    stored[...] = x
    copies = [x.copy(), x.detach(), +x, x.flatten(), xg.tensor(x), nn.Parameter(x), stored]
    batch[:] = 7
    assert x.tolist() == [7, 7]
    assert [y.tolist() for y in copies] == [[1, 1]] * len(copies)


@pytest.mark.parametrize("create_graph", [False, True])
def test_refilling_a_borrowed_seed_changes_no_gradient(create_graph):
    seed, w, hooked = np.ones((1, 2)), xg.ones((2, 1), requires_grad=True), []
    w.register_hook(hooked.append)
    (w.T + 1).backward(xg.asarray(seed), create_graph=create_graph)
    (returned,) = xg.autograd.grad(w.T + 1, w, xg.asarray(seed), create_graph=create_graph)
    table = nn.Embedding(1, 2, sparse=True).double()
    table([0]).backward(xg.asarray(seed))
    seed[:] = 7
    assert [g.tolist() for g in (w.grad, returned, *hooked)] == [[[1], [1]]] * 4
    assert table.weight.grad.to_dense().tolist() == [[1, 1]]
