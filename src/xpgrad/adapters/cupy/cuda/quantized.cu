// Quantized weights, in the format of ops/quantized.py. A word is the 4 bytes of one output's step.
#include "common.cuh"

enum { STRIP = 16, SLICES = THREADS / STRIP, TILE_ROWS = 4 };

template <int BITS> struct CodeType {
    using type = unsigned char;
};
template <> struct CodeType<16> {
    using type = unsigned short;
};
template <int BITS> using Code = typename CodeType<BITS>::type;

INLINE float from_bfloat16(u32 bits) { return __int_as_float(bits << 16); }

// The weights in one step of one output.
template <int BITS>
INLINE Pack<float, 32 / BITS> weights_at(const Code<BITS> *codes, const unsigned short *scales,
                                         i64 output, i64 step, i64 steps, i64 groups) {
    const i64 strip = output / STRIP, lane = output % STRIP;
    const u32 word = reinterpret_cast<const u32 *>(codes)[(strip * steps + step) * STRIP + lane];
    Pack<float, 32 / BITS> out;
    if constexpr (BITS == 16) {
        out[0] = from_bfloat16(word), out[1] = from_bfloat16(word >> 16);
    } else {
        const int group = BITS == 4 ? int(step) / int(steps / groups) : 0;
        const float scale = from_bfloat16(scales[(strip * groups + group) * STRIP + lane]);
        UNROLL for (int i = 0; i < 32 / BITS; i++) {
            const int code = word >> (i % 4 * 8 + i / 4 * 4) & ((1 << BITS) - 1);
            out[i] = (code - (1 << (BITS - 1))) * scale;
        }
    }
    return out;
}

// x W^T + bias, for few rows. A block has one strip of outputs and TILE_ROWS rows. Its threads take
// consecutive words, and dequantize them in registers.
template <int BITS, class T>
__global__ void quantized_linear(T *out, const T *x, const Code<BITS> *codes,
                                 const unsigned short *scales, const T *bias, i64 rows, i64 inputs,
                                 i64 outputs, i64 steps, i64 groups) {
    const int lane = threadIdx.x % STRIP, slice = threadIdx.x / STRIP;
    const i64 output = i64(blockIdx.x) * STRIP + lane, first = i64(blockIdx.y) * TILE_ROWS;
    auto sums = splat<TILE_ROWS>(0.f);
    for (i64 step = slice; step < steps; step += SLICES) {
        const auto w = weights_at<BITS>(codes, scales, output, step, steps, groups);
        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            UNROLL for (int i = 0; i < 32 / BITS; i++) {
                const i64 k = step * (32 / BITS) + i;
                if (first + r < rows && k < inputs)
                    sums[r] += w[i] * float(x[(first + r) * inputs + k]);
            }
        }
    }
    __shared__ float parts[TILE_ROWS][SLICES][STRIP];
    UNROLL for (int r = 0; r < TILE_ROWS; r++) parts[r][slice][lane] = sums[r];
    __syncthreads();
    if (slice < TILE_ROWS && first + slice < rows && output < outputs) {  // a slice adds up a row
        float total = bias ? float(bias[output]) : 0;
        for (int s = 0; s < SLICES; s++) total += parts[slice][s][lane];
        out[(first + slice) * outputs + output] = T(total);
    }
}

// The `count` rows of W that `rows` lists, or its first `count` rows if that pointer is null.
template <int BITS, class T>
__global__ void dequantize(T *out, const Code<BITS> *codes, const unsigned short *scales,
                           const i64 *rows, i64 count, i64 inputs, i64 steps, i64 groups) {
    GRID_LOOP(item, count * steps) {
        const i64 row = item / steps, step = item % steps, k = step * (32 / BITS);
        const auto w = weights_at<BITS>(codes, scales, rows ? rows[row] : row, step, steps, groups);
        UNROLL for (int i = 0; i < 32 / BITS; i++) {
            if (k + i < inputs) out[row * inputs + k + i] = T(w[i]);
        }
    }
}
