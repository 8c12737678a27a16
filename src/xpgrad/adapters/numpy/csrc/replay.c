/* Running a compiled program: a table of calls, which `compiler/cpu/call_table.py` lays out. */
#include "cpython.h"
#include "matmul.h"

typedef struct {
    int (*function)(const idx *words);
    const idx *words;
} Entry;

enum { READ, WRITTEN, PYTHON_FLOAT, PYTHON_INT };

/* The dtype and layout that an input or output must have, and its address in this call. */
typedef struct {
    idx kind;
    const void *dtype;
    idx ndim;
    const idx *shape, *strides;
    char *address;
    uint64_t integer;
} Binding;

typedef struct {
    idx word, slot, offset;
} Patch;

typedef struct {
    char **words;
    const Entry *entries;
    Binding *slots;
    const Patch *patches;
    idx slot_count, patch_count;
    const void *array_type, *float_type, *int_type;
} Program;

/* The fields of a Python list. */
typedef struct {
    char object_header[OBJECT_HEADER];
    intptr_t length;
    Object **items;
} List;

INLINE uint64_t integer(Object *x) { return python.PyLong_AsUnsignedLongLongMask(x); }

static int bind_slot(const Program *p, Binding *slot, Object *object) {
    const void *type = object->type;
    if (slot->kind == PYTHON_FLOAT)
        return slot->address = (char *)(object + 1), type == p->float_type;
    if (slot->kind == PYTHON_INT) {
        if (type != p->int_type) return 0;
        slot->integer = integer(object), slot->address = (char *)&slot->integer;
        return 1;
    }
    if (type != p->array_type) return 0;
    const WholeArray *array = (const WholeArray *)object;
    const int flags = ALIGNED | (slot->kind == WRITTEN ? WRITEABLE : 0);
    if (array->dtype != slot->dtype || array->head.ndim != slot->ndim) return 0;
    for (int d = 0; d < slot->ndim; d++) {
        if (array->head.shape[d] != slot->shape[d]) return 0;
        if (array->head.strides[d] != slot->strides[d] && slot->shape[d] > 1 &&
            size_of(&array->head))
            return 0;
    }
    slot->address = array->head.data;
    return (array->flags & flags) == flags;
}

/* bind_values(values, program) patches the values' addresses into the table.
 * Returns 0, or 1 + the index of a mismatched value. */
BUILTIN(bind_values) {
    Object **values = ((const List *)args[0])->items;
    const Program *p = (const Program *)integer(args[1]);
    for (idx i = 0; i < p->slot_count; i++)
        if (!bind_slot(p, p->slots + i, values[i])) return python.PyLong_FromLongLong(1 + i);
    for (const Patch *patch = p->patches; patch < p->patches + p->patch_count; patch++)
        p->words[patch->word] = p->slots[patch->slot].address + patch->offset;
    return python.PyLong_FromLongLong(0);
}

/* replay(program, start, stop) returns 0, or 1 + the number of the call that failed. */
BUILTIN(replay) {
    const Entry *entries = ((const Program *)integer(args[0]))->entries;
    idx i = integer(args[1]), stop = integer(args[2]);
    void *thread = python.PyEval_SaveThread(); /* other Python threads may run meanwhile */
    while (i < stop && !entries[i].function(entries[i].words)) i++;
    python.PyEval_RestoreThread(thread);
    return python.PyLong_FromLongLong(i < stop ? 1 + i : 0);
}

/* A loop nest. The generated `function` runs the last two axes. Threads share the axis `split`. */
typedef struct Loop {
    void (*function)(char *const *at, const idx *down, const idx *across, idx rows, idx columns);
    idx ndim, arrays, addresses, split, parts, cost;
    idx rest[]; /* lengths, strides by axis and array, steps from part to part, addresses */
} Loop;

static void run_axes(const Loop *loop, const idx *lengths, idx axis, char **at) {
    const idx *strides = loop->rest + loop->ndim + axis * loop->arrays;
    if (axis == loop->ndim - 2)
        return loop->function(at, strides, strides + loop->arrays, lengths[axis],
                              lengths[axis + 1]);
    for (idx i = 0; i < lengths[axis]; i++) {
        run_axes(loop, lengths, axis + 1, at);
        for (idx a = 0; a < loop->arrays; a++) at[a] += strides[a];
    }
    for (idx a = 0; a < loop->arrays; a++) at[a] -= lengths[axis] * strides[a];
}

