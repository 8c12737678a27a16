"""Compiling and launching the kernels in `cuda/`.

CuPy passes an array as the address of its first element, whatever its strides, and checks no
argument. So kernels take scalars only as `i64`, `double` or `bool`, which is how CuPy passes
Python's `int`, `float` and `bool`. None is a null pointer. A *pack* is 16 bytes of neighbouring
elements, which a thread loads in one instruction if their address is a multiple of 16.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from xpgrad.core.boxes import Array
from xpgrad.core.dtypes import DType, as_dtype, float16, float32, float64

RawKernel: TypeAlias = Callable[..., None]  # compiled, and called with (grid, block, arguments)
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
    """A file with its headers inlined, since CuPy's cache would not notice a changed header."""
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = files(__package__).joinpath("cuda", name).read_text("utf-8")
        return re.sub(r'^#include "(.+)"$', lambda found: expand(found[1]), text, flags=re.M)

    return expand(file)


class Kernel(dict[object, RawKernel]):
    """A `__global__` function. Each instance of its template is compiled when it is first used.

    Each of `choices` lists the values of one template parameter, or tuples of values for several
    parameters. `kernel[float32, 4](grid, block, args)` launches on the current GPU and stream,
    and `kernel[()]` is a function without a template.
    """

    declared: ClassVar[list["Kernel"]] = []

    def __init__(self, file: str, name: str, *choices: Sequence[object]) -> None:
        self.file, self.name, self.choices = file, name, choices
        self.declared.append(self)

    def instances(self) -> Iterator[str]:
        for picks in itertools.product(*self.choices):
            yield self._spelled([value for pick in picks for value in _as_tuple(pick)])

    def _spelled(self, values: Sequence[object]) -> str:
        words = [
            C_TYPES[v] if isinstance(v, np.dtype) else v if type(v) is str else str(v).lower()
            for v in values
        ]
        return f"{self.name}<{', '.join(words)}>" if words else self.name

    def __missing__(self, key: object) -> RawKernel:
        import cupy

        name = self._spelled(_as_tuple(key))
        if name not in self.instances():  # the tests compile only the declared instances
            raise LookupError(f"{name} is not among the declared instances of its kernel.")
        module = cupy.RawModule(code=source(self.file), name_expressions=(name,))
        self[key] = module.get_function(name)
        return self[key]


class DeviceScalar(NamedTuple):
    """The address of a number in GPU memory. A CUDA graph would freeze a number passed by value."""

    address: int


def value_and_address(number: float | DeviceScalar) -> tuple[float, int]:
    """The two kernel arguments for a number. The kernel uses the value if the address is null."""
    return (0, number.address) if isinstance(number, DeviceScalar) else (number, 0)


def _as_tuple(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


@lru_cache(1024)
def record(numbers: tuple[int, ...]) -> np.ndarray:
    """A struct of `i64`, to pass by value."""
    return np.array([(numbers,)], [("fields", np.int64, len(numbers))])


def blocks_for(items: int, per_block: int = THREADS) -> int:
    """The number of blocks for a grid-stride loop, which covers any items beyond the limit."""
    return min(-(-items // per_block), MAX_BLOCKS)


def power_of_two(at_least: float, at_most: int) -> int:
    return min(1 << (math.ceil(at_least) - 1).bit_length(), at_most)


@cache
def _processors(gpu: int) -> int:
    import cupy

    return cupy.cuda.Device(gpu).attributes["MultiProcessorCount"]


def processors(x: Array) -> int:
    """The number of multiprocessors on the GPU that holds `x`."""
    return _processors(x.data.device_id)
