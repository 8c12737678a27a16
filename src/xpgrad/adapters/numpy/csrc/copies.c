/* Copying and comparing contiguous arrays. One core cannot use all of the memory's bandwidth. */
#include "common.h"

typedef struct { char *a, *b; } Pair;

static int copy_some(const void *job, idx start, idx stop) {
    const Pair *pair = job;
    memcpy(pair->a + start, pair->b + start, stop - start);
    return 0;
}

static int compare_some(const void *job, idx start, idx stop) {
    const Pair *pair = job;
    return memcmp(pair->a + start, pair->b + start, stop - start) != 0;
}

KERNEL copy_bytes(const Array *out, const Array *x, idx bytes) {
    return parallel(copy_some, &(Pair){out->data, x->data}, bytes, 1);
}

KERNEL bytes_differ(const Array *a, const Array *b, idx bytes) {
    return parallel(compare_some, &(Pair){a->data, b->data}, bytes, 1);
}
