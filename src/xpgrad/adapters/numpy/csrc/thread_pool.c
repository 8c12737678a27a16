/* The thread pool.
 *
 * The calling thread claims chunks too, and waits only for chunks that a worker has started. So a
 * worker that is asleep, or descheduled for BLAS or another process, delays nothing. If a worker is
 * descheduled in the middle of a chunk, the caller sleeps, which frees a core for that worker. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "common.h"

#ifdef _WIN32 /* which has no posix_memalign, no signal masks and no fork */
#include <malloc.h>
#define posix_memalign(memory, alignment, bytes) !(*(memory) = _aligned_malloc(bytes, alignment))
#define free_aligned _aligned_free
#define sigset_t int
#define sigfillset(set) (void)(set)
#else
#define free_aligned free
#endif

#define CHUNK_COST 16384 /* less work than this is not worth handing over */
#define MIN_CHUNKS 8     /* in smaller jobs, moving data between cores costs too much */
#define CHUNKS_PER_THREAD 16
#define MAX_QUEUES 64           /* beyond this many threads, some share a queue */
#define SPIN_NANOSECONDS 500000 /* workers spin this long, to span the Python between kernels */
#define GRACE_NANOSECONDS 50000

static struct {
    Task task;
    const void *job;
    idx count, chunks;
    /* Each thread's unclaimed chunks, as first << 32 | end. A thread takes its own from the front,
     * and then the others' from the back. So it reads memory in order, which lets it prefetch, and
     * tends to meet the same data in one kernel after another. */
    struct {
        _Alignas(64) _Atomic uint64_t chunks;
    } unclaimed[MAX_QUEUES];
    _Atomic int queues;
    _Alignas(64) _Atomic idx finished;
    _Atomic int failed, sleepers, wanted, caller_sleeps;
    int workers;
    pthread_mutex_t in_use, sleep_lock;
    pthread_cond_t wake, resized, done;
} pool;

static pthread_key_t scratch_key;

INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

INLINE int any_unclaimed(uint64_t span) { return span >> 32 < (uint32_t)span; }

static void notify(pthread_cond_t *condition) {
    pthread_mutex_lock(&pool.sleep_lock);
    pthread_cond_broadcast(condition);
    pthread_mutex_unlock(&pool.sleep_lock);
}

/* Claim a chunk from this queue. Returns -1 if it has none. */
static idx claim(int queue, int from_front) {
    _Atomic uint64_t *chunks = &pool.unclaimed[queue].chunks;
    uint64_t span = *chunks;
    do {
        if (!any_unclaimed(span)) return -1;
    } while (
        !atomic_compare_exchange_weak(chunks, &span, from_front ? span + (1ull << 32) : span - 1));
    return from_front ? span >> 32 : (uint32_t)span - 1;
}

/* Claim and run one chunk, if any is left. The job stays alive until `finished` counts it. */
static int run_one_chunk(int thread) {
    idx chunk = -1;
    for (int i = 0, queues = pool.queues; i < queues && chunk < 0; i++)
        chunk = claim((thread + i) % queues, i == 0);
    if (chunk < 0) return 0;
    idx start = chunk * pool.count / pool.chunks, stop = (chunk + 1) * pool.count / pool.chunks;
    const int failure = pool.task(pool.job, start, stop);
    if (failure) pool.failed |= failure;
    pool.finished++;
    if (pool.caller_sleeps) notify(&pool.done);
    return 1;
}

static idx nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (idx)1000000000 + now.tv_nsec;
}

static int has_work(int thread) {
    return any_unclaimed(pool.unclaimed[thread % max(pool.queues, 1)].chunks);
}

static void wait_for_work(int number) {
    for (idx deadline = nanoseconds() + SPIN_NANOSECONDS; number < pool.wanted; sched_yield()) {
        for (int spin = 0; spin < 64; spin++) {
            if (has_work(number)) return;
            relax();
        }
        if (nanoseconds() > deadline) break;
    }
    pthread_mutex_lock(&pool.sleep_lock);
    while (number >= pool.wanted) pthread_cond_wait(&pool.resized, &pool.sleep_lock);
    pool.sleepers++;
    if (!has_work(number)) pthread_cond_wait(&pool.wake, &pool.sleep_lock);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.sleep_lock);
}

static void *work(void *argument) {
    for (int number = (intptr_t)argument;;)
        if (number >= pool.wanted || !run_one_chunk(number)) wait_for_work(number);
    return NULL;
}

