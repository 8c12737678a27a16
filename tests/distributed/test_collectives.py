"""The collectives, against NumPy on all ranks' inputs, which each rank can make itself."""

import numpy as np
import pytest
from support.replicas import RANK, RANKS, several_ranks

import xpgrad as xg
from xpgrad import distributed
from xpgrad.distributed import backends

LAST = RANKS - 1
# Each with the list of all ranks' results, from the stack of their inputs.
CASES = {
    op: (
        lambda x, op=op: distributed.all_reduce(x, op),
        lambda xs, op=op: [getattr(np, op)(xs, axis=0)] * RANKS,
    )
    for op in ("sum", "mean", "max", "min", "prod")
} | {
    "broadcast": (lambda x: distributed.broadcast(x, LAST), lambda xs: [xs[LAST]] * RANKS),
    "gather": (distributed.all_gather, lambda xs: [np.concatenate(xs)] * RANKS),
    "gather-last": (lambda x: distributed.all_gather(x, -1), lambda xs: [np.hstack(xs)] * RANKS),
    "gather-uneven": (
        lambda x: distributed.all_gather(x[: RANK + 1, ...]),
        lambda xs: [np.concatenate([x[: i + 1] for i, x in enumerate(xs)])] * RANKS,
    ),
    "all-to-all": (
        lambda x: distributed.all_to_all(x.T, axis=-1),
        lambda xs: [np.concatenate(part).T for part in np.split(xs, RANKS, axis=1)],
    ),
    "all-to-all-uneven": (
        lambda x: distributed.all_to_all(x, [RANK] * LAST + [6 - RANK * LAST]),
        lambda xs: [
            np.concatenate([np.split(x, i * np.arange(1, RANKS))[r] for i, x in enumerate(xs)])
            for r in range(RANKS)
        ],
    ),
    "scatter": (distributed.reduce_scatter, lambda xs: np.split(xs.sum(0), RANKS)),
    "scatter-mean": (
        lambda x: distributed.reduce_scatter(x.T, "mean", axis=1),
        lambda xs: np.split(xs.mean(0).T, RANKS, axis=1),
    ),
}
cases = pytest.mark.parametrize(("ours", "reference"), CASES.values(), ids=CASES)


def inputs(seed=0):
    return np.random.default_rng(seed).standard_normal((RANKS, 6, 2))


def check(found, expected, tolerance=1e-12):
    np.testing.assert_allclose(found.numpy(), expected, atol=tolerance, strict=True)


@cases
def test_values(ours, reference, device):
    x = xg.asarray(inputs()[RANK]).to(device)
    result = ours(x)
    assert result.device == device
    check(result, reference(inputs())[RANK])
    result[...] = 0
    check(x, inputs()[RANK])


class CountingComm:
    """A communicator that notes the largest buffer of any call."""

    def __init__(self, comm):
        self.comm, self.largest = comm, 0

    def __getattr__(self, name):
        def call(*args, **options):
            self.largest = max(self.largest, *(x.size for x in args if type(x) is np.ndarray))
            return getattr(self.comm, name)(*args, **options)

        return call if name.startswith("I") else getattr(self.comm, name)


@several_ranks
@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(
    "name", ["sum", "broadcast", "gather", "gather-uneven", "scatter", "all-to-all"]
)
def test_large_buffers_go_in_parts(name, dtype, monkeypatch):
    ours, reference = CASES[name]
    xs = inputs() + 1j * inputs(1) if dtype is complex else inputs()
    link = backends.link_for(xg.zeros(1).device)
    monkeypatch.setattr(backends, "MAX_COUNT", 3)
    monkeypatch.setattr(link, "comm", CountingComm(link.comm))
    check(ours(xg.asarray(xs[RANK])), reference(xs)[RANK])
    assert link.comm.largest == 3


