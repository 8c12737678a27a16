/* Softmax, log-softmax and the class loss, over the rows of dense matrices.
 *
 * Backward computes the softmax again, which costs less than having stored it. */
#include "simd.h"

typedef struct {
    float *out;
    const float *x, *g;
    const idx *labels;
    idx width, ignored;
    int logarithm;
    float smoothing; /* the share of each label that is spread over all classes */
} Rows;

/* Store scale * softmax(x). */
INLINE void scaled_softmax(float *out, const float *x, float scale, idx width) {
    scale /= row_exp(out, x, row_max(x, width), width);
    EACH_VECTOR(width) PUT(out, AT(out) * scale);
}

static int forward_rows(const void *job, idx start, idx stop) {
    const Rows r = *(const Rows *)job;
    for (idx row = start; row < stop; row++) {
        const float *x = r.x + row * r.width;
        float *out = r.out + row * r.width;
        if (r.logarithm) {
            float peak = row_max(x, r.width),
                  rest = __builtin_logf(row_exp(NULL, x, peak, r.width));
            EACH_VECTOR(r.width) PUT(out, AT(x) - peak - rest);
        } else {
            scaled_softmax(out, x, 1, r.width);
        }
    }
    return 0;
}

static int backward_rows(const void *job, idx start, idx stop) {
    const Rows r = *(const Rows *)job;
    for (idx row = start; row < stop; row++) {
        const float *x = r.x + row * r.width, *g = r.g + row * r.width;
        float *out = r.out + row * r.width;
        scaled_softmax(out, x, r.logarithm ? row_sum(g, r.width) : 1, r.width);
        if (r.logarithm) {
            EACH_VECTOR(r.width) PUT(out, AT(g) - AT(out));
        } else {
            float expected = row_dot(g, out, r.width);
            EACH_VECTOR(r.width) PUT(out, AT(out) * (AT(g) - expected));
        }
    }
    return 0;
}

KERNEL softmax(const Array *out, const Array *x, int logarithm) {
    Rows r = {out->data, x->data, .width = x->shape[1], .logarithm = logarithm};
    return parallel(forward_rows, &r, x->shape[0], 3 * r.width);
}

KERNEL softmax_backward(const Array *out, const Array *g, const Array *x, int logarithm) {
    Rows r = {out->data, x->data, g->data, .width = x->shape[1], .logarithm = logarithm};
    return parallel(backward_rows, &r, x->shape[0], 4 * r.width);
}

INLINE int counts(const Rows *r, idx label) {
    return label != r->ignored && label >= 0 && label < r->width;
}

static int loss_rows(const void *job, idx start, idx stop) {
    const Rows r = *(const Rows *)job;
    for (idx row = start; row < stop; row++) {
        const float *x = r.x + row * r.width, peak = row_max(x, r.width);
        const idx label = r.labels[row];
        r.out[row] = 0;
        if (!counts(&r, label)) continue;
        float expected = x[label] - peak;
        if (r.smoothing) {
            Sum shifted = {0};
            EACH_VECTOR(r.width) add_to(&shifted, at, AT_OR(x, peak) - peak);
            expected = (1 - r.smoothing) * expected + r.smoothing * total_of(&shifted) / r.width;
        }
        r.out[row] = __builtin_logf(row_exp(NULL, x, peak, r.width)) - expected;
    }
    return 0;
}

static int loss_backward_rows(const void *job, idx start, idx stop) {
    const Rows r = *(const Rows *)job;
    for (idx row = start; row < stop; row++) {
        float *out = r.out + row * r.width;
        const idx label = r.labels[row];
        if (counts(&r, label)) {
            scaled_softmax(out, r.x + row * r.width, r.g[row], r.width);
            const float spread = r.g[row] * r.smoothing / r.width;
            if (r.smoothing)
                EACH_VECTOR(r.width) PUT(out, AT(out) - spread);
            out[label] -= r.g[row] * (1 - r.smoothing);
        } else {
            memset(out, 0, sizeof(float) * r.width);
        }
    }
    return 0;
}

KERNEL class_loss(const Array *out, const Array *logits, const Array *labels, idx ignored,
                  double smoothing) {
    Rows r = {out->data, logits->data, NULL, labels->data, logits->shape[1], ignored, 0, smoothing};
    return parallel(loss_rows, &r, logits->shape[0], 3 * r.width);
}

KERNEL class_loss_backward(const Array *out, const Array *g, const Array *logits,
                           const Array *labels, idx ignored, double smoothing) {
    Rows r = {out->data,        logits->data, g->data, labels->data,
              logits->shape[1], ignored,      0,       smoothing};
    return parallel(loss_backward_rows, &r, logits->shape[0], 3 * r.width);
}
