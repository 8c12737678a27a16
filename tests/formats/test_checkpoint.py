"""What is saved comes back whole, here and in other safetensors readers."""

import collections
import enum
import math
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import array_api_strict
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import xpgrad as xg
from xpgrad import nn
from xpgrad.core.dtypes import ALL

DTYPES = [*ALL, np.dtype(ml_dtypes.bfloat16)]
OTHER_DEVICE = array_api_strict.Device("device1")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "epoch_12.safetensors"


def round_trip(tree, path):
    xg.save(tree, path)
    return xg.load(path)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, xg.Tensor):
        assert actual.requires_grad == expected.requires_grad
        assert_same(actual.numpy(), expected.numpy())
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, float | complex):
        assert repr(actual) == repr(expected)  # tells -0.0 from 0.0, and finds NaN equal
    else:
        assert actual == expected


def sample():
    """The contents of version1.checkpoint, which is never to be written again."""
    return {
        "weight": xg.tensor([[1.5, -2.0], [0.25, 8.0]], dtype="float32"),
        "learned": [nn.Parameter([1.0, 2.0]), xg.tensor(3.0, requires_grad=True)],
        "learned.0": np.array([1, 2, 3], ml_dtypes.bfloat16),
        "__metadata__": np.array([[1 + 2j], [3 - 4j]]),
        "plain": (None, True, -7, -(2**70), 0.1, math.inf, math.nan, 1 - 2.5j, "é😀", b"\x00\xff"),
        7: {(1, "a"): np.float16(0.5), None: np.zeros((0, 3), bool)},
    }


def test_version_1_file_opens():
    assert_same(xg.load(Path(__file__).with_name("version1.checkpoint")), sample())


@pytest.mark.parametrize(
    "tree",
    [
        sample(),
        None,
        {},
        [[], (), {}, "", b""],
        [2**53, 2**53 + 1, 10**5000, -0.0, 5e-324, 1e22, 1.0, -math.inf, complex(-0.0, math.nan)],
        ["\ud800", "a\0b\r\n", "nan", {"int": "0x1"}, {"tensor": "value", "requires_grad": True}],
        dict.fromkeys([1, "1", 2.5, None, b"k", (1, (2,)), np.int8(4), 3j, False], np.ones(1)),
        {"\ud800": np.ones(1), "\\ud800": np.ones(2), "": np.ones(3), "é/\n\0": np.ones(4)},
        xg.tensor([1, 2]),
    ],
    ids=lambda tree: type(tree).__name__,
)
def test_round_trip(tree, path):
    assert_same(round_trip(tree, str(path)), tree)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_shapes_and_strides(dtype, path):
    base = (np.arange(24) % 7).reshape(2, 3, 4).astype(dtype)
    base = base * dtype.type(1 + 2j) if dtype.kind == "c" else base
    arrays = [base, base.T, base[::-1, :, ::2], base[:, :0], base[1, 1, 1, ...], base[0, :, :1]]
    arrays += [np.broadcast_to(base[0, 0], (3, 4)), np.asfortranarray(base)]
    tree = [arrays, [xg.asarray(array) for array in arrays], base[1, 1, 1], xg.tensor(base).T[1:]]
    loaded = round_trip(tree, path)
    assert_same(loaded, tree)
    assert all(array.flags.writeable and array.flags.aligned for array in loaded[0])


@pytest.mark.parametrize("dtype", [">f4", ">i8", ">c16"])
def test_big_endian_arrays_keep_their_values(dtype, path):
    assert round_trip(np.arange(3).astype(dtype), path).tolist() == [0, 1, 2]


def test_subclasses_come_back_plain(path):
    point = collections.namedtuple("Point", "x y")(1, 2)
    tree = collections.OrderedDict(b=point, a=collections.Counter("xx"), c=np.str_("s"))
    assert_same(round_trip(tree, path), {"b": (1, 2), "a": {"x": 2}, "c": "s"})


def test_names_never_collide_and_top_level_keys_keep_theirs(path):
    values = [np.full(1, n) for n in range(7)]
    tree = {"a": {"b": values[0]}, "a.b": values[1], "a.b#2": values[2], "__metadata__": values[3]}
    tree |= {0: values[4], "0": values[5], "__metadata__#2": values[6]}
    assert_same(round_trip(tree, path), tree)
    theirs = safetensors.numpy.load_file(path)
    assert [theirs[key].item() for key in ("a.b", "a.b#2", "0", "__metadata__#2")] == [1, 2, 5, 6]


