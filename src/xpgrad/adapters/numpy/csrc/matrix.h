/* Matrices whose rows and columns may each span several strided axes. */
#pragma once
#include "common.h"

typedef struct {
    float *data;
    Axis rows, columns;
} Matrix;

typedef struct {
    idx start, stop;
} Span;

INLINE Matrix transposed(Matrix m) { return (Matrix){m.data, m.columns, m.rows}; }

/* On this thread, c[rows, columns] = a[rows, depth] b[depth, columns] + bias[columns], or add that
 * to c. The columns of c lie side by side. `bias` may be NULL. */
int multiply(const Matrix *c, const Matrix *a, const Matrix *b, const float *bias, int accumulate,
             Span rows, Span columns, Span depth);
