/* ReLU's variants and their derivatives, on dense arrays. `p` and `q` are their parameters. */
#include "simd.h"

typedef struct {
    float *out;
    const float *x, *g;
    float p, q;
} Job;

INLINE vec between(vec x, float low, float high) {
    return pick(x <= low, splat(low), pick(x >= high, splat(high), x));
}

INLINE vec one_between(vec x, float low, float high) {
    return pick((x <= low) | (x >= high), splat(0), splat(1));
}

INLINE vec hardsigmoid(vec x) { return (between(x, -3, 3) + 3) * (1.f / 6); }

INLINE vec expm1_negative(vec x) {
    vec scale, fraction = exp_parts(x, &scale);
    return scale * fraction + (scale - 1);
}

/* tanh(softplus(x)) = n / (n + 2), where n = exp(x) (exp(x) + 2). */
INLINE vec mish_gate(vec x) {
    vec e = exp_negative(-magnitude(x)), n = pick(x < 0, e * (e + 2), 1 + 2 * e);
    return n / (n + pick(x < 0, splat(2), 2 * e * e));
}

INLINE vec d_mish(vec x) {
    vec gate = mish_gate(x);
    return gate + chain(x, (1 - gate) * (1 + gate) * sigmoid(x));
}

#define LIST(ITEM)                                                                 \
    ITEM(leaky_relu, pick(x > 0, x, x * p), pick(x > 0, splat(1), splat(p)))       \
    ITEM(hardtanh, between(x, p, q), one_between(x, p, q))                         \
    ITEM(hardsigmoid, hardsigmoid(x), one_between(x, -3, 3) * (1.f / 6))           \
    ITEM(hardswish, x *hardsigmoid(x),                                             \
         hardsigmoid(x) + chain(x, one_between(x, -3, 3) * (1.f / 6)))             \
    ITEM(elu, pick(x > 0, x, p * expm1_negative(-magnitude(x))),                   \
         pick(x > 0, splat(1), p * exp_negative(-magnitude(x))))                   \
    ITEM(softplus, pick(x > p, x, softplus(x)), pick(x > p, splat(1), sigmoid(x))) \
    ITEM(mish, x *mish_gate(x), d_mish(x))                                         \
    ITEM(huber, between(x, -p, p) * (x - 0.5f * between(x, -p, p)), between(x, -p, p))

#define TASK(name, value, derivative)                                             \
    static int name##_task(const void *job, idx start, idx stop) {                \
        const Job j = *(const Job *)job;                                          \
        __attribute__((unused)) const float p = j.p, q = j.q;                     \
        EACH_VECTOR(stop - start) {                                               \
            const vec x = AT(j.x + start);                                        \
            PUT(j.out + start, j.g ? chain(AT(j.g + start), derivative) : value); \
        }                                                                         \
        return 0;                                                                 \
    }
#define LISTED(name, value, derivative) name##_task,

LIST(TASK)

/* Apply activation number n of the list above. Given g, compute g times its derivative. */
KERNEL activation(const Array *out, const Array *x, const Array *g, int n, double p, double q) {
    static const Task tasks[] = {LIST(LISTED)};
    Job j = {out->data, x->data, optional(g), p, q};
    return parallel(tasks[n], &j, size_of(x), 2);
}
