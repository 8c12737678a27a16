/* Runs the array statements of native loops (compiler/loops/nests.py) on the thread pool.
 *
 * The division into parts depends on the lengths alone, so every run adds in the same order. */
#include "nests.h"

#include <fenv.h>
#include <math.h>
#include <stdlib.h>

#include "common.h"

#define EXPORTED __attribute__((visibility("default")))
enum { MIN_COST = 1 << 17 /* for which `parallel` uses threads */, MIN_COLUMNS = 128 };

INLINE const idx *strides_of(const Nest *nest, idx access) {
    return nest->layouts + access * (1 + nest->axes) + 1;
}

/* Where each row follows the last in all arrays, one long row replaces them. */
static void merge_rows(const Nest *nest, idx *lengths, idx last) {
    for (idx axis = last - 1; axis >= 0; axis--) {
        for (idx k = 0; k < nest->access_count; k++)
            if (strides_of(nest, k)[axis] != lengths[last] * strides_of(nest, k)[last]) return;
        lengths[last] *= lengths[axis], lengths[axis] = 1;
    }
}

/* 1 if parts of `rows` along this axis never add to the same element. 2 if only neighbours do, as
 * in a stencil, so that the even parts can run together and then the odd ones. Otherwise 0. */
static int phases_for(const Nest *nest, idx axis, idx rows) {
    int phases = 1;
    for (idx a = 0; a < nest->access_count; a++)
        for (idx b = 0; b < nest->access_count && nest->added_to[a]; b++) {
            const idx *x = strides_of(nest, a), *y = strides_of(nest, b);
            if (!x[axis]) return 0;
            if (b == a || nest->added_to[b] != nest->added_to[a]) continue;
            idx width = x[-1] - y[-1]; /* from b's lowest element to a's highest, in one row */
            for (idx k = 0; k < nest->axes; k++)
                if (k != axis) width += (nest->lengths[k] - 1) * (max(x[k], 0) - min(y[k], 0));
            if (x[axis] != y[axis] || width >= rows * max(x[axis], -x[axis])) return 0;
            phases = 2;
        }
    return phases;
}

typedef struct { const Nest *nest; Value *sums; idx axis, parts, phases, phase; } Job;

/* Each thread has its own overflow flag, so a task returns it. */
static int run_parts(const void *untyped, idx start, idx stop) {
    const Job *job = untyped;
    const Nest *nest = job->nest;
    idx from[MAX_AXES] = {0}, to[MAX_AXES], length = nest->lengths[job->axis];
    memcpy(to, nest->lengths, nest->axes * sizeof(idx));
    feclearexcept(FE_OVERFLOW);
    for (idx k = start * job->phases + job->phase; k < stop * job->phases; k += job->phases) {
        from[job->axis] = length * k / job->parts, to[job->axis] = length * (k + 1) / job->parts;
        nest->body(nest->given, nest->lengths, from, to, job->sums + k * nest->sum_count);
    }
    return fetestexcept(FE_OVERFLOW);
}

/* Runs the nest's `count` iterations. Returns the number of parts, each of which has its sums. */
EXPORTED idx run_nest(const Nest *nest, idx count, Value *sums) {
    static const idx origin[MAX_AXES];
    const idx last = nest->axes - 1, most = min(MAX_PARTS, 4 * count * nest->cost / MIN_COST);
    if (nest->is_affine && !nest->is_fixed) merge_rows(nest, nest->lengths, last);
    for (idx axis = 0; most >= 4 && axis <= last - nest->is_fixed; axis++) {
        const idx length = nest->lengths[axis], rows = axis == last ? MIN_COLUMNS : 2;
        Job job = {nest, sums, axis, .parts = min(most, length / rows) / 2 * 2};
        if (!job.parts || !(job.phases = phases_for(nest, axis, length / job.parts))) continue;
        int overflowed = fetestexcept(FE_OVERFLOW);
        for (; job.phase < job.phases; job.phase++)
            overflowed |= parallel(run_parts, &job, job.parts / job.phases, MIN_COST);
        if (overflowed) feraiseexcept(FE_OVERFLOW);
        return job.parts;
    }
    nest->body(nest->given, nest->lengths, origin, nest->lengths, sums);
    return 1;
}

enum { QUEUED = 8, MARGIN = 8 };

static int add_to_rows(const void *job, idx start, idx stop) {
    const Queue q = *(const Queue *)job;
    for (idx i = start; i < stop; i++) {
        double *restrict out = q.first.target + i * q.first.step;
        for (idx j = q.low; j < q.high; j++) {
            double sum = 0;
            for (int k = 0; k < QUEUED; k++)
                sum += q.columns[i * QUEUED + k] * q.rows[k * q.width + MARGIN + j];
            out[j] += sum;
        }
    }
    return 0;
}

EXPORTED void empty_queue(Queue *queue) {
    parallel(add_to_rows, queue, queue->first.rows, 4 * queue->width);
    free(queue->rows);
    *queue = (Queue){0};
}

INLINE int all_finite(const double *x, idx count) {
    idx is_finite = 1;
    for (idx i = 0; i < count; i++) is_finite &= fabs(x[i]) < INFINITY;
    return is_finite;
}

/* The gradient of a matrix that multiplies a vector in each iteration is a sum of outer products.
 * Adding several at a time moves the matrix through the cache once for all of them. */
EXPORTED void enqueue(Queue *q, Outer x) {
    idx shift = ((intptr_t)x.target - (intptr_t)q->first.target) / 8;
    const idx low = min(q->low, shift), high = max(q->high, shift + x.columns);
    const int fits =
        low >= -MARGIN && high <= q->first.columns + MARGIN && high - low <= llabs(x.step);
    if (!fits || q->count == QUEUED || x.rows != q->first.rows || x.step != q->first.step) {
        empty_queue(q);
        const idx width = x.columns + 2 * MARGIN;
        double *rows = x.rows > 1 ? calloc(QUEUED * (width + x.rows), sizeof(double)) : NULL;
        if (rows) *q = (Queue){x, .width = width, .rows = rows, .columns = rows + QUEUED * width};
        shift = 0;
    }
    if (q->rows && all_finite(x.column, x.rows) && all_finite(x.row, x.columns)) {
        for (idx i = 0; i < x.rows; i++) q->columns[i * QUEUED + q->count] = x.column[i];
        memcpy(q->rows + q->count++ * q->width + MARGIN + shift, x.row, x.columns * sizeof(double));
        q->low = min(q->low, shift), q->high = max(q->high, shift + x.columns);
        return;
    }
    for (idx i = 0; i < x.rows; i++) /* as in `ops.pointwise.chain`, zero times infinity is zero */
        for (idx j = 0; j < x.columns; j++)
            if (x.column[i] && x.row[j]) x.target[i * x.step + j] += x.column[i] * x.row[j];
}
