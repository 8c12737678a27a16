// Stores a compiled step's learning rates and random offsets in GPU memory, for its kernels to read.
#include "common.cuh"

struct Words {
    u64 at[THREADS];
};

__global__ void set_numbers(u64 *numbers, const __grid_constant__ Words words, i64 start, i64 count) {
    if (threadIdx.x < count) numbers[start + threadIdx.x] = words.at[threadIdx.x];
}
