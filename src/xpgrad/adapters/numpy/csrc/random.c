/* Random bits, as `ops.threefry` defines them, and dropout's use of its mask. */
#include "common.h"

typedef struct {
    uint32_t *words;
    uint64_t seed, offset;
} Stream;

static int make_blocks(const void *job, idx start, idx stop) {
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
        s.words[2 * block] = a, s.words[2 * block + 1] = b;
    }
    return 0;
}

KERNEL random_bits(const Array *words, uint64_t seed, uint64_t offset) {
    Stream s = {words->data, seed, offset};
    return parallel(make_blocks, &s, size_of(words) / 2, 6);
}

typedef struct {
    float *out;
    const float *x;
    const uint8_t *keep;
    float scale;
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

KERNEL masked_scale(const Array *out, const Array *x, const Array *keep, double scale) {
    Masking m = {out->data, x->data, keep->data, scale};
    return parallel(mask_elements, &m, size_of(x), 1);
}
