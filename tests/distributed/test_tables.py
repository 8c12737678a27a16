"""Sharded and replicated tables train as one process's table does on the whole batch."""

import copy

import numpy as np
import pytest
from support.replicas import RANK, RANKS, assert_close, several_ranks, shared_folder

import xpgrad as xg
from xpgrad import distributed, nn, optim
from xpgrad.distributed import DistributedDataParallel, ShardedEmbedding, checkpoint, ops

ROWS = 11
BATCHES = np.random.default_rng(0).integers(ROWS, size=(4, 7, 2))


def plain(rows, width, **options):
    return nn.Embedding(rows, width, sparse=True, **options)


class Run:
    """A table and a dense layer with their optimizers, on this rank's share or the whole batch."""

    def __init__(self, make_table, is_shared, name="SparseAdam", device="cpu", **settings):
        xg.manual_seed(0)
        table = make_table(ROWS, 3, padding_idx=9, dtype=xg.float64)
        layers = nn.Sequential(table, nn.Flatten(), nn.Linear(6, 1).double()).to(device)
        self.model = DistributedDataParallel(layers) if is_shared else layers
        self.table, self.dense, self.is_shared = table, layers[2], is_shared
        self.optimizers = [
            getattr(optim, name)(table.parameters(), lr=0.1, **settings),
            optim.SGD(self.dense.parameters(), lr=0.1),
        ]
        self.parts = [self.model, *self.optimizers]

    def loss(self, number):
        """The ranks' batches differ in size, and some are empty."""
        ids = BATCHES[number]
        if self.is_shared:
            ids = np.split(ids, number * np.arange(1, RANKS))[RANK]
        outputs = self.model(xg.asarray(ids).to(self.table.weight.device))
        return xg.cos(outputs).sum() * (RANKS if self.is_shared else 1) / BATCHES.shape[1]

    def step(self, *numbers):
        self.model.zero_grad()
        for number in numbers:
            self.loss(number).backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
        for optimizer in self.optimizers:
            optimizer.step()
        return norm

    def weights(self):
        return [self.table(list(range(ROWS))), *self.dense.parameters()]


@pytest.mark.parametrize("make_table", [ShardedEmbedding, plain])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("SparseAdam", {"eps": 0.01}), ("SGD", {}), ("SGD", {"momentum": 0.5}), ("Adagrad", {})],
)
def test_the_weights_equal_one_processs(make_table, name, settings, device):
    ours = Run(make_table, True, name, device, **settings)
    whole = Run(plain, False, name, device, **settings)
    for numbers in ([0], [1, 2], [3]):
        assert_close([ours.step(*numbers)], [whole.step(*numbers)])
    assert_close(ours.weights(), whole.weights())


@pytest.mark.filterwarnings("ignore:xg.compile")
@pytest.mark.parametrize("make_table", [ShardedEmbedding, plain])
def test_compile_and_no_sync(make_table):
    ours, whole = Run(make_table, True), Run(plain, False)

    @xg.compile
    def step(ids):
        ours.model.zero_grad()
        with ours.model.no_sync():
            ours.model(ids[RANK : RANK + 1]).sum().backward()
        ours.model(ids[RANKS + RANK : RANKS + RANK + 1]).sum().backward()
        ours.optimizers[0].step()

    for ids in BATCHES:
        step(xg.asarray(ids))
        whole.model.zero_grad()
        (whole.model(ids[: 2 * RANKS]).sum() / RANKS).backward()
        whole.optimizers[0].step()
    assert_close(ours.weights(), whole.weights())


def test_a_replicated_table_that_only_one_rank_uses_or_uses_densely():
    model = DistributedDataParallel(nn.ModuleList([plain(4, 1), plain(4, 1), nn.Linear(1, 1)]))
    used, unused, dense = model.module
    (dense([1.0]).sum() + (0 if RANK else used([2]).sum())).backward()
    assert unused.weight.grad is None and used.weight.grad.indices().tolist() == [[2]]
    (used([1]).sum() if RANK else used.weight.sum()).backward()
    np.testing.assert_allclose(used.weight.grad.numpy()[:, 0] * RANKS, [1, RANKS, 2, 1], 1e-6)


