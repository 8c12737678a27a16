/* Layer and RMS norm over the rows of a dense matrix, and batch norm's passes over its columns.
 *
 * Sums over rows are taken in parts that depend on the shape alone, so the number of threads
 * never changes a result. */
#include "simd.h"

#define FLUSH_ROWS 64 /* terms summed in float32 before moving to double */
#define ROWS_TOGETHER 8 /* rows over which a column's sums stay in registers */

/* Passes over one row leave the memory idle, so they prefetch the floats of later rows. */
INLINE void fetch_later(const float *x) { __builtin_prefetch(x + 768); }

typedef struct {
    float *out;
    const float *g, *x, *weight, *bias;
    const float *centre, *g_scale, *x_scale;
    idx rows, width, parts;
    float eps;
    int centres;  /* whether to subtract the mean: 1 for layer norm, 0 for RMS norm */
    double *sums; /* (parts, 2, width) */
} Job;

/* The mean, and 1 / sqrt(variance + eps). */
INLINE float row_moments(const Job *j, const float *x, float *scale) {
    const idx width = j->width;
    const float centre = j->centres ? row_sum(x, width) / width : 0;
    Sum squares = {0};
    EACH_VECTOR(width) {
        vec deviation = AT_OR(x, centre) - centre;
        add_to(&squares, at, deviation * deviation);
    }
    *scale = 1 / __builtin_sqrtf(total_of(&squares) / width + j->eps);
    return centre;
}

static int layer_norm_rows(const void *job, idx start, idx stop) {
    const Job j = *(const Job *)job;
    for (idx row = start; row < stop; row++) {
        const float *x = j.x + row * j.width;
        float scale, centre = row_moments(&j, x, &scale);
        EACH_VECTOR(j.width) {
            fetch_later(x + at), fetch_later(j.out + row * j.width + at);
            vec y = (AT(x) - centre) * scale;
            if (j.weight) y *= AT(j.weight);
            PUT(j.out + row * j.width, j.bias ? y + AT(j.bias) : y);
        }
    }
    return 0;
}

KERNEL layer_norm(const Array *out, const Array *x, const Array *weight, const Array *bias,
                  double eps, int centres) {
    Job j = {out->data,      NULL,
             x->data,        optional(weight),
             optional(bias), .width = x->shape[1],
             .eps = eps,     .centres = centres};
    return parallel(layer_norm_rows, &j, x->shape[0], 2 * j.width);
}

/* Adds the terms of `count` rows to two running sums for each column. */
typedef void (*RowTerms)(const Job *j, idx row, idx count, float *first, float *second);

INLINE int sum_parts(const Job j, idx start, idx stop, RowTerms add_rows) {
    const idx padded = ceil_div(j.width, LANES) * LANES;
    float *recent = scratch(SCORES, 2 * sizeof(float) * padded);
    if (!recent) return 1;
    for (idx part = start; part < stop; part++) {
        double *sums = j.sums + part * 2 * j.width;
        memset(sums, 0, 2 * sizeof(double) * j.width);
        for (idx row = part * j.rows / j.parts, end = (part + 1) * j.rows / j.parts; row < end;) {
            memset(recent, 0, 2 * sizeof(float) * padded);
            for (idx pause = min(row + FLUSH_ROWS, end); row < pause;) {
                const idx count = min(ROWS_TOGETHER, pause - row);
                add_rows(&j, row, count, recent, recent + padded), row += count;
            }
            for (idx i = 0; i < j.width; i++)
                sums[i] += recent[i], sums[j.width + i] += recent[padded + i];
        }
    }
    return 0;
}

/* Run a task that fills in `j.sums`, and add its parts up into `totals`, which is 2 x width. */
static int sum_columns(Task task, Job j, const Array *totals) {
    j.parts = max(1, min(32, j.rows / FLUSH_ROWS));
    if (!(j.sums = scratch(PARTIAL_RESULTS, j.parts * 2 * sizeof(double) * j.width))) return 1;
    if (parallel(task, &j, j.parts, j.rows / j.parts * j.width)) return 1;
    for (idx part = 1; part < j.parts; part++)
        for (idx i = 0; i < 2 * j.width; i++) j.sums[i] += j.sums[part * 2 * j.width + i];
    for (idx i = 0; i < 2 * j.width; i++) ((float *)totals->data)[i] = j.sums[i];
    return 0;
}

