"""Saving and loading trees as safetensors files. docs/checkpoints.md describes the format."""

import json
import os
import zlib
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from xpgrad.core.dtypes import as_dtype
from xpgrad.core.errors import FormatError
from xpgrad.formats.atomic import replacing
from xpgrad.formats.tree_spec import Arrays, join_tree, on_default_device, split_tree

VERSION = "1"
# With three keys, a file in which one is damaged is still recognized as one of ours.
VERSION_KEY, OUTLINE_KEY, CHECKSUM_KEY = KEYS = ("xpgrad.version", "xpgrad.tree", "xpgrad.crc32")
READABLE = {
    "BOOL", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "F16", "BF16", "F32", "F64", "C64"
}  # fmt: skip
OTHER_FILES = {  # by their first bytes
    (b"PK\3\4", b"\x80\2\x8a", b"\x80\4\x95", b"\x80\5\x95"): (
        "a zip archive or a pickle, as torch.save and np.savez write. Open it with that library, "
        "and write it again with safetensors.torch.save_file or xg.save"
    ),
    (b"\x93NUMPY",): "a NumPy array: use np.load",
    (b"version https://git-lfs",): "a pointer of Git LFS: fetch the weights with git lfs pull",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page: download the file that it links to",
    (b'{\n  "', b'{\r\n  "', b'{"metadata"'): (
        "JSON. If it is the index of a model in shards, load each shard and join the dicts"
    ),
}


def save(tree: Any, path: str | os.PathLike[str]) -> None:
    """Keep a tree of tensors, arrays and plain values in one safetensors file.

    The file is replaced in one step, so a failed or killed save leaves the old one whole.

    >>> import tempfile, xpgrad as xg
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save({"epoch": 3, "weight": xg.ones(2)}, f"{folder}/run.safetensors")
    ...     load(f"{folder}/run.safetensors")
    {'epoch': 3, 'weight': Tensor([1., 1.])}
    """
    path = _as_path(path, "save(tree, path)")
    outline, arrays = split_tree(tree)
    text = json.dumps(outline, separators=(",", ":"))
    metadata = {VERSION_KEY: VERSION, OUTLINE_KEY: text, CHECKSUM_KEY: _checksum(text, arrays)}
    with replacing(path) as draft:
        try:
            save_file(arrays, draft, metadata)
        except SafetensorError as error:
            if "header too large" in str(error):
                raise ValueError(
                    f"Cannot save {path}: safetensors allows 100 MB for names and plain values. "
                    "Store long lists as arrays, and long text as bytes."
                ) from None
            raise OSError(f"Cannot save {path}: {error}") from None


def load(path: str | os.PathLike[str]) -> Any:
    """The tree that `save` kept, or a dict of the tensors in any other safetensors file.

    Tensors go to the default device. Nothing in the file is run as code.
    """
    path = _as_path(path, "load(path)")
    try:
        metadata, arrays = _read(path)
        if not any(key in metadata for key in KEYS):
            return {name: on_default_device(arrays.pop(name)) for name in list(arrays)}
        return join_tree(_verified_outline(metadata, arrays), arrays)
    except FormatError as error:
        raise FormatError(f"Cannot load {path}: {error}.") from None


def _as_path(path: Any, call: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{call} needs a str or a Path as path, not a {type(path).__name__}.")
    return os.fspath(path)


def _read(path: str) -> tuple[dict[str, str], Arrays]:
    with open(path, "rb") as raw:  # open() gives the clearest error for a bad path
        start = raw.read(64)
    try:
        # A memory map would double the memory in use, and crash if the file shrank meanwhile.
        with safe_open(path, "numpy", backend="pread") as file:
            metadata = file.metadata() or {}
            _check_version(metadata.get(VERSION_KEY, VERSION))
            names = file.keys()
            return metadata, {name: _read_array(file, name) for name in names}
    except SafetensorError as error:
        for signs, kind in OTHER_FILES.items():
            if start.startswith(signs):
                raise FormatError(f"it is not safetensors, but {kind}") from None
        raise FormatError(f"it is damaged, cut short, or not safetensors ({error})") from None


def _check_version(version: str) -> None:
    if version != VERSION:
        cause = "upgrade xpgrad" if version.isdecimal() else "the file is damaged"
        raise FormatError(
            f"it has format version {version!r}, and this release reads {VERSION!r}: {cause}"
        )


def _read_array(file: Any, name: str) -> np.ndarray:
    dtype = file.get_slice(name).get_dtype()
    if dtype not in READABLE:
        raise FormatError(f"{name!r} has the dtype {dtype}, which xpgrad does not support")
    if dtype == "BF16":
        as_dtype("bfloat16")  # imports ml_dtypes, which registers the dtype with NumPy
    try:
        return file.get_tensor(name)
    except (ValueError, OverflowError) as error:
        raise FormatError(f"{name!r} has a shape that no array can have ({error})") from None


def _verified_outline(metadata: dict[str, str], arrays: Arrays) -> str:
    if missing := [key for key in KEYS if key not in metadata]:
        raise FormatError(f"it is damaged, as its metadata lacks {missing}")
    if _checksum(metadata[OUTLINE_KEY], arrays) != metadata[CHECKSUM_KEY]:
        raise FormatError("its checksum does not match, so it was damaged or edited after saving")
    return metadata[OUTLINE_KEY]


def _checksum(outline: str, arrays: Arrays) -> str:
    """CRC-32 of the outline, then of each array's name, dtype, shape and little-endian bytes."""
    crc = zlib.crc32(outline.encode())
    for name, array in sorted(arrays.items()):
        label = " ".join([name, array.dtype.name, *map(str, array.shape)])
        data = array if np.little_endian else array.byteswap()
        crc = zlib.crc32(data.reshape(-1).view(np.uint8).data, zlib.crc32(label.encode(), crc))
    return f"{crc:08x}"
