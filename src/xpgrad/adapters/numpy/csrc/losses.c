/* The sum of a whole array, and the losses that are such sums. */
#include "simd.h"

#define PART 16384 /* elements. Parts depend on the size alone, so threads change no result. */

typedef struct {
    float *out;
    const float *x, *y;
    idx length;
    float delta, scale;
} Job;

INLINE vec clipped(vec x, float limit) {
    return pick(x < -limit, splat(-limit), pick(x > limit, splat(limit), x));
}

static int sum_parts(const void *job, idx start, idx stop) {
    const Job j = *(const Job *)job;
    for (idx first = start * PART; first < stop * PART; first += PART) {
        Sum sum = {0};
        EACH_VECTOR(min(PART, j.length - first)) {
            const vec gap = j.y ? AT(j.x + first) - AT(j.y + first) : AT(j.x + first);
            const vec line = j.delta * (2 * magnitude(gap) - j.delta);
            add_to(&sum, at, j.y ? pick(magnitude(gap) > j.delta, line, gap * gap) : gap);
        }
        j.out[first / PART] = total_of(&sum);
    }
    return 0;
}

/* The sum of x. Given y, the sum of (x - y)^2 instead, each continued as a line beyond `delta`. */
KERNEL sum_all(const Array *out, const Array *x, const Array *y, double delta) {
    const idx parts = ceil_div(size_of(x), PART);
    float *sums = scratch(PARTIAL_RESULTS, sizeof(float) * parts);
    Job j = {sums, x->data, optional(y), size_of(x), delta};
    if (!sums || parallel(sum_parts, &j, parts, PART)) return 1;
    *(float *)out->data = row_sum(sums, parts);
    return 0;
}

static int clip_differences(const void *job, idx start, idx stop) {
    const Job j = *(const Job *)job;
    EACH_VECTOR(stop - start)
        PUT(j.out + start, j.scale * clipped(AT(j.x + start) - AT(j.y + start), j.delta));
    return 0;
}

KERNEL distance_backward(const Array *dx, const Array *g, const Array *x, const Array *y,
                         double delta) {
    Job j = {dx->data, x->data, y->data, .delta = delta, .scale = 2 * *(const float *)g->data};
    return parallel(clip_differences, &j, size_of(x), 2);
}

typedef struct {
    float *rows, value;
    const idx *labels;
    idx width, ignored;
} Labelled;

static int one_hot_rows(const void *job, idx start, idx stop) {
    const Labelled j = *(const Labelled *)job;
    for (idx row = start; row < stop; row++) {
        memset(j.rows + row * j.width, 0, sizeof(float) * j.width);
        if (j.labels[row] != j.ignored) j.rows[row * j.width + j.labels[row]] = j.value;
    }
    return 0;
}

/* The sum or the mean of -x[row, label], for a matrix with any strides. Given g, x's gradient. */
KERNEL label_loss(const Array *out, const Array *g, const Array *x, const Array *labels,
                  idx ignored, int averages) {
    Labelled j = {out->data, 0, labels->data, x->shape[1], ignored};
    const float *cotangent = optional(g);
    double sum = 0, count = !averages;
    for (idx row = 0; row < x->shape[0]; row++) {
        if (j.labels[row] == ignored) continue;
        const idx offset = row * x->strides[0] + j.labels[row] * x->strides[1];
        if (!cotangent) sum -= *(const float *)((const char *)x->data + offset);
        count += averages;
    }
    if (cotangent) j.value = -*cotangent / count;
    else *(float *)out->data = sum / count;
    return cotangent ? parallel(one_hot_rows, &j, x->shape[0], j.width) : 0;
}
