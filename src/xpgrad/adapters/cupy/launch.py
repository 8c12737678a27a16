"""Compiling and launching the kernels in `cuda/`, and preparing their operands.

CuPy passes an array as the address of its first element, whatever its strides, and checks no
argument. So kernels take scalars only as `i64`, `double` or `bool`, which is how CuPy passes
Python's `int`, `float` and `bool`. None is a null pointer.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, ClassVar, NamedTuple

import numpy as np

from xpgrad.core.dtypes import DType, as_dtype, float16, float32, float64

bfloat16 = as_dtype("bfloat16")
C_TYPES: dict[DType, str] = {
    float32: "float",
    float64: "double",
    float16: "__half",
    bfloat16: "__nv_bfloat16",
    np.dtype("bool"): "bool",
    np.dtype("uint8"): "unsigned char",
    np.dtype("uint16"): "unsigned short",
    np.dtype("uint32"): "unsigned int",
    np.dtype("uint64"): "unsigned long long",
    np.dtype("int64"): "long long",
}
FLOATS = (float32, float64, float16, bfloat16)
FLAGS = (False, True)
PACK_BYTES = 16  # the widest load that a thread can make
# Template arguments <T, N>: a kernel moves N elements at once, or one where packs do not fit.
PACKED = tuple((dtype, n) for dtype in FLOATS for n in (1, PACK_BYTES // dtype.itemsize))
WHOLE_PACKS = tuple((dtype, n) for dtype, n in PACKED if n > 1)
THREADS = 256
MAX_BLOCKS = 1 << 20


@cache
def source(file: str) -> str:
    """A file with its headers written into it, since CuPy's cache does not look at headers."""
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = files(__package__).joinpath("cuda", name).read_text("utf-8")
        return re.sub(r'^#include "(.+)"$', lambda found: expand(found[1]), text, flags=re.M)

    return expand(file)


class Kernel(dict[Any, Any]):
    """A `__global__` function. Each instance of its template is compiled when it is first used.

    `choices` lists the values of each template parameter, or tuples of values for several that
    go together. `kernel[float32, 4](grid, block, args)` launches on the current card and stream,
    and `kernel[()]` is a function without a template.
    """

    declared: ClassVar[list["Kernel"]] = []

    def __init__(self, file: str, name: str, *choices: Sequence[Any]) -> None:
        self.file, self.name, self.choices = file, name, choices
        self.declared.append(self)

    def instances(self) -> Iterator[str]:
        for picks in itertools.product(*self.choices):
            yield self._spelled([value for pick in picks for value in _as_tuple(pick)])

    def _spelled(self, values: Sequence[Any]) -> str:
        words = [
            C_TYPES[v] if isinstance(v, np.dtype) else v if type(v) is str else str(v).lower()
            for v in values
        ]
        return f"{self.name}<{', '.join(words)}>" if words else self.name

    def __missing__(self, key: Any) -> Any:
        import cupy

        name = self._spelled(_as_tuple(key))
        if name not in self.instances():  # so that the checks, which go by this list, miss none
            raise LookupError(f"{name} is not among the declared instances of its kernel.")
        module = cupy.RawModule(code=source(self.file), name_expressions=(name,))
        self[key] = module.get_function(name)
        return self[key]


class Stored(NamedTuple):
    """In place of a number: the address on the card from which a kernel is to read it."""

    address: int


def value_and_address(number: Any) -> tuple[Any, int]:
    """A kernel takes both, and uses the value where the address is null."""
    return (0, number.address) if isinstance(number, Stored) else (number, 0)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def accepts(x: Any, *others: Any) -> bool:
    """Whether `x` is a floating array with elements, and the others have its dtype or are None."""
    dtype = getattr(x, "dtype", None)
    if dtype is None or dtype not in FLOATS or not x.size:
        return False
    return all(
        other is None or (type(other) is type(x) and other.dtype == dtype) for other in others
    )


def accepts_with_weights(x: Any, *weights: Any) -> bool:
    """Half-precision input may come with float32 weights."""
    return accepts(x) and all(w is None or w.dtype in (x.dtype, wide(x.dtype)) for w in weights)


def wide(dtype: DType) -> DType:
    """The dtype in which kernels compute and sum: `Wide<T>` in `common.cuh`."""
    return float64 if dtype == float64 else float32


def empty(like: Any, shape: Sequence[int] | None = None, dtype: DType | None = None) -> Any:
    """A new C-ordered array from the current pool. Its shape and dtype default to `like`'s."""
    return type(like)(
        like.shape if shape is None else shape, like.dtype if dtype is None else dtype
    )


def dense(x: Any) -> Any:
    """`x` in C order, copied only if it is not. None stays None."""
    return x if x is None or x.flags.c_contiguous else x.copy()


def aligned(x: Any) -> Any:
    """`dense`, and starting where a pack can."""
    return x if x is None or (x.flags.c_contiguous and not x.data.ptr % PACK_BYTES) else x.copy()


def widened(x: Any, *weights: Any) -> list[Any]:
    """Optional small operands, aligned and in the dtype in which a kernel computes on `x`."""
    dtype = wide(x.dtype)
    return [aligned(w if w is None or w.dtype == dtype else w.astype(dtype)) for w in weights]


@lru_cache(1024)
def record(numbers: tuple[int, ...]) -> Any:
    """A struct of `i64`, to pass by value."""
    return np.array([(numbers,)], [("fields", np.int64, len(numbers))])


def packs(x: Any) -> tuple[DType, int]:
    """The template arguments among `WHOLE_PACKS` for an aligned array."""
    return x.dtype, PACK_BYTES // x.itemsize


def pack_size(length: int, x: Any, *others: Any) -> int:
    """How many elements of `x` one load can take, if all these arrays come in runs of `length`."""
    n = PACK_BYTES // x.itemsize
    addresses = x.data.ptr
    for other in others:
        if other is not None:
            addresses |= other.data.ptr
    return 1 if length % n or addresses % PACK_BYTES else n


def blocks_for(items: int, per_block: int = THREADS) -> int:
    """A grid for a kernel that strides over its items, and so needs no block for each."""
    return min(-(-items // per_block), MAX_BLOCKS)


def power_of_two(at_least: float, at_most: int) -> int:
    return min(1 << (math.ceil(at_least) - 1).bit_length(), at_most)


@cache
def _processors(card: int) -> int:
    import cupy

    return cupy.cuda.Device(card).attributes["MultiProcessorCount"]


def processors(x: Any) -> int:
    """The number of multiprocessors on the card that holds `x`."""
    return _processors(x.data.device_id)
