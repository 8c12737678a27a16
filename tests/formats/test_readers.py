"""Shards, .npz archives, mapped files and PyTorch's tensors, as sources of weights."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import xpgrad as xg
from xpgrad import nn

both_ways = pytest.mark.parametrize("mmap", [False, True])


def as_lists(state):
    return {name: x.tolist() for name, x in state.items()}


@pytest.fixture
def index(tmp_path):
    safetensors.torch.save_file({"b": torch.ones(2).bfloat16()}, tmp_path / "1.safetensors")
    xg.save({"a": xg.tensor([1j]), "c": xg.arange(2)}, tmp_path / "2.safetensors")
    places = {"b": "1.safetensors", "a": "2.safetensors", "c": "2.safetensors"}
    path = tmp_path / "model.safetensors.index.json"
    path.write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return path


@both_ways
def test_shards_open_by_their_index_or_folder(index, mmap):
    for path in (index, str(index.parent)):
        state = xg.load(path, mmap=mmap)
        assert list(as_lists(state).items()) == [("a", [1j]), ("b", [1, 1]), ("c", [0, 1])]
        assert state["b"].dtype == xg.bfloat16
    index.unlink()
    with pytest.raises(xg.FormatError, match=r"1.safetensors.*2.safetensors.*Name the file"):
        xg.load(index.parent)
    (index.parent / "2.safetensors").unlink()
    assert list(xg.load(index.parent, mmap=mmap)) == ["b"]


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ({"z": "1.safetensors"}, "1.safetensors lacks 'z'"),
        ({"b": ".."}, "same folder"),
        ({"b": "../1.safetensors"}, "same folder"),
        ({"b": "model.safetensors.index.json"}, "shard model.* not safetensors"),
        ({"b": 3}, "no index"),
        ([], "no index"),
    ],
)
def test_a_bad_index_is_named(index, places, cause):
    index.write_text(json.dumps({"weight_map": places}))
    with pytest.raises(xg.FormatError, match=cause):
        xg.load(index)


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_npz(tmp_path, savez):
    arrays = {
        "w": np.arange(6.0).reshape(2, 3).T,
        "n": np.array(3, ">i4"),
        "0.on": np.ones(1, bool),
    }
    savez(path := tmp_path / "a.npz", **arrays)
    state = xg.load(path)
    assert as_lists(state) == as_lists(arrays)
    assert [x.dtype for x in state.values()] == [xg.float64, xg.int32, xg.bool]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(xg.FormatError, match="damaged"):
        xg.load(path)
    savez(path)
    assert xg.load(path) == {}


def test_npz_is_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    np.savez(tmp_path / "a.npz", x=np.array([Marker()]))
    with pytest.raises(xg.FormatError, match="objects"):
        xg.load(tmp_path / "a.npz")
    assert not (tmp_path / "unpickled").exists()


def test_mapping_reads_what_reading_does(tmp_path):
    sample = Path(__file__).with_name("version1.checkpoint")
    assert repr(xg.load(sample, mmap=True)) == repr(xg.load(sample))
    xg.save({"x": xg.ones(9), "empty": xg.ones((0, 2))}, path := tmp_path / "a")
    assert xg.load(path, mmap=True)["empty"].shape == (0, 2)
    (tmp_path / "b").write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(xg.FormatError, match="checksum"):
        xg.load(tmp_path / "b", mmap=True)


def test_a_mapped_model_takes_no_copy(tmp_path):
    xg.save(nn.Linear(512, 512).state_dict(), path := tmp_path / "a")
    model = nn.utils.skip_init(nn.Linear, 512, 512)
    tracemalloc.start()
    try:
        model.load_state_dict(xg.load(path, mmap=True))
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()
    assert (model.weight == xg.load(path)["weight"]).all()


@pytest.mark.parametrize("wrap", [lambda step: step, xg.compile])
def test_a_mapped_model_and_its_file_never_change_each_other(tmp_path, wrap):
    plain, path = nn.Linear(3, 2), tmp_path / "a"
    xg.save(plain.state_dict(), path)
    saved, original, state = (
        path.read_bytes(),
        as_lists(plain.state_dict()),
        xg.load(path, mmap=True),
    )
    model = nn.utils.skip_init(nn.Linear, 3, 2)
    model.load_state_dict(state)
    optimizer = xg.optim.SGD(model.parameters(), lr=1.0)

    @wrap
    def step():
        optimizer.zero_grad()
        model(xg.ones(3)).sum().backward()
        optimizer.step()

    for _ in range(4):
        step()
    model.load_state_dict(state)
    step()
    np.testing.assert_allclose(model.weight.numpy(), plain.weight.numpy() - 1, rtol=1e-6)
    xg.load(path, mmap=True)["weight"][0] = 7
    assert path.read_bytes() == saved
    xg.save(model.state_dict(), path)
    assert as_lists(state) == original
    assert as_lists(xg.load(path)) == as_lists(model.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_pytorch_tensors_save_and_load(tmp_path, dtype):
    theirs = torch.nn.Linear(3, 2, dtype=dtype)
    expected, model = as_lists(theirs.state_dict()), nn.Linear(3, 2)
    model.load_state_dict(dict(theirs.named_parameters()))
    xg.save([theirs.weight.T, theirs.bias[0]], tmp_path / "a")
    loaded = xg.load(tmp_path / "a")
    assert [x.tolist() for x in loaded] == [theirs.weight.T.tolist(), theirs.bias[0].item()]
    assert f"torch.{loaded[0].dtype}" == str(dtype)
    model.load_state_dict(theirs.state_dict(), assign=dtype == torch.bfloat16)
    theirs.weight.data.zero_()
    assert as_lists(model.state_dict()) == expected


def test_a_prefix_is_pointed_out():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    for prefix in ("module.", "_orig_mod.module."):
        with pytest.raises(RuntimeError, match=f"have the prefix '{prefix}'") as error:
            model.load_state_dict(model.state_dict(prefix=prefix))
        assert "strict" not in str(error.value)
    with pytest.raises(RuntimeError, match=r"load it into model\.body"):
        nn.ModuleDict({"body": model}).load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="strict=False"):
        model.load_state_dict({"0.bias": [1.0]})


def test_skip_init_draws_no_weights_and_keeps_the_rest():
    def build():
        model = nn.Sequential(nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2), nn.LSTM(4, 4))
        model.norm = nn.BatchNorm1d(4)
        return model

    position = xg.get_rng_state()
    model = nn.utils.skip_init(build)
    assert xg.get_rng_state() == position
    assert not model[0].weight.any() and model[0].weight.requires_grad
    assert model.norm.running_var.all()
    model.load_state_dict(state := build().state_dict())
    assert as_lists(model.state_dict()) == as_lists(state)
    assert nn.utils.skip_init(lambda: nn.init.normal_(nn.Buffer([0.0]))).all()
    with pytest.raises(TypeError):
        nn.utils.skip_init(nn.Linear)
    assert nn.Linear(2, 2).weight.all()
