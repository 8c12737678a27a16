/* What the generated C of a native loop passes to nests.c. */
#include <stdint.h>

typedef int64_t idx;
enum { MAX_AXES = 8, MAX_PARTS = 32 };

typedef union { idx i; double d; void *p; } Value;

/* Runs the indices from `from` up to `to` of a loop nest, and stores that part's sums. */
typedef void (*Body)(const Value *given, const idx *lengths, const idx *from, const idx *to,
                     Value *sums);

/* Each access has an array that it adds to (or NULL), and a layout: an offset, and strides. */
typedef struct {
    Body body;
    const Value *given;
    idx *lengths, axes, is_fixed /* the last length is a constant of `body` */, is_affine;
    idx cost /* of an iteration, in loads */, sum_count, access_count;
    void *const *added_to;
    const idx *layouts;
} Nest;

/* target[i * step + j] += column[i] * row[j] */
typedef struct { double *target; const double *column, *row; idx rows, columns, step; } Outer;
/* Products with the shape of `first`, but for a margin. They reach its columns from low to high. */
typedef struct { Outer first; idx count, low, high, width; double *rows, *columns; } Queue;
