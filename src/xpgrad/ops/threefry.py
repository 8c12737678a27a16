"""Counter-based random bits: Threefry-2x32 with 20 rounds (Salmon et al., 2011).

Block i of a stream is the cipher of the 64-bit counter i under the 64-bit seed, and gives two
words. No state is carried from block to block, so every adapter makes the same bits.
"""

import math

from xpgrad.core.adapters import Device, device_of
from xpgrad.core.boxes import Array, Namespace, Shape, Value
from xpgrad.core.dtypes import float32
from xpgrad.ops.composite import Composite
from xpgrad.ops.creation import NonDifferentiable
from xpgrad.ops.elementary import cos, log1p, sqrt
from xpgrad.ops.indexing import narrow, reshape
from xpgrad.ops.pointwise import add, bitwise_right_shift, cast, multiply, negative

ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
KEY_PARITY = 0x1BD11BDA
WORD = 2**32


@NonDifferentiable
def random_bits(xp: Namespace, seed: int, offset: int, *, blocks: int, device: Device) -> Array:
    """`2 * blocks` words of uint32, from block number `offset` on."""

    def word(number: int) -> Array:
        return xp.asarray(number % WORD, dtype=xp.uint32, device=device.handle)

    keys = [seed % WORD, seed // WORD, (seed % WORD) ^ (seed // WORD) ^ KEY_PARITY]
    low = xp.arange(blocks, dtype=xp.uint32, device=device.handle) + word(offset)
    high = xp.astype(low < word(offset), xp.uint32) + word(offset // WORD)
    a, b = low + word(keys[0]), high + word(keys[1])
    for turn in range(1, 6):
        for bits in ROTATIONS[(turn - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + word(keys[turn % 3]), b + word(keys[(turn + 1) % 3] + turn)
    return xp.reshape(xp.stack([a, b], axis=1), (2 * blocks,))


def box_muller(pairs: Value, loc: Value, scale: Value) -> Value:
    """The Box-Muller transform: a normal number from each pair of uniform ones in [0, 1)."""
    u, v = (reshape(narrow(pairs, -1, slice(i, i + 1)), pairs.shape[:-1]) for i in (0, 1))
    radius = sqrt(multiply(-2, log1p(negative(u))))
    return add(loc, multiply(multiply(scale, radius), cos(multiply(2 * math.pi, v))))


@Composite
def random_normal(loc: Value, scale: Value, *, seed: int, offset: int, shape: Shape) -> Value:
    """Normal numbers in float32, each from one block of the stream."""
    words = random_bits(seed, offset, blocks=math.prod(shape), device=device_of(loc))
    uniform = multiply(cast(bitwise_right_shift(words, 8), float32), 2.0**-24)
    return box_muller(reshape(uniform, (*shape, 2)), loc, scale)