/* With n the normalized row and h = g * weight: dx = scale * (h - mean(h) - n * mean(h n)). */
INLINE void layer_norm_backward_row(const Job *j, idx row, float *d_weight, float *d_bias) {
    const float *x = j->x + row * j->width, *g = j->g + row * j->width;
    float scale, centre = row_moments(j, x, &scale);
    Sum plain = {0}, weighted = {0};
    EACH_VECTOR(j->width) {
        vec n = (AT_OR(x, centre) - centre) * scale, h = j->weight ? AT(g) * AT(j->weight) : AT(g);
        fetch_later(x + at), fetch_later(g + at);
        store(d_weight + at, load(d_weight + at) + AT(g) * n);
        store(d_bias + at, load(d_bias + at) + AT(g));
        add_to(&plain, at, h), add_to(&weighted, at, h * n);
    }
    const float mean_h = j->centres ? total_of(&plain) / j->width : 0;
    const float mean_hn = total_of(&weighted) / j->width;
    EACH_VECTOR(j->width) {
        vec n = (AT(x) - centre) * scale, h = j->weight ? AT(g) * AT(j->weight) : AT(g);
        fetch_later(j->out + row * j->width + at);
        PUT(j->out + row * j->width, (h - mean_h - n * mean_hn) * scale);
    }
}

INLINE void layer_norm_backward_rows(const Job *j, idx row, idx count, float *d_weight,
                                     float *d_bias) {
    for (idx i = 0; i < count; i++) layer_norm_backward_row(j, row + i, d_weight, d_bias);
}

static int layer_norm_backward_parts(const void *job, idx start, idx stop) {
    return sum_parts(*(const Job *)job, start, stop, layer_norm_backward_rows);
}

/* `totals` gets the gradients of the weight and the bias. */
KERNEL layer_norm_backward(const Array *out, const Array *totals, const Array *g, const Array *x,
                           const Array *weight, double eps, int centres) {
    Job j = {out->data,
             g->data,
             x->data,
             optional(weight),
             .rows = x->shape[0],
             .width = x->shape[1],
             .eps = eps,
             .centres = centres};
    return sum_columns(layer_norm_backward_parts, j, totals);
}

INLINE void column_terms(const Job *j, idx row, idx count, float *first, float *second) {
    EACH_VECTOR(j->width) {
        vec plain = load(first + at), weighted = load(second + at);
        const vec centre = j->x ? AT(j->centre) : splat(0),
                  scale = j->out ? AT(j->g_scale) : splat(0);
        for (idx i = 0, start = row * j->width; i < count; i++, start += j->width) {
            const vec deviation = j->x ? AT(j->x + start) - centre : splat(0);
            const vec g = j->g ? AT(j->g + start) : deviation;
            plain += g;
            if (j->x) weighted += g * deviation;
            if (j->out) PUT(j->out + start, g * scale);
        }
        store(first + at, plain), store(second + at, weighted);
    }
}

static int column_parts(const void *job, idx start, idx stop) {
    return sum_parts(*(const Job *)job, start, stop, column_terms);
}

/* The column sums of g and of g * (x - centre). Without g, x - centre takes its place.
 * Given `out`, the same pass stores g * g_scale there. */
KERNEL column_sums(const Array *totals, const Array *g, const Array *x, const Array *centre,
                   const Array *out, const Array *g_scale) {
    const Array *given = g->ndim == 2 ? g : x;
    Job j = {optional(out),
             optional(g),
             optional(x),
             .centre = centre->data,
             .g_scale = g_scale->data,
             .rows = given->shape[0],
             .width = given->shape[1]};
    return sum_columns(column_parts, j, totals);
}

static int combine_rows(const void *job, idx start, idx stop) {
    const Job j = *(const Job *)job;
    for (idx first = start * j.width; first < stop * j.width; first += j.width) {
        EACH_VECTOR(j.width) {
            vec y = (AT(j.x + first) - AT(j.centre)) * AT(j.x_scale) + AT(j.bias);
            PUT(j.out + first, j.g ? y + AT(j.g + first) * AT(j.g_scale) : y);
        }
    }
    return 0;
}

/* out = (x - centre) * x_scale + shift + g * g_scale, with one of each factor for each column. */
KERNEL combine_columns(const Array *out, const Array *x, const Array *centre, const Array *x_scale,
                       const Array *shift, const Array *g, const Array *g_scale) {
    Job j = {out->data,     optional(g),   x->data,
             NULL,          shift->data,   centre->data,
             g_scale->data, x_scale->data, .width = x->shape[1]};
    return parallel(combine_rows, &j, x->shape[0], j.width);
}
