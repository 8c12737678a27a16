/* Weighted sums along the middle axis of a dense array (outer, length, inner), from a table. */
#include "simd.h"

typedef struct {
    float *out;
    const float *in, *weights;
    const idx *places;
    idx length, count, terms, inner; /* `length` inputs give `count` outputs of `terms` terms */
} Job;

/* Skip zero weights, so that 0 * inf cannot make a NaN. */
#define EACH_TERM(j, i)                                       \
    for (idx k = (i) * j.terms; k < ((i) + 1) * j.terms; k++) \
        if (j.weights[k] != 0)

static int gather_rows(const void *job, idx start, idx stop) {
    const Job j = *(const Job *)job;
    const float *x = j.in + start / j.count * j.length * j.inner;
    for (idx row = start, i = start % j.count; row < stop; row++, i++) {
        if (i == j.count) i = 0, x += j.length * j.inner;
        if (j.inner == 1) {
            float sum = 0;
            EACH_TERM(j, i) sum += j.weights[k] * x[j.places[k]];
            j.out[row] = sum;
            continue;
        }
        EACH_VECTOR(j.inner) {
            vec sum = splat(0);
            EACH_TERM(j, i) sum += j.weights[k] * AT(x + j.places[k] * j.inner);
            PUT(j.out + row * j.inner, sum);
        }
    }
    return 0;
}

KERNEL resample(const Array *out, const Array *x, const Array *places, const Array *weights) {
    Job j = {out->data,   x->data,          weights->data,    places->data,
             x->shape[1], places->shape[0], places->shape[1], x->shape[2]};
    return parallel(gather_rows, &j, x->shape[0] * j.count, j.terms * (j.inner + 4));
}
