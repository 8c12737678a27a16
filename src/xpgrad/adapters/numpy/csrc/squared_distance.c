/* The sum of squared differences. */
#include "simd.h"

typedef struct {
    float *out;
    const float *x, *y;
    idx length, parts;
} Job;

static int sum_parts(const void *job, idx start, idx stop) {
    const Job j = *(const Job *)job;
    for (idx part = start; part < stop; part++) {
        const idx first = part * j.length / j.parts;
        Sum sum = {0};
        EACH_VECTOR((part + 1) * j.length / j.parts - first) {
            vec gap = AT(j.x + first) - AT(j.y + first);
            add_to(&sum, at, gap * gap);
        }
        j.out[part] = total_of(&sum);
    }
    return 0;
}

/* Each element of `out` gets the sum over one part of the dense operands. */
KERNEL squared_distance(const Array *out, const Array *x, const Array *y) {
    Job j = {out->data, x->data, y->data, size_of(x), size_of(out)};
    return parallel(sum_parts, &j, j.parts, j.length / j.parts);
}
