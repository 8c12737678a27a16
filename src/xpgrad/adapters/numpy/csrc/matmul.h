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
#define DEPTH_BLOCK 384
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

/* On this thread, c[rows, columns] = a[rows, depth] b[depth, columns] + bias[columns], or add that
 * to c. The columns of c lie side by side. `bias` may be NULL.
 *
 * A nonzero `label` identifies b[depth, columns], which must fit in MAX_KEPT floats. If this
 * thread's previous call had the same label, the packed copy of b is reused. */
int multiply(const Matrix *c, const Matrix *a, const Matrix *b, const float *bias, int accumulate,
             Span rows, Span columns, Span depth, idx label);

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
} Tile;

void multiply_panel(const Tile *tile);

/* An epilogue is a compiled program's fused loop, which a kernel runs on each finished part of its
 * result. `epilogue` returns the calling thread's, or NULL in eager code. */
const struct Loop *epilogue(void);
void finish_part(const struct Loop *epilogue, Span rows, Span columns);
