"""Saving and loading trees as safetensors files. docs/checkpoints.md describes the format."""

import json
import math
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from xpgrad.core.errors import FormatError
from xpgrad.formats import readers
from xpgrad.formats.atomic import replacing
from xpgrad.formats.tree_spec import Arrays, StreamedTable, join_tree, on_default_device, split_tree

VERSION = "1"
# With three keys, a file in which one is damaged is still recognized as one of ours.
VERSION_KEY, OUTLINE_KEY, CHECKSUM_KEY = KEYS = ("xpgrad.version", "xpgrad.tree", "xpgrad.crc32")
MAX_HEADER_BYTES = 100_000_000
LONG_HEADER = (
    "safetensors allows 100 MB for names and plain values. Store long lists as arrays, and long "
    "text as bytes."
)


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
    outline, arrays, sharded = split_tree(tree)
    text = json.dumps(outline, separators=(",", ":"))
    metadata = {VERSION_KEY: VERSION, OUTLINE_KEY: text}
    if sharded:
        numbers = [str(n) for n, name in enumerate(sorted(arrays)) if name in sharded]
        metadata[readers.SHARDED_KEY] = " ".join(numbers)
    with replacing(path) as draft:
        if any(isinstance(x, StreamedTable) for x in arrays.values()):
            _write_in_pieces(arrays, draft, metadata)
            return
        try:
            save_file(arrays, draft, metadata | {CHECKSUM_KEY: _checksum(text, arrays)})
        except SafetensorError as error:
            if "header too large" in str(error):
                raise ValueError(f"Cannot save {path}: {LONG_HEADER}") from None
            raise OSError(f"Cannot save {path}: {error}") from None


def _write_in_pieces(arrays: dict[str, Any], path: Path, metadata: dict[str, str]) -> None:
    """Write a safetensors file ourselves, since the library needs all its arrays in memory."""
    codes, entries, end = {name: code for code, name in readers.DTYPES.items()}, {}, 0
    for name in sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize):  # keeps all aligned
        x = arrays[name]
        span = [end, end := end + math.prod(x.shape) * x.dtype.itemsize]
        entries[name] = {"dtype": codes[x.dtype.name], "shape": x.shape, "data_offsets": span}

    def header(checksum: str) -> bytes:
        text = json.dumps({"__metadata__": metadata | {CHECKSUM_KEY: checksum}} | entries).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    if (data_start := len(header("0" * 8))) > MAX_HEADER_BYTES:
        raise ValueError(f"Cannot save this tree: {LONG_HEADER}")
    with path.open("wb") as file:

        def written(name: str) -> Iterator[np.ndarray]:
            x = arrays[name]
            file.seek(data_start + entries[name]["data_offsets"][0])
            for rows in x.pieces() if isinstance(x, StreamedTable) else [x]:
                for piece in readers.pieces_of(rows):
                    file.write(piece.data)
                    yield piece

        checksum = _checksum(metadata[OUTLINE_KEY], arrays, written)
        file.seek(0)
        file.write(header(checksum))


def load(path: str | os.PathLike[str], *, mmap: bool = False) -> Any:
    """The tree that `save` kept, or a dict of the tensors in another writer's file.

    That may be safetensors, a model in shards (its index or its folder), or NumPy's .npz. Tensors
    go to the default device, and nothing in the file is run as code. With `mmap`, safetensors are
    mapped into memory and not read: docs/checkpoints.md says when that is safe.
    """
    file = Path(_as_path(path, "load(path)"))
    try:
        file = readers.model_file_in(file) if file.is_dir() else file
        # Bytes 4 to 7 of a safetensors file, whatever its name, are the zeros of a length.
        if file.suffix == ".json" and readers.first_bytes(file)[4:8] != bytes(4):
            return _load_shards(file, mmap)
        return _load_file(file, mmap)
    except FormatError as error:
        raise FormatError(f"Cannot load {file}: {error}.") from None


def _as_path(path: Any, call: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{call} needs a str or a Path as path, not a {type(path).__name__}.")
    return os.fspath(path)


def _load_file(file: Path, is_mapped: bool) -> Any:
    if readers.first_bytes(file).startswith(readers.ZIP_STARTS):
        metadata, arrays = dict[str, str](), readers.read_npz(file)
    else:
        metadata, arrays = readers.read_safetensors(file, is_mapped)
    if not any(key in metadata for key in KEYS):
        return {name: on_default_device(arrays.pop(name)) for name in list(arrays)}
    _check_version(metadata.get(VERSION_KEY, VERSION))
    return join_tree(_verified_outline(metadata, arrays), arrays)


def _load_shards(index: Path, is_mapped: bool) -> dict[str, Any]:
    files, shards = readers.read_index(index), dict[Path, Any]()
    for name, file in files.items():
        try:
            if file not in shards:
                shards[file] = _load_file(file, is_mapped)
        except FormatError as error:
            raise FormatError(f"its shard {file.name} fails, as {error}") from None
        if not isinstance(shards[file], dict) or name not in shards[file]:
            raise FormatError(f"its shard {file.name} lacks {name!r}")
    return {name: shards[file][name] for name, file in files.items()}


def _check_version(version: str) -> None:
    if version != VERSION:
        cause = "upgrade xpgrad" if version.isdecimal() else "the file is damaged"
        raise FormatError(
            f"it has format version {version!r}, and this release reads {VERSION!r}: {cause}"
        )


def _verified_outline(metadata: dict[str, str], arrays: Arrays) -> str:
    if missing := [key for key in KEYS if key not in metadata]:
        raise FormatError(f"it is damaged, as its metadata lacks {missing}")
    if _checksum(metadata[OUTLINE_KEY], arrays) != metadata[CHECKSUM_KEY]:
        raise FormatError("its checksum does not match, so it was damaged or edited after saving")
    return metadata[OUTLINE_KEY]


def _checksum(
    outline: str, arrays: Arrays, bytes_of: Callable[[str], Iterator[np.ndarray]] | None = None
) -> str:
    """CRC-32 of the outline, then of each array's name, dtype, shape and little-endian bytes."""
    crc = zlib.crc32(outline.encode())
    for name, array in sorted(arrays.items()):
        label = " ".join([name, array.dtype.name, *map(str, array.shape)])
        crc = zlib.crc32(label.encode(), crc)
        for piece in bytes_of(name) if bytes_of else readers.pieces_of(array):
            crc = zlib.crc32(piece.data, crc)
    return f"{crc:08x}"
