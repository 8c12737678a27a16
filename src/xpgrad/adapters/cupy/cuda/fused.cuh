// Helpers for the kernels that xg.compile generates. They share the eager kernels' activations.
#include "pointwise.cu"

#define NOT_A_NUMBER __int_as_float(0x7fc00000)

// Round x to the precision of T, as storing and loading it would.
template <class T> INLINE float rounded(float x) { return float(T(x)); }

template <class A> INLINE A logistic(A x) { return sigmoid<A>(x); }

struct Maximum { // unlike fmax, these keep NaN
    template <class A> INLINE A operator()(A a, A b) const { return a > b || a != a ? a : b; }
};

struct Minimum {
    template <class A> INLINE A operator()(A a, A b) const { return a < b || a != a ? a : b; }
};

// Reduce over the lanes of a pack and over the threads along x, to one value.
template <class A, int N, class F> INLINE Pack<A, 1> reduce_along_x(Pack<A, N> pack, F combine) {
    UNROLL for (int i = 1; i < N; i++) pack[0] = combine(pack[0], pack[i]);
    return {group_reduce(pack[0], combine)};
}

// Reduce each lane over the threads along y, into the thread with y = 0. blockDim.y is a power of two.
template <class A, int N, class F> INLINE Pack<A, N> reduce_along_y(Pack<A, N> pack, F combine) {
    __shared__ Pack<A, N> of_thread[THREADS];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    for (int half = blockDim.y / 2; half > 0; half /= 2) {
        if (threadIdx.y >= half && threadIdx.y < 2 * half) of_thread[thread] = pack;
        __syncthreads();
        if (threadIdx.y < half) pack = map(combine, pack, of_thread[thread + half * blockDim.x]);
    }
    __syncthreads(); // before the next call overwrites of_thread
    return pack;
}
