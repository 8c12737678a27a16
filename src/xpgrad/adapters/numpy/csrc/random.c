/* Random bits, as `ops.threefry` defines them, and dropout's use of its mask. */
#include "simd.h"

typedef struct {
    uint32_t *words;
    uint64_t seed, offset;
    float *negated, *angles; /* the arguments of Box-Muller's log1p and cosine */
} Stream;

INLINE int make_blocks(const void *job, idx start, idx stop, const int as_words) {
    static const int rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
    const Stream s = *(const Stream *)job;
    const uint32_t keys[3] = {s.seed, s.seed >> 32, s.seed ^ (s.seed >> 32) ^ 0x1BD11BDA};
    for (idx block = start; block < stop; block++) { /* the compiler vectorizes this loop */
        const uint64_t counter = s.offset + block;
        uint32_t a = (uint32_t)counter + keys[0], b = (uint32_t)(counter >> 32) + keys[1];
#pragma GCC unroll 5
        for (int turn = 1; turn <= 5; turn++) {
#pragma GCC unroll 4
            for (int round = 0; round < 4; round++) {
                const int bits = rotations[(turn - 1) % 2][round];
                a += b;
                b = (b << bits | b >> (32 - bits)) ^ a;
            }
            a += keys[turn % 3], b += keys[(turn + 1) % 3] + turn;
        }
        if (as_words) {
            s.words[2 * block] = a, s.words[2 * block + 1] = b;
        } else {
            s.negated[block] = (int32_t)(a >> 8) * -0x1p-24f;
            s.angles[block] = (int32_t)(b >> 8) * 0x1p-24f * 6.283185307179586f;
        }
    }
    return 0;
}

static int make_words(const void *job, idx a, idx b) { return make_blocks(job, a, b, 1); }
static int make_floats(const void *job, idx a, idx b) { return make_blocks(job, a, b, 0); }

KERNEL random_bits(const Array *words, uint64_t seed, uint64_t offset) {
    Stream s = {words->data, seed, offset};
    return parallel(make_words, &s, size_of(words) / 2, 6);
}

/* The steps of `random_normal` before and after its log1p and its cosine. Those two are left to
 * NumPy, so that the numbers are the formula's to the last bit. */
KERNEL box_muller_arguments(const Array *negated, const Array *angles, uint64_t seed,
                            uint64_t offset) {
    Stream s = {NULL, seed, offset, negated->data, angles->data};
    return parallel(make_floats, &s, size_of(angles), 6);
}

KERNEL box_muller_product(const Array *logs, const Array *cosines, double loc, double scale) {
    float *out = logs->data;
    const float *factors = cosines->data;
    const idx count = size_of(logs);
    for (idx i = 0; i < count; i++)
        out[i] = (float)scale * __builtin_sqrtf(-2 * out[i]) * factors[i];
    /* A loop of its own keeps the compiler from using a fused multiply-add, which rounds once. */
    for (idx i = 0; i < count; i++) out[i] += (float)loc;
    return 0;
}

typedef struct {
    float *out;
    const float *x;
    const uint8_t *keep;
    float scale;
    idx width; /* elements that share one flag of `keep` */
} Masking;

static int mask_elements(const void *job, idx start, idx stop) {
    const Masking m = *(const Masking *)job;
    for (idx i = start; i < stop; i++) {
        union {
            float value;
            uint32_t bits;
        } scaled = {m.x[i] * m.scale};
        scaled.bits &= -(uint32_t)(m.keep[i] != 0); /* a branch here would mispredict */
        m.out[i] = scaled.value;
    }
    return 0;
}

/* For dropout of whole channels. A dropped one is not even read. */
static int mask_rows(const void *job, idx start, idx stop) {
    const Masking m = *(const Masking *)job;
    for (idx row = start; row < stop; row++) {
        float *out = m.out + row * m.width;
        if (!m.keep[row]) memset(out, 0, sizeof(float) * m.width);
        else EACH_VECTOR(m.width) PUT(out, AT(m.x + row * m.width) * m.scale);
    }
    return 0;
}

KERNEL masked_scale(const Array *out, const Array *x, const Array *keep, double scale) {
    Masking m = {out->data, x->data, keep->data, scale, size_of(x) / size_of(keep)};
    return parallel(m.width > 1 ? mask_rows : mask_elements, &m, size_of(keep), m.width);
}
