"""Sparse gradients, and the optimizers that take them, against PyTorch and dense gradients."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

import xpgrad as xg
from xpgrad import nn, optim

ROWS, WIDTH = 23, 19
START = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
BATCHES = np.random.default_rng(1).integers(ROWS, size=(6, 4, 3))
OPTIMIZERS = [
    ("SparseAdam", {"eps": 0.1}),
    ("SparseAdam", {"betas": (0.5, 0.7), "maximize": True}),
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.5, "nesterov": True, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
]


def table_of(lib=xg, kind="Embedding", sparse=True, **options):
    table = getattr(lib.nn, kind)(ROWS, WIDTH, sparse=sparse, **options)
    table.load_state_dict({"weight": lib.asarray(START.copy())})
    return table


def loss_of(table, ids):
    return ((table(ids) - 1) ** 2).mean() * 9


def trainer(table, optimizer):
    def step(ids):
        optimizer.zero_grad()
        loss_of(table, ids).backward()
        optimizer.step()

    return step


def check(found, expected, tolerance=1e-5):
    expected = expected.detach().numpy() if hasattr(expected, "detach") else expected
    np.testing.assert_allclose(found.numpy().astype(float), expected, atol=tolerance)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_steps_equal_pytorchs(name, settings, dtype, device):
    ours, theirs = table_of().to(device, dtype), table_of(torch).to(getattr(torch, dtype))
    for lib, table in ((xg, ours), (torch, theirs)):
        step = trainer(table, getattr(lib.optim, name)(table.parameters(), lr=0.1, **settings))
        for ids in (*BATCHES[:3], BATCHES[0, :0], *BATCHES[3:]):
            with np.errstate(invalid="ignore"):  # the mean of the empty batch
                step(torch.asarray(ids) if lib is torch else xg.asarray(ids).to(device))
    check(ours.weight, theirs.weight)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": int(BATCHES[0, 0, 0])}, {"max_norm": 3}])
def test_rows_and_values_equal_pytorchs(kind, options, device):
    ours, theirs = table_of(xg, kind, **options).to(device), table_of(torch, kind, **options)
    for table, convert in ((ours, lambda x: x.tolist()), (theirs, torch.asarray)):
        loss_of(table, convert(BATCHES[0])).backward()
        (loss_of(table, convert(BATCHES[1])) + loss_of(table, convert(BATCHES[2]))).backward()
    found, expected = ours.weight.grad, theirs.weight.grad.coalesce()
    assert found.is_sparse and found.shape == (ROWS, WIDTH)
    check(found.to_dense(), expected.to_dense())
    assert found.coalesce().indices().tolist() == expected.indices().tolist()
    check(found.values(), expected.values())


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("dense_use", [lambda w: (w * w).sum(), lambda w: w[2:4].sum()])
def test_a_dense_term_makes_the_gradient_dense(order, together, dense_use):
    def gradient(table):
        terms = [lambda: loss_of(table, BATCHES[0]), lambda: dense_use(table.weight)][::order]
        losses = [term() for term in terms]
        for loss in [sum(losses)] if together else losses:
            loss.backward()
        return table.weight.grad

    check(gradient(table_of()), gradient(table_of(sparse=False)))


@pytest.mark.parametrize(
    "clip",
    [
        lambda ps: nn.utils.clip_grad_norm_(ps, 0.5),
        lambda ps: nn.utils.clip_grad_norm_(ps, 0.05, np.inf),
        lambda ps: nn.utils.clip_grad_value_(ps, 0.05),
    ],
)
def test_clipping_sums_a_rows_entries_first(clip):
    sparse, dense = tables = table_of(), table_of(sparse=False)
    for table in tables:
        loss_of(table, [1, 5, 1, 1]).backward()
        clip(table.parameters())
    check(sparse.weight.grad.to_dense(), dense.weight.grad)


def test_the_scaler_unscales_and_skips_an_overflow():
    scaled, plain, scaler = table_of(), table_of(), xg.amp.GradScaler()
    optimizer = optim.SGD(scaled.parameters(), lr=0.1)
    for factor in (np.inf, 1):
        optimizer.zero_grad()
        scaler.scale(loss_of(scaled, BATCHES[0]) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    trainer(plain, optim.SGD(plain.parameters(), lr=0.1))(BATCHES[0])
    check(scaled.weight, plain.weight)
    assert scaler.get_scale() == 2**15


def test_half_precision_keeps_its_state_in_float32(device):
    if device.adapter.name not in ("numpy", "cupy"):
        pytest.skip("This library has no float16.")
    half, full = tables = table_of().to(device).half(), table_of()
    for table in tables:
        trainer(table, optimizer := optim.SparseAdam(table.parameters(), 0.1))(BATCHES[0].tolist())
        assert optimizer.state[table.weight]["exp_avg"].dtype == xg.float32
    check(half.weight, full.weight, 4e-3)


@pytest.mark.parametrize("clears", [True, False])
def test_a_compiled_step_accumulates_clips_and_follows_a_schedule(clears, device):
    def trained(wrap):
        table = table_of(padding_idx=0).to(device)
        optimizer = optim.SparseAdam(table.parameters(), lr=0.1)
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        add = wrap(lambda ids: loss_of(table, ids).backward())

        @wrap
        def step(ids):
            loss_of(table, ids).backward()
            nn.utils.clip_grad_norm_(table.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad(set_to_none=clears)

        for ids in xg.asarray(BATCHES).to(device):
            add(ids[:2].copy())
            step(ids[2:].copy())
            schedule.step()
        return table.weight

    check(trained(xg.compile), trained(lambda f: f))


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad])
def test_a_compiled_step_refuses_a_weight_decay_that_is_set_later(kind):
    table = table_of()
    optimizer = kind(table.parameters(), lr=0.1)

    @xg.compile
    def step(ids):
        loss_of(table, ids).backward()
        optimizer.step()
        optimizer.zero_grad()

    for ids in BATCHES:
        step(xg.asarray(ids))
    assert step.explain().variants == 1
    before = np.array(table.weight.tolist())
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(ValueError, match="weight_decay changes every row"):
        step(xg.asarray(ids))
    check(table.weight, before, 0)


@pytest.mark.parametrize("sparse", [True, False])
def test_a_compiled_step_notices_that_its_schedule_brings_momentum_to_zero(sparse):
    def trained(wrap):
        table = table_of(sparse=sparse)
        optimizer = optim.SGD(table.parameters(), momentum=0.9)
        schedule = optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.05, 5, base_momentum=0)

        @wrap
        def step(ids):
            schedule.step()
            trainer(table, optimizer)(ids)

        for ids in [*BATCHES] * 3:
            step(xg.asarray(ids))
        return table.weight

    check(trained(xg.compile), trained(lambda f: f))


def test_a_compiled_model_gives_a_sparse_gradient():
    table, plain = table_of(), table_of()
    compiled = xg.compile(lambda ids: loss_of(table, ids))
    for ids in BATCHES:
        compiled(xg.asarray(ids)).backward()
        loss_of(plain, ids).backward()
    check(table.weight.grad.values(), plain.weight.grad.values())


@pytest.mark.parametrize("wrap", [lambda step: step, xg.compile], ids=["eager", "compiled"])
def test_a_step_is_in_place_but_spares_snapshots(wrap):
    table = table_of()
    step = wrap(trainer(table, optimizer := optim.SparseAdam(table.parameters())))

    def addresses():
        tensors = table.weight, optimizer.state[table.weight]["exp_avg"]
        return [xg.tensors.tape.off_tape(x._borrow(), "").ctypes.data for x in tensors]

    for ids in BATCHES:
        step(xg.asarray(ids))
    before = addresses()
    step(xg.asarray(BATCHES[0]))
    assert addresses() == before
    saved = table.state_dict()["weight"], optimizer.state_dict()["state"][0]["exp_avg"]
    copies = [x.numpy().copy() for x in saved]
    with pytest.raises(IndexError, match="23 is out of range"):
        step(xg.full(BATCHES[0].shape, ROWS))
    check(table.weight, copies[0], 0)
    step(xg.asarray(BATCHES[1]))
    for snapshot, numbers in zip(saved, copies, strict=True):
        check(snapshot, numbers, 0)


def test_a_step_allocates_nothing_of_the_tables_size():
    table = nn.Embedding(100_000, 4, sparse=True, dtype=xg.float64)
    step = trainer(table, optim.Adagrad(table.parameters()))
    step(BATCHES[0])
    tracemalloc.start()
    step(BATCHES[1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


@pytest.mark.parametrize("convert", [lambda ids: ids, xg.asarray], ids=["array", "borrowed"])
def test_the_indices_may_be_refilled_before_the_step(convert):
    table, ids = table_of(), np.array([1, 2])
    table(convert(ids)).sum().backward()
    ids[:] = 5
    assert table.weight.grad.indices().tolist() == [[1, 2]]


def test_a_gradient_that_is_never_cleared_stays_small():
    table = table_of()
    for _ in range(20):
        table(BATCHES[0]).sum().backward()
    assert len(table.weight.grad._rows) <= 2 * ROWS
    check(table.weight.grad.to_dense()[:, 0], 20 * np.bincount(BATCHES[0].ravel(), minlength=ROWS))


def test_hooks_copies_files_and_transforms(tmp_path):
    table, dense = table_of(), table_of(sparse=False)
    table.weight.register_hook(lambda gradient: gradient / 2)
    loss_of(table, BATCHES[0]).backward()
    (loss_of(dense, BATCHES[0]) / 2).backward()
    xg.save(table.weight.grad, tmp_path / "gradient")
    for gradient in (
        xg.load(tmp_path / "gradient"),
        xg.autograd.grad(loss_of(table, BATCHES[0]), table.weight)[0],
        pickle.loads(pickle.dumps(table.weight)).grad,
        copy.deepcopy(table.weight).grad,
        table.double().weight.grad,
    ):
        check(gradient.to_dense(), dense.weight.grad)

    def loss(weight):
        return loss_of(lambda ids: nn.functional.embedding(ids, weight, sparse=True), BATCHES[0])

    check(xg.grad(loss)(xg.asarray(START)) / 2, dense.weight.grad)


def test_pytorchs_state_resumes():
    ours, theirs = table_of(), table_of(torch)
    optimizers = optim.SparseAdam(ours.parameters()), torch.optim.SparseAdam(theirs.parameters(), 1)
    trainer(theirs, optimizers[1])(torch.asarray(BATCHES[0]))
    ours.load_state_dict(theirs.state_dict())
    optimizers[0].load_state_dict(optimizers[1].state_dict())
    trainer(ours, optimizers[0])(BATCHES[1])
    trainer(theirs, optimizers[1])(torch.asarray(BATCHES[1]))
    check(ours.weight, theirs.weight)


@pytest.mark.parametrize(
    ("sparse", "action", "message"),
    [
        (True, lambda w: optim.AdamW([w]).step(), "AdamW cannot take the sparse gradient"),
        (True, lambda w: optim.LBFGS([w]).step(lambda: 1.0), "LBFGS cannot take the sparse"),
        (True, lambda w: optim.SGD([w], weight_decay=0.1).step(), "weight_decay changes every row"),
        (True, lambda w: optim.Adagrad([w], weight_decay=0.1).step(), "weight_decay changes"),
        (True, lambda w: w.data.__isub__(0.1 * w.grad), "to_dense"),
        (True, lambda w: (w.grad**2).sum(), "to_dense"),
        (True, lambda w: w.grad[0], "to_dense"),
        (True, lambda w: w.grad.values().fill(0), "read-only"),
        (False, lambda w: optim.SparseAdam([w]).step(), "SparseAdam got a dense gradient"),
    ],
)
def test_what_cannot_take_the_gradient_says_so(sparse, action, message):
    table = table_of(sparse=sparse)
    loss_of(table, BATCHES[0]).backward()
    with pytest.raises((TypeError, ValueError), match=message):
        action(table.weight)
    check(table.weight, START, 0)
