// What all kernels share: number types, packs that move in one instruction, and reductions.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INF __int_as_float(0x7f800000)

using i64 = long long;
using u32 = unsigned int;
using u64 = unsigned long long;

enum { WARP = 32, THREADS = 256, PACK_BYTES = 16 };
enum : u32 { ALL_LANES = 0xffffffff };

// The memory that a launch asks for with shared_mem=.
extern __shared__ __align__(16) unsigned char dynamic_shared[];

// Kernels compute and sum in Wide<T>, which is float if T is half precision, and otherwise T.
template <class T> struct Widened {
    using type = T;
};
template <> struct Widened<__half> {
    using type = float;
};
template <> struct Widened<__nv_bfloat16> {
    using type = float;
};
template <class T> using Wide = typename Widened<T>::type;

// A pack is N neighbouring elements, its lanes. Its alignment lets one instruction move 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < PACK_BYTES ? sizeof(T) * N : PACK_BYTES) Pack {
    T lanes[N];
    INLINE T &operator[](int i) { return lanes[i]; }
    INLINE const T &operator[](int i) const { return lanes[i]; }
};

template <int N, class T> INLINE Pack<T, N> splat(T value) {
    Pack<T, N> out;
    UNROLL for (int i = 0; i < N; i++) out[i] = value;
    return out;
}

// Apply f to each lane of the packs.
template <class F, int N, class... T> INLINE auto map(F f, const Pack<T, N> &...packs) {
    Pack<decltype(f(packs[0]...)), N> out;
    UNROLL for (int i = 0; i < N; i++) out[i] = f(packs[i]...);
    return out;
}

#define LANE_BY_LANE(op)                                                                      \
    template <class A, int N> INLINE auto operator op(Pack<A, N> a, const Pack<A, N> &b) {    \
        UNROLL for (int i = 0; i < N; i++) a[i] = a[i] op b[i];                               \
        return a;                                                                             \
    }                                                                                         \
    template <class A, int N> INLINE auto operator op(const Pack<A, N> &a, Wide<A> number) {  \
        return a op splat<N>(number);                                                         \
    }
LANE_BY_LANE(+)
LANE_BY_LANE(-)
LANE_BY_LANE(*)

template <class A, int N> INLINE A sum(const Pack<A, N> &pack) {
    A total = pack[0];
    UNROLL for (int i = 1; i < N; i++) total += pack[i];
    return total;
}

template <class T, int N> INLINE auto widen(const Pack<T, N> &pack) {
    return map([](T x) { return Wide<T>(x); }, pack);
}

// Load a pack without widening it, which in half precision saves half the registers.
template <int N, class T> INLINE Pack<T, N> fetch(const T *from) {
    return *reinterpret_cast<const Pack<T, N> *>(from);
}

template <int N, class T> INLINE Pack<Wide<T>, N> load(const T *from) {
    return widen(fetch<N>(from));
}

// Load from an optional operand, such as a bias, or give `absent` if the pointer is null.
template <int N, class T> INLINE auto load_or(Wide<T> absent, const T *array, i64 index) {
    return array ? load<N>(array + index) : splat<N>(absent);
}

template <class T, class A, int N> INLINE void store(T *to, const Pack<A, N> &pack) {
    *reinterpret_cast<Pack<T, N> *>(to) = map([](A x) { return T(x); }, pack);
}

// A loop over [0, count) that all threads of a one-dimensional grid share.
#define GRID_LOOP(i, count)                                                \
    for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); \
         i += i64(gridDim.x) * blockDim.x)

struct Add {
    template <class A> INLINE A operator()(A a, A b) const { return a + b; }
};

struct Larger {  // the maximum, ignoring NaN
    template <class A> INLINE A operator()(A a, A b) const { return fmax(a, b); }
};

// Reduce over each run of `lanes` threads (a power of two). All 32 threads of a warp must call it.
template <class A, class F> INLINE A warp_reduce(A value, F combine, int lanes = WARP) {
    UNROLL for (int gap = WARP / 2; gap > 0; gap /= 2) {
        if (gap < lanes) value = combine(value, __shfl_xor_sync(ALL_LANES, value, gap));
    }
    return value;
}

// Reduce over a thread group (the threads along x), and give the result to each of them.
// blockDim.x is a power of two, the block is whole warps, and all its threads must call this.
template <class A, class F> INLINE A group_reduce(A value, F combine) {
    value = warp_reduce(value, combine, blockDim.x);
    if (blockDim.x <= WARP) return value;
    __shared__ A of_warp[WARP];
    const int warps = blockDim.x / WARP;
    A *of_group = of_warp + threadIdx.y * warps;
    if (threadIdx.x % WARP == 0) of_group[threadIdx.x / WARP] = value;
    __syncthreads();
    value = warp_reduce(of_group[threadIdx.x & (warps - 1)], combine, warps);
    __syncthreads();  // before the next call overwrites of_warp
    return value;
}

// Half precision moves half the bytes, so arithmetic can become the bottleneck. For such a T, these
// use the hardware's fast approximations, whose error is far below the error of rounding to T.
template <class T> INLINE Wide<T> quick_exp(Wide<T> x) {
    if constexpr (sizeof(T) == 2) return __expf(x);
    else return exp(x);
}

template <class T> INLINE Wide<T> quick_divide(Wide<T> a, Wide<T> b) {
    if constexpr (sizeof(T) == 2) return __fdividef(a, b);
    else return a / b;
}

template <class T> INLINE Wide<T> sigmoid(Wide<T> x) { return quick_divide<T>(1, 1 + quick_exp<T>(-x)); }
