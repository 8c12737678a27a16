/* The steps of `ops.optimizer_steps`, on dense arrays. State is updated in place. */
#include "simd.h"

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

static int adamax_elements(const void *job, idx start, idx stop) {
    const Adam a = *(const Adam *)job;
    EACH_VECTOR(stop - start) {
        vec p = AT(a.parameter + start), g = AT(a.gradient + start);
        if (a.weight_decay) g += a.weight_decay * p;
        vec mean = a.beta1 * AT(a.mean + start) + a.intake1 * g;
        vec peak = a.beta2 * AT(a.peak + start), size = magnitude(g) + a.eps;
        peak = pick((peak > size) | (peak != peak), peak, size);
        PUT(a.mean + start, mean), PUT(a.peak + start, peak);
        PUT(a.out + start, p - a.step_size * mean / peak);
    }
    return 0;
}

KERNEL adamax_update(const Array *out, const Array *parameter, const Array *gradient,
                     const Array *mean, const Array *peak, double step_size, double beta1,
                     double beta2, double eps, double weight_decay) {
    Adam a = {out->data, parameter->data, gradient->data, mean->data, .peak = peak->data};
    a.step_size = step_size, a.beta1 = beta1, a.intake1 = 1 - beta1, a.beta2 = beta2;
    a.eps = eps, a.weight_decay = weight_decay;
    return parallel(adamax_elements, &a, size_of(out), 3);
}

/* The optimizers that divide by a root of squared gradients. Each uses some of these fields. */
typedef struct {
    float *out;
    const float *parameter, *gradient;
    float lr, eps, weight_decay, keep, intake, momentum;
    float *square, *mean, *velocity, *moved;
} Adaptive;

static int rmsprop_elements(const void *job, idx start, idx stop) {
    const Adaptive a = *(const Adaptive *)job;
    EACH_VECTOR(stop - start) {
        vec p = AT(a.parameter + start), g = AT(a.gradient + start);
        if (a.weight_decay) g += a.weight_decay * p;
        vec variance = a.keep * AT(a.square + start) + a.intake * g * g;
        PUT(a.square + start, variance);
        if (a.mean) {
            vec mean = a.keep * AT(a.mean + start) + a.intake * g;
            PUT(a.mean + start, mean);
            variance -= mean * mean;
            variance = pick(variance < 0, splat(0), variance);
        }
        vec step = g / (square_root(variance) + a.eps);
        if (a.velocity) {
            step += a.momentum * AT(a.velocity + start);
            PUT(a.velocity + start, step);
        }
        PUT(a.out + start, p - a.lr * step);
    }
    return 0;
}

KERNEL rmsprop_update(const Array *out, const Array *parameter, const Array *gradient,
                      const Array *square, const Array *mean, const Array *velocity, double lr,
                      double alpha, double eps, double weight_decay, double momentum) {
    Adaptive a = {out->data, parameter->data, gradient->data, lr,
                  eps,       weight_decay,    alpha,          1 - alpha};
    a.momentum = momentum;
    a.square = square->data, a.mean = optional(mean), a.velocity = optional(velocity);
    return parallel(rmsprop_elements, &a, size_of(out), 3);
}

/* Adagrad is RMSprop with no decay: square += g * g. */
KERNEL adagrad_update(const Array *out, const Array *parameter, const Array *gradient,
                      const Array *total, double lr, double eps, double weight_decay) {
    Adaptive a = {out->data, parameter->data, gradient->data, lr, eps, weight_decay, 1, 1};
    a.square = total->data;
    return parallel(rmsprop_elements, &a, size_of(out), 3);
}

static int adadelta_elements(const void *job, idx start, idx stop) {
    const Adaptive a = *(const Adaptive *)job;
    EACH_VECTOR(stop - start) {
        vec p = AT(a.parameter + start), g = AT(a.gradient + start), moved = AT(a.moved + start);
        if (a.weight_decay) g += a.weight_decay * p;
        vec square = a.keep * AT(a.square + start) + a.intake * g * g;
        vec step = square_root(moved + a.eps) / square_root(square + a.eps) * g;
        PUT(a.square + start, square),
            PUT(a.moved + start, a.keep * moved + a.intake * step * step);
        PUT(a.out + start, p - a.lr * step);
    }
    return 0;
}

