/* The thread pool. Each thread starts on its own share of a launch's tasks, which keeps data in
   one core's cache from launch to launch, and then takes what the others have left. */
#pragma once
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "subnormals.h"

#define MAX_THREADS 256
/* Long enough to stay awake while Python fetches the next batch. */
#define SPIN_NANOSECONDS 300000

typedef struct {
    _Alignas(128) _Atomic i64 tasks; /* The next task in the low half, the end in the high half. */
    void *scratch;
} Share;

static struct {
    Share shares[MAX_THREADS];
    Kernel *kernel;
    char *const *operands;
    const i64 *args;
    _Atomic int threads, failed, sleepers;
    _Alignas(128) _Atomic i64 unfinished;
    _Alignas(128) _Atomic i64 launches;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
} pool;

#if defined(__x86_64__)
INLINE void relax(void) { __builtin_ia32_pause(); }
#else
INLINE void relax(void) {}
#endif

/* Every so often a spinning thread yields, in case the one that it waits for needs its core. */
INLINE void spin(unsigned turn) {
    if (turn % 256) relax();
    else sched_yield();
}

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (i64)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void take_tasks(int self) {
    i64 done = 0;
    for (int i = 0, threads = pool.threads; i < threads; i++) {
        _Atomic i64 *tasks = &pool.shares[(self + i) % threads].tasks;
        for (i64 seen = *tasks; (seen & 0xffffffff) < seen >> 32;) {
            if (!atomic_compare_exchange_weak(tasks, &seen, seen + 1)) continue;
            /* A launch cannot end while a task is held, so its fields are safe to read now. */
            if (pool.kernel(pool.operands, pool.args, seen & 0xffffffff, pool.shares[self].scratch))
                pool.failed = 1;
            done++, seen++;
        }
    }
    if (done) pool.unfinished -= done;
}

static void await_launch(i64 seen) {
    i64 deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned turn = 1; turn % 64 || nanoseconds() < deadline; turn++) {
        if (pool.launches != seen) return;
        spin(turn);
    }
    pthread_mutex_lock(&pool.mutex);
    pool.sleepers++;
    while (pool.launches == seen) pthread_cond_wait(&pool.wake, &pool.mutex);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.mutex);
}

static void *work(void *self) {
    set_float_mode(float_mode() | ZERO_SUBNORMALS);
    for (;;) {
        i64 seen = pool.launches;
        take_tasks((int)(__INTPTR_TYPE__)self);
        await_launch(seen);
    }
    return 0;
}

/* Only the forking thread lives on in a child. */
static void forget_workers(void) { pool.threads = pool.sleepers = 0; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, forget_workers); }

static int reserve_scratch(int thread) {
    void **scratch = &pool.shares[thread].scratch;
    return *scratch || (*scratch = aligned_alloc(128, SCRATCH_BYTES));
}

/* Makes do with fewer threads if the system refuses some. Returns 0 if not even one can work. */
static int start_pool(int wanted) {
    if (pool.threads) return 1;
    if (!reserve_scratch(0)) return 0;
    pthread_mutex_init(&pool.mutex, 0);
    pthread_cond_init(&pool.wake, 0);
    sigset_t all, previous; /* Workers inherit the mask, and signals are Python's business. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    __INTPTR_TYPE__ count = 1;
    for (pthread_t thread; count < least(wanted, MAX_THREADS); count++) {
        if (!reserve_scratch(count) || pthread_create(&thread, 0, work, (void *)count)) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &previous, 0);
    pool.threads = count;
    return 1;
}

/* Runs every task of a kernel, and returns whether any failed. */
static int launch(Kernel *kernel, char *const *operands, const i64 *args, i64 tasks) {
    int threads = pool.threads;
    if (tasks == 1 || threads == 1) {
        for (i64 task = 0; task < tasks; task++)
            if (kernel(operands, args, task, pool.shares[0].scratch)) return 1;
        return 0;
    }
    pool.kernel = kernel, pool.operands = operands, pool.args = args;
    pool.unfinished = tasks;
    for (int i = 0; i < threads; i++)
        pool.shares[i].tasks = (tasks * (i + 1) / threads) << 32 | tasks * i / threads;
    pool.launches++;
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.mutex);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.mutex);
    }
    take_tasks(0);
    for (unsigned turn = 1; pool.unfinished; turn++) spin(turn);
    return pool.failed && atomic_exchange(&pool.failed, 0);
}
