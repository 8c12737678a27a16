// Runs a grid on one host thread: block after block, with a fiber for each thread of a block.
//
// A warp runs on alone until it meets a barrier, and a thread until it meets a shuffle. That is
// the most uneven order that CUDA allows, so a missing barrier shows, forwards or in reverse.
#undef _FORTIFY_SOURCE // which refuses a jump between stacks
#include <link.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct dim3 {
    unsigned x, y, z;
};
dim3 threadIdx, blockIdx, blockDim, gridDim;

constexpr int MOST_THREADS = 1024, STACK = 1 << 17, MOST_SHARED = 227 << 10, SPOILED = 0xff;
alignas(16) thread_local unsigned char dynamic_shared[MOST_SHARED + 256];

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };
static struct Fiber {
    jmp_buf place;
    bool exists;
    State state;
    unsigned mask;
    unsigned long long offer, received[32];
} fibers[MOST_THREADS], *current;

static jmp_buf scheduler;
static void (*kernel)(void **);
static void **arguments;
static char failure[256];

static void pause_as(State state) {
    current->state = state;
    if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

static void fiber_main() {
    for (;;) kernel(arguments), pause_as(DONE);
}

// swapcontext makes a system call, so it only starts a fiber, and _longjmp does the rest.
static void resume(int thread) {
    threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
                 thread / blockDim.x / blockDim.y};
    current = &fibers[thread];
    if (_setjmp(scheduler)) return;
    if (current->exists) _longjmp(current->place, 1);
    static char *stacks = (char *)malloc(size_t(STACK) * MOST_THREADS);
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {.ss_sp = stacks + size_t(STACK) * thread, .ss_size = STACK};
    makecontext(&start, fiber_main, 0);
    current->exists = true;
    setcontext(&start);
}

void __syncthreads() { pause_as(AT_BARRIER); }

int emulated_lane() { return (current - fibers) % 32; }

const unsigned long long *emulated_exchange(unsigned mask, unsigned long long offer) {
    current->mask = mask, current->offer = offer;
    pause_as(AT_SHUFFLE);
    return current->received;
}

// Let go of the lanes whose partners have all arrived or returned. Says whether there were any.
static bool finish_shuffles(Fiber *warp, int lanes) {
    unsigned long long offers[32];
    unsigned present = 0, waiting = 0;
    for (int i = 0; i < 32; i++) {
        const bool waits = i < lanes && warp[i].state == AT_SHUFFLE;
        offers[i] = waits ? warp[i].offer : ~0ull; // an absent lane gives NaN
        waiting |= unsigned(waits) << i;
        present |= unsigned(i < lanes && warp[i].state != DONE) << i;
    }
    bool any = false;
    for (int i = 0; i < lanes; i++) {
        if (!(waiting >> i & 1) || warp[i].mask & present & ~waiting) continue;
        memcpy(warp[i].received, offers, sizeof offers);
        warp[i].state = READY, any = true;
    }
    if (waiting && !any) strcpy(failure, "a shuffle waits for a lane that is at a barrier");
    return any;
}

static void run_block(int threads, bool reverse) {
    const int warps = (threads + 31) / 32;
    for (int i = 0; i < threads; i++) fibers[i].state = READY;
    for (;;) {
        for (int turn = 0; turn < warps; turn++) {
            const int first = 32 * (reverse ? warps - 1 - turn : turn);
            const int lanes = threads - first < 32 ? threads - first : 32;
            do {
                for (int i = 0; i < lanes; i++) {
                    const int thread = first + (reverse ? lanes - 1 - i : i);
                    if (fibers[thread].state == READY) resume(thread);
                }
            } while (finish_shuffles(fibers + first, lanes));
        }
        int waiting = 0;
        for (int i = 0; i < threads; i++) {
            if (fibers[i].state == AT_BARRIER) fibers[i].state = READY, waiting++;
        }
        if (waiting && waiting < threads && !*failure)
            strcpy(failure, "some threads skip a barrier");
        if (!waiting || *failure) return;
    }
}

// Fill the __shared__ variables of the library that holds the kernel with NaN.
static int spoil_shared(dl_phdr_info *library, size_t, void *path) {
    if (strcmp(library->dlpi_name, (const char *)path) || !library->dlpi_tls_data) return 0;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const auto &segment = library->dlpi_phdr[i];
        if (segment.p_type == PT_TLS) memset(library->dlpi_tls_data, SPOILED, segment.p_memsz);
    }
    return 1;
}

// Returns what went wrong, or an empty string.
extern "C" const char *launch(char *path, void (*run)(void **), void **values, const dim3 *grid,
                              const dim3 *block, int shared, bool reverse) {
    kernel = run, arguments = values, gridDim = *grid, blockDim = *block, *failure = 0;
    const size_t blocks = size_t(grid->x) * grid->y * grid->z;
    for (size_t turn = 0; turn < blocks && !*failure; turn++) {
        const size_t i = reverse ? blocks - 1 - turn : turn;
        blockIdx = {unsigned(i % grid->x), unsigned(i / grid->x % grid->y),
                    unsigned(i / grid->x / grid->y)};
        dl_iterate_phdr(spoil_shared, path);
        memset(dynamic_shared, SPOILED, shared + 256);
        run_block(block->x * block->y * block->z, reverse);
        for (int byte = shared; byte < shared + 256; byte++) {
            if (dynamic_shared[byte] != SPOILED) strcpy(failure, "a write beyond shared memory");
        }
    }
    if (*failure) memset(fibers, 0, sizeof fibers); // some are stuck in the kernel
    return failure;
}

// The kernels are built with -fsanitize, which calls these.
#define FAULT(handler, what) \
    extern "C" void __ubsan_handle_##handler() { strcpy(failure, what); }
FAULT(type_mismatch_v1, "a misaligned access")
FAULT(out_of_bounds, "an index beyond a fixed array")
FAULT(add_overflow, "an integer overflow")
FAULT(sub_overflow, "an integer overflow")
FAULT(mul_overflow, "an integer overflow")
FAULT(negate_overflow, "an integer overflow")
FAULT(divrem_overflow, "an integer overflow")
