/* Elementwise float32 kernels, each defined by one `MAP` line at the end of this file. */
#include "broadcast_loop.h"
#include "cpython.h"
#include "simd.h"

/* are_dense(ndarray, None, dtype, *arrays): see `native.are_dense`. */
BUILTIN(are_dense) {
    const Array *first = (const Array *)args[3];
    int fits = args[3] != args[1];
    for (Object **x = args + 3; fits && x < args + count; x++) {
        const WholeArray *array = (const WholeArray *)*x;
        if (*x == args[1]) continue;
        fits = (*x)->type == args[0] && array->dtype == args[2] &&
               array->flags & C_CONTIGUOUS && array->flags & ALIGNED &&
               array->head.ndim == first->ndim;
        for (int d = 0; fits && d < first->ndim; d++)
            fits = array->head.shape[d] == first->shape[d];
    }
    return python.PyLong_FromLongLong(fits && first->ndim <= MAX_DIMS && size_of(first));
}

/* The normal distribution function. Its tail is exp(-x^2 / 2) times a polynomial in t, which is a
 * minimax fit with a relative error of 5e-8 up to |x| = 14, where the tail underflows. */
INLINE vec normal_cdf(vec x, vec *bell) {
    const vec t = 3 / (magnitude(x) + 3);
    vec series = (t * -0.0227656557f + 0.129603299f) * t - 0.271296721f;
    series = ((series * t + 0.218976944f) * t - 0.0533872775f) * t + 0.119922964f;
    series = ((series * t + 0.11241624f) * t + 0.133575366f) * t + 0.132954866f;
    *bell = exp_negative(-0.5f * x * x);
    const vec tail = series * (t * *bell);
    return pick(x < 0, tail, 1 - tail);
}

INLINE vec gelu(vec x) {
    vec bell;
    return x * normal_cdf(x, &bell);
}

INLINE vec d_gelu(vec x) {
    vec bell, cdf = normal_cdf(x, &bell);
    return cdf + pick(bell > 0, x * (0.39894228f * bell), splat(0)); /* x may be infinite */
}

#define TANH_SCALE 1.59576912f
#define TANH_CUBIC (TANH_SCALE * 0.044715f)

INLINE vec tanh_gate(vec x) { return sigmoid(x * (TANH_SCALE + TANH_CUBIC * x * x)); }

INLINE vec d_gelu_tanh(vec x) {
    vec gate = tanh_gate(x);
    return gate + chain(gate * (1 - gate), x * (TANH_SCALE + 3 * TANH_CUBIC * x * x));
}

INLINE vec d_silu(vec x) {
    vec gate = sigmoid(x);
    return gate + chain(x, gate * (1 - gate));
}

INLINE vec logistic_loss(vec x, vec y) {
    return softplus(-magnitude(x)) + chain(pick(x < 0, y, 1 - y), magnitude(x));
}

/* Define the kernel `map_<name>(out, a, b, c)`. The caller passes `a` again for unused operands.
 * The loops that `xg.compile` generates call `block_<name>` directly. */
#define MAP(name, cost, expression)                                                       \
    __attribute__((visibility("default"))) void block_##name(                             \
        float *out, const float *const operands[OPERANDS], idx length) {                  \
        const float *as = operands[0], *bs = operands[1], *cs = operands[2];              \
        EACH_VECTOR(length) {                                                             \
            __attribute__((unused)) vec a = AT(as), b = AT(bs), c = AT(cs);               \
            PUT(out, expression);                                                         \
        }                                                                                 \
    }                                                                                     \
    KERNEL map_##name(const Array *out, const Array *a, const Array *b, const Array *c) { \
        return map(block_##name, cost, out, a, b, c);                                     \
    }

MAP(copy, 1, a)
MAP(add, 1, a + b)
MAP(subtract, 1, a - b)
MAP(multiply, 1, a *b)
MAP(divide, 1, a / b)
MAP(negative, 1, -a)
MAP(square, 1, (a * a))
MAP(cube, 1, (a * a * a))
MAP(abs, 1, magnitude(a))
MAP(sign, 1, pick(a > 0, splat(1), pick(a < 0, splat(-1), magnitude(a))))
MAP(where, 1, pick(c != 0, a, b))
MAP(chain, 1, chain(a, b))
MAP(relu, 1, pick(a <= 0, splat(0), a))
MAP(relu_backward, 1, pick(b <= 0, splat(0), a))
MAP(prelu, 1, pick(a > 0, a, a *b))
MAP(prelu_backward, 1, pick(b > 0, a, chain(a, c)))
MAP(prelu_slope_terms, 1, pick(b > 0, splat(0), chain(a, b)))
MAP(sigmoid, 2, sigmoid(a))
MAP(tanh, 2, hyperbolic_tangent(a))
MAP(tanh_backward, 1, chain(a, (1 - b) * (1 + b)))
MAP(tanh_double_backward, 1, chain(chain(a, b), -2 * c))
MAP(gelu, 3, gelu(a))
MAP(gelu_backward, 3, chain(a, d_gelu(b)))
MAP(gelu_tanh, 3, a *tanh_gate(a))
MAP(gelu_tanh_backward, 3, chain(a, d_gelu_tanh(b)))
MAP(silu, 2, a *sigmoid(a))
MAP(silu_backward, 2, chain(a, d_silu(b)))
MAP(logistic_loss, 3, logistic_loss(a, b))
MAP(logistic_loss_backward, 2, chain(c, (1 - b) * sigmoid(a) - b * sigmoid(-a)))

/* A few of these kernels in float64, for dense arrays of one shape. */
#define MAP_DENSE(name, expression)                                                       \
    static int elements_##name(const void *job, idx start, idx stop) {                    \
        double *const *at = job, *restrict out = at[0];                                   \
        for (idx i = start; i < stop; i++) {                                              \
            __attribute__((unused)) double a = at[1][i], b = at[2][i], c = at[3][i];      \
            out[i] = expression;                                                          \
        }                                                                                 \
        return 0;                                                                         \
    }                                                                                     \
    KERNEL map_##name(const Array *out, const Array *a, const Array *b, const Array *c) { \
        double *at[] = {out->data, a->data, b->data, c->data};                            \
        return parallel(elements_##name, at, size_of(out), 2);                            \
    }

/* `chain` with a bit mask, since GCC does not vectorize one select that feeds another. */
INLINE double chain64(double a, double b) {
    union { double value; int64_t bits; } product = {a * b};
    const int64_t is_number = product.value == product.value;
    product.bits &= -is_number | (-(int64_t)(a != 0) & -(int64_t)(b != 0));
    return product.value;
}

MAP_DENSE(add_float64, a + b)
MAP_DENSE(chain_float64, chain64(a, b))
MAP_DENSE(tanh_backward_float64, chain64(a, (1 - b) * (1 + b)))
MAP_DENSE(tanh_double_backward_float64, chain64(chain64(a, b), -2 * c))
