"""Random bits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.adapters.cupy.launch import THREADS, Kernel, blocks_for
from xpgrad.core.adapters import Device
from xpgrad.core.op import Op
from xpgrad.ops import bits

RANDOM_BITS = Kernel("random.cu", "random_bits")


def random_bits(seed: int, offset: int, *, blocks: int, device: Device) -> Any:
    import cupy

    with cupy.cuda.Device(int(device.handle)):
        words = cupy.empty(2 * blocks, np.uint32)
        if blocks:
            args = (words, blocks, np.uint64(seed), np.uint64(offset % 2**64))
            RANDOM_BITS[()]((blocks_for(blocks, 4 * THREADS),), (THREADS,), args)
    return words


KERNELS: dict[Op | str, Callable[..., Any]] = {bits.random_bits: random_bits}
