// Embeddings and all other indexing by integer arrays: rows of a dense table, read or written.
#include "error_slot.cuh"

// Labels or embedding indices, with each bad one recorded and clamped.
__global__ void check_range(i64 *out, const i64 *in, i64 count, i64 size, i64 ignored, i64 *slot,
                            i64 message) {
    GRID_LOOP(i, count) {
        const i64 index = in[i];
        const bool is_valid = index == ignored || (index >= 0 && index < size);
        if (!is_valid) record(slot, message, index, size);
        out[i] = is_valid ? index : index < 0 ? 0 : size - 1;
    }
}

// Take one more axis into the numbers of the rows, which `before` has so far unless it is null.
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

// Move `count` rows of `width` cells, a row for each team of blockDim.x threads. A thread first
// reads several cells from source(i), so that those loads travel together, then calls put for each.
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

// Copying needs no dtype, so there a cell is as many bytes as divide the row: N words.
template <class Word, int N>
__global__ void gather(void *out, const void *table, const i64 *rows, i64 count, i64 width) {
    using Cell = Pack<Word, N>;
    const auto source = [&](i64 i) { return (const Cell *)table + max(rows[i], i64(0)) * width; };
    move_rows(count, width, source, [&](i64 i, i64 column, Cell cell) {
        ((Cell *)out)[i * width + column] = cell;
    });
}

// Leave in `claims`, which starts as zeros, the number from 1 of the last update of each row.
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

// A warp's atomic additions to neighbouring elements travel together. Their order is not fixed.
template <class T>
__global__ void scatter_add(Wide<T> *table, const T *update, const i64 *__restrict__ rows, i64 count, i64 width) {
    const auto source = [&](i64 i) { return rows[i] >= 0 ? update + i * width : nullptr; };
    move_rows(count, width, source, [&](i64 i, i64 column, T cell) {
        atomicAdd(table + rows[i] * width + column, Wide<T>(cell));
    });
}
