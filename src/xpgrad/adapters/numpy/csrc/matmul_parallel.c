/* Batched matrix products, split into tasks for the thread pool. matmul.c runs each task. */
#include <stdatomic.h>

#include "matmul.h"

#define TASK_ROWS 768
#define KEPT_ROWS 96 /* rows per task, where tasks can reuse a packed b */
#define TASKS_PER_THREAD 4
#define LONGEST_DOT (1 << 16) /* longer sums are split, for accuracy and for the threads */

/* Products c = a b, split into tasks by batch, depth (the summed axis), row and column. */
typedef struct {
    Matrix a, b, c;
    Axis a_stack, b_stack, c_stack;
    const float *bias;
    const struct Loop *epilogue;
    float *partials; /* a dense result for each part of the depth, if there are several */
    idx depth_parts, row_parts, column_parts;
    idx first_label; /* names b's first packed block; 0 if the blocks are too large to keep */
} Product;

/* Part number `which` of `parts` equal parts, with boundaries at multiples of `unit`. */
INLINE Span part_of(idx length, idx unit, idx parts, idx which) {
    idx units = ceil_div(length, unit);
    return (Span){which * units / parts * unit, min((which + 1) * units / parts * unit, length)};
}

static int multiply_parts(const void *job, idx start, idx stop) {
    const Product *p = job;
    const idx rows = p->c.rows.length, columns = p->c.columns.length;
    for (idx task = start; task < stop; task++) {
        idx row_part = task % p->row_parts, block = task / p->row_parts;
        idx column_part = block % p->column_parts, layer = block / p->column_parts;
        idx depth_part = layer % p->depth_parts, member = layer / p->depth_parts;
        Matrix a = p->a, b = p->b, c = p->c;
        a.data += offset_at(&p->a_stack, member);
        b.data += offset_at(&p->b_stack, member);
        c.data += offset_at(&p->c_stack, member);
        if (p->partials)
            c.data = p->partials + layer * rows * columns, c.rows = line(rows, columns);
        const float *bias = p->bias && !depth_part ? p->bias + member * columns : NULL;
        if (multiply(&c, &a, &b, bias, 0, part_of(rows, 24, p->row_parts, row_part),
                     part_of(columns, PANEL, p->column_parts, column_part),
                     part_of(a.columns.length, LANES, p->depth_parts, depth_part),
                     p->first_label ? p->first_label + block : 0))
            return 1;
        if (p->epilogue && !p->partials)
            finish_part(p->epilogue, part_of(rows, 24, p->row_parts, row_part),
                        part_of(columns, PANEL, p->column_parts, column_part));
    }
    return 0;
}

static int add_partials(const void *job, idx start, idx stop) {
    const Product *p = job;
    const idx rows = p->c.rows.length, columns = p->c.columns.length;
    for (idx task = start; task < stop; task++) {
        idx member = task / rows, row = task % rows;
        float *out = p->c.data + offset_at(&p->c_stack, member) + offset_at(&p->c.rows, row);
        const float *first = p->partials + (member * p->depth_parts * rows + row) * columns;
        EACH_VECTOR(columns) {
            vec sum = AT(first);
            for (idx part = 1; part < p->depth_parts; part++)
                sum += AT(first + part * rows * columns);
            PUT(out, sum);
        }
    }
    finish_part(p->epilogue, (Span){start, stop}, (Span){0, columns});
    return 0;
}

/* With so few rows, packing b would cost more than the product. If b's columns are dense, as a
 * linear layer's are, each result is a dot product, and b streams from memory once. */
static int dot_columns(const void *job, idx start, idx stop) {
    const Product *p = job;
    const idx rows = p->c.rows.length, columns = p->c.columns.length, depth = p->a.columns.length;
    const Span own = {start * LANES, min(stop * LANES, columns)};
    for (idx column = own.start; column < own.stop; column += LANES)
        for (idx row = 0; row < rows; row++) {
            const idx count = min(LANES, columns - column), step = p->b.columns.step[0];
            const vec sums = dot_rows(p->a.data + offset_at(&p->a.rows, row),
                                      p->b.data + column * step, step, count, depth);
            store_some(p->c.data + offset_at(&p->c.rows, row) + column, count,
                       p->bias ? sums + load_some(p->bias + column, count, 0) : sums);
        }
    finish_part(p->epilogue, (Span){0, rows}, own);
    return 0;
}

