/* Optimizer steps over dense arrays, as `ops.updates` defines them. State is updated in place. */
#include "vectors.h"

typedef struct {
    float *out;
    const float *parameter, *gradient;
    float *velocity;
    float lr, momentum, intake, weight_decay;
    int nesterov;
} Sgd;

static int sgd_elements(const void *job, idx start, idx stop) {
    const Sgd s = *(const Sgd *)job;
    EACH_VECTOR(stop - start) {
        vec p = AT(s.parameter + start), g = AT(s.gradient + start);
        if (s.weight_decay) g += s.weight_decay * p;
        if (s.velocity) {
            vec v = s.momentum * AT(s.velocity + start) + s.intake * g;
            PUT(s.velocity + start, v);
            g = s.nesterov ? g + s.momentum * v : v;
        }
        PUT(s.out + start, p - s.lr * g);
    }
    return 0;
}

KERNEL sgd_update(const Array *out, const Array *parameter, const Array *gradient,
                  const Array *velocity, double lr, double momentum, double intake,
                  double weight_decay, int nesterov) {
    Sgd s = {out->data, parameter->data, gradient->data, optional(velocity), lr, momentum,
             intake,    weight_decay,    nesterov};
    return parallel(sgd_elements, &s, size_of(out), 2);
}

typedef struct {
    float *out;
    const float *parameter, *gradient;
    float *mean, *square, *peak;
    float step_size, correction, beta1, intake1, beta2, intake2, eps, weight_decay, shrink;
} Adam;

INLINE vec square_root(vec x) {
    float lanes[LANES];
    store(lanes, x);
#pragma GCC unroll 1
    for (int i = 0; i < LANES; i++) lanes[i] = __builtin_sqrtf(lanes[i]);
    return load(lanes);
}

static int adam_elements(const void *job, idx start, idx stop) {
    const Adam a = *(const Adam *)job;
    EACH_VECTOR(stop - start) {
        vec p = AT(a.parameter + start), g = AT(a.gradient + start);
        if (a.weight_decay) g += a.weight_decay * p;
        vec mean = a.beta1 * AT(a.mean + start) + a.intake1 * g;
        vec square = a.beta2 * AT(a.square + start) + a.intake2 * g * g;
        PUT(a.mean + start, mean), PUT(a.square + start, square);
        if (a.peak) {
            vec peak = AT(a.peak + start);
            square = pick((peak > square) | (peak != peak), peak, square);
            PUT(a.peak + start, square);
        }
        PUT(a.out + start,
            a.shrink * p - a.step_size * mean / (square_root(square) * a.correction + a.eps));
    }
    return 0;
}

KERNEL adam_update(const Array *out, const Array *parameter, const Array *gradient,
                   const Array *mean, const Array *square, const Array *peak, double step_size,
                   double root_correction, double beta1, double beta2, double eps,
                   double weight_decay, double shrink) {
    Adam a = {out->data,    parameter->data, gradient->data, mean->data,
              square->data, optional(peak),  step_size,      1 / root_correction,
              beta1,        1 - beta1,       beta2,          1 - beta2,
              eps,          weight_decay,    shrink};
    return parallel(adam_elements, &a, size_of(out), 3);
}