static int run_parts(const void *job, idx start, idx stop) {
    const Loop *loop = job;
    const idx *strides = loop->rest + loop->ndim, *steps = strides + loop->ndim * loop->arrays;
    const idx whole = loop->rest[loop->split], unit = whole >= 256 * loop->parts ? 64 : 1;
    const idx units = ceil_div(whole, unit);
    idx lengths[loop->ndim];
    char *at[loop->arrays + loop->addresses];
    memcpy(lengths, loop->rest, sizeof lengths);
    for (idx part = start; part < stop; part++) {
        const idx first = part * units / loop->parts * unit;
        lengths[loop->split] = min((part + 1) * units / loop->parts * unit, whole) - first;
        memcpy(at, steps + loop->arrays, sizeof at);
        for (idx a = 0; a < loop->arrays; a++)
            at[a] += first * strides[loop->split * loop->arrays + a] + part * steps[a];
        run_axes(loop, lengths, 0, at);
    }
    return 0;
}

__attribute__((visibility("default"))) int run_loop(const Loop *loop) {
    return loop->parts == 1 ? run_parts(loop, 0, 1)
                            : parallel(run_parts, loop, loop->parts, loop->cost);
}

static _Thread_local const Loop *waiting_epilogue;

__attribute__((visibility("default"))) int run_with_epilogue(const idx *words) {
    const Entry *product = (const Entry *)words;
    waiting_epilogue = (const Loop *)words[2];
    const int failed = product->function(product->words);
    waiting_epilogue = NULL;
    return failed;
}

const Loop *epilogue(void) { return waiting_epilogue; }

void finish_part(const Loop *loop, Span rows, Span columns) {
    if (!loop || rows.start >= rows.stop) return;
    const idx *down = loop->rest + 2, *across = down + loop->arrays;
    char *at[loop->arrays + loop->addresses];
    memcpy(at, across + 2 * loop->arrays, sizeof at);
    for (idx a = 0; a < loop->arrays; a++)
        at[a] += rows.start * down[a] + columns.start * across[a];
    loop->function(at, down, across, rows.stop - rows.start, columns.stop - columns.start);
}

void prefetch_epilogue(Prefetches *list, const Loop *loop, const void *result, Span rows,
                       Span columns) {
    const idx *down = loop->rest + 2, *across = down + loop->arrays;
    char *const *at = (char *const *)(across + 2 * loop->arrays);
    for (idx a = 0; a < loop->arrays; a++) {
        int is_new = across[a] == 4 && down[a] && at[a] != result;
        for (idx other = 0; other < a; other++) is_new &= at[other] != at[a];
        if (is_new)
            prefetch_runs(list, (float *)(at[a] + rows.start * down[a]) + columns.start,
                          rows.stop - rows.start, down[a] / 4, columns.stop - columns.start);
    }
}

/* A reduction accumulates in a table with a row per part: of doubles, or of int64 for integers. */
enum { SUM, LARGEST, SMALLEST };

KERNEL start_reduction(const Array *table, int how) {
    const double start = how == SUM ? 0 : how == LARGEST ? -__builtin_inf() : __builtin_inf();
    const idx count = table->shape[0] * table->strides[0] / 8;
    for (double *x = table->data, *end = x + count; x < end; x++) *x = start;
    return 0;
}

KERNEL finish_reduction(const Array *out, const Array *table, int how, int kind, int itemsize) {
    const idx n = table->shape[1];
    double *all = table->data;
    for (idx part = 1; part < table->shape[0]; part++) {
        const double *x = all + part * table->strides[0] / 8;
        if (kind == 'i')
            for (idx j = 0; j < n; j++) ((uint64_t *)all)[j] += ((const uint64_t *)x)[j];
        else if (how == SUM)
            for (idx j = 0; j < n; j++) all[j] += x[j];
        else
            for (idx j = 0; j < n; j++)
                if (x[j] != x[j] || (how == LARGEST ? x[j] > all[j] : x[j] < all[j])) all[j] = x[j];
    }
    if (itemsize == 8) memcpy(out->data, all, 8 * n);
    else if (kind == 'f')
        for (idx j = 0; j < n; j++) ((float *)out->data)[j] = all[j];
    else
        for (idx j = 0; j < n; j++) ((uint8_t *)out->data)[j] = all[j] != 0;
    return 0;
}

/* The inner loop of `np.matmul`, on three stacks of matrices. */
KERNEL numpy_product(const Array *a, const Array *b, const Array *out, idx function, idx data) {
    const intptr_t *s[] = {a->strides, b->strides, out->strides};
    const intptr_t lengths[] = {a->shape[0], a->shape[1], a->shape[2], b->shape[2]};
    const intptr_t strides[] = {s[0][0], s[1][0], s[2][0], s[0][1], s[0][2],
                                s[1][1], s[1][2], s[2][1], s[2][2]};
    void *arrays[] = {a->data, b->data, out->data};
    ((void (*)(void **, const intptr_t *, const intptr_t *, void *))function)(
        arrays, lengths, strides, (void *)data);
    return 0;
}
