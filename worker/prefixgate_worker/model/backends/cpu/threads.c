/* Threads that never wait for one another to arrive.
 *
 * OpenMP ends each loop with a barrier, so a thread that has lost its core to another process
 * stops all the others, hundreds of times in a step. Here the caller waits only for tasks that have
 * begun. It does those of an absent thread itself.
 */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "threads.h"

#define IDLE_NANOSECONDS 300000 /* A helper looks for work this long before it sleeps. */
#define LATE_NANOSECONDS 300000 /* Then the caller leaves its core, which a late helper may take. */
#define APART _Alignas(128)     /* in a cache line that no other thread writes without need */

typedef struct Pool Pool;

typedef struct {
    APART _Atomic uint64_t tasks; /* the next in the low half, and the end in the high half */
    Pool *pool;
    pthread_t thread;
} Share;

struct Pool {
    Threads threads;
    int64_t size;
    pthread_mutex_t lock;
    pthread_cond_t posted, finished;
    APART _Atomic int64_t num_jobs;
    Work *work;
    const void *job;
    _Atomic bool is_closed;
    APART _Atomic int64_t unfinished;
    _Atomic int64_t num_asleep;
    _Atomic bool caller_sleeps;
    Share shares[]; /* The first is the caller's. */
};

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void wake(Pool *pool, pthread_cond_t *sleepers) {
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(sleepers);
}

/* Returns -1 if the share is used up. The job cannot change while a claimed task is unfinished. */
static int64_t claim(Share *share) {
    uint64_t tasks = share->tasks;
    while ((uint32_t)tasks < tasks >> 32)
        if (atomic_compare_exchange_weak(&share->tasks, &tasks, tasks + 1)) return (uint32_t)tasks;
    return -1;
}

/* Its own share first, which is one stretch of memory, and then what the others have left. */
static void work_on(Pool *pool, int64_t own) {
    int64_t done = 0;
    for (int64_t i = 0; i < pool->size; i++)
        for (int64_t task; (task = claim(pool->shares + (own + i) % pool->size)) >= 0; done++)
            pool->work(pool->job, task);
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done && pool->caller_sleeps)
        wake(pool, &pool->finished);
}

static void await_job(Pool *pool, int64_t seen) {
    for (int64_t until = now() + IDLE_NANOSECONDS; now() < until; sched_yield())
        for (int i = 0; i < 200; i++, relax())
            if (pool->num_jobs != seen) return;
    pthread_mutex_lock(&pool->lock);
    pool->num_asleep++;
    while (pool->num_jobs == seen) pthread_cond_wait(&pool->posted, &pool->lock);
    pool->num_asleep--;
    pthread_mutex_unlock(&pool->lock);
}

static void await_helpers(Pool *pool) {
    for (int64_t until = now() + LATE_NANOSECONDS; now() < until;)
        for (int i = 0; i < 200; i++, relax())
            if (!pool->unfinished) return;
    pthread_mutex_lock(&pool->lock);
    pool->caller_sleeps = true;
    while (pool->unfinished) pthread_cond_wait(&pool->finished, &pool->lock);
    pool->caller_sleeps = false;
    pthread_mutex_unlock(&pool->lock);
}

static void *help(void *argument) {
    Share *share = argument;
    Pool *pool = share->pool;
    for (int64_t seen; seen = pool->num_jobs, !pool->is_closed; await_job(pool, seen))
        work_on(pool, share - pool->shares);
    return NULL;
}

static void post(Pool *pool) {
    pool->num_jobs++;
    if (pool->num_asleep) wake(pool, &pool->posted);
}

static void run(Threads *threads, Work *work, const void *job, int64_t count) {
    Pool *pool = (Pool *)threads;
    if (count <= 1) {
        if (count) work(job, 0);
        return;
    }
    pool->work = work, pool->job = job, pool->unfinished = count;
    for (int64_t i = 0, size = pool->size; i < size; i++) {
        uint64_t first = (count * i + size - 1) / size, end = (count * (i + 1) + size - 1) / size;
        pool->shares[i].tasks = first | end << 32;
    }
    post(pool);
    work_on(pool, 0);
    if (pool->unfinished) await_helpers(pool);
}

/* `size` counts the caller, of which there is one at a time. If the system refuses a thread, the
 * others do its share. */
Threads *open_threads(int64_t size) {
    size_t bytes = sizeof(Pool) + size * sizeof(Share);
    Pool *pool = memset(aligned_alloc(_Alignof(Pool), bytes), 0, bytes);
    pool->threads.run = run, pool->size = size;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->posted, NULL);
    pthread_cond_init(&pool->finished, NULL);
    for (Share *share = pool->shares + 1; share < pool->shares + size; share++) {
        share->pool = pool;
        if (pthread_create(&share->thread, NULL, help, share)) share->pool = NULL;
    }
    return &pool->threads;
}

void close_threads(Threads *threads) {
    Pool *pool = (Pool *)threads;
    pool->is_closed = true;
    post(pool);
    for (Share *share = pool->shares + 1; share < pool->shares + pool->size; share++)
        if (share->pool) pthread_join(share->thread, NULL);
    free(pool);
}

typedef struct {
    Kernel *kernel;
    Operands operands;
} Call;

void run_calls(Threads *threads, int64_t rows, const Call *calls, int64_t count) {
    for (const Call *call = calls; call < calls + count; call++)
        call->kernel(threads, rows, &call->operands);
}
