/* SIMD through the vector extensions of GCC and Clang, so one source serves every CPU. */
#pragma once
#include "common.h"

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

/* Unroll a loop of at most 16 rounds, so that its arrays become registers. Given a count, Clang
 * would unroll before it knows the length, and leave them in memory. */
#if defined(__SANITIZE_ADDRESS__)
#define UNROLL /* unrolling would only slow the sanitizer's build */
#elif defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

#define INF __builtin_inff()

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE vec splat(float x) { return x - (vec){0}; } /* unlike adding 0, this keeps -0.0 */
INLINE vec load(const float *from) { return *(const unaligned_vec *)from; }
INLINE void store(float *to, vec v) { *(unaligned_vec *)to = v; }
INLINE vec pick(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE vec magnitude(vec x) { return (vec)((ivec)x & 0x7fffffff); }

/* Load a vector once for several uses. Short of registers, GCC would read it again for each. */
INLINE vec load_once(const float *from) {
    vec v = load(from);
#if defined(__AVX2__) && LANES == 8
    __asm__("" : "+x"(v));
#endif
    return v;
}

#define FIRST_LANES(count) ((ivec){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)(count)) /* for AVX2 */

/* Load or store at most `count` lanes, for the end of a row. Missing lanes read as `fill`. */
INLINE vec load_some(const float *from, idx count, float fill) {
    if (count >= LANES) return load(from);
    vec v = splat(fill);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
    return __builtin_ia32_loadups512_mask(from, v, (1 << count) - 1);
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
    return pick(FIRST_LANES(count),
                __builtin_ia32_maskloadps256((const vec *)from, FIRST_LANES(count)), v);
#else
    float lanes[LANES];
    store(lanes, v);
    for (idx i = 0; i < count; i++) lanes[i] = from[i];
    return load(lanes);
#endif
}

INLINE void store_some(float *to, idx count, vec v) {
    if (count >= LANES) return store(to, v);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
    __builtin_ia32_storeups512_mask(to, v, (1 << count) - 1);
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
    __builtin_ia32_maskstoreps256((vec *)to, FIRST_LANES(count), v);
#else
    float lanes[LANES];
    store(lanes, v);
    for (idx i = 0; i < count; i++) to[i] = lanes[i];
#endif
}

/* Prefetch floats into this core's cache. The address need not be valid. */
INLINE void fetch(const float *from, idx count) {
    for (idx i = 0; i < count; i += 16) __builtin_prefetch(from + i, 0, 2);
}

/* Run a body for each vector of a row. In it, `AT(row)` loads and `PUT(row, v)` stores. */
#define EACH_VECTOR(length) for (idx at = 0, left = (length); left > 0; at += LANES, left -= LANES)
#define AT_OR(row, fill) load_some((row) + at, left, fill)
#define AT(row) AT_OR(row, 0)
#define PUT(row, v) store_some((row) + at, left, v)

/* Interleave the first, or the second, halves of two vectors. */
#if LANES == 16
#define FIRST_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define SECOND_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif LANES == 8
#define FIRST_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define SECOND_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#else
#define FIRST_HALVES 0, 4, 1, 5
#define SECOND_HALVES 2, 6, 3, 7
#endif
#ifdef __clang__
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (ivec){lanes})
#endif

/* log2(LANES) perfect shuffles transpose a square. */
INLINE void transpose(vec rows[LANES]) {
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec next[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], FIRST_HALVES);
            next[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], SECOND_HALVES);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}

INLINE float sum_of_lanes(vec v) {
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++)
        v = SHUFFLE(v, v, FIRST_HALVES) + SHUFFLE(v, v, SECOND_HALVES);
    return v[0];
}

INLINE float max_of_lanes(vec v) {
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec a = SHUFFLE(v, v, FIRST_HALVES), b = SHUFFLE(v, v, SECOND_HALVES);
        v = pick(a > b, a, b);
    }
    return v[0];
}

/* exp(x) = scale * (1 + fraction), for x <= 0. Where it is below 1e-38, the scale is 0. */
INLINE vec exp_parts(vec x, vec *scale) {
    const float rounder = 12582912.0f; /* adding 1.5 * 2^23 leaves the integer in the low bits */
    ivec underflows = x < -87.3f;
    x = pick(underflows, splat(0), x);
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f; /* log 2 in two pieces */
    *scale = (vec)((ivec)(((uvec)shifted + 127) << 23) & ~underflows);
    vec series = r * (1.f / 5040) + 1.f / 720;
    series = ((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6;
    return (series * r + 0.5f) * (r * r) + r;
}

INLINE vec exp_negative(vec x) {
    vec scale, fraction = exp_parts(x, &scale);
    return scale * fraction + scale;
}

/* The chain rule's product: zero if either factor is. */
INLINE vec chain(vec a, vec b) {
    vec product = a * b;
    return pick((product != product) & ((a == 0) | (b == 0)), splat(0), product);
}

/* log(1 + exp(x)), by the series of log(1 + e) = 2 atanh(e / (2 + e)) for e up to 1. */
INLINE vec softplus(vec x) {
    vec e = exp_negative(-magnitude(x)), s = e / (2 + e), z = s * s;
    vec series = ((z * (2.f / 13) + 2.f / 11) * z + 2.f / 9) * z + 2.f / 7;
    return (((series * z + 2.f / 5) * z + 2.f / 3) * z + 2) * s + pick(x > 0, x, splat(0));
}

INLINE vec sigmoid(vec x) {
    vec small = exp_negative(-magnitude(x));
    return pick(x < 0, small, splat(1)) / (1 + small);
}

INLINE vec hyperbolic_tangent(vec x) {
    vec scale, fraction = exp_parts(-2 * magnitude(x), &scale);
    vec expm1 = scale * fraction + (scale - 1);
    return (vec)((ivec)magnitude(expm1 / (expm1 + 2)) | ((ivec)x & INT32_MIN));
}

/* The largest element that is not NaN. */
INLINE float row_max(const float *x, idx length) {
    vec peak = splat(-INF);
    EACH_VECTOR(length) {
        vec v = AT_OR(x, -INF);
        peak = pick(v > peak, v, peak);
    }
    return max_of_lanes(peak);
}

/* A float32 sum that is flushed to a double every 128 vectors, so that long rows stay accurate. */
typedef struct {
    vec recent;
    double earlier;
} Sum;

INLINE void add_to(Sum *sum, idx at, vec v) {
    sum->recent += v;
    if (__builtin_expect((at + LANES) % (128 * LANES) == 0, 0))
        *sum = (Sum){splat(0), sum->earlier + sum_of_lanes(sum->recent)};
}

INLINE float total_of(const Sum *sum) { return sum->earlier + sum_of_lanes(sum->recent); }

/* Store exp(x - peak), unless `out` is NULL, and return its sum. */
INLINE float row_exp(float *out, const float *x, float peak, idx length) {
    Sum sum = {0};
    EACH_VECTOR(length) {
        vec v = exp_negative(AT_OR(x, -INF) - peak);
        if (out) PUT(out, v);
        add_to(&sum, at, v);
    }
    return total_of(&sum);
}

INLINE float row_sum(const float *x, idx length) {
    Sum sum = {0};
    EACH_VECTOR(length) add_to(&sum, at, AT(x));
    return total_of(&sum);
}

INLINE float row_dot(const float *a, const float *b, idx length) {
    Sum sum = {0};
    EACH_VECTOR(length) add_to(&sum, at, AT(a) * AT(b));
    return total_of(&sum);
}