static int split_and_run(Product p) {
    p.depth_parts = 1;
    const idx members = p.c_stack.length, rows = p.c.rows.length, columns = p.c.columns.length;
    const idx depth = p.a.columns.length, size = members * rows * columns;
    if (!size) return 0;
    if (members == 1 && rows <= FEW_ROWS && depth <= LONGEST_DOT && is_dense(&p.a.columns) &&
        is_dense(&p.b.rows) && p.b.columns.ndim == 1)
        return parallel(dot_columns, &p, ceil_div(columns, LANES), 2 * LANES * depth);

    /* Splitting the depth changes the rounding, so it must not depend on the thread count. */
    while (p.depth_parts * members < 16 && p.depth_parts * size <= 1 << 20 &&
           depth / (2 * p.depth_parts) >= max(512, max(rows, columns)))
        p.depth_parts *= 2;
    if (p.depth_parts > 1 &&
        !(p.partials = scratch(PARTIAL_RESULTS, sizeof(float) * p.depth_parts * size)))
        return 1;

    const idx work = size * max(depth, 1) / 32, layers = members * p.depth_parts;
    const idx wanted =
        thread_count() > 1 ? min(TASKS_PER_THREAD * thread_count(), work / 16384) : 1;
    p.row_parts = ceil_div(rows, TASK_ROWS), p.column_parts = ceil_div(columns, COLUMN_BLOCK);
    /* A thread tends to get neighbouring tasks. If those can reuse one packed block of b, tasks can
     * be short at no cost, which balances the load. */
    const idx part_depth = ceil_div(ceil_div(depth, LANES), p.depth_parts) * LANES;
    const idx kept_width = part_depth * COLUMN_BLOCK <= MAX_KEPT ? COLUMN_BLOCK : COLUMN_BLOCK / 2;
    const int is_split_anyway = wanted > 1 && layers * p.row_parts * p.column_parts < 2 * wanted;
    const idx widest =
        ceil_div(min(columns, is_split_anyway ? kept_width : COLUMN_BLOCK), LANES) * LANES;
    const int keeps = rows > KEPT_ROWS && part_depth * widest <= MAX_KEPT;
    if (keeps) p.row_parts = ceil_div(rows, KEPT_ROWS), p.column_parts = ceil_div(columns, widest);
    while (layers * p.row_parts * p.column_parts < wanted) {
        idx height = rows / p.row_parts, width = columns / p.column_parts;
        if (width >= 2 * PANEL && 2 * width >= height) p.column_parts *= 2;
        else if (height >= 48) p.row_parts *= 2;
        else break;
    }
    static _Atomic idx unused_label = 1;
    if (keeps) p.first_label = atomic_fetch_add(&unused_label, layers * p.column_parts);
    const idx tasks = layers * p.row_parts * p.column_parts;
    if (parallel(multiply_parts, &p, tasks, work / tasks)) return 1;
    return p.partials ? parallel(add_partials, &p, members * rows, p.depth_parts * columns) : 0;
}

int multiply_on_pool(Matrix c, Matrix a, Matrix b, const float *bias) {
    return split_and_run((Product){a, b, c, line(1, 0), line(1, 0), line(1, 0), bias});
}

/* c[stack, rows, :] = sum over depth of a[stack, rows, depth] b[stack, depth, :] + bias[stack, :].
 * The first `stack_dims` axes of all three are the stack. */
KERNEL contract(const Array *c, const Array *a, const Array *b, const Array *bias, int stack_dims) {
    const int row_dims = c->ndim - stack_dims - 1, depth_dims = b->ndim - stack_dims - 1;
    Product p = {
        {a->data, axis_of(a, stack_dims, row_dims), axis_of(a, stack_dims + row_dims, depth_dims)},
        {b->data, axis_of(b, stack_dims, depth_dims), axis_of(b, b->ndim - 1, 1)},
        {c->data, axis_of(c, stack_dims, row_dims), axis_of(c, c->ndim - 1, 1)},
        axis_of(a, 0, stack_dims),
        axis_of(b, 0, stack_dims),
        axis_of(c, 0, stack_dims),
        optional(bias),
        epilogue(),
    };
    return split_and_run(p);
}
