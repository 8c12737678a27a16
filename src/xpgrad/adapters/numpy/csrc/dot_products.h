/* The CPU's dot-product instructions for bytes and for bfloat16, each with a portable form.
 *
 * Each 32-bit lane of `weights` holds four bytes, or two bfloat16 numbers, of one output. The lane
 * is multiplied by as many activations, which all lanes share, and added to that lane of `sum`. */
#pragma once
#include "simd.h"

#if LANES == 16 && defined(__AVX512BW__)
#define X86(name) _mm512_##name
#define X86_VECTOR __m512i
#elif LANES == 8 && defined(__AVX2__)
#define X86(name) _mm256_##name
#define X86_VECTOR __m256i
#elif LANES == 4 && defined(__SSSE3__)
#define X86(name) _mm_##name
#define X86_VECTOR __m128i
#endif
#ifdef X86
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

typedef int32_t unaligned_ivec __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t unaligned_word __attribute__((aligned(1), may_alias));
typedef int8_t lane_bytes __attribute__((vector_size(LANES))); /* one byte for each lane */

INLINE ivec load_words(const void *from) { return *(const unaligned_ivec *)from; }
INLINE ivec splat_word(const void *from) { return *(const unaligned_word *)from + (ivec){0}; }
INLINE vec to_floats(ivec x) { return __builtin_convertvector(x, vec); }

/* `dot_bytes` multiplies signed activations by (weight - BYTE_SHIFT), for unsigned weights from 1
 * to 255. `dot_nibbles` multiplies them by weights from 0 to 15. Both are exact. */
#if defined(X86) && (LANES == 16 ? defined(__AVX512VNNI__) : defined(__AVXVNNI__))
#define BYTE_SHIFT 0
INLINE ivec dot_bytes(ivec sum, ivec weights, ivec x) {
#ifdef __clang__
    return (ivec)X86(dpbusd_epi32)((X86_VECTOR)sum, (X86_VECTOR)weights, (X86_VECTOR)x);
#else /* with the intrinsic, GCC copies `sum` to another register and back */
    __asm__(
#if LANES < 16
        "%{vex%} "
#endif
        "vpdpbusd %2, %1, %0"
        : "+v"(sum)
        : "v"(weights), "v"(x));
    return sum;
#endif
}
#define dot_nibbles dot_bytes

#elif defined(X86) /* maddubs adds pairs in 16 bits, which small weights cannot overflow */
#define BYTE_SHIFT 128
INLINE ivec dot_nibbles(ivec sum, ivec weights, ivec x) {
    const X86_VECTOR pairs = X86(maddubs_epi16)((X86_VECTOR)weights, (X86_VECTOR)x);
    return (ivec)((uvec)sum + (uvec)X86(madd_epi16)(pairs, X86(set1_epi16)(1)));
}

/* w x = |x| (w sign(x)), where both factors are at most 128 in size. */
INLINE ivec dot_bytes(ivec sum, ivec weights, ivec x) {
    typedef int8_t bytes __attribute__((vector_size(4 * LANES)));
    const bytes w = (bytes)((uvec)weights ^ 0x80808080);
#if LANES == 16
    const ivec signed_w = (ivec)((w ^ ((bytes)x < 0)) - ((bytes)x < 0));
#else
    const ivec signed_w = (ivec)X86(sign_epi8)((X86_VECTOR)w, (X86_VECTOR)x);
#endif
    return dot_nibbles(sum, (ivec)X86(abs_epi8)((X86_VECTOR)x), signed_w);
}

#else
#define BYTE_SHIFT 128
INLINE ivec dot_nibbles(ivec sum, ivec weights, ivec x) { /* also right for any signed weights */
#if defined(__ARM_FEATURE_DOTPROD)
    return (ivec)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)x);
#elif defined(__aarch64__)
    const int8x16_t a = (int8x16_t)weights, b = (int8x16_t)x;
    const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
    return (ivec)vpadalq_s16((int32x4_t)sum, vpaddq_s16(low, vmull_high_s8(a, b)));
#else
    UNROLL for (int shift = 0; shift < 32; shift += 8)
        sum += ((ivec)((uvec)weights << shift) >> 24) * ((ivec)((uvec)x << shift) >> 24);
    return sum;
#endif
}

INLINE ivec dot_bytes(ivec sum, ivec weights, ivec x) {
    return dot_nibbles(sum, (ivec)((uvec)weights ^ 0x80808080), x);
}
#endif

/* `dot_pairs` takes two bfloat16 activations in each lane. `dot_halves` takes two of the type
 * `Half`, which `to_half` makes. */
#if defined(X86) && defined(__AVX512BF16__)
INLINE vec dot_pairs(vec sum, ivec weights, ivec x) {
    return (vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)weights, (__m512bh)x);
}

typedef uint16_t Half;
INLINE Half to_half(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16; /* ties to even */
}

INLINE vec dot_halves(vec sum, ivec weights, const Half *x) {
    return dot_pairs(sum, weights, splat_word(x));
}
#else
INLINE vec dot_pairs(vec sum, ivec weights, ivec x) {
    sum += (vec)((uvec)weights << 16) * (vec)((uvec)x << 16);
    return sum + (vec)((uvec)weights & 0xffff0000) * (vec)((uvec)x & 0xffff0000);
}

typedef float Half;
INLINE Half to_half(float x) { return x; }

INLINE vec dot_halves(vec sum, ivec weights, const Half *x) {
    sum += (vec)((uvec)weights << 16) * x[0];
    return sum + (vec)((uvec)weights & 0xffff0000) * x[1];
}
#endif
