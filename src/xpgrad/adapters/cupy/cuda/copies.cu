// Many copies in one launch. Each is 16-byte aligned, and blockIdx.y selects the copy.
#include "common.cuh"

enum { MAX_COPIES = 160 };

struct Copies {
    struct {
        unsigned char *to;
        const unsigned char *from;
        i64 bytes;
    } at[MAX_COPIES];
};

__global__ void copy_many(const __grid_constant__ Copies copies) {
    using Cell = Pack<u32, 4>;
    const auto copy = copies.at[blockIdx.y];
    GRID_LOOP(i, copy.bytes / PACK_BYTES) ((Cell *)copy.to)[i] = ((const Cell *)copy.from)[i];
    const i64 last = copy.bytes / PACK_BYTES * PACK_BYTES + threadIdx.x;
    if (blockIdx.x == 0 && last < copy.bytes) copy.to[last] = copy.from[last];
}
