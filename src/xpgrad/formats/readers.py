"""Reading safetensors files, the index of a model in shards, and NumPy's .npz archives."""

import json
import math
import mmap
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from xpgrad.core.dtypes import as_dtype
from xpgrad.core.errors import FormatError
from xpgrad.formats.tree_spec import STORABLE, Arrays, StaysOnHost
from xpgrad.mpi_exit import PARENT_VARIABLE

DTYPES = {
    "BOOL": "bool", "BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64",
    "C64": "complex64", "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
}  # fmt: skip
SHARDED_KEY = "xpgrad.sharded"  # the positions, in order of name, of the entries that were sharded
PIECE_BYTES = 1 << 22
ZIP_STARTS = (b"PK\3\4", b"PK\5\6")  # an archive with members, and an empty one
PICKLE = (
    "a pickle, as torch.save writes. Open it with that library, and write it again with "
    "safetensors.torch.save_file or xg.save"
)
OTHER_FILES = {  # by their first bytes
    (b"\x80\2\x8a", b"\x80\4\x95", b"\x80\5\x95"): PICKLE,
    (b"\x93NUMPY",): "a NumPy array: use np.load",
    (b"version https://git-lfs",): "a pointer of Git LFS: fetch the weights with git lfs pull",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page: download the file that it links to",
    (b'{\n  "', b'{\r\n  "', b'{"metadata"'): "JSON. The name of an index must end in .json",
}


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:  # open() gives the clearest error for a bad path
        return file.read(64)


def read_safetensors(path: Path, is_mapped: bool) -> tuple[dict[str, str], Arrays]:
    """The file's metadata, and its arrays in order of name.

    A rank of a job maps the tables that were sharded, since it will read only its own rows.
    """
    start = first_bytes(path)
    try:
        with safe_open(path, "numpy", backend="pread") as file:  # this checks the whole header
            metadata = file.metadata() or {}
            maps_tables = SHARDED_KEY in metadata and PARENT_VARIABLE in os.environ
            if (is_mapped or maps_tables) and np.little_endian:
                return _mapped(path, is_mapped, maps_tables)
            arrays = {}
            for name in file.keys():  # noqa: SIM118 (the file is no dict)
                _dtype(name, file.get_slice(name).get_dtype())
                arrays[name] = file.get_tensor(name)
            return metadata, arrays
    except SafetensorError as error:
        for signs, kind in OTHER_FILES.items():
            if start.startswith(signs):
                raise FormatError(f"it is not safetensors, but {kind}") from None
        raise FormatError(f"it is damaged, cut short, or not safetensors ({error})") from None
    except FormatError:
        raise
    except (ValueError, OverflowError) as error:
        raise FormatError(f"an entry has a shape that no array can have ({error})") from None


def _dtype(name: str, code: str) -> np.dtype[Any]:
    """For bfloat16 this imports ml_dtypes, without which safetensors cannot read the entry."""
    if code not in DTYPES:
        raise FormatError(f"{name!r} has the dtype {code}, which xpgrad does not support")
    return as_dtype(DTYPES[code])


def _mapped(path: Path, maps_all: bool, maps_tables: bool) -> tuple[dict[str, str], Arrays]:
    """Arrays on the file's own pages. The map is copy-on-write, so no write reaches the file."""
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    data_start = 8 + int.from_bytes(memory[:8], "little")
    header = json.loads(memory[8:data_start])
    metadata, arrays = header.pop("__metadata__", None) or {}, {}
    tables = metadata.get(SHARDED_KEY, "").split() if maps_tables else []
    for number, (name, entry) in enumerate(sorted(header.items())):
        offset, shape = data_start + entry["data_offsets"][0], entry["shape"]
        array = np.frombuffer(memory, _dtype(name, entry["dtype"]), math.prod(shape), offset)
        is_table = str(number) in tables
        array = array if array.flags.aligned and (maps_all or is_table) else array.copy()
        arrays[name] = array.reshape(shape).view(StaysOnHost if is_table else np.ndarray)
    return metadata, arrays


def pieces_of(array: np.ndarray) -> Iterator[np.ndarray]:
    """The little-endian bytes of a C-ordered array. Mapped pages are released after each piece."""
    data = (array if np.little_endian else array.byteswap()).reshape(-1).view(np.uint8)
    owner: Any = array
    while type(array) is StaysOnHost and isinstance(owner, np.ndarray):
        owner = owner.base
    memory = getattr(owner, "obj", None)  # a map is held through a memoryview
    for start in range(0, data.size, PIECE_BYTES):
        yield data[start : start + PIECE_BYTES]
        if isinstance(memory, mmap.mmap) and hasattr(memory, "madvise"):
            memory.madvise(mmap.MADV_DONTNEED)  # safe, as nothing has written to the map yet


def model_file_in(folder: Path) -> Path:
    """The folder's only index of shards, or else its only safetensors file."""
    found = sorted(folder.glob("*.safetensors.index.json")) or sorted(folder.glob("*.safetensors"))
    if len(found) != 1:
        raise FormatError(
            "a folder needs one *.safetensors.index.json or one *.safetensors, and this one has "
            f"{[path.name for path in found]!s:.200}. Name the file to load"
        )
    return found[0]


def read_index(index: Path) -> dict[str, Path]:
    """The shard that holds each tensor, in order of name. Shards lie beside their index."""
    try:
        places = json.loads(index.read_bytes())["weight_map"]
        if ".." in places.values():  # `with_name` refuses every other way out of the folder
            raise ValueError("Invalid name '..'")
        return {name: index.with_name(file) for name, file in sorted(places.items())}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError(
            'it is no index of shards, whose "weight_map" gives for each tensor the name of a '
            f"file in the same folder ({error!r:.200})"
        ) from None


def read_npz(path: Path) -> Arrays:
    """The arrays that `np.savez` wrote. NumPy refuses those that would need unpickling."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
            if not all(member.endswith(".npy") for member in members):
                raise FormatError(f"it is not safetensors or .npz, but a zip archive or {PICKLE}")
            return {name.removesuffix(".npy"): _read_npy(archive, name) for name in members}
    except FormatError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        raise FormatError(f"it is damaged, or holds objects and not arrays ({error})") from None


def _read_npy(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
    if array.dtype.name not in STORABLE:
        raise FormatError(f"{name!r} has the dtype {array.dtype}, which no tensor has: use np.load")
    return array.astype(as_dtype(array.dtype), copy=False)