def test_loaded_values_are_independent_and_writeable(path):
    layer = nn.Linear(2, 2, bias=False)
    loaded = round_trip(nn.Sequential(layer, layer).state_dict(), path)
    loaded["0.weight"][...] = 0
    path.write_bytes(b"")
    assert not loaded["0.weight"].any()
    assert loaded["1.weight"].tolist() == layer.weight.tolist()


def test_a_computed_tensor_comes_back_as_a_leaf(path):
    loaded = round_trip(xg.tensor([1.0, 2.0], requires_grad=True) * 3, path)
    (loaded * loaded).sum().backward()
    assert loaded.grad.tolist() == [6.0, 12.0]


def test_other_namespaces(path):
    bare = array_api_strict.asarray([[1.0, 2.0]], device=OTHER_DEVICE)
    loaded = round_trip([xg.asarray(bare).T, bare], path)
    assert_same(loaded, [xg.tensor([[1.0], [2.0]]), np.array([[1.0, 2.0]])])
    assert loaded[0].device == "cpu"
    with xg.use(array_api_strict, OTHER_DEVICE) as device:
        tensor, array = xg.load(path)
    assert (tensor.device, tensor.tolist(), type(array)) == (device, [[1.0], [2.0]], np.ndarray)


def test_state_dict_opens_in_other_readers(path):
    state = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)).state_dict()
    xg.save(state, path)
    theirs = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2))
    theirs.load_state_dict(safetensors.torch.load_file(path))
    for loaded in (safetensors.numpy.load_file(path), theirs.state_dict()):
        assert {k: v.tolist() for k, v in loaded.items()} == {
            k: v.tolist() for k, v in state.items()
        }


def test_other_writers_files_open_in_a_fresh_process(path):
    tensors = {"w": torch.tensor([1.5, -2.0], dtype=torch.bfloat16), "n": torch.tensor(3)}
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    code = "import sys, xpgrad; print(xpgrad.load(sys.argv[1]))"
    run = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert run.stdout == "{'n': Tensor(3), 'w': Tensor([1.5, -2], dtype=bfloat16)}\n", run.stderr


def test_loading_and_saving_make_no_second_copy(path):
    tree = {"tensor": xg.ones(2**18), "array": np.ones(2**18), "p": nn.Parameter(np.ones(2**18))}
    xg.save(tree, path)
    tracemalloc.start()
    try:
        xg.save(xg.load(path), path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * path.stat().st_size


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({1, 2}, "type set"),
        (Path("x"), "Path"),
        (enum.IntEnum("Colour", "RED").RED, "type Colour"),
        (nn.ReLU(), r"state_dict\(\)"),
        (np.array(["a"]), "dtype <U1"),
        (np.array([None]), "dtype object"),
        (np.datetime64("2020"), "dtype datetime64"),
        (np.ma.masked_array([1.0], [True]), "masked"),
        ({xg.ones(1): 1}, "key of type Tensor"),
    ],
)
def test_unsupported_values_are_named_before_anything_is_written(value, cause, path):
    with pytest.raises(TypeError, match=rf"tree\['config'\]\[1\].*{cause}"):
        xg.save({"fine": np.ones(2), "config": [0, value]}, path)
    assert not list(path.parent.iterdir())


def test_cycles_and_deep_nesting_are_refused(path):
    cycle = {"items": []}
    cycle["items"] += [cycle, cycle]
    with pytest.raises(ValueError, match=r"tree\['items'\]\[0\]: it contains itself"):
        xg.save(cycle, path)
    deep = 1
    for _ in range(100):
        deep = {"a": deep}
    assert round_trip(deep, path) == deep
    with pytest.raises(ValueError, match="more than 100 deep"):
        xg.save([deep], path)


@pytest.mark.parametrize(
    "wrap", [lambda x: [x], lambda x: (x,), lambda x: {"a": x}, lambda x: {(1,): 2, "a": [x]}]
)
def test_whatever_save_accepts_loads(wrap, path):
    tree = 1
    with pytest.raises(ValueError, match="more than 100 deep"):
        for _ in range(101):
            tree = wrap(tree)
            xg.save(tree, path)
            assert xg.load(path) == tree


