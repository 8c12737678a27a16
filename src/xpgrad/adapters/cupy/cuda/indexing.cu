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

// Calls f(i, column) for `count` rows of `width`. A block has blockDim.y of them at a time.
template <class F> INLINE void each_cell(i64 count, i64 width, F f) {
    for (i64 i = i64(blockIdx.x) * blockDim.y + threadIdx.y; i < count;
         i += i64(gridDim.x) * blockDim.y) {
        const i64 step = i64(gridDim.y) * blockDim.x;
        for (i64 column = blockIdx.y * blockDim.x + threadIdx.x; column < width; column += step) {
            f(i, column);
        }
    }
}

// Copying needs no dtype, so a row is `width` pieces of as many bytes as divide it.
template <int BYTES> struct alignas(BYTES) Piece {
    unsigned char bytes[BYTES];
};

template <int BYTES>
__global__ void gather(void *out, const void *table, const i64 *rows, i64 count, i64 width) {
    each_cell(count, width, [&](i64 i, i64 column) {
        const i64 from = max(rows[i], i64(0)) * width + column;
        static_cast<Piece<BYTES> *>(out)[i * width + column] =
            static_cast<const Piece<BYTES> *>(table)[from];
    });
}

// Leave in `claims`, which starts as zeros, the number from 1 of the last update of each row.
__global__ void claim(u64 *claims, const i64 *rows, i64 count) {
    GRID_LOOP(i, count) {
        if (rows[i] >= 0) atomicMax(claims + rows[i], u64(i + 1));
    }
}

template <int BYTES>
__global__ void scatter(void *table, const void *update, const u64 *claims, const i64 *rows,
                        i64 count, i64 width) {
    each_cell(count, width, [&](i64 i, i64 column) {
        if (rows[i] < 0 || claims[rows[i]] != i + 1) return;
        const i64 to = rows[i] * width + column;
        static_cast<Piece<BYTES> *>(table)[to] =
            static_cast<const Piece<BYTES> *>(update)[i * width + column];
    });
}

// A warp's atomic additions to neighbouring elements travel together. Their order is not fixed.
template <class T>
__global__ void scatter_add(Wide<T> *table, const T *update, const i64 *rows, i64 count,
                            i64 width) {
    each_cell(count, width, [&](i64 i, i64 column) {
        if (rows[i] >= 0)
            atomicAdd(table + rows[i] * width + column, Wide<T>(update[i * width + column]));
    });
}
