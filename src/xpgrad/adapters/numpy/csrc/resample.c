/* Weighted sums along the middle axes of a dense array (outer, height, width, inner), from tables.
 * Each output row first sums input rows into a buffer, and then sums that buffer's columns. */
#include "simd.h"

#define TOGETHER 4 /* vectors that share one walk through the table */

/* Arrays of shape (terms, pitch), with a column for each output and more to fill whole vectors.
 * In each column, the zero weights come last. `firsts` has the least place of each vector of
 * places, or -1 if they spread over more than two vectors. */
typedef struct {
    const int32_t *places, *firsts;
    const float *weights;
    idx terms, pitch;
} Table;

typedef struct {
    float *out;
    const float *in;
    Table down, across;
    idx height, width, inner, rows, columns;
} Job;

/* Sum `vectors` vectors of some rows, each of at most `lanes` lanes. The sums start
 * at -0.0, so that one term of weight 1 is an exact copy. */
INLINE void sum_vectors(float *out, const float *x, Table t, idx i, idx length, const int vectors,
                        idx lanes) {
    vec sums[TOGETHER];
    UNROLL for (int v = 0; v < vectors; v++) sums[v] = splat(t.weights[i] != 0 ? -0.0f : 0);
    for (idx k = i; k < t.terms * t.pitch && t.weights[k] != 0; k += t.pitch)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[v] += t.weights[k] * load_some(x + t.places[k] * length + v * LANES, lanes, 0);
    UNROLL for (int v = 0; v < vectors; v++) store_some(out + v * LANES, lanes, sums[v]);
}

INLINE void sum_rows(float *out, const float *x, Table t, idx i, idx length) {
    idx at = 0;
    for (; at + TOGETHER * LANES <= length; at += TOGETHER * LANES)
        sum_vectors(out + at, x + at, t, i, length, TOGETHER, LANES);
    for (; at < length; at += LANES) sum_vectors(out + at, x + at, t, i, length, 1, length - at);
}

/* x[places] for the vector of places at k. A shuffle is several times quicker than a gather. */
INLINE vec gathered(const float *x, idx length, Table t, size_t k) {
    vec seen = {0};
#ifndef __clang__
    const int32_t first = t.firsts[k / LANES];
    if (first >= 0) {
        if (length - first > LANES) seen = load_some(x + first + LANES, length - first - LANES, 0);
        const ivec lanes = (ivec)load((const float *)t.places + k) - first;
        return __builtin_shuffle(load_some(x + first, length - first, 0), seen, lanes);
    }
#endif
    UNROLL for (int i = 0; i < LANES; i++) seen[i] = x[t.places[k + i]];
    return seen;
}

/* `sum_rows` for rows of one number, with a lane for each output. */
INLINE void sum_numbers(float *out, const float *x, idx length, Table t, idx count) {
    EACH_VECTOR(count) {
        vec sum = splat(-0.0f);
        for (idx term = 0, k = at; term < t.terms; term++, k += t.pitch) {
            const vec weights = load(t.weights + k);
            if (term % 8 == 7 && sum_of_lanes(magnitude(weights)) == 0) break;
            sum += pick(weights != 0, weights * gathered(x, length, t, k), splat(0));
        }
        PUT(out, sum);
    }
}

static int resample_rows(const void *job, idx start, idx stop) {
    const Job j = *(const Job *)job;
    const idx length = j.width * j.inner;
    float *buffer = j.across.terms ? scratch(SCORES, sizeof(float) * length) : NULL;
    if (j.across.terms && !buffer) return 1;
    const float *x = j.in + start / j.rows * j.height * length;
    for (idx row = start, i = start % j.rows; row < stop; row++, i++) {
        if (i == j.rows) i = 0, x += j.height * length;
        float *out = j.out + row * j.columns * j.inner;
        const float *line = x + (j.down.terms ? j.down.places[i] * length : 0);
        if (!buffer || j.down.terms > 1 || (j.down.terms && j.down.weights[i] != 1))
            sum_rows(buffer ? buffer : out, x, j.down, i, length), line = buffer;
        if (buffer && j.inner == 1) sum_numbers(out, line, length, j.across, j.columns);
        for (idx c = 0; buffer && j.inner > 1 && c < j.columns; c++)
            sum_rows(out + c * j.inner, line, j.across, c, j.inner);
    }
    return 0;
}

INLINE Table table_of(const Array *places, const Array *firsts, const Array *weights) {
    if (!size_of(places)) return (Table){0};
    return (Table){places->data, firsts->data, weights->data, places->shape[0], places->shape[1]};
}

/* One of the two tables may be absent, and its axis then has length 1. */
KERNEL resample(const Array *out, const Array *x, const Array *rows, const Array *first_rows,
                const Array *row_weights, const Array *columns, const Array *first_columns,
                const Array *column_weights) {
    Job j = {out->data, x->data, table_of(rows, first_rows, row_weights),
             table_of(columns, first_columns, column_weights),
             x->shape[1], x->shape[2], x->shape[3], out->shape[1], out->shape[2]};
    return parallel(resample_rows, &j, x->shape[0] * j.rows,
                    j.down.terms * j.width * j.inner + j.across.terms * j.columns * (j.inner + 2));
}
