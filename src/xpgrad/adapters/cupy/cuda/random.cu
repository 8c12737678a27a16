// Random 32-bit words. Each value of the Threefry counter gives two.
#include "threefry.cuh"

struct Stream {
    u64 seed, offset;
    const u64 *seed_at, *offset_at; // if not null, read the seed and the offset from here
};

__global__ void random_bits(u32 *words, i64 blocks, Stream stream) {
    const u64 seed = stream.seed_at ? *stream.seed_at : stream.seed;
    const u64 offset = stream.offset_at ? *stream.offset_at : stream.offset;
    GRID_LOOP(block, blocks) store(words + 2 * block, threefry(seed, offset + block));
}