@pytest.mark.parametrize("rows", [0, 1, 5])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_table_starts_as_rank_0s_embedding_would(rows, dtype):
    xg.manual_seed(0)
    whole = plain(rows, 3, dtype=dtype)
    xg.manual_seed(RANK)
    table = ShardedEmbedding(rows, 3, dtype=dtype)
    assert len(table.weight) <= -(-rows // RANKS)
    assert_close([table(list(range(rows)))], [whole.weight], 0)
    table(list(range(rows))).sum().backward()
    norm = nn.utils.get_total_norm([table.weight.grad], np.inf)
    assert norm.item() == pytest.approx(min(rows, 1), 1e-2)


@pytest.mark.parametrize("fill", [nn.init.xavier_uniform_, lambda x: nn.init.normal_(x.data, 0, 3)])
def test_init_fills_a_share_as_a_part_of_the_whole_table(fill, monkeypatch):
    table, whole = ShardedEmbedding(ROWS, 3), plain(ROWS, 3)
    monkeypatch.setattr(nn.init, "_PIECE", 8)
    for layer in (table, whole):
        xg.manual_seed(0)
        fill(layer.weight)
    assert_close([table(list(range(ROWS)))], [whole.weight], 0)


@several_ranks
def test_a_replaced_weight_is_refused():
    table = ShardedEmbedding(ROWS, 3)
    table.weight.data = xg.ones((ROWS, 3))
    with pytest.raises(RuntimeError, match="was replaced"):
        table([0])
    table.weight = nn.Parameter(ShardedEmbedding(ROWS, 3).weight.numpy())
    with pytest.raises(RuntimeError, match="was replaced"):
        table([0])
    with pytest.raises(RuntimeError, match="was replaced"):
        nn.utils.weight_norm(ShardedEmbedding(ROWS, 3))([0])


@several_ranks
@pytest.mark.parametrize("kind", [optim.Adafactor, optim.Muon, optim.LBFGS])
def test_an_optimizer_that_mixes_rows_refuses_a_share(kind):
    table = ShardedEmbedding(ROWS, 3)
    table.weight.grad = xg.ones_like(table.weight)
    with pytest.raises(TypeError, match="needs all rows"):
        kind(table.parameters()).step(lambda: xg.tensor(1.0))


def test_a_parametrized_table_with_uneven_shares():
    table = ShardedEmbedding(ROWS, 3)
    expected = xg.tanh(table([1, 9]))
    nn.utils.parametrize.register_parametrization(table, "weight", nn.Tanh())
    assert_close([table([1, 9])], [expected], 1e-6)


@several_ranks
@pytest.mark.parametrize("copied", [xg.Tensor.copy, xg.Tensor.numpy, lambda x: x.astype("float16")])
def test_a_copied_share_is_not_saved_as_if_it_were_the_table(copied, tmp_path):
    table, path = ShardedEmbedding(ROWS, 3), shared_folder(tmp_path) / "run"
    with pytest.raises(ValueError, match=r"\['weight'\] looks like a copy of one rank's share"):
        distributed.save({"weight": copied(table.state_dict()["weight"])}, path)
    distributed.save({"dense": xg.ones((-(-ROWS // RANKS), 3))}, path)


@several_ranks
def test_each_distinct_row_travels_once(monkeypatch):
    table, sent, run = ShardedEmbedding(ROWS, 3), [], ops.AllToAllOp.portable

    def counted(op, xp, x, **params):
        sent.append(x.shape)
        return run(op, xp, x, **params)

    monkeypatch.setattr(ops.AllToAllOp, "portable", counted)
    table([[0, 1, 0], [1, 1, 0]]).sum().backward()
    assert sent == [(RANKS,), (2,), (0 if RANK else 2 * RANKS, 3), (2, 3)]


@pytest.mark.parametrize(
    ("bad", "error"), [([ROWS], IndexError), ([0, -1], IndexError), ([0.5], TypeError)]
)
def test_a_bad_index_raises_on_every_rank_and_changes_nothing(bad, error):
    ours, whole = Run(ShardedEmbedding, True), Run(plain, False)
    with pytest.raises(error, match=r"is out of range|must be integers"):
        ours.table(bad if RANK == RANKS - 1 else [0])
    ours.step(1), whole.step(1)
    assert_close(ours.weights(), whole.weights())


def test_an_overflow_in_one_share_skips_the_step_on_every_rank():
    table, scaler = ShardedEmbedding(ROWS, 1), xg.amp.GradScaler()
    before = table.weight.detach().copy()
    scaler.scale((table([0, ROWS - 1]) * xg.tensor([[np.inf], [1]])).sum()).backward()
    scaler.step(optim.SGD(table.parameters()))
    scaler.update()
    assert scaler.get_scale() == 2**15
    assert_close([table.weight], [before], 0)


def test_states_move_between_sharded_and_whole_tables(tmp_path, monkeypatch, device):
    monkeypatch.setattr(checkpoint, "PIECE_BYTES", 50)
    path = shared_folder(tmp_path) / "run"
    unbroken, previous = Run(plain, False, device=device), None
    for number, make_table in enumerate((ShardedEmbedding, plain, ShardedEmbedding, plain)):
        run = Run(make_table, True, device=device)
        for part, state in zip(run.parts, previous or (), strict=False):
            part.load_state_dict(state)
        run.step(number), unbroken.step(number)
        for part in run.parts:  # a rank's own state, with no file between
            part.load_state_dict(copy.deepcopy(part.state_dict()))
        distributed.save([part.state_dict() for part in run.parts], path)
        previous = xg.load(path)
    assert_close(run.weights(), unbroken.weights())


def test_a_custom_optimizers_state_for_each_row_is_saved_whole(tmp_path):
    table, path = ShardedEmbedding(ROWS, 2), shared_folder(tmp_path) / "run"
    optimizer = optim.Optimizer(table.parameters(), {})
    own = xg.arange(*table.weight._shard[:2])
    optimizer.state[table.weight]["row_sum"] = own
    distributed.save(optimizer.state_dict(), path)
    assert xg.load(path)["state"][0]["row_sum"].tolist() == list(range(ROWS))
    optimizer.load_state_dict(xg.load(path))
    assert optimizer.state[table.weight]["row_sum"].tolist() == own.tolist()


@several_ranks
def test_a_share_is_not_mistaken_for_a_table(tmp_path):
    table = ShardedEmbedding(2 * RANKS, 3)
    with pytest.raises(TypeError, match=r"one rank's share.*distributed\.save"):
        xg.save(table.state_dict(), tmp_path / "share")
    with pytest.raises(xg.ShapeError, match="only one rank's share"):
        plain(2, 3).load_state_dict(table.state_dict())
    with pytest.raises(xg.ShapeError, match=f"needs {2 * RANKS} rows"):
        table.load_state_dict(plain(2, 3).state_dict())
    with pytest.raises(ValueError, match="the same sharded tables"):
        distributed.save({RANK: table.state_dict()}, tmp_path / "run")
    with pytest.raises(FileNotFoundError):
        distributed.save(table.state_dict(), tmp_path / "missing/run")
    with pytest.raises(RuntimeError, match=r"rank 0 came to ShardedEmbedding\(5, 1\)"):
        ShardedEmbedding(5 + RANK, 1)
    table([0]).sum().backward()
    with pytest.raises(TypeError, match="an optimizer of its own"):
        distributed.ShardedOptimizer(optim.SGD, table.parameters()).step()
