// Embeddings and all other indexing by integer arrays: rows of a dense table, read or written.
#include "error_slot.cuh"

// Copy labels or embedding indices. A bad one is recorded in the error slot, and clamped.
__global__ void check_range(i64 *out, const i64 *in, i64 count, i64 size, i64 ignored, i64 *slot,
                            i64 message) {
    GRID_LOOP(i, count) {
        const i64 index = in[i];
        const bool is_valid = index == ignored || (index >= 0 && index < size);
        if (!is_valid) record(slot, message, index, size);
        out[i] = is_valid ? index : index < 0 ? 0 : size - 1;
    }
}

// One step of flattening an index tuple: rows = before * size + index. `before` may be null.
// A bad index is recorded and gives -1: nothing is written for it, and row 0 is read.
__global__ void locate(i64 *rows, const i64 *before, const i64 *in, i64 count, i64 size, i64 *slot,
                       i64 message) {
    GRID_LOOP(i, count) {
        const i64 index = in[i], outer = before ? before[i] : 0;
        const bool is_valid = index >= -size && index < size;
        if (!is_valid) record(slot, message, index, size);
        rows[i] = is_valid && outer >= 0 ? outer * size + (index < 0 ? index + size : index) : -1;
    }
}

// Move `count` rows of `width` cells, one row per group of blockDim.x threads. A thread first
// reads several cells from source(i), so that the loads overlap, and then calls put for each.
template <class Source, class Put>
INLINE void move_rows(i64 count, i64 width, Source source, Put put) {
    constexpr int CELLS = 4; // as in indexing.py
    const i64 span = CELLS * blockDim.x, step = i64(gridDim.x) * blockDim.y;
    for (i64 i = i64(blockIdx.x) * blockDim.y + threadIdx.y; i < count; i += step) {
        const auto *from = source(i);
        for (i64 first = blockIdx.y * span + threadIdx.x; from && first < width;
             first += gridDim.y * span) {
            decltype(fetch<1>(from)) cells[CELLS];
            UNROLL for (int k = 0; k < CELLS; k++) {
                if (first + k * blockDim.x < width) cells[k] = fetch<1>(from + first + k * blockDim.x);
            }
            UNROLL for (int k = 0; k < CELLS; k++) {
                if (first + k * blockDim.x < width) put(i, first + k * blockDim.x, cells[k][0]);
            }
        }
    }
}

// A copy needs no dtype, so it moves cells of N words, as many as the alignment allows.
template <class Word, int N>
__global__ void gather(void *out, const void *table, const i64 *rows, i64 count, i64 width) {
    using Cell = Pack<Word, N>;
    const auto source = [&](i64 i) { return (const Cell *)table + max(rows[i], i64(0)) * width; };
    move_rows(count, width, source, [&](i64 i, i64 column, Cell cell) {
        ((Cell *)out)[i * width + column] = cell;
    });
}

// Find the last update of each row, and store its 1-based number in `claims`, which starts as zeros.
__global__ void claim(u64 *claims, const i64 *rows, i64 count) {
    GRID_LOOP(i, count) {
        if (rows[i] >= 0) atomicMax(claims + rows[i], u64(i + 1));
    }
}

template <class Word, int N>
__global__ void scatter(void *table, const void *update, const u64 *claims, const i64 *__restrict__ rows, i64 count, i64 width) {
    using Cell = Pack<Word, N>;
    const auto source = [&](i64 i) {
        return rows[i] >= 0 && claims[rows[i]] == i + 1 ? (const Cell *)update + i * width : nullptr;
    };
    move_rows(count, width, source, [&](i64 i, i64 column, Cell cell) {
        ((Cell *)table)[rows[i] * width + column] = cell;
    });
}

// Atomic additions have no fixed order, so the last bits of a sum may differ between runs.
template <class T>
__global__ void scatter_add(Wide<T> *table, const T *update, const i64 *__restrict__ rows, i64 count, i64 width) {
    const auto source = [&](i64 i) { return rows[i] >= 0 ? update + i * width : nullptr; };
    move_rows(count, width, source, [&](i64 i, i64 column, T cell) {
        atomicAdd(table + rows[i] * width + column, Wide<T>(cell));
    });
}

// A hash table with linear probing, whose slots start as zeros. A slot holds count - i for the
// lowest position i that has reached it. That is final only after a launch, so launch this twice.
__global__ void first_occurrences(i64 *out, const i64 *x, u64 *slots, i64 count, i64 size) {
    GRID_LOOP(i, count) {
        u64 slot = (x[i] * 0x9e3779b97f4a7c15ull >> 24) % size, held; // Fibonacci hashing
        while ((held = atomicCAS(slots + slot, u64(0), u64(count - i))) && x[count - held] != x[i]) {
            slot = (slot + 1) % size;
        }
        out[i] = count - atomicMax(slots + slot, u64(count - i));
    }
}