@cases
def test_derivatives_are_those_of_the_sum_of_the_losses(ours, reference, device):
    def total(xs):
        return sum(np.sin((i + 1) * y).sum() for i, y in enumerate(reference(xs)))

    def loss(x):
        return xg.sin((RANK + 1) * ours(x)).sum()

    xs, vs, h = inputs(), inputs(1), 1e-4
    x, v = (xg.asarray(array[RANK]).to(device) for array in (xs, vs))
    slope = (total(xs + h * vs) - total(xs - h * vs)) / (2 * h)
    curvature = (total(xs + h * vs) - 2 * total(xs) + total(xs - h * vs)) / h**2
    gradient, bent = xg.jvp(xg.grad(loss), (x,), (v,))
    assert distributed.all_reduce((gradient * v).sum()).item() == pytest.approx(slope, 1e-4)
    assert distributed.all_reduce((bent * v).sum()).item() == pytest.approx(curvature, 1e-4)
    assert distributed.all_reduce(xg.jvp(loss, (x,), (v,))[1]).item() == pytest.approx(slope, 1e-4)
    loss(x.requires_grad_()).backward()
    check(x.grad, gradient.numpy())


@cases
def test_vmap(ours, reference):
    examples = [inputs(seed) for seed in range(4)]
    found = xg.vmap(ours)(xg.asarray(np.stack([xs[RANK] for xs in examples])))
    check(found, np.stack([reference(xs)[RANK] for xs in examples]))


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int64", "float16", "bfloat16", "complex64", "complex128"]
)
def test_dtypes(dtype, device):
    if device.adapter.name == "array_api_strict" and dtype.endswith("float16"):
        pytest.skip("the standard has no half precision")
    xs = xg.asarray(np.arange(100, 100 + 6 * RANKS).reshape(RANKS, 6)).to(device, dtype)
    for found, expected in [
        (distributed.all_reduce(xs[RANK]), xs.sum(0)),
        (distributed.all_reduce(xs[RANK], "mean"), xs.mean(0)),
        (distributed.reduce_scatter(xs[RANK]), xs.sum(0).reshape(RANKS, -1)[RANK]),
        (distributed.broadcast(xs[RANK], LAST), xs[LAST]),
        (distributed.all_gather(xs[RANK]), xs.reshape(-1)),
    ]:
        assert found.dtype == expected.dtype
        assert found.tolist() == expected.tolist()


def test_input_as_users_have_it():
    assert distributed.all_reduce(RANK + 1).item() == RANKS * (RANKS + 1) // 2
    assert distributed.all_gather(float(RANK)).tolist() == list(range(RANKS))
    assert distributed.all_gather(np.arange(RANK)).size == sum(range(RANKS))
    assert distributed.all_reduce(np.empty((0, 3))).shape == (0, 3)
    strided = np.broadcast_to(np.arange(6.0)[::-2], (2, 3))
    check(distributed.all_reduce(strided), RANKS * strided)
    assert np.isnan(distributed.all_reduce(np.nan if RANK == LAST else 1.0, "max").item())
    assert distributed.all_reduce(xg.asarray(6e4, xg.float16), "mean").item() == 6e4


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"'sum', 'mean'.* not 'avg'"):
        _ = distributed.all_reduce(1.0, "avg")
    with pytest.raises(ValueError, match=f"from 0 to {LAST}, not {RANKS}"):
        _ = distributed.broadcast(1.0, RANKS)
    with pytest.raises(xg.ShapeError, match="axis 0"):
        _ = distributed.reduce_scatter(1.0)
    with pytest.raises(ValueError, match="timeout"):
        distributed.init(timeout=0)


def test_an_unused_result_is_pointed_out():
    with pytest.warns(UserWarning, match=r"x = all_reduce\(x\)"):
        distributed.all_reduce(xg.ones(2))


@several_ranks
def test_calls_that_differ_raise_on_all_ranks_and_leave_them_in_step():
    with pytest.raises(RuntimeError, match=r"rank 0 came to all_reduce of float64 \(2,\).*\(3,\)"):
        _ = distributed.all_reduce(xg.ones(3 if RANK else 2))
    with pytest.raises(RuntimeError, match=r"barrier\(\).*broadcast"):
        _ = distributed.broadcast(1.0) if RANK else distributed.barrier()
    with pytest.raises(xg.ShapeError, match="length of 7"):
        _ = distributed.reduce_scatter(xg.ones(7))
    assert distributed.all_reduce(1).item() == RANKS
