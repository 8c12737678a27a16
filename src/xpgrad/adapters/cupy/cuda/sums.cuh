// Long sums take two launches and no atomics, so they give the same result on every run.
// In the first, each block stores a pair of partial sums per column. The second adds them up.
#include "common.cuh"

using Pair = Pack<double, 2>;

// Sum over threadIdx.y, into the threads with y = 0. blockDim.y is a power of two.
INLINE Pair column_reduce(Pair value) {
    __shared__ Pair of_thread[THREADS];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    for (int half = blockDim.y / 2; half > 0; half /= 2) {
        if (threadIdx.y >= half && threadIdx.y < 2 * half) of_thread[thread] = value;
        __syncthreads();
        if (threadIdx.y < half) value = value + of_thread[thread + half * blockDim.x];
    }
    __syncthreads(); // before the next call overwrites of_thread
    return value;
}

// In the second launch: the sum of f(part, column) over all parts and a group of columns.
template <class F> INLINE Pair sum_of_parts(i64 parts, i64 groups, i64 group_size, F f) {
    const i64 group = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    Pair total = {};
#pragma unroll 4
    for (i64 i = threadIdx.y; i < (group < groups ? parts * group_size : 0); i += blockDim.y) {
        total = total + f(i / group_size, group * group_size + i % group_size);
    }
    return column_reduce(total);
}
