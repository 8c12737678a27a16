/* Casts between float32 and bfloat16, which is the upper half of a float32. */
#include "common.h"

typedef struct {
    void *out;
    const void *x;
} Cast;

static int widen(const void *job, idx start, idx stop) {
    const Cast c = *(const Cast *)job;
    for (idx i = start; i < stop; i++)
        ((uint32_t *)c.out)[i] = (uint32_t)((uint16_t *)c.x)[i] << 16;
    return 0;
}

/* Round to the nearest, and ties to even. A NaN stays one, where rounding could make it infinite.
 */
static int narrow(const void *job, idx start, idx stop) {
    const Cast c = *(const Cast *)job;
    for (idx i = start; i < stop; i++) {
        const uint32_t bits = ((uint32_t *)c.x)[i], is_nan = (bits & 0x7fffffff) > 0x7f800000;
        const uint32_t nearest = bits + 0x7fff + (bits >> 16 & 1);
        ((uint16_t *)c.out)[i] = (is_nan ? (bits & 0x80000000) | 0x7fc00000 : nearest) >> 16;
    }
    return 0;
}

/* Both arrays are dense, and have their axes in the same order. */
KERNEL cast_bfloat16(const Array *out, const Array *x, int widens) {
    return parallel(widens ? widen : narrow, &(Cast){out->data, x->data}, size_of(out), 1);
}
