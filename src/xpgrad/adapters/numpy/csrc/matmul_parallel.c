/* Batched matrix products, split into tasks for the thread pool. matmul.c runs each task. */
#include <stdatomic.h>

#include "matmul.h"

#define TASK_ROWS 768
#define KEPT_ROWS 96 /* rows per task, where tasks can reuse a packed b */
#define TASKS_PER_THREAD 4
#define PACKING 16 /* packing an element takes as long as multiplying it this many times */
#define LONGEST_DOT (1 << 16) /* longer sums are split, for accuracy and for the threads */

/* Products c = a b, split into tasks by batch, depth (the summed axis), row and column. */
typedef struct {
    Matrix a, b, c;
    Axis a_stack, b_stack, c_stack;
    const float *bias;
    const struct Loop *epilogue;
    float *row_sums; /* of a, or NULL: one vector for each part of the depth */
    float *partials; /* a dense result for each part of the depth, if there are several */
    idx depth_parts, row_parts, column_parts;
    idx first_label; /* names b's first packed block; 0 if the blocks are too large to keep */
} Product;

/* Part number `which` of `parts` equal parts, with boundaries at multiples of `unit`. */
INLINE Span part_of(idx length, idx unit, idx parts, idx which) {
    idx units = ceil_div(length, unit);
    return (Span){which * units / parts * unit, min((which + 1) * units / parts * unit, length)};
}

/* Tasks are numbered by member of the stack, then part of the depth, columns and rows. */
static Part part_for(const Product *p, idx task) {
    const idx block = task / p->row_parts, layer = block / p->column_parts;
    return (Part){part_of(p->c.rows.length, 24, p->row_parts, task % p->row_parts),
                  part_of(p->c.columns.length, PANEL, p->column_parts, block % p->column_parts),
                  part_of(p->a.columns.length, LANES, p->depth_parts, layer % p->depth_parts)};
}

