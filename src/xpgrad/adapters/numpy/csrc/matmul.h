/* The matrix product's interface. A matrix's rows and columns may each span several axes. */
#pragma once
#include "simd.h"

/* A tile has up to WIDEST vectors in each row, and as many rows as the registers allow. */
#if defined(__AVX512F__) || defined(__aarch64__)
#define WIDEST 4
#define TILE_ROWS(vectors) ((vectors) == 4 ? 6 : 8)
#else
#define WIDEST 2
#define TILE_ROWS(vectors) ((vectors) == 2 ? 6 : 8)
#endif
#define PANEL (WIDEST * LANES)
#define TALLEST 8

#define FEW_ROWS 3 /* up to here, dot products beat tiles */
#define DEPTH_BLOCK 256
#define COLUMN_BLOCK 256
#define ROW_BLOCK 48
#define MAX_KEPT (512 * COLUMN_BLOCK) /* the largest packed b that is kept for reuse */
#define FAR_APART 256 /* from this stride on, a row's elements collide in the cache */

typedef struct {
    float *data;
    Axis rows, columns;
} Matrix;

typedef struct {
    idx start, stop;
} Span;

INLINE Matrix transposed(Matrix m) { return (Matrix){m.data, m.columns, m.rows}; }

INLINE idx length_of(Span span) { return span.stop - span.start; }

/* Whether a left operand is transposed with a long stride, and so is copied block by block. */
INLINE int packs_left(const Matrix *a) {
    return is_dense(&a->rows) && a->columns.step[a->columns.ndim - 1] >= FAR_APART;
}

/* A box of a product's three loops. The depth is the axis that is summed over. */
typedef struct {
    Span rows, columns, depth;
} Part;

/* Addresses that the tiles prefetch as they multiply, each the start of two cache lines. Main
 * memory is then read during the arithmetic, and not in pauses between blocks. */
#define MAX_PREFETCHES 4096
typedef struct {
    idx count;
    idx position, pace; /* the next address, and the step to the one after, in units of 2^-16 */
    uintptr_t addresses[MAX_PREFETCHES + 4]; /* they are written four at a time */
} Prefetches;

/* List `count` runs of `length` floats, which start `step` floats apart. */
void prefetch_runs(Prefetches *list, const float *first, idx count, idx step, idx length);

/* Spread the listed addresses evenly over this many multiplications. */
void start_prefetches(Prefetches *list, idx multiplications);

/* c = a b + bias, or with `accumulate`, c += a b. The columns of c lie side by side. */
typedef struct {
    Matrix c, a, b;
    int accumulate;
    /* The rest may be NULL. */
    const float *bias;
    const struct Loop *epilogue;
    float *row_sums;        /* gets the sum of each row of a, if `packs_left` */
    Prefetches *prefetches; /* the caller's own list */
} Operands;

/* Compute a part on this thread. `following` is the part that will probably come next, and is
 * empty if that is unknown. If it is NULL, only the caller's own list is prefetched.
 *
 * A nonzero `label` identifies b[depth, columns], which must fit in MAX_KEPT floats. If this
 * thread's previous call had the same label, the packed copy of b is reused. */
int multiply(const Operands *m, Part part, const Part *following, idx label);

/* c = a b + bias for matrices with no side above SMALL_SIDE. They need no blocks and no threads. */
#define SMALL_SIDE 128
int multiply_small(const Array *c, const Array *a, const Array *b, const float *bias);

/* Lane i is the dot product of x and row i of a matrix, for `count` rows that are `step` apart. */
vec dot_rows(const float *x, const float *matrix, idx step, idx count, idx length);

/* On the pool, c = a b + bias. */
int multiply_on_pool(Matrix c, Matrix a, Matrix b, const float *bias);

/* At most PANEL columns of a product. The panel has `depth` rows of whole vectors. */
typedef struct {
    const float *left;
    const idx *left_rows, *left_depth;
    const float *panel, *bias;
    float *out;
    const idx *out_rows;
    idx rows, columns, depth;
    int accumulate;
    Prefetches *prefetches; /* may be NULL */
} Tile;

void multiply_panel(const Tile *tile);

/* An epilogue is a compiled program's fused loop, which a kernel runs on each finished part of its
 * result. `epilogue` returns the calling thread's, or NULL in eager code. */
const struct Loop *epilogue(void);
void finish_part(const struct Loop *epilogue, Span rows, Span columns);
/* List that part of the epilogue's arrays, other than the kernel's `result`. */
void prefetch_epilogue(Prefetches *list, const struct Loop *epilogue, const void *result, Span rows,
                       Span columns);
