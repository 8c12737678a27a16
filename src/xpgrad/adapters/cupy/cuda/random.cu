// Random words, two from each block of the stream.
#include "threefry.cuh"

__global__ void random_bits(u32 *words, i64 blocks, u64 seed, u64 offset) {
    GRID_LOOP(block, blocks) store(words + 2 * block, threefry(seed, offset + block));
}
