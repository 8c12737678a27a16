// The part of CUDA C++ that our kernels use, for a host compiler. scheduler.cpp runs the threads.
#pragma once

struct dim3 {
    unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
// All fibers are one host thread. Its storage is easy to find, and is spoiled before each block.
#define __shared__ thread_local

void __syncthreads();
int emulated_lane();
// Wait for the lanes in `mask`, and return what each of them offered.
const unsigned long long *emulated_exchange(unsigned mask, unsigned long long offer);

template <class To, class From> To emulated_bits(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
    const int source = (emulated_lane() & -width) + (lane & (width - 1));
    return emulated_bits<T>(
        emulated_exchange(mask, emulated_bits<unsigned long long>(value))[source]);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int gap) {
    return __shfl_sync(mask, value, emulated_lane() ^ gap);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, int gap) {
    return __shfl_sync(mask, value, emulated_lane() + (emulated_lane() + gap < 32 ? gap : 0));
}
inline unsigned __ballot_sync(unsigned mask, bool vote) {
    const unsigned long long *votes = emulated_exchange(mask, vote);
    unsigned all = 0;
    for (int lane = 0; lane < 32; lane++) all |= unsigned(votes[lane] == 1) << lane;
    return all & mask;
}
inline void __syncwarp(unsigned mask = 0xffffffff) { emulated_exchange(mask, 0); }

// A fiber runs until it waits, so these need no lock.
template <class T> T atomicAdd(T *to, T value) {
    const T old = *to;
    if constexpr (sizeof(T) == 2) *to = T(float(old) + float(value));
    else *to = old + value;
    return old;
}
template <class T> T atomicCAS(T *to, T expected, T value) {
    const T old = *to;
    if (old == expected) *to = value;
    return old;
}
template <class T> T atomicMax(T *to, T value) {
    return atomicCAS(to, *to, *to < value ? value : *to);
}

inline float __int_as_float(int x) { return emulated_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return emulated_bits<float>(x); }
inline unsigned __float_as_uint(float x) { return emulated_bits<unsigned>(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }

// <cmath> would take longer to compile than the kernels do.
namespace emulated {
#define UNARY(name)                                               \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                          \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p) UNARY(sqrt) UNARY(tanh)
UNARY(erf) UNARY(erfc) UNARY(fabs) BINARY(fmax) BINARY(fmin) BINARY(copysign) UNARY(log10)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh)
UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint)
BINARY(atan2) BINARY(hypot) BINARY(pow)
#undef UNARY
#undef BINARY
template <class A> A rsqrt(A x) { return 1 / sqrt(x); }
template <class A> bool isfinite(A x) { return __builtin_isfinite(x); }
inline float __expf(float x) { return exp(x); }
inline float __fdividef(float a, float b) { return a / b; }
}  // namespace emulated
using namespace emulated;

#include <cuda_bf16.h>
#include <cuda_fp16.h>

// What the launcher is told about a parameter: NumPy's name for its type, or "struct".
struct Parameter {
    const char *type;
    int size, is_pointer;
};
template <class T> constexpr Parameter described = {"struct", sizeof(T), false};
template <class T> constexpr Parameter described<const T> = described<T>;
template <class T> constexpr Parameter described<T *> = {described<T>.type, sizeof(T), true};
template <> constexpr Parameter described<void *> = {"void", 0, true};
template <> constexpr Parameter described<const void *> = described<void *>;
#define NAMED(T, name) template <> constexpr Parameter described<T> = {name, sizeof(T), false};
NAMED(float, "float32") NAMED(double, "float64") NAMED(__half, "float16")
NAMED(__nv_bfloat16, "bfloat16") NAMED(bool, "bool") NAMED(int, "int32") NAMED(long long, "int64")
NAMED(unsigned char, "uint8") NAMED(unsigned short, "uint16") NAMED(unsigned, "uint32")
NAMED(unsigned long long, "uint64") NAMED(signed char, "int8") NAMED(short, "int16")
#undef NAMED

struct Entry {
    void (*run)(void **arguments);
    const Parameter *parameters;
    int count;
};

template <auto kernel, class... P> struct Runner {
    template <int... I> static void run(void **arguments) { kernel(*(P *)arguments[I]...); }
    static constexpr Parameter parameters[] = {described<P>...};
};

template <auto kernel, class... P> constexpr Entry entry_for(void (*)(P...)) {
    using R = Runner<kernel, P...>;
    return {R::template run<__integer_pack(int(sizeof...(P)))...>, R::parameters, sizeof...(P)};
}
