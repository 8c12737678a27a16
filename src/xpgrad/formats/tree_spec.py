"""A tree as named arrays plus a JSON outline of the rest. docs/checkpoints.md has the format."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.devices import default_device
from xpgrad.core.errors import FormatError
from xpgrad.nn.module import Parameter
from xpgrad.ops.creation import to_device
from xpgrad.tensors.from_python import from_pytorch_state, is_array
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.sparse import SparseGradient
from xpgrad.tensors.tensor import Tensor, wrap_mutable

MAX_DEPTH = 100
TOO_DEEP = f"its tree is nested more than {MAX_DEPTH} deep"
LARGEST_JSON_INTEGER = 2**53  # many JSON readers round beyond it
STORABLE = {dtype.name for dtype in dtypes.ALL} | {"bfloat16"}

Json = Any
Arrays = dict[str, np.ndarray]
Place = tuple[Any, ...]  # the keys and positions that lead to a value


@dataclass(frozen=True)
class StreamedTable:
    """A tensor that is too large to hold. `pieces()` gives its rows in order, some at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    pieces: Callable[[], Iterator[np.ndarray]]


def split_tree(tree: object) -> tuple[Json, dict[str, Any], list[str]]:
    """The tree's outline, its arrays in C order by name, and the names of its sharded tables."""
    splitter = _Splitter(tree)
    return splitter.outline(tree, ()), splitter.arrays, splitter.sharded


class _Splitter:
    def __init__(self, tree: object) -> None:
        self.arrays: dict[str, np.ndarray | StreamedTable] = {}
        self.sharded: list[str] = []
        self.ancestors: set[int] = set()
        # Top-level keys keep their own names, whatever comes before them.
        self.reserved = set(tree) if isinstance(tree, Mapping) else set()

    def outline(self, value: Any, place: Place) -> Json:
        kind = type(value)
        if value is None or kind in (bool, str, np.str_):
            return value
        if kind is int:
            return value if abs(value) <= LARGEST_JSON_INTEGER else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is complex:
            return {"complex": [repr(value.real), repr(value.imag)]}
        if kind in (bytes, np.bytes_):
            return self._entry("bytes", np.frombuffer(value, np.uint8), place)
        if isinstance(value, Tensor | SparseGradient) and value._shard and value._shard.ranks > 1:
            advice = "Call distributed.save() on all ranks, with a state_dict()."
            raise _unsupported(place, f"one rank's share, {value._shard}", advice)
        if kind is SparseGradient:
            return {
                "sparse": self.outline([value.indices()[0], value.values(), value.shape[0]], place)
            }
        if isinstance(value, Mapping | list | tuple):
            return self._container(value, place)
        return self._array(value, place)

    def _array(self, value: object, place: Place) -> Json:
        if isinstance(value, StreamedTable):
            self.sharded.append(name := self._name(place))
            self.arrays[name] = value
            return {"tensor": name, "requires_grad": False}
        if isinstance(value, Tensor):
            self.sharded += [self._name(place)] if value._shard else []
            tag = "parameter" if isinstance(value, Parameter) else "tensor"
            return self._entry(tag, value.numpy(), place) | {"requires_grad": value.requires_grad}
        if isinstance(value, np.generic):
            return self._entry("scalar", np.asarray(value), place)
        if isinstance(value, np.ndarray):
            if hasattr(value, "mask"):
                raise _unsupported(place, "a masked array", "Save its data and its mask apart.")
            return self._entry("array", np.asarray(value), place)
        if is_array(value):
            return self._entry("array", asarray(from_pytorch_state(value)).numpy(), place)
        advice = "Use tensors, arrays, numbers, str, bytes and None, in dicts, lists and tuples."
        if hasattr(value, "state_dict"):
            advice = "Save its .state_dict() instead."
        raise _unsupported(place, f"of type {type(value).__name__}", advice)

    def _container(self, node: Any, place: Place) -> Json:
        if id(node) in self.ancestors:
            raise ValueError(f"Cannot save {_spelled(place)}: it contains itself.")
        if len(place) >= MAX_DEPTH:
            raise ValueError(
                f"Cannot save {_spelled(place[:5])}: the tree is nested more than {MAX_DEPTH} deep."
            )
        self.ancestors.add(id(node))
        outline: Json
        if isinstance(node, Mapping):
            outline = {"dict": [self._pair(key, item, place) for key, item in node.items()]}
        else:
            items = [self.outline(item, (*place, i)) for i, item in enumerate(node)]
            outline = items if isinstance(node, list) else {"tuple": items}
        self.ancestors.remove(id(node))
        return outline

    def _pair(self, key: object, item: object, place: Place) -> list[Any]:
        if not _is_plain_key(key):
            advice = "Use strings, numbers, bytes, None or tuples of these as keys."
            raise _unsupported(place, f"a dict with a key of type {type(key).__name__}", advice)
        return [self.outline(key, (*place, key, "key")), self.outline(item, (*place, key))]

    def _entry(self, tag: str, array: np.ndarray, place: Place) -> dict[str, Any]:
        if array.dtype.name not in STORABLE:
            advice = "Convert it to a numeric dtype, or to a list."
            raise _unsupported(place, f"of dtype {array.dtype}", advice)
        array = np.asarray(array, dtypes.as_dtype(array.dtype.name), order="C")
        name = self._name(place)
        if array.dtype != dtypes.complex128:
            self.arrays[name] = array
            return {tag: name}
        self.arrays[name] = array[..., None].view(np.float64)  # safetensors has no complex128
        return {tag: name, "pairs": True}

    def _name(self, place: Place) -> str:
        dotted = ".".join(map(str, place)) if place else "value"
        name = dotted = dotted.encode(errors="backslashreplace").decode()
        number = 1
        while (
            name in self.arrays
            or name == "__metadata__"
            or (name in self.reserved and place != (name,))
        ):
            number += 1
            name = f"{dotted}#{number}"
        return name


