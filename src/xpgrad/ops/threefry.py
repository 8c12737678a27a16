"""Counter-based random bits: Threefry-2x32 with 20 rounds (Salmon et al., 2011).

Block i of a stream is the cipher of the 64-bit counter i under the 64-bit seed, and gives two
words. No state is carried from block to block, so every adapter makes the same bits.
"""

from xpgrad.core.adapters import Device
from xpgrad.core.boxes import Array, Namespace
from xpgrad.ops.creation import NonDifferentiable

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
