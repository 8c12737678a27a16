/* Adding rows at indices, which is the gradient of an embedding. */
#include "simd.h"

typedef struct {
    float *table;
    const float *updates;
    const idx *indices;
    idx rows, width, count, parts;
} Job;

/* Each table row belongs to one task, so no locks are needed and the sums are deterministic. */
static int add_rows(const void *job, idx start, idx stop) {
    const Job j = *(const Job *)job;
    for (idx i = 0; i < j.count; i++) {
        const idx row = j.indices[i] < 0 ? j.indices[i] + j.rows : j.indices[i],
                  part = row & (j.parts - 1);
        if (row < 0 || row >= j.rows || part < start || part >= stop) continue;
        float *to = j.table + row * j.width;
        EACH_VECTOR(j.width) PUT(to, AT(to) + AT(j.updates + i * j.width));
    }
    return 0;
}

KERNEL scatter_add(const Array *table, const Array *updates, const Array *indices) {
    Job j = {table->data,
             updates->data,
             indices->data,
             table->shape[0],
             table->shape[1],
             size_of(indices),
             1};
    while (j.width >= 16 * j.parts && j.parts < thread_count()) j.parts *= 2;
    return parallel(add_rows, &j, j.parts, j.count * j.width / j.parts);
}
