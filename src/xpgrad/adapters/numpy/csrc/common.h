/* What all kernels share: arrays, index spaces and the thread pool.
 *
 * A kernel takes NumPy arrays whose dtypes and shapes Python has checked. An optional array is
 * passed as an empty one. A kernel returns 0, or 1 if it ran out of memory. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define KERNEL __attribute__((visibility("default"))) int
#define INLINE static inline __attribute__((always_inline))
#define MAX_DIMS 12

typedef int64_t idx;

/* The first fields of an ndarray, which NumPy's ABI fixes. `check_layout` confirms them. */
typedef struct {
    char object_header[OBJECT_HEADER];
    void *data;
    int ndim;
    const intptr_t *shape;
    const intptr_t *strides; /* in bytes */
} Array;

INLINE idx min(idx a, idx b) { return a < b ? a : b; }
INLINE idx max(idx a, idx b) { return a > b ? a : b; }
INLINE idx ceil_div(idx a, idx b) { return (a + b - 1) / b; }

INLINE idx size_of(const Array *array) {
    idx size = 1;
    for (int d = 0; d < array->ndim; d++) size *= array->shape[d];
    return size;
}

INLINE float *optional(const Array *array) { return size_of(array) ? array->data : NULL; }

/* Several axes of a float array, treated as one flattened axis in C order. */
typedef struct {
    int ndim;
    idx length, size[MAX_DIMS], step[MAX_DIMS]; /* steps are in elements */
} Axis;

INLINE Axis line(idx length, idx step) { return (Axis){1, length, {length}, {step}}; }

static inline Axis axis_of(const Array *array, int first, int count) {
    Axis axis = {0, 1, {1}, {1}};
    for (int d = first; d < first + count; d++) {
        idx size = array->shape[d], step = array->strides[d] / (idx)sizeof(float);
        if (size == 0) return line(0, 1);
        if (size == 1) continue;
        int merges = axis.ndim && axis.step[axis.ndim - 1] == size * step;
        if (!merges) axis.size[axis.ndim++] = 1;
        axis.size[axis.ndim - 1] *= size;
        axis.step[axis.ndim - 1] = step;
        axis.length *= size;
    }
    return axis.ndim ? axis : line(1, 1);
}

INLINE int is_dense(const Axis *axis) { return axis->ndim == 1 && axis->step[0] == 1; }

INLINE idx offset_at(const Axis *axis, idx position) {
    idx offset = 0;
    for (int d = axis->ndim - 1; d > 0; d--) {
        offset += position % axis->size[d] * axis->step[d];
        position /= axis->size[d];
    }
    return offset + position * axis->step[0];
}

/* Fill `offsets` with the element offsets of `count` consecutive positions along `axis`. */
static inline void list_offsets(idx *offsets, const Axis *axis, idx start, idx count) {
    const idx size = axis->size[axis->ndim - 1], step = axis->step[axis->ndim - 1];
    for (idx done = 0; done < count;) {
        idx first = offset_at(axis, start + done);
        idx run = axis->ndim == 1 ? count : min(count - done, size - (start + done) % size);
        for (idx i = 0; i < run; i++) offsets[done + i] = first + i * step;
        done += run;
    }
}

/* A function that processes the items from `start` up to `stop` of a job. */
typedef int (*Task)(const void *job, idx start, idx stop);

/* Process `count` items on the thread pool. `cost` is roughly the floats that one item reads.
 * Returns the bitwise OR of the tasks' return values. */
int parallel(Task task, const void *job, idx count, idx cost);
int thread_count(void);

/* Thread-local scratch memory, kept between calls, or NULL. Each slot has one user at a time. */
enum Slot { PACKED_OPERANDS, PARTIAL_RESULTS, SCORES, SLOTS };
void *scratch(enum Slot slot, size_t bytes);
