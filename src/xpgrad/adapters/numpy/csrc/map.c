/* Elementwise functions of one or two broadcast operands, with any strides. */
#include "vectors.h"

#define BLOCK 1024

/* The chain rule's product: zero if either factor is. */
INLINE vec chain(vec a, vec b) {
    vec product = a * b;
    return pick((product != product) & ((a == 0) | (b == 0)), splat(0), product);
}

INLINE vec sigmoid(vec x) {
    vec small = exp_negative(-magnitude(x));
    return pick(x < 0, small, splat(1)) / (1 + small);
}

INLINE vec hyperbolic_tangent(vec x) {
    vec scale, fraction = exp_parts(-2 * magnitude(x), &scale);
    vec expm1 = scale * fraction + (scale - 1);
    return (vec)((ivec)magnitude(expm1 / (expm1 + 2)) | ((ivec)x & INT32_MIN));
}

/* The normal distribution function, from the series of `ops.activations` in powers of t. */
INLINE vec normal_cdf(vec x, vec *bell) {
    vec z = magnitude(x) * 0.70710678f;
    z = pick(z > 30, splat(30), z);
    vec both = 1 / ((z + 3) * (2 * z + 1)), t = (z - 3) * (2 * z + 1) * both;
    vec series = (t * -9.2545167e-5f - 5.1385051e-4f) * t + 1.8750791e-3f;
    series = ((series * t + 2.2865137e-3f) * t - 2.3763576e-2f) * t + 6.8409582e-2f;
    series = ((series * t - 0.11927528f) * t + 0.12962750f) * t - 4.7562157e-2f;
    series = (series * t - 0.13562024f) * t + 1.2530081f;
    *bell = exp_negative(-0.5f * x * x);
    vec tail = 0.5f * series * (z + 3) * both * *bell;
    return pick(x < 0, tail, 1 - tail);
}

INLINE vec gelu(vec x) {
    vec bell;
    return x * normal_cdf(x, &bell);
}

INLINE vec gelu_slope(vec x) {
    vec bell, cdf = normal_cdf(x, &bell);
    return cdf + chain(x, 0.39894228f * bell);
}

#define TANH_SCALE 1.59576912f
#define TANH_CUBIC (TANH_SCALE * 0.044715f)

INLINE vec tanh_gate(vec x) { return sigmoid(x * (TANH_SCALE + TANH_CUBIC * x * x)); }

INLINE vec gelu_tanh_slope(vec x) {
    vec gate = tanh_gate(x);
    return gate + chain(gate * (1 - gate), x * (TANH_SCALE + 3 * TANH_CUBIC * x * x));
}

typedef void (*Function)(float *out, const float *a, const float *b, idx length);

/* The three arrays over one index space: all axes but the last, and the last. */
typedef struct {
    Function function;
    float *data[3];
    Axis outer[3];
    idx inner, step[3], blocks_per_row;
} Map;

static const float *as_block(float *buffer, const float *from, idx step, idx length) {
    if (step == 1) return from;
    if (step == 0) EACH_VECTOR(length) store(buffer + at, splat(*from));
    else for (idx i = 0; i < length; i++) buffer[i] = from[i * step];
    return buffer;
}

static int map_blocks(const void *job, idx start, idx stop) {
    const Map *m = job;
    _Alignas(64) float buffers[3][BLOCK];
    const int last = m->outer[0].ndim - 1;
    idx row = start / m->blocks_per_row, first = start % m->blocks_per_row * BLOCK;
    float *rows[3];
    for (idx block = start, run = 0; block < stop; row++, first = 0, run--) {
        for (int i = 0; i < 3; i++) /* division is needed only where an outer axis wraps */
            rows[i] = run ? rows[i] + m->outer[i].step[last] : m->data[i] + offset_at(&m->outer[i], row);
        if (!run) run = m->outer[0].size[last] - row % m->outer[0].size[last];
        for (; first < m->inner && block < stop; first += BLOCK, block++) {
            const idx length = min(BLOCK, m->inner - first);
            const float *a = as_block(buffers[1], rows[1] + first * m->step[1], m->step[1], length);
            const float *b = m->data[2] == m->data[1] && rows[2] == rows[1] && m->step[2] == m->step[1]
                                 ? a
                                 : as_block(buffers[2], rows[2] + first * m->step[2], m->step[2], length);
            float *out = rows[0] + first * m->step[0];
            m->function(m->step[0] == 1 ? out : buffers[0], a, b, length);
            if (m->step[0] != 1)
                for (idx i = 0; i < length; i++) out[i * m->step[0]] = buffers[0][i];
        }
    }
    return 0;
}