KERNEL adadelta_update(const Array *out, const Array *parameter, const Array *gradient,
                       const Array *square, const Array *moved, double lr, double rho, double eps,
                       double weight_decay) {
    Adaptive a = {out->data, parameter->data, gradient->data, lr, eps, weight_decay, rho, 1 - rho};
    a.square = square->data, a.moved = moved->data;
    return parallel(adadelta_elements, &a, size_of(out), 4);
}

/* A step for a sparse gradient runs the dense step in place, on one row at a time. The rows are
 * distinct, so threads need no locks. A negative number stands for no row. */
typedef struct {
    Task step;
    const float *arrays[3]; /* the table and its state, to prefetch; or null */
    const Array *rows;
    idx length, width;
    union { /* these begin with the same three pointers, so `sgd` gives access to those of all */
        Sgd sgd;
        Adam adam;
        Adaptive adaptive;
    } dense;
} RowSteps;

/* Rows lie far apart, so without this a step would spend most of its time waiting for memory. */
INLINE void prefetch_row(const RowSteps *r, idx row) {
    for (int k = 0; k < 3 && r->arrays[k] && row >= 0; k++)
        for (idx at = 0; at < min(r->width + 15, 128); at += 16)
            __builtin_prefetch(r->arrays[k] + row * r->width + min(at, r->width - 1), 1);
}

static int step_rows(const void *job, idx start, idx stop) {
    RowSteps r = *(const RowSteps *)job;
    const idx *rows = r.rows->data;
    const float *const gradient = r.dense.sgd.gradient;
    for (idx i = start; i < stop; i++) {
        const idx row = rows[i];
        if (i + 6 < stop) prefetch_row(&r, rows[i + 6]);
        if (row < 0 || row >= r.length) continue;
        r.dense.sgd.gradient = gradient + (i - row) * r.width; /* its row `row` is entry `i` */
        r.step(&r.dense, row * r.width, (row + 1) * r.width);
    }
    return 0;
}

static int on_rows(RowSteps r, const Array *table, const Array *gradient, const Array *rows) {
    r.rows = rows, r.length = table->shape[0], r.width = table->shape[1];
    r.arrays[0] = r.dense.sgd.parameter = r.dense.sgd.out = table->data;
    r.dense.sgd.gradient = gradient->data;
    return parallel(step_rows, &r, size_of(rows), 8 * r.width);
}

KERNEL sparse_sgd_update(const Array *table, const Array *gradient, const Array *rows,
                         const Array *velocity, double lr, double momentum, double intake,
                         double weight_decay, int nesterov) {
    Sgd s = {NULL, NULL, NULL, optional(velocity), lr, momentum, intake, weight_decay, nesterov};
    return on_rows((RowSteps){sgd_elements, .dense.sgd = s}, table, gradient, rows);
}

KERNEL sparse_adam_update(const Array *table, const Array *gradient, const Array *rows,
                          const Array *mean, const Array *square, const Array *peak,
                          double step_size, double root_correction, double beta1, double beta2,
                          double eps, double weight_decay, double shrink) {
    Adam a = {NULL,  NULL,      NULL,  mean->data, square->data, optional(peak), step_size,
              1 / root_correction, beta1, 1 - beta1, beta2, 1 - beta2, eps, weight_decay, shrink};
    RowSteps r = {adam_elements, {NULL, a.mean, a.square}, .dense.adam = a};
    return on_rows(r, table, gradient, rows);
}

KERNEL sparse_adagrad_update(const Array *table, const Array *gradient, const Array *rows,
                             const Array *total, double lr, double eps, double weight_decay) {
    Adaptive a = {NULL, NULL, NULL, lr, eps, weight_decay, 1, 1, .square = total->data};
    RowSteps r = {rmsprop_elements, {NULL, a.square}, .dense.adaptive = a};
    return on_rows(r, table, gradient, rows);
}