/* Workers block all signals, which Python must handle. A thread that fails to start is skipped. */
static void start_workers(void) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool.workers + 1 < pool.wanted) {
        pthread_t thread;
        if (!pthread_create(&thread, NULL, work, (void *)(intptr_t)++pool.workers))
            pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Spin for about two chunks' time, which usually suffices, and then sleep until all finish. */
static void wait_for_workers(idx chunk_nanoseconds) {
    const idx deadline = nanoseconds() + 2 * chunk_nanoseconds + GRACE_NANOSECONDS;
    for (unsigned spin = 1; spin % 64 || nanoseconds() < deadline; spin++) {
        if (pool.finished == pool.chunks) return;
        relax();
    }
    pthread_mutex_lock(&pool.sleep_lock);
    pool.caller_sleeps = 1;
    while (pool.finished < pool.chunks) pthread_cond_wait(&pool.done, &pool.sleep_lock);
    pool.caller_sleeps = 0;
    pthread_mutex_unlock(&pool.sleep_lock);
}

int parallel(Task task, const void *job, idx count, idx cost) {
    if (count <= 0) return 0;
    idx chunks = count / ceil_div(CHUNK_COST, max(cost, 1));
    /* While another Python thread has the pool, this one works alone. */
    const int is_small = chunks < 2 || count * max(cost, 1) < MIN_CHUNKS * CHUNK_COST;
    if (is_small || pool.wanted < 2 || pthread_mutex_trylock(&pool.in_use))
        return task(job, 0, count);
    if (pool.workers + 1 < pool.wanted) start_workers();
    pool.task = task, pool.job = job, pool.count = count;
    pool.chunks = chunks = min(chunks, CHUNKS_PER_THREAD * pool.wanted);
    pool.finished = 0;
    pool.failed = 0;
    const int queues = pool.queues = min(min(pool.wanted, chunks), MAX_QUEUES);
    for (int i = queues - 1; i >= 0; i--)
        pool.unclaimed[i].chunks =
            (uint64_t)(i * chunks / queues) << 32 | (i + 1) * chunks / queues;
    if (pool.sleepers) notify(&pool.wake);
    idx own = 0, start = nanoseconds();
    while (run_one_chunk(0)) own++;
    if (pool.finished < chunks) wait_for_workers((nanoseconds() - start) / max(own, 1));
    int failed = pool.failed;
    pthread_mutex_unlock(&pool.in_use);
    return failed;
}

int thread_count(void) { return pool.wanted; }

KERNEL set_threads(int count) {
    pool.wanted = count;
    notify(&pool.resized);
    return 0;
}

typedef struct {
    void *memory[SLOTS];
    size_t bytes[SLOTS];
} Scratch;

static void free_scratch(void *pointer) {
    Scratch *own = pointer;
    for (int slot = 0; slot < SLOTS; slot++) free_aligned(own->memory[slot]);
    free(own);
}

void *scratch(enum Slot slot, size_t bytes) {
    Scratch *own = pthread_getspecific(scratch_key);
    if (!own) {
        if (!(own = calloc(1, sizeof *own))) return NULL;
        pthread_setspecific(scratch_key, own);
    }
    if (!own->memory[slot] || own->bytes[slot] < bytes) {
        free_aligned(own->memory[slot]);
        own->bytes[slot] = bytes;
        if (posix_memalign(&own->memory[slot], 64, max(bytes, 1))) own->memory[slot] = NULL;
    }
    return own->memory[slot];
}

/* Also run in the child of a fork, which has none of the workers. */
static void reset_pool(void) {
    pool.workers = 0;
    pool.sleepers = pool.caller_sleeps = 0;
    for (int i = 0; i < MAX_QUEUES; i++) pool.unclaimed[i].chunks = 0;
    pthread_mutex_init(&pool.in_use, NULL);
    pthread_mutex_init(&pool.sleep_lock, NULL);
    pthread_cond_init(&pool.wake, NULL);
    pthread_cond_init(&pool.resized, NULL);
    pthread_cond_init(&pool.done, NULL);
}

__attribute__((constructor)) static void set_up(void) {
    pool.wanted = 1;
    reset_pool();
    pthread_key_create(&scratch_key, free_scratch);
    pthread_atfork(NULL, NULL, reset_pool);
}

/* 0 if `Array` reads this 2 x 3 float array, which lies at `address`, as NumPy does. */
KERNEL check_layout(const Array *array, idx address) {
    return !(array->data == (void *)address && array->ndim == 2 && array->shape[1] == 3 &&
             array->strides[0] == 12);
}
