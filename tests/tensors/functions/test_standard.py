"""The parts of the Array API that no row of the op table reaches: DLPack, inspection and sets."""

import array_api_compat
import array_api_strict
import numpy as np
import pytest
import torch

import xpgrad as xg


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "complex128"])
@pytest.mark.parametrize("key", [..., (0, 1), (slice(None), slice(None, None, -2)), slice(0)])
def test_dlpack_round_trip(dtype, key):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    tensor = xg.asarray(array)[key]
    for theirs in (np.from_dlpack(tensor), torch.from_dlpack(tensor)):
        np.testing.assert_array_equal(xg.from_dlpack(theirs).numpy(), array[key], strict=True)


def test_writes_on_either_side_of_dlpack_stay_there():
    ours = xg.ones(2)
    theirs = torch.from_dlpack(ours)
    theirs += 1
    borrowed = xg.from_dlpack(theirs)
    borrowed += 1
    assert (ours.tolist(), theirs.tolist(), borrowed.tolist()) == ([1, 1], [2, 2], [3, 3])
    shared = np.from_dlpack(ours, copy=False)
    assert np.shares_memory(shared, ours.array) and not shared.flags.writeable


def test_a_write_that_would_miss_the_tensor_raises():
    ours = xg.ones(2)
    with pytest.raises(ValueError, match="read-only"):
        np.from_dlpack(ours)[0] = 5
    np.from_dlpack(ours, copy=True)[0] = 5
    assert ours.tolist() == [1, 1]


def test_dlpack_from_another_library():
    other_device = xg.asarray(array_api_strict.ones(1)).device
    tensor = xg.tensor([1.0, 2.0], device=other_device)
    assert np.from_dlpack(tensor, device="cpu").tolist() == [1, 2]
    assert xg.from_dlpack(np.ones(2), device=other_device).device == other_device
    with pytest.raises(BufferError, match="cannot be exported"):
        tensor.__dlpack__(dl_device=(7, 0))


def test_dlpack_never_drops_a_gradient():
    def swallowing(x):
        try:
            return np.from_dlpack(x).sum()
        except Exception:
            return x.sum()

    leaf = xg.ones(2, requires_grad=True)
    for attempt in (
        lambda: torch.from_dlpack(leaf),
        lambda: xg.grad(swallowing)(np.ones(2)),
        lambda: xg.jvp(np.from_dlpack, (np.ones(2),), (np.ones(2),)),
        lambda: xg.vmap(np.from_dlpack)(np.ones((2, 2))),
    ):
        with pytest.raises(xg.GradientError, match=r"(?i)DLPack"):
            attempt()
    assert np.from_dlpack(leaf.detach()).tolist() == [1, 1]
    assert xg.grad(lambda x: xg.from_dlpack(x) ** 2)(3.0) == 6


def test_inspection(device):
    assert array_api_compat.array_namespace(xg.ones(1), 2.0, api_version="2025.12") is xg
    info = xg.__array_namespace_info__()
    with xg.use(device):
        assert info.default_device() == device and device in info.devices()
        assert info.default_dtypes()["real floating"] == xg.asarray(1.0).dtype
        assert info.dtypes(kind="real floating") == {"float32": xg.float32, "float64": xg.float64}
    assert xg.finfo(xg.ones(1, "complex64", device=device)).eps == 2**-23
    assert xg.finfo(xg.bfloat16).eps == 2**-7 and xg.isdtype(xg.bfloat16, "real floating")
    assert xg.iinfo(xg.int8).max == 127 and not xg.can_cast(xg.int64, xg.float32)
    with pytest.raises(ValueError, match="not a kind"):
        xg.isdtype(xg.int8, "integer")


@pytest.mark.parametrize("seed", range(6))
def test_sets_match_numpy(seed):
    rng = np.random.default_rng(seed)
    pool = np.array([0.0, -0.0, 1.0, -2.5, np.inf, np.nan, 1j, 1 + 1j])
    pool = pool if seed % 2 else pool.real
    x, table = rng.choice(pool, (seed, 3)), rng.choice(pool, 3)
    for found, expected in zip(xg.unique_all(x), np.unique_all(x), strict=True):
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)
    np.testing.assert_array_equal(xg.isin(x, table).numpy(), np.isin(x, table), strict=True)


def test_isin_compares_integers_exactly():
    table = np.array([2**63, 2**53], np.uint64)
    assert xg.isin([2**53 + 1, 2**53, -(2**63)], table).tolist() == [False, True, False]


def test_complex_expm1_has_the_limits_of_exp():
    z = xg.asarray([complex(np.inf, 0), complex(-np.inf, 1), 1e-20j])
    assert xg.expm1(z).tolist()[:2] == [np.inf, -1]
    assert xg.expm1(z)[2].imag == 1e-20


def test_a_bad_axis_is_an_index_error_too():
    for error in (IndexError, xg.ShapeError):
        with pytest.raises(error, match="Axis 3"):
            xg.expand_dims(xg.ones(2), axis=3)


def test_where_with_a_condition_alone():
    assert [x.tolist() for x in xg.where([[0, 2], [3, 0]])] == [[0, 1], [1, 0]]
    with pytest.raises(TypeError, match="None"):
        xg.where([True], 1.0)
