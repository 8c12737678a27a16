/* Indexing by dense arrays of int64, for compiled programs. The checks return 1 for a bad index. */
#include "common.h"

KERNEL check_range(const Array *indices, idx size, idx ignored, int ignores) {
    int is_bad = 0;
    for (const idx *i = indices->data, *end = i + size_of(indices); i < end; i++)
        is_bad |= ((*i < 0) | (*i >= size)) & !(ignores & (*i == ignored));
    return is_bad;
}

KERNEL expect(const Array *flag, int value) { return (*(const char *)flag->data != 0) != value; }

KERNEL count_up(const Array *out) {
    for (idx i = 0; i < out->shape[0]; i++) ((idx *)out->data)[i] = i;
    return 0;
}

/* Add one more index array to flat C-order positions: position = position * size + index. */
KERNEL locate(const Array *positions, const Array *indices, idx size, int is_first) {
    idx *out = positions->data;
    for (const idx *i = indices->data, *end = i + size_of(indices); i < end; i++, out++) {
        if (*i < -size || *i >= size) return 1;
        *out = (is_first ? 0 : *out * size) + (*i < 0 ? *i + size : *i);
    }
    return 0;
}

typedef struct {
    char *out;
    const char *table;
    const idx *rows;
    idx bytes;
} Taking;

INLINE void copy_row(char *to, const char *from, idx bytes) {
    if (bytes == 8) memcpy(to, from, 8);
    else if (bytes == 4) memcpy(to, from, 4);
    else memcpy(to, from, bytes);
}

static int take_some(const void *job, idx start, idx stop) {
    const Taking t = *(const Taking *)job;
    for (idx i = start; i < stop; i++)
        copy_row(t.out + i * t.bytes, t.table + t.rows[i] * t.bytes, t.bytes);
    return 0;
}

KERNEL take_rows(const Array *out, const Array *table, const Array *rows, idx bytes) {
    Taking t = {out->data, table->data, rows->data, bytes};
    return parallel(take_some, &t, size_of(rows), ceil_div(bytes, 4));
}

/* table[rows] = updates, in order. `adds` is 'f' to add doubles instead, 'i' for int64, or 0. */
KERNEL put_rows(const Array *table, const Array *updates, const Array *rows, int itemsize,
                int adds) {
    const idx width = table->shape[1], bytes = width * itemsize, count = size_of(rows);
    for (idx i = 0; i < count; i++) {
        void *to = (char *)table->data + ((const idx *)rows->data)[i] * bytes;
        const void *from = (const char *)updates->data + i * bytes;
        if (adds == 'f')
            for (idx j = 0; j < width; j++) ((double *)to)[j] += ((const double *)from)[j];
        else if (adds)
            for (idx j = 0; j < width; j++) ((uint64_t *)to)[j] += ((const uint64_t *)from)[j];
        else copy_row(to, from, bytes);
    }
    return 0;
}

/* A hash table with linear probing. A slot holds the position of a value's first occurrence. */
KERNEL first_occurrences(const Array *out, const Array *values, const Array *slots) {
    const idx *x = values->data, count = size_of(values), size = size_of(slots);
    idx *table = memset(slots->data, -1, size * sizeof(idx));
    for (idx i = 0; i < count; i++) {
        idx slot = (x[i] * 0x9e3779b97f4a7c15ull >> 24) % size; /* Fibonacci hashing */
        while (table[slot] >= 0 && x[table[slot]] != x[i]) slot = (slot + 1) % size;
        if (table[slot] < 0) table[slot] = i;
        ((idx *)out->data)[i] = table[slot];
    }
    return 0;
}