/* The step of an operand along an axis of the result. Broadcasting makes it 0. */
INLINE idx step_along(const Array *array, const Array *out, int axis) {
    axis -= out->ndim - array->ndim;
    return axis < 0 || array->shape[axis] == 1 ? 0 : array->strides[axis] / (idx)sizeof(float);
}

static int map(Function function, int cost, const Array *out, const Array *a, const Array *b) {
    if (!size_of(out)) return 0;
    /* Walk the axes in the result's memory order, and merge those that all three arrays allow. */
    int order[MAX_DIMS], count = 0;
    for (int axis = 0; axis < out->ndim; axis++) {
        if (out->shape[axis] == 1) continue;
        int place = count++;
        for (; place && __builtin_labs(out->strides[order[place - 1]]) < __builtin_labs(out->strides[axis]); place--)
            order[place] = order[place - 1];
        order[place] = axis;
    }
    const Array *arrays[3] = {out, a, b};
    Map m = {function, {out->data, a->data, b->data}, .inner = 1, .step = {1, 1, 1}};
    for (int d = 0; d < count; d++) {
        const idx size = out->shape[order[d]];
        int merges = 1;
        for (int i = 0; i < 3; i++) merges &= m.step[i] == size * step_along(arrays[i], out, order[d]);
        for (int i = 0; i < 3; i++) {
            Axis *outer = &m.outer[i];
            if (d && !merges) outer->size[outer->ndim] = m.inner, outer->step[outer->ndim++] = m.step[i];
            m.step[i] = step_along(arrays[i], out, order[d]);
        }
        m.inner = merges ? m.inner * size : size;
    }
    for (int i = 0; i < 3; i++)
        if (!m.outer[i].ndim) m.outer[i] = line(1, 0);
    m.blocks_per_row = ceil_div(m.inner, BLOCK);
    return parallel(map_blocks, &m, size_of(out) / m.inner * m.blocks_per_row, cost * min(m.inner, BLOCK));
}

/* Define the kernel `map_<name>(out, a, b)`. A function of one operand gets it twice. */
#define MAP(name, cost, expression)                                                     \
    static void name##_block(float *out, const float *as, const float *bs, idx length) { \
        EACH_VECTOR(length) {                                                           \
            __attribute__((unused)) vec a = AT(as), b = AT(bs);                         \
            PUT(out, expression);                                                       \
        }                                                                               \
    }                                                                                   \
    KERNEL map_##name(const Array *out, const Array *a, const Array *b) {               \
        return map(name##_block, cost, out, a, b);                                      \
    }

MAP(copy, 1, a)
MAP(add, 1, a + b)
MAP(subtract, 1, a - b)
MAP(multiply, 1, a * b)
MAP(divide, 1, a / b)
MAP(chain, 1, chain(a, b))
MAP(relu, 1, pick(a <= 0, splat(0), a))
MAP(relu_backward, 1, pick(b <= 0, splat(0), a))
MAP(sigmoid, 2, sigmoid(a))
MAP(tanh, 2, hyperbolic_tangent(a))
MAP(tanh_backward, 1, chain(a, (1 - b) * (1 + b)))
MAP(gelu, 3, gelu(a))
MAP(gelu_backward, 3, chain(a, gelu_slope(b)))
MAP(gelu_tanh, 3, a * tanh_gate(a))
MAP(gelu_tanh_backward, 3, chain(a, gelu_tanh_slope(b)))
