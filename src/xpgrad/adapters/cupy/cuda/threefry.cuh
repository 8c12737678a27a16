// Threefry-2x32 with 20 rounds, as `ops.threefry` defines it, so the bits are those of the CPU.
#include "common.cuh"

INLINE Pack<u32, 2> threefry(u64 seed, u64 counter) {
    constexpr int ROTATIONS[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
    const u32 keys[3] = {u32(seed), u32(seed >> 32), u32(seed ^ (seed >> 32) ^ 0x1BD11BDA)};
    u32 a = u32(counter) + keys[0], b = u32(counter >> 32) + keys[1];
    UNROLL for (int turn = 1; turn <= 5; turn++) {
        UNROLL for (int round = 0; round < 4; round++) {
            const int bits = ROTATIONS[(turn - 1) % 2][round];
            a += b;
            b = (b << bits | b >> (32 - bits)) ^ a;
        }
        a += keys[turn % 3], b += keys[(turn + 1) % 3] + turn;
    }
    return {a, b};
}
