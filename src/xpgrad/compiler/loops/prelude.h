/* What the C of every native loop starts with, after nests.h. runtime.py declares the same structures. */
#include <fenv.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#define RARE(condition) __builtin_expect(!!(condition), 0)
/* Keeps the compiler from vectorizing the loop around it. GCC 12 counts a term twice when it
 * vectorizes a loop that adds to one variable twice. */
#define STAY_SCALAR __asm__ volatile("");

typedef struct { void (*loop)(void **, const idx *, const idx *, void *), *data; } Ufunc;
typedef struct { void *data; idx bytes, is_ours; } Buffer;
typedef struct {
    Buffer *buffers, *adjoints;
    Buffer tape;
    idx used, budget;  /* bytes of the tape. With a budget of 0, the run never pauses. */
    idx is_nested, done, steps, elements, polls;
    void *(*release_gil)(void), (*take_gil)(void *), *thread;
    int (*check_signals)(void);
    void *(*call_python)(void *, const char *, ...), *callback;
    idx (*run_nest)(const Nest *, idx, Value *);
    void (*enqueue)(Queue *, Outer), (*empty_queue)(Queue *);
    Ufunc *ufuncs;
    Queue *queues;
} Run;

enum { INTERRUPTED = -1, OUT_OF_MEMORY = -2, NOT_FINITE = -3, TAPE_FULL = -4 };
enum { POLL_EVERY = 1 << 18, POLLS_PER_RUN = 256, CHUNK = 256 };

static __attribute__((noinline)) int grow(Buffer *buffer, idx bytes) {
    if (bytes < 2 * buffer->bytes) bytes = 2 * buffer->bytes;
    void *data = buffer->is_ours ? realloc(buffer->data, bytes) : malloc(bytes);
    if (!data) return 1;
    if (!buffer->is_ours && buffer->bytes) memcpy(data, buffer->data, buffer->bytes);
    *buffer = (Buffer){data, bytes, 1};
    return 0;
}

EXPORT void release(Buffer *buffers, idx count) {
    for (idx i = 0; i < count; i++)
        if (buffers[i].is_ours) free(buffers[i].data);
}

/* Lets Python run its signal handlers, so that Ctrl-C stops the loop. */
static __attribute__((noinline)) int interrupted(Run *run) {
    int overflowed = fetestexcept(FE_OVERFLOW);
    run->take_gil(run->thread);
    int failed = run->check_signals();
    run->thread = run->release_gil();
    run->polls++;
    if (overflowed) feraiseexcept(FE_OVERFLOW);
    return failed;
}

/* Runs `callback` in fourier.py, and gives whether it has raised. NumPy clears the overflow flag. */
static inline int call_back(Run *run, void *data, int is_adjoint, idx a, idx b, idx c) {
    int overflowed = fetestexcept(FE_OVERFLOW);
    run->take_gil(run->thread);
    void *result = run->call_python(run->callback, "ninnn", data, is_adjoint, a, b, c);
    run->thread = run->release_gil();
    if (overflowed) feraiseexcept(FE_OVERFLOW);
    return !result;
}

#define POLL(work) \
    if (RARE((fuel -= (work)) < 0)) { \
        fuel = POLL_EVERY; \
        if (interrupted(run)) return INTERRUPTED; \
        if (budget && TAPE_USED > 4 * budget + (1 << 20)) return TAPE_FULL; \
    }
#define RESERVE(buffer, size) \
    if (RARE((size) > (buffer).bytes) && grow(&(buffer), size)) return OUT_OF_MEMORY;
#define TAPE_ROOM(cells) \
    if (RARE((cells) > end - top)) { \
        idx used = top - (idx *)run->tape.data; \
        if (grow(&run->tape, 8 * (used + (cells)))) return OUT_OF_MEMORY; \
        top = (idx *)run->tape.data + used, end = (idx *)run->tape.data + run->tape.bytes / 8; \
    }
#define TAPE_USED (8 * (top - (idx *)run->tape.data))
#define SHOULD_PAUSE (budget && (TAPE_USED > budget || run->polls > POLLS_PER_RUN))

/* Python's // and %. The caller has flagged a zero divisor, which must not trap here. */
static inline idx remainder_i(idx a, idx b) {
    idx rest = b == 0 || b == -1 ? 0 : a % b;
    return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}
static inline idx floor_divide_i(idx a, idx b) {
    return b == 0 ? 0 : b == -1 ? -a : a / b - (a % b && (a < 0) != (b < 0));
}
static inline double remainder_f(double a, double b) {
    double rest = fmod(a, b);
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}
static inline double floor_divide_f(double a, double b) {
    double rest = fmod(a, b), quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    return quotient == 0 ? copysign(0, a / b) : floor(quotient) + (quotient - floor(quotient) > 0.5);
}

/* A product that is 0 if a factor is. With branches, GCC fails to vectorize long loops. */
#define CHAIN(name, Float, Bits) __attribute__((always_inline)) static inline Float \
    name(Float a, Float b) { \
    union { Float value; Bits bits; } product = {a * b}; \
    product.bits &= -(Bits)((a != 0) & (b != 0)); \
    return product.value; }
CHAIN(chain, double, int64_t)
CHAIN(chainf, float, int32_t)

#define NEST(name) static __attribute__((noinline)) void name( \
    const Value *given, const idx *lengths, const idx *from, const idx *to, Value *sums)
#define ENQUEUE(k, ...) run->enqueue(run->queues + k, (Outer){__VA_ARGS__});
#define EACH_CHUNK(axis) for (idx first = from[axis], end; \
    end = first + CHUNK < to[axis] ? first + CHUNK : to[axis], first < end; first = end)
#define WHOLE_ROW(axis) const idx first = from[axis], end = to[axis];

/* Runs one of NumPy's loops. Some of them clear the overflow flag. */
static __attribute__((noinline, unused)) void apply(Ufunc *f, void **arrays, idx count, idx size) {
    const int overflowed = fetestexcept(FE_OVERFLOW);
    f->loop(arrays, &count, (idx[]){size, size, size}, f->data);
    if (overflowed) feraiseexcept(FE_OVERFLOW);
}

static int call(int (*pass)(Run *), Run *run, idx queues) {
    Queue queued[queues + 1];
    run->queues = memset(queued, 0, sizeof queued);
    run->thread = run->release_gil();
    feclearexcept(FE_OVERFLOW);
    int status = pass(run);
    for (idx k = 0; k < queues; k++) run->empty_queue(run->queues + k);
    run->take_gil(run->thread);
    return status;
}