MALFORMED = {
    "just too deep": ("[" * 101 + "]" * 101, "more than 100 deep"),
    "far too deep": ("[" * 10**6 + "]" * 10**6, "more than 100 deep"),
    "deep tuples": ('{"tuple":[' * 200 + "]}" * 200, "more than 100 deep"),
    "deep dicts": ('{"dict":[["a",' * 101 + "1" + "]]}" * 101, "more than 100 deep"),
    "deep objects": ('{"a":' * 900 + "1" + "}" * 900, "deep|unknown part"),
    "not JSON": ("[1,", "malformed"),
    "long number": ("9" * 10**5, "malformed"),
    "bad int": ('{"int":"twelve"}', "malformed"),
    "bad float": ('{"complex":["1","i"]}', "malformed"),
    "list as key": ('{"dict":[[[1],2]]}', "malformed"),
    "no pair": ('{"dict":[[1,2,3]]}', "malformed"),
    "text as pair": ('{"dict":["ab"]}', "unknown part"),
    "integer gradient": ('{"tensor":"x","requires_grad":true}', "malformed"),
    "not complex": ('{"array":"x","pairs":true}', "pairs of float64"),
    "array used twice": ('[{"array":"x"},{"array":"x"}]', "lacks the array"),
    "array left over": ("[]", "no place for the array 'x'"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_outline_with_a_right_checksum_is_refused(name, path):
    (outline, cause), x = MALFORMED[name], np.arange(2, dtype="<i8")
    crc = zlib.crc32(outline.encode() + b"x int64 2" + x.tobytes())
    metadata = {"xpgrad.version": "1", "xpgrad.tree": outline, "xpgrad.crc32": f"{crc:08x}"}
    safetensors.numpy.save_file({"x": x}, path, metadata)
    with pytest.raises(xg.FormatError, match=cause):
        xg.load(path)


def test_an_outline_too_large_to_load_is_not_saved(path):
    xg.save("old", path)
    with pytest.raises(ValueError, match="100 MB"):
        xg.save("x" * 100_000_001, path)
    assert xg.load(path) == "old"


def test_swapped_arguments(path):
    with pytest.raises(TypeError, match=r"save\(tree, path\).*not a dict"):
        xg.save(path, {})


def test_every_truncation_and_flipped_byte_is_refused(path):
    xg.save({"w": xg.ones((2, 3), "float32"), "n": [12, np.arange(2)]}, path)
    whole = path.read_bytes()
    damaged = [whole[:length] for length in range(len(whole))] + [whole + b"\0"]
    for i, byte in enumerate(whole):
        damaged += [whole[:i] + bytes([byte ^ bit]) + whole[i + 1 :] for bit in (1, 4, 128)]
    damaged += [whole.replace(b"F32", b"I32"), whole.replace(b"[2,3]", b"[3,2]")]
    with path.open("rb+", buffering=0) as file:
        for contents in damaged:
            file.seek(0)
            file.truncate(file.write(contents))
            with pytest.raises(xg.FormatError, match="epoch_12"):
                xg.load(path)


def test_files_that_cannot_be_read_say_why(path):
    with pytest.raises(FileNotFoundError, match="epoch_12"):
        xg.load(path)
    with pytest.raises(xg.FormatError, match="a folder needs one"):
        xg.load(path.parent)
    safetensors.numpy.save_file({}, path, {"xpgrad.version": "2"})
    with pytest.raises(xg.FormatError, match=r"epoch_12.*version '2'.*upgrade"):
        xg.load(path)
    safetensors.torch.save_file({"w": torch.ones(2, dtype=torch.float8_e4m3fn)}, path)
    with pytest.raises(xg.FormatError, match=r"epoch_12.*'w'.*F8_E4M3"):
        xg.load(path)
    torch.save({"w": torch.ones(2)}, path)
    with pytest.raises(xg.FormatError, match=r"epoch_12.*not safetensors"):
        xg.load(path)


@pytest.mark.parametrize(
    ("write", "advice"),
    [
        (lambda file: torch.save({}, file), "save_file"),
        (lambda file: torch.save({}, file, _use_new_zipfile_serialization=False), "save_file"),
        (lambda file: np.save(file, np.ones(2)), "np.load"),
        (lambda file: file.write(b"version https://git-lfs.github.com/spec/v1\n"), "lfs pull"),
        (lambda file: file.write(b"<!doctype html>\n<html>"), "web page"),
        (lambda file: file.write(b'{\n  "metadata": {}, "weight_map": {}}'), "end in .json"),
    ],
)
def test_a_file_of_another_kind_is_named(path, write, advice):
    with path.open("wb") as file:
        write(file)
    with pytest.raises(xg.FormatError, match=f"epoch_12.*not safetensors.*{advice}"):
        xg.load(path)
