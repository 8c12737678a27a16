"""Random bits from the Threefry generator, the same as on the CPU."""

import numpy as np

from xpgrad.adapters.cupy.launch import THREADS, Kernel, blocks_for, value_and_address
from xpgrad.core.adapters import Device, Kernels
from xpgrad.core.boxes import Array, Value
from xpgrad.ops import threefry

STREAM = np.dtype([(name, "u8") for name in ("seed", "offset", "seed_at", "offset_at")])
RANDOM_BITS = Kernel("random.cu", "random_bits")


def random_bits(seed: Value, offset: Value, *, blocks: int, device: Device) -> Array:
    import cupy

    (seed, seed_at), (offset, offset_at) = map(value_and_address, (seed, offset))
    with cupy.cuda.Device(int(device.handle)):
        words = cupy.empty(2 * blocks, np.uint32)
        if blocks:
            stream = np.array([(seed, offset % 2**64, seed_at, offset_at)], STREAM)
            args = (words, blocks, stream)
            RANDOM_BITS[()]((blocks_for(blocks, 4 * THREADS),), (THREADS,), args)
    return words


KERNELS: Kernels = {threefry.random_bits: random_bits}