static int multiply_parts(const void *job, idx start, idx stop) {
    const Product *p = job;
    const idx rows = p->c.rows.length, columns = p->c.columns.length;
    const idx layer_tasks = p->row_parts * p->column_parts;
    for (idx task = start; task < stop; task++) {
        const idx layer = task / layer_tasks, member = layer / p->depth_parts;
        Operands m = {p->c, p->a, p->b, .epilogue = p->partials ? NULL : p->epilogue};
        m.a.data += offset_at(&p->a_stack, member);
        m.b.data += offset_at(&p->b_stack, member);
        m.c.data += offset_at(&p->c_stack, member);
        if (p->partials)
            m.c.data = p->partials + layer * rows * columns, m.c.rows = line(rows, columns);
        if (p->bias && layer % p->depth_parts == 0) m.bias = p->bias + member * columns;
        if (p->row_sums) m.row_sums = p->row_sums + layer * rows;
        const Part following = (task + 1) % layer_tasks ? part_for(p, task + 1) : (Part){0};
        const idx label = p->first_label ? p->first_label + task / p->row_parts : 0;
        /* Only matrices whose rows are evenly spaced can be listed for prefetching. */
        if (multiply(&m, part_for(p, task), m.c.rows.ndim == 1 ? &following : NULL, label))
            return 1;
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

/* Make up to `wanted` tasks, by the split that should finish first. Smaller tasks balance the load
 * better, but each packs its own operands. */
static void split_further(Product *p, idx layers, idx wanted) {
    const idx rows = p->c.rows.length, columns = p->c.columns.length;
    const idx fewest_rows = p->row_parts, fewest_columns = p->column_parts;
    const idx row_units = ceil_div(rows, 24), column_units = ceil_div(columns, PANEL);
    const idx most = wanted > 1 ? wanted / layers + fewest_rows * fewest_columns : 0;
    double least = INF;
    for (idx down = fewest_rows; down <= min(row_units, most); down++)
        for (idx across = fewest_columns; across <= min(column_units, most / down); across++) {
            const idx height = ceil_div(row_units, down) * 24;
            const idx width = ceil_div(column_units, across) * PANEL;
            const idx packed = width + height / (packs_left(&p->a) ? 1 : 4);
            /* If a core is slowed down, the others wait for part of its last task. */
            const double rounds = ceil_div(layers * down * across, thread_count()) + 0.1;
            const double time = rounds * (height * width + PACKING * packed);
            if (time < least) least = time, p->row_parts = down, p->column_parts = across;
        }
}

static int split_and_run(Product p, float *row_sums) {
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
    p.row_sums = row_sums;
    if (p.depth_parts > 1) {
        p.partials = scratch(PARTIAL_RESULTS, sizeof(float) * p.depth_parts * (size + rows));
        if (!p.partials) return 1;
        if (row_sums) p.row_sums = p.partials + p.depth_parts * size;
    }

    const idx work = size * max(depth, 1) / 32, layers = members * p.depth_parts;
    const idx wanted =
        thread_count() > 1 ? min(TASKS_PER_THREAD * thread_count(), work / 16384) : 1;
    /* A thread gets neighbouring tasks. If those can reuse one packed block of b, tasks can be
     * short at no cost, which balances the load. */
    const idx part_depth = ceil_div(ceil_div(depth, LANES), p.depth_parts) * LANES;
    const idx widest = ceil_div(min(columns, COLUMN_BLOCK), LANES) * LANES;
    const int keeps = rows > KEPT_ROWS && part_depth * widest <= MAX_KEPT && !packs_left(&p.a);
    p.row_parts = ceil_div(rows, keeps ? KEPT_ROWS : TASK_ROWS);
    p.column_parts = keeps ? ceil_div(columns, widest) : 1;
    if (!keeps || layers * p.row_parts * p.column_parts < wanted) split_further(&p, layers, wanted);
    static _Atomic idx unused_label = 1;
    if (keeps) p.first_label = atomic_fetch_add(&unused_label, layers * p.column_parts);
    const idx tasks = layers * p.row_parts * p.column_parts;
    if (parallel(multiply_parts, &p, tasks, work / tasks)) return 1;
    for (idx part = 0; row_sums && p.partials && part < p.depth_parts; part++)
        EACH_VECTOR(rows)
            PUT(row_sums, AT(p.row_sums + part * rows) + (part ? AT(row_sums) : splat(0)));
    return p.partials ? parallel(add_partials, &p, members * rows, p.depth_parts * columns) : 0;
}

int multiply_on_pool(Matrix c, Matrix a, Matrix b, const float *bias) {
    return split_and_run((Product){a, b, c, line(1, 0), line(1, 0), line(1, 0), bias}, NULL);
}

/* c[stack, rows, :] = sum over depth of a[stack, rows, depth] b[stack, depth, :] + bias[stack, :].
 * The first `stack_dims` axes of all three are the stack. */
KERNEL contract(const Array *c, const Array *a, const Array *b, const Array *bias, int stack_dims) {
    if (c->ndim == 2 && b->ndim == 2 && !stack_dims && c->shape[0] > FEW_ROWS &&
        max(max(c->shape[0], c->shape[1]), b->shape[0]) <= SMALL_SIDE)
        return multiply_small(c, a, b, optional(bias));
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
    return split_and_run(p, NULL);
}

/* A linear layer's gradients, g^T x and the sum of g's rows, in one pass over g. The matrix g is
 * dense, with at least FAR_APART columns. */
KERNEL affine_gradients(const Array *d_weight, const Array *d_bias, const Array *g,
                        const Array *x) {
    const Matrix a = {g->data, axis_of(g, 1, 1), line(g->shape[0], g->shape[1])};
    const Matrix b = {x->data, axis_of(x, 0, 1), axis_of(x, 1, 1)};
    const Matrix c = {d_weight->data, axis_of(d_weight, 0, 1), axis_of(d_weight, 1, 1)};
    const Product p = {a, b, c, line(1, 0), line(1, 0), line(1, 0), .epilogue = epilogue()};
    return split_and_run(p, d_bias->data);
}
