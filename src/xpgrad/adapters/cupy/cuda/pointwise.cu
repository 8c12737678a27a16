// Activations, arithmetic and casts. All operands are dense, aligned, and laid out alike.
#include "common.cuh"

// out = f(in...), for whole packs first, and then for the few elements that are left.
template <int N, class Out, class F, class... T>
INLINE void elementwise(Out *__restrict__ out, i64 count, F f, const T *__restrict__... in) {
    GRID_LOOP(i, count / N) store(out + i * N, map(f, load<N>(in + i * N)...));
    const i64 last = count / N * N + threadIdx.x;
    if (blockIdx.x == 0 && last < count) store(out + last, map(f, load<1>(in + last)...));
}

// An activation has a value, and a backward step from the cotangent g. p and q are its settings.
#define VALUE template <class T, class A> static INLINE A value(A x, A p, A q)
#define BACKWARD template <class T, class A> static INLINE A backward(A g, A x, A p, A q)

// A product that is zero if either factor is, even beside NaN.
template <class A> INLINE A chain(A a, A b) { return a == 0 || b == 0 ? 0 : a * b; }

struct Relu { // here and in Tanh, the backward step gets the result as x
    VALUE { return x <= 0 ? 0 : x; }
    BACKWARD { return x <= 0 ? 0 : g; }
};

struct Tanh {
    VALUE { return tanh(x); }
    BACKWARD { return chain(g, (1 - x) * (1 + x)); }
};

struct Sigmoid {
    VALUE { return sigmoid<T>(x); }
};

struct Gelu {
    // The normal distribution function. For half precision it is formula 26.2.17 of Abramowitz
    // and Stegun, which is within 1e-7.
    template <class T, class A> static INLINE A below(A x) {
        if constexpr (sizeof(T) > 2) {
            return erfc(x * A(-0.7071067811865476)) / 2;
        } else {
            const A t = quick_divide<T>(1, 1 + 0.2316419f * fabs(x));
            const A higher = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
            const A tail = density<T>(x) * t * (0.31938153f + t * (-0.356563782f + t * higher));
            return x < 0 ? tail : 1 - tail;
        }
    }
    template <class T, class A> static INLINE A density(A x) {
        return quick_exp<T>(x * x * A(-0.5)) * A(0.3989422804014327);
    }
    VALUE { return x * below<T>(x); }
    BACKWARD { return g * (below<T>(x) + chain(density<T>(x), x)); }
};

struct GeluTanh { // x sigmoid(x (p + q x^2))
    VALUE { return x * sigmoid<T>(x * (p + q * x * x)); }
    BACKWARD {
        const A s = sigmoid<T>(x * (p + q * x * x));
        return g * (s + chain(s * (1 - s), x * (p + 3 * q * x * x)));
    }
};

struct LeakyRelu {
    VALUE { return x > 0 ? x : p * x; }
    BACKWARD { return x > 0 ? g : p * g; }
};

struct Hardtanh {
    VALUE { return x <= p ? p : x >= q ? q : x; }
    BACKWARD { return x <= p || x >= q ? 0 : g; }
};

struct Hardsigmoid {
    VALUE { return x <= -3 ? 0 : x >= 3 ? 1 : (x + 3) * A(1.0 / 6); }
    BACKWARD { return x <= -3 || x >= 3 ? 0 : g * A(1.0 / 6); }
};

struct Hardswish {
    VALUE { return x * Hardsigmoid::value<T>(x, p, q); }
    BACKWARD { return x <= -3 ? 0 : x >= 3 ? g : g * (x * A(1.0 / 3) + A(0.5)); }
};

struct Elu {
    VALUE { return x > 0 ? x : p * expm1(x); }
    BACKWARD { return x > 0 ? g : g * p * quick_exp<T>(x); }
};

struct Softplus { // the identity where x > p
    VALUE { return x > p ? x : fmax(x, A(0)) + log1p(quick_exp<T>(-fabs(x))); }
    BACKWARD { return x > p ? g : g * sigmoid<T>(x); }
};

struct Silu {
    VALUE { return x * sigmoid<T>(x); }
    BACKWARD {
        const A s = sigmoid<T>(x);
        return g * (s + chain(s * (1 - s), x));
    }
};

struct Mish {
    // tanh(log(1 + e)) = n / (n + 2), where e = exp(x) and n = e (e + 2).
    template <class T, class A> static INLINE A gate(A x) {
        const A e = quick_exp<T>(x), n = e * (e + 2);
        return x > 20 ? 1 : quick_divide<T>(n, n + 2);
    }
    VALUE { return x * gate<T>(x); }
    BACKWARD {
        const A t = gate<T>(x);
        return g * (t + chain((1 - t * t) * sigmoid<T>(x), x));
    }
};

template <class F, class T, int N>
__global__ void activate(T *out, const T *in, i64 count, double p, double q) {
    using A = Wide<T>;
    elementwise<N>(out, count, [p = A(p), q = A(q)](A x) { return F::template value<T>(x, p, q); }, in);
}

template <class F, class T, int N>
__global__ void activate_backward(T *out, const T *gradient, const T *in, i64 count, double p,
                                  double q) {
    using A = Wide<T>;
    const auto step = [p = A(p), q = A(q)](A g, A x) {
        return F::template backward<T>(g, x, p, q);
    };
    elementwise<N>(out, count, step, gradient, in);
}

struct Multiply {
    template <class A> INLINE A operator()(A a, A b) const { return a * b; }
};

struct Chain {
    template <class A> INLINE A operator()(A a, A b) const { return chain(a, b); }
};

template <class F, class T, int N>
__global__ void combine(T *out, const T *a, const T *b, i64 count) {
    elementwise<N>(out, count, F{}, a, b);
}

// float32 plus half precision, as in a residual connection under autocast.
template <class T, int N>
__global__ void add_half(float *out, const float *a, const T *b, i64 count) {
    elementwise<N>(out, count, Add{}, a, b);
}

// Dropout, given its mask.
template <class T, int N>
__global__ void masked_scale(T *out, const T *in, const bool *mask, i64 count, double scale) {
    using A = Wide<T>;
    elementwise<N>(
        out, count, [scale = A(scale)](A x, bool keep) { return keep ? x * scale : 0; }, in, mask);
}

template <class To, class From, int N> __global__ void convert(To *out, const From *in, i64 count) {
    elementwise<N>(out, count, [](Wide<From> x) { return x; }, in);
}
