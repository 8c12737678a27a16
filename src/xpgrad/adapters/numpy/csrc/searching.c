/* Binary search in a sorted vector of float64, in which NaNs come last. */
#include "common.h"

#define BATCH 8 /* searches in step, so that the CPU overlaps their loads */

typedef struct {
    idx *out;
    const double *table, *needles;
    idx length;
    int is_right;
} Job;

INLINE int precedes(double entry, double needle, int is_right) {
    const int is_nan = needle != needle;
    return is_right ? (entry <= needle) | is_nan : (entry < needle) | (is_nan & (entry == entry));
}

/* Each step adds to the position without a branch, which would mispredict half of the time. */
static int search(const void *job, idx start, idx stop) {
    const Job j = *(const Job *)job;
    for (idx first = start; first < stop; first += BATCH) {
        idx found[BATCH] = {0};
        double needles[BATCH];
        for (int i = 0; i < BATCH; i++) needles[i] = j.needles[min(first + i, stop - 1)];
        for (idx left = j.length; left > 0; left /= 2) {
            const idx half = (left + 1) / 2;
            const double *middle = j.table + half - 1;
            for (int i = 0; i < BATCH; i++)
                found[i] += half & -(idx)precedes(middle[found[i]], needles[i], j.is_right);
        }
        memcpy(j.out + first, found, sizeof(idx) * min(BATCH, stop - first));
    }
    return 0;
}

KERNEL searchsorted(const Array *out, const Array *table, const Array *needles, int is_right) {
    Job j = {out->data, table->data, needles->data, size_of(table), is_right};
    return parallel(search, &j, size_of(needles), 32);
}