def _is_plain_key(key: object, depth: int = MAX_DEPTH) -> bool:
    if isinstance(key, tuple):
        return depth > 0 and all(_is_plain_key(item, depth - 1) for item in key)
    plain = (type(None), str, bytes, *dtypes.PYTHON_NUMBERS)
    return type(key) in plain or isinstance(key, np.generic)


def _spelled(place: Place) -> str:
    return "tree" + "".join(f"[{key!r}]" for key in place)


def _unsupported(place: Place, what: str, advice: str) -> TypeError:
    return TypeError(f"Cannot save {_spelled(place)}, which is {what}. {advice}")


def join_tree(text: str, arrays: Arrays) -> Any:
    """The tree that an outline describes. It takes the arrays that it uses out of `arrays`."""
    try:
        tree = _join(json.loads(text), arrays, MAX_DEPTH)
    except RecursionError:
        raise FormatError(TOO_DEEP) from None
    except FormatError:
        raise
    except (ValueError, TypeError, IndexError) as error:
        raise FormatError(f"its outline is malformed ({error!s:.200})") from None
    if arrays:
        raise FormatError(f"its outline has no place for the array {min(arrays)!r:.80}")
    return tree


def _join(outline: Json, arrays: Arrays, depth_left: int) -> Any:
    match outline:
        case None | bool() | int() | float() | str():
            return outline
        case list() | {"tuple": _} | {"dict": _} if not depth_left:
            raise FormatError(TOO_DEEP)
        case list():
            return [_join(item, arrays, depth_left - 1) for item in outline]
        case {"tuple": list(items)}:
            return tuple(_join(items, arrays, depth_left))
        case {"dict": list(pairs)} if all(type(pair) is list for pair in pairs):
            return dict(_join(pair, arrays, depth_left) for pair in pairs)
        case {"sparse": [{"tensor": _}, {"tensor": _}, int()] as parts}:
            return _sparse_gradient(*_join(parts, arrays, depth_left))
        case {"int": str(digits)}:
            return int(digits, 16)
        case {"float": str(text)}:
            return float(text)
        case {"complex": [str(real), str(imaginary)]}:
            return complex(float(real), float(imaginary))
    return _join_array(outline, arrays)


def _sparse_gradient(rows: Tensor, values: Tensor, length: int) -> SparseGradient:
    if values.ndim != 2 or rows.shape != values.shape[:1] or rows.dtype != dtypes.int64:
        raise FormatError("the rows of a sparse gradient do not match its values")
    if ((rows < 0) | (rows >= length)).any():
        raise FormatError("a sparse gradient has a row outside its table")
    return SparseGradient(rows, values, length)


def _join_array(outline: Json, arrays: Arrays) -> object:
    match outline:
        case {"bytes": str(name)}:
            return _taken(name, outline, arrays).tobytes()
        case {"scalar": str(name)}:
            return _taken(name, outline, arrays)[()]
        case {"array": str(name)}:
            return _taken(name, outline, arrays)
        case {"tensor": str(name), "requires_grad": bool(flag)}:
            return on_default_device(_taken(name, outline, arrays)).requires_grad_(flag)
        case {"parameter": str(name), "requires_grad": bool(flag)}:
            return Parameter(on_default_device(_taken(name, outline, arrays)), flag)
    raise FormatError(f"its outline has the unknown part {outline!r:.80}")


def _taken(name: str, outline: dict[str, Any], arrays: Arrays) -> np.ndarray:
    if name not in arrays:
        raise FormatError(f"it lacks the array {name!r}")
    array = arrays.pop(name)
    if outline.get("pairs") and (array.dtype, array.shape[-1:]) != (np.float64, (2,)):
        raise FormatError(f"the array {name!r} does not hold pairs of float64")
    return array.view(np.complex128)[..., 0] if outline.get("pairs") else array


class StaysOnHost(np.ndarray):
    """A mapped table that may not fit on the default device. Ranks copy their rows from it."""


def on_default_device(array: np.ndarray) -> Tensor:
    if type(array) is StaysOnHost:
        return wrap_mutable(np.asarray(array))
    return wrap_mutable(to_device(array, default_device()))
